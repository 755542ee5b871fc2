"""`minidnn train` from start to end, beside PyTorch on the same recipe."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.results import Table
from benchmarks.sections import Session
from benchmarks.workers import BenchmarkError, environment

SEEDS = (0, 1, 2)


def recipe(session: Session) -> Iterator[Table]:
    table = Table(
        f"`minidnn train {session.data_set}` against PyTorch",
        "PyTorch, channels-last with a fused optimizer, follows the same recipe from the same "
        "initial weights, for the first seed only, since its time does not depend on the seed. "
        "Times include scoring the test images after each epoch, and leave out "
        "starting and loading. Accuracy is on the test images after the last epoch.",
        ["run", "seconds", "accuracy, %", "speed-up"],
    )
    seeds, epochs = (SEEDS[:1], 1) if session.quick else (SEEDS, None)
    runs = []
    for seed in seeds:
        print(f"  seed {seed}", file=sys.stderr)
        runs.append(_command(session, epochs, seed))
        table.rows.append(_row(f"minidnn, seed {seed}", *runs[-1]))
        if seed == seeds[0]:
            peer = session.peer.call("jobs.pytorch.default_recipe", session.data_set, epochs, seed)
    table.rows.append(_row(f"PyTorch, seed {seeds[0]}", *peer))
    seconds, accuracy = map(statistics.median, zip(*runs, strict=True))
    table.rows.append(_row("minidnn, median", seconds, accuracy, f"{peer[0] / seconds:.2f}"))
    yield table


def _command(session: Session, epochs: int | None, seed: int) -> tuple[float, float]:
    command = [sys.executable, "-m", "minidnn", "train", session.data_set, "--json"]
    command += ["--backend", session.backend, "--seed", str(seed)]
    command += ["--epochs", str(epochs)] if epochs else []
    with tempfile.TemporaryDirectory() as folder:
        command += ["--out", f"{folder}/model.mdnn"]
        ended = subprocess.run(command, env=environment(), capture_output=True, text=True)
    if ended.returncode:
        raise BenchmarkError(f"minidnn train failed: {ended.stderr.strip()}")
    result = json.loads(ended.stdout)
    return result["seconds"], result["accuracy"]


def _row(label: str, seconds: float, accuracy: float, speed_up: str = "") -> list[str]:
    return [label, f"{seconds:.1f}", f"{100 * accuracy:.2f}", speed_up]
