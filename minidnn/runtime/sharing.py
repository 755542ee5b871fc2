"""Keeping a layer's weights equal in the networks that share it.

Each network has them in its own arenas, so its programs need know nothing of this. It publishes
what it changes, and fetches what others have published before it runs.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from minidnn.backends import State
from minidnn.buffers import Array, Buffer


class Store(Protocol):
    state: State

    def read(self, buffer: Buffer) -> Array: ...
    def write(self, buffer: Buffer, values: Array) -> None: ...


@dataclass
class Cell:
    """The latest values of one shared array. They are replaced, and never changed in place."""

    values: Array


class Links:
    """One network's shared arrays. Only `are_stale` may be called without its gate."""

    def __init__(self, store: Store) -> None:
        self._store: Store = weakref.proxy(store)  # It holds these links, through its gate.
        # Each array's cell, and what the cell held when this network last agreed with it.
        self._known: dict[Buffer, tuple[Cell, Array]] = {}
        self._version = -1  # Of the state that has been published.

    def cells(self, buffers: Sequence[Buffer]) -> list[Cell]:
        for buffer in buffers:
            if buffer not in self._known:
                values = self._store.read(buffer)
                self._known[buffer] = Cell(values), values
        return [self._known[buffer][0] for buffer in buffers]

    def join(self, buffers: Sequence[Buffer], cells: Sequence[Cell]) -> None:
        for buffer, cell in zip(buffers, cells, strict=True):
            self._take(buffer, cell)

    def are_stale(self) -> bool:
        return any(cell.values is not known for cell, known in list(self._known.values()))

    def fetch(self) -> None:
        self.publish()  # Ctrl-C may have cut the last one short.
        for buffer, (cell, known) in self._known.items():
            if cell.values is not known:
                self._take(buffer, cell)
        self._version = self._store.state.version

    def publish(self) -> None:
        if self._version != self._store.state.version:
            for buffer, (cell, known) in self._known.items():
                values = self._store.read(buffer)
                if not np.array_equal(values, known):
                    cell.values, self._known[buffer] = values, (cell, values)
            self._version = self._store.state.version

    def _take(self, buffer: Buffer, cell: Cell) -> None:
        values = cell.values
        self._store.write(buffer, values)
        self._known[buffer] = cell, values
