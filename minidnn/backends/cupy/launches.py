"""Kernel launches as plain data, and the structs of kernels/common.cuh."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidnn.backends.cupy import library
from minidnn.buffers import Array, Buffer, Space
from minidnn.errors import BackendError

BLOCK = 256
WARP = 32
WALK_AXES = 8
# Kernels index with 32 bits, and a loop may step a little beyond its end.
MOST_ELEMENTS = 2**31 - 2**20
Struct = tuple[Any, ...]


class Launch(NamedTuple):
    """An argument is a Buffer, None for a null pointer, or a number or tuple; see `by_value`."""

    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    block: int = BLOCK


Launches = Iterator[Launch]


def ceil_divide(dividend: int, by: int) -> int:
    return -(-dividend // by)


def threads(count: int, kernel: str, *arguments: Any) -> Launch:
    return Launch(kernel, (ceil_divide(count, BLOCK),), arguments)


def elementwise(count: int, kernel: str, *arguments: Any) -> Launch:
    """A kernel whose first argument is its number of threads."""
    return threads(count, kernel, count, *arguments)


def scratch(size: int, dtype: Any = np.float32) -> Buffer:
    return Buffer.new(Space.TEMPORARY, (size,), dtype)


def typed(template: str, dtype: np.dtype[Any], *more: str) -> str:
    return library.variant(template, library.C_TYPES.get(dtype.name, dtype.name), *more)


def divisor(value: int) -> Struct:
    """Granlund and Montgomery's round-up method."""
    value = int(value)
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


def walk(shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Struct:
    """Axes that continue one another are merged, which saves the kernel their divisions."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * int(length), axes[-1][1]
        elif length > 1:
            axes.append((int(length), int(stride)))
    if len(axes) > WALK_AXES:
        raise BackendError(f"the cupy backend takes {WALK_AXES} strided axes, got shape {shape}")
    check_size(sum((length - 1) * abs(stride) for length, stride in axes))
    padded = axes + [(1, 0)] * (WALK_AXES - len(axes))
    return start, len(axes), *((divisor(length), stride) for length, stride in padded)


def check_size(elements: int) -> None:
    if elements > MOST_ELEMENTS:
        raise BackendError(
            f"an array spans {elements:,} elements, and the cupy backend can index "
            f"{MOST_ELEMENTS:,}: use a smaller batch or smaller samples"
        )


def by_value(argument: Any) -> Any:
    """An int as `int`, a float as `float`, and nested tuples of ints as a struct.

    CuPy would pass Python's numbers as 64 bits, whatever the kernel expects. NumPy's floats and
    unsigned integers keep their types.
    """
    if isinstance(argument, tuple):
        return _struct(argument)
    if isinstance(argument, int | np.signedinteger):
        return np.int32(int(argument))
    return np.float32(argument) if type(argument) is float else argument


@functools.lru_cache(maxsize=256)
def _struct(fields: Struct) -> Array:
    def flattened(item: Any) -> list[int]:
        if isinstance(item, tuple):
            return [word for field in item for word in flattened(field)]
        return [int(item) & 0xFFFFFFFF]

    words = flattened(fields)
    return np.array([(words,)], [("words", np.uint32, (len(words),))])
