"""Running a network's programs on its backend."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends import Backend, Runner
from minidnn.backends.registry import get_backend
from minidnn.buffers import Array
from minidnn.compiler.layout import Layout
from minidnn.compiler.lowering import Lowering
from minidnn.errors import ShapeError, StateError
from minidnn.runtime.arrays import as_batches, enough_memory, on_device_of
from minidnn.runtime.parameters import Parameters
from minidnn.runtime.pinning import pin
from minidnn.runtime.programs import Key, Pool, Programs

# Inference takes this many samples at once, or fewer if one activation would pass CHUNK_ELEMENTS.
CHUNK_SAMPLES = 256
CHUNK_ELEMENTS = 1 << 24


@dataclass
class Cursor:
    """How far training has come. With the weights and moments, it is all that resuming needs."""

    seed: int
    draws: int = 0  # Forward passes in training mode: the random counter.
    step: int = 0  # Updates since `compile`.
    epoch: int = 0  # Finished epochs.
    batch: int = 0  # Finished batches of the current epoch,
    layout: list[int] = field(default_factory=list)  # which has [samples, batch size, shuffled]
    sums: list[float] = field(default_factory=list)  # and these running sums for its logs,
    # and for each output, what its metrics have gathered.
    seen: list[dict[str, list[Array]]] = field(default_factory=list, compare=False)
    # For each layer, the updates that it missed while frozen. Empty stands for zeros.
    missed: list[int] = field(default_factory=list)
    # For callbacks, which are not saved: each checkpoint's best, each plateau's (best, epochs).
    checkpoints: dict[str, float] = field(default_factory=dict)
    plateaus: dict[str, list[float]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Cursor(0)), **state)  # An older pickle has fewer fields.

    def restart_optimizer(self) -> None:
        self.step, self.missed, self.plateaus = 0, [], {}
        self.restart_epoch()

    def restart_epoch(self) -> None:
        self.batch, self.layout, self.sums, self.seen = 0, [], [], []

    def finish_epoch(self) -> None:
        self.epoch += 1
        self.restart_epoch()

    def random(self, first_sample: int = 0, ahead: int = 0) -> Array:
        """The `random` feed, `ahead` draws from now: SplitMix64 of the seed and the counter."""
        mask, draw = 0xFFFFFFFFFFFFFFFF, self.draws + ahead + 1
        bits = (self.seed * 0xD1342543DE82EF95 + draw * 0x9E3779B97F4A7C15) & mask
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & mask
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & mask
        return np.array([bits >> 32, first_sample], np.uint32)


class _Pending(NamedTuple):
    """A forward pass that `backward` can continue."""

    pool: Pool
    runner: Runner
    batch: int
    version: int
    thread: int


class Engine:
    """Callers hold the gate of its parameters."""

    def __init__(self, layout: Layout, parameters: Parameters, cursor: Cursor) -> None:
        self.layout, self.parameters, self.cursor = layout, parameters, cursor
        self.topology = topology = layout.topology
        self.input_shapes = [topology.outer_shape(tensor) for tensor in topology.inputs]
        self.output_shapes = [topology.outer_shape(tensor) for tensor in topology.outputs]
        self.input_names = [f"x{index}" for index in range(len(topology.inputs))]
        self._outputs = [(f"y{at}", (-1, *shape)) for at, shape in enumerate(self.output_shapes)]
        first, *others = self.input_shapes
        self._one_sample = None if others else ((1, *first), parameters.dtype)
        largest = max(math.prod(tensor.shape) for tensor in (*topology.inputs, *topology.nodes))
        self.chunk = min(max(CHUNK_ELEMENTS // largest, 1), CHUNK_SAMPLES)
        self._pinned = {
            topology.names[layer]: get_backend(layer.backend, parameters.dtype.name)
            for layer in topology.layers
            if layer.backend is not None
        }
        self._programs = Programs(parameters.state)
        self._pending: _Pending | None = None

    @enough_memory("the weights")
    def move(self, backend: Backend) -> None:
        self._pending = None
        self._programs.clear()
        self.parameters.move(backend)
        self._programs = Programs(self.parameters.state)

    def lowering(self, batch: int, training: bool = False) -> Lowering:
        return Lowering(self.layout, batch, training)

    def trainable_flags(self) -> tuple[bool, ...]:
        return tuple([layer.trainable for layer in self.topology.layers])

    def compile(self, program: ops.Program) -> Runner:
        backend = self.parameters.backend
        pinned = {name: other for name, other in self._pinned.items() if other is not backend}
        return backend.compile(pin(program, pinned), self.parameters.state)

    def run(
        self, key: Key, build: Callable[[], ops.Program], feeds: dict[str, Any]
    ) -> dict[str, Any]:
        """Run the program that `key` identifies. Concurrent calls each get their own runner."""
        pool, runner = self._programs.borrow(key, build, self.compile)
        results = runner.run(feeds)
        pool.append(runner)  # Not after a failure, which may have left it in any state.
        return results

    def run_many(
        self, key: Key, build: Callable[[], ops.Program], feeds: Iterator[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """As `run`, for as many training steps as the runner likes to take at once."""
        pool, runner = self._programs.borrow(key, build, self.compile)
        results = runner.run_many(feeds)
        pool.append(runner)
        return results

    def input_feeds(self, arrays: Sequence[Any], rows: slice | Array) -> dict[str, Any]:
        parameters, feeds = self.parameters, {}
        for at, name in enumerate(self.input_names):
            feeds[name] = parameters.backend.take(arrays[at], rows, parameters.dtype)
        return feeds

    def predict(self, x: Any) -> list[Any]:
        try:
            is_array = type(x) is np.ndarray  # Microseconds matter for one image that is a feed.
            if is_array and (x.shape, x.dtype) == self._one_sample and x.flags.carray:
                return self._predict({"x0": x}, 1)
            arrays = as_batches("x", x, self.input_shapes, self.parameters.backend)
            count = arrays[0].shape[0]
            if 0 < count <= self.chunk:
                return self._predict(self.input_feeds(arrays, slice(0, count)), count)
            return self._predict_in_chunks(arrays, count) if count else self._no_outputs(arrays)
        except MemoryError:  # As a decorator it would slow the prediction of one small image.
            with enough_memory("predict"):
                raise

    @enough_memory("forward")
    def forward(self, x: Any, training: bool) -> list[Any]:
        arrays = as_batches("x", x, self.input_shapes, self.parameters.backend)
        count, state = arrays[0].shape[0], self.parameters.state
        self._drop_pending()
        if count == 0:
            return self._no_outputs(arrays)
        feeds = self.input_feeds(arrays, slice(None))
        if training:
            feeds["random"] = self.cursor.random()
        key = ("forward", count, training, self.trainable_flags())
        pool, runner = self._programs.borrow(
            key, lambda: self.lowering(count, training).forward_backward(), self.compile
        )
        try:
            results = runner.run(feeds)
        finally:
            state.version += training  # Even a failed pass may have moved running statistics.
        self.cursor.draws += training
        self._pending = _Pending(pool, runner, count, state.version, threading.get_ident())
        return [results[name].reshape(shape) for name, shape in self._outputs]

    @enough_memory("backward")
    def backward(self, dy: Any) -> list[Any]:
        pending, backend = self._pending, self.parameters.backend
        now = self.parameters.state.version, threading.get_ident()
        if pending is None or (pending.version, pending.thread) != now:
            raise StateError(
                "backward needs a matching forward: the latest, by this thread, on at least "
                "one sample, with no backward or change of weights since"
            )
        arrays = as_batches("dy", dy, self.output_shapes, backend)
        if arrays[0].shape[0] != pending.batch:
            raise ShapeError(
                f"dy: forward had {pending.batch} samples, but dy has {arrays[0].shape[0]}"
            )
        feeds = {
            f"dy{index}": backend.take(array, slice(None), self.parameters.dtype)
            for index, array in enumerate(arrays)
        }
        self._pending = None
        results = pending.runner.run(feeds, phase=1)
        pending.pool.append(pending.runner)
        shapes = enumerate(self.input_shapes)
        return [results[f"dx{at}"].reshape(-1, *shape) for at, shape in shapes]

    def _predict(self, feeds: dict[str, Any], count: int) -> list[Any]:
        results, outputs = self.run(count, lambda: self.lowering(count).predict(), feeds), []
        for name, shape in self._outputs:  # A comprehension's frame shows on one small image.
            outputs.append(results[name].reshape(shape))
        return outputs

    def _predict_in_chunks(self, arrays: Sequence[Any], count: int) -> list[Any]:
        starts = range(0, count, self.chunk)
        chunks = (slice(at, min(at + self.chunk, count)) for at in starts)
        parts = (self._predict(self.input_feeds(arrays, at), at.stop - at.start) for at in chunks)
        backend = self.parameters.backend
        if any(backend.adopt(array) is not None for array in arrays):
            return [backend.join(output) for output in zip(*parts, strict=True)]
        # Allocated first, so that a result too large for memory is refused at once.
        results = self._empty(count)
        for start, part in zip(starts, parts, strict=True):
            for result, values in zip(results, part, strict=True):
                result[start : start + len(values)] = values
        return results

    def _no_outputs(self, arrays: Sequence[Any]) -> list[Any]:
        """For a batch of no samples, on the device if an input is."""
        for array in arrays:
            if self.parameters.backend.adopt(array) is not None:
                with on_device_of(array):
                    nothing = array.astype(self.parameters.dtype)
                return [nothing.reshape(0, *shape) for shape in self.output_shapes]
        return self._empty(0)

    def _empty(self, count: int) -> list[Array]:
        try:
            return [
                np.empty((count, *shape), self.parameters.dtype) for shape in self.output_shapes
            ]
        except ValueError as error:  # More bytes than an address can count.
            raise MemoryError(str(error)) from None

    def _drop_pending(self) -> None:
        if self._pending is not None:
            self._pending.pool.append(self._pending.runner)
            self._pending = None
