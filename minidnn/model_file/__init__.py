"""Between snapshots of networks and model files. docs/file-format.md is the specification."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from minidnn import serialization
from minidnn.errors import BackendError, MinidnnError, ModelFileError, OutOfMemoryError
from minidnn.model_file.reading import from_document
from minidnn.model_file.writing import to_document
from minidnn.serialization.files import Path, file_name
from minidnn.training.snapshot import Snapshot


def save(snapshot: Snapshot, path: Path) -> None:
    name = file_name(path)
    with _reported("save", name):
        document = to_document(snapshot)
        parts = serialization.pack(document)
        from_document(document)  # What cannot be loaded is refused now, while it can be mended.
    serialization.atomic_write(name, *parts)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Snapshot]:
    """The file's snapshot. Whatever the block refuses counts as a fault of the file."""
    name = file_name(path)
    try:
        document = serialization.read(name)
    except MemoryError:
        raise OutOfMemoryError(f"cannot load {name}: the file does not fit in memory") from None
    with _reported("load", name):
        yield from_document(document)


@contextlib.contextmanager
def _reported(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"cannot {action} {name}: out of memory") from None
    except MinidnnError as error:
        raise ModelFileError(f"cannot {action} {name}: {error!s:.1000}") from error.__cause__
