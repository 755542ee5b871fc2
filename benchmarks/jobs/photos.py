"""ResNet-18 fine-tuned as PyTorch's transfer-learning tutorial does it, without torchvision."""

from __future__ import annotations

import math
import random
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file

import minidnn as nn
from benchmarks.jobs import resident_bytes
from benchmarks.jobs.pytorch import inference, training_step
from minidnn.recipes.imagenet import FILE, MEAN, SOURCES, STD

SIDE, RESIZED_SIDE, BATCH, EVALUATION_BATCH = 224, 256, 4, 16


class Block(torch.nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        self.conv1 = torch.nn.Conv2d(channels, width, 3, stride, 1, bias=False)
        self.bn1 = torch.nn.BatchNorm2d(width)
        self.conv2 = torch.nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = torch.nn.BatchNorm2d(width)
        self.downsample = torch.nn.Sequential()
        if stride > 1:
            self.downsample.append(torch.nn.Conv2d(channels, width, 1, stride, bias=False))
            self.downsample.append(torch.nn.BatchNorm2d(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(torch.relu_(self.bn1(self.conv1(x)))))
        return torch.relu_(y + self.downsample(x))


def resnet18() -> torch.nn.Module:
    """With the weights that `nn.pretrained` uses."""
    parts: OrderedDict[str, torch.nn.Module] = OrderedDict(
        conv1=torch.nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=torch.nn.BatchNorm2d(64),
        relu=torch.nn.ReLU(inplace=True),
        maxpool=torch.nn.MaxPool2d(3, 2, 1),
    )
    for number, (channels, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        parts[f"layer{number}"] = torch.nn.Sequential(Block(channels, width), Block(width, width))
    parts.update(
        pool=torch.nn.AdaptiveAvgPool2d(1), flat=torch.nn.Flatten(), fc=torch.nn.Linear(512, 1000)
    )
    model = torch.nn.Sequential(parts)
    model.load_state_dict(load_file(hf_hub_download(SOURCES["resnet18"].repository, FILE)))
    return model


def tutorial(folder: str, goal: float, most_seconds: float) -> tuple[float, float, int, int]:
    """Until an epoch reaches `goal`, or time is up: seconds, best accuracy, epochs, peak bytes."""
    random.seed(0)
    torch.manual_seed(0)
    data = nn.data.load(folder, verbose=False)
    assert data.test is not None
    model = resnet18()
    start = time.perf_counter()
    training = _images(folder, data)
    unseen = _batch([_centre(image) for image in _images(folder, data.test)])
    model.fc = torch.nn.Linear(512, len(data.class_names))
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.1)
    step, labels = training_step(model, optimizer), torch.from_numpy(data.y)

    best, epochs = 0.0, 0
    while not epochs or (best < goal and time.perf_counter() - start < most_seconds):
        for rows in torch.split(torch.randperm(len(data)), BATCH):
            step(_batch([_random_view(training[row]) for row in rows]), labels[rows])
        schedule.step()
        guesses = [inference(model, x).argmax(1) for x in torch.split(unseen, EVALUATION_BATCH)]
        best = max(best, float(np.mean(torch.cat(guesses).numpy() == data.test.y)))
        epochs += 1
    return time.perf_counter() - start, best, epochs, resident_bytes(peak=True)


def _images(folder: str, part: nn.data.Dataset) -> list[Image.Image]:
    paths = (Path(folder, path) for path in part.paths or ())
    return [Image.fromarray(nn.data.read_image(path, channels=3)) for path in paths]


def _batch(images: list[Image.Image]) -> torch.Tensor:
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images]))
    mean, std = (torch.tensor(255 * values, dtype=torch.float32) for values in (MEAN, STD))
    return ((pixels - mean) / std).permute(0, 3, 1, 2)


def _centre(image: Image.Image) -> Image.Image:
    """Resize(256), then CenterCrop(224)."""
    side = min(image.size) * SIDE / RESIZED_SIDE
    return _cut(image, (image.width - side) / 2, (image.height - side) / 2, side, side)


def _random_view(image: Image.Image) -> Image.Image:
    """RandomResizedCrop(224), then RandomHorizontalFlip()."""
    area = image.width * image.height * random.uniform(0.08, 1)
    aspect = (4 / 3) ** random.uniform(-1, 1)
    width = min(math.sqrt(area * aspect), image.width)
    height = min(math.sqrt(area / aspect), image.height)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    view = _cut(image, left, top, width, height)
    return view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else view


def _cut(image: Image.Image, left: float, top: float, width: float, height: float) -> Image.Image:
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
