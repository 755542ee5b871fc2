"""Scoring an output whose per-pixel targets follow the augmentation of their images."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.buffers import Buffer, Shape, Space
from minidnn.compiler.moves import Cells, Grid, Moves
from minidnn.graph.node import Node
from minidnn.graph.topology import Topology
from minidnn.ir.tape import Tape
from minidnn.layers.random import Moving, RandomFlip

# A blended cell counts if this much of it comes from inside the image: all, but for rounding.
WHOLE_CELL = 0.999


class Scored(NamedTuple):
    scores: Buffer
    target: Buffer
    visible: Buffer  # 1 for the rows that count, and otherwise 0.


def loses_cells(moves: Moves) -> Node | None:
    """The first move that can bring cells from outside the targets: all but a centred mirror."""
    for move, grid in moves.items():
        if not isinstance(move.layer, RandomFlip) or any(cells.offset for cells in grid):
            return move
    return None


class MovedTargets:
    """Labels and weights move by the nearest cell, and other targets are blended as images are."""

    def __init__(self, tape: Tape, topology: Topology, shape: Shape, moves: Moves) -> None:
        self._tape, self._plane = tape, (1, *shape)[-3:-1]
        movers = (node for node in topology.nodes if isinstance(node.layer, Moving))
        matrices = dict(
            zip(movers, (op.y for op in tape.ops if isinstance(op, ops.Motion)), strict=True)
        )
        self._matrices = [self._in_cells(matrices[move], grid) for move, grid in moves.items()]
        self._loses_cells = loses_cells(moves) is not None

    def score(self, op: ops.Loss, emit: Callable[[ops.Loss], None], classifies: bool) -> Scored:
        """Have `emit` score the moved targets in place of those of `op`.

        The caller divides by the weight and the number of the cells that it fed, so the scores and
        the gradient are scaled up by what went missing.
        """
        tape, are_labels = self._tape, op.target.dtype == np.int32
        mode = "nearest" if are_labels else "bilinear"
        target = self._moved(op.target, mode)
        weights = op.weights and self._moved(op.weights, "nearest")
        y, fed = op.y, self._counted(op)
        seen = self._moved(fed, mode)
        if not self._loses_cells:
            emit(op.but(target=target, weights=weights))
            return Scored(op.scores, target, seen)

        if not are_labels:
            # No label marks these cells, so they get no weight, and zeros for the metric.
            seen = tape.binary("not_less", seen, tape.constant(WHOLE_CELL))
            weights = tape.binary("multiply", weights, seen) if weights else seen
            by_row = seen.reshape(*seen.shape, 1)
            y, target = (tape.binary("multiply", x, by_row) for x in (y, target))
        by_mass = self._ratio(op.weights or fed, weights or seen)
        scale = op.scale and tape.binary("multiply", op.scale, by_mass.reshape(1))
        emit(op.but(y=y, target=target, weights=weights, scale=scale))

        scores = op.scores
        if classifies and not are_labels:  # Those zeros agreed, and were counted as right.
            unseen = tape.emit(ops.Reduce(tape.map("affine", seen, -1.0, 1.0), tape.new((1,)))).y
            scores = tape.binary("add", scores, self._columns(unseen, 0, -1))
        by_count = self._ratio(fed, seen)
        factors = tape.binary("add", self._columns(by_mass, 1, 0), self._columns(by_count, 0, 1))
        return Scored(tape.binary("multiply", scores, factors), target, seen)

    def _in_cells(self, matrix: Buffer, grid: Grid) -> Buffer:
        """The same motion for the output's cells: to pixels, through the matrix, and back."""
        tape = self._tape
        if all(cells == Cells() for cells in grid):
            return matrix
        steps, offsets = np.transpose((Cells(), *grid)[-2:])[..., None]
        to_pixels = np.block([[np.diagflat(steps), offsets], [0, 0, 1]]).reshape(1, 1, 1, 3, 3)
        rows = matrix.reshape(tape.batch, 1, 1, 2, 3)
        moved = tape.emit(ops.Conv(rows, tape.constant(to_pixels), None, rows.like(), ops.Window()))
        centred = tape.binary("add", moved.y, tape.constant(offsets * [0, 0, -1]))
        return tape.binary("multiply", centred, tape.constant(1 / steps)).reshape(*matrix.shape)

    def _moved(self, rows: Buffer, mode: Any) -> Buffer:
        x = rows.reshape(self._tape.batch, *self._plane, -1)
        for matrix in self._matrices:
            x = self._tape.emit(ops.Warp(x, matrix, x.like(), mode)).y
        return x.reshape(*rows.shape)

    def _counted(self, op: ops.Loss) -> Buffer:
        """1 for each row, but 0 where its label is -1."""
        tape, (batch, rows, classes) = self._tape, op.y.shape
        if op.target.dtype != np.int32:
            return tape.map("affine", tape.zeros(tape.new((rows,))), 1.0, 1.0)
        table = tape.constant([[1]] * classes + [[0]])
        tables = tape.binary("add", tape.zeros(tape.new(table.shape)), table)
        labels = op.target.reshape(batch, rows, 1)
        return tape.emit(ops.Gather(tables, labels, tape.new((rows, 1)))).y.reshape(batch, rows)

    def _ratio(self, fed: Buffer, seen: Buffer) -> Buffer:
        """Of their sums over the batch. If nothing is seen, it is large and multiplies zeros."""
        tape = self._tape
        above, below = (
            tape.emit(ops.Reduce(x, Buffer.new(Space.TEMPORARY, (1, 1), tape.dtype))).y
            for x in (fed, seen)
        )
        return tape.binary("divide", above, tape.map("clip", below, 1e-20, np.inf))

    def _columns(self, x: Buffer, loss: float, metric: float) -> Buffer:
        """Shaped like scores, with these multiples of `x` in their two columns."""
        return self._tape.binary("multiply", x, self._tape.constant([[loss, metric]]))
