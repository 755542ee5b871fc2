"""A float64 PyTorch network built from a `Plan`. Of minidnn it uses only weights and dropout masks.

Its values are channels-first throughout. Importing this needs torch.
"""

import itertools
import math
import re

import numpy as np
import torch
from torch.nn import functional

import minidnn as nn

# A value this close to a kink or a rival maximum, relative to its array, may round to either side.
NEAR = 1e-5
# Closer than this is a copy of the same value, where both libraries follow the same rule.
SAME = 1e-13

ACTIVATIONS = {  # name: (function, its kinks)
    "ReLU": (functional.relu, [0]),
    "ReLU6": (functional.relu6, [0, 6]),
    "LeakyReLU": (functional.leaky_relu, [0]),
    "ELU": (functional.elu, []),
    "SELU": (functional.selu, [0]),
    "GELU": (functional.gelu, []),
    "SiLU": (functional.silu, []),
    "HardSwish": (functional.hardswish, [-3, 3]),
    "HardSigmoid": (functional.hardsigmoid, [-3, 3]),
    "Sigmoid": (torch.sigmoid, []),
    "Tanh": (torch.tanh, []),
    "ScaledTanh": (lambda x: 1.7159 * torch.tanh(2 * x / 3), []),
    "Softplus": (functional.softplus, []),
    "Softsign": (functional.softsign, []),
    "Asinh": (torch.asinh, []),
}


def last(x):
    return x.movedim(1, -1)


def first(x):
    return x.movedim(-1, 1)


def _per_axis(value, rank):
    return (value,) * rank if isinstance(value, int) else tuple(value)


def _pad(x, pairs, value=0.0):
    return functional.pad(x, [cells for pair in pairs[::-1] for cells in pair], value=value)


def _of_rank(name, x):
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _torch_kernel(kernel):
    return kernel.permute(-1, -2, *range(kernel.ndim - 2)).contiguous()


def conv(x, kernel, bias=None, *, stride=1, padding=0, dilation=1, groups=1, **others):
    rank = x.ndim - 2
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    if padding == "same":
        axes = zip(x.shape[2:], kernel.shape[:rank], stride, dilation, strict=True)
        totals = [
            max((math.ceil(length / step) - 1) * step + (size - 1) * gap + 1 - length, 0)
            for length, size, step, gap in axes
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    x = _pad(x, [_per_axis(pair, 2) for pair in _per_axis(padding, rank)])
    if "connection_table" in others:
        kernel = kernel * torch.tensor(others["connection_table"])
    return _of_rank("conv", x)(
        x.contiguous(), _torch_kernel(kernel), bias, stride, 0, dilation, groups
    )


def conv_transpose(x, kernel, bias=None, *, filters, kernel_size, use_bias=True, **arguments):
    return functional.conv_transpose2d(x, _torch_kernel(kernel), bias, **arguments)


def rescale(x, scale, offset):
    return first(last(x) * torch.tensor(scale, dtype=x.dtype) + offset)


# Each takes the inputs, then the weights, then the layer's arguments by name.
SMOOTH_LAYERS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Dense": lambda x, kernel, bias=0, **_: first(last(x) @ kernel + bias),
    "AvgPool": lambda x, **arguments: _of_rank("avg_pool", x)(x, **arguments),
    "GlobalAvgPool": lambda x: x.flatten(2).mean(2),
    "Rescale": rescale,
    "ChannelScale": lambda x, scale, shift: first(last(x) * scale + shift),
    "LocalResponseNorm": lambda x, **arguments: functional.local_response_norm(x, **arguments),
    "Softmax": lambda x: x.softmax(1),
    "Flatten": lambda x: last(x).flatten(1),
    "Reshape": lambda x, shape: first(last(x).reshape(len(x), *shape)),
    "Permute": lambda x, axes: first(last(x).permute(0, *axes)),
    "Slice": lambda x, start, stop, axis=-1: first(last(x).narrow(axis, start, stop - start)),
    "ZeroPad": lambda x, padding: _pad(x, padding),
    "Upsample": lambda x, size: functional.interpolate(x, scale_factor=size),
    "Add": lambda a, b: a + b,
    "Multiply": lambda a, b: a * b.reshape(*b.shape, *(1,) * (a.ndim - b.ndim)),
    "Concat": lambda *parts: torch.cat(parts, 1),
}


class DropoutMasks:
    """The masks that a network of this plan will draw, read from a network of dropouts alone."""

    def __init__(self, plan):
        uses = enumerate(plan.uses, plan.input_count)
        rates = {at: spec.arguments["rate"] for at, (spec, _) in uses if spec.kind == "Dropout"}
        self.shapes = {at: plan.shapes[at] for at in rates}
        if rates:
            inputs = [nn.Input(shape) for shape in self.shapes.values()]
            outputs = [nn.Dropout(rate)(x) for rate, x in zip(rates.values(), inputs, strict=True)]
            self.probe = nn.Graph(inputs, outputs, "numpy", plan.seed)

    def draw(self, count):
        if not self.shapes:
            return {}
        ones = [np.ones((count, *shape)) for shape in self.shapes.values()]
        masks = self.probe.forward(ones, training=True)
        masks = masks if isinstance(masks, list) else [masks]
        pairs = zip(self.shapes, masks, strict=True)
        return {at: first(torch.tensor(mask != 0)) for at, mask in pairs}


