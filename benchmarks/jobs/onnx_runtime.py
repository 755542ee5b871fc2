"""ONNX Runtime, on a channels-first model of fixed batch size that PyTorch exports."""

from __future__ import annotations

import functools
import io
import warnings
from typing import Any

import onnxruntime  # type: ignore[import-untyped]
import torch

from benchmarks import workloads
from benchmarks.jobs import Job
from benchmarks.twin import to_torch, twin


@functools.lru_cache(maxsize=1)
def exported(name: str, images: int) -> bytes:
    """Batch norm is folded into the convolutions."""
    net = workloads.network(name, "numpy")
    example = to_torch(workloads.random_data(net.input_shape, images)[0], channels_last=False)
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        # The tracing exporter is deprecated, but takes a fraction of its successor's seconds.
        warnings.simplefilter("ignore", DeprecationWarning)
        model = twin(net, channels_last=False).eval()
        torch.onnx.export(model, (example,), file, input_names=["x"], dynamo=False)
    return bytes(file.getvalue())


def predict(name: str, images: int, threads: int) -> Job:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        exported(name, images), options, providers=["CPUExecutionProvider"]
    )
    x, _ = workloads.random_data(workloads.NETWORKS[name].input_shape, images)
    feeds = {"x": to_torch(x, channels_last=False).numpy()}
    outputs = [output.name for output in session.get_outputs()]
    return Job(lambda: session.run(outputs, feeds), session.run(outputs, feeds)[0])
