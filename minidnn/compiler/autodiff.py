"""Backward ops, derived from forward ops. Gradients that nobody reads are pruned later."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minidnn import ops
from minidnn.buffers import Buffer, Space, row_major_strides
from minidnn.ir.tape import Tape

Shares = Iterator[tuple[Buffer, Buffer]]  # (an operand, this op's share of its gradient)


class Gradients:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._totals: dict[object, Buffer] = {}

    def of(self, buffer: Buffer) -> Buffer | None:
        total = self._totals.get(buffer.identity)
        return total and total.reshape(*buffer.shape)

    def add(self, buffer: Buffer, share: Buffer) -> None:
        earlier, share = self.of(buffer), share.reshape(*buffer.shape)
        self._totals[buffer.identity] = (
            self._tape.binary("add", earlier, share) if earlier else share
        )

    def propagate(self, forward: Sequence[ops.Op]) -> None:
        for op in reversed(forward):
            rule = _RULES.get(type(op))
            dy = rule and self.of(op.writes[0])
            if rule and dy:
                self._tape.layer = op.layer
                for operand, share in rule(self._tape, op, dy):
                    self.add(operand, share)


def _conv(tape: Tape, op: ops.Conv, dy: Buffer) -> Shares:
    dweights, dbias = tape.like(op.weights), op.bias and tape.like(op.bias)
    tape.emit(ops.ConvGradWeights(op.x, dy, dweights, dbias, op.window, op.groups))
    yield op.weights, dweights
    if op.bias and dbias:
        yield op.bias, dbias
    dx = tape.like(op.x)
    yield op.x, tape.emit(ops.ConvGradData(dy, op.weights, dx, op.window, op.groups)).dx


def _transposed_conv(tape: Tape, op: ops.ConvGradData, dy: Buffer) -> Shares:
    dweights = tape.like(op.weights)
    tape.emit(ops.ConvGradWeights(dy, op.dy, dweights, None, op.window, op.groups))
    yield op.weights, dweights
    yield op.dy, tape.emit(ops.Conv(dy, op.weights, None, tape.like(op.dy), op.window, op.groups)).y


def _pool(tape: Tape, op: ops.Pool, dy: Buffer) -> Shares:
    x, y = (op.x, op.y) if op.reducer == "power" else (None, None)
    dx = tape.like(op.x)
    tape.emit(ops.PoolGrad(dy, op.tables, dx, op.reducer, op.indices, x, y, op.p, op.signed))
    yield op.x, dx


def _unpool(tape: Tape, op: ops.PoolGrad, dy: Buffer) -> Shares:
    dx = tape.like(op.dy)
    if op.indices is None:
        tape.emit(ops.Pool(dy, op.tables, dx, op.reducer))
    else:
        flat = (tape.batch, -1, dy.shape[-1])
        tape.emit(ops.Gather(dy.reshape(*flat), op.indices.reshape(*flat), dx.reshape(*flat)))
    yield op.dy, dx


def _map(tape: Tape, op: ops.Map, dy: Buffer) -> Shares:
    if op.function == "affine":
        yield op.x, tape.map("affine", dy, op.a)
    else:
        saved = op.y if op.function in ops.GRADIENT_FROM_OUTPUT else op.x
        yield op.x, tape.emit(ops.MapGrad(op.function, saved, dy, tape.like(dy), op.a, op.b)).dx


def _binary(tape: Tape, op: ops.Binary, dy: Buffer) -> Shares:
    for operand, other in ((op.a, op.b), (op.b, op.a)):
        share = dy if op.function == "add" else tape.binary("multiply", dy, other)
        if operand.shape != share.shape or operand.batched != share.batched:
            share = tape.emit(ops.Reduce(share, tape.like(operand))).y
        yield operand, share


def _reduce(tape: Tape, op: ops.Reduce, dy: Buffer) -> Shares:
    steps = zip(dy.shape[1:], row_major_strides(dy.shape[1:]), strict=True)
    repeating = ops.Strided(tuple(stride if length > 1 else 0 for length, stride in steps))
    yield op.x, tape.select(dy, op.x.shape[1:], repeating)


def _copy(tape: Tape, op: ops.Copy, dy: Buffer) -> Shares:
    dx = tape.like(op.x)
    if op.x.size > op.y.size:
        tape.emit(ops.Fill(dx))
    yield op.x, tape.emit(ops.Copy(dy, dx, op.block, op.target, op.source)).y


def _norm(tape: Tape, op: ops.Norm, dy: Buffer) -> Shares:
    statistics = (op.x, op.mean, op.variance)
    dscale, dshift, dx = tape.like(op.scale), tape.like(op.shift), tape.like(op.x)
    tape.emit(ops.NormGradWeights(*statistics, dy, dscale, dshift, op.eps))
    from_batch = op.mean.storage.space is Space.TEMPORARY
    sums = (dscale, dshift) if from_batch else (None, None)
    tape.emit(ops.NormGradData(*statistics, op.scale, dy, sums[0], sums[1], dx, op.eps))
    yield from ((op.scale, dscale), (op.shift, dshift), (op.x, dx))


def _softmax(tape: Tape, op: ops.Softmax, dy: Buffer) -> Shares:
    yield op.x, tape.emit(ops.SoftmaxGrad(op.y, dy, tape.like(dy))).dx


def _dropout(tape: Tape, op: ops.Dropout, dy: Buffer) -> Shares:
    yield op.x, tape.emit(ops.Dropout(dy, op.random, tape.like(dy), op.stream, op.rate)).y


def _jitter(tape: Tape, op: ops.Jitter, dy: Buffer) -> Shares:
    undo = ops.Jitter(dy, op.random, tape.like(dy), op.stream, op.flip, op.reach, inverse=True)
    yield op.x, tape.emit(undo).y


def _host(tape: Tape, op: ops.Host, dy: Buffer) -> Shares:
    shares = tuple(map(tape.like, op.inputs))
    tape.emit(ops.Host(tape.host_gradients[op], (dy,), shares))
    yield from zip(op.inputs, shares, strict=True)


# Moments has no rule because NormGradData includes its share.
_RULES: dict[type[ops.Op], Callable[[Tape, Any, Buffer], Shares]] = {
    ops.Conv: _conv,
    ops.ConvGradData: _transposed_conv,
    ops.Pool: _pool,
    ops.PoolGrad: _unpool,
    ops.Map: _map,
    ops.Binary: _binary,
    ops.Reduce: _reduce,
    ops.Copy: _copy,
    ops.Norm: _norm,
    ops.Softmax: _softmax,
    ops.Dropout: _dropout,
    ops.Jitter: _jitter,
    ops.Host: _host,
}
