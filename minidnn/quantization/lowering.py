"""Turns a float network, and the ranges of its values, into an int8 program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from minidnn import layers, ops
from minidnn.buffers import Array, Buffer, Space, Storage
from minidnn.errors import ArgumentError
from minidnn.layers.conv import Linear as LinearLayer
from minidnn.model import Model, engine_of
from minidnn.quantization import reference, steps
from minidnn.quantization.fusion import Linear, fused
from minidnn.quantization.steps import ADDEND_BITS, HIGHEST, LOWEST, MULTIPLIER_BITS, Grid
from minidnn.runtime.inference import values_of

# Gives the least and the greatest of a value, which the named layer makes. It is "" for an input.
Ranges = Callable[[str, Buffer], tuple[float, float]]
LARGEST_SUM = 2**30
LARGEST_POOLED = LARGEST_SUM // 256  # Pixels.
# Their results span too many magnitudes for a byte, so a front end had better keep them.
_STEEP = "log", "exp", "power", "sqrt"


def lowered(net: Model, floats: ops.Program, ranges: Ranges) -> steps.Program:
    """`floats` is the network's inference program."""
    front, middle, back = split(net, floats)
    engine = engine_of(net)
    inputs = _ends(floats, Space.INPUT, "x", engine.input_shapes)
    outputs = _ends(floats, Space.OUTPUT, "y", engine.output_shapes)
    made = {y.storage for op in front for y in op.writes} | {x.storage for x in inputs}
    crossing = {x.storage: x for op in (*middle, *back) for x in op.reads if x.storage in made}
    int8_inputs = inputs
    if front:
        int8_inputs = [_without_leading_ones(x) for x in crossing.values()]
        if len(int8_inputs) != len(inputs) or any(y.storage in made for y in outputs):
            raise ArgumentError(
                f"the float front end that ends with {front[-1].layer!r} must give one tensor "
                "for each input, and no output"
            )
    scores = {op.y.storage: op.x for op in back}
    int8_outputs = [scores.get(y.storage, y).reshape(*y.shape) for y in outputs]
    lowering = _Lowering(middle, ranges)
    for x in int8_inputs:
        lowering.grids[x.storage] = Grid.covering(*ranges("", x))
    for op in middle:
        lowering.add(op)
    ends = inputs, int8_inputs, int8_outputs, outputs
    return steps.Program(front, lowering.steps, back, lowering.grids, *ends)


def split(net: Model, floats: ops.Program) -> tuple[list[ops.Op], list[ops.Op], list[ops.Softmax]]:
    """The front end, the fused ops that become steps, and final softmaxes. Refuses all else."""
    topology = engine_of(net).topology
    by_name = {topology.names[layer]: layer for layer in topology.layers}
    front, late = [], set[Storage]()
    for op in floats.ops:
        is_learnt = isinstance(by_name.get(op.layer), LinearLayer)
        if is_learnt or any(x.storage in late for x in op.reads + op.writes):
            late.update(y.storage for y in op.writes)
        else:
            front.append(op)
    # What a later layer goes on to assemble is no part of it.
    front = [op for op in front if not any(y.storage in late for y in op.writes)]
    back = [op for op in floats.ops if isinstance(op, ops.Softmax) and _is_final(op, floats)]
    front = [op for op in front if op not in back]
    has_spectrum = any(isinstance(by_name.get(op.layer), layers.LogMel) for op in front)
    is_steep = any(isinstance(op, ops.Map) and op.function in _STEEP for op in front)
    is_hard = not all(map(_has_step, fused(ops.Program(front, 1))))
    if not (late and (has_spectrum or is_steep or is_hard)):
        front = []
    apart = {*front, *back}
    pending = ops.Program([op for op in floats.ops if op not in front], 1)
    middle = [op for op in fused(pending) if op not in apart]
    refused: list[ops.Op] = [op for op in front if isinstance(op, ops.Host | ops.Recurrent)]
    refused += [op for op in middle if not _has_step(op)]
    if refused:
        labels = dict.fromkeys(topology.label(by_name[op.layer]) for op in refused)
        raise ArgumentError(
            f"there is no int8 form of {', '.join(labels)}. There is of convolutions, dense "
            "layers, batch norm, max and average pools, sums, products, joins, activations and a "
            "final softmax"
        )
    return front, middle, back


