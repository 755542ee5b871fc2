"""Parquet as the Hugging Face hub stores it: a column of encoded images or sounds, and labels."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from minidnn.data import collecting, folders
from minidnn.data.csv_layout import LABEL_NAMES, plain
from minidnn.data.parts import Options, Part, choose_parts, role
from minidnn.errors import DataError, MinidnnError, import_extra, listing, warn

_BATCH_ROWS = 16
_BUFFER_BYTES = 1 << 20  # without one, pyarrow reads a column of a row group whole


def read(files: list[Path], options: Options) -> Part:
    """The shards of every part, which go together as they are decoded to one shape."""
    shards = {at.name if role(at.name) else f"{at.parent.name}/{at.name}": at for at in files}
    unlabelled = [name for name in shards if role(name) == "test"]
    label = _label_column(
        next((shards[at] for at in shards if at not in unlabelled), files[0]), options
    )
    if 0 < len(unlabelled) < len(shards) and not _listed(
        [shards[at] for at in unlabelled], label, options
    ):
        warn(f"{files[0].parent}: left out {listing(unlabelled)}, with no labels")
        shards = {name: path for name, path in shards.items() if name not in unlabelled}
    train_files, test_files = choose_parts(shards, str(files[0].parent))
    train = _listed(train_files, label, options)
    if train is None:
        raise DataError(f"{train_files[0]}: holds no labels")
    test = _listed(test_files, label, options) if test_files else None
    if test_files and test is None:
        warn(f"{test_files[0]}: left out, as it holds no labels")
    first = next((file for file in train.sources() if not isinstance(file, DataError | Path)), None)
    kind = options.kind or (first and folders.kind_by_content(first.read(32))) or "image"
    return collecting.decode([train] if test is None else [train, test], kind, options)


def shards_below(folder: folders.Folder) -> list[Path]:
    """The files of a hub repository, which lie in data/ or in a folder for each part."""
    shards = [path for path in folder.below("unknown") if path.suffix.lower() == ".parquet"]
    sets = {at.parent.parent if role(at.parent.name) else at.parent for at in shards}
    if len(sets) > 1:
        names = listing(sorted(path.name for path in sets))
        raise DataError(f"{folder.path}: holds Parquet files in {names}: load one of these folders")
    return shards


def _label_column(path: Path, options: Options) -> str:
    with _opened(path) as table:
        schema = table.schema_arrow
    others = [field.name for field in schema if not _is_encoded(str(field.type))]
    if not others:
        raise DataError(f"{path}: holds no labels")
    preferences = (LABEL_NAMES[0] | {"finelabel"}, LABEL_NAMES[1])
    named = [[name for name in others if plain(name) in names] for names in preferences]
    named.insert(1, [name for name in others if _class_names(schema, name)])
    return _one(path, "label", options.label, next(filter(None, named), others), others)


def _listed(shards: Sequence[Path], label: str, options: Options) -> collecting.Listed | None:
    """None for a part without labels, which the hub marks with -1."""
    with _opened(shards[0]) as table:
        schema = table.schema_arrow
    encoded = [field.name for field in schema if _is_encoded(str(field.type))]
    images = [name for name in encoded if plain(name) in ("image", "img", "audio")]
    column = _one(shards[0], "files", options.files, images or encoded, schema.names)
    if label not in schema.names:
        return None
    class_names = _class_names(schema, label)
    labels: list[Any] = []
    for path in shards:
        with _opened(path) as table:
            if _class_names(table.schema_arrow, label) != class_names:
                raise DataError(f"{path}: its class names differ from those of {shards[0].name}")
            labels += table.read([label])[label].to_pylist()
    if all(value is None or value == -1 for value in labels):
        return None
    for at, value in enumerate(labels):
        if not isinstance(value, int | float | str):
            raise DataError(f"{shards[0]}: sample {at} has {value!r:.40} where one label should be")
    return collecting.Listed(
        str(shards[0]), np.array(labels), lambda: _files(shards, column), class_names=class_names
    )


def _is_encoded(type_name: str) -> bool:
    is_struct = type_name.startswith("struct<") and "bytes: " in type_name
    return is_struct or type_name in ("binary", "large_binary")


def _one(path: Path, option: str, given: str | None, likely: list[str], names: list[str]) -> str:
    found = likely if given is None else [name for name in names if plain(name) == plain(given)]
    if len(found) != 1:
        what = "labels" if option == "label" else "encoded images or sounds"
        raise DataError(
            f"{path}: expected one column of {what} among {listing(names, 12)}: "
            f"choose it with {option}="
        )
    return found[0]


def _class_names(schema: Any, label: str) -> list[str] | None:
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]["names"]
        return [str(name) for name in names]
    except (LookupError, TypeError, ValueError):
        return None


class _Cell(io.BytesIO):
    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(data)
        self.name = name


def _files(shards: Sequence[Path], column: str) -> Iterator[IO[bytes] | DataError]:
    for path in shards:
        with _opened(path) as table:
            batches = table.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False)
            cells = (cell for batch in batches for cell in batch[column].to_pylist())
            for row, cell in enumerate(cells, 1):
                data = cell.get("bytes") if isinstance(cell, dict) else cell
                where = f"{path}, row {row}"
                if isinstance(data, bytes):
                    yield _Cell(data, where)
                else:
                    yield DataError(f"{where}: holds no file's bytes")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow = import_extra("pyarrow", "parquet", "reading Parquet")
    module = import_extra("pyarrow.parquet", "parquet", "reading Parquet")
    settings = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
    try:
        with path.open("rb") as file:
            yield module.ParquetFile(file, page_checksum_verification=True, **settings)
    except MinidnnError:
        raise
    except (arrow.ArrowException, OSError, KeyError, ValueError) as error:
        raise DataError(f"{path}: the Parquet file is damaged or cut short ({error})") from error
