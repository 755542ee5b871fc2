"""Training a network's last layer alone, on features that are computed once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.data import Dataset, storage
from minidnn.data.split import Rows
from minidnn.graph.layer import Input
from minidnn.model import engine_of
from minidnn.network import Graph, Network
from minidnn.training.callbacks import Callback
from minidnn.training.loop import History
from minidnn.training.losses import SoftmaxCrossEntropy
from minidnn.training.optimizers import Adam
from minidnn.training.schedules import OneCycle

LEAST_EPOCHS, LEAST_STEPS, PEAK_RATE = 20, 500, 5e-3
# Logistic regression's C, for features whose mean square length is 1.
INVERSE_PENALTY = 30
# An earlier stage counts for much on pictures that are unlike the base's, and else for little.
EARLIER_WEIGHTS = (0.25, 0.5, 1.0)
MOST_COMPARED, RIDGES = 1000, (0.1, 0.3, 1.0)
AUGMENTED_VIEWS = 3


class Stopped(Exception):
    """The network's `stop_training` was set."""


class Plan(NamedTuple):
    epochs: int
    batch_size: int
    lr: float | None
    balance: bool
    seed: int


class Head(NamedTuple):
    weights: list[Array]  # For the network's last layer.
    history: History
    on_features: Network  # Gives the logits that the network gives with those weights.


def features(
    net: Network, parts: list[Dataset], augmenter: Network | None, verbose: bool
) -> list[Dataset]:
    """What the last layer reads. With `augmenter`, altered copies follow the first part's own."""
    trunk = Graph(net.input, net.layers[-1].input, net.backend)
    # Small batches of large images are no slower, and take less memory.
    step = max(engine_of(trunk).chunk // 3, 1)
    views = [1 + AUGMENTED_VIEWS * bool(augmenter), *[1] * (len(parts) - 1)]
    total = sum(len(part) * count for part, count in zip(parts, views, strict=True))
    from tqdm import tqdm

    hidden = None if verbose else True

    def blocks(x: Any, count: int) -> Iterator[Array]:
        for view in range(count):
            for start in range(0, len(x), step):
                if net.stop_training:
                    raise Stopped
                images = x[start : start + step]
                if view and augmenter:
                    images = augmenter.forward(images, training=True)
                yield trunk.predict(images)
                bar.update(len(images))

    with tqdm(desc="features", total=total, unit="image", leave=False, disable=hidden) as bar:
        return [
            Dataset(
                storage.concatenate(blocks(part.x, count)), np.tile(part.y, count), part.class_names
            )
            for part, count in zip(parts, views, strict=True)
        ]


def train(
    net: Network, data: Dataset, images: int, unseen: Dataset | None, plan: Plan, verbose: bool
) -> Head:
    """Logistic regression on `features` of so many images, as a correction to the last layer.

    The penalty therefore pulls towards what that layer knew, which for a new one is nothing.
    """
    last = net.layers[-1]
    mean, scale = _standardisation(data, images, _earlier_width(net))
    x = Input(last.input.shape)
    old, correction = (layers.Dense(len(data.class_names), initializer="zeros") for _ in range(2))
    old.trainable = False
    standard = layers.Rescale(scale, -mean * scale)(x)
    head = Graph(x, layers.Add()([old(x), correction(standard)]), net.backend, plan.seed)
    old.set_weights(last.get_weights())

    steps = plan.epochs * -(-len(data) // plan.batch_size)
    decay = len(mean) / (INVERSE_PENALTY * images)
    head.compile(
        Adam(OneCycle(plan.lr or PEAK_RATE, steps), weight_decay=decay), SoftmaxCrossEntropy()
    )
    history = head.fit(
        data,
        epochs=plan.epochs,
        batch_size=plan.batch_size,
        validation_data=unseen,
        class_weight="balanced" if plan.balance else None,
        callbacks=[_StopWith(net)],
        verbose=verbose,
    )
    (kernel, bias), (old_kernel, old_bias) = correction.get_weights(), old.get_weights()
    kernel = kernel * scale[:, None]
    weights = [old_kernel + kernel, old_bias + bias - (mean[:, None] * kernel).sum(axis=0)]
    return Head(weights, history, head)


class _StopWith(Callback):
    def __init__(self, leader: Network) -> None:
        self.leader = leader

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self.leader.stop_training:
            raise Stopped


def _earlier_width(net: Network) -> int:
    """How many of the features come from an earlier stage."""
    joined = net.layers[-1].input
    return int(joined.inputs[0].shape[0]) if isinstance(joined.layer, layers.Concat) else 0


def _standardisation(data: Dataset, images: int, earlier: int) -> tuple[Array, Array]:
    """The mean, and the scale that gives the features a mean variance of 1."""
    mean = sum(chunk.sum(axis=0, dtype=np.float64) for chunk in storage.chunks(data.x)) / len(data)
    squares = (np.square(chunk - mean).sum(axis=0) for chunk in storage.chunks(data.x))
    variances = [part for part in np.split(sum(squares) / len(data), [earlier]) if len(part)]
    scale = np.concatenate([_unit_scale(variance) for variance in variances])
    if earlier:
        rows = np.linspace(0, images - 1, min(images, MOST_COMPARED)).astype(np.intp)
        weight = _earlier_weight((Rows(data.x, rows)[:] - mean) * scale, data.y[rows], earlier)
        scale[:earlier] *= weight
        scale /= np.hypot(weight, 1)
    return np.asarray(mean), scale * np.sqrt(len(scale))


def _unit_scale(variance: Array) -> Array:
    """To a mean square length of about 1. A feature that is nearly constant is not blown up."""
    floored = (variance + variance.mean()) / 2
    return np.asarray(1 / np.sqrt(np.where(floored > 1e-20, floored, 1) * len(variance)))


def _earlier_weight(x: Array, y: Array, earlier: int) -> float:
    """By the leave-one-out error of ridge regression, which has a closed form."""
    early, late = (part @ part.T for part in np.split(x, [earlier], axis=1))
    targets = y[:, None] == np.unique(y)

    def error(weight: float, ridge: float) -> float:
        kernel = (weight**2 * early + late) / (weight**2 + 1) + 1
        inverse = np.linalg.inv(kernel + ridge * np.eye(len(y)))
        return float(np.square(inverse @ targets / inverse.diagonal()[:, None]).sum())

    return min(EARLIER_WEIGHTS, key=lambda weight: min(error(weight, ridge) for ridge in RIDGES))
