"""Pictures of how training went."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minidnn import arguments
from minidnn.buffers import Array
from minidnn.classify import class_labels, input_batches, noun_of, probabilities, takes_signals
from minidnn.errors import ArgumentError, ShapeError
from minidnn.layers import LogMel
from minidnn.network import Network, Sequential
from minidnn.plot.canvas import PLAIN, draw_image, new_figure
from minidnn.plot.text import shortened
from minidnn.training.class_names import matched
from minidnn.training.samples import is_dataset

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# With more classes, the cells have no room for counts, and then the axes none for names.
COUNTED_CLASSES, NAMED_CLASSES = 25, 60
MISTAKES_IN_A_ROW = 8


def learning_curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """A panel for each value that `fit` logged, with its validation curve if there is one."""
    names = [name for name in history if name[4:] not in history or name[:4] != "val_"]
    if not any(len(history[name]) for name in names):
        raise ArgumentError("learning_curves: the history has no epochs")
    figure = new_figure(4.2 * len(names), 3.1)
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if key in history:
                epochs = np.arange(len(history[key])) + 1
                axes.plot(
                    epochs, history[key], "o-" if len(epochs) <= 20 else "-", label=label, ms=4
                )
        axes.set_title(shortened(name, 40), **PLAIN)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if name.endswith("accuracy"):
            axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return figure


def confusion_matrix(
    counts: Any, class_names: Sequence[str] | None = None, *, noun: str = "image"
) -> Figure:
    """`counts[true, predicted]`, shaded as a share of the true class so that rare ones show.

    `noun` is what the title calls a sample.
    """
    counts = np.asarray(counts)
    names = range(len(np.atleast_1d(counts))) if class_names is None else class_names
    classes = len(names)
    if counts.shape != (classes, classes) or not classes:
        raise ShapeError(
            f"confusion_matrix: expected counts of shape {(classes, classes)}, got {counts.shape}"
        )
    labels = [shortened(str(name), 22) for name in names]
    side = min(2.3 + 0.36 * classes + 0.06 * max(map(len, labels)), 12)
    accuracy = counts.trace() / max(counts.sum(), 1)
    figure = new_figure(side + 0.6, side - 0.4)
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    bar = figure.colorbar(shading, shrink=0.7, label="share of the true class")
    bar.ax.yaxis.set_major_formatter("{x:.0%}")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_title(f"{accuracy:.1%} of {counts.sum():,} {noun}s right")
    if classes <= NAMED_CLASSES:
        slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(classes), labels, fontsize=9, **slanted, **PLAIN)
        axes.set_yticks(range(classes), labels, fontsize=9, **PLAIN)
    if classes <= COUNTED_CLASSES:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            count = str(counts[row, column])
            axes.text(column, row, count, color=colour, ha="center", va="center", fontsize=8)
    return figure


def worst_mistakes(net: Network, x: Any, y: Any = None, *, count: int = 24) -> Figure:
    """The samples of `x` that the network puts in a wrong class with the most confidence.

    Signals are drawn as a line for each channel, and sounds as the network's `LogMel` sees them.
    A data set stands for `x` and `y`, and its classes are matched to the network's by name.
    """
    if y is None and is_dataset(x):
        data = matched(x, net.class_names)
        x, y = data.x, data.y
    count = arguments.integer("worst_mistakes", "count", count)
    names, labels = class_labels(net), np.asarray(y).reshape(-1)
    samples = f"{noun_of(net)}s"
    best = [(row.argmax(), row.max()) for rows in probabilities(net, x) for row in rows]
    if len(labels) != len(best) or not np.isin(labels, range(len(names))).all():
        raise ShapeError(
            f"worst_mistakes: expected a label from 0 to {len(names) - 1} "
            f"for each of {len(best)} {samples}"
        )
    wrong = [row for row, (predicted, _) in enumerate(best) if predicted != labels[row]]
    shown = sorted(wrong, key=lambda row: best[row][1], reverse=True)[:count]
    if not shown:
        return new_figure(4, 0.5, f"No mistakes in {len(labels):,} {samples}")

    columns = min(len(shown), MISTAKES_IN_A_ROW)
    rows = math.ceil(len(shown) / columns)
    title = f"{len(wrong):,} of {len(labels):,} {samples} wrong, the most confident first"
    figure = new_figure(max(1.4 * columns, 5), 1.55 * rows + 0.4, title)
    draw = _drawing(net)
    for place, row in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, place)
        draw(axes, _image(net, x[row]))
        predicted, probability = best[row]
        truth, answer = shortened(names[int(labels[row])], 17), shortened(names[predicted], 12)
        axes.set_title(f"is {truth}\nsaid {answer} {probability:.0%}", fontsize=8, **PLAIN)
    return figure


def _drawing(net: Network) -> Callable[[Axes, Array], None]:
    """What draws one of its samples, given with channels last."""
    if not takes_signals(net):
        return draw_image
    found = next((layer for layer in net.layers if isinstance(layer, LogMel)), None)
    if found and found.input.shape != net.input.shape:
        found = None
    mel = found and Sequential([LogMel(**found.get_config())], net.input.shape, "numpy")

    def draw(axes: Axes, signal: Array) -> None:
        if mel:
            bands = mel.predict(signal[None])[0, ..., 0].T
            axes.imshow(bands, cmap="magma", origin="lower", aspect="auto", interpolation="nearest")
        else:
            axes.plot(signal, linewidth=0.7)
        axes.set(xticks=[], yticks=[])

    return draw


def _image(net: Network, source: Any) -> Array:
    (image,) = next(input_batches(net, source))
    return np.asarray(np.moveaxis(image, 0, -1) if net.data_format == "channels_first" else image)
