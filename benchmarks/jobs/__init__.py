"""What runs in the worker processes: one module for each side of a comparison."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from minidnn.buffers import Array

THREADS = 2
PROCESS_STATUS = Path("/proc/self/status")
# How many samples both sides answer, untimed, to show that they compute the same.
COMPARED_SAMPLES = 2


class Job(NamedTuple):
    run: Callable[[], object]  # Returns once the work is done, on a GPU too.
    answer: Array | None = None
    steps: int = 1  # Times are reported for one of a run's steps.


def resident_bytes(peak: bool) -> int:
    """Unlike getrusage's, this peak does not start from the parent process's."""
    field = "VmHWM" if peak else "VmRSS"
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", PROCESS_STATUS.read_text())[0])
