"""minidnn, through its public calls."""

from __future__ import annotations

import numpy as np

import minidnn as nn
from benchmarks import workloads
from benchmarks.jobs import COMPARED_SAMPLES, Job
from benchmarks.workloads import BATCH, POOLINGS, random_data
from minidnn.buffers import Array


def train(name: str, steps: int, backend: str, threads: int) -> Job:
    net = workloads.network(name, backend)
    x, y = random_data(net.input_shape, steps * BATCH)

    def run() -> None:
        nn.set_num_threads(threads)
        net.fit(x, y, batch_size=BATCH, verbose=False)  # Reading its loss waits for a GPU.

    return Job(run, net.predict(x[:COMPARED_SAMPLES]), steps)


def predict(name: str, images: int, backend: str) -> Job:
    net = workloads.network(name, backend)
    x, _ = random_data(net.input_shape, images)
    return Job(lambda: net.predict(x), net.predict(x))


def pool(name: str, backend: str) -> Job:
    net, count = workloads.pooling_network(name, backend), POOLINGS[name].shape[0]
    x, dy = (random_data(shape, count)[0] for shape in (net.input_shape, net.output_shape))

    def run() -> Array:
        net.forward(x, training=True)
        dx: Array = net.backward(dy)
        return dx

    return Job(run, run()[:COMPARED_SAMPLES])


def copy(name: str) -> Job:
    """The yardstick for pooling: NumPy copies the input, on one thread."""
    count, *shape = POOLINGS[name].shape
    x, _ = random_data(tuple(shape), count)
    destination = np.empty_like(x)
    return Job(lambda: np.copyto(destination, x))
