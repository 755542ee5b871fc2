"""The cupy backend beside PyTorch with cuDNN."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.jobs.ours import Training
from benchmarks.results import Table, figure
from benchmarks.sections import Session
from benchmarks.workers import BenchmarkError
from benchmarks.workloads import BATCH, NETWORKS

# Several epochs share the cost of the upload with which `fit` begins.
STEPS, EPOCHS = 32, 8
MODES = {"eager": False, "graph": True}


def gpu(session: Session) -> Iterator[Table]:
    libraries = session.peer.call("jobs.pytorch_cuda.describe")
    if libraries is None:
        raise BenchmarkError("PyTorch finds no GPU: --gpu needs one, and a CUDA build of PyTorch")
    table = Table(
        "Training step on a GPU against PyTorch",
        f"`fit` in batches of {BATCH} with Adam, in float32, the upload of its data included. "
        f"PyTorch, with {libraries}, has TF32, fused Adam, its faster memory layout and its data "
        "already on the device. It runs eagerly, and with the step captured as a CUDA graph.",
        ["network", "minidnn, ms", "eager, ms", "speed-up", "graph, ms", "speed-up"],
    )
    steps, epochs = (2, 1) if session.quick else (STEPS, EPOCHS)
    for name in session.chosen(NETWORKS):
        sides = {"minidnn": session.training(Training(name, session.backend, steps, epochs))}
        for mode, captured in MODES.items():
            sides[mode] = session.layouts("pytorch_cuda.train", name, steps, epochs, captured)
        ours, eager, graph = session.method.race(sides).values()
        row = [name, figure(ours * 1e3), figure(eager * 1e3), f"{eager / ours:.2f}"]
        table.rows.append([*row, figure(graph * 1e3), f"{graph / ours:.2f}"])
    yield table
