"""Functions of tensors, for writing layers and losses as formulas. Gradients come with them.

    z = mean + nn.math.exp(log_variance / 2) * noise
    net.compile("adam", lambda y, target: nn.math.mean(nn.math.abs(y - target) ** 1.5))

Each works within a sample: axis 0 is the batch, and working along it is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minidnn.errors import ArgumentError
from minidnn.graph.layer import Tensor, combined
from minidnn.layers.formulas import Function, Reduction

__all__ = [
    *("abs", "clip", "erf", "exp", "log", "max", "maximum", "mean", "minimum"),
    *("sqrt", "square", "stop_gradient", "sum"),
]
_Axis = int | Sequence[int] | None


def exp(x: Tensor) -> Tensor:
    """e ** x."""
    return Function("exp")(_tensor("exp", x))


def log(x: Tensor) -> Tensor:
    """The natural logarithm: -inf at 0, and NaN below."""
    return Function("log")(_tensor("log", x))


def sqrt(x: Tensor) -> Tensor:
    """The square root. Its gradient is infinite at 0, so add a little to a sum of squares."""
    return Function("sqrt")(_tensor("sqrt", x))


def abs(x: Tensor) -> Tensor:
    """|x|. Its gradient is 0 at 0."""
    return Function("abs")(_tensor("abs", x))


def erf(x: Tensor) -> Tensor:
    """The error function."""
    return Function("erf")(_tensor("erf", x))


def stop_gradient(x: Tensor) -> Tensor:
    """x, but as a constant: no gradient passes back through it."""
    return Function("stop_gradient")(_tensor("stop_gradient", x))


def square(x: Tensor) -> Tensor:
    """x ** 2."""
    return _tensor("square", x) ** 2


def maximum(a: Any, b: Any) -> Tensor:
    """The larger, elementwise. One may be a number or array. A tie halves the gradient."""
    return combined("maximum", a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """The smaller, elementwise. One may be a number or array. A tie halves the gradient."""
    return combined("minimum", a, b)


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """x held between two numbers, arrays or tensors; None is no bound.

    At a bound, x gets the whole gradient.
    """
    x = _tensor("clip", x)
    if min is None and max is None:
        raise ArgumentError("clip: give min, max or both")
    x = x if min is None else combined("at_least", x, min)
    return x if max is None else combined("at_most", x, max)


def sum(x: Tensor, axis: _Axis = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis`: one or several, but not 0, the batch. None is all the others.

    With `keepdims` they stay, with length 1. A result with no axis left has shape (1,).
    """
    return Reduction("sum", axis, keepdims)(_tensor("sum", x))


def mean(x: Tensor, axis: _Axis = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`: one or several, but not 0, the batch. None is all the others.

    With `keepdims` they stay, with length 1. A result with no axis left has shape (1,).
    """
    return Reduction("mean", axis, keepdims)(_tensor("mean", x))


def max(x: Tensor, axis: _Axis = None, keepdims: bool = False) -> Tensor:
    """The maximum along `axis`: one or several, but not 0, the batch. None is all the others.

    With `keepdims` they stay, with length 1. A result with no axis left has shape (1,).
    Equal maxima share the gradient evenly, as in `torch.amax`.
    """
    return Reduction("max", axis, keepdims)(_tensor("max", x))


def _tensor(owner: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise ArgumentError(
            f"nn.math.{owner}: expected a tensor, got {type(x).__name__}. For values, use NumPy"
        )
    return x
