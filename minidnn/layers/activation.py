"""Activations and other elementwise layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, Option
from minidnn.ir.tape import Tape


class Activation(Layer):
    """An elementwise function."""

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
    """The rectifier, max(x, 0)."""

    _function = "relu"


class ReLU6(_Rectifier):
    """A rectifier with a ceiling: min(max(x, 0), 6)."""

    _function = "clip"

    def _settings(self) -> tuple[float, ...]:
        return 0.0, 6.0


class LeakyReLU(_Rectifier):
    """x where it is positive, and otherwise negative_slope * x."""

    _function = "leaky_relu"

    def __init__(self, negative_slope: float = 0.01, **options: Option) -> None:
        super().__init__(**options)
        self.negative_slope = arguments.number(self._label, "negative_slope", negative_slope)

    def _settings(self) -> tuple[float, ...]:
        return (self.negative_slope,)


class ELU(_Rectifier):
    """x where it is positive, and otherwise alpha * (exp(x) - 1)."""

    _function = "elu"

    def __init__(self, alpha: float = 1.0, **options: Option) -> None:
        super().__init__(**options)
        self.alpha = arguments.number(self._label, "alpha", alpha)

    def _settings(self) -> tuple[float, ...]:
        return self.alpha, 1.0


class SELU(Activation):
    """The self-normalising ELU: 1.0507 * ELU(x), with alpha 1.6733."""

    _function, suited_initializer = "elu", "lecun_normal"

    def _settings(self) -> tuple[float, ...]:
        return 1.6732632423543772, 1.0507009873554805


class GELU(_Rectifier):
    """x * (1 + erf(x / sqrt(2))) / 2: the exact form."""

    _function = "gelu"


class SiLU(_Rectifier):
    """x * sigmoid(x), also called swish."""

    _function = "silu"


class HardSwish(_Rectifier):
    """x * clip(x / 6 + 1 / 2, 0, 1)."""

    _function = "hard_swish"


class Softplus(_Rectifier):
    """A smooth rectifier: log(1 + exp(x))."""

    _function = "softplus"


class HardSigmoid(Activation):
    """clip(x / 6 + 1 / 2, 0, 1)."""

    _function = "hard_sigmoid"


class Sigmoid(Activation):
    """1 / (1 + exp(-x)): a logit as a probability."""

    _function = "sigmoid"


class Tanh(Activation):
    """The hyperbolic tangent, from -1 to 1."""

    _function = "tanh"


class Softsign(Activation):
    """x / (1 + |x|), from -1 to 1."""

    _function = "softsign"


class Asinh(Activation):
    """The inverse hyperbolic sine: log(x + sqrt(x^2 + 1))."""

    _function = "asinh"


class ScaledTanh(Activation):
    """LeCun's 1.7159 * tanh(2x / 3)."""

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return tape.map("affine", tape.map("tanh", tape.map("affine", inputs[0], 2 / 3)), 1.7159)


class Softmax(Activation):
    """exp(x) / sum(exp(x)) across channels: logits as probabilities.

    Leave it out when training with `SoftmaxCrossEntropy`, which takes the logits.
    """

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return tape.emit(ops.Softmax(inputs[0], tape.like(inputs[0]))).y


class Power(Activation):
    """x ** exponent. A fractional power of a negative value is NaN."""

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
        scaled = tape.binary("multiply", x, tape.constant(self.scale))
        return tape.binary("add", scaled, tape.constant(self.offset))
