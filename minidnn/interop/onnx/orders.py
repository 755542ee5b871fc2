"""Axis orders, which let both directions put transposing off until a layer needs it.

An order relates one ONNX sample to one of ours: `theirs = ours.transpose(order)`.
"""

from __future__ import annotations

from collections.abc import Sequence

from minidnn.buffers import Shape

Order = tuple[int, ...]


def last(rank: int) -> Order:
    """Channels last, as in our own tensors."""
    return tuple(range(rank))


def first(rank: int) -> Order:
    """Channels first, as ONNX's spatial operators need."""
    return (rank - 1, *range(rank - 1)) if rank else ()


def of_format(data_format: str, rank: int) -> Order:
    return first(rank) if data_format == "channels_first" else last(rank)


def inverse(order: Sequence[int]) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def permuted(items: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(items[axis] for axis in order)


def same_in_memory(shape: Shape, one: Order, other: Order) -> bool:
    """Whether two orders differ only in where axes of length 1 stand."""
    return [at for at in one if shape[at] > 1] == [at for at in other if shape[at] > 1]
