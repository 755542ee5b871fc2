"""Pictures of what a network has learnt."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from minidnn.buffers import Array
from minidnn.classify import class_labels, input_batches, probabilities
from minidnn.data.images import conform
from minidnn.errors import ArgumentError
from minidnn.graph.layer import Layer, Tensor, label, upstream
from minidnn.layers import BatchNorm, Conv2D
from minidnn.layers.activation import Activation
from minidnn.model import engine_of
from minidnn.network import Graph, Network
from minidnn.plot.canvas import PLAIN, draw_image, mosaic, new_figure, stretched
from minidnn.plot.text import shortened
from minidnn.training.probabilities import logits_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_FILTERS, MOST_LAYERS, MAPS_IN_A_ROW = 128, 6, 12
PIXELS_PER_WEIGHT = 6
MOST_CAMS = 16


def filters(net: Network, *, layer: Layer | str | None = None) -> Figure:
    """The kernels of a Conv2D layer, by default the first. Each is scaled to its largest weight.

    Kernels of three input channels are drawn in colour. Of the others, the input channel with
    the largest weights is drawn, red where positive and blue where negative.
    """
    chosen = _convolutions(net, "filters")[0] if layer is None else _find(net, layer)
    if not isinstance(chosen, Conv2D):
        raise ArgumentError(f"filters: expected a Conv2D layer, got {label(chosen)}")
    kernels = np.moveaxis(chosen.get_weights()[0], -1, 0)
    title = f"{_some(min(len(kernels), MOST_FILTERS), len(kernels))} filters of {_name(chosen)}"
    kernels = kernels[:MOST_FILTERS]
    if kernels.shape[3] != 3:
        strongest = np.square(kernels).sum(axis=(1, 2), keepdims=True).argmax(axis=3, keepdims=True)
        kernels = np.take_along_axis(kernels, strongest, axis=3)
    largest = np.abs(kernels).max(axis=(1, 2, 3), keepdims=True)
    tiles = 0.5 + 0.5 * kernels / np.where(largest, largest, 1)
    tiles = tiles.repeat(PIXELS_PER_WEIGHT, axis=1).repeat(PIXELS_PER_WEIGHT, axis=2)

    is_colour = tiles.shape[3] == 3
    columns = min(len(tiles), 8 if len(tiles) <= 32 else 16)
    picture = mosaic(tiles, columns, gap=3, background=1.0 if is_colour else math.nan)
    width = max(0.6 * columns, 5)
    figure = new_figure(width, min(width * len(picture) / picture.shape[1], 8) + 0.5, title)
    axes = figure.subplots()
    axes.imshow(picture, cmap="coolwarm", vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()
    return figure


def feature_maps(net: Network, image: Any, *, layer: Layer | str | None = None) -> Figure:
    """What one image, as `classify` takes it, becomes inside the network.

    Draws the output of `layer`, or the first channels after each of a few convolutions.
    """
    x = next(input_batches(net, image), np.empty(0))
    if len(x) != 1:
        raise ArgumentError("feature_maps: expected exactly one image")
    if layer is None:
        layers = _convolutions(net, "feature_maps")
        spread = np.unique(np.linspace(0, len(layers) - 1, MOST_LAYERS).round().astype(int))
        shown = {layers[at]: _activated(net, layers[at].output) for at in spread}
    else:
        chosen = _find(net, layer)
        if len(chosen.output.shape) != 3:
            raise ArgumentError(f"feature_maps: {label(chosen)} gives no maps of height and width")
        shown = {chosen: chosen.output}
    backend = engine_of(net).parameters.backend
    outputs = Graph(net.input, list(shown.values()), backend, dtype=net.dtype).predict(x)
    arrays = [x, *(outputs if len(shown) > 1 else [outputs])]
    if net.data_format == "channels_first":
        arrays = [np.moveaxis(array, 1, -1) for array in arrays]

    most = MAPS_IN_A_ROW if layer is None else MOST_FILTERS
    pictures = [_maps(array[0, ..., :most]) for array in arrays[1:]]
    heights = [min(8.5 * len(picture) / picture.shape[1], 8) for picture in pictures]
    figure = new_figure(10, max(sum(heights) + 0.35 * len(heights), 1.8))
    grid = figure.add_gridspec(len(shown), 2, width_ratios=[1, 6], height_ratios=heights)
    axes = figure.add_subplot(grid[:, 0])
    draw_image(axes, arrays[0][0])
    axes.set_title("input", fontsize=9)
    for row, (source, tensor) in enumerate(shown.items()):
        height, width, channels = tensor.shape
        title = f"{_name(source)}: {_some(min(channels, most), channels)} maps of {height}×{width}"
        axes = figure.add_subplot(grid[row, 1])
        axes.imshow(pictures[row], cmap="viridis", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(title, loc="left", fontsize=9, **PLAIN)
        axes.set_axis_off()
    return figure


def grad_cam(net: Network, images: Any) -> Figure:
    """Where in each image, as `classify` takes them, the network finds the class that it answers.

    The heat is the positive part of the sum over channels of activation × gradient, in the last
    maps before the classifier, for that class's logit less the mean logit. After global average
    pooling that is Grad-CAM (Selvaraju et al. 2017). Draws the first 16 images.
    """
    batches = itertools.islice(
        (image for x in input_batches(net, images) for image in x), MOST_CAMS
    )
    x = np.array(list(batches))
    if not len(x):
        raise ArgumentError("grad_cam: expected at least one image")
    _convolutions(net, "grad_cam")
    answers = np.concatenate(list(probabilities(net, x)))
    heats, names = class_heat(net, x, answers.argmax(axis=1)), class_labels(net)

    columns = min(len(x), 4)
    rows = math.ceil(len(x) / columns)
    figure = new_figure(max(2.2 * columns, 4), 2.35 * rows + 0.4, "What the model looked at")
    for place, (image, heat, answer) in enumerate(zip(x, heats, answers, strict=True), start=1):
        axes = figure.add_subplot(rows, columns, place)
        draw_image(axes, _channels_last(net, image))
        shown = heat / (heat.max() or 1)
        axes.imshow(shown, cmap="inferno", vmin=0, vmax=1, alpha=0.55)
        title = f"{shortened(names[answer.argmax()], 20)} {answer.max():.0%}"
        axes.set_title(title, fontsize=9, **PLAIN)
    return figure


def class_heat(net: Network, x: Array, classes: Array) -> Array:
    """(images, height, width): what each place adds to the lead of that image's class."""

    def is_map(tensor: Tensor) -> bool:
        return len(tensor.shape) == 3 and tensor.shape[:2] != (1, 1)

    logits, backend = logits_of(net.output), engine_of(net).parameters.backend
    last = [tensor for tensor in upstream([logits], until=is_map) if is_map(tensor)]
    front = Graph(net.input, last, backend, dtype=net.dtype)
    back = Graph(last, logits, backend, dtype=net.dtype)
    maps = front.predict(x)
    shape = back.forward(maps).shape
    lead = np.eye(max(logits.shape[-1], 2))[classes]
    lead -= lead.mean(axis=1, keepdims=True)
    # A single logit is the second class's.
    gradients = back.backward(lead[:, -logits.shape[-1] :].reshape(shape))
    pairs = zip(maps, gradients, strict=True) if len(last) > 1 else [(maps, gradients)]

    heat = np.zeros((len(x), *net.input.shape[:2]))
    for values, gradient in pairs:
        for total, terms in zip(heat, values * gradient, strict=True):
            share = _channels_last(net, terms).sum(axis=2)
            total += conform(share, total.shape, 1)[..., 0] * share.size / total.size
    return np.maximum(heat, 0)


