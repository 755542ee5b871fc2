"""Rewriting a program so that fewer kernels touch each value. It sees forward and backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from minidnn import ops
from minidnn.backends.avx.convolution import pools_in_registers
from minidnn.backends.avx.fused import Epilogue, Fused, SparseGrad
from minidnn.backends.avx.tuning import Tuning
from minidnn.buffers import Buffer, Space, Storage
from minidnn.ir.tables import Connections

_Op = TypeVar("_Op", bound=ops.Op)


def fuse(program: Sequence[ops.Op], tuning: Tuning) -> list[ops.Op]:
    return _with_epilogues(_with_sparse_gradients(_with_relu_after_pool(program)), tuning)


@dataclass
class _Uses:
    """Who reads and writes each temporary."""

    program: Sequence[ops.Op]

    def __post_init__(self) -> None:
        self.readers: dict[Storage, list[ops.Op]] = defaultdict(list)
        self.phase: dict[ops.Op, int] = {}
        phase = 0
        for op in self.program:
            phase += isinstance(op, ops.Pause)
            self.phase[op] = phase
            for buffer in op.reads:
                self.readers[buffer.storage].append(op)

    def of(self, buffer: Buffer | None) -> list[ops.Op]:
        """The readers of a value that the backend is free to drop, or else nothing."""
        private = buffer is not None and buffer.storage.space is Space.TEMPORARY
        return self.readers[buffer.storage] if buffer and private else []

    def only(self, buffer: Buffer | None, kind: type[_Op]) -> _Op | None:
        readers = self.of(buffer)
        return readers[0] if len(readers) == 1 and isinstance(readers[0], kind) else None


def _rewritten(program: Sequence[ops.Op], changes: dict[ops.Op, list[ops.Op]]) -> list[ops.Op]:
    return [new for op in program for new in changes.get(op, [op])]


def _changed(op: _Op, **fields: Buffer) -> _Op:
    twin = replace(op, **fields)  # type: ignore[type-var]
    twin.layer = op.layer
    return twin


def _like(buffer: Buffer) -> Buffer:
    return Buffer.new(Space.TEMPORARY, buffer.shape, buffer.dtype, batched=buffer.batched)


def _with_relu_after_pool(program: Sequence[ops.Op]) -> list[ops.Op]:
    """ReLU commutes with max pooling, and has fewer values to visit after it.

    Where a window is all negative another cell may win, but that cell gets no gradient anyway.
    """
    uses, changes = _Uses(program), dict[ops.Op, list[ops.Op]]()
    for relu in program:
        if not (isinstance(relu, ops.Map) and relu.function == "relu" and uses.of(relu.y)):
            continue
        pool, *others = uses.of(relu.y)
        if not (isinstance(pool, ops.Pool) and pool.reducer == "max"):
            continue
        pooled = _like(pool.y)
        forward: list[ops.Op] = [
            _changed(pool, x=relu.x.reshape(*pool.x.shape), y=pooled),
            _changed(relu, x=pooled, y=pool.y),
        ]
        if not others and pool.indices is None and uses.phase[relu] == uses.phase[pool]:
            changes.update({relu: [], pool: forward})
        unpool = uses.only(pool.indices, ops.PoolGrad)
        gate = unpool and uses.only(unpool.dx, ops.MapGrad)
        # An output belongs to the caller by the time that backward runs.
        stays = unpool and (uses.of(pool.y) or uses.phase[pool] == uses.phase[unpool])
        if unpool and gate and stays and others == [gate] and gate.saved.storage is relu.y.storage:
            gated = _like(unpool.dy)
            changes.update({relu: [], pool: forward, gate: []})
            changes[unpool] = [
                _changed(gate, saved=pool.y, dy=unpool.dy, dx=gated),
                _changed(unpool, dy=gated, dx=gate.dx.reshape(*unpool.dx.shape)),
            ]
    return _rewritten(program, changes)


def _with_epilogues(program: Sequence[ops.Op], tuning: Tuning) -> list[ops.Op]:
    """Folds what follows a convolution or a norm into it. The result runs where the last did."""
    uses, changes = _Uses(program), dict[ops.Op, list[ops.Op]]()
    for op in program:
        if op not in changes and isinstance(op, ops.Conv | ops.ConvGradData | ops.Norm):
            chain = _Chain(op, uses, changes)
            chain.absorb(tuning)
            changes.update({member: [] for member in chain.members})
            changes[chain.members[-1]] = [chain.fused]
    return _rewritten(program, changes)


class _Chain:
    def __init__(
        self,
        first: ops.Conv | ops.ConvGradData | ops.Norm,
        uses: _Uses,
        taken: dict[ops.Op, list[ops.Op]],
    ) -> None:
        self.uses, self.taken = uses, taken
        self.members: list[ops.Op] = [first]
        self.fused = Fused(first, first.writes[0], Epilogue())

    def absorb(self, tuning: Tuning) -> None:
        fused, first = self.fused, self.fused.first
        # A norm that uses this batch's moments is never the only reader.
        norm = self._next(ops.Norm)
        if isinstance(first, ops.Conv) and norm and norm.x.shape[-1] == first.y.shape[-1]:
            fused.norm = self._take(norm)

        add, pool = self._next(ops.Binary), self._next(ops.Pool)
        if add and add.function == "add" and add.a.shape == add.b.shape:
            if add.a.batched and add.b.batched:
                fused.epilogue.addend = add.b if add.a.storage is fused.y.storage else add.a
                self._take(add)
        elif pool and isinstance(first, ops.Conv) and pools_in_registers(first, pool, tuning):
            fused.pool = self._take(pool)

        gate, clamp = self._next(ops.MapGrad), self._next(ops.Map)
        if gate and _limits(gate) and gate.dy.storage is fused.y.storage and not fused.pool:
            fused.epilogue.gate, fused.epilogue.limits = self._take(gate).saved, _limits(gate)
        elif clamp and _limits(clamp) and not self._pool_is_read_late():
            fused.epilogue.limits = _limits(self._take(clamp))

    def _pool_is_read_late(self) -> bool:
        """Whether taking one more op could delay the pool's indices past one of their readers."""
        indices = self.fused.pool.indices if self.fused.pool else None
        later = self.uses.program.index(self.uses.of(self.fused.y)[0]) if indices else 0
        return any(self.uses.program.index(op) < later for op in self.uses.of(indices))

    def _next(self, kind: type[_Op]) -> _Op | None:
        op = self.uses.only(self.fused.y, kind)
        same_phase = op and self.uses.phase[op] == self.uses.phase[self.members[0]]
        return op if same_phase and op not in self.taken else None

    def _take(self, op: _Op) -> _Op:
        self.members.append(op)
        self.fused.y = op.writes[0]
        return op


