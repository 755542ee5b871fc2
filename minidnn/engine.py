"""Running a network's programs on its backend, with a bounded cache of compiled ones."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.arrays import as_batches
from minidnn.backends import Backend, Runner
from minidnn.backends.registry import get_backend
from minidnn.buffers import Array, Shape
from minidnn.compiler.lowering import Lowering
from minidnn.compiler.pinning import pin
from minidnn.errors import OutOfMemoryError, ShapeError, StateError
from minidnn.parameters import Parameters
from minidnn.topology import Topology

CACHED_PROGRAMS = 8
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
    sums: list[float] = field(default_factory=list)  # and these running sums for its logs.

    def restart_epoch(self) -> None:
        self.batch, self.layout, self.sums = 0, [], []

    def random(self, first_sample: int = 0) -> Array:
        """The `random` feed: SplitMix64 of the seed and the counter."""
        mask = 2**64 - 1
        bits = (self.seed * 0xD1342543DE82EF95 + (self.draws + 1) * 0x9E3779B97F4A7C15) & mask
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & mask
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & mask
        return np.array([bits >> 32, first_sample], np.uint32)


@contextlib.contextmanager
def enough_memory(what: str) -> Iterator[None]:
    """Says what ran out of memory. Works as a decorator."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(
            f"not enough memory for {what} ({str(error) or 'an allocation failed'}): "
            "use fewer samples at once, smaller inputs or a smaller network"
        ) from None


class _Pending(NamedTuple):
    """A forward pass that `backward` can continue."""

    key: Hashable
    runner: Runner
    batch: int
    version: int
    thread: int


