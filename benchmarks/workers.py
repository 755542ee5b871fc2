"""Worker processes, and the timing of jobs in them in turns."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.jobs import THREADS, Job
from minidnn.buffers import Array

ROOT = Path(__file__).resolve().parent.parent
# Without these, glibc returns memory after every step, and PyTorch loses up to half its speed.
KEEP_FREED_MEMORY = {
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TOP_PAD_": "268435456",
}
START = """
import sys
sys.path.insert(0, sys.argv[1])
import minidnn
del sys.path[0]
from benchmarks.workers import serve
serve()
"""
# Of the relative difference between two sides' answers. bfloat16 has 8 bits of precision.
TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 5e-2
# After TRIAL_ROUNDS, a peer's variant this many times slower than its best is timed no further.
TRIAL_ROUNDS, HOPELESS = 2, 1.3
Label = tuple[str, int]  # A side, and one of its variants.


class BenchmarkError(Exception):
    pass


def environment(tuned_malloc: bool = True) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if "MALLOC_" not in name}
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(THREADS)
    )
    return inherited | threads | (KEEP_FREED_MEMORY if tuned_malloc else {})


class Worker(contextlib.AbstractContextManager["Worker"]):
    """A process that calls functions of this package, named as in "jobs.ours.train"."""

    def __init__(self, tuned_malloc: bool = True, checkout: Path = ROOT) -> None:
        """It runs the minidnn in `checkout`."""
        self._process = subprocess.Popen(
            [sys.executable, "-c", START, str(checkout)],
            cwd=ROOT,
            env=environment(tuned_malloc),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def call(self, function: str, *arguments: Any) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        pickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            status = self._process.wait()
            raise BenchmarkError(f"a worker ended with status {status} in {function}") from None

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()


class Entry(NamedTuple):
    """A contestant: the function in `benchmarks.jobs` that makes its job, and its arguments."""

    worker: Worker
    function: str
    arguments: tuple[Any, ...]
    tolerance: float = TOLERANCE


# One side of a race: a single entry, or variants of which the best counts.
Side = Sequence[Entry]


class Method(NamedTuple):
    rounds: int = 5
    warm_seconds: float = 0.5
    turn_seconds: float = 0.2

    def shortened(self, times: int) -> Method:
        return Method(self.rounds, self.warm_seconds / times, self.turn_seconds / times)

    def race(self, sides: Mapping[str, Side]) -> dict[str, float]:
        """Each side's median seconds per step, timed in turns. The first has the right answer."""
        entries = {(name, at): entry for name in sides for at, entry in enumerate(sides[name])}
        expected: dict[str, Array | None] = {}
        for label, (worker, function, arguments, tolerance) in entries.items():
            answer = {label[0]: worker.call("workers.prepare", label, function, arguments)}
            check_agreement(expected | answer, tolerance)
            expected = expected or answer
        turns: dict[Label, list[float]] = {label: [] for label in entries}
        for finished in range(1, self.rounds + 1):
            # A pool that has slept needs a moment too, though less than a new one.
            warm = self.warm_seconds if finished == 1 else self.warm_seconds / 20
            for label, times in turns.items():
                worker = entries[label].worker
                times.append(worker.call("workers.take_turn", label, warm, self.turn_seconds))
            if finished == TRIAL_ROUNDS:
                worst = _least_by_side(turns, max)
                turns = {at: t for at, t in turns.items() if min(t) <= HOPELESS * worst[at[0]]}
        for label, entry in entries.items():
            entry.worker.call("workers.forget", label)
        return _least_by_side(turns, statistics.median)


def _least_by_side(
    turns: Mapping[Label, list[float]], summary: Callable[[list[float]], float]
) -> dict[str, float]:
    least: dict[str, float] = {}
    for (side, _), times in turns.items():
        least[side] = min(least.get(side, math.inf), summary(times))
    return least


def check_agreement(answers: Mapping[str, Array | None], tolerance: float = TOLERANCE) -> None:
    given = [(label, answer) for label, answer in answers.items() if answer is not None]
    for label, answer in given[1:]:
        first, expected = given[0]
        error = math.inf
        if answer.shape == expected.shape:
            error = float(np.linalg.norm(answer - expected) / np.linalg.norm(expected))
        if not error <= tolerance:
            raise BenchmarkError(f"{first} and {label} disagree: relative difference {error:.1e}")


# The rest runs in the workers.

_jobs: dict[Label, Job] = {}
_run_seconds: dict[Label, float] = {}


def serve() -> None:
    with os.fdopen(os.dup(1), "wb") as replies, contextlib.suppress(EOFError, KeyboardInterrupt):
        os.dup2(2, 1)  # What a library prints must not reach the replies.
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            reply = _find(function)(*arguments)
            _wait_until_idle()
            pickle.dump(reply, replies)
            replies.flush()


def prepare(label: Label, function: str, arguments: tuple[Any, ...]) -> Array | None:
    _jobs[label] = _find(f"jobs.{function}")(*arguments)
    return _jobs[label].answer


def take_turn(label: Label, warm_seconds: float, seconds: float) -> float:
    job = _jobs[label]
    if _run_seconds.get(label, 0) < seconds:  # A longer run hardly feels a cold start.
        _time_runs(job, warm_seconds)
    _run_seconds[label] = statistics.median(_time_runs(job, seconds))
    return _run_seconds[label] / job.steps


def forget(label: Label) -> None:
    del _jobs[label], _run_seconds[label]


def _find(function: str) -> Any:
    module, _, name = function.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)


def _time_runs(job: Job, seconds: float) -> list[float]:
    run, times = job.run, []
    now = time.perf_counter()
    end = now + seconds
    while True:
        start = now
        run()
        now = time.perf_counter()
        times.append(now - start)
        if now >= end:
            return times


def _wait_until_idle(pause: float = 0.005, most_pauses: int = 400) -> None:
    """Thread pools spin for a while after their work, which would slow the other side."""
    for _ in range(most_pauses):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
    raise BenchmarkError("a worker's threads do not go to sleep: is OMP_WAIT_POLICY set?")