def _is_final(op: ops.Softmax, floats: ops.Program) -> bool:
    is_read = any(x.storage is op.y.storage for other in floats.ops for x in other.reads)
    return op.y.storage.space is Space.OUTPUT and not is_read


def _ends(
    floats: ops.Program, space: Space, letter: str, shapes: Sequence[tuple[int, ...]]
) -> list[Buffer]:
    named = ops.named_buffers(floats.ops, space)
    unused = [Buffer.new(space, shape, np.float32, batched=True) for shape in shapes]
    return [
        named.get(f"{letter}{at}", unused[at]).reshape(1, *shape) for at, shape in enumerate(shapes)
    ]


def _without_leading_ones(x: Buffer) -> Buffer:
    while len(x.shape) > 2 and x.shape[1] == 1:
        x = x.reshape(*x.shape[1:])
    return x


def _is_table(op: ops.Op) -> bool:
    """Whether each result depends on one byte alone."""
    if isinstance(op, ops.Binary):
        return any(not x.batched and x.size == 1 for x in (op.a, op.b))
    return isinstance(op, ops.Map)


def _has_step(op: ops.Op) -> bool:
    if _is_table(op) or isinstance(op, Linear | ops.Fill):
        return True
    if isinstance(op, ops.Pool):
        is_small = math.prod(op.x.shape[:-1]) <= LARGEST_POOLED
        return op.reducer != "power" and op.indices is None and is_small
    if isinstance(op, ops.Binary):
        return op.function in ("add", "subtract", "multiply")
    return isinstance(op, ops.Copy) and op.x.batched


