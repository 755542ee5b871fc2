"""Pooling on plain arrays, with the layers' arguments. See docs/pooling.md.

Arrays are batched, and their rank gives the number of pooled axes. A 2-D array is one grey image.
A 3-D array is a batch of signals (`ndim=1`) or one image (`ndim=2`); per-axis sizes also tell.
float16, float32 and float64 keep their type. Other numbers become float32 or float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import arguments
from minidnn.backends import Backend
from minidnn.backends.registry import get_backend
from minidnn.buffers import Shape
from minidnn.errors import ArgumentError, DataError, ShapeError
from minidnn.graph.topology import DATA_FORMATS
from minidnn.layers import pooling
from minidnn.layers.pooling import covered_shape
from minidnn.layers.windows import Size
from minidnn.runtime import eager
from minidnn.runtime.arrays import as_input, on_device_of

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "fractional_max_pool",
    "lp_pool",
    "max_pool",
    "max_unpool",
]


def max_pool(
    x: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Any = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    *,
    return_indices: bool = False,
    ndim: int | None = None,
    data_format: str = "channels_last",
    backend: str | Backend = "auto",
) -> Any:
    """Each window's maximum; with `return_indices`, also its flat position in the input plane."""
    window = (kernel_size, stride, padding, dilation)
    call = _Call("max_pool", x, window, ndim, data_format, backend)
    return call.pool(call.layer("MaxPool", *window, ceil_mode), return_indices)


def avg_pool(
    x: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    *,
    dilation: Size = 1,
    ndim: int | None = None,
    data_format: str = "channels_last",
    backend: str | Backend = "auto",
) -> Any:
    """Each window's mean. Padding is not counted unless `count_include_pad`."""
    window = (kernel_size, stride, padding)
    call = _Call("avg_pool", x, (*window, dilation), ndim, data_format, backend)
    return call.pool(
        call.layer("AvgPool", *window, ceil_mode, count_include_pad, dilation=dilation)
    )


def lp_pool(
    x: Any,
    p: float,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *,
    dilation: Size = 1,
    signed: bool = False,
    ndim: int | None = None,
    data_format: str = "channels_last",
    backend: str | Backend = "auto",
) -> Any:
    """(sum |x|^p)^(1/p) over each window, or with `signed` the same of x itself."""
    window = (kernel_size, stride, padding)
    call = _Call("lp_pool", x, (*window, dilation), ndim, data_format, backend)
    return call.pool(call.layer("LPPool", p, *window, ceil_mode, dilation=dilation, signed=signed))


def adaptive_max_pool(
    x: Any,
    output_size: Size,
    *,
    return_indices: bool = False,
    ndim: int | None = None,
    data_format: str = "channels_last",
    backend: str | Backend = "auto",
) -> Any:
    """Max pooling with windows chosen to give `output_size`."""
    call = _Call("adaptive_max_pool", x, [output_size], ndim, data_format, backend)
    return call.pool(call.layer("AdaptiveMaxPool", output_size), return_indices)


def adaptive_avg_pool(
    x: Any,
    output_size: Size,
    *,
    ndim: int | None = None,
    data_format: str = "channels_last",
    backend: str | Backend = "auto",
) -> Any:
    """Average pooling with windows chosen to give `output_size`."""
    call = _Call("adaptive_avg_pool", x, [output_size], ndim, data_format, backend)
    return call.pool(call.layer("AdaptiveAvgPool", output_size))


def fractional_max_pool(
    x: Any,
    output_size: Size,
    kernel_size: Size | None = None,
    random_u: float | None = None,
    *,
    return_indices: bool = False,
    ndim: int | None = None,
    data_format: str = "channels_last",
    backend: str | Backend = "auto",
) -> Any:
    """Over 2 or 3 axes. It draws nothing: `random_u=None` means 0.5, as at inference."""
    call = _Call("fractional_max_pool", x, [output_size, kernel_size], ndim, data_format, backend)
    layer = call.layer("FractionalMaxPool", output_size, kernel_size, random_u)
    return call.pool(layer, return_indices)


