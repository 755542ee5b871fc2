"""A network's compiled programs, in a cache that is bounded in bytes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from minidnn import ops
from minidnn.backends import Runner, State
from minidnn.buffers import Space

# The cache holds this much, or if that is more, this many times its largest runner: an epoch with
# validation goes round four programs, and must not compile them again.
CACHED_BYTES, CACHED_LARGEST = 64 << 20, 4
OP_BYTES = 8 << 10  # What the objects that describe one compiled op take, roughly.
Key = int | tuple[Any, ...]  # Identifies a program.


class Pool(list[Runner]):
    """The idle runners of one program. Concurrent calls each take their own."""

    last_used = 0
    runner_bytes = 0


class Programs:
    """Needs no lock: at worst, threads that collide compile a program once more."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._pools: dict[Key, Pool] = {}
        self._clock = itertools.count(1)

    def borrow(
        self, key: Key, build: Callable[[], ops.Program], compile: Callable[[ops.Program], Runner]
    ) -> tuple[Pool, Runner]:
        """A runner of the program that `key` identifies, and the pool to return it to."""
        pool = self._pools.get(key)
        if pool is None:
            pool = self._pools.setdefault(key, Pool())
        pool.last_used = next(self._clock)
        try:
            return pool, pool.pop()
        except IndexError:
            pass
        program, runner = build(), None
        with contextlib.suppress(MemoryError):
            runner = compile(program)
        if runner is None:  # Other programs' memory may be in the way.
            self.clear()
            self._pools[key] = pool
            runner = compile(program)
        pool.runner_bytes = OP_BYTES * len(program.ops)
        pool.runner_bytes += _buffer_bytes(program) if runner.nbytes is None else runner.nbytes
        self._trim()
        return pool, runner

    def clear(self) -> None:
        self._pools = {}
        self._state.spare.clear()

    def _trim(self) -> None:
        """Drop the programs that were used longest ago, and the workspaces that they enlarged."""
        pools = sorted(self._pools.copy().items(), key=lambda item: -item[1].last_used)
        largest = max((pool.runner_bytes for _, pool in pools), default=0)
        room = max(CACHED_BYTES, CACHED_LARGEST * largest)
        for key, pool in pools:
            room -= pool.runner_bytes * max(len(pool), 1)
            if room < 0:
                self._pools.pop(key, None)
                self._state.spare.clear()


def _buffer_bytes(program: ops.Program) -> int:
    storages = {buffer.storage for op in program.ops for buffer in op.reads + op.writes}
    return sum(storage.nbytes for storage in storages if storage.space is not Space.STATE)
