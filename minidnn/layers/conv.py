"""Dense, convolution and transposed convolution: the layers with a kernel and a bias."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array, Buffer, Shape
from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import Layer, Option, Weight
from minidnn.ir.tables import Connections, Sliding
from minidnn.ir.tape import Tape, volume
from minidnn.layers import initializers
from minidnn.layers.windows import Size, Windowed


class Linear(Layer):
    """A layer with a kernel and a bias."""

    def _set_linear(self, use_bias: Any, initializer: Any) -> None:
        self.use_bias = arguments.flag(self._label, "use_bias", use_bias)
        if initializer is not None:
            arguments.choice(self._label, "initializer", initializer, initializers.NAMES)
        self.initializer: str | None = initializer

    def _kernel_and_bias(
        self, shape: Shape, outputs: int, fans: tuple[float, float], mask: Any = 1
    ) -> list[Weight]:
        def initial(rng: np.random.Generator, default: str) -> Array:
            values = initializers.draw(self.initializer or default, shape, *fans, rng)
            return np.where(mask, values, 0)

        bias = [Weight("bias", (outputs,), 0.0)] if self.use_bias else []
        return [Weight("kernel", shape, initial), *bias]


class Dense(Linear):
    """x @ kernel + bias, on the last axis.

    Weights: the kernel, (inputs, units), and the bias if `use_bias`. `initializer` is "zeros", or
    "he", "glorot" or "lecun" with "_uniform" or "_normal"; by default it suits the next activation.
    """

    _pointwise = True

    def __init__(
        self, units: int, use_bias: bool = True, *, initializer: Option = None, **options: Option
    ) -> None:
        super().__init__(**options)
        self.units = arguments.integer(self._label, "units", units)
        self._set_linear(use_bias, initializer)

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], self.units)

    def _weights(self, *shapes: Shape) -> list[Weight]:
        shape = (shapes[0][-1], self.units)
        return self._kernel_and_bias(shape, self.units, shape)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x = inputs[0].reshape(tape.batch, 1, 1, -1, inputs[0].shape[-1])
        y = tape.new((*x.shape[1:-1], self.units))
        bias = weights[1] if self.use_bias else None
        return tape.emit(ops.Conv(x, volume(weights[0]), bias, y, ops.Window())).y


class ConvND(Linear, Windowed):
    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Any = 0,
        dilation: Size = 1,
        groups: int = 1,
        use_bias: bool = True,
        *,
        connection_table: Any = None,
        initializer: Option = None,
        **options: Option,
    ) -> None:
        """Weights: the kernel, (*kernel_size, channels / groups, filters), and the bias.

        A size is an int, or one per axis. `padding` may also be a (before, after) pair per axis,
        "valid" or "same". With `groups` equal to the channels it is depthwise. `connection_table[i,
        f]` says whether filter f reads channel i, as in LeNet-5. `initializer` is "zeros", or "he",
        "glorot" or "lecun" with "_uniform" or "_normal"; by default it suits the next activation.
        """
        super().__init__(**options)
        self.filters = arguments.integer(self._label, "filters", filters)
        self._set_window(kernel_size, stride, padding, dilation)
        self.groups = arguments.integer(self._label, "groups", groups)
        self._set_linear(use_bias, initializer)
        if self.filters % self.groups:
            raise ShapeError(f"{self._label}: groups {groups} must divide filters {filters}")
        self.connection_table = None if connection_table is None else self._mask(connection_table)

    def get_config(self) -> dict[str, Any]:
        table = None if self.connection_table is None else self.connection_table.tolist()
        return {**super().get_config(), "connection_table": table}

    def _mask(self, table: Any) -> Array:
        mask = np.array(table, dtype=None if isinstance(table, np.ndarray) else object)
        if mask.ndim != 2 or mask.shape[1] != self.filters:
            raise ShapeError(
                f"{self._label}: connection_table must be (input channels, {self.filters}), "
                f"got shape {mask.shape}"
            )
        if self.groups != 1 or not ((mask == 0) | (mask == 1)).all():
            raise ArgumentError(f"{self._label}: connection_table needs booleans, and groups=1")
        mask = mask.astype(bool)
        mask.flags.writeable = False
        return mask

    def _output_shape(self, *shapes: Shape) -> Shape:
        axes, channels = self._slidings(shapes[0]), shapes[0][-1]
        if channels % self.groups:
            raise ShapeError(
                f"{self._label}: groups {self.groups} must divide the {channels} input channels"
            )
        if self.connection_table is not None and len(self.connection_table) != channels:
            raise ShapeError(
                f"{self._label}: connection_table has {len(self.connection_table)} rows, "
                f"but the input has {channels} channels"
            )
        return (*(axis.outputs for axis in axes), self.filters)

    def _connect(self, *shapes: Shape) -> Connections:
        return Connections(tuple(axis.table() for axis in self._slidings(shapes[0])))

    def _weights(self, *shapes: Shape) -> list[Weight]:
        shape = (*self.kernel_size, shapes[0][-1] // self.groups, self.filters)
        mask = True if self.connection_table is None else self.connection_table
        taps = math.prod(self.kernel_size) * (float(np.mean(mask)) or 1.0)
        fans = taps * shape[-2], taps * self.filters / self.groups
        return self._kernel_and_bias(shape, self.filters, fans, mask)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        (x,), kernel = inputs, weights[0]
        if self.connection_table is not None:
            kernel = tape.binary("multiply", kernel, tape.constant(self.connection_table))
        y = volume(tape.new(self._output_shape(x.shape[1:])))
        bias = weights[1] if self.use_bias else None
        window = _window(self._slidings(x.shape[1:]))
        return tape.emit(ops.Conv(volume(x), volume(kernel), bias, y, window, self.groups)).y


class Conv1D(ConvND):
    """Convolution of (length, channels) with `filters` kernels, plus a bias."""

    _rank = 1


class Conv2D(ConvND):
    """Convolution of (height, width, channels) with `filters` kernels, plus a bias."""

    _rank = 2


class Conv3D(ConvND):
    """Convolution of (depth, height, width, channels) with `filters` kernels, plus a bias."""

    _rank = 3


class ConvTransposeND(Linear, Windowed):
    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Any = 0,
        output_padding: Size = 0,
        use_bias: bool = True,
        *,
        dilation: Size = 1,
        groups: int = 1,
        initializer: Option = None,
        **options: Option,
    ) -> None:
        """Weights: the kernel, (*kernel_size, filters / groups, channels), and the bias.

        An axis of length n becomes (n - 1) * stride + dilation * (kernel_size - 1) + 1 +
        output_padding, less the padding; with "same", n * stride. Other arguments are `Conv2D`'s.
        """
        super().__init__(**options)
        self.filters = arguments.integer(self._label, "filters", filters)
        self._set_window(kernel_size, stride, padding, dilation)
        self.output_padding = self._sizes("output_padding", output_padding, least=0)
        self.groups = arguments.integer(self._label, "groups", groups)
        self._set_linear(use_bias, initializer)
        limits = (1,) * self._rank if self.padding == "same" else self.stride
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            raise ShapeError(
                f"{self._label}: output_padding {self.output_padding} must be less than "
                f"stride {self.stride}, and 0 with 'same' padding"
            )

    def _slidings(self, shape: Shape) -> list[Sliding]:
        """Those of the convolution that leads from the output back to the input."""
        self._check_rank(shape, self._rank)
        axes = []
        for index, count in enumerate(shape[:-1]):
            stride = self.stride[index]
            axis = Sliding(count * stride, self.kernel_size[index], stride, self.dilation[index])
            if isinstance(self.padding, str):
                axes.append(axis.padded_to_same())
            else:
                before, after = self.padding[index]
                reach = (count - 1) * stride + axis.extent + self.output_padding[index]
                axes.append(
                    axis._replace(length=reach - before - after, before=before, after=after)
                )
        if any(axis.length < 1 for axis in axes):
            raise ShapeError(f"{self._describe_window(shape)} leaves no output")
        padded = tuple(axis.before + axis.length + axis.after + axis.extent for axis in axes)
        arguments.check_size(self._label, "the padded output", (*padded, shape[-1]))
        return axes

    def _output_shape(self, *shapes: Shape) -> Shape:
        if shapes[0][-1] % self.groups or self.filters % self.groups:
            raise ShapeError(
                f"{self._label}: groups {self.groups} must divide both the "
                f"{shapes[0][-1]} input channels and filters {self.filters}"
            )
        return (*(axis.length for axis in self._slidings(shapes[0])), self.filters)

    def _connect(self, *shapes: Shape) -> Connections:
        return Connections(tuple(axis.table() for axis in self._slidings(shapes[0]))).reversed()

    def _weights(self, *shapes: Shape) -> list[Weight]:
        channels, taps = shapes[0][-1], math.prod(self.kernel_size) / self.groups
        shape = (*self.kernel_size, self.filters // self.groups, channels)
        fans = max(taps * channels / math.prod(self.stride), 1), taps * self.filters
        return self._kernel_and_bias(shape, self.filters, fans)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        (x,), kernel = inputs, volume(weights[0])
        y = tape.new(self._output_shape(x.shape[1:]))
        window = _window(self._slidings(x.shape[1:]))
        tape.emit(ops.ConvGradData(volume(x), kernel, volume(y), window, self.groups))
        return tape.binary("add", y, weights[1]) if self.use_bias else y


class ConvTranspose1D(ConvTransposeND):
    """Enlarges (length, channels): the data gradient of a convolution."""

    _rank = 1


class ConvTranspose2D(ConvTransposeND):
    """Enlarges (height, width, channels): the data gradient of a convolution."""

    _rank = 2


def _window(axes: Sequence[Sliding]) -> ops.Window:
    """A stride or dilation that nothing uses becomes 1, so that a huge one costs nothing."""
    axes = [Sliding(1, 1)] * (3 - len(axes)) + list(axes)
    return ops.Window(
        stride=tuple(axis.stride if axis.outputs > 1 else 1 for axis in axes),
        dilation=tuple(axis.dilation if axis.kernel > 1 else 1 for axis in axes),
        before=tuple(axis.before for axis in axes),
    )
