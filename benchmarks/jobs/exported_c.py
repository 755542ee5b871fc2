"""An exported network, built as a shared library and called through ctypes."""

from __future__ import annotations

import ctypes

import numpy as np

from benchmarks import workloads
from benchmarks.jobs import Job

ARENA_BYTES = 1 << 26  # More than any needs. Pages that are not touched cost nothing.


def predict(name: str, library: str, output_shape: tuple[int, ...]) -> Job:
    x, _ = workloads.random_data(workloads.NETWORKS[name].input_shape, 1)
    y, arena = np.zeros((1, *output_shape), np.float32), np.zeros(ARENA_BYTES, np.uint8)
    run = ctypes.CDLL(library).model_run
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (x, y, arena)]
    run(*pointers)
    return Job(lambda: run(*pointers), y)
