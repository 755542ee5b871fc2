"""How the recipes speak to their user, who may be at a shell or in Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minidnn.data import Dataset


def _as_argument(name: str, value: Any = True) -> str:
    return name if value is True else f"{name}={value!r}"


class Voice(NamedTuple):
    """Where remarks and warnings go. The defaults suit a call from Python."""

    note: Callable[[str], object] = lambda remark: None
    warn: Callable[[str], object] = warnings.warn
    # How the user would type a setting, given its name and perhaps a value.
    option: Callable[..., str] = _as_argument
    verbose: bool = True  # Whether progress is shown.


def noun(data: Dataset) -> str:
    """What one of its samples is called."""
    return "sound" if data.sample_rate else data.kind


def count(number: int, thing: str) -> str:
    plural = "" if number == 1 else "es" if thing.endswith(("s", "ch")) else "s"
    return f"{number:,} {thing}{plural}"


def size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
