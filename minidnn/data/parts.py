"""What every format's reader is given and returns, and how training and test parts are named."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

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
_STORES = {
    *("image", "images", "img", "imgs", "jpegimages", "jpeg", "jpg", "png", "photo", "photos"),
    *("pictures", "audio", "wav", "wavs", "sounds", "recordings", "clips", "files", "data"),
    *("fold", "part"),
}
_ANNOTATIONS = {"mask", "masks", "labels", "annotations", "annotation", "gt", "segmentation"}
BY_FOLDER = "folder"  # as `label`, it says that the folders are the classes


@dataclass(frozen=True)
class Options:
    """The arguments of `load`, checked."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    verbose: bool = True
    kind: str | None = None
    label: str | None = None
    files: str | None = None
    skip_bad: bool = False
    match_case: bool = False
    sample_rate: int | None = None
    length: int | None = None
    depth: int | None = None
    ground: str = "auto"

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
    kind: str | None = None  # "image" or "signal", if the format tells
    is_padded: bool = False  # whether its signals end with zeros that more may follow
    sample_rate: int | None = None
    reading: dict[str, Any] = field(default_factory=dict)

    def both(self) -> list[Part]:
        return [self] if self.test is None else [self, self.test]


class Sample(NamedTuple):
    """A file and its label."""

    path: Path
    label: Any
    part: str = ""  # "train", "test" or "val", if a table tells
    fault: str = ""  # why it cannot be read, if that is known already


def words(name: str) -> list[str]:
    """The lower-case words of a file's, folder's or array's name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"^([xy]?)(train|test|val)([xy]?)$", r"\1 \2 \3", spaced)  # as in "xtrain"
    return re.findall(r"t10k|[^\W\d_]+", spaced)


def role(name: str) -> str | None:
    """Which of "train", "test" and "val" a name stands for, if just one."""
    found = [key for key, spellings in _ROLES.items() if spellings.intersection(words(name))]
    return found[0] if len(found) == 1 else None


def is_storage(name: str) -> bool:
    """Whether a folder's name, like "train_images", says only what kind of file it holds."""
    own = [word for word in words(name) if not role(word)]
    return bool(own) and (set(own) <= _STORES or is_annotation(name))


def is_annotation(name: str) -> bool:
    own = {word for word in words(name) if not role(word)}
    if own in ({"ground", "truth"}, {"groundtruth"}):
        return True
    return bool(own & _ANNOTATIONS) and own <= {*_ANNOTATIONS, *_STORES, "class", "object"}


def spellings(labels: Iterable[str]) -> list[list[str]]:
    """Groups of labels that differ only in case, width or a full stop. Single letters may."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        groups.setdefault(key, []).append(label)
    return [alike for alike in groups.values() if len(alike) > 1 and len(alike[0]) > 1]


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
