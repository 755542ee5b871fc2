"""Labelled images, as `load` returns them and `fit` takes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn.errors import DataError


class Dataset:
    """Images with their classes, as `load` returns them. `fit` and `evaluate` take one whole.

    x: indexed like an array of shape (samples, height, width, channels); it may lie on disk.
    y: for each sample, the position of its class in `class_names`.
    class_names: the name of each class.
    test: the source's own test part, if it has one.
    paths: each sample's file, relative to the folder that was loaded.

    Each is kept as an attribute of the same name, and `len` counts the samples.
    """

    def __init__(
        self,
        x: Any,
        y: ArrayLike,
        class_names: Iterable[str],
        test: Dataset | None = None,
        *,
        paths: Iterable[str] | None = None,
    ) -> None:
        self.x: Any = x if hasattr(x, "shape") else np.asarray(x)
        self.class_names: list[str] = [str(name) for name in class_names]
        self.y: NDArray[np.int64] = _checked_labels(y, len(self.x), len(self.class_names))
        self.test = test
        self.paths: list[str] | None = None if paths is None else list(paths)
        if self.paths is not None and len(self.paths) != len(self):
            raise DataError(f"expected a path for each of {len(self)} samples: {len(self.paths)}")

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.x.shape[1:]))
        test = "" if self.test is None else f", {len(self.test)} more for testing"
        return f"<Dataset: {len(self)} images of {shape} in {len(self.class_names)} classes{test}>"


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