def _limits(op: ops.Map | ops.MapGrad) -> tuple[float, float] | None:
    # ReLU's gradient passes even at infinity, and nothing is at or above NaN.
    unbounded = np.inf if isinstance(op, ops.Map) else np.nan
    return {"relu": (0.0, unbounded), "clip": (op.a, op.b)}.get(op.function)


def _with_sparse_gradients(program: Sequence[ops.Op]) -> list[ops.Op]:
    """A convolution under a max pool takes its gradients straight from the pool's winners."""
    uses, changes = _Uses(program), dict[ops.Op, list[ops.Op]]()
    for unpool in program:
        if not (isinstance(unpool, ops.PoolGrad) and unpool.indices and uses.of(unpool.dx)):
            continue
        convs = uses.of(unpool.dx)
        # An input or output belongs to the caller by the time that backward runs.
        stays = uses.of(unpool.dy) or all(uses.phase[op] == uses.phase[unpool] for op in convs)
        if (
            stays
            and _leaves_few_winners(unpool)
            and all(_can_be_sparse(op, unpool) for op in convs)
        ):
            changes[unpool] = []
            for conv in convs:
                assert isinstance(conv, ops.ConvGradWeights | ops.ConvGradData)
                changes[conv] = [SparseGrad(conv, unpool.dy, unpool.indices, unpool.tables)]
    return _rewritten(program, changes)


def _leaves_few_winners(unpool: ops.PoolGrad) -> bool:
    packed = unpool.tables.storage.data
    if packed is None or 3 * unpool.dy.size > unpool.dx.size:
        return False
    return all(axis.in2out.counts.max() <= 1 for axis in Connections.unpack(packed).axes)


def _can_be_sparse(op: ops.Op, unpool: ops.PoolGrad) -> bool:
    return (
        isinstance(op, ops.ConvGradWeights | ops.ConvGradData)
        and op.dy == unpool.dx
        and not (isinstance(op, ops.ConvGradWeights) and op.x.storage is op.dy.storage)
        and op.groups == 1
        and op.window.dilation[2] == 1
    )
