"""Losses, and the ops that guard and change a network's state."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.conformance.sketch import Case, Sketch
from minidnn.buffers import Array, Shape
from minidnn.ops import Rule

# Each loss with a setting.
LOSSES = {
    "softmax_cross_entropy": 0.1,
    "cross_entropy": 0.0,
    "sigmoid_cross_entropy": 0.0,
    "mse": 0.0,
    "mae": 0.5,
}
RULES = {
    "sgd-plain": Rule("sgd"),
    "sgd": Rule("sgd", 0.9, weight_decay=0.1),
    "nesterov": Rule("nesterov", 0.8, weight_decay=0.1),
    "adam": Rule("adam", 0.9, 0.999, 1e-8),
    "adam-decayed": Rule("adam", 0.8, 0.9, 0.1, weight_decay=0.2, clip_value=0.5),
    "adamw": Rule("adamw", 0.9, 0.99, 1e-8, weight_decay=0.3),
    "adamax": Rule("adamax", 0.9, 0.99, 0.01, weight_decay=0.1),
    "adagrad": Rule("adagrad", eps=0.01, weight_decay=0.1),
    "rmsprop": Rule("rmsprop", 0.5, 0.9, 0.01, weight_decay=0.1),
}


def _distributions(sketch: Sketch, shape: Shape) -> Array:
    values = sketch.uniform(0.01, 1, *shape)
    return np.asarray(values / values.sum(axis=-1, keepdims=True))


def _loss(
    sketch: Sketch,
    function: str,
    shape: Shape,
    labels: bool = False,
    weighted: bool = False,
    setting: float = 0.0,
    choices: tuple[float, ...] = (),
) -> None:
    full = (sketch.batch, *shape)
    values = _distributions(sketch, full) if function == "cross_entropy" else sketch.normal(*full)
    if choices:
        values = sketch.rng.choice(np.array(choices, np.float32), full)
    y = sketch.feed("y", values)
    if labels:
        # Weighted cases also have labels that are no class, at both ends.
        classes = sketch.rng.integers(-weighted, shape[-1] + weighted, full[:2], dtype=np.int32)
        target = sketch.feed("target", classes)
    else:
        target = sketch.feed("target", _distributions(sketch, full))
    weights = sketch.feed("row weights", sketch.uniform(0, 2, *full[:2])) if weighted else None
    scale = sketch.feed("scale", sketch.uniform(0.1, 1, 1), batched=False)
    scores, alone = sketch.output("scores", (2,)), sketch.output("scores alone", (2,))
    sketch.floor = 0.1
    sketch.add(
        ops.Loss(function, y, target, weights, scale, scores, sketch.output("dy", shape), setting),
        ops.Loss(function, y, target, weights, None, alone, None, setting),
    )


def _guard(
    sketch: Sketch,
    size: int = 1031,
    gradient: float = 1.0,
    score: tuple[float, float] = (1.0, 1.0),
    clip_norm: float = 0.0,
    flags: tuple[int, int] = (0, 0),
) -> None:
    """`gradient` and `score` are put last, where a loop's ragged end reads them."""
    gradients, scores = sketch.normal(size), sketch.normal(sketch.batch, 2)
    gradients[-1], scores[-1] = gradient, score
    watched = sketch.feed("total", sketch.normal(1, 2), batched=False), sketch.feed("rows", scores)
    factor = sketch.output("factor", (1,), batched=False) if clip_norm else None
    health = sketch.health(*flags)
    sketch.add(ops.Guard(sketch.state("gradients", gradients), watched, health, factor, clip_norm))


