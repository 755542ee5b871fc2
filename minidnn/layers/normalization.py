"""Layers that normalise or rescale channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from minidnn import arguments, ops
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, Option, Weight
from minidnn.ir.tape import Tape, by_channel


class ChannelScale(Layer):
    """x * scale + shift, with a trainable scale and shift for each channel."""

    _pointwise = True

    def _weights(self, *shapes: Shape) -> list[Weight]:
        return [Weight("scale", shapes[0][-1:], 1.0), Weight("shift", shapes[0][-1:], 0.0)]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        scaled = tape.binary("multiply", by_channel(inputs[0]), weights[0])
        return tape.binary("add", scaled, weights[1])


class BatchNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * scale + shift, for each channel.

    Training uses the batch's statistics, and moves the running ones towards them by `momentum`, as
    in PyTorch. Inference, a frozen layer, and a batch with one value per channel use the running
    statistics. Weights: scale, shift, running mean, running variance.
    """

    _pointwise = True

    def __init__(self, momentum: float = 0.1, eps: float = 1e-5, **options: Option) -> None:
        super().__init__(**options)
        self.momentum = arguments.number(self._label, "momentum", momentum, least=0, most=1)
        self.eps = arguments.number(self._label, "eps", eps, least=1e-37)

    def _weights(self, *shapes: Shape) -> list[Weight]:
        channels = shapes[0][-1:]
        return [
            Weight("scale", channels, 1.0),
            Weight("shift", channels, 0.0),
            Weight("running mean", channels, 0.0, is_statistic=True),
            Weight("running variance", channels, 1.0, is_statistic=True),
        ]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x, (scale, shift, mean, variance) = by_channel(inputs[0]), weights
        count = x.shape[0] * x.shape[1]
        if tape.training and self.trainable and count > 1:
            batch = tape.emit(ops.Moments(x, tape.like(mean), tape.like(variance)))
            keep, take = 1 - self.momentum, self.momentum
            tape.blends.append((mean, batch.mean, keep, take))
            tape.blends.append((variance, batch.variance, keep, take * count / (count - 1)))
            mean, variance = batch.mean, batch.variance
        return tape.emit(ops.Norm(x, mean, variance, scale, shift, tape.like(x), self.eps)).y


class _SampleNorm(ChannelScale):
    """Normalises each sample by its own statistics, in training and inference alike."""

    def __init__(self, eps: float = 1e-5, **options: Option) -> None:
        super().__init__(**options)
        self.eps = arguments.number(self._label, "eps", eps, least=1e-37)

    def _mean(self, tape: Tape, x: Buffer) -> Buffer:
        """Of (batch, positions, channels), in a shape that broadcasts to it."""
        raise NotImplementedError

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x, (scale, shift) = by_channel(inputs[0]), weights
        # Two passes: the mean of squares loses the variance of values far from zero.
        centred = tape.binary("subtract", x, self._mean(tape, x))
        variance = self._mean(tape, tape.map("power", centred, 2.0))
        deviation = tape.map("sqrt", tape.map("affine", variance, 1.0, self.eps))
        gain = tape.binary("divide", scale, deviation)
        return tape.binary("add", tape.binary("multiply", centred, gain), shift)


class LayerNorm(_SampleNorm):
    """(x - mean) / sqrt(variance + eps) * scale + shift, with statistics over the last axis.

    Weights: scale and shift, one for each channel.
    """

    def _mean(self, tape: Tape, x: Buffer) -> Buffer:
        return tape.mean(x, [1])


class InstanceNorm(_SampleNorm):
    """(x - mean) / sqrt(variance + eps) * scale + shift, with statistics over a sample's positions.

    Each channel has its own. Weights: scale and shift, as in PyTorch with `affine=True`.
    """

    _pointwise = False

    def _output_shape(self, *shapes: Shape) -> Shape:
        if math.prod(shapes[0][:-1]) == 1:
            raise ShapeError(
                f"{self._label}: the input {shapes[0]} has one value a channel, so nothing of it "
                "would be left. LayerNorm normalises across channels"
            )
        return shapes[0]

    def _mean(self, tape: Tape, x: Buffer) -> Buffer:
        return tape.mean(x, [0])


class GroupNorm(_SampleNorm):
    """(x - mean) / sqrt(variance + eps) * scale + shift, with statistics over a group of channels.

    The channels form `groups` runs of equal length, each taken at all of a sample's positions.
    Weights: scale and shift, one for each channel.
    """

    _pointwise = False

    def __init__(self, groups: int, eps: float = 1e-5, **options: Option) -> None:
        super().__init__(eps, **options)
        self.groups = arguments.integer(self._label, "groups", groups)

    def _output_shape(self, *shapes: Shape) -> Shape:
        if shapes[0][-1] % self.groups:
            raise ShapeError(
                f"{self._label}: groups {self.groups} must divide the {shapes[0][-1]} channels"
            )
        return shapes[0]

    def _mean(self, tape: Tape, x: Buffer) -> Buffer:
        # Positions first, and back to one value a channel, so that the large ops have long rows.
        grouped = tape.mean(x, [0]).reshape(tape.batch, self.groups, -1)
        return tape.repeated(tape.mean(grouped, [1]), grouped.shape[1:]).reshape(tape.batch, 1, -1)


class LocalResponseNorm(Layer):
    """x / (k + alpha * the mean square of `size` neighbouring channels) ** beta."""

    _pointwise = True

    def __init__(
        self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, **options: Option
    ) -> None:
        super().__init__(**options)
        self.size = arguments.integer(self._label, "size", size, most=1024)
        self.alpha = arguments.number(self._label, "alpha", alpha)
        self.beta = arguments.number(self._label, "beta", beta)
        self.k = arguments.number(self._label, "k", k)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x = by_channel(inputs[0])
        _, positions, channels = x.shape
        squares = tape.binary("multiply", x, x)
        padded = tape.pad(squares, (0, self.size // 2), (positions, channels + self.size - 1))
        neighbours = (tape.crop(padded, (0, start), x.shape[1:]) for start in range(self.size))
        total = functools.reduce(functools.partial(tape.binary, "add"), neighbours)
        base = tape.map("affine", total, self.alpha / self.size, self.k)
        return tape.binary("multiply", x, tape.map("power", base, -self.beta))


class L2Normalize(Layer):
    """x / max(norm across channels, 1e-12)."""

    _pointwise = True

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x = by_channel(inputs[0])
        total = tape.sum(tape.binary("multiply", x, x), [1])
        inverse_norm = tape.map("power", tape.map("clip", total, 1e-24, math.inf), -0.5)
        return tape.binary("multiply", x, inverse_norm)
