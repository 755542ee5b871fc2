"""Turning a saved or imported model into the start of a run on other data."""

from __future__ import annotations

import argparse

import numpy as np

import minidnn as nn
from minidnn.buffers import Array, Shape
from minidnn.classify import EIGHT_BIT, PIXEL_RANGE
from minidnn.cli import console, files
from minidnn.cli.models import Recipe, run_length
from minidnn.cli.pixels import Values, scales_pixels
from minidnn.errors import ArgumentError, ModelFileError, ShapeError
from minidnn.graph.layer import Tensor
from minidnn.training.probabilities import logits_of

LEAST_STEPS = 100
PEAK_RATE, PEAK_RATE_OF_HEAD = 1e-3, 1e-2


def open_base(path: str, size: list[int] | None) -> nn.Network:
    """An ONNX model may leave its height and width free, and then needs `size`."""
    try:
        return files.open_model(path, "numpy", if_sizes_are_free="give --size")
    except ModelFileError:
        if not (size and files.is_onnx(path)):
            raise
    refusals = []
    for shape in ((*size, 3), (*size, 1)):
        try:
            return nn.from_onnx(path, "numpy", data_format="channels_last", input_shape=shape)
        except (ModelFileError, ShapeError) as error:
            refusals.append(error)
    raise refusals[0]


def recipe(
    base: nn.Network,
    options: argparse.Namespace,
    input_shape: Shape,
    class_names: list[str],
    samples: int,
    values: Values,
) -> Recipe:
    """The base's layers and weights, under a new last layer unless the classes are its own."""
    features, old_head = _cut(base)
    image = nn.Input(input_shape)
    trunk = nn.Graph(base.input, features, "numpy", dtype=base.dtype)
    trunk.trainable = not options.freeze
    scaling = _scaling(base, options, values, input_shape[-1])
    end = trunk(scaling(image) if scaling else image)
    if len(features.shape) == 3:
        end = (nn.Flatten() if features.shape[:2] == (1, 1) else nn.GlobalAvgPool2D())(end)
    elif len(features.shape) > 1:
        end = nn.Flatten()(end)

    head = nn.Dense(len(class_names))
    try:
        net = nn.Graph(image, head(end), options.backend or "auto", options.seed)
    except ShapeError as error:
        raise ShapeError(
            f"{options.model} cannot take images of {console.size(input_shape)}: {error}"
        ) from None
    _start_head(head, class_names, old_head, base.class_names or [])
    length = run_length(samples, options.epochs, options.batch_size, least_steps=LEAST_STEPS)
    peak = options.lr or (PEAK_RATE_OF_HEAD if options.freeze else PEAK_RATE)
    net.compile(nn.AdamW(nn.OneCycle(peak, length.steps)), nn.SoftmaxCrossEntropy(0.1))
    return Recipe(net, length.epochs, length.batch_size)


def _cut(base: nn.Network) -> tuple[Tensor, nn.Layer | None]:
    """The features that the base's last Dense layer reads, and that layer, if it ends in one."""
    if isinstance(base.output, list):
        raise ShapeError(f"expected a model with one output, got {base.output_shape}")
    last = next((layer for layer in reversed(base.layers) if layer.get_weights()), None)
    if isinstance(last, nn.Dense) and len(last.output.shape) == 1:
        return last.input, last
    features: Tensor = base.output
    features = logits_of(features)
    return features, None


def _start_head(
    head: nn.Layer, names: list[str], old_head: nn.Layer | None, old_names: list[str]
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
        console.note(f"Starting a new last layer for {len(names)} classes")
    head.set_weights(weights)


def _scaling(
    base: nn.Network, options: argparse.Namespace, values: Values, channels: int
) -> nn.Rescale | None:
    """The layer that brings the data's values to what the base expects, if they differ."""
    if options.mean or options.std:
        if scales_pixels(base):
            raise ArgumentError(f"{options.model} has its own scaling: leave out --mean and --std")
        black, white = _normalised_range(options, channels)
    elif files.is_onnx(options.model) and not scales_pixels(base):
        console.note("No --mean or --std was given, so the model gets pixels from 0 to 1")
        black, white = np.array([0.0, 1.0])
    else:
        expected = base.metadata.get(PIXEL_RANGE, EIGHT_BIT)
        if expected is None or values.pixel_range in (expected, None):
            return None
        black, white = np.array(expected, np.float64)
    low, high = values.pixel_range or values.span
    scale = (white - black) / (high - low)
    return nn.Rescale(scale.tolist(), (black - low * scale).tolist())


def _normalised_range(options: argparse.Namespace, channels: int) -> tuple[Array, Array]:
    """What black and white become under --mean and --std."""
    mean = _per_channel("--mean", options.mean or [0.0], channels)
    std = _per_channel("--std", options.std or [1.0], channels)
    if std.min() <= 0:
        raise ArgumentError(f"--std must be above 0, got {std.min():g}")
    white = 1
    if max(*mean, *std) > 1:
        console.note("--mean or --std is above 1, so both are read for pixels from 0 to 255")
        white = 255
    return -mean / std, (white - mean) / std


def _per_channel(option: str, numbers: list[float], channels: int) -> Array:
    if len(numbers) not in (1, channels):
        raise ArgumentError(
            f"{option}: expected one number, or one for each of the model's "
            f"{console.count(channels, 'channel')}, got {len(numbers)}"
        )
    return np.array(numbers)
