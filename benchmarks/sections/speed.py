"""Training, prediction and pooling, each beside a peer."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks import machine
from benchmarks.jobs import THREADS
from benchmarks.jobs.ours import Training
from benchmarks.results import Table, figure
from benchmarks.sections import LAYOUTS, Session
from benchmarks.workers import Entry
from benchmarks.workloads import BATCH, MAIN, NETWORKS, OTHERS, POOLINGS, flops_per_sample

# It ends with this process, even one that is killed.
BUSY_LOOP = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
# A timed epoch has about this much arithmetic, within these numbers of steps.
EPOCH_FLOPS, LEAST_STEPS, MOST_STEPS = 15e9, 2, 32


def train(session: Session) -> Iterator[Table]:
    table = _network_table(
        "Training step against PyTorch",
        f"`fit` in batches of {BATCH} with Adam on {THREADS} threads. PyTorch has fused Adam and "
        "its faster memory layout.",
        "PyTorch",
    )
    for name in session.chosen(NETWORKS):
        ours, variant, theirs = _race_training(session, name, session.backend)
        flops = BATCH * flops_per_sample(name, training=True)
        _add_network(table, name, ours, variant, theirs, flops)
    yield _with_mean(table)


def predict(session: Session) -> Iterator[Table]:
    method = session.method._replace(turn_seconds=session.method.turn_seconds / 2)
    for images in (256, 1):
        table = _network_table(
            f"Predicting {images} image{'s' if images > 1 else ''} against ONNX Runtime",
            f"`predict` on {THREADS} threads. ONNX Runtime has the better of 1 and {THREADS}, on a "
            "channels-first model with batch norm folded.",
            "ONNX Runtime",
        )
        for name in session.chosen(NETWORKS):
            entry = Entry(session.ours, "ours.predict", (name, images, session.backend))
            variants = {
                label: Entry(session.peer, "onnx_runtime.predict", (name, images, threads))
                for label, threads in (("1 thread", 1), (f"{THREADS} threads", THREADS))
            }
            times = method.race({"minidnn": entry}, variants)
            best = min(variants, key=times.__getitem__)
            flops = images * flops_per_sample(name, training=False)
            _add_network(table, name, times["minidnn"], best, times[best], flops)
        yield _with_mean(table)


def pooling(session: Session) -> Iterator[Table]:
    method = session.method._replace(turn_seconds=session.method.turn_seconds / 2)
    table = Table(
        "Pooling against PyTorch",
        "`forward` and `backward` through a network of one layer. PyTorch has its faster memory "
        "layout. A copy is the time that NumPy takes to copy the input.",
        [
            *("pooling", "input", "minidnn, ms", "in copies"),
            *("PyTorch, ms", "in copies", "its best", "speed-up"),
        ],
    )
    for name in session.chosen(POOLINGS):
        entries = {
            "minidnn": Entry(session.ours, "ours.pool", (name, session.backend)),
            "copy": Entry(session.ours, "ours.copy", (name,)),
        }
        times = method.race(entries, session.layouts("pytorch.pool", name))
        best = min(LAYOUTS, key=times.__getitem__)
        table.bars[name] = times[best] / times["minidnn"]
        row = [name, "×".join(map(str, POOLINGS[name].shape))]
        for seconds in (times["minidnn"], times[best]):
            row += [figure(seconds * 1e3), f"{seconds / times['copy']:.1f}"]
        table.rows.append([*row, best, f"{table.bars[name]:.2f}"])
    yield table


def numpy(session: Session) -> Iterator[Table]:
    table = Table(
        "The numpy backend against PyTorch",
        "A training step.",
        ["network", "numpy, ms", "PyTorch, ms", "times slower"],
    )
    for name in session.chosen(list(MAIN)[:3]):
        ours, _, theirs = _race_training(session, name, "numpy")
        times = figure(ours * 1e3), figure(theirs * 1e3)
        table.rows.append([name, *times, f"{ours / theirs:.2f}"])
    yield table


def contention(session: Session) -> Iterator[Table]:
    table = Table(
        "On a busy machine",
        "A training step on two cores, while another process keeps one of them busy.",
        ["network", "1 thread, ms", "2 threads, ms", "2 over 1"],
    )
    for name in session.chosen(MAIN):
        training = Training(name, session.backend, _steps(session, name))
        entries = {
            f"{threads} threads": session.training(training._replace(threads=threads))
            for threads in (1, 2)
        }
        with subprocess.Popen([sys.executable, "-c", BUSY_LOOP]) as busy:
            try:
                one, two = session.method.race(entries, {}).values()
            finally:
                busy.kill()
        times = figure(one * 1e3), figure(two * 1e3)
        table.rows.append([name, *times, f"{two / one:.2f}"])
    yield table


def _steps(session: Session, name: str) -> int:
    fitting = round(EPOCH_FLOPS / (BATCH * flops_per_sample(name, training=True)))
    return 1 if session.quick else min(max(fitting, LEAST_STEPS), MOST_STEPS)


def _race_training(session: Session, name: str, backend: str) -> tuple[float, str, float]:
    """Our time, PyTorch's faster layout, and its time."""
    steps = _steps(session, name)
    entry = session.training(Training(name, backend, steps))
    times = session.method.race({"minidnn": entry}, session.layouts("pytorch.train", name, steps))
    best = min(LAYOUTS, key=times.__getitem__)
    return times["minidnn"], best, times[best]


def _network_table(title: str, note: str, peer: str) -> Table:
    peak = (
        "GFLOP/s counts a direct convolution's work, so skipping some can exceed the measured FMA "
        f"peak of {machine.peak_flops() / 1e9:.0f} GFLOP/s."
    )
    ours = "minidnn, ms", "GFLOP/s", "of peak"
    header = ["network", *ours, f"{peer}, ms", "its best", "speed-up"]
    return Table(title, f"{note} {peak}", header)


def _add_network(
    table: Table, name: str, ours: float, variant: str, theirs: float, flops: int
) -> None:
    table.bars[name] = theirs / ours
    speed = f"{flops / ours / 1e9:.0f}", f"{flops / ours / machine.peak_flops():.0%}"
    peer = figure(theirs * 1e3), variant
    table.rows.append([name, figure(ours * 1e3), *speed, *peer, f"{theirs / ours:.2f}"])


def _with_mean(table: Table) -> Table:
    if all(name in table.bars for name in OTHERS):
        mean = statistics.geometric_mean(table.bars[name] for name in OTHERS)
        label = f"last {len(OTHERS)}, geometric mean"
        table.bars[label] = mean
        table.rows.append([label, *[""] * (len(table.header) - 2), f"{mean:.2f}"])
    return table
