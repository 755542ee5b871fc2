"""Setting up batch normalisation, and sums by channel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.avx.calls import Emitter, round_up, temporary
from minidnn.backends.avx.fused import ActivatedNormGrad, Epilogue
from minidnn.buffers import Buffer

Normalizing = ops.Norm | ops.NormGradData | ops.NormGradWeights
FACTORS, STRIP = 4, 4  # As in norm.h, where a strip may also be half as wide.


def _sizes(emitter: Emitter, x: Buffer) -> dict[str, Any]:
    return {"positions": emitter.per_sample(x) // x.shape[-1], "channels": x.shape[-1]}


def _row(emitter: Emitter, channels: int) -> int:
    """The length of a row of factors or sums; see NormArguments."""
    return round_up(channels, emitter.lanes) + STRIP * emitter.lanes


def _fields(emitter: Emitter, op: Normalizing, **factors: Any) -> dict[str, Any]:
    """What all passes over `op.x` have in common, with the table that `factors` describe."""
    channels = op.mean.size
    sizes = {"channels": channels, "row": _row(emitter, channels)}
    table = temporary(FACTORS * sizes["row"])
    factors.update(sizes, mean=op.mean, variance=op.variance, eps=op.eps, factors=table)
    emitter.call("norm_factors", "NormFactors", "factors", factors)
    sizes.update(size=emitter.per_sample(op.x), period=math.lcm(channels, STRIP * emitter.lanes))
    return {**sizes, "x": op.x, "factors": table}


def _cycles(emitter: Emitter, x: Buffer, cost: float, epilogue: Epilogue) -> float:
    return (cost + (emitter.cycles.curved_map if epilogue.activation else 0)) * emitter.vectors(x)


def moments(emitter: Emitter, op: ops.Moments) -> None:
    partial = emitter.copies(1 + 2 * op.mean.size, np.float64)
    fields = {**_sizes(emitter, op.x), "x": op.x, "partial": partial}
    cycles = emitter.cycles.moments * emitter.vectors(op.x)
    emitter.call("moments", "Moments", "partial", fields, cycles=cycles)
    merge = {"partials": partial, "copies": emitter.groups, "channels": op.mean.size}
    merge.update(mean=op.mean, variance=op.variance)
    emitter.call("merge_moments", "MergeMoments", "mean variance", merge)


def norm(emitter: Emitter, op: ops.Norm, y: Buffer, epilogue: Epilogue) -> None:
    fields = _fields(emitter, op, scale=op.scale, shift=op.shift)
    fields.update(y=y, epilogue=epilogue.fields())
    cheap = epilogue.addend is None and epilogue.clamped is None
    how = {"cycles": _cycles(emitter, y, emitter.cycles.norm, epilogue), "parts": fields["size"]}
    emitter.call("norm", "Norm", "y", fields, cheap=cheap, overwrites="x", **how)


def norm_grad_data(emitter: Emitter, op: ops.NormGradData) -> None:
    if op.dscale is None:  # With fixed statistics, the gradient is dy normalised about zero.
        zeros = Buffer.constant(np.zeros(op.mean.size, np.float32))
        scaling = ops.Norm(op.dy, zeros, op.variance, op.scale, zeros, op.dx, op.eps)
        norm(emitter, scaling, op.dx, Epilogue())
        return
    sums = {"dscale": op.dscale, "dshift": op.dshift, "inverse_count": op.mean.size / op.x.size}
    fields = {**_fields(emitter, op, scale=op.scale, **sums), "dy": op.dy, "y": op.dx}
    cycles = emitter.cycles.norm_grad * emitter.vectors(op.x)
    emitter.call("norm_grad", "Norm", "y", fields, cycles=cycles, parts=fields["size"])


def norm_grad_weights(emitter: Emitter, op: ops.NormGradWeights | ActivatedNormGrad) -> None:
    source: Normalizing
    if isinstance(op, ActivatedNormGrad):
        source, epilogue, curve = op.norm, op.activation, op.activation.activation
        fields = _fields(emitter, source, scale=source.scale, shift=source.shift)
        fields.update(y=op.dx, from_output=curve and curve.function in ops.GRADIENT_FROM_OUTPUT)
    else:
        source, epilogue, fields = op, Epilogue(), _fields(emitter, op)
    partials = emitter.copies(2 * fields["row"])
    fields.update(dy=op.dy, sums=partials, epilogue=epilogue.fields())
    cycles = _cycles(emitter, op.dy, emitter.cycles.norm_grad_weights, epilogue)
    overwrites = "dy" if "y" in fields else ""
    emitter.call(
        "norm_grad_weights", "Norm", "y sums", fields, cycles=cycles, overwrites=overwrites
    )
    merge = {"channels": fields["channels"], "row": fields["row"], "copies": emitter.groups}
    merge.update(partials=partials, variance=source.variance, eps=source.eps)
    merge.update(dscale=op.dscale, dshift=op.dshift)
    emitter.call("merge_norm_sums", "MergeNormSums", "dscale dshift", merge)


def sum_channels(emitter: Emitter, dy: Buffer, total: Buffer) -> None:
    sums = emitter.partial(total)
    fields = {**_sizes(emitter, dy), "dy": dy, "sums": sums}
    cycles = emitter.cycles.bias_grad * emitter.vectors(dy)
    emitter.call("bias_grad", "ChannelSums", "sums", fields, cycles=cycles)
    emitter.add_up(sums, total)
