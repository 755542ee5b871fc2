"""Telling from its content what a file or folder holds, and calling the reader for it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from pathlib import Path

from minidnn.data import (
    archives,
    cifar,
    csv_table,
    csv_text,
    folders,
    idx,
    label_tables,
    layouts,
    named,
    npz,
    parquet,
    storage,
    ts,
)
from minidnn.data.folders import Folder
from minidnn.data.parts import BY_FOLDER, Options, Part, choose_parts, role
from minidnn.errors import DataError, listing, warn

_HEAD_BYTES = 1 << 14
_MAX_FIGURES = 10
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")

# In order of preference, for a folder that holds the same data in several formats.
_READERS: dict[str, Callable[[list[Path], Options], Part]] = {
    "IDX": idx.read,
    "CIFAR-10": cifar.TEN.read,
    "CIFAR-100": cifar.HUNDRED.read,
    ".npz": npz.read,
    "Parquet": parquet.read,
    ".ts": ts.read,
    "CSV": csv_table.read,
}
# A damaged file is known by its name, so that its reader reports it and it is not passed over.
_USUAL_NAMES = {
    "IDX": r"idx\d|ubyte|\.idx$",
    "CIFAR-10": r"batch.*\.bin$",
    "CIFAR-100": r"^(train|test)\.bin$",
    ".npz": r"\.npz$",
    "Parquet": r"\.parquet$",
    ".ts": r"(train|test)\.ts$",
    "CSV": r"\.[ct]sv$",
}
_ADVICE = {
    rb"7z\xbc\xaf|Rar!|BZh|\xfd7zXZ": "only .zip and .tar.gz archives are read: unpack it",
    rb"\x93NUMPY": "this is a single array: save images and labels with numpy.savez(x=, y=)",
    rb"\x80[\x02-\x05]": "pickles are never loaded: for CIFAR-10, get the binary version",
    rb"\xd0\xcf\x11\xe0": "this is an Office file: save it as CSV",
    rb"\Z": "the file is empty",
}
_FORMATS = "a folder of images for each class, IDX, CIFAR binary, .npz, CSV, .ts, Parquet or sounds"


def read(path: Path, options: Options) -> Part:
    with storage.reading(path):
        if path.is_dir():
            return _read_tree(path, options)
        if path.is_file():
            return _read_file(path, options)
        if path.exists():
            raise DataError(f"{path}: expected an ordinary file or a folder")
    archive = next((above for above in path.parents if above.is_file()), None)
    if archive and archives.is_archive(archive, _head(archive)):
        return archives.read(archive, options, lambda at: _read_member(at, path, archive, options))
    close = difflib.get_close_matches(str(path).lower(), named.READERS, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(named.READERS)}"
    raise DataError(f"{path}: no such file, folder or data set: {hint}")


def _read_member(unpacked: Path, path: Path, archive: Path, options: Options) -> Part:
    """As in "plants.zip/color"."""
    inner = path.relative_to(archive)
    if ".." in inner.parts or not (unpacked / inner).exists():
        raise DataError(f"{archive}: holds no {inner.as_posix()!r}")
    return read(unpacked / inner, options)


def _read_file(path: Path, options: Options) -> Part:
    head = _head(path)
    if archives.is_archive(path, head):
        return archives.read(path, options, lambda at: _read_tree(at, options))
    kind = _kind(path, head)
    if kind is None or not head:
        raise DataError(f"{path}: {_advice(head)}")
    files = [path]
    if kind == "IDX":
        files = idx.with_partner(path, _data_files(path.parent).get(kind, []))
    if kind == "CSV" and _may_list_files(files, options):
        listed = layouts.read_tables(folders.scan(path.parent), options, files)
        if listed is not None:
            return listed
    return _read_part(kind, files, options)


def _read_tree(path: Path, options: Options) -> Part:
    folder = folders.scan(path)
    files = folder.below("unknown", "note")
    packed = [at.name for at in files if at.name.lower().endswith(_ARCHIVE_SUFFIXES)]
    try:
        return _read_folder(folder, options)
    except DataError as error:
        if folder.has_samples or not packed or len(files) == 1:
            raise
        raise DataError(f"{error}. If the samples are in {listing(packed)}, unpack them") from error


def _read_folder(folder: Folder, options: Options) -> Part:
    found = _data_files(folder.path)
    if not found and _has_just_figures(folder) and (shards := parquet.shards_below(folder)):
        return parquet.read(shards, options)
    # Beside data files, one plain folder of pictures is more likely figures than a lone class.
    if folder.filled and not (found and len(folder.filled) == 1 and folder.filled[0].samples):
        return layouts.read(folder, options)
    if folder.has_samples and (not found or options.label == BY_FOLDER):
        return layouts.read(folder, options)
    if folder.has_samples and list(found) == ["CSV"] and _may_list_files(found["CSV"], options):
        listed = layouts.read_tables(folder, options, label_tables.candidates(folder))
        if listed is not None:
            return listed
    if found:
        return _read_data_files(folder.path, found, options)
    if len(folder.folders) == 1:
        return _read_folder(folder.folders[0], options)
    if not folder.folders and len(folder.files) == 1:
        return read(next(iter(folder.files)), options)
    names = [below.name for below in folder.folders] + [path.name for path in folder.files]
    raise DataError(
        f"{folder.path}: expected {_FORMATS}, found "
        + (f"no images or data in {listing(names)}" if names else "an empty folder")
    )


def _has_just_figures(folder: Folder) -> bool:
    """Whether its pictures, if any, are a README's and no samples."""
    pictured = [below for below in folder.walk() if below.samples]
    count = sum(len(below.samples) for below in pictured)
    return len(pictured) <= 1 and count <= _MAX_FIGURES and not label_tables.candidates(folder)


