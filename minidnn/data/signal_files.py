"""The signals in one file, for a model to classify: labels, if there are any, are passed over."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from minidnn.data import csv_table, npz, ts
from minidnn.data.parts import Options
from minidnn.data.signals import fitted_signal, is_batch
from minidnn.errors import DataError, ShapeError, warn

SUFFIXES = (".npz", ".csv", ".tsv", ".ts")


def is_listed(path: Path) -> bool:
    """Whether a folder stands for this file. Hidden ones are other programs' notes."""
    return path.suffix.lower() in SUFFIXES and path.is_file() and not path.name.startswith(".")


def read(path: str, shape: tuple[int, ...], rate: int | None) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each signal at this (length, channels), named as `path[3]` if the file holds several."""
    file, (length, channels) = Path(path), shape
    if file.suffix.lower() not in SUFFIXES:
        if rate is None:
            raise DataError(f"{path}: the model takes signals, in {', '.join(SUFFIXES)} files")
        yield path, fitted_signal(path, shape, rate)
        return
    arrays = _arrays(file, length, channels)
    for key, x in arrays.items():
        name = f"{path}:{key}" if len(arrays) > 1 else path
        if x.ndim == 2 and x.shape[1] == length * channels != channels:
            x = x.reshape(len(x), *shape)
        elif x.ndim == 3 and x.shape[1] == channels != x.shape[2]:
            x = x.transpose(0, 2, 1)
        holds_several = is_batch(x.shape, channels, rate)
        signals = x if holds_several else x[None]
        try:
            for row, signal in enumerate(signals):
                yield (
                    f"{name}[{row}]" if holds_several else name,
                    fitted_signal(signal, shape, rate),
                )
        except (ShapeError, DataError) as error:
            raise DataError(f"{name}: {error}") from None
        if signals.shape[1] > length:
            warn(f"{name}: the model read only the first {length:,} of {signals.shape[1]:,} steps")


def _arrays(file: Path, length: int, channels: int) -> dict[str, NDArray[Any]]:
    if file.suffix.lower() == ".npz":
        return npz.read_samples(file)
    options = Options(kind="signal", verbose=False)
    if file.suffix.lower() == ".ts":
        return {"": ts.read([file], options).x}
    x = csv_table.read_unlabelled(file, length, channels)
    if x is None:
        x = csv_table.read([file], options).x
        if x.ndim == 2 and x.shape[1] != length * channels:
            warn(
                f"{file}: took each row as a label and {x.shape[1]:,} values, though the model "
                f"takes {length * channels:,}"
            )
    return {"": x.astype("float32", copy=False)}
