"""What is measured. Each network is defined here once, and the peers' copies derive from it.

A baseline's process imports this too, with an older minidnn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import minidnn as nn
from minidnn.buffers import Array, Shape

if TYPE_CHECKING:
    from minidnn.graph.layer import Tensor
    from minidnn.recipes.models import Recipe

CLASSES, BATCH = 10, 64
Step = Callable[["Tensor"], "Tensor"]


def _chain(x: Tensor, steps: Sequence[Step]) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def _normed(
    filters: int, kernel: int | Shape, stride: int = 1, padding: int | Shape = 0, groups: int = 1
) -> list[Step]:
    convolution = nn.Conv2D(filters, kernel, stride, padding, groups=groups, use_bias=False)
    return [convolution, nn.BatchNorm()]


def _residual(filters: int, stride: int) -> Step:
    def block(x: Tensor) -> Tensor:
        path: list[Step] = [*_normed(filters, 3, stride, 1), nn.ReLU(), *_normed(filters, 3, 1, 1)]
        y = _chain(x, path)
        skip = x if stride == 1 else nn.Conv2D(filters, 1, stride)(x)
        return nn.ReLU()(nn.Add()([skip, y]))

    return block


def _resnet18() -> list[Step]:
    steps: list[Step] = [*_normed(64, 7, 2, 3), nn.ReLU(), nn.MaxPool2D(3, 2, 1)]
    for filters, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        steps += [_residual(filters, stride), _residual(filters, 1)]
    return [*steps, nn.GlobalAvgPool2D()]


def _separable(channels: int, filters: int, stride: int, activation: type[nn.Layer]) -> list[Step]:
    depthwise = _normed(channels, 3, stride, 1, groups=channels)
    return [*depthwise, activation(), *_normed(filters, 1), activation()]


def _lenet() -> list[Step]:
    return [
        *(nn.Conv2D(6, 5, padding="same"), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(16, 5), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Flatten(), nn.Dense(120), nn.ReLU(), nn.Dense(84), nn.ReLU()),
    ]


def _convnet() -> list[Step]:
    return [
        *(nn.Conv2D(32, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(64, 3), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Flatten(), nn.Dropout(0.5)),
    ]


def _cifar() -> list[Step]:
    steps: list[Step] = []
    for filters in (32, 32, 64):
        steps += [nn.Conv2D(filters, 5, padding="same"), nn.MaxPool2D(2), nn.ReLU()]
    return [*steps, nn.Flatten(), nn.Dense(64), nn.ReLU()]


def _resnet8() -> list[Step]:
    blocks = [_residual(16, 1), _residual(32, 2), _residual(64, 2)]
    return [*_normed(16, 3, 1, 1), nn.ReLU(), *blocks, nn.GlobalAvgPool2D()]


def _dscnn() -> list[Step]:
    steps: list[Step] = [*_normed(64, (10, 4), 2, (5, 1)), nn.ReLU()]
    for _ in range(4):
        steps += _separable(64, 64, 1, nn.ReLU)
    return [*steps, nn.GlobalAvgPool2D()]


def _photo() -> list[Step]:
    """The classifier of image-folder tutorials."""
    steps: list[Step] = []
    for filters in (16, 32, 64, 64):
        steps += [nn.Conv2D(filters, 3, padding="same"), nn.ReLU(), nn.MaxPool2D(2)]
    return [*steps, nn.Flatten(), nn.Dense(64), nn.ReLU()]


def _signal() -> list[Step]:
    """Activity recognition from six sensor channels."""
    steps: list[Step] = []
    for filters, kernel in ((32, 7), (64, 5), (64, 3)):
        steps += [nn.Conv1D(filters, kernel, padding="same"), nn.ReLU(), nn.MaxPool1D(2)]
    return [*steps, nn.GlobalAvgPool1D()]


def _gru() -> list[Step]:
    """The same task, with a state carried over all 128 steps."""
    return [nn.Conv1D(32, 5, padding="same"), nn.ReLU(), nn.GRU(64)]


def _lstm() -> list[Step]:
    """PyTorch has a oneDNN kernel for this cell. The widths fill no vector."""
    return [nn.Conv1D(27, 5, padding="same"), nn.ReLU(), nn.LSTM(50)]


def _vgg() -> list[Step]:
    steps: list[Step] = []
    for filters in (16, 32, 64):
        for _ in range(2):
            steps += [*_normed(filters, 3, 1, 1), nn.ReLU()]
        steps.append(nn.MaxPool2D(2))
    return [*steps, nn.Flatten(), nn.Dense(128), nn.ReLU(), nn.Dropout(0.5)]


def _mobilenet() -> list[Step]:
    steps: list[Step] = [*_normed(16, 3, 2, 1), nn.ReLU6()]
    for channels, filters, stride in ((16, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)):
        steps += _separable(channels, filters, stride, nn.ReLU6)
    return [*steps, nn.GlobalAvgPool2D()]


def _bottleneck(channels: int, expansion: int, kernel: int, stride: int, filters: int) -> Step:
    def block(x: Tensor) -> Tensor:
        wide = channels * expansion
        path: list[Step] = [*_normed(wide, 1), nn.SiLU()] if expansion > 1 else []
        path += [*_normed(wide, kernel, stride, kernel // 2, groups=wide), nn.SiLU()]
        y = _chain(x, [*path, *_normed(filters, 1)])
        return nn.Add()([x, y]) if stride == 1 and channels == filters else y

    return block


def _inverted() -> list[Step]:
    """Inverted residuals, as in MobileNetV2 and EfficientNet."""
    blocks = [(16, 1, 3, 1, 16), (16, 4, 3, 2, 24), (24, 4, 3, 1, 24)]
    blocks += [(24, 4, 5, 2, 40), (40, 4, 5, 1, 40), (40, 4, 3, 2, 80)]
    steps: list[Step] = [*_normed(16, 3, 2, 1), nn.SiLU(), *(_bottleneck(*b) for b in blocks)]
    return [*steps, *_normed(256, 1), nn.SiLU(), nn.GlobalAvgPool2D()]


def _tanh() -> list[Step]:
    """Average pools, and sizes that fill no vector."""
    return [
        *(nn.Conv2D(11, 5), nn.Tanh(), nn.AvgPool2D(2)),
        *(nn.Conv2D(23, 4), nn.Tanh(), nn.AvgPool2D(2)),
        *(nn.Flatten(), nn.Dense(75), nn.Tanh()),
    ]


def _strided() -> list[Step]:
    """Strides in place of pools."""
    steps: list[Step] = []
    for filters, kernel in ((24, 5), (48, 3), (96, 3)):
        steps += [nn.Conv2D(filters, kernel, 2, kernel // 2), nn.LeakyReLU()]
    return [*steps, nn.Flatten()]


def _unet() -> list[Step]:
    """Three levels, with group norm and bilinear upsampling."""

    def block(x: Tensor, filters: int) -> Tensor:
        for _ in range(2):
            x = _chain(x, [nn.Conv2D(filters, 3, 1, 1, use_bias=False), nn.GroupNorm(8), nn.ReLU()])
        return x

    def level(x: Tensor, filters: int = 16) -> Tensor:
        skip = block(x, filters)
        if filters == 64:
            return skip
        deeper = nn.Resize(skip.shape[:2])(level(nn.MaxPool2D(2)(skip), 2 * filters))
        return block(nn.Concat()([skip, deeper]), filters)

    return [level]


class Workload(NamedTuple):
    input_shape: Shape
    body: Callable[[], list[Step]]  # All but the layer that gives the logits.
    labels_pixels: bool = False
    newest_layer: str = "Conv2D"  # A baseline without it sits the network out.


NETWORKS = {
    "lenet": Workload((28, 28, 1), _lenet),
    "convnet": Workload((28, 28, 1), _convnet),
    "cifar": Workload((32, 32, 3), _cifar),
    "resnet8": Workload((32, 32, 3), _resnet8),
    "dscnn": Workload((49, 10, 1), _dscnn),
    "resnet18": Workload((96, 96, 3), _resnet18),
    "inverted": Workload((64, 64, 3), _inverted),
    "photo": Workload((128, 128, 3), _photo),
    "signal": Workload((256, 6), _signal),
    "gru": Workload((128, 6), _gru, newest_layer="GRU"),
    "lstm": Workload((128, 6), _lstm, newest_layer="LSTM"),
    "vgg": Workload((32, 32, 3), _vgg),
    "mobilenet": Workload((48, 48, 3), _mobilenet),
    "tanh": Workload((33, 33, 3), _tanh),
    "strided": Workload((40, 40, 3), _strided),
    "unet": Workload((64, 64, 3), _unet, labels_pixels=True, newest_layer="GroupNorm"),
}
SMALL = ("lenet", "convnet", "cifar", "resnet8", "dscnn")  # For the slower sections.


class Pooling(NamedTuple):
    shape: Shape  # With the batch.
    layer: Callable[[], nn.Layer]


POOLINGS = {
    "max2x2": Pooling((64, 32, 32, 32), lambda: nn.MaxPool2D(2)),
    "avg2x2": Pooling((64, 32, 32, 32), lambda: nn.AvgPool2D(2)),
    "lp2x2": Pooling((64, 32, 32, 32), lambda: nn.LPPool2D(2, 2)),
    "fractional": Pooling((64, 32, 32, 32), lambda: nn.FractionalMaxPool2D(22, 2)),
    "max3x3s2": Pooling((16, 112, 112, 64), lambda: nn.MaxPool2D(3, 2, 1)),
    "adaptive": Pooling((32, 20, 20, 128), lambda: nn.AdaptiveAvgPool2D(7)),
    "max2x2x2": Pooling((8, 16, 32, 32, 32), lambda: nn.MaxPool3D(2)),
}


def can_build(name: str) -> bool:
    return hasattr(nn, NETWORKS[name].newest_layer)


def network(name: str, backend: str, input_shape: Shape | None = None) -> nn.Network:
    """Compiled, and with the same weights in every process."""
    workload = NETWORKS[name]
    steps = [
        *workload.body(),
        nn.Conv2D(CLASSES, 1) if workload.labels_pixels else nn.Dense(CLASSES),
    ]
    net = _compiled(input_shape or workload.input_shape, steps, backend)
    # Biases and statistics leave 0 and 1, or a copy that forgot them would give the same outputs.
    rng, weights = np.random.default_rng(0), net.get_weights()
    moved = [w + rng.uniform(-0.1, 0.1, w.shape) for w in weights]
    net.set_weights([new if w.ndim == 1 else w for w, new in zip(weights, moved, strict=True)])
    return net


def resnet18(side: int, backend: str) -> nn.Network:
    """For ImageNet's thousand classes."""
    return _compiled((side, side, 3), [*_resnet18(), nn.Dense(1000)], backend)