def _may_list_files(tables: list[Path], options: Options) -> bool:
    return options.files is not None or any(map(label_tables.could_name_files, tables))


def _read_data_files(folder: Path, found: dict[str, list[Path]], options: Options) -> Part:
    kind, *others = (kind for kind in _READERS if kind in found)
    if others:
        warn(f"{folder}: read the {kind} files, and left out the {' and '.join(others)} ones")
    if kind == "Parquet":
        return parquet.read(found[kind], options)
    train, test = choose_parts({path.name: path for path in found[kind]}, str(folder))
    part = _read_part(kind, train, options)
    if test:
        if part.test is not None:
            raise DataError(f"{test[0]}: is a second test part, as {train[0].name} has its own")
        part.test = _read_part(kind, test, options)
    return part


def _read_part(kind: str, files: list[Path], options: Options) -> Part:
    if kind in (".npz", ".ts", "CSV") and len(files) > 1:
        raise DataError(
            f"{files[0].parent}: holds several {kind} files "
            f"({listing([path.name for path in files])}): load one, or name them train and test"
        )
    if options.files and kind != "Parquet":
        raise DataError(f"{files[0]}: has no column {options.files!r} that names files beside it")
    if options.label and kind not in ("CSV", "Parquet", "CIFAR-100"):
        raise DataError(f"{files[0]}: has no columns for label= to choose from")
    part = _READERS[kind](files, options)
    is_emnist = kind in ("IDX", "CSV") and files[0].name.lower().startswith("emnist")
    return idx.as_emnist(part, files[0]) if is_emnist else part


def _data_files(folder: Path) -> dict[str, list[Path]]:
    """A folder's data files by format. Of a file and its gzipped copy, the first is taken."""
    unknown = (path for path in folders.contents(folder)[1] if not folders.kind_by_name(path.name))
    files = dict.fromkeys(filter(Path.is_file, unknown))
    found: dict[str, list[Path]] = {}
    for path in files:
        if path.suffix == ".gz" and path.with_suffix("") in files:
            continue
        try:
            kind = _kind(path, _head(path))
        except DataError:
            kind = _kind_by_name(path)
        # Any text and any zip file gets this far, so these must also be named as data.
        if kind in (".npz", ".ts", "CSV") and not _is_named_as_data(path, kind):
            continue
        if kind is not None:
            found.setdefault(kind, []).append(path)
    return found


def _is_named_as_data(path: Path, kind: str) -> bool:
    is_plain = path.suffix.lower() in ("", ".txt", ".dat", ".data", ".gz")
    is_ts = kind == ".ts" and path.suffix.lower() == ".ts"
    return is_ts or _kind_by_name(path) == kind or (is_plain and role(path.name) is not None)


def _head(path: Path) -> bytes:
    with storage.open_stream(path) as stream:
        return stream.read(_HEAD_BYTES)


def _kind(path: Path, head: bytes) -> str | None:
    size = path.stat().st_size
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return ".npz"
    if head.startswith(b"PAR1"):
        return "Parquet"
    # CIFAR has no header, so its first pixels can look like one, or like text.
    begun = [variant for variant in (cifar.TEN, cifar.HUNDRED) if variant.could_begin(head)]
    whole = next((variant.name for variant in begun if size % variant.record_bytes == 0), None)
    if idx.has_magic(head) and not (whole and idx.file_size(head) != size):
        return "IDX"
    if csv_text.is_text(head) and not (whole and b"\n" not in head):
        return ".ts" if ts.could_begin(head) or _kind_by_name(path) == ".ts" else "CSV"
    # Cut or gzipped, a batch has no telling size. Several labels in a row must tell it.
    cut = next((variant.name for variant in begun if len(head) > 2 * variant.record_bytes), None)
    return whole or _kind_by_name(path) or cut


def _kind_by_name(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return next((kind for kind, usual in _USUAL_NAMES.items() if re.search(usual, name)), None)


def _advice(head: bytes) -> str:
    if kind := folders.kind_by_content(head):
        return f"this is one {kind}: a data set is a folder with a folder of them for each class"
    matches = (advice for start, advice in _ADVICE.items() if re.match(start, head, re.DOTALL))
    return next(matches, f"expected {_FORMATS}, found a file that begins with {head[:8]!r}")