def max_unpool(
    x: Any,
    indices: Any,
    kernel_size: Size | None = None,
    stride: Size | None = None,
    padding: Any = 0,
    output_size: Size | None = None,
    *,
    dilation: Size = 1,
    ndim: int | None = None,
    data_format: str = "channels_last",
    backend: str | Backend = "auto",
) -> Any:
    """Puts each value at its index in a plane of zeros, adding where indices repeat.

    `output_size` is the spatial or the whole shape of what was pooled. Without it, the plane is
    the one that the pool's windows cover exactly.
    """
    x = _accept("max_unpool: x", x, get_backend(backend))
    window = (kernel_size, stride, padding, dilation)
    whole_shape = _entries(output_size) == x.ndim > 2
    sizes = window if whole_shape else (*window, output_size)
    call = _Call("max_unpool", x, sizes, ndim, data_format, backend)
    plane = None
    if whole_shape:
        plane = call.spatial_part(output_size)
    elif output_size is not None:
        plane = arguments.sizes(call.name, "output_size", output_size, call.ndim)
    if kernel_size is not None:
        plane = _unpooled_plane(call.layer("MaxPool", *window), call.x.shape[1:-1], plane)
    if plane is None:
        raise ArgumentError("max_unpool needs kernel_size or output_size")
    arguments.check_size(call.name, "one sample", call.x.shape[1:])
    arguments.check_size(call.name, "the output", (*plane, call.x.shape[-1]))

    indices = _accept("max_unpool: indices", indices, call.backend)
    _check_indices(indices, x.shape, plane)
    y = eager.scatter(call.backend, call.x, call.inward(indices), plane, call.dtype)
    return call.outward(y)


class _Call:
    """One call's array, batched and channels-last, and the way back to the caller's layout."""

    def __init__(
        self,
        name: str,
        x: Any,
        sizes: Sequence[Any],
        ndim: int | None,
        data_format: str,
        backend: str | Backend,
    ) -> None:
        self.name, self.backend = name, get_backend(backend)
        arguments.choice(name, "data_format", data_format, DATA_FORMATS)
        x = _accept(f"{name}: x", x, self.backend)
        self.shape: Shape = tuple(x.shape)
        self.ndim = _pooled_axes(name, self.shape, sizes, ndim)
        self.has_batch, self.has_channels = x.ndim == self.ndim + 2, x.ndim > 2
        self.channels_first = data_format == "channels_first" and self.has_channels
        if 0 in self.shape[self.has_batch :]:
            raise ShapeError(f"{name}: only the batch may be empty, got shape {self.shape}")
        # The backend converts x, since only it keeps a borrowed array alive until a GPU is done.
        self.x, self.dtype = self.inward(x), _computed_type(x.dtype)

    def inward(self, x: Any) -> Any:
        x = x.reshape(*(1,) * (not self.has_batch), *x.shape, *(1,) * (not self.has_channels))
        return x.transpose(0, *range(2, x.ndim), 1) if self.channels_first else x

    def outward(self, y: Any) -> Any:
        if self.channels_first:
            with on_device_of(y):
                y = y.transpose(0, y.ndim - 1, *range(1, y.ndim - 1)).copy()
        return y.reshape(y.shape[not self.has_batch : None if self.has_channels else -1])

    def spatial_part(self, output_size: Any) -> Shape:
        """Of a shape in the caller's layout, whose batch and channels must be those of x."""
        shape = arguments.integers(self.name, "output_size", output_size, least=0)
        start = self.has_batch + self.channels_first
        stop = start + self.ndim
        if shape[:start] + shape[stop:] != self.shape[:start] + self.shape[stop:]:
            raise ShapeError(
                f"{self.name}: output_size {shape} and x of shape {self.shape} "
                "differ in batch or channels"
            )
        return arguments.sizes(self.name, "output_size", shape[start:stop], self.ndim)

    def layer(self, family: str, *settings: Any, **keywords: Any) -> Any:
        kind = getattr(pooling, f"{family}{self.ndim}D", None)
        if kind is None:
            raise ShapeError(
                f"{self.name} pools 2 or 3 axes, but x of shape {self.shape} has {self.ndim}"
            )
        try:
            return kind(*settings, **keywords, name=self.name)
        except arguments.SizeError as error:
            raise arguments.SizeError(f"{error} (x has shape {self.shape})") from None

    def pool(self, layer: Any, return_indices: bool = False) -> Any:
        return_indices = arguments.flag(self.name, "return_indices", return_indices)
        pooler = eager.Pooler.of(layer)
        results = pooler.forward(self.backend, self.x, dtype=self.dtype, indices=return_indices)
        y = self.outward(results["y"])
        return (y, self.outward(results["indices"])) if return_indices else y


