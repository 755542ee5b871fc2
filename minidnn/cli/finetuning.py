"""Turning a saved or imported model into the start of a run on other data."""

from __future__ import annotations

import argparse

import numpy as np

import minidnn as nn
from minidnn.buffers import Array, Shape
from minidnn.classify import EIGHT_BIT, PIXEL_RANGE
from minidnn.cli import console, files
from minidnn.cli.models import Recipe, run_length
from minidnn.cli.pixels import Values
from minidnn.errors import ArgumentError, ShapeError
from minidnn.layers.base import Tensor
from minidnn.layers.reshaping import _View

LEAST_STEPS = 100
PEAK_RATE, PEAK_RATE_OF_HEAD = 1e-3, 1e-2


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
    length = run_length(samples, options.epochs, options.batch_size, LEAST_STEPS)
    peak = options.lr or (PEAK_RATE_OF_HEAD if options.freeze else PEAK_RATE)
    net.compile(nn.AdamW(nn.OneCycle(peak, length.steps)), nn.SoftmaxCrossEntropy(0.1))
    return Recipe(net, length.epochs, length.batch_size)


def _cut(base: nn.Network) -> tuple[Tensor, nn.Layer | None]:
    """What the base's last Dense layer reads, and that layer. Without one, its last features."""
    if isinstance(base.output, list):
        raise ShapeError(f"expected a model with one output, got {base.output_shape}")
    last: Tensor = base.output
    while isinstance(last._layer, nn.Softmax | nn.Sigmoid | _View):
        last = last._inputs[0]
    if isinstance(last._layer, nn.Dense) and len(last.shape) == 1:
        return last._inputs[0], last._layer
    return last, None


def _start_head(
    head: nn.Layer, names: list[str], old_head: nn.Layer | None, old_names: list[str]
) -> None:
    """Zeros, as a random head would push good features about. The same classes keep theirs."""
    weights = [np.zeros_like(array) for array in head.get_weights()]
    if old_head and sorted(names) == sorted(old_names) and old_head.output.shape == (len(names),):
        columns = [old_names.index(name) for name in names]
        for array, old in zip(weights, old_head.get_weights(), strict=False):
            array[...] = old[..., columns]
    else:
        console.note(f"Starting a new last layer for {len(names)} classes")
    head.set_weights(weights)


def _scaling(
    base: nn.Network, options: argparse.Namespace, values: Values, channels: int
) -> nn.Rescale | None:
    """The layer that brings the data's values to what the base expects, if they differ."""
    normalises = options.mean is not None or options.std is not None
    if normalises and _scales_itself(base):
        raise ArgumentError(f"{options.model} holds its own scaling: leave out --mean and --std")
    if normalises or (files.is_onnx(options.model) and not _scales_itself(base)):
        if not normalises:
            console.note("No --mean or --std was given, so the model gets pixels from 0 to 1")
        mean = _per_channel("--mean", options.mean or [0.0], channels)
        std = _per_channel("--std", options.std or [1.0], channels)
        if std.min() <= 0 or max(*std, *mean) > 1:
            raise ArgumentError(
                "--mean and --std are for pixels from 0 to 1, so neither can be above 1 and "
                f"--std must be above 0: got {mean.tolist()} and {std.tolist()}"
            )
        black, white = -mean / std, (1 - mean) / std
    else:
        expected = base.metadata.get(PIXEL_RANGE, EIGHT_BIT)
        if expected is None or values.pixel_range in (expected, None):
            return None
        black, white = np.array(expected, np.float64)
    low, high = values.pixel_range or values.span
    scale = (white - black) / (high - low)
    return nn.Rescale(scale.tolist(), (black - low * scale).tolist())


def _scales_itself(base: nn.Network) -> bool:
    for layer in base.layers:
        if isinstance(layer, nn.Rescale) or layer.get_weights():
            return isinstance(layer, nn.Rescale)
    return False


def _per_channel(option: str, numbers: list[float], channels: int) -> Array:
    if len(numbers) not in (1, channels):
        raise ArgumentError(
            f"{option}: expected one number, or one for each of the model's "
            f"{console.count(channels, 'channel')}, got {len(numbers)}"
        )
    return np.array(numbers)
