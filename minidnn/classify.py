"""From images, sounds and signals, in files or in memory, to class names and probabilities."""

from __future__ import annotations

import io
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidnn.buffers import Array, Shape
from minidnn.data.images import conform, read_image
from minidnn.data.signals import fitted_signal, is_batch
from minidnn.errors import ArgumentError, DataError, ShapeError
from minidnn.model import IMAGE_READING, Model, engine_of
from minidnn.runtime.arrays import as_array
from minidnn.training.probabilities import missing_squash

# The metadata key for [black, white] in the training data, or None if its values were no pixels.
PIXEL_RANGE = "pixel_range"
EIGHT_BIT = [0, 255]
# The metadata key for the samples a second of the sound that a model takes.
SAMPLE_RATE = "sample_rate"
_CHANNEL_COUNTS = (1, 3, 4)
_SOURCES = (str, os.PathLike, bytes, bytearray, memoryview)


@dataclass(frozen=True, eq=False)
class Prediction(Mapping[str, Any]):
    """One image's class. The fields can be read as attributes or as keys."""

    label: str
    probability: float
    probabilities: Array  # In the order of the network's classes.

    def __getitem__(self, field: str) -> Any:
        return vars(self)[field]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prediction) and all(
            np.array_equal(self[field], other[field]) for field in self
        )


def classify(net: Model, images: Any) -> list[Prediction]:
    names = class_labels(net)
    return [
        Prediction(names[row.argmax()], float(row.max()), row)
        for rows in probabilities(net, images)
        for row in rows
    ]


def probabilities(net: Model, images: Any) -> Iterator[Array]:
    """(images, classes) arrays, for a few images at a time."""
    done = 0
    for batch in input_batches(net, images):
        outputs = net.predict(batch).reshape(len(batch), -1)
        finite = np.isfinite(outputs).all(axis=1)
        if not finite.all():
            raise DataError(
                f"classify: {noun_of(net)} {done + finite.argmin()} gives scores that are NaN or "
                "infinite"
            )
        yield _as_probabilities(net, outputs)
        done += len(batch)


def input_batches(net: Model, images: Any) -> Iterator[Array]:
    """What `predict` takes for these images or signals, a few at a time."""
    channels_first = net.data_format == "channels_first"
    if takes_signals(net):
        samples = _signals(net, images)
    else:
        shape = image_shape(net)
        each = _each(images, lambda array: _each_in_array(array, shape, channels_first))
        samples = (_prepared(net, image, shape) for image in each)
    while chunk := list(itertools.islice(samples, engine_of(net).chunk)):
        batch = np.stack(chunk)
        yield np.moveaxis(batch, -1, 1) if channels_first else batch


def takes_signals(net: Model) -> bool:
    return not isinstance(net.input, list) and len(net.input.shape) == 2


def sample_rate_of(net: Model) -> int | None:
    """That of the sound which the network takes, if it or its front end says."""
    rates = (getattr(layer, "sample_rate", None) for layer in net.layers)
    rate = next(filter(None, (*rates, net.metadata.get(SAMPLE_RATE))), None)
    return rate if isinstance(rate, int) else None


def noun_of(net: Model) -> str:
    """What messages call one of its samples."""
    return "image" if not takes_signals(net) else "sound" if sample_rate_of(net) else "signal"


def image_shape(net: Model) -> tuple[int, int, int]:
    """The (height, width, channels) that the network takes, whatever its data format."""
    if isinstance(net.input, list) or len(net.input.shape) != 3:
        raise ShapeError(
            "expected a network that takes one image, (height, width, channels), "
            f"but this one takes {net.input_shape}"
        )
    height, width, channels = net.input.shape
    return height, width, channels


def class_labels(net: Model) -> list[str]:
    """A name for each probability: the class names, or else their digits."""
    if isinstance(net.output, list) or math.prod(net.output.shape[:-1]) != 1:
        raise ShapeError(
            "expected a network that gives one score for each class, "
            f"but this one gives {net.output_shape}"
        )
    names = net.class_names or [str(index) for index in range(max(net.output.shape[-1], 2))]
    return names if len(names) > 1 else [f"not {names[0]}", names[0]]


def _as_probabilities(net: Model, outputs: Array) -> Array:
    values, squash = outputs.astype(np.float64), missing_squash(net.output, net.loss)
    if squash == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    elif squash == "softmax":
        values = np.exp(values - values.max(axis=1, keepdims=True))
        values /= values.sum(axis=1, keepdims=True)
    is_binary = outputs.shape[1] == 1
    return (np.hstack([1 - values, values]) if is_binary else values).astype(outputs.dtype)


