"""Tables that give a label to each file: finding them, and joining what they say."""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from minidnn.data import table_columns
from minidnn.data.csv_layout import plain
from minidnn.data.csv_text import is_number, open_table
from minidnn.data.file_index import FileIndex
from minidnn.data.folders import Folder, kind_by_name
from minidnn.data.parts import Options, Sample, role, spellings
from minidnn.errors import DataError, listing, warn

_PLACEHOLDERS = {"-1", "?", "-", "unknown", "unlabeled", "unlabelled"}
_HELD_OUT = ("test", "val")
_MAX_NUMBERS = 16  # a row with more is a sample itself, unless it is one-hot or names a file


def candidates(root: Folder, depth: int = 3) -> list[Path]:
    """The files near the top of a folder that are named as tables."""
    own = [path for path in root.files if _is_named_as_table(path.name) and path.is_file()]
    below = [candidates(folder, depth - 1) for folder in root.folders if depth]
    return own + [path for paths in below for path in paths]


def _is_named_as_table(name: str) -> bool:
    stem, suffix = os.path.splitext(name.lower().removesuffix(".gz"))
    if suffix == ".txt":
        return role(stem) is not None or "label" in stem
    return suffix in (".csv", ".tsv") and "submission" not in stem


def announces_labels(path: Path) -> bool:
    """Whether a table's name or its first rows speak of labels."""
    with suppress(DataError):
        cells = re.split(r"[,;\t|\n]", "".join(open_table(path).head[:3]))
        if not table_columns.ANY_LABEL_NAME.isdisjoint(set(map(plain, cells)) - {"y"}):
            return True
    return bool(role(path.name) or re.search(r"(?i)label|class|meta|annot", path.name))


def could_name_files(path: Path) -> bool:
    """Whether a table may be a list of files, to judge without looking for them."""
    rows = [re.split(r'[,;\t|" ]+', line[:4096].strip()) for line in open_table(path).head]
    cells = [cell for row in rows for cell in row]
    if not rows or any(map(kind_by_name, cells)):
        return bool(rows)
    numbers = [cell for cell in rows[-1] if is_number(cell) and cell.strip("0.")]
    if len(numbers) > _MAX_NUMBERS or any(re.fullmatch(r"(?i)pix(el)?_?1", at) for at in cells):
        return False
    return len(rows[-1]) <= 4 or any(map(table_columns.is_file_name, cells))


def samples(root: Folder, options: Options, tables: list[Path]) -> list[Sample]:
    """The files that these tables label, if any. Those that are missing carry a `fault`."""
    if not tables:
        return []
    files = FileIndex(root)
    found: dict[str, dict[Path, list[Sample]]] = {}
    # A table named for its labels or for a part goes before any other.
    preferred = [path for path in tables if role(path.name) or "label" in path.name.lower()]
    trained_on: set[str] = set()
    for group in (preferred, [path for path in tables if path not in preferred]):
        for path in sorted(group, key=lambda path: files.part_of(path) in _HELD_OUT):
            if labelled := _read(path, files, options, trained_on):
                found.setdefault(files.part_of(path), {})[path] = labelled
        if found:
            break
    for rivals in found.values():
        if len({path.parent for path in rivals}) < len(rivals):
            names = listing([path.name for path in rivals])
            raise DataError(f"{root.path}: {names} each label the files: load one of these tables")
    labelled = [one for part in found.values() for rows in part.values() for one in rows]
    return _checked_labels(_distinct(labelled), root.path)


def _checked_labels(labelled: list[Sample], origin: Path) -> list[Sample]:
    """Without a test part whose labels are one placeholder, such as -1."""
    test = [one.label for one in labelled if one.part == "test"]
    rest = [one for one in labelled if one.part != "test"]
    known = {str(one.label) for one in rest}
    if len(known) == len(rest) > 10:
        warn(f"{origin}: no two files share a label. If another column has classes, use label=")
    if len(known) > 1 and len(test) > 1 and len(set(test)) == 1:
        if str(test[0]).lower() in _PLACEHOLDERS - known:
            return rest
        warn(f"{origin}: every test file has the label {test[0]!r}, which may be a placeholder")
    return labelled


def merge_spellings(labelled: list[Sample], origin: Path) -> list[Sample]:
    """Labels that read the same take their most common spelling."""
    in_order = sorted(labelled, key=lambda one: str(one.path))  # so that rows' order breaks no tie
    counts = Counter(sample.label for sample in in_order if isinstance(sample.label, str))
    usual: dict[Any, str] = {}
    for alike in spellings([label for label, _ in counts.most_common()]):
        warn(f"{origin}: took the labels {listing(alike)} as one class, {alike[0]!r}")
        usual.update(dict.fromkeys(alike, alike[0]))
    return [one._replace(label=usual.get(one.label, one.label)) for one in labelled]


def _distinct(labelled: list[Sample]) -> list[Sample]:
    kept: dict[Path, Sample] = {}
    for sample in labelled:
        first = kept.setdefault(sample.path, sample)
        if first.label != sample.label:
            raise DataError(
                f"{sample.path}: is labelled both {first.label!r} and {sample.label!r}: "
                "expected one label a file"
            )
        if first.part != sample.part:
            raise DataError(f"{sample.path}: is listed for both {first.part} and {sample.part}")
    return list(kept.values())


def _read(path: Path, files: FileIndex, options: Options, trained_on: set[str]) -> list[Sample]:
    """Nothing, if the table names no files or has no labels, as a competition's test table.

    `trained_on` gathers the names of training tables' label columns, for test tables to follow.
    """
    try:
        located = table_columns.locate(open_table(path), files, options)
    except DataError:
        if path.suffix.lower() == ".txt":
            return []
        raise
    if located is None:
        return []
    layout, column = located
    rows = list(layout.samples())
    split = table_columns.split_column(layout, rows)
    own_part = files.part_of(path)
    parts = [own_part if split is None else _part(row.cells[split]) for row in rows]
    others = [
        at
        for at in range(layout.width)
        if at not in (column, split)
        and any(table_columns.could_be_label(row.cells[at]) for row in rows)
    ]
    names = dict(enumerate(map(plain, layout.header)))
    if own_part in _HELD_OUT and names and trained_on:
        others = [at for at in others if names[at] in trained_on] or [
            at for at in others if names[at] in table_columns.ANY_LABEL_NAME
        ]
    columns = table_columns.label_columns(
        layout, rows, others, options, is_test=own_part in _HELD_OUT
    )
    if own_part not in _HELD_OUT and names:
        trained_on.update(names[at] for at in columns)
    kept = [
        (row, part)
        for row, part in zip(rows, parts, strict=True)
        if columns and (part != "test" or any(row.cells[at].strip() for at in columns))
    ]
    labels = table_columns.labels_in(layout, [row for row, _ in kept], columns) if kept else []
    found = [
        files.sample(row.cells[column], label, part, path, row.number)
        for (row, part), label in zip(kept, labels, strict=True)
    ]
    return found if own_part or split is not None else files.with_parts(found)


def _part(cell: str) -> str:
    return role(cell) or cell.strip() or "no split"
