"""Optimizers, with PyTorch's formulas and defaults.

An optimizer holds settings only: its state belongs to the network, so one object can serve many.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

from minidnn import arguments
from minidnn.errors import ArgumentError
from minidnn.ops import Rule

Rate = float | Callable[[int], float]
Limit = float | None


class Optimizer(arguments.Configured):
    """Settings for the Update op. `lr` may be assigned at any time."""

    def __init__(self, lr: Rate, weight_decay: float, clip_norm: Limit, clip_value: Limit) -> None:
        if isinstance(lr, type):
            raise ArgumentError(f"{type(self).__name__}: lr is the class {lr.__name__}: call it")
        self.lr = lr if callable(lr) else self._number("lr", lr)
        self.weight_decay = self._number("weight_decay", weight_decay)
        self.clip_norm = None if clip_norm is None else self._positive("clip_norm", clip_norm)
        self.clip_value = None if clip_value is None else self._positive("clip_value", clip_value)

    def _number(self, name: str, value: Any, below: float = math.inf) -> float:
        return arguments.number(type(self).__name__, name, value, least=0, below=below)

    def _positive(self, name: str, value: Any) -> float:
        return arguments.number(type(self).__name__, name, value, above=0)

    def _formula(self) -> tuple[str, float, float, float]:
        """The first four fields of its Rule."""
        raise NotImplementedError

    def _rule(self) -> Rule:
        return Rule(*self._formula(), self.weight_decay, self.clip_value or math.inf)

    def _rate(self, step: int) -> float:
        rate = self.lr(step) if callable(self.lr) else self.lr
        return rate if type(rate) is float and 0 <= rate < 1e38 else self._number("lr", rate)

    def _rates(self, rate: float, step: int) -> tuple[float, float, float]:
        """The Update op's `rates`, for weights that have had `step` updates."""
        return rate, rate, 1.0


class SGD(Optimizer):
    """Gradient descent: v = momentum * v + g, then w -= lr * v.

    With `nesterov`, the step is g + momentum * v. `weight_decay` * w is added to g. `lr` is a
    number, a schedule or a function of the step. `clip_norm` bounds the norm of all gradients
    together, and `clip_value` each element.
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        *,
        clip_norm: Limit = None,
        clip_value: Limit = None,
    ) -> None:
        super().__init__(lr, weight_decay, clip_norm, clip_value)
        self.momentum = self._number("momentum", momentum)
        self.nesterov = arguments.flag("SGD", "nesterov", nesterov)
        if self.nesterov and not self.momentum:
            raise ArgumentError("SGD: nesterov needs a momentum above 0")

    def _formula(self) -> tuple[str, float, float, float]:
        return "nesterov" if self.nesterov else "sgd", self.momentum, 0.0, 0.0


class Adam(Optimizer):
    """w -= lr * m / (sqrt(v) + eps), with m and v the running means of g and g^2.

    `betas` are their decays, and both are corrected for starting at zero. `weight_decay` * w is
    added to g. `lr` is a number, a schedule or a function of the step. `clip_norm` bounds the norm
    of all gradients together, and `clip_value` each element.
    """

    _name: ClassVar[str] = "adam"

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        clip_norm: Limit = None,
        clip_value: Limit = None,
    ) -> None:
        super().__init__(lr, weight_decay, clip_norm, clip_value)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ArgumentError(f"{type(self).__name__}: betas must be two numbers, got {betas!r}")
        self.betas = self._number("betas", betas[0], 1), self._number("betas", betas[1], 1)
        self.eps = self._positive("eps", eps)

    def _formula(self) -> tuple[str, float, float, float]:
        return self._name, *self.betas, self.eps

    def _rates(self, rate: float, step: int) -> tuple[float, float, float]:
        first, second = self.betas
        return rate, rate / (1 - first ** (step + 1)), 1 / math.sqrt(1 - second ** (step + 1))


class AdamW(Adam):
    """Adam with decay apart from the gradient: w -= lr * weight_decay * w at each step.

    `lr` is a number, a schedule or a function of the step. `clip_norm` bounds the norm of all
    gradients together, and `clip_value` each element.
    """

    _name = "adamw"

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        clip_norm: Limit = None,
        clip_value: Limit = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, clip_norm=clip_norm, clip_value=clip_value)


class Adamax(Adam):
    """Adam that divides by a decaying maximum of |g|, in place of the root mean square.

    `lr` is a number, a schedule or a function of the step. `clip_norm` bounds the norm of all
    gradients together, and `clip_value` each element.
    """

    _name = "adamax"

    def __init__(
        self,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        clip_norm: Limit = None,
        clip_value: Limit = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, clip_norm=clip_norm, clip_value=clip_value)


class Adagrad(Optimizer):
    """w -= lr * g / (sqrt(the sum of all g^2 so far) + eps).

    The rate is divided by 1 + step * lr_decay. `weight_decay` * w is added to g. `lr` is a number,
    a schedule or a function of the step. `clip_norm` bounds the norm of all gradients together, and
    `clip_value` each element.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        *,
        eps: float = 1e-10,
        clip_norm: Limit = None,
        clip_value: Limit = None,
    ) -> None:
        super().__init__(lr, weight_decay, clip_norm, clip_value)
        self.lr_decay = self._number("lr_decay", lr_decay)
        self.eps = self._positive("eps", eps)

    def _formula(self) -> tuple[str, float, float, float]:
        return "adagrad", 0.0, 0.0, self.eps

    def _rates(self, rate: float, step: int) -> tuple[float, float, float]:
        return super()._rates(rate / (1 + step * self.lr_decay), step)


class RMSprop(Optimizer):
    """w -= lr * g / (sqrt(v) + eps), where v = alpha * v + (1 - alpha) * g^2.

    `momentum` acts on that quotient. `weight_decay` * w is added to g. `lr` is a number, a schedule
    or a function of the step. `clip_norm` bounds the norm of all gradients together, and
    `clip_value` each element.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        *,
        clip_norm: Limit = None,
        clip_value: Limit = None,
    ) -> None:
        super().__init__(lr, weight_decay, clip_norm, clip_value)
        self.alpha = self._number("alpha", alpha, below=1)
        self.eps = self._positive("eps", eps)
        self.momentum = self._number("momentum", momentum)

    def _formula(self) -> tuple[str, float, float, float]:
        return "rmsprop", self.momentum, self.alpha, self.eps


_CLASSES = (SGD, Adam, AdamW, Adamax, Adagrad, RMSprop)
OPTIMIZERS = arguments.Registry({cls.__name__: cls for cls in _CLASSES})


def as_optimizer(optimizer: Any) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        return optimizer
    names: dict[str, Callable[[], Optimizer]] = {cls.__name__.lower(): cls for cls in _CLASSES}
    name = optimizer.lower().replace("_", "") if isinstance(optimizer, str) else optimizer
    return names[arguments.choice("compile", "optimizer", name, names)]()