def _update(
    sketch: Sketch, rule: Rule, size: int = 1031, stopped: int = 0, overflow: bool = False
) -> None:
    gradients, first = sketch.normal(size), sketch.normal(size)
    if overflow:
        gradients[[3, -1]] = first[[3, -1]] = 3e38
        sketch.widen, sketch.floor = False, 1.0
    factor = sketch.feed("factor", sketch.uniform(0.5, 1, 1), batched=False)
    sketch.add(
        ops.Update(
            rule,
            sketch.state("gradients", gradients),
            factor if rule.weight_decay and not overflow else None,
            sketch.feed("rates", sketch.uniform(0.1, 0.9, 3), batched=False),
            sketch.weights(size),
            sketch.state("first", first),
            sketch.state("second", sketch.uniform(0.1, 1, size)),
            sketch.health(stopped),
        )
    )


def _statistics(sketch: Sketch, stopped: int) -> None:
    values = sketch.normal(41)
    values[[2, -1]] = math.inf, math.nan
    health = sketch.health(stopped)
    running = sketch.state("statistics", sketch.normal(41))
    sketch.add(ops.Blend(sketch.feed("value", values, batched=False), health, running, 0.9, 0.125))
    # Eighths add up exactly, in any order and type.
    for name, rows in (("rows", sketch.batch), ("total", 1)):
        scores = sketch.feed(name, np.round(8 * sketch.normal(rows, 2)) / 8, batched=rows > 1)
        sketch.add(ops.Tally(scores, health, sketch.state("totals", sketch.normal(2, dtype=float))))


def _loss_cases() -> Iterator[Case]:
    for function, setting in LOSSES.items():
        name = f"loss-{function}"
        yield Case(name, _loss, 19, function=function, shape=(1, 10))
        yield Case(f"{name}-one-channel", _loss, 1, function=function, shape=(3, 1))
        rich: dict[str, Any] = {"function": function, "weighted": True, "setting": setting}
        yield Case(f"{name}-weighted", _loss, shape=(5, 67), **rich)
        if function in ("softmax_cross_entropy", "cross_entropy"):
            yield Case(f"{name}-labels", _loss, 19, function=function, shape=(1, 10), labels=True)
            yield Case(f"{name}-pixel-labels", _loss, shape=(45, 3), labels=True, **rich)
    for function, labels, choices in [
        ("softmax_cross_entropy", True, (-1000.0, 0.0, 1000.0)),
        ("cross_entropy", True, (0.0, 0.5)),
        ("sigmoid_cross_entropy", False, (-1000.0, 0.0, 1000.0)),
    ]:
        extreme: dict[str, Any] = {"function": function, "labels": labels, "choices": choices}
        yield Case(f"loss-{function}-ties-and-extremes", _loss, 19, shape=(2, 5), **extreme)


def cases() -> Iterator[Case]:
    yield from _loss_cases()

    yield Case("guard-passes", _guard)
    yield Case("guard-nan-gradient", _guard, gradient=math.nan)
    yield Case("guard-infinite-gradient", _guard, size=5, gradient=-math.inf)
    yield Case("guard-nan-loss", _guard, 19, score=(math.nan, 1.0))
    yield Case("guard-ignores-the-metric", _guard, score=(1.0, math.nan))
    yield Case("guard-stays-stopped", _guard, flags=(1, 0))
    yield Case("guard-after-overflow", _guard, flags=(0, 1))
    yield Case("guard-clips", _guard, size=20011, clip_norm=2.0)
    yield Case("guard-clips-huge", _guard, gradient=1e30, clip_norm=2.0)
    yield Case("guard-need-not-clip", _guard, size=1, clip_norm=2.0)

    for name, rule in RULES.items():
        yield Case(f"update-{name}", _update, rule=rule)
    yield Case("update-one-weight", _update, rule=RULES["adam"], size=1)
    yield Case("update-stopped", _update, rule=RULES["adam"], stopped=1)
    for name in ("sgd", "adam"):
        yield Case(f"update-{name}-overflow", _update, rule=RULES[name], size=21, overflow=True)
    yield Case("blend-and-tally", _statistics, 67, stopped=0)
    yield Case("blend-and-tally-stopped", _statistics, stopped=1)
