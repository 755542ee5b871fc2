"""Learning rates that change with the step. Steps count from 0 at `compile`."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable

from minidnn import arguments

MAX_STEPS = 2**53


class Schedule(arguments.Configured):
    def __init__(self, lr: float, steps: int) -> None:
        self.lr = arguments.number(type(self).__name__, "lr", lr, least=0)
        self.steps = arguments.integer(type(self).__name__, "steps", steps, most=MAX_STEPS)

    def __call__(self, step: int) -> float:
        raise NotImplementedError


class StepDecay(Schedule):
    """Multiplies the rate by `gamma` every `steps` steps."""

    def __init__(self, lr: float, steps: int, gamma: float = 0.1) -> None:
        super().__init__(lr, steps)
        self.gamma = arguments.number("StepDecay", "gamma", gamma, above=0, most=1)

    def __call__(self, step: int) -> float:
        return self.lr * self.gamma ** (step // self.steps)


class CosineDecay(Schedule):
    """Falls from `lr` to `final_lr` over `steps` steps, and stays there."""

    def __init__(self, lr: float, steps: int, final_lr: float = 0.0) -> None:
        super().__init__(lr, steps)
        self.final_lr = arguments.number("CosineDecay", "final_lr", final_lr, least=0)

    def __call__(self, step: int) -> float:
        return _cosine(self.lr, self.final_lr, step / self.steps)


class OneCycle(Schedule):
    """Rises to `lr` and falls again over `steps` steps: PyTorch's rates, with fixed momentum."""

    def __init__(
        self,
        lr: float,
        steps: int,
        pct_start: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        super().__init__(lr, steps)
        owner = "OneCycle"
        self.pct_start = arguments.number(owner, "pct_start", pct_start, least=0, below=1)
        self.div_factor = arguments.number(owner, "div_factor", div_factor, least=1)
        self.final_div_factor = arguments.number(
            owner, "final_div_factor", final_div_factor, least=1
        )

    def __call__(self, step: int) -> float:
        first, peak = self.lr / self.div_factor, self.pct_start * self.steps - 1
        if step < peak:
            return _cosine(first, self.lr, step / peak)
        return _cosine(
            self.lr, first / self.final_div_factor, (step - peak) / (self.steps - 1 - peak)
        )


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


SCHEDULES = arguments.Registry({cls.__name__: cls for cls in (StepDecay, CosineDecay, OneCycle)})


def _times(function: Callable[[int], float], factor: float, step: int) -> float:
    return function(step) * factor


def scaled(rate: Callable[[int], float], factor: float) -> Callable[[int], float]:
    """A new schedule or function. A built-in schedule stays one, so that files can hold it."""
    if type(rate) not in SCHEDULES.values():
        return functools.partial(_times, rate, factor)
    twin = copy.copy(rate)
    for name in vars(twin).keys() & {"lr", "final_lr"}:
        vars(twin)[name] *= factor
    return twin


def is_built_in(rate: object) -> bool:
    """Whether it is a number or one of these schedules, which depend on the step alone."""
    return not callable(rate) or type(rate) in SCHEDULES.values()


def ends_long_before(rate: object, steps: int) -> bool:
    """Whether it is a schedule that has all but vanished half-way, or is over after a tenth."""
    if not isinstance(rate, Schedule):
        return False
    is_over = 10 * rate.steps <= steps and not isinstance(rate, StepDecay)
    return is_over or (2 * rate.steps <= steps and rate(steps // 2) < rate.lr * 1e-4)
