"""The hardware and software that the figures belong to."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import minidnn as nn
from benchmarks.jobs import THREADS
from benchmarks.workers import BenchmarkError
from minidnn.backends.registry import get_backend
from minidnn.backends.threads import usable_cores

PACKAGES = {
    "numpy": "NumPy",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
PEAK_ROUNDS, PEAK_TRIALS = 20_000_000, 25


def describe(backend: str) -> str:
    nn.set_num_threads(THREADS)
    installed = {package.name: package.version for package in metadata.distributions()}
    software = [
        f"{platform.system()} {platform.machine()}",
        f"Python {platform.python_version()}",
        *(f"{title} {installed[name]}" for name, title in PACKAGES.items() if name in installed),
        f"minidnn {nn.__version__} ({backend}: {get_backend(backend).describe()})",
    ]
    return f"{_processor()}, {usable_cores()} usable cores; {', '.join(software)}."


def separate_cores() -> list[int]:
    """THREADS of the usable processors, no two of them on one core if that can be avoided."""
    usable, by_core = sorted(os.sched_getaffinity(0)), {}
    for number in usable:
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        by_core[siblings.read_text() if siblings.exists() else number] = number
    return (list(by_core.values()) if len(by_core) >= THREADS else usable)[:THREADS]


def _processor() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    # A virtual machine may give no more than the brand as the name.
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return name


@functools.cache
def peak_flops() -> float:
    """Multiply-adds on THREADS cores: the best of many short trials."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_peak.c"), f"{folder}/fma_peak.so"
        try:
            subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(f"measuring the FMA peak needs a C compiler: {error}") from None
        loop = ctypes.CDLL(library).multiply_add
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_double
    speeds = []
    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(PEAK_TRIALS):
            start = time.perf_counter()
            operations = sum(threads.map(loop, [PEAK_ROUNDS] * THREADS))
            speeds.append(operations / (time.perf_counter() - start))
    return float(max(speeds))
