"""PyTorch on the CPU, with nothing in its loop but the step."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import minidnn as nn
from benchmarks import workloads
from benchmarks.jobs import COMPARED_SAMPLES, Job, resident_bytes
from benchmarks.twin import to_numpy, to_torch, twin
from benchmarks.workloads import BATCH, POOLINGS, random_data

Step = Callable[[torch.Tensor, torch.Tensor], None]
EVALUATION_BATCH = 128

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


def epoch(
    step: Step, x: torch.Tensor, y: torch.Tensor, batch_size: int, channels_last: bool
) -> None:
    """Shuffled, as `fit` is. Rows are gathered as plain memory, which is PyTorch's fastest way."""
    rows = x.movedim(1, -1) if channels_last else x
    for chosen in torch.split(torch.randperm(len(x), device=x.device), batch_size):
        batch = rows.index_select(0, chosen)
        step(batch.movedim(-1, 1) if channels_last else batch, y.index_select(0, chosen))


def inference(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    model.eval()
    with torch.no_grad():
        output: torch.Tensor = model(x)
    model.train()
    return output


def train(name: str, steps: int, channels_last: bool) -> Job:
    net = workloads.network(name, "numpy")
    images, labels = workloads.training_data(name, steps * BATCH)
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


def peak_memory(source: str) -> int:
    data = nn.data.load(source)
    _follow_recipe("convnet", data, None, epochs=1, seed=0)
    return resident_bytes(peak=True)


def default_recipe(source: str, epochs: int | None, seed: int) -> tuple[float, float]:
    data = nn.data.load(source)
    return _follow_recipe("default", data, data.test, epochs, seed)


def _follow_recipe(
    name: str, data: nn.data.Dataset, test: nn.data.Dataset | None, epochs: int | None, seed: int
) -> tuple[float, float]:
    """Seconds and test accuracy. As in minidnn, images stay bytes, and each epoch is scored."""
    net, epochs, batch_size = workloads.recipe(name, data, "numpy", epochs, seed)
    torch.manual_seed(seed)
    model = twin(net, channels_last=True)
    step = mirrored_step(net, model)
    x, y = _tensors(data)
    start, accuracy = time.perf_counter(), float("nan")
    for _ in range(epochs):
        epoch(step, x, y, batch_size, channels_last=True)
        if test is not None:
            accuracy = _accuracy(model, *_tensors(test))
    return time.perf_counter() - start, accuracy


def mirrored_step(net: nn.Network, model: torch.nn.Module) -> Step:
    """With the network's own optimizer settings, schedule and loss."""
    ours: Any = net.optimizer
    optimizer = getattr(torch.optim, type(ours).__name__)(
        model.parameters(), 0.0, ours.betas, ours.eps, ours.weight_decay, fused=True
    )
    step = training_step(model, optimizer, net.loss.label_smoothing)
    rates = map(ours.lr, itertools.count())

    def scheduled(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.param_groups[0]["lr"] = next(rates)
        step(x, y)

    return scheduled


def _tensors(data: nn.data.Dataset) -> tuple[torch.Tensor, torch.Tensor]:
    images = np.require(data.x[:], requirements="W")
    return to_torch(images, channels_last=True), torch.from_numpy(data.y)


def _accuracy(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    guesses = [inference(model, batch).argmax(1) for batch in torch.split(x, EVALUATION_BATCH)]
    return float((torch.cat(guesses) == y).double().mean())
