"""How many threads a training step could keep busy, estimated without having them."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.results import Table, figure
from benchmarks.sections import Session
from benchmarks.workloads import BATCH, NETWORKS

MANY_THREADS = 64


def cores(session: Session) -> Iterator[Table]:
    table = Table(
        "Many cores: an estimate",
        f"A training step at batch {BATCH} is cut into the tasks that {MANY_THREADS} threads would "
        "get, and each task is timed on one thread. The longest chain adds up the longest task of "
        "each stage. The estimate is the total work over that chain: how many threads the tasks "
        "could keep busy. Cutting adds work, so the most speed-up is the uncut step's work over "
        "that chain, before barriers and memory take their share.",
        ["network", "work, ms", "longest chain, ms", "estimate", "uncut, ms", "most speed-up"],
    )
    for name in session.chosen(NETWORKS):
        job = name, session.backend, (1, MANY_THREADS), session.method.rounds
        (uncut, _), (work, chain) = session.ours.call("jobs.tasks.work_and_chain", *job)
        row = [name, figure(work * 1e3), figure(chain * 1e3), f"{work / chain:.1f}"]
        table.rows.append([*row, figure(uncut * 1e3), f"{uncut / chain:.1f}"])
    yield table
