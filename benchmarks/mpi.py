"""Two one-thread MPI ranks against one: python -m benchmarks.mpi

Times `fit` on random data. Each figure is the median over jobs that are launched in turns.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from minidnn.diagnostics.reports import format_table
from minidnn.recipes.models import Settings, recipe

CASES = [(name, batch) for name in ("lenet", "convnet") for batch in (64, 256)]
SAMPLES = 4096
LAUNCH_TIMEOUT_SECONDS = 1800


def step_times(backend: str, seconds: float) -> list[float]:
    """On each rank: the median seconds per step of each case, after as long a warm-up."""
    from mpi4py import MPI

    comm, rng = MPI.COMM_WORLD, np.random.default_rng(0)
    x, y = rng.random((SAMPLES, 28, 28, 1), np.float32), rng.integers(0, 10, SAMPLES)
    medians = []
    for name, batch in CASES:
        net = recipe(Settings(name, backend=backend), x.shape[1:], 10, SAMPLES, (0, 1)).network
        net.compile("adam", "softmax_cross_entropy")
        for _ in ("warm-up", "measurement"):
            times: list[float] = []
            while comm.bcast(sum(times) < seconds):
                start = time.perf_counter()
                net.fit(x, y, epochs=2, batch_size=batch, verbose=False, comm=comm)
                times.append(time.perf_counter() - start)
        medians.append(statistics.median(times) / (2 * SAMPLES / batch))
    return medians if comm.Get_rank() == 0 else []


def launch(ranks: int) -> list[float]:
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        sys.exit("mpiexec was not found: pip install mpi4py mpich")
    worker = [sys.executable, "-m", "benchmarks.mpi", "--worker", *sys.argv[1:]]
    output = subprocess.check_output(
        [mpiexec, "-n", str(ranks), *worker],
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        timeout=LAUNCH_TIMEOUT_SECONDS,
    )
    return list(json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="avx")
    parser.add_argument("--seconds", type=float, default=1.0, help="per case and job")
    parser.add_argument("--rounds", type=int, default=3, help="jobs of each size")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        if times := step_times(options.backend, options.seconds):
            print(json.dumps(times))
        return

    ones, twos = np.median([(launch(1), launch(2)) for _ in range(options.rounds)], axis=0)
    rows = [
        (name, batch, f"{one * 1e3:.2f}", f"{two * 1e3:.2f}", f"{one / two:.2f}")
        for (name, batch), one, two in zip(CASES, ones, twos, strict=True)
    ]
    header = "network", "global batch", "1 rank, ms/step", "2 ranks, ms/step", "speed-up"
    print(format_table([header, *rows], "<>>>>"))


if __name__ == "__main__":
    main()
