"""Losses. Each is a mean, weighted where samples or classes have weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array, Buffer, Shape
from minidnn.compiler.lowering import Scorer
from minidnn.errors import ArgumentError, ShapeError, StateError
from minidnn.ir.tape import Tape

_Class = TypeVar("_Class", bound=type)


# "classes": labels or rows of probabilities. "flags": values from 0 to 1. "values": any.
TargetKind = Literal["classes", "flags", "values"]


class Task(NamedTuple):
    """What a loss is to score."""

    shape: Shape  # Of the output, channels last.
    channels_first: bool
    target: Shape | None = None  # The data's shape, if it is neither labels nor like the output.
    has_metric: bool = True


class Loss(arguments.Configured):
    """Losses add and scale: `Dice() + 0.5 * SoftmaxCrossEntropy()`. A term may be a function."""

    _targets: ClassVar[TargetKind] = "values"
    _function: ClassVar[str]
    ignore_index: int | None = None
    __array_ufunc__ = None  # So that a NumPy number on the left leaves the product to us.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not isinstance(self, CustomLoss):
            raise StateError(f"{type(self).__name__}: {name} cannot change. Compile a new loss")
        super().__setattr__(name, value)

    def __add__(self, other: Any) -> Loss:
        return _weighted([self, other], [1.0, 1.0])

    def __radd__(self, other: Any) -> Loss:
        starts_sum = isinstance(other, int) and other == 0
        return self if starts_sum else _weighted([other, self], [1.0, 1.0])

    def __mul__(self, weight: float) -> Loss:
        return _weighted([self], [weight])

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Loss:
        return self * (1 / arguments.number("a loss", "its divisor", divisor, above=0))

    @property
    def _setting(self) -> float:
        return 0.0

    @property
    def _takes_any_shape(self) -> bool:
        return False

    def _kind(self, shape: Shape) -> TargetKind:
        return self._targets

    def _scorer(self, task: Task) -> Scorer:
        return _BuiltInLoss(self._function, self._setting)


def _weighted(terms: list[Any], weights: list[float]) -> Loss:
    """By name, because that class is built on this one."""
    return cast(Loss, LOSSES["nn.WeightedSum"](terms, weights))


class Objective:
    """A loss on one output, as training sees it."""

    def __init__(self, loss: Loss, shape: Shape, channels_first: bool = False) -> None:
        self.loss, self.targets = loss, loss._kind(shape)
        self.takes_any_shape = loss._takes_any_shape
        self.metric = "mae" if self.targets == "values" else "accuracy"
        self.task = Task(shape, channels_first)
        self._scorers: dict[Task, Scorer] = {}

    def scorer(self, task: Task) -> Scorer:
        if task not in self._scorers:
            self._scorers[task] = self.loss._scorer(task)
        return self._scorers[task]


def checked_ignore_index(owner: str, value: Any) -> int | None:
    if value is None:
        return None
    return arguments.integer(owner, "ignore_index", value, -(2**31), 2**31 - 1)


@dataclasses.dataclass(frozen=True)
class _BuiltInLoss:
    function: str
    setting: float

    def emit(self, tape: Tape, op: ops.Loss) -> None:
        op.function, op.setting = self.function, self.setting
        tape.emit(op)


def metric_scores(tape: Tape, op: ops.Loss, task: Task, kind: TargetKind) -> Buffer:
    """Scores whose second column is the metric, which a loss with a kernel supplies."""
    if task.target is not None or not task.has_metric:
        return tape.zeros(op.scores)
    function = {"classes": "softmax_cross_entropy", "flags": "sigmoid_cross_entropy"}.get(
        kind, "mae"
    )
    return tape.emit(ops.Loss(function, op.y, op.target, None, None, op.scores.like(), None)).scores


class SoftmaxCrossEntropy(Loss):
    """-log softmax(logits)[label], with integer labels or rows of probabilities.

    `label_smoothing` spreads that share of each target over all classes. Labels equal to
    `ignore_index` count for nothing.
    """

    _targets, _function = "classes", "softmax_cross_entropy"

    def __init__(self, label_smoothing: float = 0.0, ignore_index: int | None = None) -> None:
        owner = type(self).__name__
        self.label_smoothing = arguments.number(
            owner, "label_smoothing", label_smoothing, least=0, most=1
        )
        self.ignore_index = checked_ignore_index(owner, ignore_index)

    @property
    def _setting(self) -> float:
        return self.label_smoothing


class CrossEntropy(Loss):
    """-log probabilities[label], as after a Softmax layer. They are raised to at least 1e-12."""

    _targets, _function = "classes", "cross_entropy"


class SigmoidCrossEntropy(Loss):
    """Cross-entropy on logits, each an independent yes or no, with targets from 0 to 1."""

    _targets, _function = "flags", "sigmoid_cross_entropy"


class MSE(Loss):
    """The mean of (output - target)^2."""

    _function = "mse"


class MAE(Loss):
    """The mean of |output - target|. Errors within `epsilon` count as zero, and others in full."""

    _function = "mae"

    def __init__(self, epsilon: float = 0.0) -> None:
        self.epsilon = arguments.number("MAE", "epsilon", epsilon, least=0)

    @property
    def _setting(self) -> float:
        return self.epsilon


class CustomLoss(arguments.Recorded, Loss):
    """Subclass this and write `forward` and `backward` in NumPy.

    `y` is the output, channels last. Targets of its shape arrive in its layout and type. Those of
    any other shape arrive as they are, and integers as int32. If the class sets `classifies =
    True`, targets are instead integer labels, which arrive as one-hot rows, or such rows.
    """

    classifies: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls._targets = "classes" if cls.classifies else "values"

    def forward(self, y: Array, target: Array) -> Any:
        """The losses, with the batch as first axis: one per sample, or several to be averaged."""
        raise ArgumentError(f"{type(self).__name__} must define forward(y, target)")

    def backward(self, y: Array, target: Array) -> Any:
        """The gradient, for `y`, of the sum of what `forward` returns."""
        raise ArgumentError(f"{type(self).__name__} must define backward(y, target)")

    @property
    def _takes_any_shape(self) -> bool:
        return not self.classifies

    def _scorer(self, task: Task) -> Scorer:
        return _HostedLoss(self, task)


@dataclasses.dataclass(frozen=True)
class _HostedLoss:
    loss: CustomLoss
    task: Task

    def emit(self, tape: Tape, op: ops.Loss) -> None:
        metric = metric_scores(tape, op, self.task, "classes" if self.loss.classifies else "values")
        ones = tape.constant([[1.0]])
        inputs = (op.y, op.target, metric, op.weights or ones, *filter(None, [op.scale]))
        tape.emit(ops.Host(self._score, inputs, tuple(op.writes)))

    def _score(
        self, memo: Any, y: Array, target: Array, scores: Array, weights: Array, scale: Any = None
    ) -> list[Array]:
        name, (count, rows, channels) = type(self.loss).__name__, y.shape
        if target.dtype == np.int32 and self.loss.classifies:
            target = (target[..., None] == np.arange(channels)).astype(y.dtype)
        if (weights != weights[:, :1]).any():
            raise ArgumentError(f"{name}: a custom loss takes one weight per sample, not per pixel")
        sample_weight, shape = weights[:, 0] * rows, (count, *self.task.shape)
        target = target.reshape(shape if self.task.target is None else (count, *self.task.target))

        def call(method: Callable[[Array, Array], Any]) -> Array:
            return np.asarray(method(y.reshape(shape).copy(), target.copy()))

        losses = call(self.loss.forward)
        if losses.shape[:1] != (count,):
            raise ShapeError(
                f"{name}: forward must return losses for {count} samples, got shape {losses.shape}"
            )
        losses = losses.reshape(count, -1)
        results = [np.stack([losses.mean(axis=1) * sample_weight, scores[:, 1]], axis=1)]
        if scale is not None:
            dy = call(self.loss.backward)
            if dy.shape != shape:
                raise ShapeError(f"{name}: backward must return shape {shape}, got {dy.shape}")
            factor = scale * sample_weight / losses.shape[1]
            results.append(dy.reshape(y.shape) * factor[:, None, None])
        return results


LOSSES = arguments.Registry(
    {
        cls.__name__: cls
        for cls in (SoftmaxCrossEntropy, SigmoidCrossEntropy, CrossEntropy, MSE, MAE)
    }
)


def register_loss(cls: _Class) -> _Class:
    """Let model files hold this `CustomLoss` subclass, under its name. Works as a decorator."""
    LOSSES.register(cls, CustomLoss)
    return cls
