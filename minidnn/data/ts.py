"""The .ts format of the UCR and UEA archives: @-lines, then a row of channels and a label each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from minidnn.data import storage
from minidnn.data.csv_text import encoding_of, is_number, lines_of
from minidnn.data.parts import Options, Part
from minidnn.data.sounds import padded
from minidnn.errors import DataError, listing

_STAMPED = re.compile(r"\([^()]*,([^(),]*)\)")  # (time,value)


def could_begin(head: bytes) -> bool:
    text = head.replace(b"\0", b"")
    return re.search(rb"(?i)@(problemName|classLabel|univariate)\s", text) is not None


def read(files: list[Path], options: Options) -> Part:
    (path,) = files
    encoding = encoding_of(path)
    labels, length = [], 0
    for _, channels, label in _rows(path, encoding):
        labels.append(label)
        length = max(length, *(channel.count(",") + 1 for channel in channels))
    if not labels:
        raise DataError(f"{path}: expected rows of signals after a line '@data'")
    signals = (
        np.hstack([padded(_values(channel, where), length) for channel in channels])[np.newaxis]
        for where, channels, _ in _rows(path, encoding)
    )
    x = storage.concatenate(signals)
    if all(re.fullmatch(r"[+-]?[0-9]{1,18}(\.0*)?", label) for label in set(labels)):
        y = np.array([int(label.partition(".")[0]) for label in labels])
    else:
        y = np.array(labels)
    return Part(str(path), x, y, kind="signal", is_padded=True)


def _rows(path: Path, encoding: str) -> Iterator[tuple[str, list[str], str]]:
    """Each row's place, its channels and its label."""
    header: dict[str, list[str]] = {}
    spelt: dict[str, str] = {}  # The format ignores letter case.
    width = 0
    for number, line in enumerate(map(str.strip, lines_of(path, encoding)), 1):
        where = f"{path}, row {number}"
        if not line or line[0] in "#%":
            continue
        if "@data" not in header:
            key, *values = line.split()
            header[key.lower()] = values
            if key.lower() == "@data":
                spelt = _classes(header, path)
            continue
        *channels, label = _STAMPED.sub(r"\1", line).split(":")
        if label.strip().lower() not in spelt:
            raise DataError(
                f"{where}: expected ':' and one of the labels {listing(list(spelt.values()))} "
                f"at its end, found {label[-40:]!r}"
            )
        width = width or max(1, len(channels))
        if len(channels) != width:
            raise DataError(f"{where}: expected {width} channels, found {len(channels)}")
        yield where, channels, spelt[label.strip().lower()]


def _classes(header: dict[str, list[str]], path: Path) -> dict[str, str]:
    has_classes, *names = header.get("@classlabel") or ["false"]
    if has_classes.lower() != "true":
        raise DataError(f"{path}: has no classes: expected '@classLabel true' and their names")
    return {name.lower(): name for name in names}


def _values(channel: str, where: str) -> NDArray[np.float32]:
    """As (steps, 1). Missing values at its end are padding."""
    cells = channel.split(",")
    while len(cells) > 1 and cells[-1].strip().lower() in ("?", "nan"):
        cells.pop()
    if (wrong := next((cell for cell in cells if not is_number(cell)), None)) is not None:
        raise DataError(f"{where}: expected a number, found {wrong[:40]!r}: fill in missing values")
    with np.errstate(over="ignore"):
        return np.array(cells, np.float64).astype(np.float32)[:, np.newaxis]
