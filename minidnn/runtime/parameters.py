"""A network's weights, gradients and optimizer state, as flat arenas on its backend."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minidnn.backends import Backend, State
from minidnn.buffers import Array, Buffer, Space
from minidnn.errors import DataError, ShapeError
from minidnn.layers.base import Layer, Weight
from minidnn.runtime.arrays import as_array, enough_memory
from minidnn.runtime.locks import Gate

# "gradients", "first" and "second" (the optimizer's moments) are laid out like "weights".
MOMENTS = ("first", "second")


class Parameters:
    def __init__(
        self, weights: Mapping[Layer, list[Weight]], outputs: int, dtype: str, backend: Backend
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.specs = weights
        self.gate = Gate()
        sizes = {"weights": 0, "statistics": 0}
        places: dict[Layer, list[tuple[str, int, Weight]]] = {layer: [] for layer in weights}
        for layer, specs in weights.items():
            for spec in specs:
                arena = "statistics" if spec.is_statistic else "weights"
                places[layer].append((arena, sizes[arena], spec))
                sizes[arena] += math.prod(spec.shape)

        sizes.update(dict.fromkeys(("gradients", *MOMENTS), sizes["weights"]))
        kinds: dict[str, tuple[int, Any]] = {name: (size, dtype) for name, size in sizes.items()}
        kinds.update(health=(3, np.int32), totals=(2 * outputs, np.float64))
        self.arenas = {
            name: Buffer.new(Space.STATE, (size,), kind, name=name)
            for name, (size, kind) in kinds.items()
        }
        self.buffers = {
            layer: [self.arenas[arena].part(start, spec.shape) for arena, start, spec in found]
            for layer, found in places.items()
        }
        self.backend = backend
        self.state = self._allocate(backend)

    def move(self, backend: Backend) -> None:
        state = self._allocate(backend)
        for name, arena in self.arenas.items():
            backend.write(state.arenas[name], 0, self.read(arena))
        self.backend, self.state = backend, state

    def read(self, buffer: Buffer) -> Array:
        arena = self.state.arenas[buffer.storage.name]
        values = self.backend.read(arena, buffer.offset, buffer.offset + buffer.size)
        return values.reshape(buffer.shape)

    def write(self, buffer: Buffer, values: Any) -> None:
        values = np.ascontiguousarray(np.broadcast_to(values, buffer.shape), buffer.dtype)
        self.backend.write(self.state.arenas[buffer.storage.name], buffer.offset, values.ravel())
        self.state.version += 1

    def trainable(self, layers: Iterable[Layer]) -> list[Buffer]:
        buffers = (buffer for layer in layers if layer.trainable for buffer in self.buffers[layer])
        return [buffer for buffer in buffers if buffer.storage.name == "weights"]

    def beside(self, arena: str, weights: Buffer) -> Buffer:
        """The part of another arena that belongs to these weights."""
        return self.arenas[arena].part(weights.offset, weights.shape)

    @enough_memory("a copy of the weights")
    def get(self, layers: Sequence[Layer]) -> list[Array]:
        buffers = [buffer for layer in layers for buffer in self.buffers[layer]]
        return self.gate.read(lambda: [self.read(buffer) for buffer in buffers])

    @enough_memory("a copy of the gradients")
    def gradients(self, layers: Sequence[Layer]) -> list[Array]:
        buffers = [self.beside("gradients", weights) for weights in self.trainable(layers)]
        return self.gate.read(lambda: [self.read(buffer) for buffer in buffers])

    @enough_memory("the weights")
    def set(self, owner: str, layers: Sequence[Layer], arrays: Sequence[Any]) -> None:
        labels = [f"{layer._label} {spec.name}" for layer in layers for spec in self.specs[layer]]
        buffers = [buffer for layer in layers for buffer in self.buffers[layer]]
        if not isinstance(arrays, list | tuple) or len(arrays) != len(buffers):
            found = len(arrays) if isinstance(arrays, list | tuple) else type(arrays).__name__
            raise ShapeError(f"{owner}: expected a list of {len(buffers)} arrays, got {found}")
        checked = list(map(self._checked, labels, buffers, arrays))

        def write_all() -> None:
            for buffer, values in zip(buffers, checked, strict=True):
                self.write(buffer, values)

        self.gate.write(write_all)

    def _checked(self, label: str, buffer: Buffer, given: Any) -> Array:
        with np.errstate(over="ignore"):
            values = np.asarray(as_array(label, given), self.dtype)
        if values.shape != buffer.shape:
            raise ShapeError(f"{label}: expected shape {buffer.shape}, got {values.shape}")
        if not np.isfinite(values).all():
            raise DataError(f"{label}: expected finite {self.dtype} values, got NaN or infinity")
        if label.endswith("running variance") and (values < 0).any():
            raise DataError(f"{label}: expected no negative values, got {values.min()}")
        return values

    def _allocate(self, backend: Backend) -> State:
        arenas = self.arenas.items()
        return State({name: backend.zeros(arena.size, arena.dtype) for name, arena in arenas})
