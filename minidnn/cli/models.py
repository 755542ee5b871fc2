"""The recipes of `minidnn train`: a network, its optimizer and its loss, sized from the data."""

from __future__ import annotations

import math
from typing import NamedTuple

import minidnn as nn
from minidnn import arguments
from minidnn.buffers import Shape

NAMES = ("default", "lenet", "convnet")
PEAK_RATE = 5e-3
# A small data set gets more epochs, so that it is trained for about LEAST_STEPS.
LEAST_EPOCHS, MOST_EPOCHS, LEAST_STEPS = 6, 100, 280
# Images with a longer side count as photos, in which the subject can be anywhere.
THUMBNAIL_SIDE = 32
# Shifting costs accuracy in a short run, and keeps a long one from learning its images by heart.
SHIFT_FROM_EPOCHS = 12
# So many samples can fill one more block, given more epochs and more weight decay.
MANY_SAMPLES, EPOCHS_FOR_MANY = 10_000, 8


class Recipe(NamedTuple):
    network: nn.Network  # Compiled, with a schedule that is `epochs` long.
    epochs: int
    batch_size: int


class Length(NamedTuple):
    epochs: int
    batch_size: int
    steps: int


def recipe(
    name: str,
    input_shape: Shape,
    classes: int,
    samples: int,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    backend: str = "auto",
    seed: int = 0,
    lr: float | None = None,
    value_range: tuple[float, float] = (0, 255),
) -> Recipe:
    """The named recipe for `samples` images whose values span `value_range`."""
    arguments.choice("recipe", "name", name, NAMES)
    has_many = samples >= MANY_SAMPLES
    least_epochs = EPOCHS_FOR_MANY if has_many else LEAST_EPOCHS
    if _is_photo(input_shape):
        least_epochs = SHIFT_FROM_EPOCHS
    length = run_length(samples, epochs, batch_size, least_epochs=least_epochs)
    schedule = nn.OneCycle(lr or PEAK_RATE, length.steps)
    if name == "default":
        layers, smoothing = _default(input_shape, length, has_many), 0.1
        optimizer: nn.Adam = nn.AdamW(schedule, weight_decay=0.05 if has_many else 0.01)
    else:
        layers, smoothing = _lenet() if name == "lenet" else _convnet(), 0.0
        optimizer = nn.Adam(schedule)
    low, high = value_range
    scaling = nn.Rescale(1 / (high - low), (0 - low) / (high - low))
    net = nn.Sequential([scaling, *layers, nn.Dense(classes)], input_shape, backend, seed)
    net.compile(optimizer, nn.SoftmaxCrossEntropy(smoothing))
    return Recipe(net, length.epochs, length.batch_size)


def run_length(
    samples: int,
    epochs: int | None,
    batch_size: int | None,
    *,
    least_epochs: int = LEAST_EPOCHS,
    least_steps: int = LEAST_STEPS,
) -> Length:
    """Fill in the epochs and the batch size that were not given."""
    batch_size = batch_size or _batch_size(samples)
    batches = math.ceil(samples / batch_size)
    epochs = epochs or min(max(math.ceil(least_steps / batches), least_epochs), MOST_EPOCHS)
    return Length(epochs, batch_size, epochs * batches)


def _batch_size(samples: int) -> int:
    """Few samples get small batches. A last batch under half full would upset batch norm."""
    aim = 64 if samples >= 2000 else 32 if samples >= 400 else 16
    sizes = range(min(aim, samples), 0, -1)
    return next(size for size in sizes if not 0 < samples % size < size / 2)


def _is_photo(input_shape: Shape) -> bool:
    return max(input_shape[:2]) > THUMBNAIL_SIDE


def _default(input_shape: Shape, length: Length, extra_block: bool) -> list[nn.Layer]:
    """Blocks of 3×3 convolution, batch norm and ReLU, with the image halved between them."""
    height, width, _ = input_shape
    is_photo = _is_photo(input_shape)
    last_side, filters = (4, 16) if is_photo else (8, 32)
    # However short the run, the running statistics must forget their initial values.
    momentum = max(0.1, round(1 - 1e-4 ** (1 / length.steps), 4))

    def block(filters: int) -> list[nn.Layer]:
        convolution = nn.Conv2D(filters, 3, padding="same", use_bias=False)
        return [convolution, nn.BatchNorm(momentum), nn.ReLU()]

    layers: list[nn.Layer] = []
    shift = min(height, width) // (8 if is_photo else 16)
    if shift and length.epochs >= SHIFT_FROM_EPOCHS:
        layers.append(nn.RandomShift(shift))
    layers += block(filters)
    while True:
        if max(height, width) > 3:
            window = min(height, 2), min(width, 2)
            height, width = height // window[0], width // window[1]
            layers.append(nn.MaxPool2D(window))
        filters = min(2 * filters, 64)
        layers += block(filters)
        if max(height, width) <= last_side:
            break
    if extra_block:
        layers += block(filters)
    if is_photo:
        return [*layers, nn.GlobalAvgPool2D(), nn.Dropout(0.1)]
    return [*layers, nn.Flatten(), nn.Dropout(0.3)]


def _lenet() -> list[nn.Layer]:
    return [
        *(nn.Conv2D(6, 5, padding="same"), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(16, 5), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Flatten(), nn.Dense(120), nn.ReLU(), nn.Dense(84), nn.ReLU()),
    ]


def _convnet() -> list[nn.Layer]:
    return [
        *(nn.Conv2D(32, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(64, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Flatten(), nn.Dropout(0.5)),
    ]
