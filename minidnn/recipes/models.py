"""The named recipes: a network, its optimizer and its loss, sized from the data."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidnn import arguments, layers
from minidnn.buffers import Shape
from minidnn.errors import ArgumentError
from minidnn.graph.layer import Layer
from minidnn.model import MAX_SEED
from minidnn.network import Network, Sequential
from minidnn.training.losses import SoftmaxCrossEntropy
from minidnn.training.optimizers import Adam, AdamW
from minidnn.training.schedules import OneCycle

NAMES = ("default", "lenet", "convnet")
PEAK_RATE = 5e-3
# A small data set gets more epochs, so that it is trained for about LEAST_STEPS.
LEAST_EPOCHS, MOST_EPOCHS, LEAST_STEPS = 6, 100, 280
# Images with a longer side count as photos, in which the subject can be anywhere.
THUMBNAIL_SIDE = 32
# Shifting costs accuracy in a short run, and keeps a long one from learning its images by heart.
SHIFT_FROM_EPOCHS = 12
# Altered images take longer to learn.
AUGMENTED_LENGTH = 3
# So many samples can fill one more block, given more epochs and more weight decay.
MANY_SAMPLES, EPOCHS_FOR_MANY = 10_000, 8


class Settings(NamedTuple):
    """What the user chooses, as docs/command-line.md describes. None leaves it to the recipe."""

    model: str = "default"  # One of NAMES, a pretrained network's name, or a file.
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    size: list[int] | None = None
    balance: bool = False
    seed: int = 0
    freeze: bool = False
    mean: list[float] | None = None
    std: list[float] | None = None
    backend: str = "auto"
    augment: bool | None = None
    unfreeze: bool = False
    weights: str | None = None

    def checked(self, owner: str) -> Settings:
        """With values as Python's callers give them made plain, or refused."""

        def path(name: str, value: Any) -> str:
            if not isinstance(value, str | os.PathLike):
                raise ArgumentError(f"{owner}: {name} must be a name or a path, got {value!r}")
            return os.fsdecode(value)

        def numbers(name: str, value: Any) -> list[float]:
            return [arguments.number(owner, name, item) for item in np.ravel(value).tolist()]

        checks: dict[str, Callable[[str, Any], Any]] = {
            **dict.fromkeys(("model", "weights"), path),
            **dict.fromkeys(("mean", "std"), numbers),
            **dict.fromkeys(("epochs", "batch_size"), partial(arguments.integer, owner)),
            **dict.fromkeys(
                ("balance", "freeze", "unfreeze", "augment"), partial(arguments.flag, owner)
            ),
            "lr": partial(arguments.number, owner, above=0),
            "size": lambda name, value: list(arguments.sizes(owner, name, value, 2)),
            "seed": partial(arguments.integer, owner, least=0, most=MAX_SEED),
        }
        changes = {
            name: check(name, getattr(self, name))
            for name, check in checks.items()
            if getattr(self, name) is not None or self._field_defaults[name] is not None
        }
        return self._replace(**changes)


class Recipe(NamedTuple):
    network: Network  # Compiled, with a schedule that is `epochs` long.
    epochs: int
    batch_size: int


def recipe(
    settings: Settings, shape: Shape, classes: int, samples: int, span: Sequence[float] = (0, 255)
) -> Recipe:
    """The named recipe for `samples` images of this shape, with values from span[0] to span[1]."""
    name = arguments.choice("recipe", "model", settings.model, NAMES)
    has_many = samples >= MANY_SAMPLES
    least_epochs = EPOCHS_FOR_MANY if has_many else LEAST_EPOCHS
    if is_photo(shape):
        least_epochs = SHIFT_FROM_EPOCHS
    longer = AUGMENTED_LENGTH if settings.augment else 1
    epochs, batch_size, steps = run_length(
        settings, samples, longer * least_epochs, longer * LEAST_STEPS
    )
    schedule = OneCycle(settings.lr or PEAK_RATE, steps)
    if name == "default":
        shifts = settings.augment is None and epochs >= SHIFT_FROM_EPOCHS
        stack, smoothing = _default(shape, shifts, steps, has_many), 0.1
        optimizer: Adam = AdamW(schedule, weight_decay=0.05 if has_many else 0.01)
    else:
        stack, smoothing = _lenet() if name == "lenet" else _convnet(), 0.0
        optimizer = Adam(schedule)
    low, high = span
    scaling = layers.Rescale(1 / (high - low), (0 - low) / (high - low))
    stack = [
        scaling,
        *(augmentation(shape) if settings.augment else ()),
        *stack,
        layers.Dense(classes),
    ]
    net = Sequential(stack, shape, settings.backend, settings.seed)
    net.compile(optimizer, SoftmaxCrossEntropy(smoothing))
    return Recipe(net, epochs, batch_size)


