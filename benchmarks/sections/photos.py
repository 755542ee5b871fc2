"""`minidnn train PHOTOS --model resnet18`, beside a usual fine-tuning in PyTorch."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import minidnn as nn
from benchmarks.results import Table
from benchmarks.sections import Session
from benchmarks.workers import BenchmarkError, environment

SEEDS = (0, 1, 2)
GOAL, MOST_SECONDS = 0.93, 150


def photos(session: Session) -> Iterator[Table]:
    if not session.photos:
        raise BenchmarkError("photos needs --photos DIR, a folder with train/ and val/ inside")
    folder = os.path.abspath(session.photos)
    data = nn.data.load(folder, verbose=False)
    if data.test is None or data.paths is None:
        raise BenchmarkError(f"{folder}: expected photos in train/CLASS/ and val/CLASS/")
    nn.pretrained("resnet18", backend="numpy")  # Neither side is timed downloading.
    table = Table(
        f"`minidnn train {os.path.basename(folder)} --model resnet18` against PyTorch",
        f"{len(data):,} photos, and {len(data.test):,} to score. Our time is the whole command's, "
        "from starting Python to saving. PyTorch starts from the same weights and follows its "
        "transfer-learning tutorial (all layers, SGD at 0.001 with momentum, batches of 4, random "
        "crops and flips at 224×224), channels-last, with each photo decoded once. Its time leaves "
        "out starting and building the model, and ends with the first epoch that scores our "
        f"median or {GOAL:.0%}, whichever is less, or else once {MOST_SECONDS} s have passed.",
        ["run", "seconds", "accuracy, %", "peak MB", "speed-up"],
    )
    runs = []
    for seed in SEEDS[:1] if session.quick else SEEDS:
        print(f"  seed {seed}", file=sys.stderr)
        runs.append(_command(folder, session.backend, seed))
        table.rows.append(_row(f"minidnn, seed {seed}", *runs[-1]))
    seconds, accuracy, peak = map(statistics.median, zip(*runs, strict=True))
    goal, limit = min(accuracy, GOAL), 0 if session.quick else MOST_SECONDS
    taken, best, epochs, used = session.peer.call("jobs.photos.tutorial", folder, goal, limit)
    table.rows.append(_row(f"PyTorch, to epoch {epochs}", taken, best, used))
    speed_up = f"{'' if best >= goal else 'over '}{taken / seconds:.1f}"
    table.rows.append(_row("minidnn, median", seconds, accuracy, peak, speed_up))
    yield table


def _command(photos: str, backend: str, seed: int) -> tuple[float, float, float]:
    """Seconds, accuracy and peak bytes."""
    command = [sys.executable, "-m", "minidnn", "train", photos, "--model", "resnet18", "--json"]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        command += ["--backend", backend, "--seed", str(seed), "--out", f"{folder}/model.mdnn"]
        start, settings = time.perf_counter(), environment(tuned_malloc=False)
        with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise BenchmarkError(f"minidnn train failed: {log.read().strip()}")
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, json.loads(output)["accuracy"], usage.ru_maxrss * unit


def _row(label: str, seconds: float, accuracy: float, peak: float, speed_up: str = "") -> list[str]:
    return [label, f"{seconds:.1f}", f"{100 * accuracy:.1f}", f"{peak / 1e6:,.0f}", speed_up]
