"""The layers that operators on tensors and `nn.math` make. Users meet them only in `summary`.

Axes count the batch as 0. A result with no axis left has shape (1,).
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from minidnn import arguments, ops
from minidnn.arguments import MAX_ELEMENTS, MAX_RANK
from minidnn.buffers import Array, Buffer, Shape, row_major_strides
from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import LAYERS, Layer, Option
from minidnn.ir.tape import Tape, volume, with_rank

Item = int | str | tuple[int | None, ...] | None
BATCH_AXIS = "axis 0 is the batch, and a formula works on each sample alone"


class _Pair(Layer):
    """Of two tensors, or of one and a `constant`, which comes first if `reflected`."""

    def __init__(self, constant: Any = None, reflected: bool = False, **options: Option) -> None:
        super().__init__(**options)
        self.constant = None if constant is None else self._checked(constant)
        self.reflected = arguments.flag(self._label, "reflected", reflected)

    def _checked(self, constant: Any) -> float | Array:
        try:
            values = np.array(constant)
        except ValueError:  # Ragged lists.
            values = np.array(None)
        if values.dtype.kind not in "fiub" or not values.size:
            raise ArgumentError(
                f"{self._label}: expected a tensor, a real number or an array of them, "
                f"got {constant!r:.80}"
            )
        if np.isnan(values).any() or np.ma.is_masked(constant):
            raise ArgumentError(f"{self._label}: a constant must hold no NaN or masked value")
        arguments.check_size(self._label, "the constant", values.shape)
        values = values if values.dtype == np.float32 else values.astype(np.float64)
        values.flags.writeable = False
        return values if values.ndim else float(values)

    def _check_arity(self, count: int) -> None:
        if count != (expected := 2 if self.constant is None else 1):
            raise ShapeError(f"{self._label}: expected {expected} input(s), got {count}")

    def _both_shapes(self, shapes: Sequence[Shape]) -> tuple[Shape, Shape]:
        a, b = shapes if self.constant is None else (shapes[0], np.shape(self.constant))
        return (b, a) if self.reflected else (a, b)

    def _both(self, tape: Tape, inputs: Sequence[Buffer]) -> tuple[Buffer, Buffer]:
        a, b = inputs if self.constant is None else (inputs[0], tape.constant(self.constant))
        return (b, a) if self.reflected else (a, b)


class Arithmetic(_Pair):
    """An elementwise function of two values, broadcast within a sample."""

    _pointwise = True
    # The halves of clip, which gives its input the whole gradient at a bound.
    _BOUNDS: ClassVar[dict[str, ops.Combiner]] = {"at_least": "maximum", "at_most": "minimum"}
    _FUNCTIONS = ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", *_BOUNDS)

    def __init__(
        self, function: str, constant: Any = None, reflected: bool = False, **options: Option
    ) -> None:
        super().__init__(constant, reflected, **options)
        self.function: Any = arguments.choice(self._label, "function", function, self._FUNCTIONS)

    def _output_shape(self, *shapes: Shape) -> Shape:
        a, b = self._both_shapes(shapes)
        try:
            return np.broadcast_shapes(a, b)
        except ValueError:
            raise ShapeError(
                f"{self._label}: {self.function} cannot broadcast shapes {a} and {b} "
                "(they leave the batch out, and have channels last)"
            ) from None

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        is_exponent = self.function == "power" and not self.reflected
        if is_exponent and isinstance(self.constant, float) and np.isfinite(self.constant):
            return tape.map("power", inputs[0], self.constant)
        a, b = self._both(tape, inputs)
        rank = 1 + len(self._output_shape(*(x.shape[1:] for x in inputs)))
        a, b = with_rank(a, rank), with_rank(b, rank)
        if self.function in self._BOUNDS:
            return tape.binary(self._BOUNDS[self.function], a, b, tie=1.0)
        return tape.binary(self.function, a, b)


class MatMul(_Pair):
    """a @ b within a sample, by NumPy's rules for vectors and stacks of matrices."""

    def _matrices(self, shapes: Sequence[Shape]) -> tuple[Shape, Shape, Shape]:
        """The shapes of both as stacks of matrices, and the stack that they broadcast to."""
        a, b = self._both_shapes(shapes)
        left, right = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
        refusal = ShapeError(
            f"{self._label}: cannot multiply shapes {a} @ {b} (they leave the batch out)"
        )
        if not (a and b) or left[-1] != right[-2]:
            raise refusal
        try:
            return left, right, np.broadcast_shapes(left[:-2], right[:-2])
        except ValueError:
            raise refusal from None

    def _output_shape(self, *shapes: Shape) -> Shape:
        (a, b), (left, right, stack) = self._both_shapes(shapes), self._matrices(shapes)
        for shape in (left, right):
            arguments.check_size(self._label, "a broadcast operand", (*stack, *shape[-2:]))
        return (*stack, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())) or (1,)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        left, right, stack = self._matrices([x.shape[1:] for x in inputs])
        # One matrix for all samples is what Dense has.
        if isinstance(self.constant, np.ndarray) and self.constant.ndim <= 2:
            if not self.reflected:
                return _dense(tape, inputs[0], self.constant.reshape(right))
            columns = tape.permute(inputs[0].reshape(tape.batch, -1, *right[-2:]), (0, 2, 1))
            product = _dense(tape, columns, self.constant.reshape(left).T)
            return tape.permute(product.reshape(*columns.shape[:3], -1), (0, 2, 1))

        def stacked(x: Buffer, shape: Shape) -> Buffer:
            x = with_rank(x.reshape(*x.shape[: x.batched], *shape), len(stack) + 3)
            return tape.repeated(x, (*stack, *shape[-2:])).reshape(tape.batch, -1, *shape[-2:])

        a, b = map(stacked, self._both(tape, inputs), (left, right))
        if right[-1] == 1:  # One column would fill one lane of each vector.
            return tape.sum(tape.binary("multiply", a, b.reshape(*b.shape[:2], 1, -1)), [2])
        return tape.matmul(a, b)


