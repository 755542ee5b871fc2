"""From what a reader found to a Dataset: the layout of samples and the numbering of classes."""

from __future__ import annotations

import math
import unicodedata
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data import storage
from minidnn.data.dataset import Dataset
from minidnn.data.images import conform
from minidnn.data.parts import Options, Part, spellings
from minidnn.data.sounds import padded
from minidnn.errors import DataError, ShapeError, listing, warn


def assemble(train: Part, options: Options) -> Dataset:
    """Check a part and its test part, and give them one shape and one list of classes."""
    options = replace(options, kind=_kind(train, options))
    if options.kind == "signal" and options.length is None and train.is_padded:
        options = replace(options, length=max(part.x.shape[1] for part in train.both()))
    x, labels = _samples(train, options), _labels(train)
    classes = np.unique(labels)
    names = [str(label) for label in classes.tolist()]
    if train.class_names is not None:
        names = _stated_names(train)
        classes = np.array(names) if labels.dtype.kind == "U" else np.arange(len(names))
    dataset = Dataset(x, _positions(labels, classes, train.origin), names, paths=train.paths)
    if train.test is not None:
        dataset.test = _test_set(train.test, dataset, classes, options)
    for part in filter(None, [dataset, dataset.test]):
        part.sample_rate, part.reading = train.sample_rate, dict(train.reading)
    for alike in [] if options.match_case or train.class_names else spellings(names):
        warn(
            f"{train.origin}: kept {listing(alike)} as separate classes, though they read the "
            "same: spell them alike, or say that this is meant with match_case=True"
        )
    return dataset


def _kind(part: Part, options: Options) -> str:
    """Arrays are images unless told otherwise, with a warning if they look like signals."""
    if part.kind and options.kind not in (None, part.kind):
        raise DataError(f"{part.origin}: holds {part.kind}s, but {options.kind}s are asked for")
    if kind := part.kind or options.kind:
        return kind
    x = part.x
    if x.dtype.kind != "f" or not x.size or options.size:
        return "image"
    is_strip = x.ndim == 3 and x.shape[1] >= 8 * x.shape[2]
    is_real = False
    if x.ndim == 2 and x.shape[1] > 16 and image_shape(x.shape[1], options):
        first = next(storage.chunks(x))
        is_real = first.min() < 0 or (first.max() > 1 and (first != np.rint(first)).any())
    if is_strip or is_real:
        warn(
            f"{part.origin}: took each sample, real values of shape {x.shape[1:]}, as a picture. "
            "Say what it is with kind='signal' or kind='image'"
        )
    return "image"


def _test_set(test: Part, train: Dataset, classes: NDArray[Any], options: Options) -> Dataset:
    x, labels = _samples(test, options), _labels(test)
    if x.shape[1:] != train.x.shape[1:]:
        raise DataError(
            f"{test.origin}: the test {options.kind}s have shape {x.shape[1:]}, "
            f"but the training {options.kind}s {train.x.shape[1:]}"
        )
    if test.class_names is not None and _stated_names(test) != train.class_names:
        raise DataError(f"{test.origin}: the class names differ from the training part's")
    if "U" in (labels.dtype.kind, classes.dtype.kind):
        labels, classes = labels.astype(str), classes.astype(str)
    unseen = np.setdiff1d(labels, classes[np.unique(train.y)])
    if unseen.size:
        raise DataError(
            f"{test.origin}: class {listing(unseen.tolist())} is only in the test part, "
            "so it cannot be learnt"
        )
    y = _positions(labels, classes, test.origin)
    return Dataset(x, y, train.class_names, paths=test.paths)


def _stated_names(part: Part) -> list[str]:
    names = [unicodedata.normalize("NFC", name) for name in part.class_names or []]
    if not names or "" in names or len(set(names)) != len(names):
        raise DataError(f"{part.origin}: expected distinct class names, found {listing(names)}")
    return names


def _positions(labels: NDArray[Any], classes: NDArray[Any], origin: str) -> NDArray[np.int64]:
    """Where each label stands in `classes`."""
    unknown = np.flatnonzero(~np.isin(labels, classes))
    if unknown.size:
        raise DataError(
            f"{origin}: sample {unknown[0]} has label {labels[unknown[0]].item()!r}, "
            f"which is not one of the {len(classes)} named classes"
        )
    order = np.argsort(classes)
    return order[np.searchsorted(classes, labels, sorter=order)].astype(np.int64)


def _labels(part: Part) -> NDArray[Any]:
    """One label a sample, as int64 or as NFC text."""
    labels = part.labels
    if labels.ndim not in (1, 2) or len(labels) != len(part.x) or not labels.size:
        raise DataError(
            f"{part.origin}: expected one label for each of {len(part.x):,} images, "
            f"found labels of shape {labels.shape}"
        )
    if labels.ndim == 2:
        labels = labels[:, 0] if labels.shape[1] == 1 else _from_one_hot(labels, part.origin)
    if labels.dtype.kind == "U":
        labels = np.array([unicodedata.normalize("NFC", label) for label in labels.tolist()])
        _refuse(labels == "", part.origin, "has an empty label")
        return labels
    with np.errstate(invalid="ignore"):
        whole = np.array(labels, dtype=np.int64)
        _refuse(whole != labels, part.origin, "has a label that is not a whole number")
    return whole


