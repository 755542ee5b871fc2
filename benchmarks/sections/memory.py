"""Peak memory, how time and memory grow with the job, and the cost of importing."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.jobs import PROCESS_STATUS, THREADS
from benchmarks.jobs.ours import Training
from benchmarks.jobs.serving import SERVING, Serving
from benchmarks.results import Table, figure
from benchmarks.sections import Session
from benchmarks.workers import ROOT, BenchmarkError, Worker, check_agreement, environment
from benchmarks.workloads import BATCH, NETWORKS

MEGABYTE = 1e6
# Without and with batch norm. They pad their convolutions, so their work is in step with the area.
GROWN_NETWORKS = ("cifar", "resnet8")
TENFOLD_AREA = (80, 128, 3)
IMPORTS, DROPPED_NETWORKS, COMPILING_ROUNDS = 15, 33, 3
TIMED_IMPORT = """
import time, numpy
start = time.perf_counter()
import minidnn
print(time.perf_counter() - start)
"""


def memory(session: Session) -> Iterator[Table]:
    if not PROCESS_STATUS.exists():
        raise BenchmarkError(f"measuring memory needs Linux's {PROCESS_STATUS}")
    for _ in session.chosen(["convnet"]):
        yield _peak(session)
    if session.baseline_checkout:
        yield _beside_baseline(session, session.baseline_checkout)
    yield _serving(session)
    yield _dropping(session)
    yield _compiling(session)
    yield _growth(session)
    yield _import_time(session)


def _in_new_process(function: str, *arguments: object, checkout: Path = ROOT) -> float:
    """In megabytes. The allocator has its default settings, since the others hoard memory."""
    with Worker(tuned_malloc=False, checkout=checkout) as worker:
        return float(worker.call(function, *arguments)) / MEGABYTE


def _peak(session: Session) -> Table:
    ours = _in_new_process("jobs.ours.peak_memory", session.data_set, session.backend)
    theirs = _in_new_process("jobs.pytorch.peak_memory", session.data_set)
    return Table(
        "Peak memory against PyTorch",
        f"The peak resident size of a process that loads {session.data_set}, keeps it as bytes, "
        "and trains for one epoch.",
        ["network", "minidnn, MB", "PyTorch, MB", "ratio"],
        [["convnet", figure(ours), figure(theirs), f"{ours / theirs:.2f}"]],
    )


def _beside_baseline(session: Session, baseline: Path) -> Table:
    table = Table(
        "Peak memory against the baseline",
        "The most that building a network and two training steps add to a new process.",
        ["network", "minidnn, MB", "baseline, MB", "ratio"],
    )
    for name in session.chosen(NETWORKS):
        if session.baseline and not session.baseline.call("workloads.can_build", name):
            continue
        job = "jobs.ours.working_memory", Training(name, session.backend, steps=2)
        ours, theirs = (_in_new_process(*job, checkout=each) for each in (ROOT, baseline))
        table.rows.append([name, figure(ours), figure(theirs), f"{ours / theirs:.2f}"])
    return table


def _serving(session: Session) -> Table:
    table = Table(
        "Memory to predict with ResNet-18, against ONNX Runtime",
        "The most that opening a model file with 47 MB of weights and predicting add to a new "
        f"process, on images of 224×224 with {THREADS} threads of its own.",
        ["use", "minidnn, MB", "ONNX Runtime, MB", "ratio"],
    )
    uses = {"one image": Serving((1,))} if session.quick else SERVING
    with tempfile.TemporaryDirectory() as folder:
        files = {"ours": Path(folder, "model.mdnn"), "onnx_runtime": Path(folder, "model.onnx")}
        session.peer.call("jobs.onnx_runtime.save_resnet18", *files.values())
        for label, use in uses.items():
            held, answers = {}, {}
            for side, file in files.items():
                with Worker(tuned_malloc=False) as worker:
                    found = worker.call(f"jobs.serving.{side}", use, file, session.backend)
                held[side], answers[side] = found
            check_agreement(answers)
            ours, theirs = (nbytes / MEGABYTE for nbytes in held.values())
            table.rows.append([label, figure(ours), figure(theirs), f"{ours / theirs:.2f}"])
    return table


def _dropping(session: Session) -> Table:
    count = 2 if session.quick else DROPPED_NETWORKS
    with Worker(tuned_malloc=False) as worker:
        held = worker.call("jobs.lifecycle.drop_networks", count, session.backend)
    return Table(
        "Dropping networks",
        "A loop builds a ResNet-18, trains one step on two images of 64×64 and deletes it, with "
        "Python's cycle collector off. The memory is what the loop has added to the process.",
        ["after", "with the network, MB", "after `del`, MB"],
        [
            [f"network {at}", *(figure(item / MEGABYTE) for item in held[at - 1])]
            for at in (1, count)
        ],
    )


def _compiling(session: Session) -> Table:
    table = Table(
        "The cost of compiling",
        "Each job starts from a new network, so it includes compiling. The first pair predicts "
        "with convnet at each batch size from 1 to 32, 20 times. The others take a first training "
        "step: through residual blocks of two convolutions with batch norm, and through a "
        "convolution of 64×64 images whose kernel is as large as its stride, with its data "
        "gradient.",
        ["job", "ms", "beside", "ms", "ratio"],
    )
    few, many = (2, 4) if session.quick else (30, 300)
    pairs = [
        ("batch_sizes", ("batch sizes in random order", True), ("sorted", False)),
        ("deep_step", (f"{many} residual blocks", many), (f"{few} blocks", few)),
        ("strided_step", ("a stride of 32", 32), ("a stride of 2", 2)),
    ]
    for job, *sides in pairs:
        function = f"jobs.lifecycle.{job}"
        rounds = [
            [session.ours.call(function, setting, session.backend) for _, setting in sides]
            for _ in range(min(session.method.rounds, COMPILING_ROUNDS))
        ]
        (label, _), (other, _) = sides
        first, second = np.median(rounds, axis=0) * 1e3
        table.rows.append([label, figure(first), other, figure(second), f"{first / second:.2f}"])
    return table


def _growth(session: Session) -> Table:
    table = Table(
        "Ten times the job",
        "Growth in time is an epoch's for samples, and otherwise a step's. Working memory is the "
        "most that building and training add to a process that already holds the data.",
        ["job", "ms a step", "growth", "working MB", "growth"],
    )
    for name in session.chosen(GROWN_NETWORKS):
        base = Training(name, session.backend, steps=1 if session.quick else 4)
        jobs = {
            "base": base,
            "samples": base._replace(steps=10 * base.steps),
            "batch": base._replace(steps=1, batch_size=10 * BATCH),
            "image area": base._replace(steps=1, input_shape=TENFOLD_AREA),
        }
        step = session.method.race({key: session.training(job) for key, job in jobs.items()})
        held = {key: _in_new_process("jobs.ours.working_memory", job) for key, job in jobs.items()}
        label = f"{name}, {base.steps * BATCH} samples in batches of {BATCH}"
        table.rows.append([label, figure(step["base"] * 1e3), "", figure(held["base"]), ""])
        for key in list(jobs)[1:]:
            slower, larger = step[key] / step["base"], held[key] / held["base"]
            slower *= 10 if key == "samples" else 1
            row = [f"{name}, 10× the {key}", figure(step[key] * 1e3), f"{slower:.2f}"]
            table.rows.append([*row, figure(held[key]), f"{larger:.2f}"])
    return table


def _import_time(session: Session) -> Table:
    with tempfile.TemporaryDirectory() as cache:
        variables = environment(tuned_malloc=False) | {"PYTHONPYCACHEPREFIX": cache}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-c", TIMED_IMPORT]
        _caching, *runs = (
            float(subprocess.check_output(command, env=variables, cwd=ROOT))
            for _ in range(1 + (1 if session.quick else IMPORTS))
        )
    return Table(
        "Importing",
        "In a new process, after NumPy, with bytecode cached.",
        ["statement", "ms"],
        [["`import minidnn`", figure(statistics.median(runs) * 1e3)]],
    )
