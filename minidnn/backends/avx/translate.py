"""From ops to kernel calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.avx import arrays, convolution, depthwise, normalization, pooling
from minidnn.backends.avx.calls import Emitter, Step, divide_up, scratch, temporary
from minidnn.backends.avx.fused import (
    ActivatedNormGrad,
    Epilogue,
    Fused,
    SparseGrad,
    activation_fields,
)
from minidnn.backends.avx.fusion import fuse
from minidnn.backends.avx.recurrent import recurrent
from minidnn.backends.avx.sparse import sparse_gradient
from minidnn.backends.avx.tuning import Tuning
from minidnn.buffers import Buffer


def translate(program: ops.Program, tuning: Tuning, fast: bool) -> list[Step]:
    """Without `fast` there is no fusion and no Winograd: one plain kernel for each op."""
    emitter = Emitter(program.batch, tuning)
    for op in fuse(program, tuning).ops if fast else program.ops:
        emitter.layer = op.layer
        if isinstance(op, ops.Conv | ops.ConvGradData | ops.Norm):
            op = Fused(op, op.writes[0], Epilogue())
        if isinstance(op, ops.Host | ops.Pause):
            emitter.steps.append(op)
        elif isinstance(op, Fused) and isinstance(op.first, ops.Norm):
            normalization.norm(emitter, op.first, op.y, op.epilogue)
        elif isinstance(op, Fused) and fast and depthwise.slides(op.first, tuning):
            depthwise.convolve(emitter, op)
        elif isinstance(op, ops.ConvGradWeights) and fast and depthwise.slides(op, tuning):
            depthwise.weight_gradient(emitter, op)
        elif isinstance(op, Fused):
            convolution.convolve(emitter, op, fast)
        elif isinstance(op, ops.ConvGradWeights):
            convolution.weight_gradient(emitter, op, fast)
        elif isinstance(op, ops.Pool | ops.PoolGrad):
            pooling.pool(emitter, op, fast)
        else:
            _TRANSLATORS[type(op)](emitter, op)
    return emitter.steps


def _same(op: ops.Op, names: str) -> dict[str, Any]:
    """The fields that the op and the C struct call by one name."""
    return {name: getattr(op, name) for name in names.split()}


def _resample(emitter: Emitter, op: ops.Resample) -> None:
    _, outer, length, inner = op.x.shape
    fields = {**_same(op, "x starts cells weights y"), "outputs": op.y.shape[2]}
    fields.update(outer=outer, length=length, inner=inner)
    cycles = emitter.cycles.resample * outer * op.cells.size * divide_up(inner, emitter.lanes)
    emitter.call("resample", "Resample", "y", fields, cycles=cycles, parts=outer * op.y.shape[2])


def _warp(emitter: Emitter, op: ops.Warp) -> None:
    _, height, width, channels = op.x.shape
    fields = {**_same(op, "x matrix y"), "mode": f"WARP_{op.mode.upper()}"}
    fields.update(height=height, width=width, channels=channels)
    fields["framed"] = scratch((height + 3) * (width + 3) * channels + emitter.lanes)
    if op.mode == "nearest":
        fields.update(offset=ops.NEAREST_OFFSET, outside=-1 if op.x.dtype == np.int32 else 0)
    cycles = emitter.cycles.warp * emitter.per_sample(op.x)
    emitter.call("warp", "Warp", "y", fields, cycles=cycles)


def _index(emitter: Emitter, op: ops.Gather | ops.Scatter) -> None:
    kernel, plane = ("gather", op.x) if isinstance(op, ops.Gather) else ("scatter", op.y)
    fields = _same(op, "x y indices")
    fields.update(indexed=op.indices.shape[1], positions=plane.shape[1], channels=plane.shape[2])
    cycles = emitter.cycles.index * emitter.per_sample(op.indices)
    emitter.call(kernel, "Index", "y", fields, cycles=cycles)


def _operands(op: Any) -> dict[str, Buffer]:
    """A function and its gradient share a kernel, which tells them apart by `dy`."""
    return dict(zip(("x", "dy"), op.reads, strict=False), y=op.writes[0])


def _map(emitter: Emitter, op: ops.Map | ops.MapGrad) -> None:
    size = emitter.per_sample(op.writes[0])
    fields = {**_operands(op), "activation": activation_fields(op), "size": size}
    is_linear = op.function in ("relu", "affine", "clip", "leaky_relu")
    cost = emitter.cycles.linear_map if is_linear else emitter.cycles.curved_map
    how = {"cycles": cost * size / emitter.lanes, "overwrites": "dy" if "dy" in fields else "x"}
    emitter.call("map", "Map", "y", fields, parts=size, **how)


def _softmax(emitter: Emitter, op: ops.Softmax | ops.SoftmaxGrad) -> None:
    size, channels = emitter.per_sample(op.y), op.y.shape[-1]
    fields = {**_operands(op), "rows": size // channels, "channels": channels}
    cycles = emitter.cycles.softmax * size
    emitter.call("softmax", "Softmax", "y", fields, cycles=cycles, parts=size // channels)


def _fill(emitter: Emitter, op: ops.Fill) -> None:
    size = emitter.per_sample(op.y)
    cycles = emitter.cycles.fill * size
    emitter.call("fill", "Fill", "y", {"y": op.y, "size": size}, cycles=cycles, parts=size)


def _dropout(emitter: Emitter, op: ops.Dropout) -> None:
    fields = {**_same(op, "x y random stream"), "size": emitter.per_sample(op.x)}
    fields.update(threshold=int(op.rate * 2**32), scale=1 / (1 - op.rate))
    cycles = emitter.cycles.dropout * emitter.vectors(op.x)
    emitter.call("dropout", "Dropout", "y", fields, cycles=cycles)


def _jitter(emitter: Emitter, op: ops.Jitter) -> None:
    fields = _same(op, "x y random stream flip reach inverse")
    fields.update(zip(("height", "width", "channels"), op.x.shape[1:], strict=True))
    cycles = emitter.cycles.jitter * emitter.per_sample(op.x)
    emitter.call("jitter", "Jitter", "y", fields, cycles=cycles)


def _draw(emitter: Emitter, op: ops.Draw) -> None:
    fields = {**_same(op, "y random stream normal"), "size": emitter.per_sample(op.y)}
    emitter.call("draws", "Draw", "y", fields, cycles=emitter.cycles.draw * emitter.vectors(op.y))


def _motion(emitter: Emitter, op: ops.Motion) -> None:
    emitter.call("motion", "Motion", "y", _same(op, "y random stream mirror reach half_turns zoom"))


def _fractional_tables(emitter: Emitter, op: ops.FractionalTables) -> None:
    fields = _same(op, "tables random stream lengths outputs kernel")
    emitter.call("fractional_tables", "Fractional", "tables", fields)


def _loss(emitter: Emitter, op: ops.Loss) -> None:
    fields = _same(op, "y weights scale scores dy setting")
    fields["labels" if op.target.dtype == np.int32 else "target"] = op.target
    fields.update(function=f"LOSS_{op.function.upper()}", floor=ops.PROBABILITY_FLOOR)
    fields.update(rows=op.y.shape[1], channels=op.y.shape[2])
    cycles = emitter.cycles.loss * emitter.per_sample(op.y)
    emitter.call("loss", "Loss", "scores dy", fields, cycles=cycles)


def _guard(emitter: Emitter, op: ops.Guard) -> None:
    slots = max(divide_up(op.gradients.size, emitter.tuning.inspected_per_part), 1)
    findings = temporary(slots + len(op.scores), np.float64)
    fields = {"values": op.gradients, "size": op.gradients.size, "stride": 1, "slots": slots}
    fields.update(findings=findings.part(0, (slots,)), measures=op.factor is not None)
    cycles = emitter.cycles.inspect * op.gradients.size
    emitter.call("inspect", "Inspect", "findings", fields, cycles=cycles, parts=slots)
    for index, scores in enumerate(op.scores):
        fields = {"values": scores, "size": scores.shape[0], "stride": 2, "slots": 1}
        fields["findings"] = findings.part(slots + index, (1,))
        emitter.call("inspect", "Inspect", "findings", fields, whole=True)
    fields = {**_same(op, "health factor clip_norm"), "findings": findings, "slots": findings.size}
    emitter.call("guard", "Guard", "health factor", fields)


def _update(emitter: Emitter, op: ops.Update) -> None:
    fields = {
        **_same(op, "gradients factor rates weights first second health"),
        **op.rule._asdict(),
    }
    fields.update(rule=f"RULE_{fields.pop('name').upper()}", size=op.weights.size)
    how = {"cycles": emitter.cycles.update * op.weights.size, "parts": op.weights.size}
    emitter.call("update", "Update", "weights first second health", fields, **how)


def _blend(emitter: Emitter, op: ops.Blend) -> None:
    fields = {**_same(op, "value running health keep take"), "size": op.running.size}
    emitter.call("blend", "Blend", "running", fields)


def _tally(emitter: Emitter, op: ops.Tally) -> None:
    fields = {**_same(op, "scores totals health"), "rows": op.scores.shape[0]}
    emitter.call("tally", "Tally", "totals", fields, whole=True)


_TRANSLATORS: dict[type[ops.Op], Callable[[Emitter, Any], None]] = {
    SparseGrad: sparse_gradient,
    ops.Resample: _resample,
    ops.Warp: _warp,
    ops.Gather: _index,
    ops.Scatter: _index,
    ops.Map: _map,
    ops.MapGrad: _map,
    ops.Softmax: _softmax,
    ops.SoftmaxGrad: _softmax,
    ops.Binary: arrays.binary,
    ops.Reduce: arrays.reduce,
    ops.ReduceMax: arrays.reduce_max,
    ops.MatMul: arrays.matmul,
    ops.Recurrent: recurrent,
    ops.RecurrentGrad: recurrent,
    ops.Copy: arrays.strided_copy,
    ops.Fill: _fill,
    ops.Moments: normalization.moments,
    ops.NormGradWeights: normalization.norm_grad_weights,
    ActivatedNormGrad: normalization.norm_grad_weights,
    ops.NormGradData: normalization.norm_grad_data,
    ops.Dropout: _dropout,
    ops.Jitter: _jitter,
    ops.Draw: _draw,
    ops.Motion: _motion,
    ops.FractionalTables: _fractional_tables,
    ops.Loss: _loss,
    ops.Guard: _guard,
    ops.Update: _update,
    ops.Blend: _blend,
    ops.Tally: _tally,
}
