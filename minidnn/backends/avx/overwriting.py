"""Letting a chain write over samples that it has just finished with, which are still in cache."""

from __future__ import annotations

import math

from minidnn.backends.avx.schedule import Schedule
from minidnn.buffers import Space, Storage

Time = tuple[int, float]  # A stage, and a call of its chain.


def homes(schedule: Schedule) -> dict[Storage, Storage]:
    """For some storages, another of the same size whose memory they use."""
    first, last = _lives(schedule)
    found: dict[Storage, Storage] = {}
    for number, stage in enumerate(schedule.stages):
        # The operand of an elementwise call is made where its result will be.
        for at, call in reversed(list(enumerate(stage.chain))):
            if call.overwrites:
                x, y = call.fields[call.overwrites].storage, call.fields["y"].storage
                if x in schedule.local and last[x] == first.get(y) == (number, at):
                    found[x] = found.get(y, y)
                    first[found[x]] = first[x]
        # A result that outlasts the chain replaces an array that the chain was the last to read.
        kept = [x for x in stage.storages() if x in first and x not in schedule.local]
        ended = sorted((x for x in kept if last[x] < (number, math.inf)), key=first.__getitem__)
        for y in sorted((y for y in kept if first[y] >= (number, 0)), key=first.__getitem__):
            if fitting := [x for x in ended if last[x] < first[y] and x.nbytes == y.nbytes]:
                ended.remove(x := fitting[-1])
                found[y] = found.get(x, x)
    return {x: found.get(y, y) for x, y in found.items()}


def _lives(schedule: Schedule) -> tuple[dict[Storage, Time], dict[Storage, Time]]:
    """When each batched temporary is first and last used. Other calls last a whole stage."""
    first: dict[Storage, Time] = {}
    last: dict[Storage, Time] = {}
    for number, stage in enumerate(schedule.stages):
        for at, step in enumerate(stage.steps):
            early, late = (at, at) if at < len(stage.chain) else (-1, math.inf)
            for x in (buffer.storage for buffer in step.reads + step.writes):
                if x.batched and x.space is Space.TEMPORARY:
                    first[x] = min(first.get(x, (number, early)), (number, early))
                    last[x] = number, late
    return first, last
