"""`minidnn train` from start to end, beside PyTorch on the same recipe and a baseline's own."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Table
from benchmarks.sections import Session
from benchmarks.workers import ROOT, BenchmarkError, environment

SEEDS = (0, 1, 2)
SHORT_EPOCHS = 4
Outcome = tuple[float, float]  # Seconds and accuracy.


def recipe(session: Session) -> Iterator[Table]:
    table = Table(
        f"`minidnn train {session.data_set}`",
        "Times include scoring the test images after each epoch, and leave out starting and "
        "loading. Accuracy is on the test images after the last epoch. PyTorch, channels-last "
        "with a fused optimizer, follows the short recipe from the same initial weights. It and "
        "any baseline, which follows its own default recipe, run for the first seed only, since "
        "time does not depend on the seed. The last columns are their times over ours.",
        ["run", "seconds", "accuracy, %", "each seed's, %", "PyTorch", "baseline"],
    )
    seeds, short = (SEEDS[:1], 1) if session.quick else (SEEDS, SHORT_EPOCHS)
    lengths = [short] if session.quick else [None, short]
    ours: dict[int | None, list[Outcome]] = {epochs: [] for epochs in lengths}
    peer = baseline = None
    # The others run between our seeds, so that a machine whose speed drifts favours nobody.
    for seed in seeds:
        print(f"  seed {seed}", file=sys.stderr)
        for epochs in lengths:
            ours[epochs].append(_command(session, ROOT, epochs, seed))
        if seed == seeds[0] and session.baseline_checkout:
            baseline = _command(session, session.baseline_checkout, lengths[0], seed)
        if seed == seeds[len(seeds) // 2] and session.with_peers:
            job = "jobs.pytorch.default_recipe"
            peer = session.peer.call(job, session.data_set, short, seeds[0])

    for epochs, runs in ours.items():
        rivals = peer if epochs else None, baseline
        table.rows.append(_row("minidnn", epochs, runs, rivals))
    if peer:
        table.rows.append(_row("PyTorch", short, [peer]))
    if baseline:
        table.rows.append(_row("baseline", lengths[0], [baseline]))
    yield table


def _command(session: Session, checkout: Path, epochs: int | None, seed: int) -> Outcome:
    """`python -m` takes the package from the working directory."""
    command = [sys.executable, "-m", "minidnn", "train", session.data_set, "--json"]
    command += ["--backend", session.backend, "--seed", str(seed)]
    command += ["--epochs", str(epochs)] if epochs else []
    with tempfile.TemporaryDirectory() as folder:
        command += ["--out", f"{folder}/model.mdnn"]
        ended = subprocess.run(
            command, cwd=checkout, env=environment(), capture_output=True, text=True
        )
    if ended.returncode:
        raise BenchmarkError(f"minidnn train failed: {ended.stderr.strip()}")
    result = json.loads(ended.stdout)
    return result["seconds"], result["accuracy"]


def _row(
    side: str,
    epochs: int | None,
    runs: list[Outcome],
    rivals: tuple[Outcome | None, ...] = (None, None),
) -> list[str]:
    """The median time and the mean accuracy."""
    times, accuracies = zip(*runs, strict=True)
    seconds = statistics.median(times)
    return [
        f"{side}, `--epochs {epochs}`" if epochs else f"{side}, default",
        f"{seconds:.1f}",
        f"{100 * statistics.mean(accuracies):.2f}",
        ", ".join(f"{100 * accuracy:.2f}" for accuracy in accuracies),
        *(f"{rival[0] / seconds:.2f}" if rival else "" for rival in rivals),
    ]
