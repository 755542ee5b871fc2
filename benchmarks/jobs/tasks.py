"""The times of the tasks inside one training step."""

from __future__ import annotations

import numpy as np

import minidnn as nn
from benchmarks import workloads
from minidnn.backends.avx.runner import AvxRunner
from minidnn.model import trainer_of


def work_and_chain(name: str, backend: str, threads: int, rounds: int) -> tuple[float, float]:
    """In seconds, from each task's median time, for a step that is cut up for `threads`."""
    net = workloads.network(name, backend)
    trainer = trainer_of(net, "timing")
    batch = trainer.samples(*workloads.random_data(net.input_shape, workloads.BATCH)).whole()
    nn.set_num_threads(threads)
    try:
        runner = trainer.engine.compile(trainer.program(batch))
        if not isinstance(runner, AvxRunner):
            raise nn.BackendError(f"the backend {backend!r} has no tasks to time")
        _cold, *steps = (runner.time_tasks(trainer.feeds(batch)) for _ in range(1 + rounds))
    finally:
        nn.set_num_threads(None)
    stages = [np.median(times, axis=0) for times in zip(*steps, strict=True)]
    return sum(map(np.sum, stages)), sum(map(np.max, stages))
