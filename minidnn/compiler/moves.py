"""Which augmentations have moved each output's pixels, and where its cells lie on their images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from minidnn.errors import ShapeError
from minidnn.graph.layer import Tensor, label
from minidnn.graph.node import Node
from minidnn.graph.topology import Topology
from minidnn.layers.conv import ConvTransposeND
from minidnn.layers.formulas import Index
from minidnn.layers.random import Moving
from minidnn.layers.reshaping import Permute, Slice, ZeroPad2D, offsets_of_centre
from minidnn.layers.unpooling import Spread
from minidnn.layers.windows import Windowed


class Cells(NamedTuple):
    """Along one axis, in pixels of an image: a cell's size, and how far off centre they all lie.

    Windows count as centred, as their padding is meant to make them.
    """

    step: float = 1.0
    offset: float = 0.0


Grid = tuple[Cells, ...]
Moves = dict[Node, Grid]


class _Trail(NamedTuple):
    grids: dict[Node, Grid | None]  # For each move, in order. None once a layer hides the geometry.
    fault: str = ""  # Why no target could follow.


def moves_of_outputs(topology: Topology) -> list[Moves]:
    """For each output, the moves that its targets must follow, in order."""
    trails: dict[Tensor, _Trail] = dict.fromkeys(topology.inputs, _Trail({}))
    for node in topology.nodes:
        aligned = [read for read in node.operands if read.shape[:-1] == node.shape[:-1]]
        reads = aligned if aligned and _has_pixels(node) else node.operands
        grids, fault = _joined(node, [(read, trails[read]) for read in reads])
        if isinstance(node.layer, Moving):
            grids[node] = _whole(node)
        trails[node] = _Trail(grids, fault)
    return [_settled(y, trails[y]) if _has_pixels(y) else {} for y in topology.outputs]


def refusal(move: Node, output: Tensor, reason: str) -> ShapeError:
    return ShapeError(
        f"{label(move.layer)} moves the images, and their per-pixel targets of shape "
        f"{output.shape} cannot follow: {reason}. Augment both in a stream of batches instead"
    )


def _has_pixels(tensor: Tensor) -> bool:
    return math.prod(tensor.shape[:-1]) > 1


def _whole(move: Node) -> Grid:
    return (Cells(),) * len(move.shape[:-1])


def _joined(node: Node, reads: Sequence[tuple[Tensor, _Trail]]) -> _Trail:
    """The trail of the operand that tells most, carried through the layer."""
    read, (grids, fault) = max(
        reads, key=lambda item: (len(item[1].grids), not item[1].fault, all(item[1].grids.values()))
    )
    rivals = (trail for other, trail in reads if trail.grids or _has_pixels(other))
    if any(list(trail.grids) != list(grids) for trail in rivals):
        fault = f"{label(node.layer)} joins images that have not moved alike"
    elif grids and isinstance(node.layer, Permute):
        fault = f"{label(node.layer)} rearranges them"
    carried = {move: grid and _carried(node, read, move, grid) for move, grid in grids.items()}
    return _Trail(carried, fault)


def _carried(node: Node, read: Tensor, move: Node, grid: Grid) -> Grid | None:
    layer, before, after = node.layer, read.shape[:-1], node.shape[:-1]
    if len(before) != len(after) or (isinstance(layer, Index) and None in layer.items):
        return None
    if isinstance(layer, Slice | ZeroPad2D):
        shifts = zip(grid, offsets_of_centre(layer, read.shape), strict=False)
        return tuple(Cells(step, offset + shift * step) for (step, offset), shift in shifts)
    if isinstance(layer, Index):
        kept = zip(grid, before, layer.selection(read.shape)[0], strict=False)
        return tuple(
            Cells(step * cells.step, offset + step * (cells[0] + cells[-1] + 1 - length) / 2)
            for (step, offset), length, cells in kept
        )
    if isinstance(layer, ConvTransposeND | Spread):
        factors = [1 / stride for stride in layer.stride]
    elif isinstance(layer, Windowed):
        factors = list(layer.stride)
    elif node.tables is None:
        return grid if before == after else None
    elif after == move.shape[:-1] and all(abs(offset) < step for step, offset in grid):
        return _whole(move)  # Resized back to the image, whatever windows have trimmed from it.
    else:
        factors = [length / count for length, count in zip(before, after, strict=True)]
    scaled = zip(grid, factors, strict=True)
    return tuple(Cells(step * factor, offset) for (step, offset), factor in scaled)


def _settled(output: Tensor, trail: _Trail) -> Moves:
    grids = {}
    for move, grid in trail.grids.items():
        if trail.fault:
            raise refusal(move, output, trail.fault)
        if grid is None and output.shape[:-1] != move.shape[:-1]:
            reason = f"after a reshaping, nothing says where they lie on an image of {move.shape}"
            raise refusal(move, output, reason)
        # Cells that span the image exactly, or a lone one, stand for the whole of it.
        grids[move] = tuple(
            Cells(length / count)
            if count == 1 or math.isclose(count * cells.step, length)
            else cells
            for cells, count, length in zip(
                grid or _whole(move), output.shape, move.shape, strict=False
            )
        )
    return grids
