"""Recurrent cells and their gradients."""

from __future__ import annotations

from collections.abc import Iterator

from minidnn import ops
from minidnn.backends.conformance.sketch import Case, Sketch


def _recurrent(sketch: Sketch, cell: ops.Cell, steps: int, units: int, reverse: bool) -> None:
    states, gates = (steps, units), (steps, ops.GATES[cell] * units)
    weights, bias = sketch.weights(units, gates[1]), sketch.weights(gates[1])
    x, y, dy = sketch.input("x", gates), sketch.output("y", states), sketch.input("dy", states)
    saved = sketch.output("saved", (steps, ops.SAVED[cell] * units)) if cell in ops.SAVED else None
    dhidden = sketch.output("dhidden", gates) if cell == "gru" else None
    dx = sketch.output("dx", gates)
    sketch.add(
        ops.Recurrent(cell, x, weights, bias, sketch.output("alone", states), not reverse),
        ops.Recurrent(cell, x, weights, bias, y, reverse, saved),
        ops.RecurrentGrad(cell, weights, y, saved, dy, dx, dhidden, reverse),
    )


def cases() -> Iterator[Case]:
    for cell in ops.GATES:
        for batch, steps, units in ((1, 1, 1), (3, 6, 16), (19, 3, 37), (103, 2, 5)):
            sizes = {"steps": steps, "units": units, "reverse": steps == 3}
            yield Case(f"recurrent-{cell}-{units}", _recurrent, batch, cell=cell, **sizes)
    yield Case("recurrent-wide", _recurrent, 11, cell="gru", steps=3, units=300, reverse=False)
