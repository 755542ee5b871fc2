"""The recipe for sound and other signals: one-dimensional convolutions, sized from the data."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.data import Dataset, storage
from minidnn.data.split import Rows
from minidnn.errors import ArgumentError, DataError
from minidnn.graph.layer import Input, Layer, Tensor
from minidnn.math import mean as mean_along
from minidnn.network import Graph, Sequential
from minidnn.recipes.models import AUGMENTED_LENGTH, Recipe, Settings, run_length
from minidnn.recipes.wording import Voice
from minidnn.training.losses import SoftmaxCrossEntropy
from minidnn.training.optimizers import AdamW
from minidnn.training.schedules import OneCycle

# The peak rate, weight decay and dropout. With several sensors, a wearer is easily learnt by heart.
USUAL, FOR_SENSORS = (1e-2, 0.05, 0.1), (3e-2, 0.2, 0.3)
LEAST_EPOCHS, LEAST_STEPS = 12, 600
# Pooling stops at LAST_LENGTH steps. A signal of more than FIRST_LENGTH is strided down to that.
FIRST_LENGTH, LAST_LENGTH, LEAST_BLOCKS = 256, 16, 3
# In seconds. Such a window is just a power of two at 8 and 16 kHz.
WINDOW, HOP = 0.032, 0.02
BANDS = 40
# So many sounds show the level and spread of each band.
MEASURED_SOUNDS = 256


def recipe(settings: Settings, data: Dataset, voice: Voice) -> Recipe:
    if settings.model != "default":
        raise ArgumentError(
            f"{voice.option('model', settings.model)} is for images: leave it out for signals"
        )
    longer = AUGMENTED_LENGTH if settings.augment else 1
    epochs, batch_size, steps = run_length(
        settings, len(data), longer * LEAST_EPOCHS, longer * LEAST_STEPS
    )
    shape, measured = data.x.shape[1:], data.x
    stack: list[Callable[[Tensor], Tensor]] = []
    if data.sample_rate:
        rows = np.linspace(0, len(data) - 1, min(len(data), MEASURED_SOUNDS)).astype(np.intp)
        front = Sequential(_front_end(data, voice), shape, settings.backend)
        measured = front.predict(Rows(data.x, rows))
        stack += _front_end(data, voice)
    length = measured.shape[1]
    stack.append(_standardising(measured))
    has_sensors = not data.sample_rate and shape[1] > 1
    rate, decay, dropout = FOR_SENSORS if has_sensors else USUAL
    if has_sensors:
        stack.append(_with_movements)
    if settings.augment is not False and length >= 16:
        stack.append(layers.RandomShift(length // 16))
    if settings.augment:
        stack += [layers.RandomErase((0.0, 0.2)), layers.GaussianNoise(0.1)]
    stack += [*_blocks(length, steps), layers.Dropout(dropout), layers.Dense(len(data.class_names))]
    signal = Input(shape)
    x: Tensor = signal
    for step in stack:
        x = step(x)
    net = Graph(signal, x, settings.backend, settings.seed)
    optimizer = AdamW(OneCycle(settings.lr or rate, steps), weight_decay=decay)
    net.compile(optimizer, SoftmaxCrossEntropy(0.1))
    return Recipe(net, epochs, batch_size)


def _front_end(data: Dataset, voice: Voice) -> list[Layer]:
    """From sound to a signal with a channel for each mel band."""
    rate, (length, channels) = data.sample_rate or 0, data.x.shape[1:]
    if channels > 1 or length < round(WINDOW * rate) or rate < 1000:
        raise DataError(
            f"the recipe for sound takes mono of at least {WINDOW} seconds and 1000 Hz, not "
            f"{length}x{channels} at {rate} Hz: see {voice.option('sample_rate')}"
        )
    bands = min(BANDS, rate // 100)
    return [layers.LogMel(rate, bands=bands, window=WINDOW, hop=HOP), layers.Reshape((-1, bands))]


def _standardising(x: Array) -> Layer:
    """Brings each channel to mean 0 and variance 1. One that never changes is only moved."""
    cells = math.prod(x.shape[:2])
    mean = sum(chunk.sum(axis=(0, 1), dtype=np.float64) for chunk in storage.chunks(x)) / cells
    if not np.isfinite(mean).all():
        raise DataError("the training signals hold NaN or infinite values")
    squares = sum(np.square(chunk - mean).sum(axis=(0, 1)) for chunk in storage.chunks(x))
    spread = np.sqrt(squares / cells)
    scale = 1 / np.where(spread > 1e-7 * np.abs(mean) + 1e-30, spread, 1)
    return layers.Rescale(scale, -mean * scale)


def _with_movements(x: Tensor) -> Tensor:
    """Adds each channel less its own mean, which tells how a sensor is worn, and tames peaks."""
    movements = x - mean_along(x, 1, keepdims=True)
    return layers.Asinh()(3 * layers.Concat()([x, movements]))


def _blocks(length: int, steps: int) -> list[Layer]:
    """Convolution, batch norm and ReLU, with the signal halved between them, and then averaged."""
    # However short the run, the running statistics must forget their initial values.
    momentum = max(0.1, round(1 - 1e-4 ** (1 / steps), 4))

    def block(filters: int, stride: int = 1) -> list[Layer]:
        convolution = layers.Conv1D(filters, max(5, 2 * stride + 1), stride, "same", use_bias=False)
        return [convolution, layers.BatchNorm(momentum), layers.ReLU()]

    stride = math.ceil(length / FIRST_LENGTH)
    stack, length, blocks = block(32, stride), math.ceil(length / stride), 1
    while length > LAST_LENGTH or blocks < LEAST_BLOCKS:
        if length > LAST_LENGTH:
            stack.append(layers.MaxPool1D(2))
            length //= 2
        stack += block(64)
        blocks += 1
    return [*stack, layers.GlobalAvgPool1D()]