def deep(blocks: int, backend: str) -> nn.Network:
    """So narrow that compiling is nearly all of its first step."""
    steps = [_residual(8, 1) for _ in range(blocks)]
    return _compiled((8, 8, 8), [*steps, nn.GlobalAvgPool2D(), nn.Dense(CLASSES)], backend)


def patches(stride: int, backend: str) -> nn.Network:
    """The first layer makes the strided one compute its data gradient."""
    steps: list[Step] = [nn.Conv2D(4, 1), nn.Conv2D(8, stride, stride), nn.GlobalAvgPool2D()]
    return _compiled((64, 64, 3), [*steps, nn.Dense(CLASSES)], backend)


def _compiled(input_shape: Shape, steps: Sequence[Step], backend: str) -> nn.Network:
    start = nn.Input(input_shape)
    net = nn.Graph(start, _chain(start, steps), backend, seed=0)
    net.compile(nn.Adam(), nn.SoftmaxCrossEntropy())
    return net


def recipe(
    name: str, data: nn.data.Dataset, backend: str, epochs: int | None, seed: int = 0
) -> Recipe:
    """What `minidnn train --model NAME` would train."""
    from minidnn.recipes import models

    sizes = data.x.shape[1:], len(data.class_names), len(data)
    return models.recipe(models.Settings(name, epochs, backend=backend, seed=seed), *sizes)


