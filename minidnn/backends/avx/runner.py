"""Linking a schedule into C structs, and running it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends import Runner, State, Timing
from minidnn.backends.avx.calls import Call, pointers
from minidnn.backends.avx.native import Kernels
from minidnn.backends.avx.schedule import Schedule, Stage
from minidnn.backends.avx.workspace import BLOCK, Workspace, allocate
from minidnn.backends.threads import get_num_threads
from minidnn.buffers import Array, Buffer, Space
from minidnn.errors import BackendError


class _Phase(NamedTuple):
    # Each has (base, name, elements, type).
    inputs: list[tuple[int, str, int, Any]]
    outputs: list[tuple[int, str, int, Any]]
    # Each is a run of stages for C, and then perhaps Python's turn.
    segments: list[tuple[int, int, ops.Host | None]]


class AvxRunner(Runner):
    def __init__(self, schedule: Schedule, state: State, kernels: Kernels, isolated: bool) -> None:
        self.schedule, self.state, self.kernels = schedule, state, kernels
        self.ffi, self._run_stages = kernels.ffi, kernels.lib.minidnn_run
        self.isolated = isolated
        self.calls = [call for stage in schedule.stages for call in stage.calls]
        self.memo: dict[Any, Any] = {}
        self._version = -1  # Of the state when this runner last checked what is derived from it.
        self._link(get_num_threads())

    def run(self, feeds: Mapping[str, Any], phase: int = 0) -> dict[str, Any]:
        threads, block, outputs = self._bind(feeds, phase)
        if self._version != self.state.version and phase == 0 and self.workspace.derived:
            self._derive(threads)
        for start, stop, host in self.phases[phase].segments:
            self._run_stages(self.plan, start, stop, threads)
            if host:
                self._call_python(host, block, {**feeds, **outputs})
        self._spare.append(block)
        return outputs

    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        """Each stage's wall time, shared out by the time that threads spent in each call."""
        self.run(feeds)
        threads, block, outputs = self._bind(feeds, 0)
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

    def _bind(self, feeds: Mapping[str, Any], phase: int) -> tuple[int, Any, dict[str, Array]]:
        threads = get_num_threads()
        if threads > self.workspace.threads:
            if phase == 0:
                self._link(threads)
            threads = self.workspace.threads
        inputs, results, _ = self.phases[phase]
        bases, from_buffer, outputs = self._bases, self.ffi.from_buffer, {}
        for base, name, size, dtype in inputs:
            feed = feeds[name]
            if feed.size != size or feed.dtype != dtype:
                raise BackendError(f"feed {name}: expected {size} of {dtype}, got {feed!r}")
            bases[base] = from_buffer(feed)
        for base, name, size, dtype in results:
            outputs[name] = output = np.empty(size, dtype)
            bases[base] = from_buffer(output)
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or len(block) < self.workspace.block_bytes:
            del block  # First, so that the two never add up.
            block = from_buffer(allocate(self.workspace.block_bytes))
        bases[BLOCK] = block
        return threads, block, outputs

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
        ffi, schedule = self.ffi, self.schedule
        workspace = Workspace(schedule, self.state, threads, self.isolated)
        tasks: list[tuple[int, ...]] = []
        stages, first_call = [], 0
        for stage in schedule.stages:
            own = [(task.first_call + first_call, *task[1:]) for task in schedule.tasks(stage)]
            stages.append((len(tasks), len(own), len(own) > 1 and schedule.is_worth_sharing(stage)))
            tasks += own
            first_call += len(stage.calls)
        calls = [self._linked(call, workspace) for call in self.calls]
        bases = ffi.new("char *[]", BLOCK + 1 + len(workspace.bases))
        parts = [*map(ffi.new, ("Call[]", "Task[]", "Stage[]"), (calls, tasks, stages)), bases]
        # Pooling alone stays exact for denormals; elsewhere they only cost time.
        flushes = any(call.kernel in ("pack", "update") for call in self.calls)
        self.plan = ffi.new("Plan *", [*parts, len(calls), flushes])
        # C holds only pointers, so these keep its memory alive.
        self.workspace, self._bases, self._structs = workspace, bases, (calls, parts)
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
        for index, stage in enumerate([*self.schedule.stages, Stage(host=ops.Pause())]):
            for storage in stage.storages() & self.workspace.bases.keys():
                named = phases[-1].inputs if storage.space is Space.INPUT else phases[-1].outputs
                entry = (self.workspace.bases[storage], storage.name, storage.size, storage.dtype)
                if entry not in named:
                    named.append(entry)
            if stage.host:
                host = stage.host if isinstance(stage.host, ops.Host) else None
                phases[-1].segments.append((start, index, host))
                phases += [] if host else [_Phase([], [], [])]
                start = index + 1
        return phases[:-1]