def _dense(tape: Tape, x: Buffer, matrix: Array) -> Buffer:
    x = x.reshape(tape.batch, 1, 1, -1, len(matrix))
    y = tape.new((*x.shape[1:-1], matrix.shape[1]))
    return tape.emit(ops.Conv(x, volume(tape.constant(matrix)), None, y, ops.Window())).y


class Function(Layer):
    """An elementwise function of one tensor."""

    _pointwise = True
    _FUNCTIONS = ("exp", "log", "sqrt", "abs", "erf", "stop_gradient")

    def __init__(self, function: str, **options: Option) -> None:
        super().__init__(**options)
        self.function = arguments.choice(self._label, "function", function, self._FUNCTIONS)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        if self.function == "stop_gradient":
            return tape.stop_gradient(inputs[0])
        return tape.map(self.function, inputs[0])


class Reduction(Layer):
    """The sum, mean or max along some axes, or with None along all but the batch."""

    def __init__(
        self, function: str, axis: Any = None, keepdims: bool = False, **options: Option
    ) -> None:
        super().__init__(**options)
        self.function = arguments.choice(self._label, "function", function, ("sum", "mean", "max"))
        self.axis = (
            None if axis is None else arguments.integers(function, "axis", axis, -MAX_RANK - 1)
        )
        self.keepdims = arguments.flag(function, "keepdims", keepdims)
        if self.axis and 0 in self.axis:
            raise arguments.SizeError(f"{function}: {BATCH_AXIS}")

    def sample_axes(self, shape: Shape) -> list[int]:
        """The reduced axes, counted from 0 within a sample of this shape."""
        rank = len(shape)
        given = self.axis or range(1, rank + 1)
        axes = [axis - 1 if axis > 0 else axis + rank for axis in given]
        if len(set(axes) & set(range(rank))) < len(axes):
            raise ShapeError(
                f"{self._label}: {self.function} needs different axes of the input "
                f"(batch, {', '.join(map(str, shape))}), got {self.axis}; {BATCH_AXIS}"
            )
        return axes

    def _output_shape(self, *shapes: Shape) -> Shape:
        axes, sizes = self.sample_axes(shapes[0]), enumerate(shapes[0])
        if self.keepdims:
            return tuple(1 if axis in axes else size for axis, size in sizes)
        return tuple(size for axis, size in sizes if axis not in axes) or (1,)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x, axes = inputs[0], self.sample_axes(inputs[0].shape[1:])
        if self.function == "max":
            return tape.emit(ops.ReduceMax(x, tape.reduced(x, axes))).y
        return tape.sum(x, axes) if self.function == "sum" else tape.mean(x, axes)


