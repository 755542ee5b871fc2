"""Matching a data set's classes to a network's by name."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidnn.buffers import Array
from minidnn.errors import DataError, listing, warn
from minidnn.training.samples import is_dataset


class _RenumberedSet(NamedTuple):
    x: Any
    y: Any


class _RenumberedStream:
    def __init__(self, source: Any, renumber: Callable[[Any], Array]) -> None:
        self.source, self.renumber = source, renumber

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.source:
            has_labels = isinstance(batch, tuple | list) and len(batch) > 1
            yield (batch[0], self.renumber(batch[1]), *batch[2:]) if has_labels else batch


def names_of(data: Any) -> list[str] | None:
    names = getattr(data, "class_names", None)
    if not isinstance(names, Iterable) or isinstance(names, str):
        return None
    return [str(name) for name in names]


def is_new_task(data: Any, names: Sequence[str] | None) -> bool:
    """Whether training on `data` replaces the network's `names`, as it has other classes."""
    own = names_of(data)
    if not own or not names:
        return bool(own)
    if len(own) < len(names) and _are_numbers(own) and not _are_numbers(names):
        return False  # Some of the network's classes, by number.
    unknown = set(_normal(own)).difference(_normal(names))
    if 0 < len(unknown) < len(own):
        warn(
            f"fit: the network has no class {listing(sorted(unknown))}, so its outputs now stand "
            f"for {listing(own, 12)}, in place of {listing(list(names), 12)}"
        )
    return bool(unknown)


def matched(data: Any, names: Sequence[str] | None) -> Any:
    """`data`, if it is a data set or stream with names, with its classes numbered as in `names`."""
    own = names_of(data)
    if not own or not names or len(names) == 1 or _normal(own) == _normal(names)[: len(own)]:
        return data
    numbers = {name: number for number, name in enumerate(_normal(names))}
    if _are_numbers(own) != _are_numbers(names) and numbers.keys().isdisjoint(_normal(own)):
        # One side has no real names.
        digits = {str(number): number for number in range(len(names))}
        if not digits.keys() >= set(own):
            return data
        numbers = digits
    elif len(own) == len(names) and numbers.keys().isdisjoint(_normal(own)):
        warn(
            f"the data's classes, {listing(own)}, share no name with the network's, "
            f"{listing(list(names))}, so they are matched by their order"
        )
        return data
    table = np.array([numbers.get(name, -1) for name in _normal(own)])
    renumber = functools.partial(_renumbered, table, own, list(names))
    if is_dataset(data):
        return _RenumberedSet(data.x, renumber(data.y))
    return _RenumberedStream(data, renumber)


def _renumbered(table: Array, own: list[str], names: list[str], y: Any) -> Array:
    """`table` has the number in `names` of each of `own`, or -1."""
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == len(own) > 1:
        raise DataError(
            f"y has a column for each of {listing(own)}, but the network's classes are "
            f"{listing(names)}: put the columns in its order"
        )
    is_named = np.isin(labels, range(len(own)))  # Others are ignored, or refused later.
    named = labels[is_named].astype(int)
    if unknown := [own[label] for label in np.unique(named) if table[label] < 0]:
        raise DataError(
            f"the network has no class {listing(unknown)}: it knows {listing(names, 12)}. "
            "If its outputs are to mean other classes, assign net.class_names"
        )
    renumbered = labels.astype(np.promote_types(labels.dtype, np.int32))
    renumbered[is_named] = table[named]
    return renumbered


def _normal(names: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", name) for name in names]


def _are_numbers(names: Sequence[str]) -> bool:
    """Such names are what labels without any get."""
    return all(name.isdecimal() for name in names)
