"""Named memory: what ops read and write. A buffer describes memory and holds none."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


class Space(Enum):
    INPUT = "fed by name on each run, and never written"
    OUTPUT = "returned by name from the phase that writes it"
    STATE = "one of the network's flat arenas, by name"
    CONSTANT = "fixed when the program is built"
    TEMPORARY = "the backend's to place, reuse or fuse away"


@dataclass(eq=False)
class Storage:
    """A flat run of elements. If `batched`, every view of it has the batch as its first axis."""

    space: Space
    size: int
    dtype: np.dtype[Any]
    batched: bool = False
    name: str = ""
    data: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Buffer:
    """A row-major view of a storage. Only views of an arena cover less than all of it."""

    storage: Storage
    shape: Shape
    offset: int = 0

    @staticmethod
    def new(
        space: Space, shape: Shape, dtype: Any, *, batched: bool = False, name: str = ""
    ) -> Buffer:
        return Buffer(Storage(space, math.prod(shape), np.dtype(dtype), batched, name), shape)

    @staticmethod
    def constant(values: Array) -> Buffer:
        storage = Storage(Space.CONSTANT, values.size, values.dtype, data=values.ravel())
        return Buffer(storage, values.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.storage.dtype

    @property
    def batched(self) -> bool:
        return self.storage.batched

    @property
    def identity(self) -> tuple[Storage, int, int]:
        """Equal for two views of the same elements, whatever their shapes."""
        return self.storage, self.offset, self.size

    @property
    def stop(self) -> int:
        return self.offset + self.size

    def like(self, dtype: Any = None) -> Buffer:
        """A new temporary of this shape."""
        return Buffer.new(Space.TEMPORARY, self.shape, dtype or self.dtype, batched=self.batched)

    def reshape(self, *shape: int) -> Buffer:
        known = math.prod(length for length in shape if length != -1)
        shape = tuple(self.size // known if length == -1 else length for length in shape)
        assert math.prod(shape) == self.size, (self.shape, shape)
        return Buffer(self.storage, shape, self.offset)

    def part(self, start: int, shape: Shape) -> Buffer:
        return Buffer(self.storage, shape, self.offset + start)

    def view(self, flat: Any) -> Any:
        """This buffer's elements, given its storage as a flat array."""
        return flat[self.offset : self.stop].reshape(self.shape)


def broadcast_strides(shape: Shape) -> Shape:
    """Row-major, but 0 along the axes of length 1, which then repeat."""
    steps = zip(shape, row_major_strides(shape), strict=True)
    return tuple(stride if length > 1 else 0 for length, stride in steps)


def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
