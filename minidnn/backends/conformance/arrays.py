"""Ops that combine, sum and move whole arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np

from minidnn import ops
from minidnn.backends.conformance.sketch import Case, Sketch
from minidnn.buffers import Shape, row_major_strides
from minidnn.ops import Strided


def _binary(sketch: Sketch, function: Any, a: Shape, b: Shape, shared: bool = False) -> None:
    """If `shared`, `b` is a weight, the same for all samples."""
    left = sketch.input("a", a)
    right = sketch.weights(1, *b) if shared else sketch.input("b", b)
    shape = tuple(map(max, a, b))
    sketch.add(
        ops.Binary(function, left, right, sketch.output("y", shape)),
        ops.Binary(function, right, left, sketch.output("swapped", shape)),
    )


def _binary_edges(sketch: Sketch, function: Any) -> None:
    """Every pair of these."""
    edges = np.array([0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan], np.float32)
    sketch.nonfinite, sketch.floor = True, 0.25
    a, b = sketch.feed("a", edges.reshape(1, 9, 1)), sketch.feed("b", edges.reshape(1, 1, 9))
    sketch.add(ops.Binary(function, a, b, sketch.output("y", (9, 9))))


def _reduce_max(sketch: Sketch, x: Shape, y: Shape) -> None:
    values = sketch.normal(sketch.batch, *x) - 9
    values[0].flat[values[0].size // 3], values[1] = np.nan, -np.inf
    sketch.exact = sketch.nonfinite = True
    sketch.add(ops.ReduceMax(sketch.feed("x", values), sketch.output("y", y)))


def _matmul(sketch: Sketch, count: int, m: int, k: int, n: int) -> None:
    a, b = sketch.input("a", (count, m, k)), sketch.input("b", (count, k, n))
    sketch.add(ops.MatMul(a, b, sketch.output("y", (count, m, n))))


def _reduce(sketch: Sketch, x: Shape, y: Shape, over_batch: bool = False) -> None:
    total = sketch.gradient(1, *y) if over_batch else sketch.output("y", y)
    sketch.floor = 1.0
    sketch.add(ops.Reduce(sketch.input("x", x), total))


def _copy(
    sketch: Sketch, x: Shape, y: Shape, block: Shape, source: Strided, target: Strided
) -> None:
    result = sketch.output("y", y)
    sketch.exact = True
    sketch.add(ops.Fill(result), ops.Copy(sketch.input("x", x), result, block, source, target))


def _concat(sketch: Sketch) -> None:
    """The second copy must leave the first in place."""
    y = sketch.output("y", (5, 20))
    sketch.exact = True
    for name, start, channels in (("a", 0, 3), ("b", 3, 17)):
        x = sketch.input(name, (5, channels))
        sketch.add(ops.Copy(x, y, (5, channels), Strided((channels, 1)), Strided((20, 1), start)))


def _on_weights(sketch: Sketch) -> None:
    """Nothing here has a batch axis."""
    weights, mask = sketch.weights(7, 9), sketch.weights(1, 9)
    masked = sketch.temporary((7, 9), batched=False)
    sketch.add(
        ops.Binary("multiply", weights, mask, masked),
        ops.Copy(masked, sketch.gradient(9, 7), (9, 7), Strided((1, 9)), Strided((7, 1))),
        ops.Binary("add", masked, weights, sketch.gradient(7, 9)),
        ops.Fill(sketch.gradient(37)),
    )


def cases() -> Iterator[Case]:
    for function in ("add", "subtract", "multiply"):
        for name, batch, a, b, shared in [
            ("alike", 19, (5, 17), (5, 17), False),
            ("by-channel", 3, (4, 5, 40), (1, 1, 40), False),
            ("by-position", 3, (7, 3), (7, 1), False),
            ("crossed", 1, (2, 1, 4, 1, 3), (1, 3, 4, 5, 1), False),
            ("weights", 19, (6, 17), (1, 17), True),
            ("many-pixels", 3, (397, 1), (1, 3), False),
            ("long-rows", 3, (3, 1031), (3, 1), False),
            ("scalar", 3, (11,), (1,), True),
        ]:
            yield Case(
                f"{function}-{name}", _binary, batch, function=function, a=a, b=b, shared=shared
            )

    for function in get_args(ops.Combiner):
        yield Case(f"{function}-edges", _binary_edges, 1, function=function)
    for batch, count, m, k, n in (
        (19, 1, 1, 1, 1),
        (3, 2, 9, 5, 19),
        (1, 3, 70, 67, 33),
        (3, 2, 23, 3, 3),
    ):
        yield Case(f"matmul-{m}x{k}x{n}", _matmul, batch, count=count, m=m, k=k, n=n)
    for x, y in [((397, 3), (1, 3)), ((5, 1031), (5, 1)), ((2, 3, 4, 3), (1, 3, 1, 3))]:
        yield Case(f"reduce-max-{x[0]}", _reduce_max, x=x, y=y)
    yield Case("reduce-max-short-rows", _reduce_max, 19, x=(5, 3), y=(5, 1))
    yield Case("reduce-many-pixels", _reduce, 1, x=(1031, 40), y=(1, 40))
    yield Case("reduce-long-rows", _reduce, x=(2, 1031), y=(2, 1))
    yield Case("reduce-positions", _reduce, x=(5, 7, 17), y=(1, 1, 17))
    yield Case("reduce-channels", _reduce, 19, x=(5, 40), y=(5, 1))
    yield Case("reduce-alternate", _reduce, x=(2, 3, 4, 2, 3), y=(2, 1, 4, 1, 3))
    yield Case("reduce-nothing", _reduce, 1, x=(1, 9), y=(1, 9))
    yield Case("reduce-batch", _reduce, 19, x=(131, 8), y=(1, 8), over_batch=True)
    yield Case("reduce-batch-only", _reduce, x=(5, 3), y=(5, 3), over_batch=True)
    yield Case("reduce-everything", _reduce, 19, x=(7, 3), y=(1, 1), over_batch=True)

    def dense(*shape: int) -> Strided:
        return Strided(row_major_strides(shape))

    five = (2, 3, 2, 3, 2)
    for name, x, y, block, source, target in [
        ("whole", (67,), (67,), (67,), dense(67), dense(67)),
        ("pad", (4, 5, 3), (7, 8, 3), (4, 5, 3), dense(4, 5, 3), Strided((24, 3, 1), 30)),
        ("slice", (6, 17), (6, 8), (6, 8), Strided((17, 1), 5), dense(6, 8)),
        ("transpose", (3, 40), (40, 3), (40, 3), Strided((1, 40)), dense(40, 3)),
        ("repeat", (3, 8), (6, 8), (3, 2, 8), Strided((8, 0, 1)), dense(3, 2, 8)),
        ("spread", (397,), (397, 3), (397, 3), Strided((1, 0)), dense(397, 3)),
        ("five-axes", (72,), (72,), five, Strided((1, 2, 6, 12, 36)), dense(*five)),
    ]:
        yield Case(f"copy-{name}", _copy, x=x, y=y, block=block, source=source, target=target)
    yield Case("copy-concat", _concat, 19)
    yield Case("arrays-unbatched", _on_weights)
