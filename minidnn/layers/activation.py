"""Activations and other elementwise layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, Option
from minidnn.ir.tape import Tape


class Activation(Layer):
    _pointwise = True
    # Suits the kernel that feeds this activation.
    suited_initializer: ClassVar[str] = "glorot_uniform"
    _function: ClassVar[str]

    def _settings(self) -> tuple[float, ...]:
        return ()

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return tape.map(self._function, inputs[0], *self._settings())


class _Rectifier(Activation):
    suited_initializer = "he_uniform"


class ReLU(_Rectifier):
    _function = "relu"


class ReLU6(_Rectifier):
    _function = "clip"

    def _settings(self) -> tuple[float, ...]:
        return 0.0, 6.0


class LeakyReLU(_Rectifier):
    _function = "leaky_relu"

    def __init__(self, negative_slope: float = 0.01, **options: Option) -> None:
        super().__init__(**options)
        self.negative_slope = arguments.number(self._label, "negative_slope", negative_slope)

    def _settings(self) -> tuple[float, ...]:
        return (self.negative_slope,)


class ELU(_Rectifier):
    _function = "elu"

    def __init__(self, alpha: float = 1.0, **options: Option) -> None:
        super().__init__(**options)
        self.alpha = arguments.number(self._label, "alpha", alpha)

    def _settings(self) -> tuple[float, ...]:
        return self.alpha, 1.0


class SELU(Activation):
    _function, suited_initializer = "elu", "lecun_normal"

    def _settings(self) -> tuple[float, ...]:
        return 1.6732632423543772, 1.0507009873554805


class GELU(_Rectifier):
    """The exact form, with erf."""

    _function = "gelu"


class SiLU(_Rectifier):
    _function = "silu"


class HardSwish(_Rectifier):
    _function = "hard_swish"


class Softplus(_Rectifier):
    _function = "softplus"


class HardSigmoid(Activation):
    """clip(x / 6 + 1 / 2, 0, 1)."""

    _function = "hard_sigmoid"


class Sigmoid(Activation):
    _function = "sigmoid"


class Tanh(Activation):
    _function = "tanh"


class Softsign(Activation):
    _function = "softsign"


class Asinh(Activation):
    _function = "asinh"


class ScaledTanh(Activation):
    """LeCun's 1.7159 * tanh(2x / 3)."""

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return tape.map("affine", tape.map("tanh", tape.map("affine", inputs[0], 2 / 3)), 1.7159)


class Softmax(Activation):
    """Across channels."""

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return tape.emit(ops.Softmax(inputs[0], tape.like(inputs[0]))).y


class Power(Activation):
    _function = "power"

    def __init__(self, exponent: float, **options: Option) -> None:
        super().__init__(**options)
        self.exponent = arguments.number(self._label, "exponent", exponent)

    def _settings(self) -> tuple[float, ...]:
        return (self.exponent,)


class Rescale(Layer):
    """x * scale + offset, each a number or one number per channel."""

    _pointwise = True

    def __init__(self, scale: Any, offset: Any = 0.0, **options: Option) -> None:
        super().__init__(**options)
        self.scale = self._numbers("scale", scale)
        self.offset = self._numbers("offset", offset)

    def _numbers(self, name: str, value: Any) -> float | tuple[float, ...]:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return tuple(arguments.number(self._label, name, item) for item in value)
        return arguments.number(self._label, name, value)

    def _output_shape(self, *shapes: Shape) -> Shape:
        for name, value in (("scale", self.scale), ("offset", self.offset)):
            if isinstance(value, tuple) and len(value) not in (1, shapes[0][-1]):
                raise ShapeError(
                    f"{self._label}: {name} has {len(value)} values, "
                    f"but the input {shapes[0]} has {shapes[0][-1]} channels"
                )
        return shapes[0]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        (x,) = inputs
        if isinstance(self.scale, float) and isinstance(self.offset, float):
            return tape.map("affine", x, self.scale, self.offset)
        # Repeating the values along a whole row keeps vectors full when channels are few.
        row = x.shape[1:][-2:]
        scale, offset = (np.broadcast_to(value, row).ravel() for value in (self.scale, self.offset))
        rows = tape.binary(
            "multiply", x.reshape(tape.batch, -1, math.prod(row)), tape.constant(scale)
        )
        return tape.binary("add", rows, tape.constant(offset))
