"""Rewrites from Program to Program, in ordinary ops, that any target can use."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from minidnn import ops
from minidnn.buffers import Buffer, Space, Storage


class Rewrite:
    """Who reads and writes each temporary of a program, and what is to replace some of its ops."""

    def __init__(self, program: ops.Program) -> None:
        self._program = program
        self.changes: dict[ops.Op, list[ops.Op]] = {}
        self.position = {op: index for index, op in enumerate(program.ops)}
        self._phase = {op: index for index, phase in enumerate(program.phases()) for op in phase}
        self.writer = {y.storage: op for op in program.ops for y in op.writes}
        self._readers: dict[Storage, list[ops.Op]] = defaultdict(list)
        for op in program.ops:
            for x in op.reads:
                self._readers[x.storage].append(op)

    def readers(self, buffer: Buffer | None) -> list[ops.Op]:
        """Those of a temporary. Any other value has to stay as it is, and gives none."""
        is_temporary = buffer is not None and buffer.storage.space is Space.TEMPORARY
        return self._readers[buffer.storage] if buffer and is_temporary else []

    def only_reader(self, buffer: Buffer | None, kind: type[ops.AnyOp]) -> ops.AnyOp | None:
        readers = self.readers(buffer)
        return readers[0] if len(readers) == 1 and isinstance(readers[0], kind) else None

    def in_one_phase(self, *some: ops.Op) -> bool:
        """Inputs and outputs belong to the caller once their phase has ended."""
        return len({self._phase[op] for op in some}) == 1

    def finish(self) -> ops.Program:
        changed = [new for op in self._program.ops for new in self.changes.get(op, [op])]
        return ops.Program(changed, self._program.batch)


def fold_norms(program: ops.Program) -> ops.Program:
    """A convolution that only a norm reads takes the norm into its weights and bias.

    The ops that compute those have no batch axis. So a backend can run them only when the weights
    change, and an exporter once.
    """
    rewrite = Rewrite(program)
    for conv in (op for op in program.ops if isinstance(op, ops.Conv)):
        # A norm by this batch's own statistics is never the only reader.
        norm = rewrite.only_reader(conv.y, ops.Norm)
        if not (norm and norm.x.storage is conv.y.storage and rewrite.in_one_phase(conv, norm)):
            continue
        if norm.x.shape[-1] == conv.y.shape[-1]:
            rewrite.changes.update({conv: [], norm: _folded(conv, norm)})
    return rewrite.finish()


def _folded(conv: ops.Conv, norm: ops.Norm) -> list[ops.Op]:
    """The new bias is the norm of the old one, and the gain is that of 1 with nothing added."""
    zeros = Buffer.constant(np.zeros(norm.mean.shape, norm.mean.dtype))
    ones = Buffer.constant(np.ones((1, 1, zeros.size), zeros.dtype))
    gain, bias, weights = ones.like(), ones.like(), conv.weights.like()
    scaling = ops.Binary("multiply", conv.weights, gain.reshape(1, 1, 1, 1, -1), weights)
    return [
        norm.but(x=ones, mean=zeros, shift=zeros, y=gain),
        norm.but(x=(conv.bias or zeros).reshape(*bias.shape), y=bias),
        scaling.but(layer=conv.layer),
        conv.but(weights=weights, bias=bias.reshape(-1), y=norm.y.reshape(*conv.y.shape)),
    ]


def relu_after_pool(program: ops.Program) -> ops.Program:
    """ReLU commutes with max pooling, and has fewer values to visit after it.

    Where a window is all negative another cell may win. So the winners may serve only for the
    gradient, of which that cell gets none anyway.
    """
    rewrite = Rewrite(program)
    for relu in (op for op in program.ops if isinstance(op, ops.Map) and op.function == "relu"):
        if not rewrite.readers(relu.y):
            continue
        pool, *others = rewrite.readers(relu.y)
        if not (
            isinstance(pool, ops.Pool)
            and pool.reducer == "max"
            and rewrite.in_one_phase(relu, pool)
        ):
            continue
        is_forward_only = not others and pool.indices is None
        backward = {} if is_forward_only else _swapped_gradients(rewrite, pool, others)
        if is_forward_only or backward:
            pooled = pool.y.like()
            first = pool.but(x=relu.x.reshape(*pool.x.shape), y=pooled)
            second = relu.but(x=pooled, y=pool.y)
            rewrite.changes.update({relu: [], pool: [first, second], **backward})
    return rewrite.finish()


def _swapped_gradients(
    rewrite: Rewrite, pool: ops.Pool, other_readers: list[ops.Op]
) -> dict[ops.Op, list[ops.Op]]:
    """The changes, if only the two ops' gradients need the ReLU's result and the winners."""
    unpool = rewrite.only_reader(pool.indices, ops.PoolGrad)
    relu_grad = rewrite.only_reader(unpool.dx, ops.MapGrad) if unpool else None
    if not (unpool and relu_grad and other_readers == [relu_grad]):
        return {}
    is_relus = relu_grad.function == "relu" and relu_grad.saved.storage is pool.x.storage
    pooled_lasts = pool.y.storage.space is Space.TEMPORARY or rewrite.in_one_phase(pool, unpool)
    if not (is_relus and pooled_lasts and rewrite.in_one_phase(unpool, relu_grad)):
        return {}
    dpooled = unpool.dy.like()
    first = relu_grad.but(saved=pool.y, dy=unpool.dy, dx=dpooled)
    second = unpool.but(dy=dpooled, dx=relu_grad.dx.reshape(*unpool.dx.shape))
    return {unpool: [first, second], relu_grad: []}
