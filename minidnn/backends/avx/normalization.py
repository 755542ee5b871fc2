"""Setting up batch normalisation, and sums by channel."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.avx.calls import Emitter, temporary
from minidnn.backends.avx.fused import Epilogue
from minidnn.buffers import Buffer


def _sizes(emitter: Emitter, x: Buffer) -> dict[str, Any]:
    return {"positions": emitter.per_sample(x) // x.shape[-1], "channels": x.shape[-1]}


def _factors(emitter: Emitter, variance: Buffer, eps: float, **fields: Any) -> Buffer:
    """Returns the gain; see NormFactorsArguments for the rest."""
    gain = temporary(variance.size)
    fields.update(variance=variance, eps=eps, gain=gain, channels=variance.size)
    emitter.call("norm_factors", "NormFactors", "gain offset slope", fields)
    return gain


def moments(emitter: Emitter, op: ops.Moments) -> None:
    partial = emitter.copies(1 + 2 * op.mean.size, np.float64)
    fields = {**_sizes(emitter, op.x), "x": op.x, "partial": partial}
    cycles = emitter.cycles.moments * emitter.vectors(op.x)
    emitter.call("moments", "Moments", "partial", fields, cycles=cycles)
    merge = {"partials": partial, "copies": emitter.groups, "channels": op.mean.size}
    merge.update(mean=op.mean, variance=op.variance)
    emitter.call("merge_moments", "MergeMoments", "mean variance", merge)


def norm(emitter: Emitter, op: ops.Norm, y: Buffer, epilogue: Epilogue) -> None:
    fields = {**_sizes(emitter, op.x), "x": op.x, "y": y, "epilogue": epilogue.fields()}
    gain = _factors(emitter, op.variance, op.eps, scale=op.scale)
    fields.update(mean=op.mean, slope=gain, offset=op.shift)
    cheap = epilogue.addend is None and epilogue.clamped is None
    cycles = emitter.cycles.norm * emitter.vectors(y)
    emitter.call("norm", "Norm", "y", fields, cycles=cycles, parts=fields["positions"], cheap=cheap)


def norm_grad_data(emitter: Emitter, op: ops.NormGradData) -> None:
    if op.dscale is None:  # With fixed statistics, the gradient is dy normalised about zero.
        zeros = Buffer.constant(np.zeros(op.mean.size, np.float32))
        scaling = ops.Norm(op.dy, zeros, op.variance, op.scale, zeros, op.dx, op.eps)
        norm(emitter, scaling, op.dx, Epilogue())
        return
    factors = {"offset": temporary(op.mean.size), "slope": temporary(op.mean.size)}
    sums = {"dscale": op.dscale, "dshift": op.dshift, "inverse_count": op.mean.size / op.x.size}
    gain = _factors(emitter, op.variance, op.eps, scale=op.scale, **sums, **factors)
    fields = {**_sizes(emitter, op.x), **factors, "x": op.x, "dy": op.dy, "y": op.dx}
    fields.update(mean=op.mean, gain=gain)
    cycles = emitter.cycles.norm_grad * emitter.vectors(op.x)
    emitter.call("norm_grad", "Norm", "y", fields, cycles=cycles, parts=fields["positions"])


def norm_grad_weights(emitter: Emitter, op: ops.NormGradWeights) -> None:
    sums, products = emitter.partial(op.dshift), emitter.partial(op.dscale)
    fields = {**_sizes(emitter, op.x), "dy": op.dy, "x": op.x, "mean": op.mean}
    fields.update(gain=_factors(emitter, op.variance, op.eps), sums=sums, products=products)
    cycles = emitter.cycles.norm_grad_weights * emitter.vectors(op.x)
    emitter.call("norm_grad_weights", "ChannelSums", "sums products", fields, cycles=cycles)
    emitter.add_up(sums, op.dshift)
    emitter.add_up(products, op.dscale)


def sum_channels(emitter: Emitter, dy: Buffer, total: Buffer) -> None:
    sums = emitter.partial(total)
    fields = {**_sizes(emitter, dy), "dy": dy, "sums": sums}
    cycles = emitter.cycles.bias_grad * emitter.vectors(dy)
    emitter.call("bias_grad", "ChannelSums", "sums", fields, cycles=cycles)
    emitter.add_up(sums, total)
