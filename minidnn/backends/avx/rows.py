"""A training step takes its batch straight from the data set, a few samples at a time.

They are then converted on all threads, and are in cache for the first layer.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends.avx.calls import Emitter, Step
from minidnn.backends.avx.tuning import Tuning
from minidnn.buffers import Array, Buffer, Space, Storage

TAKEN_TYPES = tuple(map(np.dtype, (np.uint8, np.float32, np.float64)))


class RowsOf(Storage):
    """Says which rows of the feed of the same name make the batch."""


class Rows(NamedTuple):
    """A feed. See TakeRowsArguments."""

    source: Array
    rows: Array

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes


class DataSet:
    """An array that C can read in place."""

    def __init__(self, array: Array) -> None:
        self._array, self._header = array, np.array([array.itemsize], np.int64)

    @staticmethod
    def suits(samples: Any) -> bool:
        is_plain = type(samples) is np.ndarray and samples.dtype in TAKEN_TYPES
        return bool(is_plain and samples.flags.c_contiguous and samples.flags.aligned)

    def take(self, rows: slice | Array) -> Rows:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self._array)))
        return Rows(self._array, np.concatenate((self._header, rows)))


def taking_rows(program: ops.Program, tuning: Tuning) -> tuple[list[Step], ops.Program]:
    """Calls that take a training step's inputs, and the program that reads what they took."""
    if not any(isinstance(op, ops.Guard) for op in program.ops):
        return [], program
    emitter, taken = Emitter(program.batch, tuning), {}
    for name, fed in ops.named_buffers(program.ops, Space.INPUT).items():
        if fed.batched and fed.dtype == np.float32:
            size = fed.storage.size // program.batch
            y = emitter.batched(size)
            taken[fed.storage] = y.storage
            source = Buffer.new(Space.INPUT, (y.size,), fed.dtype, name=name)
            rows = RowsOf(Space.INPUT, 1 + program.batch, np.dtype(np.int64), name=name)
            fields = {"source": source, "rows": Buffer(rows, (rows.size,)), "y": y, "size": size}
            cycles = emitter.cycles.pad * emitter.vectors(y)
            emitter.call("take_rows", "TakeRows", "y", fields, cycles=cycles, cheap=True)

    def moved(buffer: Buffer) -> Buffer:
        return replace(buffer, storage=taken.get(buffer.storage, buffer.storage))

    return emitter.steps, program._replace(ops=[op.with_buffers(moved) for op in program.ops])
