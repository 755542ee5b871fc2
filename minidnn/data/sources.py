"""Telling from its content what a file or folder holds, and calling the reader for it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from pathlib import Path

from minidnn.data import cifar, csv_table, csv_text, decoding, folders, idx, named, npz, storage
from minidnn.data.parts import Options, Part, choose_parts, role
from minidnn.errors import DataError, listing, warn

_HEAD_BYTES = 1 << 14

# In order of preference, for a folder that holds the same data in several formats.
_READERS: dict[str, Callable[[list[Path], Options], Part]] = {
    "IDX": idx.read,
    "CIFAR-10": cifar.read,
    ".npz": npz.read,
    "CSV": csv_table.read,
}
# A damaged file is known by its name, so that its reader reports it and it is not passed over.
_USUAL_NAMES = {
    "IDX": r"idx\d|ubyte|\.idx$",
    "CIFAR-10": r"batch.*\.bin$",
    ".npz": r"\.npz$",
    "CSV": r"\.[ct]sv$",
}
_ADVICE = {
    rb".{257}ustar": "this is a tar archive: unpack it, and load the folder",
    rb"\x93NUMPY": "this is a single array: save images and labels with numpy.savez(x=, y=)",
    rb"\x80[\x02-\x05]": "pickles are never loaded: for CIFAR-10, get the binary version",
    rb"\xd0\xcf\x11\xe0": "this is an Office file: save it as CSV",
    rb"\Z": "the file is empty",
}
_FORMATS = "a folder of images for each class, IDX, CIFAR-10 binary, .npz or CSV"


def read(path: Path, options: Options) -> Part:
    with storage.reading(path):
        if path.is_dir():
            return _read_folder(path, options)
        if path.is_file():
            return _read_file(path, options)
        if path.exists():
            raise DataError(f"{path}: expected an ordinary file or a folder")
    close = difflib.get_close_matches(str(path).lower(), named.READERS, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(named.READERS)}"
    raise DataError(f"{path}: no such file, folder or data set: {hint}")


def _read_file(path: Path, options: Options) -> Part:
    head = _head(path)
    kind = _kind(path, head)
    if kind is None or not head:
        raise DataError(f"{path}: {_advice(head)}")
    files = [path]
    if kind == "IDX":
        files = idx.with_partner(path, _data_files(path.parent).get(kind, []))
    return _READERS[kind](files, options)


def _read_folder(folder: Path, options: Options) -> Part:
    subfolders, files = folders.contents(folder)
    pictured = [path for path in subfolders if folders.holds_images(path)]
    found = _data_files(folder)
    # Beside data files, one plain folder of pictures is more likely figures than a lone class.
    if pictured and not (found and len(pictured) == 1 and folders.own_images(pictured[0])):
        return folders.read(folder, options)
    if found:
        kind, *others = (kind for kind in _READERS if kind in found)
        if others:
            warn(f"{folder}: read the {kind} files, and left out the {' and '.join(others)} ones")
        train, test = choose_parts({path.name: path for path in found[kind]}, str(folder))
        part = _read_part(kind, train, options)
        if test:
            if part.test is not None:
                raise DataError(f"{test[0]}: is a second test part, as {train[0].name} has its own")
            part.test = _read_part(kind, test, options)
        return part
    if folders.own_images(folder):
        return folders.read(folder, options)  # which explains that they lack classes
    if len(subfolders) == 1:
        return _read_folder(subfolders[0], options)
    if not subfolders and len(files) == 1:
        return read(files[0], options)
    names = [path.name for path in subfolders + files]
    raise DataError(
        f"{folder}: expected {_FORMATS}, found "
        + (f"no images or data in {listing(names)}" if names else "an empty folder")
    )


def _read_part(kind: str, files: list[Path], options: Options) -> Part:
    if kind in (".npz", "CSV") and len(files) > 1:
        raise DataError(
            f"{files[0].parent}: holds several {kind} files "
            f"({listing([path.name for path in files])}): load one, or name them train and test"
        )
    return _READERS[kind](files, options)


def _data_files(folder: Path) -> dict[str, list[Path]]:
    """A folder's data files by format. Of a file and its gzipped copy, the first is taken."""
    files = [path for path in folders.contents(folder)[1] if path.is_file()]
    found: dict[str, list[Path]] = {}
    for path in files:
        if path.suffix == ".gz" and path.with_suffix("") in files:
            continue
        try:
            kind = _kind(path, _head(path))
        except DataError:
            kind = _kind_by_name(path)
        # Any text and any zip file gets this far, so these two must also be named as data.
        if kind in (".npz", "CSV") and not _is_named_as_data(path, kind):
            continue
        if kind is not None:
            found.setdefault(kind, []).append(path)
    return found


def _is_named_as_data(path: Path, kind: str) -> bool:
    is_plain = path.suffix.lower() in ("", ".txt", ".dat", ".data", ".gz")
    return _kind_by_name(path) == kind or (is_plain and role(path.name) is not None)


def _head(path: Path) -> bytes:
    with storage.open_stream(path) as stream:
        return stream.read(_HEAD_BYTES)


def _kind(path: Path, head: bytes) -> str | None:
    size = path.stat().st_size
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return ".npz"
    # CIFAR-10 has no header, so its first pixels can look like one, or like text.
    is_cifar = cifar.could_begin(head) and size % cifar.RECORD_BYTES == 0
    if idx.has_magic(head) and not (is_cifar and idx.file_size(head) != size):
        return "IDX"
    if csv_text.is_text(head) and not (is_cifar and b"\n" not in head):
        return "CSV"
    # Cut or gzipped, a batch has no telling size. Several labels in a row must tell it.
    is_cut_cifar = cifar.could_begin(head) and len(head) > 2 * cifar.RECORD_BYTES
    return "CIFAR-10" if is_cifar else _kind_by_name(path) or ("CIFAR-10" if is_cut_cifar else None)


def _kind_by_name(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return next((kind for kind, usual in _USUAL_NAMES.items() if re.search(usual, name)), None)


def _advice(head: bytes) -> str:
    if decoding.image_format(head):
        return "this is one image: a data set is a folder with a folder of images for each class"
    matches = (advice for start, advice in _ADVICE.items() if re.match(start, head, re.DOTALL))
    return next(matches, f"expected {_FORMATS}, found a file that begins with {head[:8]!r}")
