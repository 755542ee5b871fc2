"""The times of the tasks inside one training step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import minidnn as nn
from benchmarks import workloads
from minidnn.backends.avx.runner import AvxRunner
from minidnn.model import trainer_of


def work_and_chain(
    name: str, backend: str, thread_counts: Sequence[int], rounds: int
) -> list[tuple[float, float]]:
    """Seconds, from each task's median time, for the step as cut up for each count in turn."""
    net = workloads.network(name, backend)
    trainer = trainer_of(net, "timing")
    batch = trainer.samples(*workloads.training_data(name, workloads.BATCH)).whole()
    runners, steps = {}, defaultdict(list)
    for threads in [*thread_counts] * (1 + rounds):
        nn.set_num_threads(threads)
        if threads not in runners:
            runners[threads] = trainer.engine.compile(trainer.program(batch))
        if not isinstance(runner := runners[threads], AvxRunner):
            raise nn.BackendError(f"the backend {backend!r} has no tasks to time")
        steps[threads].append(runner.time_tasks(trainer.feeds(batch)))
    nn.set_num_threads(None)
    found = []
    for _cold, *warm in steps.values():
        stages = [np.median(times, axis=0) for times in zip(*warm, strict=True)]
        found.append((sum(map(np.sum, stages)), sum(map(np.max, stages))))
    return found
