"""Labelled samples, as `load` returns them and `fit` takes them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn.errors import DataError


class Dataset:
    """Images or signals with their classes. `fit` and `evaluate` take one whole.

    x: indexed like an array of shape (samples, height, width, channels) for images, or
        (samples, length, channels) for signals; it may lie on disk.
    y: for each sample, the position of its class in `class_names`.
    class_names: the name of each class.
    test: the source's own test part, if it has one.
    paths: each sample's file, relative to the folder that was loaded.
    sample_rate: for sound, its samples a second.
    reading: for image files, the `depth` and `ground` with which `read_image` repeats their pixels.

    Each is kept as an attribute of the same name, and `len` counts the samples.
    """

    # For pickles that are older than these attributes.
    sample_rate: int | None = None
    reading: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        x: Any,
        y: ArrayLike,
        class_names: Iterable[str],
        test: Dataset | None = None,
        *,
        paths: Iterable[str] | None = None,
        sample_rate: int | None = None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        self.x: Any = x if hasattr(x, "shape") else np.asarray(x)
        self.class_names: list[str] = [str(name) for name in class_names]
        self.y: NDArray[np.int64] = _checked_labels(y, len(self.x), len(self.class_names))
        self.test = test
        self.sample_rate = sample_rate
        self.reading = dict(reading or {})
        self.paths: list[str] | None = None if paths is None else list(paths)
        if self.paths is not None and len(self.paths) != len(self):
            raise DataError(f"expected a path for each of {len(self)} samples: {len(self.paths)}")

    @property
    def kind(self) -> str:
        """What a sample is: "signal" if it has two axes, else "image"."""
        return "signal" if len(self.x.shape) == 3 else "image"

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        # Printing it must not fail in an ASCII locale.
        can_print = "×".encode(getattr(sys.stdout, "encoding", None) or "utf-8", "ignore")
        shape = ("×" if can_print else "x").join(map(str, self.x.shape[1:]))
        test = "" if self.test is None else f", {len(self.test)} more for testing"
        rate = f" at {self.sample_rate} Hz" if self.sample_rate else ""
        samples = f"{len(self)} {self.kind}s of {shape}{rate}"
        return f"<Dataset: {samples} in {len(self.class_names)} classes{test}>"


def _checked_labels(y: ArrayLike, samples: int, classes: int) -> NDArray[np.int64]:
    labels = np.asarray(y)
    if labels.shape != (samples,):
        raise DataError(f"expected one label for each of {samples} samples, found {labels.shape}")
    if samples and labels.dtype.kind not in "iu":
        raise DataError(f"expected integer labels, found {labels.dtype}")
    outside = np.flatnonzero((labels < 0) | (labels >= classes))
    if outside.size:
        sample = outside[0]
        raise DataError(
            f"sample {sample} has label {labels[sample]}, but there are {classes} class names"
        )
    return labels.astype(np.int64, copy=False)
