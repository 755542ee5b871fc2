"""What `compile(metrics=)` adds to the logs. Each is over all samples, as scikit-learn's are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidnn import arguments
from minidnn.buffers import Array
from minidnn.errors import ArgumentError, DataError
from minidnn.graph.layer import Tensor
from minidnn.layers import Softmax
from minidnn.training.losses import Objective
from minidnn.training.probabilities import final_squash, missing_squash

Metric = str | Callable[[Array, Array], Any]
# What one output's metrics have gathered, by part: one array of sums, or an array for each batch.
Seen = dict[str, list[Array]]
# The parts that each metric is computed from.
PARTS = {
    "accuracy": ["right"],
    "mae": ["error"],
    "precision": ["classes"],
    "recall": ["classes"],
    "f1": ["classes"],
    "auc": ["outputs", "truth"],
    "iou": ["classes"],
    "top5": ["top5"],
}
FUNCTION_PARTS = ["outputs", "targets"]
SUMMED = ("right", "error", "classes", "top5")


class ClassScores(NamedTuple):
    """An array each, with an entry for each class. Where it would be 0 / 0, it is 0."""

    precision: Array
    recall: Array
    f1: Array
    iou: Array
    occurs: Array  # Whether the class is among the true or the predicted ones.

    @classmethod
    def of_counts(cls, hits: Array, predicted: Array, actual: Array) -> ClassScores:
        both = predicted + actual
        shares = (hits, predicted), (hits, actual), (2 * hits, both), (hits, both - hits)
        precision, recall, f1, iou = (part / np.maximum(whole, 1) for part, whole in shares)
        return cls(precision, recall, f1, iou, both > 0)

    def macro(self, name: str) -> float:
        """The mean of one score over the classes that occur."""
        return float(getattr(self, name)[self.occurs].sum() / max(self.occurs.sum(), 1))


class Meter:
    """The metrics of one output. It holds no state: that is a `Seen`.

    A row is one position of the output. Its truth is a class, or a yes or no for each channel.
    """

    def __init__(self, output: Tensor, objective: Objective, channels_first: bool) -> None:
        self.shape, self.channels = output.shape, output.shape[-1]
        self.channels_first = channels_first
        self.kind: str = objective.targets
        self.logged = objective.metric
        self.takes_logits = self.kind != "values" and bool(missing_squash(output, objective.loss))
        if self.kind == "values" and (squash := final_squash(output)):
            self.kind = "classes" if isinstance(squash, Softmax) else "flags"
        self.metrics: dict[str, Metric] = {}
        self.parts: dict[str, None] = {}

    def suits(self, metric: Metric) -> bool:
        if callable(metric) or metric in ("mae", self.logged):
            return True
        return self.kind == "classes" or (self.kind == "flags" and metric != "top5")

    def include(self, metric: Metric) -> None:
        if metric == self.logged or metric in self.metrics.values():
            return
        name = stem = name_of(metric)
        for number in range(2, len(self.metrics) + 3):
            if name in self.metrics or name in ("loss", "lr", self.logged):
                name = f"{stem}_{number}"
        self.metrics[name] = metric
        self.parts.update(dict.fromkeys(FUNCTION_PARTS if callable(metric) else PARTS[metric]))

    def measure(
        self,
        outputs: Array,
        targets: Array,
        given: Callable[[], Array],
        visible: Array | None = None,
    ) -> Seen:
        """Of one batch. `targets` are as the loss takes them, and `given()` as the user has.

        `visible` is false for rows that augmentation brought from outside: functions get zeros.
        """
        rows = outputs.reshape(-1, self.channels)
        if visible is not None:
            rows = np.where(visible[:, None], rows, 0)
        found = {"outputs": rows}
        if "targets" in self.parts:
            found["targets"] = np.array(given())  # A stream may use its array again.
        if any(isinstance(metric, str) for metric in self.metrics.values()):
            with np.errstate(all="ignore"):  # The guard reports outputs that are not finite.
                found.update(self._compare(rows, targets, visible))
        return {part: [found[part]] for part in self.parts}

    def as_labels(self, targets: Array) -> Array:
        """Of targets that only the loss understands: a named metric can use them if they are."""
        named = [metric for metric in self.metrics.values() if isinstance(metric, str)]
        if not named:
            return targets
        has_one_a_row = targets[0].size == math.prod(self.shape[:-1])
        if has_one_a_row and self.kind == "flags" and self.channels == 1:
            return targets.astype(float)  # A mask without its one channel.
        fits = has_one_a_row and self.kind == "classes"
        if not (fits and np.isin(targets, range(self.channels)).all()):
            raise DataError(
                f"the metric {named[0]} needs targets shaped like the output, or after a Softmax "
                "its labels. A function (outputs, targets) can compute anything"
            )
        return targets.astype(np.int32)

    def add(self, seen: Seen, more: Seen) -> None:
        for part, arrays in more.items():
            kept = seen.setdefault(part, [])
            kept += arrays
            if part in SUMMED:
                kept[:] = [np.sum(kept, axis=0)]

    def logs(self, seen: Seen, whole: bool) -> dict[str, float]:
        """Metrics that go through all outputs are left out unless `whole`."""
        return {
            name: self._value(name, metric, seen) if seen else math.nan
            for name, metric in self.metrics.items()
            if whole or not (callable(metric) or metric == "auc")
        }

    def can_continue(self, seen: Seen) -> bool:
        """Whether `seen`, which may come from a file, has the parts that it needs."""
        rows = sum(array.size for array in seen.get("outputs", [])) // self.channels
        shapes = dict.fromkeys(SUMMED, (2,)) | {
            "classes": (3, self.channels),
            "outputs": (rows - rows % math.prod(self.shape[:-1]), self.channels),
            "truth": (rows,) if self.kind == "classes" else (rows, self.channels),
        }
        return all(
            part in seen and (part == "targets" or joined(seen[part]).shape == shapes[part])
            for part in self.parts
        )

    def _compare(self, rows: Array, targets: Array, visible: Array | None) -> dict[str, Array]:
        are_labels = targets.dtype == np.int32
        targets = targets.ravel() if are_labels else targets.reshape(rows.shape)
        if self.kind == "classes":
            truth = targets if are_labels else targets.argmax(axis=1)
        else:
            truth = targets > 0.5
        found = {"truth": truth}
        if are_labels and targets.min() < 0:  # Ignored.
            visible = targets >= 0
        if visible is not None:
            found["truth"] = np.where(visible, truth.T, -1).T
            rows, truth, targets = (array[visible] for array in (rows, truth, targets))

        if "error" in self.parts:
            expected = targets[:, None] == np.arange(self.channels) if are_labels else targets
            errors = np.abs(self._probabilities(rows) - expected)
            found["error"] = np.array([errors.sum(), errors.size])
        if "top5" in self.parts:
            own = np.take_along_axis(rows, truth[:, None], axis=1)
            # A tie goes to the later class, as in scikit-learn.
            ahead = np.where(np.arange(self.channels) > truth[:, None], rows >= own, rows > own)
            found["top5"] = np.array([(ahead.sum(axis=1) < 5).sum(), len(rows)])
        if self.kind == "classes":
            said = rows.argmax(axis=1)
            groups = truth[said == truth], said, truth
            counts = [np.bincount(group, minlength=self.channels) for group in groups]
        else:
            said = rows > (0 if self.takes_logits else 0.5)
            counts = [group.sum(axis=0) for group in (said & truth, said, truth)]
        found["classes"] = np.array(counts)
        found["right"] = np.array([np.count_nonzero(said == truth), truth.size])
        return found

    def _probabilities(self, rows: Array) -> Array:
        return np.exp(self._log_probabilities(rows)) if self.takes_logits else rows.astype(float)

    def _log_probabilities(self, logits: Array) -> Array:
        values = logits.astype(np.float64)
        if self.kind == "flags":
            return np.asarray(-np.logaddexp(0, -values))
        values -= values.max(axis=1, keepdims=True)
        return np.asarray(values - np.log(np.exp(values).sum(axis=1, keepdims=True)))

    def _value(self, name: str, metric: Metric, seen: Seen) -> float:
        if callable(metric):
            return self._call(name, metric, seen)
        if metric == "auc":
            return self._auc(joined(seen["outputs"]), joined(seen["truth"]))
        (sums,) = seen[PARTS[metric][0]]
        if PARTS[metric] != ["classes"]:
            return float(sums[0] / max(sums[1], 1))
        scores = ClassScores.of_counts(*sums)
        if self.kind == "classes":
            return scores.macro(metric)
        return float(getattr(scores, metric).mean())

    def _auc(self, rows: Array, truth: Array) -> float:
        """The mean over the classes that have both positive and negative rows."""
        counted = truth.reshape(len(truth), -1)[:, 0] >= 0
        rows, truth = rows[counted], truth[counted]
        if self.kind == "classes" and self.takes_logits:
            with np.errstate(all="ignore"):
                rows = self._log_probabilities(rows)
        areas = []
        for channel, scores in enumerate(rows.T):
            is_positive = truth == channel if self.kind == "classes" else truth[:, channel] != 0
            positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
            if len(positives) and len(negatives):
                # The share of pairs that are in the right order, where a tie counts half.
                below = negatives.searchsorted(positives, "left").sum()
                halves = below + negatives.searchsorted(positives, "right").sum()
                areas.append(halves / (2 * len(positives) * len(negatives)))
        return float(np.mean(areas)) if areas else math.nan

    def _call(self, name: str, function: Callable[[Array, Array], Any], seen: Seen) -> float:
        outputs = joined(seen["outputs"]).reshape(-1, *self.shape)
        if self.channels_first:
            outputs = np.moveaxis(outputs, -1, 1)
        result = function(outputs, joined(seen["targets"]))
        if np.size(result) != 1 or np.asarray(result).dtype.kind not in "biuf":
            raise ArgumentError(f"the metric {name} must return one number, got {result!r:.80}")
        return float(np.asarray(result).item())


def joined(arrays: list[Array]) -> Array:
    """A new array of all the batches."""
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1:
        raise DataError(
            f"a metric function needs the targets of all batches in one form, got {sorted(shapes)}"
        )
    return np.concatenate(arrays)


def checked_metrics(metrics: Any, meters: Sequence[Meter]) -> list[list[Metric]]:
    """A list for each output. Those in a flat list go to every output that they suit."""
    metrics = [] if metrics is None else metrics
    metrics = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
    if not isinstance(metrics, list | tuple):
        raise ArgumentError(f"compile: metrics must be a list, got {metrics!r}")
    if metrics and all(isinstance(item, list | tuple) for item in metrics):
        if len(metrics) != len(meters):
            raise ArgumentError(
                f"compile: metrics has {len(metrics)} lists for {len(meters)} output(s)"
            )
        return [_suited(own, [meter])[0] for own, meter in zip(metrics, meters, strict=True)]
    return _suited(metrics, meters)


def _suited(metrics: Sequence[Any], meters: Sequence[Meter]) -> list[list[Metric]]:
    metrics = [item.lower() if isinstance(item, str) else item for item in metrics]
    for metric in metrics:
        if isinstance(metric, type) or not callable(metric):
            arguments.choice("compile", "a metric, if not a function,", metric, PARTS)
        if not any(meter.suits(metric) for meter in meters):
            needs = "one class a sample" if metric == "top5" else "classes"
            raise ArgumentError(
                f"compile: the metric {metric} needs {needs}, which neither the loss nor a final "
                "Softmax or Sigmoid shows. A function (outputs, targets) can compute anything"
            )
    return [list(filter(meter.suits, metrics)) for meter in meters]


def name_of(metric: Metric) -> str:
    named: Any = getattr(metric, "func", metric)  # That of a functools.partial.
    return named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__)