def _from_one_hot(labels: NDArray[Any], origin: str) -> NDArray[Any]:
    if labels.dtype.kind == "U":
        raise DataError(f"{origin}: expected one label an image, found {labels.shape[1]}")
    one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
    _refuse(~one_hot, origin, f"has {labels.shape[1]} labels that are not one-hot")
    return np.asarray(labels.argmax(axis=1))


def _refuse(wrong: Any, origin: str, cause: str, first: int = 0) -> None:
    if wrong.any():
        raise DataError(f"{origin}: sample {first + wrong.argmax()} {cause}")


def _samples(part: Part, options: Options) -> NDArray[Any]:
    if options.kind == "signal" and options.size:
        raise DataError(f"{part.origin}: holds signals, but images are asked for")
    if options.sample_rate and not part.sample_rate:
        raise DataError(f"{part.origin}: holds no sound files, so sample_rate= cannot convert it")
    return _signals(part, options) if options.kind == "signal" else _images(part, options)


def _check_finite(x: NDArray[Any], origin: str, noun: str) -> None:
    first = 0
    for chunk in storage.chunks(x) if x.dtype.kind == "f" else ():
        finite = np.isfinite(chunk).reshape(len(chunk), -1).all(axis=1)
        _refuse(~finite, origin, f"has a {noun} that is NaN or infinite", first)
        first += len(chunk)


def _signals(part: Part, options: Options) -> NDArray[Any]:
    """The part's signals as float32 of (N, length, channels), cut or padded to `length`."""
    x, channels = part.x, options.channels
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3) or not x.size:
        raise DataError(
            f"{part.origin}: expected signals as numbers of shape (N, length) or "
            f"(N, length, channels), found {x.dtype} of shape {x.shape}"
        )
    if x.ndim == 2:
        x = x.reshape(len(x), -1, channels if channels and x.shape[1] % channels == 0 else 1)
    elif x.shape[2] != channels and x.shape[1] == channels:
        x = x.transpose(0, 2, 1)
    elif channels is None and x.shape[2] > 4 * x.shape[1]:
        warn(
            f"{part.origin}: took each signal as {x.shape[1]} steps of {x.shape[2]} channels. "
            f"Confirm that with channels={x.shape[2]}, or turn it round with channels={x.shape[1]}"
        )
    if channels not in (None, x.shape[2]):
        raise DataError(f"{part.origin}: expected {channels} channels, found shape {part.x.shape}")
    length = options.length or x.shape[1]
    if x.dtype != np.float32 or length != x.shape[1]:
        with np.errstate(over="ignore"):
            x = storage.concatenate(padded(signal, length)[np.newaxis] for signal in x)
    if not part.sample_rate:  # Sounds were checked one by one.
        _check_finite(x, part.origin, "value")
    return x


def _images(part: Part, options: Options) -> NDArray[Any]:
    """The part's images as (N, H, W, C), at the size and channels asked for."""
    x = _channels_last(part, options)
    _check_finite(x, part.origin, "pixel")
    if options.size in (None, x.shape[1:3]) and options.channels in (None, x.shape[3]):
        return x
    try:
        with options.progress("Converting images", iterable=x, unit="image", delay=1) as images:
            return storage.concatenate(
                conform(image, options.size, options.channels, options.ground)[np.newaxis]
                for image in images
            )
    except ShapeError as error:
        raise DataError(f"{part.origin}: {error}") from error


def _channels_last(part: Part, options: Options) -> NDArray[Any]:
    x = part.x
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4):
        raise DataError(
            f"{part.origin}: expected images as numbers of shape (N, H, W), (N, H, W, C) or "
            f"(N, pixels), found {x.dtype} of shape {x.shape}"
        )
    if not x.size:
        raise DataError(f"{part.origin}: holds no images (their shape is {x.shape})")
    if x.dtype.kind == "b":
        x = x.view(np.uint8)
    if x.ndim == 2:
        shape = image_shape(x.shape[1], options)
        if shape is None:
            raise DataError(
                f"{part.origin}: {x.shape[1]} values a sample make no square image: if they are "
                "all pixels, give the images' size as (height, width); for signals, kind='signal'"
            )
        return x.reshape(len(x), *shape)
    if x.ndim == 3:
        return x[..., np.newaxis]
    if x.shape[1] in (1, 3) and x.shape[3] > 4:  # PyTorch's layout
        return x.transpose(0, 2, 3, 1)
    return x


def image_shape(values: int, options: Options) -> tuple[int, int, int] | None:
    """The image that a flat row of values makes: of the size asked for if it fits, else square."""
    grey, colour = math.isqrt(values), math.isqrt(values // 3)
    shapes = [(grey, grey, 1), (colour, colour, 3)] if colour > 1 else [(grey, grey, 1)]
    if options.size:
        size = options.size
        shapes = [(*size, 1), (*size, options.channels or 1), *shapes, (*size, 3)]
    return next((shape for shape in shapes if math.prod(shape) == values > 0), None)