AUGMENTATIONS: dict[str, Callable[[], nn.Layer]] = {
    "flip": nn.RandomFlip,
    "affine": lambda: nn.RandomAffine(15, 0.1, (0.8, 1.2)),
    "colour": lambda: nn.RandomColor(0.3, 0.3, 0.3),
    "erase": lambda: nn.RandomErase(),  # A baseline may not have it.
}


def augmented_recipe(names: list[str], shape: Shape, backend: str) -> nn.Network:
    from minidnn.recipes import models

    made = models.recipe(models.Settings(backend=backend), shape, CLASSES, samples=2000).network
    scaling, *rest = (
        type(layer)(**layer.get_config())
        for layer in made.layers
        if not type(layer).__name__.startswith("Random")
    )
    net = nn.Sequential(
        [scaling, *(AUGMENTATIONS[name]() for name in names), *rest], shape, backend
    )
    net.compile("adamw", nn.SoftmaxCrossEntropy(0.1))
    return net


def pooling_network(name: str, backend: str) -> nn.Network:
    shape, layer = POOLINGS[name]
    return nn.Sequential([layer()], shape[1:], backend)


def random_data(sample_shape: Shape, count: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, *sample_shape), np.float32), rng.integers(0, CLASSES, count)


def training_data(name: str, count: int, input_shape: Shape | None = None) -> tuple[Array, Array]:
    x, y = random_data(input_shape or NETWORKS[name].input_shape, count)
    if name in NETWORKS and NETWORKS[name].labels_pixels:
        y = np.random.default_rng(0).integers(0, CLASSES, x.shape[:-1])
    return x, y


def flops_per_sample(name: str, training: bool) -> int:
    """By direct convolution. Training adds both gradients, but none for the network's input."""
    net, total = network(name, "numpy"), 0
    for layer in net.layers:
        if isinstance(layer, nn.Dense | nn.Conv1D | nn.Conv2D):
            passes = (2 if layer.input is net.input else 3) if training else 1
            positions = int(np.prod(layer.output.shape[:-1]))
            total += 2 * passes * positions * layer.get_weights()[0].size
        elif isinstance(layer, nn.GRU | nn.LSTM):
            kernels = sum(array.size for array in layer.get_weights() if array.ndim == 2)
            total += 2 * (3 if training else 1) * layer.input.shape[0] * kernels
    return total
