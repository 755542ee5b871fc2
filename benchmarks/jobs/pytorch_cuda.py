"""PyTorch on a GPU: tuned cuDNN with TF32 allowed, fused Adam, and the data on the device."""

from __future__ import annotations

import torch

from benchmarks import workloads
from benchmarks.jobs import COMPARED_SAMPLES, Job
from benchmarks.jobs.pytorch import Step, epoch, inference, training_step
from benchmarks.twin import to_numpy, to_torch, twin
from benchmarks.workloads import BATCH

STEPS_BEFORE_CAPTURE = 3


def describe() -> str | None:
    if not torch.cuda.is_available():
        return None
    cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    return f"CUDA {torch.version.cuda} and cuDNN {cudnn}"


def train(name: str, steps: int, epochs: int, captured: bool, channels_last: bool) -> Job:
    net = workloads.network(name, "numpy")
    images, labels = workloads.training_data(name, steps * BATCH)
    x, y = to_torch(images, channels_last), torch.from_numpy(labels)
    model = twin(net, channels_last)
    # On the CPU, since TF32 is coarser than the comparison's tolerance.
    answer = to_numpy(inference(model, x[:COMPARED_SAMPLES]))

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    x, y, model = x.cuda(), y.cuda(), model.cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=captured)
    step = training_step(model, optimizer)
    if captured:
        step = _as_graph(step, x[:BATCH].clone(), y[:BATCH].clone())

    def run() -> None:
        for _ in range(epochs):
            epoch(step, x, y, BATCH, channels_last)
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return Job(run, answer, steps * epochs)


def _as_graph(step: Step, fixed_x: torch.Tensor, fixed_y: torch.Tensor) -> Step:
    """The whole step as one CUDA graph, which reads its batch from the fixed tensors."""
    # cuDNN's tuning and the optimizer's first allocations cannot be captured.
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(STEPS_BEFORE_CAPTURE):
            step(fixed_x, fixed_y)
    torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(fixed_x, fixed_y)

    # The graph writes to the model and the optimizer, which only `step` keeps alive.
    def replay(x: torch.Tensor, y: torch.Tensor, _kept: Step = step) -> None:
        fixed_x.copy_(x)
        fixed_y.copy_(y)
        graph.replay()

    return replay
