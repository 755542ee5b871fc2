"""Where each buffer of a runner lies, and which memory it shares with the network's others.

Setup calls make the same things, such as packed weights, in any program that has them, so the
network holds each once. All other temporaries lie in a block that is borrowed for a run.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidnn.backends import State
from minidnn.backends.avx.calls import Call, PerGroup
from minidnn.backends.avx.overwriting import homes
from minidnn.backends.avx.schedule import Schedule, Stage
from minidnn.backends.memory import ALIGNMENT, place
from minidnn.buffers import Array, Buffer, Space, Storage

# The first of a plan's bases. NULL's offsets are addresses. Feeds and outputs follow.
NULL, BLOCK = 0, 1


class Address(NamedTuple):
    """The C struct Pointer, less its field."""

    base: int
    offset: int
    per_sample: int = 0
    per_group: int = 0
    per_thread: int = 0


@dataclass(eq=False)
class Derived:
    """What one setup call writes, and the version of the state that it last ran on."""

    arrays: list[Array]
    version: int = -1


def allocate(nbytes: int) -> Array:
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def _poisoned(nbytes: int) -> Array:
    return np.full(nbytes, 0xFF, np.uint8)  # NaN, or -1.


def _key(value: Any, origins: Mapping[Storage, Hashable]) -> Hashable:
    """A call's fields, with each buffer known by its arena, its values or the call that made it."""
    if isinstance(value, Buffer):
        storage = value.storage
        name = storage.name if storage.data is None else storage.data.tobytes()
        return origins.get(storage, name), value.offset, value.size, value.dtype
    if isinstance(value, dict):
        return tuple((name, _key(item, origins)) for name, item in value.items())
    return tuple(value) if isinstance(value, list) else value


class Workspace:
    """With `isolated`, for tests, each storage is its own allocation and starts as NaN."""

    def __init__(self, schedule: Schedule, state: State, isolated: bool) -> None:
        self.schedule, self.threads, self.isolated = schedule, schedule.threads, isolated
        # Each storage has an array, a base of its own, or an offset in the block.
        self.arrays: dict[Storage, Array] = {}
        self.bases: dict[Storage, int] = {}
        with state.lock():
            self.derived = self._share_setup(state)

        self.homes = {} if isolated else homes(schedule)
        steps = []
        for storages in map(Stage.storages, schedule.stages):
            for storage in storages:
                if storage.space is Space.STATE:
                    self.arrays[storage] = state.arenas[storage.name]
                elif storage.data is not None:
                    self.arrays[storage] = storage.data
                elif storage.space is not Space.TEMPORARY:
                    self.bases.setdefault(storage, BLOCK + 1 + len(self.bases))
            temporaries = [self._home(item) for item in storages if item.space is Space.TEMPORARY]
            steps.append({item for item in temporaries if item not in self.arrays} - schedule.local)
        self.offsets, self.block_bytes = place(steps, lambda storage: storage.nbytes)
        if isolated:
            self.arrays |= {item: _poisoned(item.nbytes).view(item.dtype) for item in self.offsets}
        self._place_locals()

    def address(self, buffer: Buffer, call: Call) -> Address:
        storage = self._home(buffer.storage)
        if storage in self.arrays:
            base, offset = NULL, self.arrays[storage].ctypes.data
        else:
            base, offset = self.bases.get(storage, BLOCK), self.offsets.get(storage, 0)
        offset += buffer.offset * buffer.dtype.itemsize
        if storage in self._per_thread:
            return Address(base, offset, per_thread=self._per_thread[storage])
        per_sample = storage.nbytes // self.schedule.batch if storage.batched else 0
        own_copy = isinstance(storage, PerGroup) and buffer in call.writes
        return Address(base, offset, per_sample, buffer.nbytes if own_copy else 0)

    def array(self, buffer: Buffer, block: Array, named: Mapping[str, Array]) -> Any:
        """A buffer as Python sees it, in a run with this block and these feeds and outputs."""
        storage = self._home(buffer.storage)
        if storage in self.arrays:
            return buffer.view(self.arrays[storage])
        if storage in self.bases:
            return buffer.view(named[storage.name].reshape(-1))
        return buffer.view(block[self.offsets[storage] :][: storage.nbytes].view(buffer.dtype))

    def _home(self, storage: Storage) -> Storage:
        return self.homes.get(storage, storage)

    def _share_setup(self, state: State) -> list[Derived]:
        """Calls that differ in nothing but where they write are the same call."""
        found: list[Derived] = []
        origins: dict[Storage, Hashable] = {}
        new = _poisoned if self.isolated else allocate
        for call in self.schedule.setup:
            written = [buffer.storage for buffer in call.writes]
            same = self.schedule.tuning, call.kernel, _key(call.fields, origins)
            if (derived := state.derived.get(same)) is None:
                derived = Derived([new(item.nbytes).view(item.dtype) for item in written])
                state.derived[same] = derived
            self.arrays.update(zip(written, derived.arrays, strict=True))
            origins.update({storage: (derived, at) for at, storage in enumerate(written)})
            found.append(derived)
        return found

    def _place_locals(self) -> None:
        """After the rest of the block comes a part for each thread, which every stage reuses."""
        sizes: dict[Storage, int] = {}
        local, batch, per_thread = self.schedule.local, self.schedule.batch, 0
        for stage in self.schedule.stages:
            steps = [
                {self._home(item.storage) for item in call.buffers} & local for call in stage.calls
            ]
            for item in set().union(*steps):
                sizes[item] = (
                    item.nbytes // batch * stage.pass_size if item.batched else item.nbytes
                )
            placed, size = place(steps, sizes.__getitem__)
            self.offsets.update({item: self.block_bytes + at for item, at in placed.items()})
            per_thread = max(per_thread, size)
        if self.isolated:
            self.arrays |= {item: _poisoned(size * self.threads) for item, size in sizes.items()}
            self._per_thread, self.block_bytes = sizes, 0
        else:
            self._per_thread = dict.fromkeys(sizes, per_thread)
            self.block_bytes += per_thread * self.threads