def reading_of(net: Model) -> dict[str, Any]:
    """`read_image`'s options for this model. One that states none is older than they are."""
    stated, unstated = net.metadata.get(IMAGE_READING), {"depth": 16, "ground": "white"}
    if not isinstance(stated, Mapping):
        return unstated
    return {name: stated.get(name, value) for name, value in unstated.items()}


def fitted(image: Any, shape: Shape, depth: int | None = None, ground: str = "auto") -> Array:
    """One array, Pillow image or source for `read_image`, at this (height, width, channels)."""
    if isinstance(image, np.ndarray):
        return conform(image, shape[:2], shape[2], ground)
    source = _encoded(image) if hasattr(image, "getbands") else image
    return read_image(source, size=shape[:2], channels=shape[2], depth=depth, ground=ground)


def _prepared(net: Model, image: Any, shape: tuple[int, int, int]) -> Array:
    reading = reading_of(net)
    pixels = fitted(image, shape, **reading)
    scale = net.metadata.get(PIXEL_RANGE, EIGHT_BIT)
    if reading["depth"] != 16:
        scale = [0, 2 ** reading["depth"] - 1]
    if pixels.dtype != np.uint8 or scale == EIGHT_BIT:
        return pixels
    if scale is None:
        raise DataError(
            "classify: this model was trained on values that are not pixels, so an 8-bit image "
            "means nothing to it: pass arrays that are scaled as the training data was"
        )
    black, white = scale
    return np.asarray(pixels * ((white - black) / 255) + black, net.dtype)


def _signals(net: Model, signals: Any) -> Iterator[Array]:
    shape, rate = net.input.shape, sample_rate_of(net)

    def split(array: Any) -> Iterator[Array]:
        is_turned = net.data_format == "channels_first" and array.shape[-2:-1] == shape[1:]
        found = (*array.shape[:-2], *array.shape[:-3:-1]) if is_turned else array.shape
        rows: Iterable[Any] = (
            range(len(array)) if is_batch(found, shape[1], rate) else [slice(None)]
        )
        return (np.asarray(array[row]).T if is_turned else np.asarray(array[row]) for row in rows)

    return (fitted_signal(signal, shape, rate) for signal in _each(signals, split))


def _each(images: Any, split: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    """Single samples, as `fitted` and `fitted_signal` take them. `split` finds an array's."""
    if isinstance(images, _SOURCES) or hasattr(images, "read") or hasattr(images, "getbands"):
        yield images
    elif _is_numeric(images):
        yield from split(as_array("images", images))
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        for item in images:
            yield from _each(item, split)
    else:
        raise ArgumentError(
            f"classify: expected paths, bytes, files or arrays, got {type(images).__name__}"
        )


def _is_numeric(value: Any) -> bool:
    """An array of numbers, or nested lists of them."""
    if isinstance(value, list | tuple):
        while isinstance(value, list | tuple) and value:
            value = value[0]
        return isinstance(value, numbers.Real)
    return hasattr(value, "shape") and getattr(value.dtype, "kind", "f") not in "OSU"


def _each_in_array(array: Any, shape: tuple[int, int, int], channels_first: bool) -> Iterator[Any]:
    found = tuple(array.shape)
    if len(found) not in (2, 3, 4):
        raise ShapeError(f"classify: expected one image or a batch of images, got shape {found}")
    if len(found) == 2 or (len(found) == 3 and not _is_grey_batch(found, shape, channels_first)):
        yield _channels_last(np.asarray(array[:]), shape, channels_first)
    else:
        for index in range(found[0]):
            yield _channels_last(np.asarray(array[index]), shape, channels_first)


def _is_grey_batch(found: Shape, shape: tuple[int, int, int], channels_first: bool) -> bool:
    """Three axes are one image if they fit the network, or if one of them can be the channels."""
    if found == shape or (channels_first and found == (shape[2], *shape[:2])):
        return False
    if found[1:] == shape[:2]:
        return True
    counts = (*_CHANNEL_COUNTS, shape[2])
    return found[2] not in counts and not (channels_first and found[0] in counts)


def _channels_last(image: Array, shape: tuple[int, int, int], channels_first: bool) -> Array:
    """A channels-first network also takes what `read_image` gives, which has channels last."""
    if not channels_first or image.ndim == 2 or len(image) not in (*_CHANNEL_COUNTS, shape[2]):
        return image
    only_fits_last = image.shape == shape and image.shape[1:] != shape[:2]
    return image if only_fits_last else np.moveaxis(image, 0, -1)


def _encoded(image: Any) -> bytes:
    """A Pillow image as a file, so that its palette, alpha and rotation are read alike."""
    from PIL import ImageOps

    file = io.BytesIO()
    ImageOps.exif_transpose(image).save(file, "TIFF" if image.mode == "CMYK" else "PNG")
    return file.getvalue()
