"""Elementwise functions, softmax, batch normalisation and the random ops."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.conformance.sketch import Case, Sketch
from minidnn.buffers import Shape

# Each function with its two settings.
FUNCTIONS = (
    *((name, 0.0, 0.0) for name in ("relu", "sigmoid", "tanh", "gelu", "silu", "asinh")),
    *((name, 0.0, 0.0) for name in ("hard_sigmoid", "hard_swish", "softplus", "softsign")),
    *((name, 0.0, 0.0) for name in ("log", "sqrt", "abs", "erf", "exp")),
    ("affine", -1.5, 0.25),
    ("clip", 0.0, 6.0),
    ("leaky_relu", 0.125, 0.0),
    ("elu", 1.5, 1.25),
    *(("power", exponent, 0.0) for exponent in (0.0, 2.0, 3.0, -0.75)),
)
KINKS_AND_TAILS = (0.0, 3.0, -3.0, 6.0, 1e-4, -1e-4, 20.0, -20.0, 100.0, -100.0, 1e4, -1e4)
NONFINITE = (math.nan, math.inf, -math.inf)


def _map(
    sketch: Sketch,
    function: str,
    a: float,
    b: float,
    edges: tuple[float, ...],
    batched: bool = True,
) -> None:
    values = 2 * sketch.normal(sketch.batch, 67)
    values[:, : len(edges)] = edges
    # A logarithm or fractional power of a negative number is NaN, and exp overflows.
    is_partial = function in ("log", "sqrt", "exp") or (function == "power" and a < 0)
    sketch.nonfinite, sketch.widen = edges is NONFINITE or is_partial, function != "exp"
    sketch.floor = 0.25
    x = sketch.feed("x", values, batched=batched)
    dy = sketch.feed("dy", sketch.uniform(-1, 1, *x.shape), batched=batched)
    y, dx = (sketch.output(name, x.shape[batched:], batched=batched) for name in ("y", "dx"))
    saved = y if function in ops.GRADIENT_FROM_OUTPUT else x
    sketch.add(ops.Map(function, x, y, a, b), ops.MapGrad(function, saved, dy, dx, a, b))


def _closed_gate(sketch: Sketch, function: str) -> None:
    sketch.nonfinite = True
    dy = sketch.feed("dy", sketch.rng.choice(np.array(NONFINITE, np.float32), (sketch.batch, 21)))
    dx = sketch.output("dx", (21,))
    sketch.add(ops.MapGrad(function, sketch.input("saved", (21,)), dy, dx, 0.0, 1.0))


def _softmax(sketch: Sketch, shape: Shape, offset: float = 0.0, masked: bool = False) -> None:
    values = 3 * sketch.normal(sketch.batch, *shape) + offset
    if masked:
        values[..., ::3] = -math.inf
    sketch.floor = 0.1
    y, dx = sketch.output("y", shape), sketch.output("dx", shape)
    sketch.add(
        ops.Softmax(sketch.feed("x", values), y), ops.SoftmaxGrad(y, sketch.input("dy", shape), dx)
    )


def _moments(sketch: Sketch) -> None:
    """Far from zero, the mean of squares holds nothing of the variance."""
    x = sketch.feed("x", sketch.normal(sketch.batch, 37, 9) + 1000)
    mean, variance = (sketch.output(name, (9,), batched=False) for name in ("mean", "variance"))
    sketch.add(ops.Moments(x, mean, variance))


def _norm(sketch: Sketch, shape: Shape, training: bool = True) -> None:
    channels, eps = shape[-1], 1e-3
    x, dy = sketch.input("x", shape), sketch.input("dy", shape)
    scale, shift = sketch.weights(channels), sketch.weights(channels)
    dscale, dshift = sketch.gradient(channels), sketch.gradient(channels)
    if training:
        mean = sketch.output("mean", (channels,), batched=False)
        variance = sketch.output("variance", (channels,), batched=False)
        sketch.add(ops.Moments(x, mean, variance))
    else:
        mean = sketch.weights(channels)
        variance = sketch.state("weights", sketch.uniform(0, 2, channels))
    sums = (dscale if training else None, dshift if training else None)
    sketch.add(
        ops.Norm(x, mean, variance, scale, shift, sketch.output("y", shape), eps),
        ops.NormGradWeights(x, mean, variance, dy, dscale, dshift, eps),
        ops.NormGradData(x, mean, variance, scale, dy, *sums, sketch.output("dx", shape), eps),
    )


def _dropout(sketch: Sketch, shape: Shape, rate: float) -> None:
    x, y = sketch.input("x", shape), sketch.output("y", shape)
    sketch.floor = 0.0
    sketch.add(ops.Dropout(x, sketch.random(), y, 3, rate))


def _jitter(sketch: Sketch, shape: Shape, **settings: Any) -> None:
    x, random = sketch.input("x", shape), sketch.random()
    sketch.exact = True
    for name, inverse in (("y", False), ("inverse", True)):
        y = sketch.output(name, shape)
        sketch.add(ops.Jitter(x, random, y, 1, inverse=inverse, **settings))


def cases() -> Iterator[Case]:
    for function, a, b in FUNCTIONS:
        name = f"map-{function}" + (f"({a:g})" if function == "power" else "")
        yield Case(name, _map, function=function, a=a, b=b, edges=KINKS_AND_TAILS)
        yield Case(f"{name}-nonfinite", _map, 1, function=function, a=a, b=b, edges=NONFINITE)
    yield Case("map-unbatched", _map, 19, function="tanh", a=0, b=0, edges=(), batched=False)
    for function in ("relu", "clip"):
        yield Case(f"map-{function}-closed-gate", _closed_gate, function=function)

    for batch, shape in ((1, (1,)), (19, (10,)), (3, (5, 3)), (3, (2, 3, 131))):
        yield Case(f"softmax-{shape[-1]}", _softmax, batch, shape=shape)
    yield Case("softmax-large", _softmax, shape=(17,), offset=1000.0)
    yield Case("softmax-masked", _softmax, shape=(40,), masked=True)

    for batch, shape in ((19, (1, 40)), (1, (35, 1)), (3, (29, 17)), (19, (131, 3)), (3, (6, 8))):
        yield Case(f"norm-{batch}x{shape[0]}x{shape[1]}", _norm, batch, shape=shape)
    yield Case("norm-inference", _norm, shape=(7, 17), training=False)
    yield Case("norm-far-from-zero", _moments)

    yield Case("dropout", _dropout, 19, shape=(5, 17), rate=0.3)
    yield Case("dropout-most", _dropout, 1, shape=(203,), rate=0.9)
    yield Case("dropout-none", _dropout, shape=(3,), rate=0.0)
    yield Case("jitter-flip", _jitter, 19, shape=(4, 13, 3), flip=True)
    yield Case("jitter-flip-rows", _jitter, 19, shape=(1, 5, 21), flip=True)
    yield Case("jitter-flip-grey", _jitter, 19, shape=(2, 37, 1), flip=True)
    yield Case("jitter-shift", _jitter, 19, shape=(7, 6, 1), reach=(2, 3))
    yield Case("jitter-beyond-the-edge", _jitter, 19, shape=(2, 3, 17), reach=(4, 0))
