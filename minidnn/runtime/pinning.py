"""Running the ops of a layer that has `backend=` on that backend, inside another's program."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends import Backend, State
from minidnn.buffers import Array, Buffer, Space


def pin(program: ops.Program, backends: Mapping[str, Backend]) -> ops.Program:
    """Replace each run of ops that belong to a pinned layer by one Host op."""
    result: list[ops.Op] = []
    # A custom layer is NumPy wherever it runs, and its two Host ops must share one memo.
    runs = itertools.groupby(program.ops, key=lambda op: (op.layer, isinstance(op, ops.Host)))
    for (layer, is_python), group in runs:
        if layer in backends and not is_python:
            result.append(_hosted(list(group), program.batch, backends[layer]))
            result[-1].layer = layer
        else:
            result += group
    return ops.Program(result, program.batch)


def _hosted(group: Sequence[ops.Op], batch: int, backend: Backend) -> ops.Host:
    writes = {buffer.identity: buffer for op in group for buffer in op.writes}
    reads = {
        buffer.identity: buffer
        for op in group
        for buffer in op.reads
        if buffer.identity not in writes and buffer.storage.space is not Space.CONSTANT
    }
    inner = {
        identity: Buffer.new(space, x.shape, x.dtype, batched=x.batched, name=f"{space.name}{at}")
        for space, buffers in ((Space.INPUT, reads), (Space.OUTPUT, writes))
        for at, (identity, x) in enumerate(buffers.items())
    }

    def moved(buffer: Buffer) -> Buffer:
        return inner.get(buffer.identity, buffer).reshape(*buffer.shape)

    runner = backend.compile(
        ops.Program([op.with_buffers(moved) for op in group], batch), State({})
    )

    def run(memo: dict[Any, Any], *arrays: Array) -> list[Array]:
        names = (inner[identity].storage.name for identity in reads)
        results = runner.run(dict(zip(names, map(np.ascontiguousarray, arrays), strict=True)))
        return [
            results[inner[identity].storage.name].reshape(buffer.shape)
            for identity, buffer in writes.items()
        ]

    return ops.Host(run, tuple(reads.values()), tuple(writes.values()))