def _accept(what: str, value: Any, backend: Backend) -> Any:
    array = as_input(what, value, backend)
    return np.asarray(array) if backend.adopt(array) is None else array


def _computed_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Floats keep their width, up to 64 bits. Integers get a float that holds them exactly."""
    width = dtype.itemsize if dtype.kind == "f" else max(2 * dtype.itemsize, 4)
    return np.dtype(f"f{min(width, 8)}")


def _entries(size: Any) -> int | None:
    listed = isinstance(size, tuple | list) or getattr(size, "ndim", 0) > 0
    return len(size) if listed else None


def _pooled_axes(name: str, shape: Shape, sizes: Sequence[Any], ndim: int | None) -> int:
    possible = {2: (2,), 3: (1, 2), 4: (2,), 5: (3,)}.get(len(shape))
    if possible is None:
        raise ShapeError(f"{name}: expected x of rank 2 to 5, got shape {shape}")
    if ndim is not None:
        if arguments.integer(name, "ndim", ndim, most=3) not in possible:
            raise ShapeError(
                f"{name}: x of shape {shape} has {' or '.join(map(str, possible))} axes "
                f"to pool, got ndim={ndim}"
            )
        return int(ndim)
    if len(possible) == 1:
        return possible[0]
    for count in map(_entries, sizes):
        if count is not None and count in possible:
            return count
    raise ShapeError(
        f"{name}: x of shape {shape} could be a batch of signals or one image: "
        "pass ndim=1 or ndim=2, or one size for each of those axes"
    )


def _unpooled_plane(pool: Any, pooled: Shape, asked: Shape | None) -> Shape:
    """Floor and ceil mode each hide less than one stride, so `asked` may differ by that much."""
    covered = covered_shape(pool, pooled)
    window = f"kernel_size {pool.kernel_size}, stride {pool.stride} and padding {pool.padding}"
    plane = asked or covered
    if min(plane) < 1:
        raise ShapeError(f"max_unpool: {window} leave no output for a pooled plane of {pooled}")
    if any(abs(a - b) >= stride for a, b, stride in zip(plane, covered, pool.stride, strict=True)):
        raise ShapeError(
            f"max_unpool: output_size {plane} does not pool to {pooled} with {window}: "
            f"expected {covered}, give or take less than a stride"
        )
    return tuple(plane)


def _check_indices(indices: Any, shape: Shape, plane: Shape) -> None:
    if tuple(indices.shape) != tuple(shape):
        raise ShapeError(f"max_unpool: indices must have x's shape {shape}, got {indices.shape}")
    if indices.dtype.kind not in "iu":
        raise DataError(f"max_unpool: indices must be integers, got {indices.dtype}")
    cells = math.prod(plane)
    with on_device_of(indices):
        extremes = (int(indices.min()), int(indices.max())) if indices.size else ()
    for index in extremes:
        if not 0 <= index < cells:
            raise ShapeError(
                f"max_unpool: indices holds the index {index}, out of range for output_size "
                f"{plane}, which has {cells} cells (0 to {cells - 1}). "
                "Pass the pooled input's shape as output_size"
            )
