"""CIFAR-10's binary format: records of a label byte and three 32×32 colour planes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from minidnn.data import storage
from minidnn.data.parts import Options, Part
from minidnn.errors import DataError

RECORD_BYTES = 1 + 3 * 32 * 32
CLASSES = 10


def could_begin(head: bytes) -> bool:
    """Whether a label stands wherever these first bytes of a file would have one."""
    return len(head) >= RECORD_BYTES and max(head[::RECORD_BYTES]) < CLASSES


def read(files: list[Path], options: Options) -> Part:
    labels: list[NDArray[np.uint8]] = []

    def batches() -> Iterator[NDArray[np.uint8]]:
        for records in map(_records, sorted(files, key=_batch_order)):
            labels.append(np.array(records[:, 0]))
            yield records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)

    if len(files) == 1:
        (x,) = batches()
    else:
        x = storage.concatenate(chunk for batch in batches() for chunk in storage.chunks(batch))
    origin = files[0] if len(files) == 1 else files[0].parent
    names = _class_names(files[0].parent / "batches.meta.txt")
    return Part(str(origin), x, np.concatenate(labels), names)


def _batch_order(path: Path) -> tuple[list[int], str]:
    return [int(digits) for digits in re.findall(r"[0-9]+", path.name)], path.name


def _records(path: Path) -> NDArray[np.uint8]:
    with storage.open_stream(path) as stream:
        flat = storage.read_rest(stream, path)
    if not flat.size or flat.size % RECORD_BYTES:
        raise DataError(
            f"{path}: {flat.size:,} bytes are no whole number of CIFAR-10 records of "
            f"{RECORD_BYTES:,} bytes: the file is cut short, or in another format"
        )
    records = flat.reshape(-1, RECORD_BYTES)
    wrong = np.flatnonzero(records[:, 0] >= CLASSES)
    if wrong.size:
        raise DataError(
            f"{path}: record {wrong[0]} has label {records[wrong[0], 0]}, "
            f"but CIFAR-10's run from 0 to {CLASSES - 1}"
        )
    return records


def _class_names(path: Path) -> list[str] | None:
    if not path.is_file():
        return None
    try:
        with storage.reading(path):
            lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: expected a class name on each line, in UTF-8") from error
    return [line.strip() for line in lines]
