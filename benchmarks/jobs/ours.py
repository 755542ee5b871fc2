"""minidnn, through its public calls."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import minidnn as nn
from benchmarks import workloads
from benchmarks.jobs import COMPARED_SAMPLES, THREADS, Job, resident_bytes
from benchmarks.workloads import BATCH, POOLINGS, random_data
from minidnn.buffers import Array, Shape


class Training(NamedTuple):
    network: str
    backend: str
    steps: int  # In an epoch.
    epochs: int = 1
    threads: int = THREADS
    batch_size: int = BATCH
    input_shape: Shape | None = None  # In place of the network's own.

    def data(self) -> tuple[Array, Array]:
        return workloads.training_data(self.network, self.steps * self.batch_size, self.input_shape)

    def fit(self, net: nn.Network, x: Array, y: Array) -> None:
        """`fit` returns each epoch's loss, so it has waited for a GPU."""
        nn.set_num_threads(self.threads)
        net.fit(x, y, epochs=self.epochs, batch_size=self.batch_size, verbose=False)


def train(training: Training) -> Job:
    x, y = training.data()
    net = workloads.network(training.network, training.backend, training.input_shape)
    # Inputs of another size are compared with nobody's.
    answer = None if training.input_shape else net.predict(x[:COMPARED_SAMPLES])
    return Job(lambda: training.fit(net, x, y), answer, training.steps * training.epochs)


def augmented(names: list[str], backend: str, threads: int, steps: int) -> Job:
    """The default recipe at 64×64, with these of AUGMENTATIONS in place of its own."""
    training = Training("default", backend, steps, threads=threads, input_shape=(64, 64, 3))
    net = workloads.augmented_recipe(names, (64, 64, 3), backend)
    x, y = training.data()
    return Job(lambda: training.fit(net, x, y), steps=steps)


def working_memory(training: Training) -> int:
    """The most that building and training the network adds to a process that holds the data."""
    x, y = training.data()
    before = resident_bytes(peak=False)
    training.fit(workloads.network(training.network, training.backend, training.input_shape), x, y)
    return resident_bytes(peak=True) - before


def peak_memory(source: str, backend: str) -> int:
    data = nn.data.load(source)
    net, epochs, batch_size = workloads.recipe("convnet", data, backend, epochs=1)
    net.fit(data, epochs=epochs, batch_size=batch_size, verbose=False)
    return resident_bytes(peak=True)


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
