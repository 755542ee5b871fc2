"""From a table's cell to the file that it names."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minidnn.data.folders import Folder, spelling
from minidnn.data.parts import Sample, is_annotation, role
from minidnn.errors import DataError

_MAX_STEPS = 64  # of a cell's path, so that a long one takes no long search


class FileIndex:
    """A folder's samples, by every way in which a cell may name them. It reaches no other file."""

    def __init__(self, root: Folder) -> None:
        self._depth = len(root.path.parts)
        self._by_ending: dict[str, list[Path]] = {}
        self._by_whole_path: dict[str, list[Path]] = {}
        top, wrappers = root, 0  # Lone folders at the top need not be in another machine's path.
        while len(top.filled) == 1 and not top.samples:
            top, wrappers = top.filled[0], wrappers + 1
        for folder in root.walk():
            steps = [f"{_key(name)}/" for name in folder.path.parts[self._depth :]]
            starts = ["".join(steps[at:]) for at in range(len(steps) + 1)]
            for path in folder.samples:
                for name in _names(_key(path.name)):
                    for start in starts[: wrappers + 1]:
                        self._by_whole_path.setdefault(start + name, []).append(path)
                    for start in starts:
                        self._by_ending.setdefault(start + name, []).append(path)

    def named(self, cell: str) -> list[Path]:
        """The files whose path ends with the cell, or else that the cell ends with."""
        key = _key(cell.strip())
        if key not in self._by_ending:
            key = re.sub(r"^(\d+)[.,]0$", r"\1", key)  # an id that was saved as a float
        steps = _steps(key)[-_MAX_STEPS:]
        if found := self._by_ending.get("/".join(steps)):
            return found
        endings = ("/".join(steps[at:]) for at in range(1, len(steps)))
        return next(filter(None, map(self._by_whole_path.get, endings)), [])

    def part_of(self, table: Path) -> str:
        """The part that a table's name, or else a folder above it, stands for."""
        return role(table.name) or self._part_around(table)

    def with_parts(self, samples: list[Sample]) -> list[Sample]:
        """If each lies in a folder like train/ or test/, that tells its part."""
        parts = {one.path: self._part_around(one.path) for one in samples if not one.fault}
        if not parts or not all(parts.values()):
            return samples
        usual = "train" if "train" in parts.values() else min(parts.values())
        return [one._replace(part=parts.get(one.path, usual)) for one in samples]

    def sample(self, cell: str, label: Any, part: str, table: Path, row: int) -> Sample:
        cell, where = cell.strip(), f"{table}, row {row}"
        found, steps = self.named(cell), _steps(cell)
        if len(steps) == 1 and part and not any(self._part_around(at) == part for at in found):
            # Files are often numbered afresh in each part, so another part's is no substitute.
            found = [at for at in found if {part, self._part_around(at)} != {"train", "test"}]
        preferences: list[Callable[[Path], bool]] = [
            lambda path: path.is_relative_to(table.parent),
            lambda path: self._part_around(path) == (part or "train"),
            lambda path: not any(map(is_annotation, path.parts[self._depth : -1])),
            lambda path: steps[-1] in (path.name, path.stem),
            lambda path: path == table.parent.joinpath(*steps),
        ]
        for is_preferred in preferences:
            if len(found) > 1:
                found = list(filter(is_preferred, found)) or found
        if len(found) > 1:
            raise DataError(
                f"{where}: {cell!r} could be {found[0]} or {found[1]}: "
                "write it with its folder and extension"
            )
        if found:
            return Sample(found[0], label, part)
        return Sample(table / str(row), label, part, f"{where}: found no file {cell[:200]!r}")

    def _part_around(self, path: Path) -> str:
        """The nearest folder counts, as an archive's own may be called "training-data"."""
        return next(filter(None, map(role, reversed(path.parts[self._depth : -1]))), "")


def _key(name: str) -> str:
    return spelling(name).casefold()


def _names(name: str) -> set[str]:
    """With and without the extension, and as a spreadsheet turns the id 007 into 7."""
    stem = os.path.splitext(name)[0]
    return {name, stem, (stem.lstrip("0") or "0") if stem.isdecimal() else stem}


def _steps(cell: str) -> list[str]:
    return [step for step in re.split(r"[/\\]", cell) if step not in ("", ".")]
