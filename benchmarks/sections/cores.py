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
        "each stage. The estimate is the total work over that chain: the most speed-up that the "
        "cutting allows, before barriers and memory take their share. The work is that of the "
        "uncut step, so that what cutting adds does not count as a gain.",
        ["network", "work, ms", "once cut, ms", "longest chain, ms", "estimate, threads"],
    )
    for name in session.chosen(NETWORKS):
        (work, _), (cut, chain) = (
            session.ours.call(
                "jobs.tasks.work_and_chain", name, session.backend, threads, session.method.rounds
            )
            for threads in (1, MANY_THREADS)
        )
        times = (figure(seconds * 1e3) for seconds in (work, cut, chain))
        table.rows.append([name, *times, f"{min(work, cut) / chain:.1f}"])
    yield table