class Index(Layer):
    """x[:, *items], where an item is an int, None, "..." or (start, stop, step)."""

    def __init__(self, items: Sequence[Any], **options: Option) -> None:
        super().__init__(**options)
        self.items = tuple(map(self._checked, items))
        if self.items.count("...") > 1:
            raise ArgumentError(f"{self._label}: an index may hold only one ...")

    @classmethod
    def of(cls, key: Any) -> Index:
        """For `tensor[key]`."""
        keys = list(key) if isinstance(key, tuple) else [key]
        for item in keys:
            is_integer = isinstance(item, numbers.Integral) and not isinstance(item, bool)
            if not (is_integer or item is None or item is ... or isinstance(item, slice)):
                raise ArgumentError(
                    f"a tensor's index takes integers, slices, None and ..., got {item!r:.80}. "
                    "To pick or mask values, multiply by an array"
                )
        if keys and keys[0] is not ... and keys.pop(0) != slice(None):
            raise arguments.SizeError(f"a tensor's index must start with : or ...; {BATCH_AXIS}")
        ranges = ((k.start, k.stop, k.step) if isinstance(k, slice) else k for k in keys)
        return cls(["..." if item is ... else item for item in ranges])

    def _checked(self, item: Any) -> Item:
        def whole(value: Any) -> int:
            # A bound past the end, such as sys.maxsize, means the end.
            index = arguments.integer(self._label, "an index", value, -(2**63), 2**63)
            return min(max(index, -MAX_ELEMENTS - 1), MAX_ELEMENTS + 1)

        if item is None or (isinstance(item, str) and item == "..."):
            return item
        if not isinstance(item, list | tuple):
            return whole(item)
        if len(item) != 3 or item[2] == 0:
            raise ArgumentError(f"{self._label}: a slice needs a step other than 0, got {item}")
        return tuple(None if bound is None else whole(bound) for bound in item)

    def selection(self, shape: Shape) -> tuple[list[range], Shape]:
        """The cells taken along each axis of a sample of this shape, and the result's shape."""
        items = [*self.items, *(() if "..." in self.items else ("...",))]
        spare = len(shape) - sum(item is not None and item != "..." for item in items)
        described = f"{self._label}: on the input (batch, {', '.join(map(str, shape))})"
        if spare < 0:
            raise ShapeError(f"{described}, there are too many indices; {BATCH_AXIS}")
        at = items.index("...")
        items[at : at + 1] = [(None, None, None)] * spare
        ranges: list[range] = []
        result = []
        for item in items:
            if item is None:
                result.append(1)
                continue
            cells = range(shape[len(ranges)])
            if isinstance(item, tuple):
                cells = cells[slice(*item)]
                result.append(len(cells))
            elif isinstance(item, int):
                cells = cells[item:][:1] if item >= -len(cells) else range(0)
            if not cells:
                raise ShapeError(f"{described}, {item} selects nothing of axis {len(ranges) + 1}")
            ranges.append(cells)
        return ranges, tuple(result) or (1,)

    def _output_shape(self, *shapes: Shape) -> Shape:
        return self.selection(shapes[0])[1]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        x, shape = inputs[0], inputs[0].shape[1:]
        ranges, _ = self.selection(shape)
        if ranges == list(map(range, shape)):
            return x
        axes = list(zip(ranges, row_major_strides(shape), strict=True))
        steps = tuple(cells.step * stride if len(cells) > 1 else 1 for cells, stride in axes)
        start = sum(cells.start * stride for cells, stride in axes)
        return tape.select(x, tuple(map(len, ranges)), ops.Strided(steps, start))


LAYERS.add_built_in(Arithmetic, MatMul, Function, Reduction, Index)
