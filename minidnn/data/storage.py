"""Getting arrays off the disk without trusting a header or filling the memory."""

from __future__ import annotations

import gzip
import io
import math
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from minidnn.errors import DataError

MEMORY_LIMIT = 64 << 20  # arrays of more bytes than this stay on disk
CHUNK_BYTES = 4 << 20


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a DataError that names it."""
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DataError(f"{path}: the compressed data is damaged or cut short ({error})") from error
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror or error})") from error


@contextmanager
def open_stream(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading, unpacking it on the way if it is gzipped."""
    with reading(path), path.open("rb") as file:
        if file.peek(2)[:2] == b"\x1f\x8b":
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield cast("IO[bytes]", unpacked)
        else:
            yield file


def pieces(stream: IO[bytes], path: Path, most: float = math.inf) -> Iterator[bytes]:
    """The rest of a stream, a few megabytes at a time, until more than `most` bytes have come."""
    with reading(path):
        while most >= 0 and (data := stream.read(CHUNK_BYTES)):
            most -= len(data)
            yield data


def read_rest(stream: IO[bytes], path: Path, most: float = math.inf) -> NDArray[np.uint8]:
    """The rest of a stream. A large plain file is mapped, and a small one may change afterwards."""
    if isinstance(stream, io.BufferedReader) and path.stat().st_size - stream.tell() > MEMORY_LIMIT:
        return np.memmap(path, mode="r", offset=stream.tell())
    return spool(pieces(stream, path, most))


def spool(data: Iterator[bytes]) -> NDArray[np.uint8]:
    """Join bytes: in memory, or past the limit in a temporary file that lasts as the array does."""
    memory = bytearray()
    for piece in data:
        memory += piece
        if len(memory) > MEMORY_LIMIT:
            break
    else:
        return np.frombuffer(memory, np.uint8)
    try:
        with tempfile.TemporaryFile() as file:
            file.write(memory)
            memory.clear()
            file.writelines(data)
            file.flush()
            return np.memmap(file, mode="r")
    except OSError as error:
        raise DataError(
            f"cannot keep the decoded data in a temporary file ({error.strerror or error}): "
            "set TMPDIR to a folder with more room"
        ) from error


def chunks(array: Any) -> Iterator[NDArray[Any]]:
    """Consecutive slices of an array, each of a few megabytes."""
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    step = max(1, CHUNK_BYTES // max(1, row_bytes))
    for start in range(0, len(array), step):
        yield array[start : start + step]


def concatenate(blocks: Iterator[NDArray[Any]]) -> NDArray[Any]:
    """Join blocks of one dtype along their first axis, on disk if they are large."""
    first = next(blocks, None)
    if first is None:
        return np.empty(0)
    flat = spool(block.tobytes() for block in chain([first], blocks))
    return flat.view(first.dtype).reshape(-1, *first.shape[1:])


def check_claim(claimed: int, found: int, origin: str) -> None:
    if claimed != found:
        following = "more" if found > claimed else f"{found:,}"
        raise DataError(
            f"{origin}: the header promises {claimed:,} bytes of data, but {following} follow: "
            "the file is cut short or damaged"
        )
