"""Arranging calls into stages of independent tasks.

Calls that treat samples separately form a chain, and one task takes a few samples through the
whole chain while they are in cache. Only a sum over the batch, as in batch norm, ends a chain.
Nothing here depends on the thread count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from minidnn import ops
from minidnn.backends.avx.calls import GROUPS, Call, PerThread, Step, divide_up, group_size
from minidnn.buffers import Buffer, Space, Storage

# Work is shared out in pieces of at least this many cycles.
PART_CYCLES = 25_000
# What it costs, per byte, when a sample's values cross from one core's cache to another's.
CROSSING_CYCLES = 0.6
# A lone sample's calls are halved from this cost on. Its bytes count towards it, because halves
# stay in their cores' caches from call to call, and an uncut call would have to fetch one.
HALVED_CYCLES, CYCLES_PER_BYTE = 12_000, 0.15
# The activations that a task keeps in flight should fit in the second-level cache.
PASS_BYTES = 256 << 10


class Task(NamedTuple):
    """The C struct, with `first_call` counted within the stage."""

    first_call: int
    calls: int
    group: int
    first_sample: int
    samples: int
    pass_size: int
    part: int
    parts: int


@dataclass
class Stage:
    """Either Python's turn (`host`), or a chain and other calls that need nothing of each other."""

    chain: list[Call] = field(default_factory=list)
    others: list[Call] = field(default_factory=list)
    host: ops.Host | ops.Pause | None = None
    pass_size: int = 1

    @property
    def calls(self) -> list[Call]:
        return self.chain + self.others

    def storages(self) -> set[Storage]:
        steps: list[Step] = [*self.calls, *filter(None, [self.host])]
        return {buffer.storage for step in steps for buffer in step.reads + step.writes}


