"""Built-in losses that are formulas, sums of losses, and what `compile` accepts as a loss."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import arguments, math, ops
from minidnn.buffers import Buffer, Shape
from minidnn.compiler.builder import Builder
from minidnn.compiler.lowering import Scorer
from minidnn.errors import ArgumentError
from minidnn.graph.layer import Tensor
from minidnn.graph.topology import traced
from minidnn.layers import Sigmoid, Softmax, Softplus
from minidnn.training import losses
from minidnn.training.formulas import Formula, emit_graph, finish
from minidnn.training.losses import LOSSES, Loss, Objective, TargetKind, Task, metric_scores


class _Composed(Loss):
    """Its formula sees a sample as (positions, channels), and labels as one-hot rows."""

    def _elements(self, y: Tensor, target: Tensor) -> Tensor:
        """The loss of each element, or of each position. A position's are averaged."""
        raise NotImplementedError

    def _total(self, y: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        """The weighted sum over the positions. `weights` is (positions, 1)."""
        each = self._elements(y, target)
        return math.sum(each if weights is None else each * weights) / each.shape[-1]

    def _scorer(self, task: Task) -> Scorer:
        return _ComposedScorer(self, task)


@dataclasses.dataclass(frozen=True)
class _ComposedScorer:
    loss: _Composed
    task: Task

    def emit(self, tape: Builder, op: ops.Loss) -> None:
        on_probabilities = isinstance(self.loss, BinaryCrossEntropy)
        signed = op.but(y=tape.map("affine", op.y, 1.0, -0.5)) if on_probabilities else op
        scores = metric_scores(tape, signed, self.task, self.loss._kind(self.task.shape))
        dense = _without_labels(tape, op, self.task)
        inputs = [op.y, dense.target]
        if dense.weights:
            inputs.append(dense.weights.reshape(tape.batch, -1, 1))
        tensors, first = [Tensor(None, (), x.shape[1:]) for x in inputs], len(tape.ops)
        total = emit_graph(tape, traced(tensors, self.loss._total(*tensors)), inputs)
        finish(tape, op, first, total, scores)


def _without_labels(tape: Builder, op: ops.Loss, task: Task) -> ops.Loss:
    """The same request with one-hot rows for labels, and a weight of 0 for ignored ones."""
    if op.target.dtype != np.int32 or task.target is not None:
        return op
    # Cross-entropy is the op that reads labels. At probabilities of 1, its gradient is -one-hot.
    ones, rows = tape.map("affine", tape.zeros(op.y), 1.0, 1.0), op.y.like()
    minus = tape.constant([-1])
    tape.emit(ops.Loss("cross_entropy", ones, op.target, None, minus, op.scores.like(), rows))
    counted = tape.sum(rows, [1]).reshape(*op.target.shape)
    return op.but(target=rows, weights=op.weights or counted)


class Huber(_Composed):
    """The mean of e^2 / 2 where the error |e| is within `delta`, else delta * (|e| - delta / 2)."""

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = arguments.number("Huber", "delta", delta, above=0)

    def _elements(self, y: Tensor, target: Tensor) -> Tensor:
        error = y - target
        slope = math.stop_gradient(math.clip(error, -self.delta, self.delta))
        return slope * (error - slope / 2)


class BinaryCrossEntropy(_Composed):
    """-(t log p + (1 - t) log(1 - p)) on probabilities p, as after a Sigmoid layer.

    As in PyTorch, each logarithm is at least -100, and the gradient's divisor p (1 - p) at least
    1e-12. `SigmoidCrossEntropy` on the logits also learns from outputs that have saturated.
    """

    _targets = "flags"

    def _elements(self, y: Tensor, target: Tensor) -> Tensor:
        p = math.stop_gradient(y)
        yes, no = (math.clip(math.log(share), -100) for share in (p, 1 - p))
        slope = (p - target) / math.clip(p * (1 - p), ops.PROBABILITY_FLOOR)
        # y - p is 0, and carries the gradient past the floors.
        return (y - p) * slope - (target * yes + (1 - target) * no)


class OnLogits(_Composed):
    """With one channel, or `multilabel`, each logit is a yes or no. Otherwise they are classes."""

    def __init__(self, multilabel: bool, ignore_index: int | None) -> None:
        owner = type(self).__name__
        self.multilabel = arguments.flag(owner, "multilabel", multilabel)
        self.ignore_index = losses.checked_ignore_index(owner, ignore_index)

    def _kind(self, shape: Shape) -> TargetKind:
        if shape[-1] > 1 and not self.multilabel:
            return "classes"
        if self.ignore_index is not None:
            raise ArgumentError(
                f"{type(self).__name__}: ignore_index needs labels of two or more classes. "
                "For yes-or-no targets, give the pixels to ignore a sample_weight of 0"
            )
        return "flags"


class Dice(OnLogits):
    """1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth), on logits, for segmentation.

    The sums are over one sample's positions, and the loss is the mean over classes and samples.
    p is the softmax across channels, and t comes from labels or rows of probabilities. With one
    channel, or `multilabel`, p is the sigmoid and t is from 0 to 1. Pixels labelled
    `ignore_index` are left out, and weights by pixel or class weigh the sums.
    """

    def __init__(
        self, *, smooth: float = 1.0, multilabel: bool = False, ignore_index: int | None = None
    ) -> None:
        super().__init__(multilabel, ignore_index)
        self.smooth = arguments.number("Dice", "smooth", smooth, least=0)

    def _total(self, y: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        p = (Softmax() if self._kind(y.shape) == "classes" else Sigmoid())(y)
        both, either = p * target, p + target
        if weights is not None:  # Relative ones, so that a sample's weight leaves its score alone.
            shares = weights / math.clip(math.max(weights), 1e-30)
            both, either = both * shares, either * shares
        smooth = max(self.smooth, ops.PROBABILITY_FLOOR)  # Nothing against nothing scores 1.
        overlap = (2 * math.sum(both, 1) + smooth) / (math.sum(either, 1) + smooth)
        return (1 - math.mean(overlap)) * (y.shape[0] if weights is None else math.sum(weights))


class Focal(OnLogits):
    """-(1 - p)^gamma log p, on logits, where p is the probability given to the right answer.

    It is cross-entropy that cares less for what is already right (Lin et al., 2017). Targets are
    labels or rows of probabilities; with one channel, or `multilabel`, values from 0 to 1. Labels
    equal to `ignore_index` count for nothing. For the paper's alpha, use `class_weight`.
    """

    def __init__(
        self, gamma: float = 2.0, *, multilabel: bool = False, ignore_index: int | None = None
    ) -> None:
        super().__init__(multilabel, ignore_index)
        self.gamma = arguments.number("Focal", "gamma", gamma, least=0)

    def _elements(self, y: Tensor, target: Tensor) -> Tensor:
        if self._kind(y.shape) == "flags":
            wrong = target * Sigmoid()(-y) + (1 - target) * Sigmoid()(y)
            entropy = target * Softplus()(-y) + (1 - target) * Softplus()(y)
            return self._focus(wrong) * entropy
        shifted = math.clip(y - math.stop_gradient(math.max(y, -1, keepdims=True)), -1e30)
        logs = shifted - math.log(math.sum(math.exp(shifted), -1, keepdims=True))
        return -math.sum(self._focus(1 - math.exp(logs)) * target * logs, -1, keepdims=True)

    def _focus(self, wrong: Tensor) -> Tensor:
        # For a gamma under 1, the slope at 0 is infinite.
        return math.clip(wrong, ops.PROBABILITY_FLOOR) ** self.gamma


class WeightedSum(Loss):
    """What adding and scaling losses gives. Its terms share one array of targets."""

    def __init__(self, terms: Sequence[Any], weights: Sequence[float]) -> None:
        self.terms: list[Loss] = []
        self.weights: list[float] = []
        for term, weight in zip(map(as_loss, terms), weights, strict=True):
            weight = arguments.number("a loss", "its factor", weight, least=0)
            inner = term.weights if isinstance(term, WeightedSum) else [1.0]
            self.terms.extend(terms_of(term))
            self.weights.extend(weight * factor for factor in inner)
        ignored = {term.ignore_index for term in self.terms} - {None}
        if len(ignored) > 1:
            raise ArgumentError(f"the terms of {self!r} must agree on ignore_index")
        self.ignore_index = ignored.pop() if ignored else None

    def __repr__(self) -> str:
        factors = ("" if weight == 1 else f"{weight:g} * " for weight in self.weights)
        return " + ".join(map("{}{!r}".format, factors, self.terms))

    @property
    def _takes_any_shape(self) -> bool:
        return all(term._takes_any_shape for term in self.terms)

    def _kind(self, shape: Shape) -> TargetKind:
        kinds = {term._kind(shape) for term in self.terms} - {"values"}
        if len(kinds) > 1:
            raise ArgumentError(
                f"compile: {self!r} mixes one class a position with a yes or no for each channel. "
                "For the latter, Dice and Focal take multilabel=True"
            )
        return kinds.pop() if kinds else "values"

    def _scorer(self, task: Task) -> Scorer:
        objectives = [Objective(term, task.shape) for term in self.terms]
        # One term supplies the metric: if there is one, a loss whose kernel does so anyway.
        suited = [item for item in objectives if item.targets == self._kind(task.shape)]
        chosen = min(suited, key=lambda item: isinstance(item.loss, _Composed | Formula))
        terms = [
            _Term(
                item.scorer(task._replace(has_metric=item is chosen)), item, weight, item is chosen
            )
            for item, weight in zip(objectives, self.weights, strict=True)
        ]
        return _SumScorer(tuple(terms), task)


@dataclasses.dataclass(frozen=True)
class _Term:
    scorer: Scorer
    objective: Objective
    weight: float
    has_metric: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _SumScorer:
    terms: tuple[_Term, ...]
    task: Task

    def emit(self, tape: Builder, op: ops.Loss) -> None:
        dense = _without_labels(tape, op, self.task)
        scores: list[Buffer] = []
        gradients: list[Buffer] = []
        for term in self.terms:
            request = op if term.objective.targets == "classes" else dense
            part = request.but(scores=op.scores.like(), dy=op.dy and op.dy.like())
            term.scorer.emit(tape, part)
            factors = tape.constant([term.weight, term.has_metric])
            scores.append(tape.binary("multiply", part.scores, factors))
            if part.dy:
                gradients.append(tape.map("affine", part.dy, term.weight))
        add = functools.partial(tape.binary, "add")
        tape.copy(functools.reduce(add, scores), op.scores)
        if op.dy:
            tape.copy(functools.reduce(add, gradients), op.dy)


def terms_of(loss: Loss) -> list[Loss]:
    return loss.terms if isinstance(loss, WeightedSum) else [loss]


NAMES: dict[str, type[Loss]] = {
    "softmax_cross_entropy": losses.SoftmaxCrossEntropy,
    "sigmoid_cross_entropy": losses.SigmoidCrossEntropy,
    "cross_entropy": losses.CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "mse": losses.MSE,
    "mae": losses.MAE,
    "huber": Huber,
    "dice": Dice,
    "focal": Focal,
}
LOSSES.add_built_in(BinaryCrossEntropy, Dice, Focal, Huber, WeightedSum)


def as_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if callable(loss) and not isinstance(loss, type):
        return Formula(loss)
    name = loss.lower() if isinstance(loss, str) else loss
    return NAMES[arguments.choice("compile", "loss", name, NAMES)]()