def augmentation(shape: Shape) -> list[Layer]:
    """Grey images are not mirrored, as so many of them are letters, digits or charts."""
    stack: list[Layer] = [layers.RandomFlip()] if shape[-1] == 3 else []
    stack.append(layers.RandomAffine(10, 0.08, (0.9, 1.15)))
    return [*stack, layers.RandomColor(0.2, 0.2, 0.2 if shape[-1] == 3 else 0.0)]


def run_length(
    settings: Settings, samples: int, least_epochs: int, least_steps: int = LEAST_STEPS
) -> tuple[int, int, int]:
    """The epochs and the batch size, chosen where they are not set, and the steps they make."""
    batch_size = settings.batch_size or _batch_size(samples)
    batches = math.ceil(samples / batch_size)
    enough = max(math.ceil(least_steps / batches), least_epochs)
    epochs = settings.epochs or min(enough, MOST_EPOCHS)
    return epochs, batch_size, epochs * batches


def _batch_size(samples: int) -> int:
    """Few samples get small batches. A last batch under half full would upset batch norm."""
    aim = 64 if samples >= 2000 else 32 if samples >= 400 else 16
    sizes = range(min(aim, samples), 0, -1)
    return next(size for size in sizes if not 0 < samples % size < size / 2)


def is_photo(input_shape: Shape) -> bool:
    return max(input_shape[:2]) > THUMBNAIL_SIDE


def _default(input_shape: Shape, shifts: bool, steps: int, extra_block: bool) -> list[Layer]:
    """Blocks of 3×3 convolution, batch norm and ReLU, with the image halved between them."""
    height, width, _ = input_shape
    is_large = is_photo(input_shape)
    last_side, filters = (4, 16) if is_large else (8, 32)
    # However short the run, the running statistics must forget their initial values.
    momentum = max(0.1, round(1 - 1e-4 ** (1 / steps), 4))

    def block(filters: int) -> list[Layer]:
        convolution = layers.Conv2D(filters, 3, padding="same", use_bias=False)
        return [convolution, layers.BatchNorm(momentum), layers.ReLU()]

    stack: list[Layer] = []
    shift = min(height, width) // (8 if is_large else 16)
    if shift and shifts:
        stack.append(layers.RandomShift(shift))
    stack += block(filters)
    while True:
        if max(height, width) > 3:
            window = min(height, 2), min(width, 2)
            height, width = height // window[0], width // window[1]
            stack.append(layers.MaxPool2D(window))
        filters = min(2 * filters, 64)
        stack += block(filters)
        if max(height, width) <= last_side:
            break
    if extra_block:
        stack += block(filters)
    if is_large:
        return [*stack, layers.GlobalAvgPool2D(), layers.Dropout(0.1)]
    return [*stack, layers.Flatten(), layers.Dropout(0.3)]


def _lenet() -> list[Layer]:
    return [
        *(layers.Conv2D(6, 5, padding="same"), layers.ReLU(), layers.MaxPool2D(2)),
        *(layers.Conv2D(16, 5), layers.ReLU(), layers.MaxPool2D(2)),
        *(layers.Flatten(), layers.Dense(120), layers.ReLU(), layers.Dense(84), layers.ReLU()),
    ]


def _convnet() -> list[Layer]:
    return [
        *(layers.Conv2D(32, 3), layers.ReLU(), layers.MaxPool2D(2)),
        *(layers.Conv2D(64, 3), layers.ReLU(), layers.MaxPool2D(2)),
        *(layers.Flatten(), layers.Dropout(0.5)),
    ]
