"""The definition of each step, on batches. The exported C gives the same bytes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from minidnn import ops
from minidnn.backends.numpy import KERNELS
from minidnn.buffers import Array, Buffer, Storage
from minidnn.quantization import steps
from minidnn.quantization.steps import ADDEND_BITS, HIGHEST, LOWEST, MULTIPLIER_BITS, Grid
from minidnn.runtime.inference import values_of


class Values:
    """The arrays of a program for one sample, when it is run on several."""

    def __init__(self, buffers: Sequence[Buffer], arrays: Sequence[Array]) -> None:
        self.samples = len(arrays[0])
        self.arrays = {
            x.storage: np.ascontiguousarray(array) for x, array in zip(buffers, arrays, strict=True)
        }

    def __getitem__(self, x: Buffer) -> Array:
        if not x.batched:
            return values_of(x)
        return self.arrays[x.storage].reshape(self.samples, *x.shape[1:])

    def compute(self, op: ops.Op, dtype: type | None = None) -> Array:
        """Runs an ordinary op, whose result by default has its buffer's type."""
        for y in op.writes:
            if y.storage not in self.arrays:
                self.arrays[y.storage] = np.zeros((self.samples, y.size), dtype or y.dtype)
        fields = vars(op.with_buffers(self.__getitem__))  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            KERNELS[type(op)](SimpleNamespace(**fields, samples=self.samples))
        return self[op.writes[0]]

    def following(self, program: Sequence[ops.Op], keep: Sequence[Buffer] = ()) -> Iterator[ops.Op]:
        """Each op in turn. What no later one needs is dropped."""
        last = {x.storage: op for op in program for x in op.reads + op.writes}
        kept = {x.storage for x in keep}
        for op in program:
            yield op
            for x in op.reads:
                if last[x.storage] is op and x.storage not in kept:
                    self.arrays.pop(x.storage, None)


def elementwise(op: ops.Op, given: Array) -> Array:
    """What a Map, or a Binary with one number, makes of these values."""
    flat = op.with_buffers(lambda x: x.part(0, (1, 1) if x.batched else ()))
    return Values([x for x in flat.reads if x.batched], [given]).compute(flat, np.float64)[:, 0]


def quantize_inputs(program: steps.Program, arrays: Sequence[Array]) -> list[Array]:
    values = Values(program.inputs, arrays)
    for op in values.following(program.front, program.int8_inputs):
        values.compute(op)
    grids = program.grids
    return [grids[x.storage].quantized(np.nan_to_num(values[x])) for x in program.int8_inputs]


def run(program: steps.Program, arrays: Sequence[Array]) -> list[Array]:
    values = Values(program.int8_inputs, arrays)
    for step in values.following(program.steps, program.int8_outputs):
        take_step(step, values, program.grids)
    return [values[y] for y in program.int8_outputs]


def real_outputs(program: steps.Program, arrays: Sequence[Array]) -> list[Array]:
    pairs = zip(program.int8_outputs, arrays, strict=True)
    values = Values(program.int8_outputs, [program.grids[y.storage].real(q) for y, q in pairs])
    for op in program.back:
        values.compute(op)
    return [values[y] for y in program.outputs]


def take_step(step: ops.Op, values: Values, grids: Mapping[Storage, Grid]) -> None:
    def centred(x: Buffer, dtype: type = np.int64) -> Array:
        return values[x].astype(dtype) - grids[x.storage].zero

    (y,), limits = step.writes, (LOWEST, HIGHEST)
    match step:
        case steps.Convolve():
            total = _sums(step, centred(step.x, _exact_type(step.weights)))
            total *= step.multipliers
            if step.addend:
                factor = step.addend_multiplier << MULTIPLIER_BITS - ADDEND_BITS
                total += centred(step.addend).reshape(total.shape) * factor
            shift, limits = MULTIPLIER_BITS, step.limits
        case steps.Combine():
            a, b, factors = centred(step.a), centred(step.b), step.factors
            total, shift = factors[0] * a + factors[1] * b + factors[2] * a * b, step.shift
        case steps.Average():
            summing = step.source.but(tables=step.summing_tables)
            sums = Values([step.x], [centred(step.x, np.float64)]).compute(summing, np.int64)
            total, shift = sums * step.multipliers[..., None], step.shift
        case steps.Lookup(table=None):
            values.arrays[y.storage] = values[step.x]
            return
        case steps.Lookup(table=np.ndarray() as table):
            values.arrays[y.storage] = np.roll(table, 128).take(values[step.x].view(np.uint8))
            return
        case ops.Fill():
            values.compute(step, np.int8)[...] = grids[y.storage].zero
            return
        case _:  # These only choose among bytes.
            values.compute(step, np.int8)
            return
    total += (1 << shift - 1) + (grids[y.storage].zero << shift)  # A half rounds upwards.
    total >>= shift
    values.arrays[y.storage] = np.clip(total, *limits, out=total).astype(np.int8)


def _exact_type(weights: Array) -> type:
    """Floats are what NumPy multiplies fast. They are exact while every sum fits the mantissa."""
    largest = 255 * np.abs(weights).sum(axis=(0, 1, 2, 3), dtype=np.int64).max()
    return np.float32 if largest < 2**24 else np.float64


def _sums(step: steps.Convolve, x: Array) -> Array:
    conv = step.conv.but(weights=Buffer.constant(step.weights.astype(x.dtype)), bias=None)
    sums = Values([conv.x], [x]).compute(conv, x.dtype.type)
    if step.pool:
        (height, width), (rows, columns) = step.sides, step.pool.y.shape[2:4]
        cells = [
            sums[:, : step.pool.y.shape[1], i::height, j::width][:, :, :rows, :columns]
            for i, j in np.ndindex(height, width)
        ]
        sums = functools.reduce(np.maximum, cells)
    return np.asarray(sums.astype(np.int64) + step.bias)
