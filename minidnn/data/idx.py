"""IDX, the format of MNIST: one file of images and one of labels, gzipped or not."""

from __future__ import annotations

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import storage
from minidnn.data.csv_text import lines_of
from minidnn.data.parts import Options, Part, role
from minidnn.errors import DataError, listing

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def has_magic(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _DTYPES and 1 <= head[3] <= 4


def file_size(head: bytes) -> int:
    """The length of the unpacked file that begins with `head`, according to its header."""
    dtype, shape = _header(head, "")
    return 4 + 4 * len(shape) + math.prod(shape) * dtype.itemsize


def read(files: list[Path], options: Options) -> Part:
    """Read a file of images and a file of labels, in either order."""
    labels = [path for path in files if _holds_labels(path)]
    images = [path for path in files if path not in labels]
    if len(images) != 1 or len(labels) != 1:
        raise DataError(
            f"{files[0].parent}: expected one IDX file of images and one of labels, found "
            f"{len(images)} of images and {len(labels)} of labels: "
            f"{listing([path.name for path in files])}"
        )
    origin = f"{images[0]} with {labels[0].name}"
    return Part(origin, _read_array(images[0]), _read_array(labels[0]))


def with_partner(path: Path, neighbours: list[Path]) -> list[Path]:
    """An IDX file and the one among its neighbours that completes it."""
    others = [
        other
        for other in neighbours
        if role(other.name) == role(path.name) and _holds_labels(other) != _holds_labels(path)
    ]
    namesakes = [other for other in others if _set_name(other) == _set_name(path)]
    return [path, *(namesakes or others)]


def as_emnist(part: Part, path: Path) -> Part:
    """EMNIST stores its images mirrored along the diagonal, and its characters in a third file."""
    if part.x.shape[1:] in ((28, 28), (784,)):
        part.x = part.x.reshape(-1, 28, 28).transpose(0, 2, 1)
    mapping = path.with_name("-".join([*path.name.split("-")[:2], "mapping.txt"]))
    if mapping.is_file():
        try:
            rows = [line.split() for line in lines_of(mapping, "utf-8") if line.strip()]
            names = {int(row[0]): chr(int(row[1])) for row in rows}
            part.labels = np.array([names[label] for label in part.labels.ravel().tolist()])
        except (ValueError, LookupError, OverflowError) as error:
            raise DataError(f"{mapping}: expected each label with its character's code") from error
    return part


def _set_name(path: Path) -> str:
    return re.sub(r"images?|labels?|idx\d?|ubyte|gz$|[\W_]", "", path.name.lower())


def _holds_labels(path: Path) -> bool:
    with storage.open_stream(path) as stream:
        _, shape = _header(stream.read(20), str(path))
    return shape[1:] in ((), (1,))


def _header(head: bytes, origin: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    if not has_magic(head):
        raise DataError(f"{origin}: expected an IDX header, found the bytes {head[:4]!r}")
    rank = head[3]
    if len(head) < 4 + 4 * rank:
        raise DataError(f"{origin}: the IDX header is cut short")
    return np.dtype(_DTYPES[head[2]]), struct.unpack_from(f">{rank}I", head, 4)


def _read_array(path: Path) -> NDArray[Any]:
    with storage.open_stream(path) as stream:
        dtype, shape = _header(stream.read(20), str(path))
        claimed = math.prod(shape) * dtype.itemsize
        if not claimed:
            raise DataError(f"{path}: holds no samples (its shape is {shape})")
        stream.seek(4 + 4 * len(shape))
        data = storage.read_rest(stream, path, claimed)
    storage.check_claim(claimed, data.size, str(path))
    return data.view(dtype).reshape(shape)
