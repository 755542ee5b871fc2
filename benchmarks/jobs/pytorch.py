"""PyTorch on the CPU, with nothing in its loop but the step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.jobs import COMPARED_SAMPLES, Job
from benchmarks.twin import to_numpy, to_torch, twin
from benchmarks.workloads import BATCH, POOLINGS, random_data

Step = Callable[[torch.Tensor, torch.Tensor], None]

# As minidnn does. Threads inherit the setting, so it comes before PyTorch starts any.
torch.set_flush_denormal(True)


def training_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, label_smoothing: float = 0.0
) -> Step:
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss: Any = torch.nn.functional.cross_entropy(model(x), y, label_smoothing=label_smoothing)
        loss.backward()
        optimizer.step()

    return step


def epoch(step: Step, x: torch.Tensor, y: torch.Tensor, batch_size: int, last: bool) -> None:
    """Shuffled, as `fit` is. Rows are gathered as plain memory, which is PyTorch's fastest way."""
    rows = x.movedim(1, -1) if last else x
    for chosen in torch.randperm(len(x), device=x.device).split(batch_size):
        batch = rows.index_select(0, chosen)
        step(batch.movedim(-1, 1) if last else batch, y.index_select(0, chosen))


def inference(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    model.eval()
    with torch.no_grad():
        output: torch.Tensor = model(x)
    model.train()
    return output


def train(name: str, steps: int, channels_last: bool) -> Job:
    net = workloads.network(name, "numpy")
    images, labels = random_data(net.input_shape, steps * BATCH)
    x, y = to_torch(images, channels_last), torch.from_numpy(labels)
    model = twin(net, channels_last)
    step = training_step(model, torch.optim.Adam(model.parameters(), fused=True))
    answer = to_numpy(inference(model, x[:COMPARED_SAMPLES]))
    return Job(lambda: epoch(step, x, y, BATCH, channels_last), answer, steps)


def pool(name: str, channels_last: bool) -> Job:
    net, count = workloads.pooling_network(name, "numpy"), POOLINGS[name].shape[0]
    x, dy = (
        to_torch(random_data(shape, count)[0], channels_last)
        for shape in (net.input_shape, net.output_shape)
    )
    model = twin(net, channels_last)
    x.requires_grad_()

    def run() -> torch.Tensor:
        return torch.autograd.grad(model(x), x, dy)[0]

    # Each side draws its own fractional windows.
    return Job(run, None if name == "fractional" else to_numpy(run()[:COMPARED_SAMPLES]))
