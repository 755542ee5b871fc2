"""ONNX Runtime, on a channels-first model that PyTorch exports."""

from __future__ import annotations

import functools
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import torch

import minidnn as nn
from benchmarks import workloads
from benchmarks.jobs import Job
from benchmarks.jobs.serving import SIDE
from benchmarks.twin import to_torch, twin
from minidnn.buffers import Array


def _export(net: nn.Network, images: int, **options: Any) -> bytes:
    """Batch norm is folded into the convolutions."""
    example = to_torch(workloads.random_data(net.input_shape, images)[0], channels_last=False)
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        # The tracing exporter is deprecated, but takes a fraction of its successor's seconds.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "Exporting a model to ONNX with a batch_size")  # Fixed.
        model = twin(net, channels_last=False).eval()
        torch.onnx.export(model, (example,), file, input_names=["x"], dynamo=False, **options)
    return bytes(file.getvalue())


@functools.lru_cache(maxsize=1)
def exported(name: str, images: int) -> bytes:
    return _export(workloads.network(name, "numpy"), images)


def images_for(name: str, images: int) -> Array:
    x, _ = workloads.random_data(workloads.NETWORKS[name].input_shape, images)
    return to_torch(x, channels_last=False).numpy()


def save_resnet18(ours: Path, theirs: Path) -> None:
    """One network as each side's file, for any batch size."""
    net = workloads.resnet18(SIDE, "numpy")
    net.save(ours)
    theirs.write_bytes(_export(net, 1, output_names=["y"], dynamic_axes={"x": {0: "batch"}}))


def predict(name: str, images: int, threads: int) -> Job:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        exported(name, images), options, providers=["CPUExecutionProvider"]
    )
    feeds = {"x": images_for(name, images)}
    outputs = [output.name for output in session.get_outputs()]
    answer = np.moveaxis(session.run(outputs, feeds)[0], 1, -1)
    return Job(lambda: session.run(outputs, feeds), answer)
