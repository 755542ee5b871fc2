"""How many threads the CPU backend uses."""

from __future__ import annotations

import math
import os
from pathlib import PurePosixPath

from minidnn import arguments

MAX_THREADS = 256
CGROUP_ROOT = "/sys/fs/cgroup"
CGROUP_MEMBERSHIP = "/proc/self/cgroup"
_threads: int | None = None


def set_num_threads(n: int | None) -> None:
    """Set the `avx` backend's threads, or with None restore the default. No result changes."""
    global _threads
    _threads = None if n is None else arguments.integer("set_num_threads", "n", n, 1, MAX_THREADS)


def get_num_threads() -> int:
    """By default OMP_NUM_THREADS, or else the cores that this process may use."""
    global _threads
    if _threads is None:
        requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
        _threads = min((requested.isdecimal() and int(requested)) or usable_cores(), MAX_THREADS)
    return _threads


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(int(min([cores or 1, *map(math.ceil, _quotas())])), 1)


def _quotas() -> list[float]:
    """The CPU limits, in cores, of this process's control groups and of those above them."""
    groups = [PurePosixPath(line.split(":", 2)[-1]) for line in [*_words(CGROUP_MEMBERSHIP), "/"]]
    paths = {path for group in groups for path in (group, *group.parents)}
    quotas = []
    for path in paths:
        version_1 = f"{CGROUP_ROOT}/cpu{path}/cpu.cfs_"
        limit = _words(f"{CGROUP_ROOT}{path}/cpu.max")
        limit = limit or _words(f"{version_1}quota_us") + _words(f"{version_1}period_us")
        if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
            quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


def _words(path: str) -> list[str]:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read().split()
    except OSError:
        return []
