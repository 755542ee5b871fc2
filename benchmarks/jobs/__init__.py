"""What runs in the worker processes: one module for each side of a comparison."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from minidnn.buffers import Array

# How many samples both sides answer, untimed, to show that they compute the same.
COMPARED_SAMPLES = 2


class Job(NamedTuple):
    run: Callable[[], object]  # Returns once the work is done, on a GPU too.
    answer: Array | None = None
    steps: int = 1  # Times are reported for one of a run's steps.
