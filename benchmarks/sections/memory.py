"""Peak memory, how time and memory grow with the job, and the cost of importing."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.jobs import PROCESS_STATUS
from benchmarks.jobs.ours import Training
from benchmarks.results import Table, at_most, figure
from benchmarks.sections import Session
from benchmarks.workers import ROOT, BenchmarkError, Worker, environment
from benchmarks.workloads import BATCH

MEGABYTE = 1e6
PEAK_AIM, IMPORT_AIM_MS = 1 / 3, 50
# Without and with batch norm. They pad their convolutions, so their work is in step with the area.
GROWN_NETWORKS = ("cifar", "resnet8")
TENFOLD_AREA = (80, 128, 3)
IMPORTS = 15
TIMED_IMPORT = """
import time, numpy
start = time.perf_counter()
import minidnn
imported = time.perf_counter()
minidnn.Sequential
print(imported - start, time.perf_counter() - start)
"""


def memory(session: Session) -> Iterator[Table]:
    if not PROCESS_STATUS.exists():
        raise BenchmarkError(f"measuring memory needs Linux's {PROCESS_STATUS}")
    for _ in session.chosen(["convnet"]):
        yield _peak(session)
    yield _growth(session)
    yield _import_time(session)


def _in_new_process(function: str, *arguments: object) -> float:
    """In megabytes. The allocator has its default settings, since the others hoard memory."""
    with Worker(tuned_malloc=False) as worker:
        return float(worker.call(function, *arguments)) / MEGABYTE


def _peak(session: Session) -> Table:
    ours = _in_new_process("jobs.ours.peak_memory", session.data_set, session.backend)
    theirs = _in_new_process("jobs.pytorch.peak_memory", session.data_set)
    return Table(
        "Peak memory against PyTorch",
        f"The peak resident size of a process that loads {session.data_set}, keeps it as bytes, "
        "and trains for one epoch.",
        ["network", "minidnn, MB", "PyTorch, MB", "ratio", "aim"],
        [["convnet", figure(ours), figure(theirs), *at_most(ours / theirs, PEAK_AIM)]],
    )


def _growth(session: Session) -> Table:
    table = Table(
        "Ten times the job",
        "Growth in time is an epoch's for samples, and otherwise a step's. Working memory is the "
        "most that building and training add to a process that already holds the data.",
        ["job", "ms a step", "growth", "aim", "working MB", "growth", "aim"],
    )
    for name in session.chosen(GROWN_NETWORKS):
        base = Training(name, session.backend, steps=1 if session.quick else 4)
        jobs = {
            "base": base,
            "samples": base._replace(steps=10 * base.steps),
            "batch": base._replace(steps=1, batch_size=10 * BATCH),
            "image area": base._replace(steps=1, input_shape=TENFOLD_AREA),
        }
        step = session.method.race({key: session.training(job) for key, job in jobs.items()}, {})
        held = {key: _in_new_process("jobs.ours.working_memory", job) for key, job in jobs.items()}
        label = f"{name}, {base.steps * BATCH} samples in batches of {BATCH}"
        table.rows.append([label, figure(step["base"] * 1e3), "", "", figure(held["base"]), "", ""])
        for key in list(jobs)[1:]:
            slower, larger = step[key] / step["base"], held[key] / held["base"]
            if key == "samples":  # Equalities, which noise would miss half the time.
                time, space = [f"{10 * slower:.2f}", "≈ 10"], [f"{larger:.2f}", "≈ 1"]
            else:
                time, space = at_most(slower, 10), at_most(larger, 10)
            row = [f"{name}, 10× the {key}", figure(step[key] * 1e3), *time]
            table.rows.append([*row, figure(held[key]), *space])
    return table


def _import_time(session: Session) -> Table:
    with tempfile.TemporaryDirectory() as cache:
        variables = environment(tuned_malloc=False) | {"PYTHONPYCACHEPREFIX": cache}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-c", TIMED_IMPORT]
        _compiling, *runs = (
            map(float, subprocess.check_output(command, env=variables, cwd=ROOT).split())
            for _ in range(1 + (1 if session.quick else IMPORTS))
        )
    bare, used = (statistics.median(seconds) * 1e3 for seconds in zip(*runs, strict=True))
    return Table(
        "Importing",
        "In a new process, after NumPy, with bytecode cached. Modules load when a name is first "
        "used, and `Sequential` needs nearly all of them.",
        ["statement", "ms", "aim"],
        [
            ["`import minidnn`", *at_most(bare, IMPORT_AIM_MS)],
            ["`import minidnn; minidnn.Sequential`", figure(used), ""],
        ],
    )