class Engine:
    def __init__(self, topology: Topology, parameters: Parameters, cursor: Cursor) -> None:
        self.topology, self.parameters, self.cursor = topology, parameters, cursor
        self.input_shapes = [topology.outer_shape(tensor) for tensor in topology.inputs]
        self.output_shapes = [topology.outer_shape(tensor) for tensor in topology.outputs]
        self.input_names = [f"x{index}" for index in range(len(topology.inputs))]
        largest = max(math.prod(tensor.shape) for tensor in (*topology.inputs, *topology.nodes))
        self.chunk = min(max(CHUNK_ELEMENTS // largest, 1), CHUNK_SAMPLES)
        self._pinned = {
            topology.names[layer]: get_backend(layer.backend, parameters.dtype.name)
            for layer in topology.layers
            if layer.backend is not None
        }
        self._idle: dict[Hashable, list[Runner]] = {}
        self._pending: _Pending | None = None

    @enough_memory("the weights")
    def move(self, backend: Backend) -> None:
        self.parameters.move(backend)
        self._idle.clear()
        self._pending = None

    def lowering(self, batch: int, training: bool = False) -> Lowering:
        return Lowering(self.topology, self.parameters, batch, training)

    def trainable_flags(self) -> tuple[bool, ...]:
        return tuple([layer.trainable for layer in self.topology.layers])

    def compile(self, program: ops.Program) -> Runner:
        backend = self.parameters.backend
        pinned = {name: other for name, other in self._pinned.items() if other is not backend}
        return backend.compile(pin(program, pinned), self.parameters.state)

    def run(
        self, key: Hashable, build: Callable[[], ops.Program], feeds: dict[str, Any]
    ) -> dict[str, Any]:
        """Run the program that `key` identifies. Concurrent calls each get their own runner."""
        runner, results = self._start(key, build, feeds)
        self._give_back(key, runner)
        return results

    def input_feeds(self, arrays: Sequence[Any], rows: slice | Array) -> dict[str, Any]:
        take, dtype = self.parameters.backend.take, self.parameters.dtype
        return {name: take(arrays[at], rows, dtype) for at, name in enumerate(self.input_names)}

    def predict(self, x: Any) -> list[Any]:
        # No context managers here: they would take as long as a small network does.
        gate, ticket = self.parameters.gate, object()
        try:
            gate.enter(ticket)
            arrays = as_batches("x", x, self.input_shapes, self.parameters.backend)
            count = arrays[0].shape[0]
            if 0 < count <= self.chunk:
                return self._predict(arrays, 0, count)
            return self._predict_in_chunks(arrays, count) if count else self._empty()
        except MemoryError:
            with enough_memory("predict"):
                raise
        finally:
            gate.leave(ticket)

    @enough_memory("forward")
    def forward(self, x: Any, training: bool) -> list[Any]:
        with self.parameters.gate.writing():
            arrays = as_batches("x", x, self.input_shapes, self.parameters.backend)
            count, state = arrays[0].shape[0], self.parameters.state
            self._drop_pending()
            if count == 0:
                return self._empty()
            feeds = self.input_feeds(arrays, slice(None))
            if training:
                feeds["random"] = self.cursor.random()
            key = ("forward", count, training, self.trainable_flags())
            runner, results = self._start(
                key, lambda: self.lowering(count, training).forward_backward(), feeds
            )
            if training:
                self.cursor.draws += 1
                state.version += 1
            self._pending = _Pending(key, runner, count, state.version, threading.get_ident())
            return _shaped(results, "y", count, self.output_shapes)

    @enough_memory("backward")
    def backward(self, dy: Any) -> list[Any]:
        with self.parameters.gate.writing():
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
            self._give_back(pending.key, pending.runner)
            return _shaped(results, "dx", pending.batch, self.input_shapes)

    def _predict(self, arrays: Sequence[Any], start: int, count: int) -> list[Any]:
        feeds = self.input_feeds(arrays, slice(start, start + count))
        results = self.run(count, lambda: self.lowering(count).predict(), feeds)
        return _shaped(results, "y", count, self.output_shapes)

    def _predict_in_chunks(self, arrays: Sequence[Any], count: int) -> list[Any]:
        starts = range(0, count, self.chunk)
        parts = (self._predict(arrays, at, min(self.chunk, count - at)) for at in starts)
        backend = self.parameters.backend
        if any(backend.adopt(array) is not None for array in arrays):
            return [backend.join(output) for output in zip(*parts, strict=True)]
        # Allocated first, so that a result too large for memory is refused at once.
        results = self._empty(count)
        for start, part in zip(starts, parts, strict=True):
            for result, values in zip(results, part, strict=True):
                result[start : start + len(values)] = values
        return results

    def _empty(self, count: int = 0) -> list[Array]:
        try:
            return [
                np.empty((count, *shape), self.parameters.dtype) for shape in self.output_shapes
            ]
        except ValueError as error:  # More bytes than an address can count.
            raise MemoryError(str(error)) from None

    def _drop_pending(self) -> None:
        if self._pending is not None:
            self._give_back(self._pending.key, self._pending.runner)
            self._pending = None

    def _start(
        self, key: Hashable, build: Callable[[], ops.Program], feeds: dict[str, Any]
    ) -> tuple[Runner, dict[str, Any]]:
        try:
            runner = self._idle[key].pop()
        except LookupError:
            runner = None
        runner = runner or self._compile_making_room(build())
        return runner, runner.run(feeds)

    def _compile_making_room(self, program: ops.Program) -> Runner:
        with contextlib.suppress(MemoryError):
            return self.compile(program)
        self._idle.clear()
        return self.compile(program)

    def _give_back(self, key: Hashable, runner: Runner) -> None:
        # Taken out and put back, which keeps the least recently used in front.
        runners = self._idle.pop(key, None) or []
        runners.append(runner)
        self._idle[key] = runners
        if len(self._idle) > CACHED_PROGRAMS:
            for oldest in list(self._idle.copy())[:-CACHED_PROGRAMS]:
                self._idle.pop(oldest, None)


def _shaped(results: dict[str, Any], prefix: str, count: int, shapes: Sequence[Shape]) -> list[Any]:
    return [results[f"{prefix}{at}"].reshape(count, *shape) for at, shape in enumerate(shapes)]