class NearTie(Exception):
    """Rounding could send this batch's gradient another way, so it must be redrawn."""


class Twin:
    def __init__(self, plan, net):
        self.plan = plan
        self.weights, self.trainable = {}, []
        for spec in plan.specs:
            arrays = net.get_layer(spec.name).get_weights()
            self.weights[spec.name] = [torch.tensor(array, dtype=torch.float64) for array in arrays]
            if not spec.frozen:
                self.trainable += [item.requires_grad_() for item in self.weights[spec.name][:2]]
        self._dropout, self._masks = DropoutMasks(plan), {}
        self._batches = itertools.count()

    def get_weights(self):
        return [item.detach().numpy().copy() for items in self.weights.values() for item in items]

    def clear_batch(self, batch, training):
        """Tries `batch(number)` until there is no near-tie: (number, inputs, outputs, loss)."""
        self._masks = self._dropout.draw(self.plan.batch_size) if training else {}
        statistics = [(item, item.clone()) for items in self.weights.values() for item in items[2:]]
        for number in itertools.islice(self._batches, 500):
            x, y = batch(number)
            inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in x]
            try:
                outputs = self._forward(inputs, training)
                return number, inputs, outputs, self._loss(outputs, y if len(outputs) > 1 else [y])
            except NearTie:
                for item, before in statistics:
                    item.copy_(before)
        raise AssertionError(f"every batch had a near-tie:\n{self.plan}")

    def _inward(self, x):
        return x if self.plan.data_format == "channels_first" else first(x)

    def _forward(self, inputs, training):
        values, winners = list(map(self._inward, inputs)), {}
        for spec, reads in self.plan.uses:
            kind, operands = re.sub("[123]D$", "", spec.kind), [values[read] for read in reads]
            x, weights = operands[0], self.weights[spec.name]
            if kind in ACTIVATIONS:
                function, kinks = ACTIVATIONS[kind]
                for kink in kinks:
                    _refuse_near(x - kink, x)
                y = function(x)
            elif kind == "BatchNorm":
                learns = training and not spec.frozen
                y = functional.batch_norm(x, *weights[2:], *weights[:2], learns, **spec.arguments)
            elif kind == "Dropout":
                y = x * self._masks[len(values)] / (1 - spec.arguments["rate"]) if training else x
            elif kind == "MaxPool":
                _refuse_rival_maxima(x, **spec.arguments)
                y, indices = _of_rank("max_pool", x)(x, return_indices=True, **spec.arguments)
                winners[spec.name] = indices, x.shape[2:]
            elif kind == "GlobalMaxPool":
                _refuse_rival_maxima(x, x.shape[2:])
                y = _of_rank("max_pool", x)(x, x.shape[2:]).flatten(1)
            elif kind == "MaxUnpool":
                indices, size = winners[spec.arguments["pool"]]
                y = _of_rank("max_unpool", x)(x, indices, 2, output_size=size)
            else:
                y = SMOOTH_LAYERS[kind](*operands, *weights, **spec.arguments)
            values.append(y)
        outputs = [values[at] for at in self.plan.outputs]
        return outputs if self.plan.data_format == "channels_first" else list(map(last, outputs))

    def _loss(self, outputs, targets):
        total = 0
        heads = zip(outputs, targets, self.plan.losses, self.plan.loss_weights, strict=True)
        for y, target, (kind, arguments), weight in heads:
            target = torch.tensor(target)
            if kind == "SoftmaxCrossEntropy":
                loss = functional.cross_entropy(self._inward(y), target, **arguments)
            elif kind == "CrossEntropy":
                loss = functional.nll_loss(self._inward(y).log(), target)
            elif kind == "SigmoidCrossEntropy":
                loss = functional.binary_cross_entropy_with_logits(y, target.double())
            elif kind == "MAE":
                _refuse_near(y - target, y)
                loss = functional.l1_loss(y, target.double())
            else:
                loss = functional.mse_loss(y, target.double())
            total = total + weight * loss
        return total


def _refuse_near(distances, x):
    scale, distances = x.detach().square().mean().sqrt(), distances.detach().abs()
    if ((distances > SAME * scale) & (distances < NEAR * scale)).any():
        raise NearTie


def _refuse_rival_maxima(x, kernel_size, stride=None, padding=0, ceil_mode=False):
    rank = x.ndim - 2
    kernel, stride = _per_axis(kernel_size, rank), _per_axis(stride or kernel_size, rank)
    pairs = zip(_per_axis(padding, rank), stride, strict=True)
    pairs = [(cells, cells + (step - 1) * ceil_mode) for cells, step in pairs]
    windows = _pad(x.detach(), pairs, -math.inf)
    for axis in range(rank):
        windows = windows.unfold(2 + axis, kernel[axis], stride[axis])
    windows = windows.flatten(-rank)
    _refuse_near(windows.amax(-1, keepdim=True) - windows, x)