def _channels_last(net: Network, sample: Array) -> Array:
    return np.moveaxis(sample, 0, -1) if net.data_format == "channels_first" else sample


def _maps(values: Array) -> Array:
    """Each channel stretched, side by side."""
    tiles = np.stack([stretched(channel) for channel in np.moveaxis(values, -1, 0)])[..., None]
    zoom = math.ceil(48 / tiles.shape[2])  # Small maps would be dwarfed by the gaps.
    tiles = tiles.repeat(zoom, axis=1).repeat(zoom, axis=2)
    return mosaic(tiles, MAPS_IN_A_ROW, gap=tiles.shape[2] // 16, background=math.nan)


def _activated(net: Network, tensor: Tensor) -> Tensor:
    """Follow a convolution's output through its batch norm and activation."""
    for node in engine_of(net).topology.nodes:
        if tensor in node.operands and isinstance(node.layer, BatchNorm | Activation):
            tensor = node
    return tensor


def _convolutions(net: Network, caller: str) -> list[Layer]:
    found: list[Layer] = [layer for layer in net.layers if isinstance(layer, Conv2D)]
    if not found:
        raise ArgumentError(f"{caller}: the network has no Conv2D layer")
    return found


def _find(net: Network, layer: Layer | str) -> Layer:
    found = net.get_layer(layer) if isinstance(layer, str) else layer
    if found not in net.layers:
        raise ArgumentError(f"expected a layer of this network, or its name, got {layer!r}")
    return found


def _name(layer: Layer) -> str:
    return shortened(layer.name or "", 40)


def _some(shown: int, total: int) -> str:
    return str(total) if shown == total else f"{shown} of {total}"
