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
from minidnn.data.parts import Options, Part
from minidnn.errors import DataError, MinidnnError, import_extra, listing, warn

_BATCH_ROWS = 16
_BUFFER_BYTES = 1 << 20  # without one, pyarrow reads a column of a row group whole


def read(files: list[Path], options: Options, test_files: Sequence[Path] = ()) -> Part:
    train = _listed(files, options)
    if train is None:
        raise DataError(f"{files[0]}: holds no labels")
    test = _listed(test_files, options) if test_files else None
    if test_files and test is None:
        warn(f"{test_files[0]}: left out, as it holds no labels")
    first = next((file for file in train.sources() if not isinstance(file, DataError | Path)), None)
    kind = options.kind or (first and folders.kind_by_content(first.read(32))) or "image"
    return collecting.decode([train] if test is None else [train, test], kind, options)


def _listed(shards: Sequence[Path], options: Options) -> collecting.Listed | None:
    """None for a part without labels, which the hub marks with -1."""
    with _opened(shards[0]) as table:
        schema = table.schema_arrow
    encoded = [field.name for field in schema if _is_encoded(str(field.type))]
    images = [name for name in encoded if plain(name) in ("image", "img", "audio")]
    column = _one(shards[0], "files", options.files, images or encoded, schema.names)
    others = [name for name in schema.names if name not in encoded]
    if not others:
        return None
    preferences = (LABEL_NAMES[0] | {"finelabel"}, LABEL_NAMES[1])
    named = ([name for name in others if plain(name) in names] for names in preferences)
    label = _one(shards[0], "label", options.label, next(filter(None, named), others), others)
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
