"""Training, prediction and pooling, each beside a peer."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import machine
from benchmarks.jobs import THREADS
from benchmarks.jobs.ours import Training
from benchmarks.results import Table, figure
from benchmarks.sections import Session
from benchmarks.workers import LOW_PRECISION_TOLERANCE, TOLERANCE, Entry, Side, Worker
from benchmarks.workloads import AUGMENTATIONS, BATCH, NETWORKS, POOLINGS, SMALL, flops_per_sample

# It ends with this process, even one that is killed.
BUSY_LOOP = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
# A timed epoch has about this much arithmetic, within these numbers of steps.
EPOCH_FLOPS, LEAST_STEPS, MOST_STEPS = 15e9, 2, 32
NUMPY_STEPS = 4


def train(session: Session) -> Iterator[Table]:
    def race(name: str) -> tuple[dict[str, float], int]:
        steps = _steps(session, name)
        sides = _our_sides(session, name, "ours.train", Training(name, session.backend, steps))
        if session.with_peers:
            sides["PyTorch"] = session.layouts("pytorch.train", name, steps)
        return session.method.race(sides), BATCH * flops_per_sample(name, training=True)

    yield _network_table(
        "Training step",
        f"`fit` in batches of {BATCH} with Adam on {THREADS} threads. PyTorch has fused Adam and "
        "its faster memory layout.",
        [["PyTorch"], ["baseline"]],
        {name: race(name) for name in session.chosen(NETWORKS)},
    )


def predict(session: Session) -> Iterator[Table]:
    precisions = {"OpenVINO": "f32"}
    if session.with_peers:
        default = session.peer.call("jobs.openvino_runtime.default_precision")
        precisions |= {f"OpenVINO {default}": default} if default != "f32" else {}

    def race(name: str, images: int) -> tuple[dict[str, float], int]:
        sides = _our_sides(session, name, "ours.predict", name, images, session.backend)
        if session.with_peers:
            sides |= _predicting_peers(session.peer, name, images, precisions)
        method = session.method.shortened(2 if images > 1 else 4)
        return method.race(sides), images * flops_per_sample(name, training=False)

    for images in (256, 1):
        yield _network_table(
            f"Predicting {images} image{'s' if images > 1 else ''}",
            f"`predict` on {THREADS} threads. The peers have a channels-first model with batch "
            f"norm folded{'' if images > 1 else ', and one thread if that is faster'}. The first "
            "speed-up is over the faster in float32. OpenVINO also runs at its default precision, "
            "if that is lower.",
            [["ONNX Runtime", "OpenVINO"], list(precisions)[1:], ["baseline"]],
            {name: race(name, images) for name in session.chosen(NETWORKS)},
        )


def pooling(session: Session) -> Iterator[Table]:
    table = Table(
        "Pooling against PyTorch",
        "`forward` and `backward` through a network of one layer. PyTorch has its faster memory "
        "layout. A copy is the time that NumPy takes to copy the input.",
        [
            *("pooling", "input", "minidnn, ms", "in copies"),
            *("PyTorch, ms", "in copies", "speed-up"),
        ],
    )
    for name in session.chosen(POOLINGS):
        sides = {
            "minidnn": [Entry(session.ours, "ours.pool", (name, session.backend))],
            "copy": [Entry(session.ours, "ours.copy", (name,))],
            "PyTorch": session.layouts("pytorch.pool", name),
        }
        ours, copy, theirs = session.method.shortened(2).race(sides).values()
        table.bars[name] = theirs / ours
        row = [name, "×".join(map(str, POOLINGS[name].shape))]
        for seconds in (ours, theirs):
            row += [figure(seconds * 1e3), f"{seconds / copy:.1f}"]
        table.rows.append([*row, f"{theirs / ours:.2f}"])
    yield table


def augmentation(session: Session) -> Iterator[Table]:
    table = Table(
        "Augmentation",
        f"A step of the default recipe on {BATCH} colour images of 64×64: with no augmentation, "
        "and with a flip, an affine move, all three colour changes and erasing together.",
        ["threads", "without, ms", "with, ms", "added"],
    )
    for threads in (1, THREADS):
        settings = session.backend, threads, 1 if session.quick else 4
        entries = {
            label: [Entry(session.ours, "ours.augmented", (names, *settings))]
            for label, names in (("without", []), ("with", list(AUGMENTATIONS)))
        }
        plain, augmented = session.method.race(entries).values()
        times = figure(plain * 1e3), figure(augmented * 1e3)
        table.rows.append([str(threads), *times, f"{augmented / plain - 1:.1%}"])
    yield table


def numpy(session: Session) -> Iterator[Table]:
    table = Table(
        "The numpy backend against PyTorch",
        "A training step.",
        ["network", "numpy, ms", "PyTorch, ms", "times slower"],
    )
    for name in session.chosen(SMALL[:3]):
        steps = min(_steps(session, name), NUMPY_STEPS)
        sides = {
            "numpy": session.training(Training(name, "numpy", steps)),
            "PyTorch": session.layouts("pytorch.train", name, steps),
        }
        ours, theirs = session.method.race(sides).values()
        times = figure(ours * 1e3), figure(theirs * 1e3)
        table.rows.append([name, *times, f"{ours / theirs:.2f}"])
    yield table


def contention(session: Session) -> Iterator[Table]:
    table = Table(
        "On a busy machine",
        "A training step on two cores, while another process keeps one of them busy.",
        ["network", "1 thread, ms", "2 threads, ms", "2 over 1"],
    )
    for name in session.chosen(SMALL):
        training = Training(name, session.backend, _steps(session, name))
        entries = {
            f"{threads} threads": session.training(training._replace(threads=threads))
            for threads in (1, 2)
        }
        with subprocess.Popen([sys.executable, "-c", BUSY_LOOP]) as busy:
            try:
                one, two = session.method.race(entries).values()
            finally:
                busy.kill()
        times = figure(one * 1e3), figure(two * 1e3)
        table.rows.append([name, *times, f"{two / one:.2f}"])
    yield table


def _steps(session: Session, name: str) -> int:
    fitting = round(EPOCH_FLOPS / (BATCH * flops_per_sample(name, training=True)))
    return 1 if session.quick else min(max(fitting, LEAST_STEPS), MOST_STEPS)


def _our_sides(session: Session, name: str, function: str, *arguments: object) -> dict[str, Side]:
    workers = {"minidnn": session.ours, "baseline": session.baseline}
    return {
        side: [Entry(each, function, arguments)]
        for side, each in workers.items()
        if each and each.call("workloads.can_build", name)
    }


def _predicting_peers(
    worker: Worker, name: str, images: int, precisions: Mapping[str, str]
) -> dict[str, Side]:
    counts = (THREADS,) if images > 1 else (1, THREADS)
    sides: dict[str, Side] = {
        "ONNX Runtime": [Entry(worker, "onnx_runtime.predict", (name, images, n)) for n in counts]
    }
    for side, precision in precisions.items():
        tolerance = TOLERANCE if precision == "f32" else LOW_PRECISION_TOLERANCE
        sides[side] = [
            Entry(worker, "openvino_runtime.predict", (name, images, precision, n), tolerance)
            for n in counts
        ]
    return sides


def _network_table(
    title: str,
    note: str,
    rivals: Sequence[Sequence[str]],
    races: Mapping[str, tuple[Mapping[str, float], int]],
) -> Table:
    """`races` has each network's times and work. Each list of `rivals` gives a speed-up."""
    ran = {side for times, _ in races.values() for side in times}
    rivals = [group for group in rivals if ran.intersection(group)]
    peak = machine.peak_flops()
    table = Table(
        f"{title} against {' and '.join(rivals[0])}" if rivals else title,
        f"{note} GFLOP/s counts a direct convolution's work, so skipping some can exceed the "
        f"measured FMA peak of {peak / 1e9:.0f} GFLOP/s.",
        ["network", "minidnn, ms", "GFLOP/s", "of peak"],
    )
    rows, last = {}, ["geometric mean", "", "", ""]
    for name, (times, flops) in races.items():
        speed = flops / times["minidnn"]
        rows[name] = [figure(times["minidnn"] * 1e3), f"{speed / 1e9:.0f}", f"{speed / peak:.0%}"]
    for group in rivals:
        ratios = {}
        for name, (times, _) in races.items():
            if not times.keys() >= set(group):
                rows[name] += [""] * (len(group) + 1)
                continue
            ratios[name] = min(times[side] for side in group) / times["minidnn"]
            rows[name] += [*(figure(times[side] * 1e3) for side in group), f"{ratios[name]:.2f}"]
        mean = statistics.geometric_mean(ratios.values())
        table.header += [*(f"{side}, ms" for side in group), "speed-up"]
        table.bars = table.bars or ratios | {last[0]: mean}
        last += [*[""] * len(group), f"{mean:.2f}"]
    table.rows = [[name, *row] for name, row in rows.items()] + ([last] if rivals else [])
    return table
