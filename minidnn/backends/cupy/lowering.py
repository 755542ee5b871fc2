"""From ops to kernel launches. Nothing here needs a GPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends.cupy import conv, library
from minidnn.backends.cupy.launches import (
    BLOCK,
    WARP,
    Launch,
    Launches,
    ceil_divide,
    check_size,
    divisor,
    elementwise,
    scratch,
    threads,
    typed,
    walk,
)
from minidnn.buffers import Buffer, Space, Storage, broadcast_strides, row_major_strides
from minidnn.errors import BackendError

# A sum is cut into parts until it has enough threads to fill a large GPU.
ENOUGH_THREADS = 1 << 16
SHORTEST_PART = 16
MOST_PARTS = 1024
# All other ops compute in float32 only.
ANY_TYPE = (ops.Pool, ops.PoolGrad, ops.Scatter, ops.Fill, ops.Copy, ops.Host, ops.Tally)


class Step(NamedTuple):
    layer: str
    work: Launch | ops.Host

    @property
    def buffers(self) -> list[Buffer]:
        if isinstance(self.work, ops.Host):
            return self.work.reads + self.work.writes
        return [item for item in self.work.arguments if isinstance(item, Buffer)]


def lower(program: ops.Program) -> list[list[Step]]:
    """The steps of each phase."""
    uses = Counter(buffer.storage for op in program.ops for buffer in op.reads + op.writes)
    for op in program.ops:
        _check(op)
    return [_steps(phase, uses) for phase in program.phases()]


def _check(op: ops.Op) -> None:
    for buffer in op.reads + op.writes:
        check_size(buffer.size)
        if buffer.dtype.kind == "f" and buffer.dtype != np.float32 and not isinstance(op, ANY_TYPE):
            raise BackendError(
                f"the cupy backend computes {type(op).__name__} in float32, not {buffer.dtype}"
            )


def _steps(phase: Sequence[ops.Op], uses: Counter[Storage]) -> list[Step]:
    steps = []
    fused = None
    for op, following in zip(phase, [*phase[1:], None], strict=False):
        if op is fused:
            continue
        if isinstance(op, ops.Host):
            steps.append(Step(op.layer, op))
            continue
        if (
            isinstance(op, ops.Conv)
            and isinstance(following, ops.Map)
            and _only_feeds(op, following, uses)
        ):
            fused, launches = following, conv.forward(op, following)
        elif type(op) in LOWERINGS:
            launches = LOWERINGS[type(op)](op)
        else:
            raise BackendError(f"the cupy backend has no kernel for {type(op).__name__}")
        # CuPy would run an empty grid as one block.
        steps += [Step(op.layer, launch) for launch in launches if all(launch.grid)]
    return steps


def _only_feeds(first: ops.Conv, second: ops.Map, uses: Counter[Storage]) -> bool:
    between = first.y.storage
    return between is second.x.storage and between.space is Space.TEMPORARY and uses[between] == 2


def _pooling_shapes(written: Buffer, read: Buffer) -> tuple[Any, ...]:
    return (
        written.size,
        divisor(written.shape[4]),
        *map(divisor, written.shape[1:4]),
        read.shape[1:4],
    )


def _wide(buffer: Buffer) -> np.dtype[Any]:
    return np.promote_types(buffer.dtype, np.float32)


def _pool(op: ops.Pool) -> Launches:
    kernel, shapes = typed("pool", op.y.dtype, op.reducer.upper()), _pooling_shapes(op.y, op.x)
    power = _wide(op.y).type(op.p), bool(op.signed)
    yield threads(op.y.size, kernel, shapes, op.tables, op.x, op.y, op.indices, *power)


def _pool_grad(op: ops.PoolGrad) -> Launches:
    kernel = typed("pool_grad", op.dx.dtype, op.reducer.upper())
    arrays = op.tables, op.dy, op.dx, op.indices, op.x, op.y
    power = _wide(op.dx).type(op.p), bool(op.signed)
    yield threads(op.dx.size, kernel, _pooling_shapes(op.dx, op.dy), *arrays, *power)


def _gather(op: ops.Gather) -> Launches:
    sizes = op.y.shape[1], *op.x.shape[1:]
    yield elementwise(op.y.size, "gather", *sizes, op.x, op.indices, op.y)


def _scatter(op: ops.Scatter) -> Launches:
    samples, positions, channels = op.y.shape
    arrays = op.x, op.indices, scratch(op.y.size, _wide(op.y)), op.y
    kernel = typed("scatter", op.y.dtype)
    yield elementwise(samples * channels, kernel, op.x.shape[1], positions, channels, *arrays)


def _map(op: ops.Map) -> Launches:
    yield elementwise(op.y.size, "map", *conv.activation(op), op.x, op.y)


def _map_grad(op: ops.MapGrad) -> Launches:
    yield elementwise(op.dx.size, "map_grad", *conv.activation(op), op.saved, op.dy, op.dx)


def _binary(op: ops.Binary) -> Launches:
    walks = (walk(op.y.shape, broadcast_strides(x.shape)) for x in (op.a, op.b))
    yield elementwise(op.y.size, "binary", op.function == "multiply", *walks, op.a, op.b, op.y)


def _fill(op: ops.Fill) -> Launches:
    yield elementwise(op.y.size, typed("fill", op.y.dtype), op.y)


def _copy(op: ops.Copy) -> Launches:
    samples = op.y.shape[0] if op.y.batched else 1
    block = (samples, *op.block)
    source, target = (
        walk(block, (buffer.size // samples, *where.strides), where.start)
        for buffer, where in ((op.x, op.source), (op.y, op.target))
    )
    yield elementwise(math.prod(block), typed("copy", op.y.dtype), source, target, op.x, op.y)


class Split(NamedTuple):
    """See kernels/sums.cu."""

    rows: int
    columns: int
    parts: int

    @staticmethod
    def of(x: Buffer, columns: int) -> Split:
        rows = x.size // columns
        parts = min(ENOUGH_THREADS // columns, rows // SHORTEST_PART, MOST_PARTS)
        return Split(rows, columns, max(parts, 1))

    def partial(self) -> Buffer:
        return scratch(self.parts * self.columns)

    def by_part(self, kernel: str, *arguments: Any) -> Launch:
        return threads(self.parts * self.columns, kernel, self, *arguments)

    def by_column(self, kernel: str, *arguments: Any) -> Launch:
        return threads(self.columns * WARP, kernel, self, *arguments)


def _reduce(op: ops.Reduce) -> Launches:
    lengths = zip(op.x.shape, op.y.shape, strict=True)
    summed = [length if kept == 1 else 1 for length, kept in lengths]
    strides = row_major_strides(op.x.shape)
    split = Split.of(op.x, op.y.size)
    partial = split.partial() if split.parts > 1 else op.y
    yield split.by_part(
        "sum_parts", walk(summed, strides), walk(op.y.shape, strides), op.x, partial
    )
    if split.parts > 1:
        yield split.by_column("sum_join", partial, op.y)


def _moments(op: ops.Moments) -> Launches:
    split = Split.of(op.x, op.mean.size)
    means, spreads = split.partial(), split.partial()
    yield split.by_part("moments_parts", op.x, means, spreads)
    yield split.by_column("moments_join", op.x, means, spreads, op.mean, op.variance)


def _norm(op: ops.Norm) -> Launches:
    arrays = op.x, op.mean, op.variance, op.scale, op.shift, op.y
    yield elementwise(op.y.size, "normalise", divisor(op.mean.size), float(op.eps), *arrays)


def _norm_grad_weights(op: ops.NormGradWeights) -> Launches:
    split = Split.of(op.x, op.mean.size)
    dscale, dshift = split.partial(), split.partial()
    arrays = op.x, op.mean, op.variance, op.dy, dscale, dshift
    yield split.by_part("norm_grad_parts", float(op.eps), *arrays)
    yield split.by_column("sum_join", dscale, op.dscale)
    yield split.by_column("sum_join", dshift, op.dshift)


def _norm_grad_data(op: ops.NormGradData) -> Launches:
    settings = divisor(op.mean.size), op.x.size / op.mean.size, float(op.eps)
    arrays = op.x, op.mean, op.variance, op.scale, op.dy, op.dscale, op.dshift, op.dx
    yield elementwise(op.dx.size, "norm_grad_data", *settings, *arrays)


def _by_row(kernel: str, like: Buffer, *arguments: Any) -> Launch:
    channels = like.shape[-1]
    rows = like.size // channels
    return threads(rows * WARP, kernel, rows, channels, *arguments)


def _softmax(op: ops.Softmax) -> Launches:
    yield _by_row("softmax", op.y, op.x, op.y)


def _softmax_grad(op: ops.SoftmaxGrad) -> Launches:
    yield _by_row("softmax_grad", op.y, op.y, op.dy, op.dx)


def _loss(op: ops.Loss) -> Launches:
    samples, rows, _ = op.y.shape
    scores = scratch(samples * rows * 2) if rows > 1 else op.scores
    function = library.enumerator("losses.cu", "Loss", op.function)
    targets = (None, op.target) if op.target.dtype == np.int32 else (op.target, None)
    arrays = op.y, *targets, op.weights, op.scale, scores, op.dy
    yield _by_row("loss", op.y, function, float(op.setting), ops.PROBABILITY_FLOOR, *arrays)
    if rows > 1:
        by_row, by_sample = scores.reshape(samples, rows, 2), op.scores.reshape(samples, 1, 2)
        yield from _reduce(ops.Reduce(by_row, by_sample))


def _dropout(op: ops.Dropout) -> Launches:
    sample_size = divisor(math.prod(op.x.shape[1:]))
    settings = np.uint32(op.stream), np.uint32(int(op.rate * 2**32)), float(1 / (1 - op.rate))
    yield elementwise(op.y.size, "dropout", sample_size, *settings, op.random, op.x, op.y)


def _jitter(op: ops.Jitter) -> Launches:
    how = *map(divisor, op.x.shape[1:]), op.flip, *op.reach, -1 if op.inverse else 1
    yield elementwise(op.y.size, "jitter", how, np.uint32(op.stream), op.random, op.x, op.y)


def _fractional_tables(op: ops.FractionalTables) -> Launches:
    axes = tuple(zip(op.lengths, op.outputs, op.kernel, strict=True))
    axes = ((1, 1, 0),) * (3 - len(axes)) + axes
    arguments = axes, np.uint32(op.stream), op.random, op.tables
    yield threads(max(op.lengths) + 1, "fractional_tables", *arguments)


def _guard(op: ops.Guard) -> Launches:
    parts = min(max(ceil_divide(op.gradients.size, BLOCK * SHORTEST_PART), 1), BLOCK)
    partial = scratch(parts, np.float64)
    yield Launch("guard_squares", (parts,), (op.gradients.size, op.gradients, partial))
    for scores in op.scores:
        yield elementwise(scores.size // 2, "guard_scores", scores, op.health)
    yield elementwise(parts, "guard_decide", float(op.clip_norm), partial, op.health, op.factor)


def _update(op: ops.Update) -> Launches:
    name, decay, second_decay, *others = op.rule
    rule = library.enumerator("updates.cu", "Rule", name)
    settings = map(float, (decay, 1 - decay, second_decay, 1 - second_decay, *others))
    arrays = op.gradients, op.factor, op.rates, op.weights, op.first, op.second, op.health
    yield elementwise(op.weights.size, "update", rule, *settings, *arrays)


def _blend(op: ops.Blend) -> Launches:
    shares = float(op.keep), float(op.take)
    yield elementwise(op.running.size, "blend", *shares, op.value, op.health, op.running)


def _tally(op: ops.Tally) -> Launches:
    yield Launch("tally", (2,), (op.scores.size // 2, op.scores, op.health, op.totals))


LOWERINGS: dict[type[ops.Op], Callable[[Any], Launches]] = {
    ops.Conv: conv.forward,
    ops.ConvGradData: conv.grad_data,
    ops.ConvGradWeights: conv.grad_weights,
    ops.Pool: _pool,
    ops.PoolGrad: _pool_grad,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.Map: _map,
    ops.MapGrad: _map_grad,
    ops.Binary: _binary,
    ops.Reduce: _reduce,
    ops.Fill: _fill,
    ops.Copy: _copy,
    ops.Moments: _moments,
    ops.Norm: _norm,
    ops.NormGradWeights: _norm_grad_weights,
    ops.NormGradData: _norm_grad_data,
    ops.Softmax: _softmax,
    ops.SoftmaxGrad: _softmax_grad,
    ops.Loss: _loss,
    ops.Dropout: _dropout,
    ops.Jitter: _jitter,
    ops.FractionalTables: _fractional_tables,
    ops.Guard: _guard,
    ops.Update: _update,
    ops.Blend: _blend,
    ops.Tally: _tally,
}
