"""What a new network costs before its programs are compiled, and what a dropped one leaves."""

from __future__ import annotations

import gc
import time

import numpy as np

import minidnn as nn
from benchmarks import workloads
from benchmarks.jobs import resident_bytes
from benchmarks.workloads import random_data


def batch_sizes(shuffled: bool, backend: str) -> float:
    net = workloads.network("convnet", backend)
    x, _ = random_data(net.input_shape, 32)
    sizes = np.repeat(np.arange(1, 33), 20)
    if shuffled:
        np.random.default_rng(0).shuffle(sizes)
    start = time.perf_counter()
    for size in sizes:
        net.predict(x[:size])
    return time.perf_counter() - start


def deep_step(blocks: int, backend: str) -> float:
    return _first_step(workloads.deep(blocks, backend))


def strided_step(stride: int, backend: str) -> float:
    return _first_step(workloads.patches(stride, backend))


def _first_step(net: nn.Network) -> float:
    x, y = random_data(net.input_shape, 2)
    start = time.perf_counter()
    net.train_step(x, y)
    return time.perf_counter() - start


def drop_networks(count: int, backend: str) -> list[tuple[int, int]]:
    """The bytes added to the process, before and after each `del`."""
    gc.disable()
    held, start = [], resident_bytes(peak=False)
    for _ in range(count):
        net = workloads.resnet18(64, backend)
        net.train_step(*random_data(net.input_shape, 2))
        alive = resident_bytes(peak=False)
        del net
        held.append((alive - start, resident_bytes(peak=False) - start))
    return held
