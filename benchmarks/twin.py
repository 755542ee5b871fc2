"""A network's PyTorch copy, weights included, as straight-line code that torch.fx generates.

Signals become images of one row, since only those get PyTorch's channels-last kernels and
ONNX Runtime's blocked ones.
"""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

import minidnn as nn
from minidnn.buffers import Array, Shape

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
RECTIFIERS: dict[str, Callable[..., torch.nn.Module]] = {
    "ReLU": torch.nn.ReLU,
    "ReLU6": torch.nn.ReLU6,
    "LeakyReLU": torch.nn.LeakyReLU,
    "SiLU": torch.nn.SiLU,
}


def to_torch(array: Array, channels_last: bool) -> torch.Tensor:
    """A batch with PyTorch's order of axes, in either memory layout."""
    tensor = torch.from_numpy(array[:, None] if array.ndim == 3 else array).movedim(-1, 1)
    return tensor if channels_last else tensor.contiguous()


def to_numpy(tensor: torch.Tensor) -> Array:
    return np.asarray(tensor.detach().movedim(1, -1).cpu().numpy())


def twin(net: nn.Network, channels_last: bool) -> torch.nn.Module:
    graph, modules = fx.Graph(), {}
    nodes = {net.input: graph.placeholder("x")}
    readers = Counter(tensor for layer in net.layers for tensor in _inputs(layer))
    flattened: Shape | None = None  # Until a Dense has taken the order of its rows from it.
    for layer in net.layers:
        x, *more = (nodes[tensor] for tensor in _inputs(layer))
        if isinstance(layer, nn.Add):
            node = graph.call_function(operator.add, (x, *more))
        elif isinstance(layer, nn.Concat):
            node = graph.call_function(torch.cat, ([x, *more], 1))
        elif isinstance(layer, nn.Rescale):
            node = graph.call_function(torch.mul, (x, layer.scale))
            if layer.offset:
                node = graph.call_function(torch.add, (node, layer.offset))
        elif isinstance(layer, nn.Flatten):
            if channels_last:
                x = graph.call_method("permute", (x, 0, 2, 3, 1))
            else:
                flattened = layer.input.shape
            node = graph.call_method("flatten", (x, 1))
        else:
            name = f"layer_{layer.name}"
            if isinstance(layer, nn.Dense):
                modules[name], flattened = _linear(layer, flattened), None
            else:
                modules[name] = _module(layer, in_place=readers[layer.input] == 1)
            node = graph.call_module(name, (x,))
        nodes[layer.output] = node
    graph.output(nodes[net.output])
    module = fx.GraphModule(modules, graph)
    if channels_last:
        for parameter in module.parameters():
            if parameter.ndim in CHANNELS_LAST:
                parameter.data = parameter.data.to(memory_format=CHANNELS_LAST[parameter.ndim])
    return module


def _inputs(layer: nn.Layer) -> list[Any]:
    return layer.input if isinstance(layer.input, list) else [layer.input]


def _module(layer: Any, in_place: bool) -> torch.nn.Module:
    kind = re.sub("[123]D$", "", type(layer).__name__)
    if kind in RECTIFIERS:
        # SiLU's gradient needs its input, which PyTorch would have to copy first.
        return RECTIFIERS[kind](inplace=in_place and kind != "SiLU")
    rank = max(len(layer.input.shape) - 1, 2)
    make: Any = getattr(torch.nn, f"{kind}{rank}d", None)
    module: torch.nn.Module
    match kind:
        case "Conv":
            module = _convolution(layer, make)
        case "BatchNorm":
            make = torch.nn.BatchNorm1d if len(layer.input.shape) == 1 else make
            module = make(layer.input.shape[-1], layer.eps, layer.momentum)
            _load(module, layer.get_weights())
        case "GroupNorm":
            module = torch.nn.GroupNorm(layer.groups, layer.input.shape[-1], layer.eps)
            _load(module, layer.get_weights())
        case "Resize":
            module = torch.nn.Upsample(layer.size, None, layer.mode, layer.align_corners)
        case "MaxPool":
            module = make(*_window(layer), ceil_mode=layer.ceil_mode)
        case "AvgPool":
            module = make(*_window(layer), count_include_pad=layer.count_include_pad)
        case "LPPool":
            module = make(layer.p, *_window(layer)[:2])
        case "AdaptiveAvgPool":
            module = make(layer.output_size)
        case "FractionalMaxPool":
            module = make(layer.kernel_size, layer.output_size)
        case "GlobalAvgPool":
            module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        case "GRU" | "LSTM" if not (layer.return_sequences or layer.bidirectional):
            cell = getattr(torch.nn, kind)(layer.input.shape[-1], layer.units)
            module = _LastState(_load(cell, [array.T for array in layer.get_weights()]))
        case "Dropout":
            module = torch.nn.Dropout(layer.rate)
        case "Tanh":
            module = torch.nn.Tanh()
        case _:
            raise NotImplementedError(f"the benchmark has no PyTorch twin for {layer!r}")
    return module


class _LastState(torch.nn.Module):
    """Time goes first, which is how PyTorch's cells work inside."""

    def __init__(self, cell: torch.nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: torch.Tensor) -> Any:
        _, state = self.cell(x.flatten(2).permute(2, 0, 1))
        return (state[0] if isinstance(state, tuple) else state)[0]


def _window(layer: Any) -> tuple[Shape, Shape, Shape]:
    """Kernel, stride and padding. PyTorch pads both ends alike."""
    if layer.padding == "same":
        padding = tuple(size // 2 for size in layer.kernel_size)
    else:
        padding = tuple(before for before, _ in layer.padding)
    if len(padding) == 1:
        return (1, *layer.kernel_size), (1, *layer.stride), (0, *padding)
    return layer.kernel_size, layer.stride, padding


def _convolution(layer: Any, make: Callable[..., torch.nn.Module]) -> torch.nn.Module:
    channels = layer.input.shape[-1]
    module = make(
        channels, layer.filters, *_window(layer), groups=layer.groups, bias=layer.use_bias
    )
    kernel, *bias = layer.get_weights()
    return _load(module, [np.moveaxis(kernel, (-1, -2), (0, 1)), *bias])


def _linear(layer: nn.Dense, flattened: Shape | None) -> torch.nn.Module:
    kernel, *bias = layer.get_weights()
    if flattened is not None:
        by_position = kernel.reshape(math.prod(flattened[:-1]), flattened[-1], layer.units)
        kernel = by_position.swapaxes(0, 1).reshape(kernel.shape)
    return _load(torch.nn.Linear(len(kernel), layer.units, layer.use_bias), [kernel.T, *bias])


def _load(module: torch.nn.Module, arrays: Sequence[Array]) -> torch.nn.Module:
    held = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    for tensor, array in zip(held, arrays, strict=True):
        tensor.copy_(torch.tensor(array).reshape(tensor.shape))
    return module
