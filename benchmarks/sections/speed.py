"""Training, prediction and pooling, each beside a peer."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence

from benchmarks import machine
from benchmarks.jobs import THREADS
from benchmarks.jobs.ours import Training
from benchmarks.results import Table, at_least, at_most, figure
from benchmarks.sections import LAYOUTS, Session
from benchmarks.workers import Entry
from benchmarks.workloads import BATCH, MAIN, NETWORKS, OTHERS, POOLINGS, flops_per_sample

# For the MAIN networks in order, then for the geometric mean of the OTHERS.
TRAIN_AIMS = (5, 5, 2.2, 2.2, 2.2, 2)
PREDICT_AIMS = {256: (1.5, 1.4, 1.05, 1.3, 1.1, 1.2), 1: (1.3, 1.1, 1, 1, 1, 1)}
EACH_OTHER_AIM = 1
POOLING_AIMS = dict.fromkeys(POOLINGS, 1.5) | {"adaptive": 1.2, "lp2x2": 4, "fractional": 4}
NUMPY_AIM, CONTENTION_AIM = 5, 1.3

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
        _add_network(table, name, ours, variant, theirs, flops, TRAIN_AIMS)
    yield _with_mean(table, TRAIN_AIMS)


def predict(session: Session) -> Iterator[Table]:
    method = session.method._replace(turn_seconds=session.method.turn_seconds / 2)
    for images, aims in PREDICT_AIMS.items():
        table = _network_table(
            f"Predicting {images} image{'s' * (images > 1)} against ONNX Runtime",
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
            _add_network(table, name, times["minidnn"], best, times[best], flops, aims)
        yield _with_mean(table, aims)


def pooling(session: Session) -> Iterator[Table]:
    method = session.method._replace(turn_seconds=session.method.turn_seconds / 2)
    table = Table(
        "Pooling against PyTorch",
        "`forward` and `backward` through a network of one layer. PyTorch has its faster memory "
        "layout. A copy is the time that NumPy takes to copy the input.",
        [
            *("pooling", "input", "minidnn, ms", "in copies"),
            *("PyTorch, ms", "in copies", "its best", "speed-up", "aim"),
        ],
    )
    for name in session.chosen(POOLINGS):
        entries = {
            "minidnn": Entry(session.ours, "ours.pool", (name, session.backend)),
            "copy": Entry(session.ours, "ours.copy", (name,)),
        }
        times = method.race(entries, session.layouts("pytorch.pool", name))
        best = min(LAYOUTS, key=times.__getitem__)
        table.bars[name] = times[best] / times["minidnn"], POOLING_AIMS[name]
        row = [name, "×".join(map(str, POOLINGS[name].shape))]
        for seconds in (times["minidnn"], times[best]):
            row += [figure(seconds * 1e3), f"{seconds / times['copy']:.1f}"]
        table.rows.append([*row, best, *at_least(*table.bars[name])])
    yield table


def numpy(session: Session) -> Iterator[Table]:
    table = Table(
        "The numpy backend against PyTorch",
        "A training step.",
        ["network", "numpy, ms", "PyTorch, ms", "times slower", "aim"],
    )
    for name in session.chosen(list(MAIN)[:3]):
        ours, _, theirs = _race_training(session, name, "numpy")
        times = figure(ours * 1e3), figure(theirs * 1e3)
        table.rows.append([name, *times, *at_most(ours / theirs, NUMPY_AIM)])
    yield table


def contention(session: Session) -> Iterator[Table]:
    table = Table(
        "On a busy machine",
        "A training step on two cores, while another process keeps one of them busy.",
        ["network", "1 thread, ms", "2 threads, ms", "2 over 1", "aim"],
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
        table.rows.append([name, *times, *at_most(two / one, CONTENTION_AIM)])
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
    header = ["network", *ours, f"{peer}, ms", "its best", "speed-up", "aim"]
    return Table(title, f"{note} {peak}", header)


def _add_network(
    table: Table,
    name: str,
    ours: float,
    variant: str,
    theirs: float,
    flops: int,
    aims: Sequence[float],
) -> None:
    aim = aims[list(MAIN).index(name)] if name in MAIN else EACH_OTHER_AIM
    table.bars[name] = theirs / ours, aim
    speed = f"{flops / ours / 1e9:.0f}", f"{flops / ours / machine.peak_flops():.0%}"
    peer = figure(theirs * 1e3), variant
    table.rows.append([name, figure(ours * 1e3), *speed, *peer, *at_least(theirs / ours, aim)])


def _with_mean(table: Table, aims: Sequence[float]) -> Table:
    if all(name in table.bars for name in OTHERS):
        mean = statistics.geometric_mean(table.bars[name][0] for name in OTHERS)
        label = f"last {len(OTHERS)}, geometric mean"
        table.bars[label] = mean, aims[-1]
        table.rows.append([label, *[""] * (len(table.header) - 3), *at_least(mean, aims[-1])])
    return table
