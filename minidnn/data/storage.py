"""Getting arrays off the disk without trusting a header or filling the memory."""

from __future__ import annotations

import gzip
import math
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np

from minidnn.errors import DataError

if TYPE_CHECKING:
    from numpy.typing import NDArray

MEMORY_LIMIT = 64 << 20  # arrays of more bytes than this stay on disk
CHUNK_BYTES = 4 << 20
MAX_INFLATION = 1032  # deflate cannot expand its input more than this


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


def is_packed(stream: IO[bytes]) -> bool:
    """Whether `open_stream` found the file to be gzipped."""
    return isinstance(stream, gzip.GzipFile)


class Spool:
    """Collects an array piece by piece: in memory, then in an unnamed temporary file."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, *_: object) -> None:
        with _writing():
            self._cleanup.close()

    def write(self, data: bytes) -> None:
        self.nbytes += len(data)
        if self.nbytes <= MEMORY_LIMIT:
            self._memory += data
            return
        with _writing():
            if self._file is None:
                self._file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._file.write(self._memory)
                self._memory = bytearray()
            self._file.write(data)

    def array(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """All that was written, flat. The array outlives the spool."""
        if self._file is None:
            return np.frombuffer(self._memory, dtype)
        with _writing():
            self._file.flush()
            return np.memmap(self._file, dtype, mode="r")


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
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


def concatenate(blocks: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Join one or more blocks of one dtype along their first axis, on disk if they are large."""
    with Spool() as spool:
        for block in blocks:
            spool.write(block.tobytes())
        return spool.array(block.dtype).reshape(-1, *block.shape[1:])


def read_rest(stream: IO[bytes], dtype: np.dtype[Any], count: int, origin: str) -> NDArray[Any]:
    """The rest of a stream, which must be `count` values. Only bytes that arrive are stored."""
    claimed = count * dtype.itemsize
    with Spool() as spool:
        while spool.nbytes <= claimed and (data := stream.read(CHUNK_BYTES)):
            spool.write(data)
        if spool.nbytes > claimed:
            raise DataError(f"{origin}: the header promises {claimed:,} bytes, but more follow")
        check_claim(claimed, spool.nbytes, origin)
        return spool.array(dtype)


def check_claim(claimed: int, found: int, origin: str) -> None:
    if claimed != found:
        raise DataError(
            f"{origin}: the header promises {claimed:,} bytes of data, but {found:,} follow: "
            "the file is cut short or damaged"
        )


def check_packed_claim(claimed: int, packed: int, origin: str) -> None:
    if claimed > packed * MAX_INFLATION:
        raise DataError(
            f"{origin}: the header promises {claimed:,} bytes of data, "
            f"which {packed:,} compressed bytes cannot hold"
        )


def map_or_read(path: Path, offset: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    """Values stored as they are: mapped if large, else read, so that the file may then change."""
    with reading(path):
        if count * dtype.itemsize > MEMORY_LIMIT:
            return np.memmap(path, dtype, mode="r", offset=offset, shape=(count,))
        return np.fromfile(path, dtype, count, offset=offset)
