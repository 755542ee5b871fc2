"""The ops that change a network's state, and the guard before them. Formulas are PyTorch's."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.ops import COMPLETED_STEPS, OVERFLOWED, STOPPED


def guard(op: Any) -> None:
    watched = [op.gradients, *(scores[:, 0] for scores in op.scores)]
    if op.health[OVERFLOWED] or not all(np.isfinite(values).all() for values in watched):
        op.health[STOPPED] = 1
    if not op.health[STOPPED]:
        op.health[COMPLETED_STEPS] += 1
    if op.factor is not None:
        norm = np.sqrt(np.square(op.gradients, dtype=np.float64).sum())
        op.factor[0] = min(1.0, op.clip_norm / (norm + 1e-6))


def update(op: Any) -> None:
    if op.health[STOPPED]:
        return
    name, decay, second_decay, eps, weight_decay, clip_value = op.rule
    rate, step_size, correction = op.rates
    weights, first, second = op.weights, op.first, op.second
    gradient = op.gradients if op.factor is None else op.gradients * op.factor
    gradient = np.clip(gradient, -clip_value, clip_value)
    if name == "adamw":
        weights = weights * (1 - rate * weight_decay)
    else:
        gradient = gradient + weight_decay * weights

    if name in ("sgd", "nesterov"):
        first = decay * first + gradient
        direction = gradient + decay * first if name == "nesterov" else first
    elif name in ("adam", "adamw"):
        first = decay * first + (1 - decay) * gradient
        second = second_decay * second + (1 - second_decay) * gradient * gradient
        direction = first / (np.sqrt(second) * correction + eps)
    elif name == "adamax":
        first = decay * first + (1 - decay) * gradient
        second = np.maximum(second_decay * second, np.abs(gradient) + eps)
        direction = first / second
    elif name == "adagrad":
        second = second + gradient * gradient
        direction = gradient / (np.sqrt(second) + eps)
    else:
        assert name == "rmsprop", name
        second = second_decay * second + (1 - second_decay) * gradient * gradient
        first = direction = decay * first + gradient / (np.sqrt(second) + eps)
    weights = weights - step_size * direction

    finite = np.isfinite(weights) & np.isfinite(first) & np.isfinite(second)
    for old, new in ((op.weights, weights), (op.first, first), (op.second, second)):
        np.copyto(old, new, where=finite)
    op.health[OVERFLOWED] |= not finite.all()


def blend(op: Any) -> None:
    if not op.health[STOPPED]:
        blended = op.keep * op.running + op.take * op.value
        np.copyto(op.running, blended, where=np.isfinite(blended))


def tally(op: Any) -> None:
    if not op.health[STOPPED]:
        op.totals += op.scores.sum(axis=0, dtype=np.float64)
