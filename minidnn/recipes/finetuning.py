"""Turning a saved or imported model into the start of a run on other data."""

from __future__ import annotations

import os

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.classify import EIGHT_BIT, PIXEL_RANGE
from minidnn.data import Dataset
from minidnn.errors import ArgumentError, ModelFileError, ShapeError
from minidnn.graph.layer import Input, Layer, Tensor
from minidnn.interop.onnx import from_onnx
from minidnn.network import Graph, Network
from minidnn.recipes.models import LEAST_EPOCHS, NAMES, Recipe, Settings, run_length
from minidnn.recipes.opening import is_onnx, open_model
from minidnn.recipes.pixels import Values, scales_pixels
from minidnn.recipes.wording import Voice, count, size
from minidnn.training.losses import SoftmaxCrossEntropy
from minidnn.training.optimizers import AdamW
from minidnn.training.probabilities import logits_of
from minidnn.training.schedules import OneCycle

LEAST_STEPS = 100
PEAK_RATE, PEAK_RATE_OF_HEAD = 1e-3, 1e-2


def open_base(settings: Settings, voice: Voice) -> Network | None:
    """The model to fine-tune, or None for a named recipe."""
    path, option = settings.model, voice.option
    if path in NAMES:
        for name in ("freeze", "mean", "std"):
            if getattr(settings, name):
                remedy = f"give {option('model')} a file"
                raise ArgumentError(f"{option(name)} is for fine-tuning: {remedy}")
        return None
    if not os.path.exists(path):
        raise ArgumentError(
            f"{option('model', path)}: no such file, and the names are {', '.join(NAMES)}"
        )
    try:
        return open_model(path, "numpy", voice, if_sizes_are_free=f"give {option('size')}")
    except ModelFileError:
        if not (settings.size and is_onnx(path)):
            raise
    # An ONNX model may leave its height and width free.
    refusals = []
    for shape in ((*settings.size, 3), (*settings.size, 1)):
        try:
            return from_onnx(path, "numpy", data_format="channels_last", input_shape=shape)
        except (ModelFileError, ShapeError) as error:
            refusals.append(error)
    raise refusals[0]


def recipe(
    base: Network, settings: Settings, data: Dataset, values: Values, voice: Voice
) -> Recipe:
    """The base's layers and weights, under a new last layer unless the classes are its own."""
    features, old_head = _cut(base)
    image = Input(data.x.shape[1:])
    trunk = Graph(base.input, features, "numpy", dtype=base.dtype)
    trunk.trainable = not settings.freeze
    scaling = _scaling(base, settings, values, image.shape[-1], voice)
    end = trunk(scaling(image) if scaling else image)
    if len(features.shape) == 3 and features.shape[:2] != (1, 1):
        end = layers.GlobalAvgPool2D()(end)
    elif len(features.shape) > 1:
        end = layers.Flatten()(end)

    head = layers.Dense(len(data.class_names))
    try:
        net = Graph(image, head(end), settings.backend, settings.seed)
    except ShapeError as error:
        raise ShapeError(
            f"{settings.model} cannot take images of {size(image.shape)}: {error}"
        ) from None
    _start_head(head, data.class_names, old_head, base.class_names or [], voice)
    epochs, batch_size, steps = run_length(settings, len(data), LEAST_EPOCHS, LEAST_STEPS)
    peak = settings.lr or (PEAK_RATE_OF_HEAD if settings.freeze else PEAK_RATE)
    net.compile(AdamW(OneCycle(peak, steps)), SoftmaxCrossEntropy(0.1))
    return Recipe(net, epochs, batch_size)


def _cut(base: Network) -> tuple[Tensor, Layer | None]:
    """The features that the base's last Dense layer reads, and that layer, if it ends in one."""
    if isinstance(base.output, list):
        raise ShapeError(f"expected a model with one output, got {base.output_shape}")
    last = next((layer for layer in reversed(base.layers) if layer.get_weights()), None)
    if isinstance(last, layers.Dense) and len(last.output.shape) == 1:
        return last.input, last
    return logits_of(base.output), None


def _start_head(
    head: Layer, names: list[str], old_head: Layer | None, old_names: list[str], voice: Voice
) -> None:
    """Zeros, as a random head would push good features about.

    The same classes keep theirs, unless another image size has changed the number of features.
    """
    weights = [np.zeros_like(array) for array in head.get_weights()]
    old_weights = old_head.get_weights() if old_head else []
    fits = bool(old_weights) and old_weights[0].shape == weights[0].shape
    if fits and sorted(names) == sorted(old_names):
        columns = [old_names.index(name) for name in names]
        for array, old in zip(weights, old_weights, strict=False):
            array[...] = old[..., columns]
    else:
        voice.note(f"Starting a new last layer for {len(names)} classes")
    head.set_weights(weights)


def _scaling(
    base: Network, settings: Settings, values: Values, channels: int, voice: Voice
) -> Layer | None:
    """The layer that brings the data's values to what the base expects, if they differ."""
    mean, std = voice.option("mean"), voice.option("std")
    if settings.mean or settings.std:
        if scales_pixels(base):
            raise ArgumentError(f"{settings.model} has its own scaling: leave out {mean} and {std}")
        black, white = _normalised_range(settings, channels, voice)
    elif is_onnx(settings.model) and not scales_pixels(base):
        voice.note(f"No {mean} or {std} was given, so the model gets pixels from 0 to 1")
        black, white = np.array([0.0, 1.0])
    else:
        expected = base.metadata.get(PIXEL_RANGE, EIGHT_BIT)
        if expected is None or values.pixel_range in (expected, None):
            return None
        black, white = np.array(expected, np.float64)
    low, high = values.pixel_range or values.span
    scale = (white - black) / (high - low)
    return layers.Rescale(scale.tolist(), (black - low * scale).tolist())


def _normalised_range(settings: Settings, channels: int, voice: Voice) -> tuple[Array, Array]:
    """What black and white become under the `mean` and `std` of the settings."""
    mean, std = np.array(settings.mean or [0.0]), np.array(settings.std or [1.0])
    names = voice.option("mean"), voice.option("std")
    for name, numbers in zip(names, (mean, std), strict=True):
        if len(numbers) not in (1, channels):
            raise ArgumentError(
                f"{name}: expected one number, or one for each of the model's "
                f"{count(channels, 'channel')}, got {len(numbers)}"
            )
    if std.min() <= 0:
        raise ArgumentError(f"{voice.option('std')} must be above 0, got {std.min():g}")
    white = 1
    if max(*mean, *std) > 1:
        voice.note(f"{' or '.join(names)} is above 1, so both are read for pixels from 0 to 255")
        white = 255
    return -mean / std, (white - mean) / std
