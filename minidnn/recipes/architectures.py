"""ResNet and MobileNetV3 up to their pooled features, with each layer named as in timm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from minidnn import layers
from minidnn.graph.layer import Layer, Tensor
from minidnn.layers import HardSwish, ReLU


def _normed(
    x: Tensor, names: tuple[str, str], filters: int, kernel: int, stride: int = 1, groups: int = 1
) -> Tensor:
    """A convolution and its batch norm."""
    convolution = layers.Conv2D(
        filters, kernel, stride, kernel // 2, groups=groups, use_bias=False, name=names[0]
    )
    return layers.BatchNorm(name=names[1])(convolution(x))


def resnet(x: Tensor, depths: Sequence[int], has_bottlenecks: bool) -> Tensor:
    """He et al. 2015. A bottleneck strides in its 3×3 convolution, as in torchvision."""
    x = layers.MaxPool2D(3, 2, 1)(ReLU()(_normed(x, ("conv1", "bn1"), 64, 7, stride=2)))
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if has_bottlenecks:
                steps = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                steps = [(width, 3, stride), (width, 3, 1)]
            x = _residual(x, f"layer{stage + 1}.{block}", steps, stride)
    return layers.GlobalAvgPool2D()(x)


def _residual(x: Tensor, name: str, steps: list[tuple[int, int, int]], stride: int) -> Tensor:
    y = x
    for number, (filters, kernel, step) in enumerate(steps, start=1):
        names = f"{name}.conv{number}", f"{name}.bn{number}"
        y = _normed(y if y is x else ReLU()(y), names, filters, kernel, stride=step)
    if y.shape[-1] != x.shape[-1]:
        names = f"{name}.downsample.0", f"{name}.downsample.1"
        x = _normed(x, names, y.shape[-1], 1, stride=stride)
    return ReLU()(layers.Add()([y, x]))


class Block(NamedTuple):
    """An inverted residual."""

    kernel: int
    stride: int
    expanded: int
    squeezed: int  # The width of its squeeze-and-excitation, or 0 for none.
    filters: int
    activation: Callable[[], Layer] = HardSwish


SMALL = (
    [Block(3, 2, 16, 8, 16, ReLU)],
    [Block(3, 2, 72, 0, 24, ReLU), Block(3, 1, 88, 0, 24, ReLU)],
    [Block(5, 2, 96, 24, 40), Block(5, 1, 240, 64, 40), Block(5, 1, 240, 64, 40)],
    [Block(5, 1, 120, 32, 48), Block(5, 1, 144, 40, 48)],
    [Block(5, 2, 288, 72, 96), Block(5, 1, 576, 144, 96), Block(5, 1, 576, 144, 96)],
)
LARGE = (
    [Block(3, 1, 16, 0, 16, ReLU)],
    [Block(3, 2, 64, 0, 24, ReLU), Block(3, 1, 72, 0, 24, ReLU)],
    [Block(5, 2, 72, 24, 40, ReLU), *[Block(5, 1, 120, 32, 40, ReLU)] * 2],
    [Block(3, 2, 240, 0, 80), Block(3, 1, 200, 0, 80), *[Block(3, 1, 184, 0, 80)] * 2],
    [Block(3, 1, 480, 120, 112), Block(3, 1, 672, 168, 112)],
    [Block(5, 2, 672, 168, 160), Block(5, 1, 960, 240, 160), Block(5, 1, 960, 240, 160)],
)


def mobilenetv3(x: Tensor, stages: Sequence[Sequence[Block]], features: int) -> Tensor:
    """Howard et al. 2019."""
    x = HardSwish()(_normed(x, ("conv_stem", "bn1"), 16, 3, stride=2))
    for stage, blocks in enumerate(stages):
        for number, block in enumerate(blocks):
            x = _inverted_residual(x, f"blocks.{stage}.{number}", block)
    last = f"blocks.{len(stages)}.0"
    x = HardSwish()(_normed(x, (f"{last}.conv", f"{last}.bn1"), 6 * x.shape[-1], 1))
    return HardSwish()(layers.Dense(features, name="conv_head")(layers.GlobalAvgPool2D()(x)))


def _inverted_residual(x: Tensor, name: str, block: Block) -> Tensor:
    kernel, stride, width, squeezed, filters, activation = block
    norms = (f"{name}.bn{number}" for number in (1, 2, 3))
    y, projection = x, "conv_pw"
    if width != x.shape[-1]:
        y = activation()(_normed(x, (f"{name}.conv_pw", next(norms)), width, 1))
        projection = "conv_pwl"
    names = f"{name}.conv_dw", next(norms)
    y = activation()(_normed(y, names, width, kernel, stride=stride, groups=width))
    if squeezed:
        gate = layers.Dense(squeezed, name=f"{name}.se.conv_reduce")(layers.GlobalAvgPool2D()(y))
        gate = layers.Dense(width, name=f"{name}.se.conv_expand")(ReLU()(gate))
        y = layers.Multiply()([y, layers.HardSigmoid()(gate)])
    y = _normed(y, (f"{name}.{projection}", next(norms)), filters, 1)
    return layers.Add()([y, x]) if stride == 1 and filters == x.shape[-1] else y
