"""NumPy's .npz archives.

zipfile and NumPy parse them. `numpy.load` itself is not used, as it allocates whatever a header
claims, and cannot leave an array on disk.
"""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from minidnn.data import storage
from minidnn.data.parts import Options, Part, choose_parts, words
from minidnn.errors import DataError, listing

_IMAGE_WORDS = {"x", "image", "images", "imgs", "data", "inputs", "features", "pixels", "signals"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_CLASS_NAME_KEYS = {"class_names", "classes", "label_names", "target_names"}


def read(files: list[Path], options: Options) -> Part:
    (path,) = files
    with _opened(path) as archive:
        return _read_archive(archive)


def read_samples(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of samples by their names, whether or not they have labels."""
    with _opened(path) as archive:
        keys = [key for key in archive.members if key in ("arr_0", "arr_2")] or [
            key for key in archive.members if _words(key) & _IMAGE_WORDS
        ]
        keys = [key for key in keys if not _words(key) & _LABEL_WORDS]
        if not keys and len(archive.members) > 1:
            raise DataError(f"{path}: expected an array x, found {listing(list(archive.members))}")
        return {key: archive.array(key) for key in keys or archive.members}


@contextmanager
def _opened(path: Path) -> Iterator[_Archive]:
    try:
        with storage.reading(path), path.open("rb") as file:
            yield _Archive(path, file)
    except (zipfile.BadZipFile, RuntimeError, UnicodeError, OverflowError) as error:
        raise DataError(f"{path}: the archive is damaged or cut short ({error})") from error


def _read_archive(archive: _Archive) -> Part:
    keys = list(archive.members)
    if keys in (["arr_0", "arr_1"], ["arr_0", "arr_1", "arr_2", "arr_3"]):
        train = archive.part(*keys[:2])  # what savez(path, x, y, x_test, y_test) wrote
        train.test = archive.part(*keys[2:]) if keys[2:] else None
        return train
    name_keys = [key for key in keys if key.lower() in _CLASS_NAME_KEYS]
    sample_keys = {
        key: key
        for key in keys
        if key not in name_keys and _words(key) & (_IMAGE_WORDS | _LABEL_WORDS)
    }
    train_keys, test_keys = choose_parts(sample_keys, str(archive.path))
    train = _read_pair(archive, train_keys)
    if test_keys:
        train.test = _read_pair(archive, test_keys)
    if name_keys:
        names = archive.array(name_keys[0])
        if names.ndim != 1:
            raise DataError(f"{archive.path}: expected a list of class names, found {names.shape}")
        if names.dtype.kind == "U":
            train.class_names = names.tolist()
    return train


def _read_pair(archive: _Archive, keys: list[str]) -> Part:
    labels = [key for key in keys if _words(key) & _LABEL_WORDS]
    images = [key for key in keys if key not in labels]
    if len(images) != 1 or len(labels) != 1:
        raise DataError(
            f"{archive.path}: expected arrays named x and y, or x_train, y_train, x_test and "
            f"y_test, found {listing(list(archive.members), limit=10)}"
        )
    return archive.part(images[0], labels[0])


def _words(key: str) -> set[str]:
    """The words of a key; none if it describes the samples, as "image_ids" does."""
    found = set(words(key))
    return set() if found & {"id", "ids", "names", "paths", "shape", "size"} else found


class _Archive:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file
        self._zip = archive = zipfile.ZipFile(file)
        arrays = [info for info in archive.infolist() if info.filename.endswith(".npy")]
        self.members = {info.filename.removesuffix(".npy"): info for info in arrays}
        if not arrays:
            raise DataError(f"{path}: this zip file holds no NumPy arrays: save a sheet as CSV")
        if len(self.members) != len(arrays):
            raise DataError(f"{path}: two arrays have the same name")
        for info in archive.infolist():
            # The zip directory has no checksum, and a wrong name or length there hides arrays.
            archive.open(info).close()  # compares the name with its second copy
            if b"PK\1\2" in info.comment:
                raise zipfile.BadZipFile("an entry of its directory runs into the next")

    def part(self, images: str, labels: str) -> Part:
        return Part(f"{self.path} ({images}, {labels})", self.array(images), self.array(labels))

    def array(self, key: str) -> NDArray[Any]:
        info, origin = self.members[key], f"{self.path} ({key})"
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{origin}: compressed by a method that NumPy does not use")
        with self._zip.open(info) as stream:
            shape, fortran_order, dtype = _header(stream, origin)
            claimed = math.prod(shape) * dtype.itemsize
            storage.check_claim(claimed, info.file_size - stream.tell(), origin)
            pieces = storage.pieces(stream, self.path)
            if info.compress_type == zipfile.ZIP_STORED and claimed > storage.MEMORY_LIMIT:
                found = sum(map(len, pieces))  # verifies the checksum, and stops at the array's end
                data: NDArray[Any] = np.memmap(
                    self.path, mode="r", offset=self._file.tell() - found, shape=(found,)
                )
            else:
                data = storage.spool(pieces)
        storage.check_claim(claimed, data.size, origin)
        array = data.view(dtype).reshape(shape, order="F" if fortran_order else "C")
        return _text(array, origin) if dtype.kind in "SU" else array


def _header(stream: IO[bytes], origin: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    head = io.BytesIO(stream.read(1 << 14))  # so that a false header length allocates nothing
    try:
        is_first_version = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(head)
    except (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"{origin}: the array's header is damaged") from error
    stream.seek(head.tell())
    if dtype.hasobject:
        raise DataError(
            f"{origin}: holds pickled Python objects, which are never loaded: "
            "save it as an array of numbers or of str"
        )
    if dtype.kind not in "buifSU" or not dtype.itemsize:
        raise DataError(f"{origin}: expected numbers or text, found {dtype}")
    if len(shape) > 4 or any(isinstance(length, bool) or length < 1 for length in shape):
        raise DataError(f"{origin}: expected one or more images or labels, found shape {shape}")
    return shape, fortran_order, dtype


def _text(array: NDArray[Any], origin: str) -> NDArray[Any]:
    # Going through a codec refuses what is no character, which NumPy would pass on.
    codec = "utf-8" if array.dtype.kind == "S" else "utf-32-le"
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    step = array.dtype.itemsize
    try:
        texts = [data[at : at + step].decode(codec) for at in range(0, len(data), step)]
    except UnicodeDecodeError as error:
        raise DataError(f"{origin}: holds bytes that are not {codec} text") from error
    return np.array([text.rstrip("\0") for text in texts]).reshape(array.shape)
