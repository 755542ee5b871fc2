"""The targets of one output: checked up front, then converted and weighted a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minidnn import arguments
from minidnn.buffers import Array, Shape
from minidnn.compiler.lowering import Head
from minidnn.errors import ArgumentError, DataError, ShapeError
from minidnn.graph.topology import channels_last
from minidnn.runtime.arrays import as_array, check_finite, first_failure, parts
from minidnn.training.composed_losses import terms_of
from minidnn.training.formulas import Formula
from minidnn.training.losses import CustomLoss, Objective

PROBABILITY_SUM_TOLERANCE = 1e-2


class LengthError(ShapeError, DataError):
    """Unequal lengths are both a fault of shape and a fault of data."""


class TargetBatch(NamedTuple):
    values: Array  # (samples, rows) labels, or (samples, rows, channels).
    weights: Array | None  # (samples, rows)
    mass: float  # The sum of the weights, which the loss is divided by.
    counted: int  # The rows that are not ignored, which the metric is divided by.


class Targets:
    """A row is one position of the output, with all its channels."""

    def __init__(
        self,
        what: str,
        y: Any,
        objective: Objective,
        outer: Shape,
        data_format: str,
        dtype: np.dtype[Any],
    ) -> None:
        self.what, self.objective, self.loss, self.dtype = what, objective, objective.loss, dtype
        self.shape = channels_last(outer, data_format)
        self.rows, self.channels = math.prod(self.shape[:-1]), self.shape[-1]
        self.array = as_array(what, y)
        self._channels_first = data_format == "channels_first"
        self.are_labels, given = self._recognise(outer)
        # Targets of a shape of their own are only the loss's to interpret.
        self.are_opaque = given is not None
        self._scorer = objective.scorer(objective.task._replace(target=given))
        self._form = self._fed_form(given)
        self._sample_weight: Any = None
        self._class_weight: Array | None = None
        check_finite(what, self.array, dtype)
        for start, part in parts(self.array):
            self._check_values(start, part)

    @property
    def head(self) -> Head:
        weighted = self._sample_weight is not None or self._class_weight is not None
        classifies = self.objective.metric == "accuracy"
        return Head(self._scorer, self._form, weighted, classifies, self.are_opaque)

    def weigh_samples(self, sample_weight: Any) -> None:
        weights, count = as_array("sample_weight", sample_weight), self.array.shape[0]
        if tuple(weights.shape) not in ((count,), (count, *self.shape[:-1])):
            raise LengthError(f"sample_weight: expected shape {(count,)}, got {weights.shape}")
        is_by_pixel = math.prod(weights.shape[1:]) > 1
        if is_by_pixel and any(isinstance(term, Formula) for term in terms_of(self.loss)):
            raise ArgumentError("sample_weight: a loss function takes one a sample, not a pixel")
        check_finite("sample_weight", weights, self.dtype)
        self._sample_weight = weights
        for start, part in parts(weights):
            if (part < 0).any():
                sample, value = first_failure(start, part, part >= 0)
                raise DataError(f"sample_weight: sample {sample} has the negative weight {value}")
        if not any(part.any() for _, part in parts(weights)):
            raise DataError("sample_weight: every weight is 0, so there is nothing to learn")

    def weigh_classes(self, class_weight: Any, samples: Array | None) -> None:
        """For "balanced", the classes are counted among `samples`, or among all."""
        binary = self.objective.targets == "flags" and self.channels == 1
        if self.objective.targets != "classes" and not binary:
            raise ArgumentError(f"class_weight needs a loss on classes, not {self.loss!r}")
        weights = np.ones(max(self.channels, 2))
        if isinstance(class_weight, Mapping):
            for label, weight in class_weight.items():
                label = arguments.integer("class_weight", "a class", label, 0, len(weights) - 1)
                weights[label] = arguments.number("class_weight", "a weight", weight, least=0)
            if not weights.any():
                raise DataError("class_weight: every weight is 0, so there is nothing to learn")
        else:
            arguments.choice("fit", "class_weight, if not a mapping,", class_weight, ["balanced"])
            counts = self._class_counts(len(weights), samples)
            weights = counts.sum() / max(np.count_nonzero(counts), 1) / np.maximum(counts, 1)
        self._class_weight = weights

    def batch(self, samples: slice | Array) -> TargetBatch:
        values = self._converted(self.array[samples])
        counts = None
        if self.are_labels and self.loss.ignore_index is not None:
            counts = values != self.loss.ignore_index
            values = np.where(counts, values, np.int32(-1))
        counted = len(values) * self.rows if counts is None else int(counts.sum())
        measured = 0 if self.are_opaque else counted
        if self._sample_weight is None and self._class_weight is None:
            return TargetBatch(values, None, counted, measured)

        weights = np.ones((len(values), self.rows), self.dtype)
        if counts is not None:
            weights *= counts
        if self._sample_weight is not None:
            weights *= np.reshape(self._sample_weight[samples], (len(values), -1))
        if self._class_weight is not None:
            weights *= self._class_weight[self._classes(values)]
        return TargetBatch(values, weights, float(weights.sum(dtype=np.float64)), measured)

    def as_given(self, values: Array) -> Array:
        """The values of a batch, back in the layout of `array`."""
        if self.are_labels and self.loss.ignore_index is not None:
            values = np.where(values < 0, self.loss.ignore_index, values)
        if self._channels_first and not self.are_labels:
            values = np.moveaxis(values.reshape(-1, *self.shape), -1, 1)
        return values.reshape(-1, *self.array.shape[1:])

    def _recognise(self, outer: Shape) -> tuple[bool, Shape | None]:
        """Whether the array holds labels, and its samples' shape if that is not the output's."""
        found, positions = tuple(self.array.shape[1:]), self.shape[:-1]
        if self.array.shape and found == outer:
            return False, None
        single = (1, *positions) if self._channels_first else (*positions, 1)
        takes_labels = self.objective.targets == "classes"
        is_mask = self.channels == 1 and (self.objective.targets == "flags" or not positions)
        if self.array.shape and found in (positions, single) and (takes_labels or is_mask):
            return takes_labels, None
        if self.array.shape and self.objective.takes_any_shape and all(found):
            arguments.check_size(self.what, "a sample", found)
            return False, found
        labels = f", or labels of shape {('batch', *positions)}" if takes_labels else ""
        raise ShapeError(
            f"{self.what}: {type(self.loss).__name__} expected shape {('batch', *outer)}{labels}, "
            f"got {tuple(self.array.shape)}".replace("'", "")
        )

    def _fed_form(self, given: Shape | None) -> tuple[Shape, np.dtype[Any]]:
        """The shape and type in which a program gets one sample's targets."""
        if self.are_labels:
            return (self.rows,), np.dtype(np.int32)
        if given is None:
            return (self.rows, self.channels), self.dtype
        is_numpy = all(isinstance(term, CustomLoss) for term in terms_of(self.loss))
        stay_whole = is_numpy and self.array.dtype.kind in "iu"
        return given or (1,), np.dtype(np.int32) if stay_whole else self.dtype

    def _check_values(self, start: int, part: Array) -> None:
        if self.are_labels:
            expected = f"whole-number labels from 0 to {self.channels - 1}"
            part = part.astype(np.float64)
            valid = (part >= 0) & (part < self.channels)
            if self.array.dtype.kind == "f":
                valid &= part == np.floor(part)
            if self.loss.ignore_index is not None:
                valid |= part == self.loss.ignore_index
        elif self._form[1] == np.int32:
            expected, valid = "integers that fit 32 bits", part == part.astype(np.int32)
        elif self.objective.targets == "values":
            return
        else:
            expected = "probabilities from 0 to 1"
            valid = (part >= 0) & (part <= 1)
            if valid.all() and self.objective.targets == "classes":
                expected = "rows of probabilities that sum to 1"
                part = self._converted(part).sum(-1)
                valid = np.abs(part - 1) <= PROBABILITY_SUM_TOLERANCE
        if not valid.all():
            sample, value = first_failure(start, part, valid)
            raise DataError(
                f"{self.what}: expected {expected}, but sample {sample} has {value:.10g}"
            )

    def _converted(self, part: Any) -> Array:
        shape, dtype = self._form
        if self._channels_first and self.channels > 1 and not (self.are_labels or self.are_opaque):
            part = np.moveaxis(part, 1, -1)
        return np.array(part, dtype, order="C").reshape(len(part), *shape)

    def _classes(self, values: Array) -> Array:
        if self.are_labels:
            return values
        return np.asarray(values.argmax(-1) if self.channels > 1 else values[..., 0] > 0.5, int)

    def _class_counts(self, classes: int, samples: Array | None) -> Array:
        chosen = np.full(self.array.shape[0], samples is None)
        if samples is not None:
            chosen[samples] = True
        counts = np.zeros(classes)
        for start, part in parts(self.array):
            found = self._classes(self._converted(part[chosen[start : start + len(part)]]))
            counts += np.bincount(found[found != self.loss.ignore_index], minlength=classes)
        return counts
