"""Linking a schedule into C structs, and running it."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends import Runner, State, Timing
from minidnn.backends.avx.calls import Call, pointers
from minidnn.backends.avx.native import Kernels
from minidnn.backends.avx.rows import Rows, RowsOf
from minidnn.backends.avx.schedule import Schedule, Stage
from minidnn.backends.avx.workspace import BLOCK, Workspace, allocate
from minidnn.backends.threads import get_num_threads
from minidnn.buffers import Array, Buffer, Space
from minidnn.errors import BackendError

# One call takes steps for about this long, since Ctrl-C and other threads wait for it,
CALL_SECONDS = 0.02
# and holds about this much of their feeds and outputs.
CALL_BYTES = 1 << 19


class _Phase(NamedTuple):
    # Each has (base, name, elements, type), and an input then the base of its rows, if it has any.
    inputs: list[tuple[int, str, int, Any, int | None]]
    outputs: list[tuple[int, str, int, Any]]
    # Each is a run of stages for C, and then perhaps Python's turn.
    segments: list[tuple[int, int, ops.Host | None]]


class AvxRunner(Runner):
    def __init__(self, schedule: Schedule, state: State, kernels: Kernels, isolated: bool) -> None:
        self.state, self.kernels, self.isolated = state, kernels, isolated
        self.ffi, self._run_stages = kernels.ffi, kernels.lib.minidnn_run
        self._from_buffer = self.ffi.from_buffer
        self.memo: dict[Any, Any] = {}
        self._unshared = schedule
        self._version = -1  # Of the state when this runner last checked what is derived from it.
        self._step_seconds = math.inf  # As `run_many` last measured.
        self.phases: list[_Phase] = []
        self._link(get_num_threads())

    def run(self, feeds: Mapping[str, Any], phase: int = 0) -> dict[str, Any]:
        threads, block = self._prepare(phase)
        outputs = self._bind(self._bases, block, feeds, phase)
        for start, stop, host in self.phases[phase].segments:
            self._run_stages(self.plan, start, stop, threads)
            if host:
                self._call_python(host, block, {**feeds, **outputs})
        self._spare.append(block)
        return outputs

    def run_many(self, feeds: Iterator[Mapping[str, Any]]) -> list[dict[str, Any]]:
        if len(self.phases[0].segments) > 1:  # Python has a turn in each step.
            return super().run_many(feeds)
        threads, block = self._prepare(0)
        began, first = time.perf_counter(), next(feeds)
        (inputs, results, [(start, stop, _)]), width = self.phases[0], len(self._bases)
        nbytes = sum(first[name].nbytes for _, name, *_ in inputs)
        nbytes += sum(size * dtype.itemsize for _, _, size, dtype in results)
        more = min(int(CALL_SECONDS / self._step_seconds), CALL_BYTES // max(nbytes, 1))
        steps = [first, *islice(feeds, more)]

        bases = self.ffi.new("char *[]", width * len(steps))
        outputs = [self._bind(bases + width * at, block, own, 0) for at, own in enumerate(steps)]
        health = self._from_buffer("int[]", self.state.arenas["health"])
        done = self.kernels.lib.minidnn_run_many(
            self.plan, start, stop, threads, bases, width, len(steps), health
        )
        self._spare.append(block)
        self._step_seconds = (time.perf_counter() - began) / done
        return outputs[:done]

    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        """Each stage's wall time, shared out by the time that threads spent in each call."""
        self.run(feeds)
        threads, block = self._prepare(0)
        outputs = self._bind(self._bases, block, feeds, 0)
        spent = np.zeros((threads, len(self.calls)))
        self.plan.seconds = self.ffi.from_buffer("double[]", spent)
        timings, first = [], len(self.schedule.setup)
        try:
            for index in range(first, self.phases[0].segments[-1][1]):
                stage, start = self.schedule.stages[index], time.perf_counter()
                self._run_stages(self.plan, index, index + 1, threads)
                if isinstance(stage.host, ops.Host):
                    self._call_python(stage.host, block, {**feeds, **outputs})
                    timings.append(Timing(stage.host.layer, "python", time.perf_counter() - start))
                wall = time.perf_counter() - start
                busy = spent[:, first : first + len(stage.calls)].sum(axis=0)
                first += len(stage.calls)
                shares = zip(stage.calls, busy * wall / (busy.sum() or 1), strict=True)
                timings += [Timing(call.layer, call.kernel, share) for call, share in shares]
        finally:
            self.plan.seconds = self.ffi.NULL
        self._spare.append(block)
        return timings

    def time_tasks(self, feeds: Mapping[str, Any]) -> list[list[float]]:
        """Run on one thread. For each stage, the seconds of the pieces that could run at once."""
        _, block = self._prepare(0)
        _outputs = self._bind(self._bases, block, feeds, 0)
        [(start, stop, _)], stages = self.phases[0].segments, self.plan.stages
        spent = np.zeros(stages[stop - 1].first_task + stages[stop - 1].tasks)
        self.plan.task_seconds = self._from_buffer("double[]", spent)
        try:
            self._run_stages(self.plan, start, stop, 1)
        finally:
            self.plan.task_seconds = self.ffi.NULL
        self._spare.append(block)
        times = [(spent[each.first_task :][: each.tasks], each) for each in stages[start:stop]]
        return [own.tolist() if each.worth_sharing else [own.sum()] for own, each in times]

    def _prepare(self, phase: int) -> tuple[int, Any]:
        """The threads to use, and a block for the temporaries."""
        threads = get_num_threads()
        if threads != self.schedule.threads:
            if phase == 0:
                self._link(threads)
            threads = min(threads, self.schedule.threads)
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or len(block) < self.workspace.block_bytes:
            del block  # First, so that the two never add up.
            block = self._from_buffer(allocate(self.workspace.block_bytes))
        if self._version != self.state.version and phase == 0 and self.workspace.derived:
            self._bases[BLOCK] = block
            self._derive(threads)
        return threads, block

    def _bind(
        self, bases: Any, block: Any, feeds: Mapping[str, Any], phase: int
    ) -> dict[str, Array]:
        """Point `bases` at a run's memory, and return its outputs."""
        inputs, results, _ = self.phases[phase]
        from_buffer, outputs = self._from_buffer, {}
        bases[BLOCK] = block
        for base, name, size, dtype, rows in inputs:
            feed = feeds[name]
            if rows and type(feed) is Rows:
                bases[base], bases[rows] = from_buffer(feed.source), from_buffer(feed.rows)
                continue
            if feed.size != size or feed.dtype != dtype:
                raise BackendError(f"feed {name}: expected {size} of {dtype}, got {feed!r}")
            bases[base] = from_buffer(feed)
            if rows:
                bases[rows] = self.ffi.NULL
        for base, name, size, dtype in results:
            outputs[name] = output = np.empty(size, dtype)
            bases[base] = from_buffer(output)
        return outputs

    def _derive(self, threads: int) -> None:
        """Run the setup calls that no runner has run since the weights changed."""
        with self.state.lock():
            for stage, derived in enumerate(self.workspace.derived):
                if derived.version != self.state.version:
                    self._run_stages(self.plan, stage, stage + 1, threads)
                    derived.version = self.state.version
        self._version = self.state.version

    def _call_python(self, op: ops.Host, block: Any, named: Mapping[str, Array]) -> None:
        memory, array = np.frombuffer(self.ffi.buffer(block), np.uint8), self.workspace.array
        results = op.function(self.memo, *(array(buffer, memory, named) for buffer in op.inputs))
        with np.errstate(over="ignore"):
            for buffer, values in zip(op.outputs, results, strict=True):
                array(buffer, memory, named)[...] = values

    def _link(self, threads: int) -> None:
        ffi, schedule = self.ffi, copy.copy(self._unshared)
        schedule.share_among(threads)
        workspace = Workspace(schedule, self.state, self.isolated)
        every_call = [call for stage in schedule.stages for call in stage.calls]
        tasks: list[tuple[int, ...]] = []
        stages, first_call = [], 0
        for stage in schedule.stages:
            own = [(task.first_call + first_call, *task[1:]) for task in schedule.tasks(stage)]
            stages.append((len(tasks), len(own), len(own) > 1 and schedule.is_worth_sharing(stage)))
            tasks += own
            first_call += len(stage.calls)
        calls = [self._linked(call, workspace) for call in every_call]
        bases = ffi.new("char *[]", BLOCK + 1 + len(workspace.bases))
        parts = [*map(ffi.new, ("Call[]", "Task[]", "Stage[]"), (calls, tasks, stages)), bases]
        # Pooling alone stays exact for denormals; elsewhere they only cost time.
        flushes = any(call.kernel in ("pack", "update") for call in every_call)
        self.plan = ffi.new("Plan *", [*parts, len(calls), flushes])
        # C holds only pointers, so these keep its memory alive.
        self.workspace, self._bases, self._structs = workspace, bases, (calls, parts)
        self.schedule, self.calls, self._step_seconds = schedule, every_call, math.inf
        self.phases = self._split_phases()
        self.nbytes = sum(item.nbytes for item in workspace.arrays if item.data is not None)
        self._spare: list[Any] = self.state.spare
        if len(self.phases) > 1:  # Its temporaries outlast a run, so it shares no block.
            self._spare = []
            self.nbytes += workspace.block_bytes

    def _linked(self, call: Call, workspace: Workspace) -> list[Any]:
        ffi = self.ffi
        arguments = ffi.new(f"{call.struct} *", self._plain(call.fields))
        found = [
            (ffi.offsetof(call.struct, *path), *workspace.address(buffer, call))
            for path, buffer in pointers(call.fields)
        ]
        double = any(item.dtype == np.float64 for item in call.writes)
        kernel = self.kernels.find(call.kernel, double)
        return [kernel, arguments, ffi.new("Pointer[]", found), ffi.sizeof(call.struct), len(found)]

    def _plain(self, value: Any) -> Any:
        """Fields as cffi takes them: enums by value, and pointers left for C to fill in."""
        if isinstance(value, dict):
            kept = ((name, item) for name, item in value.items() if not isinstance(item, Buffer))
            return {name: self._plain(item) for name, item in kept}
        return getattr(self.kernels.lib, value) if isinstance(value, str) else value

    def _split_phases(self) -> list[_Phase]:
        phases, start = [_Phase([], [], [])], len(self.schedule.setup)
        bases = self.workspace.bases
        rows = {item.name: base for item, base in bases.items() if isinstance(item, RowsOf)}
        for index, stage in enumerate([*self.schedule.stages, Stage(host=ops.Pause())]):
            inputs, outputs, _ = phases[-1]
            for storage in stage.storages() & bases.keys():
                entry = bases[storage], storage.name, storage.size, storage.dtype
                if storage.space is Space.OUTPUT:
                    outputs += [] if entry in outputs else [entry]
                elif not isinstance(storage, RowsOf):
                    fed = *entry, rows.get(storage.name)
                    inputs += [] if fed in inputs else [fed]
            if stage.host:
                host = stage.host if isinstance(stage.host, ops.Host) else None
                phases[-1].segments.append((start, index, host))
                phases += [] if host else [_Phase([], [], [])]
                start = index + 1
        return phases[:-1]
