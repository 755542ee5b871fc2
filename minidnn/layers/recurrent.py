"""Layers that carry a state along a sequence."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array, Buffer, Shape
from minidnn.graph.layer import Layer, Option, Weight
from minidnn.ir.tape import Tape, volume


class Recurrent(Layer):
    _cell: ops.Cell

    def __init__(
        self,
        units: int,
        return_sequences: bool = False,
        bidirectional: bool = False,
        **options: Option,
    ) -> None:
        """Reads (time, channels) from a zero state, and gives the last state, (units,).

        With `return_sequences` it gives every state, (time, units). `bidirectional` also reads
        backwards, with other weights, and joins the two results along the channels.

        Weights: W, (channels, gates * units); U, (units, gates * units); their biases b and d; and
        then the reverse direction's four. All start uniform within 1 / sqrt(units).
        """
        super().__init__(**options)
        self.units = arguments.integer(self._label, "units", units)
        self.return_sequences = arguments.flag(self._label, "return_sequences", return_sequences)
        self.bidirectional = arguments.flag(self._label, "bidirectional", bidirectional)

    @property
    def _directions(self) -> tuple[bool, ...]:
        """Whether each runs in reverse."""
        return (False, True) if self.bidirectional else (False,)

    def _output_shape(self, *shapes: Shape) -> Shape:
        self._check_rank(shapes[0], 1)
        steps, channels = shapes[0][0], self.units * len(self._directions)
        arguments.check_size(self._label, "the gates", (steps, ops.GATES[self._cell] * self.units))
        return (steps, channels) if self.return_sequences else (channels,)

    def _weights(self, *shapes: Shape) -> list[Weight]:
        width, bound = ops.GATES[self._cell] * self.units, self.units**-0.5

        def uniform(name: str, *shape: int) -> Weight:
            def initial(rng: np.random.Generator, default: str) -> Array:
                return rng.uniform(-bound, bound, shape)

            return Weight(name, shape, initial)

        return [
            weight
            for prefix in ("reverse_" if reverse else "" for reverse in self._directions)
            for weight in (
                uniform(f"{prefix}kernel", shapes[0][-1], width),
                uniform(f"{prefix}hidden_kernel", self.units, width),
                uniform(f"{prefix}bias", width),
                uniform(f"{prefix}hidden_bias", width),
            )
        ]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x, steps, results = inputs[0], inputs[0].shape[1], []
        for at, reverse in enumerate(self._directions):
            kernel, hidden_kernel, bias, hidden_bias = weights[4 * at : 4 * at + 4]
            gates, y = tape.new((steps, bias.size)), tape.new((steps, self.units))
            tape.emit(ops.Conv(volume(x), volume(kernel), bias, volume(gates), ops.Window()))
            tape.emit(ops.Recurrent(self._cell, gates, hidden_kernel, hidden_bias, y, reverse))
            last = 0 if reverse else steps - 1
            results.append(y if self.return_sequences else tape.crop(y, (last, 0), (1, self.units)))
        if not self.bidirectional:
            return results[0]
        joined = tape.new((results[0].shape[1], 2 * self.units))
        for at, result in enumerate(results):
            tape.paste(result, joined, (0, at * self.units))
        return joined


class RNN(Recurrent):
    """The simple recurrent layer, with one gate: h = tanh(x W + b + h U + d)."""

    def __init__(
        self,
        units: int,
        return_sequences: bool = False,
        bidirectional: bool = False,
        *,
        nonlinearity: str = "tanh",
        **options: Option,
    ) -> None:
        """`nonlinearity` is "tanh" or "relu". The other arguments and the weights are as in GRU."""
        super().__init__(units, return_sequences, bidirectional, **options)
        allowed = "tanh", "relu"
        self.nonlinearity = arguments.choice(self._label, "nonlinearity", nonlinearity, allowed)

    @property
    def _cell(self) -> ops.Cell:  # type: ignore[override]
        return "relu" if self.nonlinearity == "relu" else "tanh"


class GRU(Recurrent):
    """The gated recurrent unit, as in PyTorch. Its three gates lie in the order r, z, n.

    r, z = sigmoid(x W + b + h U + d)
    n = tanh(x W + b + r * (h U + d))
    h = (1 - z) * n + z * h
    """

    _cell = "gru"


class LSTM(Recurrent):
    """Long short-term memory, as in PyTorch. Its four gates lie in the order i, f, g, o.

    i, f, g, o = x W + b + h U + d
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    """

    _cell = "lstm"
