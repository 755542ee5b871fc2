"""Places the temporaries of a list of calls in one arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minidnn.buffers import Space, Storage
from minidnn.interop.c.calls import Call


class Plan(NamedTuple):
    offsets: dict[Storage, int]  # In bytes.
    size: int


@dataclass(eq=False)
class _Block:
    """Memory that is in use from one call to another, by temporaries that replace each other."""

    size: int
    first: int
    last: int
    leads: dict[_Block, int] = field(default_factory=dict)  # As in `Call`.


def plan(calls: Sequence[Call], alignment: int) -> Plan:
    """The smallest of a few greedy plans. Every offset is a multiple of `alignment`."""
    homes = _blocks(calls, alignment)
    blocks = list(dict.fromkeys(homes.values()))
    # Last first suits a chain of results that each start before their operand.
    orders = [blocks, blocks[::-1]]
    orders += [sorted(order, key=lambda block: -block.size) for order in orders]

    def size(starts: dict[_Block, int]) -> int:
        return max((start + block.size for block, start in starts.items()), default=0)

    best = min(map(_placed, orders), key=size)
    return Plan({storage: best[block] for storage, block in homes.items()}, size(best))


def _blocks(calls: Sequence[Call], alignment: int) -> dict[Storage, _Block]:
    def rounded(size: int) -> int:
        return -(-size // alignment) * alignment

    last = {x.storage: time for time, call in enumerate(calls) for x in call.buffers.values()}
    homes: dict[Storage, _Block] = {}
    for time, call in enumerate(calls):
        used = [x.storage for x in call.buffers.values()]
        # One that is read in two ways may be overwritten while the other still needs it.
        ending = {x for x in used if x in homes and last[x] == time and used.count(x) == 1}
        for index, y in enumerate(buffer.storage for buffer in call.writes.values()):
            if y.space is not Space.TEMPORARY or y in homes:
                continue
            free = ending if index == 0 else set()
            block = _Block(0, time, time)
            block.leads = {
                homes[x.storage]: rounded(n) for x, n in call.leads.items() if x.storage in free
            }
            homes[y] = block = next(
                (homes[x.storage] for x in call.in_place if x.storage in free), block
            )
            block.size, block.last = max(block.size, rounded(y.nbytes)), last[y]
    return homes


def _placed(blocks: Sequence[_Block]) -> dict[_Block, int]:
    """Each in turn goes as low as those before it allow."""
    starts: dict[_Block, int] = {}
    for block in blocks:
        barred = sorted(
            (at - _room(block, other), at + _room(other, block))
            for other, at in starts.items()
            if other.first <= block.last and block.first <= other.last
        )
        start = 0
        for low, high in barred:
            if low < start < high:
                start = high
        starts[block] = start
    return starts


def _room(lower: _Block, upper: _Block) -> int:
    """How far after `lower` the other may start, while both are in use."""
    return min(lower.leads.get(upper, lower.size), lower.size)
