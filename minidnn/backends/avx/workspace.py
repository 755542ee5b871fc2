"""The memory of one runner, and where each buffer lies in it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minidnn.backends import State
from minidnn.backends.avx.calls import Call, PerGroup
from minidnn.backends.avx.schedule import Schedule, Stage
from minidnn.backends.memory import ALIGNMENT, place
from minidnn.buffers import Array, Buffer, Space, Storage


class Address(NamedTuple):
    """The C struct Pointer, less its field. Base 0 is null, so its offsets are addresses."""

    base: int
    offset: int
    per_sample: int = 0
    per_group: int = 0
    per_thread: int = 0


def _allocate(nbytes: int) -> Array:
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def _poisoned(nbytes: int) -> Array:
    return np.full(nbytes, 0xFF, np.uint8)  # NaN, or -1.


class Workspace:
    """With `isolated`, for tests, each storage is its own allocation and starts as NaN."""

    def __init__(self, schedule: Schedule, state: State, threads: int, isolated: bool) -> None:
        self.schedule, self.threads = schedule, threads
        used = [stage.storages() for stage in schedule.stages]
        self.arrays: dict[Storage, Array] = {}
        self.bases: dict[Storage, int] = {}
        for storage in set().union(*used):
            if storage.space is Space.STATE:
                self.arrays[storage] = state.arenas[storage.name]
            elif storage.data is not None:
                self.arrays[storage] = storage.data
            elif storage.space is not Space.TEMPORARY:
                self.bases[storage] = 1 + len(self.bases)

        moments = [
            {item for item in storages - schedule.local if item.space is Space.TEMPORARY}
            for storages in used
        ]
        # What the setup stages make must outlast the run.
        kept = set().union(*moments[: schedule.setup_stages]) & set().union(
            *moments[schedule.setup_stages :]
        )
        offsets, size = place([kept, *moments, kept], lambda storage: storage.nbytes)
        block = _allocate(0 if isolated else size)
        for storage, offset in offsets.items():
            memory = (
                _poisoned(storage.nbytes) if isolated else block[offset : offset + storage.nbytes]
            )
            self.arrays[storage] = memory.view(storage.dtype)
        self._place_locals(isolated)

    def address(self, buffer: Buffer, call: Call) -> Address:
        storage, offset = buffer.storage, buffer.offset * buffer.dtype.itemsize
        if storage in self.schedule.local:
            memory, per_thread = self._locals[storage]
            return Address(0, memory.ctypes.data + offset, per_thread=per_thread)
        base = self.bases.get(storage, 0)
        offset += 0 if base else self.arrays[storage].ctypes.data
        per_sample = storage.nbytes // self.schedule.batch if storage.batched else 0
        own_copy = isinstance(storage, PerGroup) and buffer in call.writes
        return Address(base, offset, per_sample, buffer.nbytes * own_copy)

    def _place_locals(self, isolated: bool) -> None:
        sizes: dict[Storage, int] = {}
        offsets: dict[Storage, int] = {}
        per_thread = 0
        for stage in self.schedule.stages:
            moments = [
                {buffer.storage for buffer in call.reads + call.writes} & self.schedule.local
                for call in stage.calls
            ]
            sizes.update({item: self._local_bytes(item, stage) for item in set().union(*moments)})
            placed, size = place(moments, sizes.__getitem__)
            offsets.update(placed)
            per_thread = max(per_thread, size)
        block = _allocate(0 if isolated else per_thread * self.threads)
        self._locals = {
            storage: (_poisoned(size * self.threads), size)
            if isolated
            else (block[offsets[storage] :], per_thread)
            for storage, size in sizes.items()
        }

    def _local_bytes(self, storage: Storage, stage: Stage) -> int:
        if storage.batched:
            return storage.nbytes // self.schedule.batch * stage.pass_size
        return storage.nbytes
