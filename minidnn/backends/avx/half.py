"""float16 programs, which only pool: computed in float32 and rounded once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends import Runner, Timing
from minidnn.buffers import Buffer, Storage


def half_storages(program: ops.Program) -> set[Storage]:
    buffers = (buffer for op in program.ops for buffer in op.reads + op.writes)
    return {buffer.storage for buffer in buffers if buffer.dtype == np.float16}


class HalfRunner(Runner):
    def __init__(self, program: ops.Program, compile: Callable[[ops.Program], Runner]) -> None:
        wide = {item: replace(item, dtype=np.dtype(np.float32)) for item in half_storages(program)}

        def widened(buffer: Buffer) -> Buffer:
            return replace(buffer, storage=wide.get(buffer.storage, buffer.storage))

        self._names = {storage.name for storage in wide}
        self._inner = compile(
            program._replace(ops=[op.with_buffers(widened) for op in program.ops])
        )
        self.nbytes = self._inner.nbytes

    def run(self, feeds: Mapping[str, Any], phase: int = 0) -> dict[str, Any]:
        return self._cast(self._inner.run(self._cast(feeds, np.float32), phase), np.float16)

    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        return self._inner.profile(self._cast(feeds, np.float32))

    def _cast(self, arrays: Mapping[str, Any], dtype: type) -> dict[str, Any]:
        with np.errstate(over="ignore"):
            return {
                name: array.astype(dtype) if name in self._names else array
                for name, array in arrays.items()
            }
