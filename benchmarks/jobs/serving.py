"""The memory that answering requests takes, on either side. PyTorch is never imported."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import minidnn as nn
from benchmarks.jobs import THREADS, resident_bytes
from benchmarks.workloads import random_data
from minidnn.buffers import Array

SIDE = 224


class Serving(NamedTuple):
    batch_sizes: Sequence[int]  # Each thread asks for these in turn.
    threads: int = 1

    def measure(self, load: Callable[[], Callable[[Array], Array]], x: Array) -> tuple[int, Array]:
        """The most that loading and serving add to the process, and one of the answers."""
        before = resident_bytes(peak=False)
        predict, together = load(), threading.Barrier(self.threads)

        def ask(_: int) -> list[Array]:
            together.wait()
            return [predict(x[:size]) for size in self.batch_sizes]

        with ThreadPoolExecutor(self.threads) as pool:
            answers = list(pool.map(ask, range(self.threads)))
        return resident_bytes(peak=True) - before, answers[-1][-1]

    def images(self) -> Array:
        return random_data((SIDE, SIDE, 3), max(self.batch_sizes))[0]


SERVING = {
    "batch sizes 1 to 9": Serving(range(1, 10)),
    "8 threads, one image each": Serving([1] * 3, threads=8),
}


def ours(use: Serving, file: Path, backend: str) -> tuple[int, Array]:
    return use.measure(lambda: nn.load(file, backend=backend).predict, use.images())


def onnx_runtime(use: Serving, file: Path, backend: str) -> tuple[int, Array]:
    import onnxruntime  # type: ignore[import-untyped]

    def load() -> Callable[[Array], Array]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]

    return use.measure(load, np.ascontiguousarray(use.images().transpose(0, 3, 1, 2)))
