"""The samples and labels that a `Classifier` is given, as the recipes take them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn.buffers import Array
from minidnn.classify import fitted
from minidnn.data import Dataset, sounds, storage
from minidnn.data.signals import fitted_signal
from minidnn.errors import DataError, ShapeError
from minidnn.recipes.opening import LOADED_SIZE, Source

LEAST_STEPS_A_CHANNEL = 8


def encoded_labels(y: Any) -> tuple[Array, Array]:
    """The sorted classes, and each label's place among them."""
    if y is None:
        raise DataError("Classifier: expected labels y, or a Dataset")
    is_list = isinstance(y, list | tuple)
    # NumPy would make rows of tuples, and text of numbers that stand beside text.
    if is_list and any(isinstance(label, tuple) for label in y):
        labels = np.fromiter(y, object)
    elif is_list and len({isinstance(label, str) for label in y}) > 1:
        labels = np.array(y, object)
    else:
        labels = np.asarray(y)
    if labels.shape[1:] not in ((), (1,)) or not labels.ndim or not labels.size:
        raise ShapeError(f"Classifier: expected one label a sample, got shape {labels.shape}")
    if (labels != labels).any():
        raise DataError("Classifier: some labels are missing (NaN)")
    try:
        classes, numbers = np.unique(labels.ravel(), return_inverse=True)
    except TypeError as error:
        raise DataError(f"Classifier: the labels cannot be sorted: {error}") from None
    return classes, numbers


def as_samples(x: Any, kind: str | None) -> Any:
    """An array of images or of signals, with a channel axis, or else a list of single samples.

    Where `kind` is None, three axes are signals if each is far longer than it is wide.
    """
    if isinstance(x, Dataset):
        return x.x
    if isinstance(x, str | bytes | os.PathLike):
        return [x]
    if not isinstance(getattr(x, "dtype", None), np.dtype) or x.dtype.kind in "OSU":
        items = list(x.to_numpy() if hasattr(x, "to_numpy") else x)
        is_numeric = all(isinstance(item, list) or hasattr(item, "shape") for item in items)
        if not items or not is_numeric or len({np.shape(item) for item in items}) > 1:
            return items
        x = np.asarray(items)
    is_long = len(x.shape) == 3 and x.shape[1] >= LEAST_STEPS_A_CHANNEL * x.shape[2]
    if kind == "signal" or (kind is None and is_long):
        if len(x.shape) not in (2, 3):
            raise ShapeError(
                "Classifier: expected signals of shape (N, length) or (N, length, channels), "
                f"got {x.shape}"
            )
        return x if len(x.shape) == 3 else x[:][..., None]
    if len(x.shape) not in (3, 4):
        raise ShapeError(
            "Classifier: expected images of shape (N, height, width) or (N, height, width, "
            f"channels), got {x.shape}. Reshape rows of pixels first, or give kind='signal'"
        )
    return x if len(x.shape) == 4 else x[:][..., None]


def as_source(
    x: Any, y: Array, class_names: list[str], kind: str | None, rate: int | None
) -> Source:
    images = as_samples(x, kind)
    if not isinstance(images, list) or not images:
        data = Dataset(images, y, class_names, sample_rate=rate)
        needs_converting = rate and len(data) and (data.x.dtype.kind != "f" or data.x.shape[2] > 1)
        return _signals(list(images), y, class_names, rate) if needs_converting else data
    if kind == "signal" or (kind is None and _is_sound_file(images[0])):
        return _signals(images, y, class_names, rate)

    def load(size: Sequence[int] | None, channels: int | None) -> Dataset:
        shape = (*(size or LOADED_SIZE), channels or 3)
        pixels = storage.concatenate(_of_one_type(images, shape))
        return Dataset(pixels, y, class_names, paths=map(str, range(len(images))))

    return load


def _is_sound_file(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        from minidnn.data import folders  # Importing minidnn leaves the readers out.

        return folders.kind_by_name(os.fsdecode(item)) == "signal"
    return isinstance(item, bytes) and sounds.is_sound(item[:32])


def _signals(items: list[Any], y: Array, class_names: list[str], rate: int | None) -> Dataset:
    """Files at the commonest rate and the length that most fit in; arrays at the longest's."""
    if isinstance(items[0], list) or hasattr(items[0], "shape"):
        items = [np.asarray(item) for item in items]
        channels = 1 if rate else (*items[0].shape, 1)[1]
        shape = max(map(len, items)), channels
    else:
        found = [sounds.probe(item) for item in items]
        rate, length = sounds.common_timing(found, rate, None, "Classifier")
        shape = length, 1
    x = storage.concatenate(fitted_signal(item, shape, rate)[None] for item in items)
    return Dataset(x, y, class_names, sample_rate=rate)


def _of_one_type(images: list[Any], shape: tuple[int, ...]) -> Any:
    first = None
    for image in images:
        pixels = fitted(image, shape)
        first = first or pixels.dtype.name
        if pixels.dtype.name != first:
            raise DataError(f"Classifier: the images mix {first} and {pixels.dtype} pixels")
        yield pixels[None]
