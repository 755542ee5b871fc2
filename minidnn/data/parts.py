"""What every format's reader is given and returns, and how training and test parts are named."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from minidnn.errors import DataError, listing, warn

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from tqdm import tqdm

T = TypeVar("T")

_ROLES = {
    "train": {"train", "training", "trainset"},
    "test": {"test", "testing", "testset", "t10k"},
    "val": {"val", "valid", "validation"},
}


@dataclass(frozen=True)
class Options:
    """The arguments of `load`, checked."""

    size: tuple[int, int] | None
    channels: int | None
    verbose: bool

    def progress(self, description: str, **settings: Any) -> tqdm[Any]:
        from tqdm import tqdm

        return tqdm(
            desc=description, file=sys.stderr, leave=False, disable=not self.verbose, **settings
        )


@dataclass
class Part:
    """Samples as a file holds them: `x` in the file's layout, `labels` as numbers or text."""

    origin: str
    x: NDArray[Any]
    labels: NDArray[Any]
    class_names: list[str] | None = None
    paths: list[str] | None = None
    test: Part | None = None


def words(name: str) -> list[str]:
    """The lower-case words of a file's, folder's or array's name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"^([xy]?)(train|test|val)([xy]?)$", r"\1 \2 \3", spaced)  # as in "xtrain"
    return re.findall(r"t10k|[^\W\d_]+", spaced)


def role(name: str) -> str | None:
    """Which of "train", "test" and "val" a name stands for, if just one."""
    found = [key for key, spellings in _ROLES.items() if spellings.intersection(words(name))]
    return found[0] if len(found) == 1 else None


def choose_parts(items: Mapping[str, T], origin: str) -> tuple[list[T], list[T]]:
    """Sort named things into a training part and a test part, and warn of any left over."""
    groups: dict[str | None, list[str]] = {}
    for name in items:
        groups.setdefault(role(name), []).append(name)
    if len(groups) <= 1:
        return list(items.values()), []
    train = groups.get("train") or groups.get(None)
    if not train:
        raise DataError(f"{origin}: found no training part among {listing(list(items))}")
    test = groups.get("test") or groups.get("val") or []
    unused = [name for name in items if name not in train + test]
    if unused:
        warn(f"{origin}: read {listing(train + test)}, and left out {listing(unused)}")
    return [items[name] for name in train], [items[name] for name in test]
