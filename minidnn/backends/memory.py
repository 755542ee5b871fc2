"""Placing temporaries in one workspace, reusing the memory of those that are dead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from minidnn.buffers import Storage

ALIGNMENT = 256


def place(
    moments: Sequence[Iterable[Storage]], nbytes: Callable[[Storage], int]
) -> tuple[dict[Storage, int], int]:
    """Byte offsets and the total size, given the storages in use at each moment, in order.

    A storage lives from its first moment to its last, and shares no memory while it lives.
    """
    lives: dict[Storage, tuple[int, int]] = {}
    for moment, storages in enumerate(moments):
        for storage in storages:
            lives[storage] = (lives.get(storage, (moment,))[0], moment)

    offsets: dict[Storage, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for storage in sorted(lives, key=nbytes, reverse=True):
        born, dies = lives[storage]
        size = -(-nbytes(storage) // ALIGNMENT) * ALIGNMENT
        offset = 0
        for start, stop, first, last in sorted(placed):
            if first <= dies and born <= last:
                if offset + size <= start:
                    break
                offset = max(offset, stop)
        offsets[storage] = offset
        placed.append((offset, offset + size, born, dies))
    return offsets, max((stop for _, stop, _, _ in placed), default=0)
