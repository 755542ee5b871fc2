"""Launching convolutions; see kernels/conv.cu. Shapes alone choose the tiles and the chunks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from minidnn import ops
from minidnn.backends.cupy import library
from minidnn.backends.cupy.launches import (
    BLOCK,
    MOST_ELEMENTS,
    Launch,
    Launches,
    ceil_divide,
    divisor,
    scratch,
    threads,
)
from minidnn.buffers import Buffer, Shape
from minidnn.errors import BackendError

TILE_THREADS, TILE_ROWS, TILE_DEPTH = 128, 64, 16
# Groups with fewer columns than this would leave a tile nearly empty.
NARROWEST_TILED_GROUP = 4
# The depth is cut into chunks until a launch has enough blocks to fill a large GPU.
ENOUGH_BLOCKS = 512
SHORTEST_CHUNK = 64
MOST_CHUNKS = 256


class Epilogue(NamedTuple):
    result: Buffer
    last_row: Buffer | None = None
    bias: Buffer | None = None
    function: int = 0
    a: float = 0.0
    b: float = 0.0


def activation(op: ops.Map | ops.MapGrad) -> tuple[int, float, float]:
    return library.enumerator("activations.cuh", "Function", op.function), float(op.a), float(op.b)


def forward(op: ops.Conv, then: ops.Map | None = None) -> Launches:
    """With `then`, the result of that map is written in place of the convolution's own."""
    epilogue = Epilogue(op.y, None, op.bias)
    if then is not None:
        epilogue = Epilogue(then.y, None, op.bias, *activation(then))
    return _product("FORWARD", op, op.x, op.weights, op.y.shape, op.weights.shape, epilogue)


def grad_data(op: ops.ConvGradData) -> Launches:
    epilogue = Epilogue(op.dx)
    return _product("GRAD_DATA", op, op.dy, op.weights, op.dx.shape, op.weights.shape, epilogue)


def grad_weights(op: ops.ConvGradWeights) -> Launches:
    epilogue = Epilogue(op.dweights, op.dbias)
    return _product("GRAD_WEIGHTS", op, op.x, op.dy, op.dy.shape, op.dweights.shape, epilogue)


def _product(
    name: str, op: Any, left: Buffer, right: Buffer, sites: Shape, kernel: Shape, end: Epilogue
) -> Launches:
    """`sites` is the shape of the array whose positions are the sites."""
    groups, width = int(op.groups), sites[-1]
    channels, columns = left.shape[-1] // groups, width // groups
    rows, depth = math.prod(sites[:4]), math.prod(kernel[:3]) * channels
    if name == "GRAD_WEIGHTS":
        rows, depth = depth + (1 if end.last_row else 0), rows

    if groups > 1 and columns < NARROWEST_TILED_GROUP:
        function, block = library.variant("conv_direct", name), BLOCK
        blocks = ceil_divide(rows * width, BLOCK)
    else:
        wide_enough = (tile for tile in library.TILE_COLUMNS if tile >= columns)
        tile = min(wide_enough, default=library.TILE_COLUMNS[-1])
        function, block = library.variant("conv_tiled", name, tile), TILE_THREADS
        blocks = ceil_divide(rows, TILE_ROWS) * ceil_divide(columns, tile) * groups
    chunks = max(min(ENOUGH_BLOCKS // blocks, depth // SHORTEST_CHUNK, MOST_CHUNKS), 1)
    chunk = ceil_divide(depth, chunks * TILE_DEPTH) * TILE_DEPTH
    chunks = ceil_divide(depth, chunk)

    axes = map(_axis, sites[1:4], kernel[:3], *op.window, left.shape[1:4])
    operands = (rows, columns, depth, groups, chunk, divisor(channels), *axes), left, right
    if chunks == 1:
        yield Launch(function, (blocks,), (*operands, *end), block)
    else:
        partial = scratch(chunks * rows * width)
        yield Launch(function, (blocks, chunks), (*operands, *Epilogue(partial)), block)
        yield threads(rows * width, "conv_join", rows, width, chunks, partial, *end)


def _axis(sites: int, taps: int, stride: int, dilation: int, before: int, length: int) -> Any:
    if min(sites, length) * stride + taps * dilation + before > MOST_ELEMENTS:
        raise BackendError(
            f"stride {stride}, dilation {dilation} and padding {before} reach further than "
            "the cupy backend can index"
        )
    return divisor(sites), divisor(taps), divisor(stride), dilation, before, length
