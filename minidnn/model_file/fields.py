"""Taking typed values out of a document that may hold anything."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from minidnn.errors import ModelFileError

_Kind = TypeVar("_Kind")
_WORDS = {bool: "true or false", dict: "a map", float: "a float", list: "a list", str: "text"}


def refusal(place: str, expected: str, found: Any) -> ModelFileError:
    return ModelFileError(f"{place}: expected {expected}, found {reprlib.repr(found)}")


def typed(place: str, value: Any, kind: type[_Kind]) -> _Kind:
    if type(value) is not kind:
        raise refusal(place, _WORDS[kind], value)
    return value


def record(
    place: str, value: Any, keys: Collection[str], optional: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A map with these keys and no others. Skipping an unknown one could lose part of the model.

    `optional` has the keys that may be absent, as in format 1, and what they then stand for.
    """
    optional = optional or {}
    for key in typed(place, value, dict):
        if key not in keys and key not in optional:
            raise ModelFileError(
                f"{place} has the unknown key {reprlib.repr(key)}, perhaps from a newer minidnn"
            )
    for key in keys:
        if key not in value:
            raise ModelFileError(f"{place} lacks the key {key!r}")
    return {**optional, **value}


def listed(place: str, value: Any, least: int, most: int) -> list[Any]:
    items = typed(place, value, list)
    if not least <= len(items) <= most:
        expected = f"{most:,} entries" if least == most else f"{least} to {most:,} entries"
        raise refusal(place, expected, len(items))
    return items


def integer(place: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise refusal(place, f"an integer from {least} to {most:,}", value)
    return value


def choice(place: str, value: Any, allowed: Collection[str]) -> str:
    if type(value) is not str or value not in allowed:
        raise refusal(place, " or ".join(map(repr, allowed)), value)
    return value
