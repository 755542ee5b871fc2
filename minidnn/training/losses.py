"""Losses. Each is a mean, weighted where samples or classes have weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array, Shape
from minidnn.compiler.lowering import Scorer
from minidnn.errors import ArgumentError, ShapeError, StateError
from minidnn.ir.tape import Tape

_Class = TypeVar("_Class", bound=type)


# "classes": labels or rows of probabilities. "flags": values from 0 to 1. "values": any.
TargetKind = Literal["classes", "flags", "values"]


class Loss(arguments.Configured):
    _targets: ClassVar[TargetKind] = "values"
    _function: ClassVar[str]
    ignore_index: int | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not isinstance(self, CustomLoss):
            raise StateError(f"{type(self).__name__}: {name} cannot change. Compile a new loss")
        super().__setattr__(name, value)

    @property
    def _setting(self) -> float:
        return 0.0

    def _scorer(self, shape: Shape) -> Scorer:
        return _BuiltInLoss(self._function, self._setting)


class Objective:
    """A loss on one output, as training sees it."""

    def __init__(self, loss: Loss, shape: Shape) -> None:
        self.loss, self.targets, self.scorer = loss, loss._targets, loss._scorer(shape)
        self.metric = "mae" if self.targets == "values" else "accuracy"


@dataclasses.dataclass(frozen=True)
class _BuiltInLoss:
    function: str
    setting: float

    def emit(self, tape: Tape, op: ops.Loss) -> None:
        op.function, op.setting = self.function, self.setting
        tape.emit(op)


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
        if ignore_index is not None:
            ignore_index = arguments.integer(
                owner, "ignore_index", ignore_index, -(2**31), 2**31 - 1
            )
        self.ignore_index = ignore_index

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

    `y` is the output, channels last. `target` is shaped like it; if the class sets
    `classifies = True`, integer labels are accepted too, and arrive as one-hot rows.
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

    def _scorer(self, shape: Shape) -> Scorer:
        return _HostedLoss(self, shape)


@dataclasses.dataclass(frozen=True)
class _HostedLoss:
    loss: CustomLoss
    shape: Shape

    def emit(self, tape: Tape, op: ops.Loss) -> None:
        # A built-in loss supplies the metric.
        function = "softmax_cross_entropy" if self.loss.classifies else "mae"
        metric = tape.emit(
            ops.Loss(function, op.y, op.target, None, None, tape.like(op.scores), None)
        )
        ones = tape.constant([[1.0]])
        inputs = (op.y, op.target, metric.scores, op.weights or ones, *filter(None, [op.scale]))
        tape.emit(ops.Host(self._score, inputs, tuple(op.writes)))

    def _score(
        self, memo: Any, y: Array, target: Array, scores: Array, weights: Array, scale: Any = None
    ) -> list[Array]:
        name, (count, rows, channels) = type(self.loss).__name__, y.shape
        if target.dtype == np.int32:
            target = (target[..., None] == np.arange(channels)).astype(y.dtype)
        if (weights != weights[:, :1]).any():
            raise ArgumentError(f"{name}: a custom loss takes one weight per sample, not per pixel")
        sample_weight, shape = weights[:, 0] * rows, (count, *self.shape)

        def call(method: Callable[[Array, Array], Any]) -> Array:
            return np.asarray(method(y.reshape(shape).copy(), target.reshape(shape).copy()))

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


NAMES: dict[str, type[Loss]] = {
    "softmax_cross_entropy": SoftmaxCrossEntropy,
    "sigmoid_cross_entropy": SigmoidCrossEntropy,
    "cross_entropy": CrossEntropy,
    "mse": MSE,
    "mae": MAE,
}
LOSSES = arguments.Registry({cls.__name__: cls for cls in NAMES.values()})


def register_loss(cls: _Class) -> _Class:
    """Let model files hold this `CustomLoss` subclass, under its name. Works as a decorator."""
    LOSSES.register(cls, CustomLoss)
    return cls


def as_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    name = loss.lower() if isinstance(loss, str) else loss
    return NAMES[arguments.choice("compile", "loss", name, NAMES)]()
