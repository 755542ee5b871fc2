"""Placing temporaries in one workspace, reusing the memory of those that are dead."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from minidnn.buffers import Storage

ALIGNMENT = 256


def place(
    steps: Sequence[Iterable[Storage]], nbytes: Callable[[Storage], int]
) -> tuple[dict[Storage, int], int]:
    """Byte offsets and the total size, given the storages in use at each step, in order.

    A storage lives from its first step to its last, and shares no memory while it lives.
    The largest choose first, and each takes the lowest gap that fits.
    """
    lives: dict[Storage, tuple[int, int]] = {}
    for step, storages in enumerate(steps):
        for storage in storages:
            lives[storage] = (lives.get(storage, (step,))[0], step)
    sizes = {storage: -(-nbytes(storage) // ALIGNMENT) * ALIGNMENT for storage in lives}

    # For each period, the bytes that are taken throughout it, and at some time in it.
    throughout: dict[int, list[int]] = defaultdict(list)
    sometime: dict[int, list[int]] = defaultdict(list)
    offsets: dict[Storage, int] = {}
    # Among equals the long-lived go first, so that a gap is found in few leaps.
    order = {item: (-sizes[item], born - dies, born) for item, (born, dies) in lives.items()}
    for storage in sorted(order, key=order.__getitem__):
        own, enclosing = _periods(*lives[storage], len(steps))
        taken = [sometime[period] for period in own] + [throughout[period] for period in enclosing]
        offsets[storage] = start = _lowest_gap(taken, sizes[storage])
        for edges in [throughout[at] for at in own] + [sometime[at] for at in own | enclosing]:
            _take(edges, start, start + sizes[storage])
    return offsets, max((offsets[item] + sizes[item] for item in lives), default=0)


def _periods(first: int, last: int, steps: int) -> tuple[set[int], set[int]]:
    """The few periods that make up a life, and those that enclose either of its ends.

    Periods are the nodes of a segment tree: period n consists of periods 2n and 2n + 1.
    """
    own, start, stop = set(), steps + first, steps + last + 1
    while start < stop:
        if start % 2:
            own.add(start)
        if stop % 2:
            own.add(stop - 1)
        start, stop = (start + 1) // 2, stop // 2
    ends = (steps + first, steps + last)
    return own, {end >> up for end in ends for up in range(1, end.bit_length())}


def _lowest_gap(taken: list[list[int]], size: int) -> int:
    offset, tried = 0, None
    while offset != tried:
        tried = offset
        for edges in taken:
            if before := bisect_left(edges, offset + size):
                offset = max(offset, edges[(before - 1) | 1])  # Past the last span begun by then.
    return offset


def _take(edges: list[int], start: int, stop: int) -> None:
    """Add a span to a sorted list of starts and stops in turn, merging spans that touch."""
    low, high = bisect_left(edges, start), bisect_right(edges, stop)
    edges[low:high] = [edge for edge, at in ((start, low), (stop, high)) if at % 2 == 0]