class _Lowering:
    def __init__(self, program: Sequence[ops.Op], ranges: Ranges) -> None:
        self.ranges = ranges
        self.steps: list[ops.Op] = []
        self.grids: dict[Storage, Grid] = {}
        self.copied: dict[Storage, set[Storage]] = defaultdict(set)  # Into each value.
        for op in program:
            if isinstance(op, ops.Copy):
                self.copied[op.y.storage].add(op.x.storage)

    def add(self, op: ops.Op) -> None:
        if isinstance(op, Linear):
            step: ops.Op = self._convolve(op)
        elif _is_table(op):
            step = self._lookup(op)
        elif isinstance(op, ops.Binary):
            step = self._combine(op)
        elif isinstance(op, ops.Pool):
            step = self._pool(op)
        else:
            step = self._move(op)
        self.steps.append(step.but(layer=op.layer))

    def _measured(self, op: ops.Op, finest: float = 0.0) -> Grid:
        (y,) = op.writes
        self.grids[y.storage] = Grid.covering(*self.ranges(op.layer, y), finest)
        return self.grids[y.storage]

    def _convolve(self, op: Linear) -> steps.Convolve:
        step = self.grids[op.x.storage].scale
        addend_step = self.grids[op.addend.storage].scale if op.addend else 0.0
        # The steps are coarse enough that no sum and no multiplier can pass 32 bits.
        reach = np.abs(op.bias) / step + 256 * np.abs(op.weights).sum(axis=(0, 1, 2, 3))
        scales = np.maximum(steps.weight_scales(op.weights), reach / LARGEST_SUM)
        scales = scales.astype(np.float32).astype(np.float64)
        y = self._measured(op, max(2.01 * step * scales.max(), addend_step / 2**14))
        low, high = map(int, y.quantized(np.array(op.limits)))
        return steps.Convolve(
            op.conv,
            op.x,
            op.addend,
            op.y,
            weights=np.rint(op.weights / scales).astype(np.int8),
            scales=scales,
            bias=np.rint(op.bias / (step * scales)).astype(np.int32),
            multipliers=_fixed(op.signs * step * scales / y.scale, MULTIPLIER_BITS),
            addend_multiplier=round(addend_step / y.scale * 2**ADDEND_BITS),
            pool=op.pool,
            sides=op.sides,
            limits=(low, high),
        )

    def _lookup(self, op: ops.Op) -> steps.Lookup:
        (x,), (y,) = [x for x in op.reads if x.batched], op.writes
        grid = self.grids[x.storage]
        if isinstance(op, ops.Map) and op.function == "affine" and 2.0**-60 < op.a < 2.0**60:
            # Rescale costs nothing, but the zero moves by up to half a step to fall on a byte.
            moved = Grid(float(np.float32(grid.scale * op.a)), 0)
            zero = grid.zero - op.b / (grid.scale * op.a)
            if LOWEST <= zero <= HIGHEST and y.storage.space is Space.TEMPORARY:
                self.grids[y.storage] = moved._replace(zero=round(zero))
                return steps.Lookup(x, y, None, op)
        # In float64, so that one library's last bit does not decide a byte.
        given = (np.arange(LOWEST, HIGHEST + 1.0) - grid.zero) * grid.scale
        results = np.nan_to_num(reference.elementwise(op, given), nan=0.0)
        return steps.Lookup(x, y, self._measured(op).quantized(results), op)

    def _combine(self, op: ops.Binary) -> steps.Combine:
        a, b = (x if x.batched else self._constant(x) for x in (op.a, op.b))
        left, right = self.grids[a.storage].scale, self.grids[b.storage].scale
        terms = {"add": (left, right, 0), "subtract": (left, -right, 0)}
        factors = np.array(terms.get(op.function, (0, 0, left * right)))
        factors /= self._measured(op, np.abs(factors).max() / 2**10).scale
        shift = _shift(float(np.abs(factors) @ (255, 255, 255 * 255)), most=30)
        return steps.Combine(a, b, op.y, tuple(_fixed(factors, shift).tolist()), shift, op)

    def _constant(self, x: Buffer) -> Buffer:
        values = values_of(x)
        grid = Grid.covering(float(values.min()), float(values.max()))
        constant = Buffer.constant(grid.quantized(values))
        self.grids[constant.storage] = grid
        return constant

    def _pool(self, op: ops.Pool) -> ops.Op:
        x = self.grids[op.x.storage]
        if op.reducer == "max":
            self.grids[op.y.storage] = x
            return op
        ratio = x.scale / self._measured(op, x.scale / 256).scale
        shift = _shift(ratio, most=48)
        return steps.Average(op.x, op.y, ratio * 2**shift, shift, op)

    def _move(self, op: ops.Op) -> ops.Op:
        """What is copied from one value keeps its grid, and the parts of a join get a new one."""
        (y,) = op.writes
        if y.storage not in self.grids:
            sources = {self.grids.get(x) for x in self.copied[y.storage]}
            self.grids[y.storage] = (len(sources) == 1 and sources.pop()) or self._measured(op)
        grid = self.grids[y.storage]
        if not isinstance(op, ops.Copy) or self.grids[op.x.storage] == grid:
            return op
        part, given = op.x.like(), self.grids[op.x.storage].real(np.arange(LOWEST, HIGHEST + 1))
        self.grids[part.storage] = grid
        self.steps.append(steps.Lookup(op.x, part, grid.quantized(given), None).but(layer=op.layer))
        return op.but(x=part)


def _shift(largest: float, most: int) -> int:
    """The most bits after the point that keep this number within LARGEST_SUM."""
    return min(30 - math.frexp(largest)[1], most)


def _fixed(numbers: Array, bits: int) -> Array:
    return np.asarray(np.rint(numbers * 2.0**bits), np.int32)
