"""What a case is written with: buffers that come with their values."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from minidnn.buffers import Array, Buffer, Shape, Space, Storage
from minidnn.ops import Op, Program

# NaN around every view of an arena shows a stray read in the results and a stray write in itself.
# An odd width leaves the views unaligned, as they are in a network.
GUARD_BAND = 19


class Case:
    """`describe(sketch, **settings)` adds the ops of one small program."""

    def __init__(
        self, name: str, describe: Callable[..., None], batch: int = 3, **settings: Any
    ) -> None:
        self.name = name
        self._describe = describe
        self._batch = batch
        self._settings = settings

    def __repr__(self) -> str:
        return f"Case({self.name!r})"

    def sketch(self, run: int = 0) -> Sketch:
        """The same program for every `run`, with other inputs and arenas."""
        sketch = Sketch(self._batch, np.random.default_rng([zlib.crc32(self.name.encode()), run]))
        self._describe(sketch, **self._settings)
        return sketch


class Sketch:
    """A program with its feeds and arenas. Shapes of batched buffers leave the batch out."""

    def __init__(self, batch: int, rng: np.random.Generator) -> None:
        self.batch = batch
        self.rng = rng
        self.ops: list[Op] = []
        self.feeds: dict[str, Array] = {}
        self.arenas: dict[str, Array] = {}
        self._storages: dict[str, Storage] = {}
        # Outputs whose values are known without the reference backend.
        self.expected: dict[str, Array] = {}
        # Unless this is set, a case whose right answer holds NaN or infinity is itself at fault.
        self.nonfinite = False
        # Cleared where the answer depends on the range of float32, which float64 would hide.
        self.widen = True
        # Set where an op only moves values, or picks among them.
        self.exact = False
        # Errors in values smaller than this count as if they had this size. Sums cancel, so the
        # default is the root mean square of the whole output.
        self.floor: float | None = None

    @property
    def program(self) -> Program:
        return Program(self.ops, self.batch)

    def add(self, *ops: Op) -> None:
        self.ops += ops

    def normal(self, *shape: int, dtype: Any = np.float32) -> Array:
        return np.asarray(self.rng.standard_normal(shape), dtype)

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def feed(self, name: str, values: Array, *, batched: bool = True) -> Buffer:
        self.feeds[name] = np.ascontiguousarray(values)
        return Buffer.new(Space.INPUT, values.shape, values.dtype, batched=batched, name=name)

    def input(self, name: str, shape: Shape, dtype: Any = np.float32) -> Buffer:
        return self.feed(name, self.normal(self.batch, *shape, dtype=dtype))

    def random(self) -> Buffer:
        return self.feed("random", self.rng.integers(2**32, size=2, dtype=np.uint32), batched=False)

    def output(
        self, name: str, shape: Shape, dtype: Any = np.float32, *, batched: bool = True
    ) -> Buffer:
        shape = (self.batch, *shape) if batched else shape
        return Buffer.new(Space.OUTPUT, shape, dtype, batched=batched, name=name)

    def temporary(self, shape: Shape, dtype: Any = np.float32, *, batched: bool = True) -> Buffer:
        shape = (self.batch, *shape) if batched else shape
        return Buffer.new(Space.TEMPORARY, shape, dtype, batched=batched)

    def state(self, arena: str, values: Array) -> Buffer:
        """A view of an arena, between guard bands."""
        band = np.full(GUARD_BAND, np.nan, values.dtype)
        before = self.arenas.get(arena, band)
        self.arenas[arena] = np.concatenate([before, values.ravel(), band])
        storage = self._storages.setdefault(arena, Storage(Space.STATE, 0, band.dtype, name=arena))
        storage.size = self.arenas[arena].size
        return Buffer(storage, values.shape, before.size)

    def weights(self, *shape: int) -> Buffer:
        return self.state("weights", self.normal(*shape) / math.sqrt(math.prod(shape[:-1])))

    def gradient(self, *shape: int) -> Buffer:
        return self.state("gradients", np.full(shape, np.nan, np.float32))

    def health(self, stopped: int = 0, overflowed: int = 0) -> Buffer:
        self.arenas["health"] = np.array([stopped, overflowed, 5], np.int32)
        return Buffer.new(Space.STATE, (3,), np.int32, name="health")