class Schedule:
    def __init__(self, steps: Sequence[Step], batch: int) -> None:
        self.batch = batch
        setup, rest = _split_setup(steps)
        self.stages = self._arrange(setup)
        # These stages derive things from the weights alone, so they run only when those change.
        self.setup_stages = len(self.stages)
        self.stages += self._arrange(rest)
        self._recompute_cheap_values()
        self.local = self._local_storages()
        for stage in self.stages:
            stage.pass_size = self._pass_size(stage)

    def tasks(self, stage: Stage) -> Iterator[Task]:
        size = group_size(self.batch)
        starts = range(0, self.batch, size)
        groups = [
            (group, start, min(size, self.batch - start)) for group, start in enumerate(starts)
        ]
        if stage.chain:
            yield from (
                Task(0, len(stage.chain), *group, stage.pass_size, 0, 1) for group in groups
            )
        for index, call in enumerate(stage.others, len(stage.chain)):
            everything = [(0, 0, self.batch if _is_batched(call) else 1)]
            parts = self._parts(call)
            for group in groups if _is_grouped(call) else everything:
                yield from (Task(index, 1, *group, group[2], part, parts) for part in range(parts))

    def is_worth_sharing(self, stage: Stage) -> bool:
        is_cut = any(self._parts(call) > 1 for call in stage.others)
        return is_cut or sum(map(self._cycles, stage.calls)) >= 2 * PART_CYCLES

    def _cycles(self, call: Call) -> float:
        return call.cycles * (self.batch if _is_batched(call) else 1)

    def _parts(self, call: Call) -> int:
        if not _is_grouped(call):
            return max(int(min(self._cycles(call) // PART_CYCLES, call.parts, GROUPS)), 1)
        buffers = call.reads + call.writes
        if self.batch == 1:
            touched = sum(item.nbytes for item in buffers if item.batched or _is_weights(item))
            cost = call.cycles + CYCLES_PER_BYTE * touched
            wanted = max(cost // PART_CYCLES, 2 * (cost >= HALVED_CYCLES))
        else:
            # Cutting samples apart ends a chain, which only a very small batch makes up for.
            moved = sum(item.storage.nbytes for item in buffers if item.batched) / self.batch
            wanted = (call.cycles - CROSSING_CYCLES * moved) // (40 * PART_CYCLES)
        parts = int(min(wanted, call.parts, GROUPS // self.batch))
        return max(parts - parts % 2, 1)

    def _arrange(self, steps: Sequence[Step]) -> list[Stage]:
        """Each call goes in the earliest stage that it can, but chained calls keep their order."""
        stages: list[Stage] = []
        # For each storage, the latest stage of each (buffer, whether chained, whether written).
        uses: dict[Storage, dict[tuple[Buffer, bool, bool], int]] = defaultdict(dict)
        floor = chain_floor = 0
        for step in steps:
            if not isinstance(step, Call):
                stages.append(Stage(host=step))
                floor = chain_floor = len(stages)
                continue
            chained = _is_grouped(step) and self._parts(step) == 1
            level = chain_floor if chained else floor
            own = [
                (buffer, written) for written in (False, True) for buffer in step.buffers(written)
            ]
            for buffer, written in own:
                for (other, was_chained, was_written), at in uses[buffer.storage].items():
                    if (written or was_written) and _overlap(buffer, other):
                        follows = chained and was_chained and buffer.batched
                        level = max(level, at + (not follows))
            for buffer, written in own:
                known, use = uses[buffer.storage], (buffer, chained, written)
                known[use] = max(known.get(use, 0), level)
            stages += [Stage() for _ in range(len(stages), level + 1)]
            (stages[level].chain if chained else stages[level].others).append(step)
            chain_floor = level if chained else chain_floor
        return stages

    def _recompute_cheap_values(self) -> None:
        """Padding and normalising again in cache beats keeping the results for backward."""
        makers: dict[Storage, Call] = {}
        for stage in self.stages:
            if isinstance(stage.host, ops.Pause):
                makers.clear()
            made = {
                call.writes[0].storage: call
                for call in stage.chain
                if call.cheap and call.writes[0].storage.space is Space.TEMPORARY
            }
            stage.chain = _Recomputation(makers).of(stage.chain)
            makers.update(made)

    def _local_storages(self) -> set[Storage]:
        """Those that one task's thread can hold for just the samples in flight."""
        seen: set[Storage] = set()
        shared: set[Storage] = set()
        for stage in self.stages:
            shared |= (seen & stage.storages()) | replace(stage, chain=[]).storages()
            seen |= stage.storages()
        private = {item for item in seen - shared if item.batched and item.space is Space.TEMPORARY}
        return private | {item for item in seen if isinstance(item, PerThread)}

    def _pass_size(self, stage: Stage) -> int:
        """More samples at once share the cost of fetching the weights; fewer stay in cache."""
        storages = replace(stage, others=[]).storages()
        per_sample = sum(item.nbytes for item in storages if item.batched) // self.batch
        buffers = {item for call in stage.chain for item in call.reads + call.writes}
        weights = sum(item.nbytes for item in buffers if _is_weights(item))
        size = group_size(self.batch)
        fitting = min(max(max(PASS_BYTES, 2 * weights) // max(per_sample, 1), 1), size)
        return divide_up(size, divide_up(size, fitting))


class _Recomputation:
    def __init__(self, makers: dict[Storage, Call]) -> None:
        self.makers = makers
        self.twins: dict[Storage, Storage] = {}
        self.chain: list[Call] = []

    def of(self, chain: list[Call]) -> list[Call]:
        for call in chain:
            self._append(call)
        return self.chain

    def _append(self, call: Call) -> None:
        for storage in (buffer.storage for buffer in call.reads):
            if storage in self.makers and storage not in self.twins:
                self.twins[storage] = replace(storage)
                self._append(self.makers[storage])
        self.chain.append(replace(call, fields=self._redirected(call.fields)))

    def _redirected(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._redirected(item) for name, item in value.items()}
        if isinstance(value, Buffer) and value.storage in self.twins:
            return replace(value, storage=self.twins[value.storage])
        return value


def _is_batched(call: Call) -> bool:
    return any(buffer.batched for buffer in call.reads + call.writes)


def _is_grouped(call: Call) -> bool:
    return not call.whole and _is_batched(call)


def _is_weights(buffer: Buffer) -> bool:
    storage = buffer.storage
    return (
        not storage.batched and storage.space is Space.TEMPORARY and type(storage) is not PerThread
    )


def _overlap(a: Buffer, b: Buffer) -> bool:
    return a.batched or (a.offset < b.offset + b.size and b.offset < a.offset + a.size)


def _split_setup(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """(the calls that need only constants and the state as the program finds it, the rest)."""
    setup: list[Step] = []
    rest: list[Step] = []
    unsettled: set[Storage] = set()
    for step in steps:
        reads, writes = ({item.storage for item in items} for items in (step.reads, step.writes))
        if (
            isinstance(step, Call)
            and not _is_batched(step)
            and not (reads | writes) & unsettled
            and all(item.space in (Space.CONSTANT, Space.STATE, Space.TEMPORARY) for item in reads)
            and all(item.space is Space.TEMPORARY for item in writes)
        ):
            setup.append(step)
        else:
            rest.append(step)
            unsettled |= writes
    return setup, rest
