"""Comparing a network's gradients with finite differences of its loss."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array
from minidnn.errors import ArgumentError, DataError
from minidnn.model import Model, engine_of, restored, snapshot_of, trainer_of
from minidnn.runtime.arrays import as_array, as_list
from minidnn.training.probabilities import final_squash

# The second is tried where the first would straddle a kink.
STEPS = (1e-5, 1e-6)
# The rounding error of a float64 loss, relative to it unless it is tiny.
NOISE = 1e-14
# A change of slope that counts as a kink, relative to the array's largest gradient.
KINK = 1e-6
# A weight's gradient sums over the batch, so below this share of the largest it is mostly rounding.
RESOLUTION = {"float32": 1e-3, "float64": 1e-9}
# Weights of exactly 0 move this far, or a blank background would sit on every ReLU's kink.
NUDGE = 1e-2


def gradient_check(net: Model, x: Any, y: Any, *, coordinates: int = 32) -> float:
    """The worst relative error in the gradients of the loss, for the inputs and trainable weights.

    Gradients come from the network's own backend, in training mode. They are compared with central
    differences on a float64 copy, at up to `coordinates` places in each array. Expect less than
    1e-3 in float32 and 1e-6 in float64. The network is left as it was.
    """
    if not isinstance(net, Model):
        raise ArgumentError(f"gradient_check: expected a Sequential or Graph, got {net!r}")
    coordinates = arguments.integer("gradient_check", "coordinates", coordinates)
    rng = np.random.default_rng(0)
    subject, reference = (_Step(twin, x, y) for twin in _twins(net, y, rng))
    gradients = subject.gradients()
    loss = reference.loss()
    if not np.isfinite(loss):
        raise DataError(f"gradient_check: the loss on this batch is {loss}")
    if not all(np.isfinite(gradient).all() for gradient in gradients):
        return float("inf")

    largest = max(float(np.abs(gradient).max()) for gradient in gradients)
    errors = []
    for variable, gradient in zip(reference.variables(), gradients, strict=True):
        slopes = _slopes(variable, gradient.ravel(), loss, coordinates, rng)
        if not slopes:
            warnings.warn(
                f"gradient_check skipped {variable.label}: the loss is not smooth at any place "
                "tried. Use another batch, and let custom layers keep the dtype they are given",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            floor = RESOLUTION[net.dtype] * largest if variable.is_weight else 0.0
            errors.append(_error(gradient.ravel(), slopes, largest, floor))
    if not errors:
        raise DataError("gradient_check: the loss is not smooth at any place tried")
    return max(errors)


def _twins(net: Model, y: Any, rng: np.random.Generator) -> tuple[Model, Model]:
    """A copy on the same backend, and a float64 one that draws the same random numbers."""
    same, exact = snapshot_of(net), snapshot_of(net)
    weights = [
        np.where(array == 0, rng.uniform(NUDGE / 2, NUDGE, array.shape), array).astype(net.dtype)
        for array in same.weights or []
    ]
    for layer in exact.blueprint.layers:
        layer.backend = None
    twins = (
        restored(Model, same._replace(weights=weights), engine_of(net).parameters.backend),
        restored(Model, exact._replace(weights=weights, dtype="float64"), "numpy"),
    )
    for twin in twins:
        twin.compile("sgd", same.losses or _losses_for(net, y), loss_weights=same.loss_weights or 1)
    return twins


def _losses_for(net: Model, y: Any) -> list[str]:
    """For a network that is not compiled: squared error, or for labels cross-entropy."""
    outputs, losses = engine_of(net).topology.outputs, []
    targets = as_list("y", y, [len(output.shape) + 1 for output in outputs])
    for output, values in zip(outputs, targets, strict=True):
        if np.prod(as_array("y", values).shape[1:]) == np.prod(output.shape):
            losses.append("mse")
        else:
            losses.append("cross_entropy" if final_squash(output) else "softmax_cross_entropy")
    return losses


class _Variable(NamedTuple):
    label: str
    is_weight: bool
    values: Array  # Flat, and the memory that `loss` reads.
    loss: Callable[[], float]

    def loss_with(self, place: int, value: float) -> float:
        before, self.values[place] = self.values[place], value
        loss = self.loss()
        self.values[place] = before
        return loss


class _Step:
    """One batch in training mode. Running it changes neither statistics nor random numbers."""

    def __init__(self, net: Model, x: Any, y: Any) -> None:
        self.net, self.engine, trainer = net, engine_of(net), trainer_of(net, "gradient_check")
        self.batch = trainer.samples(x, y).whole()
        self.feeds = trainer.feeds(self.batch)

    def gradients(self) -> list[Array]:
        engine = self.engine
        program = engine.lowering(self.batch.size, True).gradients_only(self.batch.heads)
        results = engine.compile(program).run(self.feeds)
        inputs = [results[f"dx{index}"] for index in range(len(engine.input_names))]
        return [*inputs, *self.net.get_gradients()]

    def loss(self) -> float:
        def program() -> ops.Program:
            return self.engine.lowering(self.batch.size, True).evaluate(self.batch.heads)

        results = self.engine.run(("loss",), program, self.feeds)
        return sum(
            float(self.feeds[f"scale{index}"][0] * results[f"scores{index}"].ravel()[::2].sum())
            for index in range(len(self.batch.heads))
        )

    def variables(self) -> list[_Variable]:
        """In the order of `gradients`. Only for the numpy backend, whose arenas are arrays."""
        weights, found = self.engine.parameters.state.arenas["weights"], []
        for index, name in enumerate(self.engine.input_names):
            self.feeds[name] = np.array(self.feeds[name])  # It may be the caller's own array.
            found.append(_Variable(f"input {index}", False, self.feeds[name].ravel(), self.loss))
        for label, buffer in self.engine.layout.trainable():
            found.append(_Variable(label, True, buffer.view(weights).ravel(), self.loss))
        return found


class _Slope(NamedTuple):
    value: float
    noise: float


def _slopes(
    variable: _Variable, gradient: Array, loss: float, count: int, rng: np.random.Generator
) -> dict[int, _Slope]:
    """Slopes by place: where the gradient is largest, then at random, stepping around kinks."""
    others = rng.choice(gradient.size, min(gradient.size, 4 * count), replace=False)
    largest, slopes = int(np.abs(gradient).argmax()), {}
    for place in dict.fromkeys([largest, *others.tolist()]):
        slope = _slope(variable, place, loss, abs(float(gradient[largest])))
        if slope is not None:
            slopes[place] = slope
        if len(slopes) == count:
            break
    return slopes


def _slope(variable: _Variable, place: int, loss: float, scale: float) -> _Slope | None:
    """A five-point difference, or None where those points show a kink."""
    value = float(variable.values[place])
    for relative_step in STEPS:
        step = relative_step * max(abs(value), 1)
        far_left, left, right, far_right = (
            variable.loss_with(place, value + steps * step) for steps in (-2, -1, 1, 2)
        )
        slope = (8 * (right - left) - (far_right - far_left)) / (12 * step)
        # Next to nothing for any smooth function, however curved.
        roughness = abs(far_left + far_right - 4 * (left + right) + 6 * loss) / step
        noise = NOISE * max(abs(loss), 1e-2) / step
        if roughness <= KINK * max(scale, abs(slope)) + noise:
            return _Slope(slope, noise)
    return None


def _error(gradient: Array, slopes: dict[int, _Slope], largest: float, floor: float) -> float:
    """Relative to the array's largest gradient, or to `floor` if that is more."""
    values, noise = np.array(list(slopes.values())).T
    difference = max(float((np.abs(gradient[list(slopes)] - values) - noise).max()), 0.0)
    scale = max(float(np.abs(gradient).max()), float(np.abs(values).max()), floor)
    if (np.abs(values) <= noise).all():
        scale = largest  # It cancels to nothing, as for a bias before batch norm.
    return difference and difference / scale
