"""What a backend provides. See docs/backends.md."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidnn.buffers import Array
from minidnn.ops import Program


class State:
    """A network's flat arenas by name, in a backend's memory. An arena is never replaced."""

    def __init__(self, arenas: dict[str, Any]) -> None:
        self.arenas = arenas
        # Grows whenever weights or statistics change, so a runner can cache what it derives.
        self.version = 0


class Timing(NamedTuple):
    layer: str
    kernel: str
    seconds: float


class Runner(ABC):
    """A compiled program with its own workspace. One thread uses it at a time."""

    @abstractmethod
    def run(self, feeds: Mapping[str, Any], phase: int = 0) -> dict[str, Any]:
        """Run one phase, and return its outputs as new arrays with the buffers' elements.

        A feed is a C-contiguous NumPy array of its buffer's type and size, or what
        `Backend.take` returned. Feeds that the phase does not read are ignored.
        """

    @abstractmethod
    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        """Run phase 0, timing each kernel."""


class Backend(ABC):
    """Compiles programs. The defaults suit a backend that computes in host memory."""

    name: str
    network_dtypes: tuple[str, ...] = ("float32",)
    # If set, `run` may return before its work is done, so training reads arenas seldom.
    asynchronous = False

    @abstractmethod
    def compile(self, program: Program, state: State) -> Runner: ...

    def describe(self) -> str:
        """A few words on the hardware or library in use."""
        return self.name

    def zeros(self, size: int, dtype: np.dtype[Any]) -> Any:
        """A new arena."""
        return np.zeros(size, dtype)

    def read(self, arena: Any, start: int = 0, stop: int | None = None) -> Array:
        """A copy of part of an arena, once all earlier work is done."""
        return np.array(arena[start:stop])

    def write(self, arena: Any, start: int, values: Array) -> None:
        arena[start : start + values.size] = values.ravel()

    def stage(self, samples: Any) -> Any:
        """Prepare a data set for many calls of `take`, say by moving it to a device."""
        return samples

    def adopt(self, array: Any) -> Any | None:
        """`array` as a source for `take` if it is on this backend's device, else None.

        The result has `shape`, `ndim` and `dtype`. A run fed from it answers on the device.
        """
        return None

    def take(self, samples: Any, rows: slice | Array, dtype: np.dtype[Any]) -> Any:
        """A feed: some rows of an array-like, or of what `stage` or `adopt` returned."""
        feed = np.ascontiguousarray(samples[rows], dtype)
        return feed if feed.flags.aligned else feed.copy()

    def join(self, parts: Sequence[Any]) -> Any:
        """Outputs of several runs, joined along the batch axis."""
        return np.concatenate(parts)
