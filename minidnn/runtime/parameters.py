"""A network's weights, gradients and optimizer state, as flat arenas on its backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minidnn.backends import Backend, State
from minidnn.buffers import Array, Buffer
from minidnn.errors import DataError, ShapeError
from minidnn.graph.layer import Slot
from minidnn.runtime.arrays import as_array, enough_memory
from minidnn.runtime.locks import Gate
from minidnn.runtime.sharing import Cell, Links


class Parameters:
    """Layers refer to it, and it to no layer, so it is freed with the last of them."""

    def __init__(self, arenas: Mapping[str, Buffer], backend: Backend) -> None:
        self.arenas, self.dtype = arenas, arenas["weights"].dtype
        self.gate = Gate()
        # Whether a nested copy has been trained since; None once the user has been told.
        self.outdated: bool | None = False
        self.backend = backend
        self.state = self._allocate(backend)

    def move(self, backend: Backend) -> None:
        state = self._allocate(backend)
        for name, arena in self.arenas.items():
            values = self.read(arena)
            if values.view(np.uint8).any():  # Until they are written, zeros take no memory.
                backend.write(state.arenas[name], 0, values)
        state.version = self.state.version + 1
        self.backend, self.state = backend, state

    def read(self, buffer: Buffer) -> Array:
        arena = self.state.arenas[buffer.storage.name]
        values = self.backend.read(arena, buffer.offset, buffer.stop)
        return values.reshape(buffer.shape)

    def write(self, buffer: Buffer, values: Any) -> None:
        values = np.ascontiguousarray(np.broadcast_to(values, buffer.shape), buffer.dtype)
        self.backend.write(self.state.arenas[buffer.storage.name], buffer.offset, values.ravel())
        self.state.version += 1

    @enough_memory("a copy of the weights")
    def get(self, slots: Sequence[Slot]) -> list[Array]:
        return self.gate.read(lambda: [self.read(slot.buffer) for slot in slots])

    @enough_memory("a copy of the gradients")
    def gradients(self, slots: Sequence[Slot]) -> list[Array]:
        """Of those slots that hold no statistics."""
        arena = self.arenas["gradients"]
        trained = [buffer for _, buffer in slots if buffer.storage.name == "weights"]
        buffers = [arena.part(buffer.offset, buffer.shape) for buffer in trained]
        return self.gate.read(lambda: [self.read(buffer) for buffer in buffers])

    @enough_memory("the weights")
    def set(self, owner: str, slots: Sequence[Slot], arrays: Sequence[Any]) -> None:
        if not isinstance(arrays, list | tuple) or len(arrays) != len(slots):
            found = len(arrays) if isinstance(arrays, list | tuple) else type(arrays).__name__
            raise ShapeError(f"{owner}: expected a list of {len(slots)} arrays, got {found}")
        checked = [self._checked(*slot, array) for slot, array in zip(slots, arrays, strict=True)]

        def write_all() -> None:
            for slot, values in zip(slots, checked, strict=True):
                self.write(slot.buffer, values)
            if self.outdated:  # They may well be the copy's.
                self.outdated = False

        self.gate.write(write_all)

    def share(self, slots: Sequence[Slot], source: Parameters, originals: Sequence[Slot]) -> None:
        """From now on, these slots hold what the originals do, whichever network changes them."""

        def cells() -> list[Cell]:
            source.gate.links = source.gate.links or Links(source)
            return source.gate.links.cells([slot.buffer for slot in originals])

        self.gate.links = self.gate.links or Links(self)
        self.gate.links.join([slot.buffer for slot in slots], source.gate.write(cells))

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
