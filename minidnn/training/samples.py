"""Inputs and targets together: checked before any step, and cut into batches."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidnn.buffers import Array
from minidnn.compiler.lowering import Head
from minidnn.errors import ArgumentError, DataError, ShapeError
from minidnn.runtime.arrays import as_batches, as_list, check_finite
from minidnn.runtime.engine import Cursor, Engine
from minidnn.training.distributed import ALONE, Team
from minidnn.training.losses import Objective
from minidnn.training.targets import LengthError, TargetBatch, Targets

# Keep the generators of one seed apart, and from default_rng(seed), which 0 would give.
SHUFFLING, VALIDATION_SPLIT, INITIAL_WEIGHTS = 1, 2, 3
FINGERPRINT_SAMPLES = 16


class Batch(NamedTuple):
    size: int  # Of the feeds.
    feeds: dict[str, Any]
    heads: tuple[Head, ...]
    targets: list[TargetBatch]  # Of the global batch,
    share: range  # in which these are this rank's samples.
    rows: slice | Array  # Where the global batch lies
    given: list[Targets]  # in these.

    @property
    def outline(self) -> tuple[float, ...]:
        """Numbers that are equal on ranks that have the same global batch."""
        return tuple([number for part in self.targets for number in (part.mass, part.counted)])


def is_dataset(value: Any) -> bool:
    return hasattr(value, "x") and hasattr(value, "y")


def _holds_one_array(y: Any, count: int) -> bool:
    """Whether `y` is [targets], which for a single sample could also be its own targets."""
    listed = count > 1 and isinstance(y, list | tuple) and len(y) == 1
    return listed and getattr(y[0], "shape", ())[:1] == (count,)


def _part_of(targets: TargetBatch, part: slice) -> TargetBatch:
    weights = None if targets.weights is None else targets.weights[part]
    return targets._replace(values=targets.values[part], weights=weights)


def _shares(classes: Array, total: int) -> Array:
    """Marks the first samples of each class, `total` in all, in proportion to its size."""
    _, classes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    shares, remainders = np.divmod(sizes * total, len(classes))
    # The largest remainders round up, but last those that would leave a class nothing to train on.
    shares[np.lexsort((-remainders, shares + 1 == sizes))[: total - shares.sum()]] += 1
    places = classes.argsort(kind="stable").argsort() - (sizes.cumsum() - sizes)[classes]
    return np.asarray(places < shares[classes])


class Samples:
    def __init__(
        self,
        engine: Engine,
        objectives: Sequence[Objective],
        x: Any,
        y: Any,
        sample_weight: Any = None,
    ) -> None:
        if y is None and is_dataset(x):
            x, y = x.x, x.y
        if y is None:
            raise ArgumentError("y is missing: pass targets, or a data set in place of x and y")
        self.engine = engine
        dtype, data_format = engine.parameters.dtype, engine.topology.data_format
        is_empty = isinstance(x, list | tuple) and not x
        self.inputs = [] if is_empty else as_batches("x", x, engine.input_shapes)
        self.count: int = 0 if is_empty else self.inputs[0].shape[0]
        if self.count == 0:
            raise DataError("x: there are no samples")
        self.chosen: Array | None = None

        shapes = engine.output_shapes
        self.targets = []
        if len(shapes) == 1 and _holds_one_array(y, self.count):
            y = y[0]
        for index, values in enumerate(as_list("y", y, [len(shape) + 1 for shape in shapes])):
            what = "y" if len(shapes) == 1 else f"y[{index}]"
            targets = Targets(what, values, objectives[index], shapes[index], data_format, dtype)
            if targets.array.shape[0] != self.count:
                raise LengthError(
                    f"x has {self.count} samples, but {what} has {len(targets.array)}"
                )
            if sample_weight is not None:
                targets.weigh_samples(sample_weight)
            self.targets.append(targets)
        for array in self.inputs:
            check_finite("x", array, dtype)

    def weigh_classes(self, class_weight: Any) -> None:
        if class_weight is not None:
            if len(self.targets) > 1:
                raise ArgumentError("class_weight needs a network with one output")
            self.targets = [copy.copy(self.targets[0])]
            self.targets[0].weigh_classes(class_weight, self.chosen)

    def split(self, fraction: float, seed: int, kinds: Sequence[str]) -> tuple[Samples, Samples]:
        """(the rest, a share of `fraction`): a function of the seed, and the count or classes.

        Given the `kinds` of the outputs' targets, each class gets its share.
        """
        held = round(self.count * fraction)
        if not 0 < held < self.count:
            raise DataError(
                f"validation_split {fraction} of {self.count} samples leaves one part empty"
            )
        order = np.random.default_rng([seed, VALIDATION_SPLIT]).permutation(self.count)
        is_held = (
            _shares(self._classes(kinds)[order], held) if kinds else np.arange(self.count) < held
        )
        return self._subset(order[~is_held]), self._subset(order[is_held])

    def batches(
        self, size: int, order: Array | None = None, skip: int = 0, team: Team = ALONE
    ) -> Iterator[Batch]:
        if self.chosen is not None:
            order = self.chosen if order is None else self.chosen[order]
        heads = tuple([targets.head for targets in self.targets])

        for start in range(skip * size, self.count, size):
            stop = min(start + size, self.count)
            rows = slice(start, stop) if order is None else order[start:stop]
            targets = [targets.batch(rows) for targets in self.targets]
            share, own, own_rows = range(stop - start), targets, rows
            if team.size > 1:
                share = team.share(stop - start)
                # A program needs a sample, so a rank without any runs one that does not count.
                part = slice(share.start, share.stop) if share else slice(0, 1)
                own_rows = (np.arange(start, stop) if order is None else order[start:stop])[part]
                own = [_part_of(whole, part) for whole in targets]
            feeds = self.engine.input_feeds(self.inputs, own_rows)
            for index, found in enumerate(own):
                feeds[f"target{index}"], feeds[f"weights{index}"] = found.values, found.weights
            yield Batch(len(share) or 1, feeds, heads, targets, share, rows, self.targets)

    def whole(self, team: Team = ALONE) -> Batch:
        return next(self.batches(self.count, team=team))

    def share(self, team: Team) -> Samples:
        """This rank's part, which may be empty."""
        if team.size == 1:
            return self
        share = team.share(self.count)
        rows = np.arange(share.start, share.stop)
        return self._subset(rows if self.chosen is None else self.chosen[rows])

    def fingerprint(self) -> str:
        """The count, and a checksum of a few samples and their targets."""
        checksum, step = 0, -(-self.count // FINGERPRINT_SAMPLES)
        for array in (*self.inputs, *(targets.array for targets in self.targets)):
            if self.engine.parameters.backend.adopt(array) is None:
                for row in range(0, self.count, step):
                    values = np.ascontiguousarray(array[row : row + 1], np.float32)
                    checksum = zlib.crc32(values.data, checksum)
        return f"{self.count} with checksum {checksum:08x}"

    def _classes(self, kinds: Sequence[str]) -> Array:
        """Of each sample, by the first output that classifies whole samples."""
        for targets, kind in zip(self.targets, kinds, strict=True):
            is_binary = kind == "flags" and targets.channels == 1
            if targets.are_opaque:  # Such as the labels for a triplet loss.
                values = targets.batch(slice(None)).values
                if values.size == len(values) and (values == values.round()).all():
                    return values.ravel()
            elif targets.rows == 1 and (kind == "classes" or is_binary):
                values = targets.batch(slice(None)).values[:, 0]
                if targets.are_labels:
                    return values
                return values[:, 0] > 0.5 if is_binary else np.asarray(values.argmax(axis=1))
        raise ArgumentError("fit: stratify needs a loss on classes, and one class for each sample")

    def _subset(self, rows: Array) -> Samples:
        subset = copy.copy(self)
        subset.chosen, subset.count = np.sort(rows), len(rows)
        return subset


class ShuffledEpochs:
    """Epochs over arrays. The order is a function of the seed and the epoch alone."""

    def __init__(self, samples: Samples, batch_size: int, shuffle: bool) -> None:
        self.samples, self.batch_size, self.shuffle = samples, batch_size, shuffle
        self.length: int | None = -(-samples.count // batch_size)
        # An unfinished epoch with the same layout is continued.
        self.layout = [samples.count, batch_size, int(shuffle)]
        # How many batches, from the first on, have the full size and can be read ahead unnoticed.
        arrays = [*samples.inputs, *(targets.array for targets in samples.targets)]
        in_memory = all(type(array) is np.ndarray for array in arrays)
        self.full_in_memory = samples.count // batch_size if in_memory else 0
        self._staged = copy.copy(samples)
        self._staged.inputs = [samples.engine.parameters.backend.stage(x) for x in samples.inputs]

    def epoch(self, cursor: Cursor, skip: int, team: Team) -> Iterator[Batch]:
        rng = np.random.default_rng([cursor.seed, SHUFFLING, cursor.epoch])
        order = rng.permutation(self.samples.count) if self.shuffle else None
        return self._staged.batches(self.batch_size, order, skip, team)


class Stream:
    """Epochs over a re-iterable of (x, y) or (x, y, sample_weight), each checked as it comes."""

    def __init__(
        self, engine: Engine, objectives: Sequence[Objective], source: Any, class_weight: Any = None
    ) -> None:
        if not isinstance(source, Iterable) or isinstance(source, np.ndarray | str | bytes):
            raise ArgumentError("y is missing: pass targets, a data set or an iterable of batches")
        if isinstance(class_weight, str):
            raise ArgumentError("class_weight for a stream of batches must be a mapping")
        self.engine, self.objectives, self.source = engine, objectives, source
        self.class_weight = class_weight
        self.full_in_memory = 0
        self.layout: list[int] = []  # A stream may not repeat itself, so no epoch is continued.
        try:
            self.length: int | None = len(source)  # type: ignore[arg-type]
        except TypeError:
            self.length = None

    def check_repeatable(self, what: str, epochs: int) -> None:
        if epochs > 1 and isinstance(self.source, Iterator):
            raise DataError(
                f"{what}: a generator is exhausted after one epoch, but {epochs} were asked for. "
                "Pass a list, or an object whose __iter__ starts again"
            )

    def epoch(self, cursor: Cursor, skip: int, team: Team) -> Iterator[Batch]:
        return (samples.whole(team) for samples in self)

    def __iter__(self) -> Iterator[Samples]:
        index = -1
        for index, item in enumerate(self.source):
            if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                raise DataError(f"batch {index}: expected (x, y), got {type(item).__name__}")
            try:
                samples = Samples(self.engine, self.objectives, *item)
            except (DataError, ShapeError) as error:
                raise type(error)(f"batch {index}: {error}") from None
            samples.weigh_classes(self.class_weight)
            yield samples
        if index < 0:
            raise DataError("the stream gave no batches: it is empty, or an exhausted generator")
