"""Tables that give a label to each file: which column names the files, and which labels them."""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from minidnn.data.csv_layout import INDEX_NAME, LABEL_NAMES, Layout, chosen_column, plain
from minidnn.data.csv_table import Labels
from minidnn.data.csv_text import DELIMITERS, Row, TextTable, is_number, open_table
from minidnn.data.file_index import FileIndex
from minidnn.data.folders import Folder, kind_by_name
from minidnn.data.parts import Options, Sample, role, spellings
from minidnn.errors import DataError, listing, warn

_FILE_NAME = re.compile(r"(image|img|audio|sound|clip|f)?(file)?(name|path|id|code)?s?")
_ANY_LABEL_NAME = LABEL_NAMES[0] | LABEL_NAMES[1]
_SPLIT_NAMES = {"split", "set", "subset", "dataset", "partition", "part", "usage"}
_ZERO_OR_ONE = re.compile(r"\s*([01]([.,]0*)?|true|false)\s*", re.IGNORECASE)
_MAX_COLUMNS = 64  # a wider table holds the samples themselves, unless its labels are one-hot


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


def could_name_files(path: Path) -> bool:
    """Whether a table may be a list of files, to judge without looking for them."""
    rows = [re.split(r'[,;\t|" ]+', line[:4096].strip()) for line in open_table(path).head]
    if not rows or sum(not _ZERO_OR_ONE.fullmatch(cell) for cell in rows[-1]) > _MAX_COLUMNS:
        return False
    cells = (cell for row in rows for cell in row)
    return len(rows[-1]) <= 4 or any(kind_by_name(cell) or _is_file_name(cell) for cell in cells)


def samples(root: Folder, options: Options, tables: list[Path]) -> list[Sample]:
    """The files that these tables label, if any. Those that are missing carry a `fault`."""
    if not tables:
        return []
    files = FileIndex(root)
    found: dict[str, dict[Path, list[Sample]]] = {}
    # A table named for its labels or for a part goes before any other.
    preferred = [path for path in tables if role(path.name) or "label" in path.name.lower()]
    for group in (preferred, [path for path in tables if path not in preferred]):
        for path in group:
            if labelled := _read(path, files, options):
                found.setdefault(files.part_of(path), {})[path] = labelled
        if found:
            break
    for rivals in found.values():
        if len({path.parent for path in rivals}) < len(rivals):
            names = listing([path.name for path in rivals])
            raise DataError(f"{root.path}: {names} each label the files: load one of these tables")
    return _distinct([one for part in found.values() for rows in part.values() for one in rows])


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


def _read(path: Path, files: FileIndex, options: Options) -> list[Sample]:
    """Nothing, if the table names no files or has no labels, as a competition's test table."""
    try:
        located = _locate(open_table(path), files, options)
    except DataError:
        if path.suffix.lower() == ".txt":
            return []
        raise
    if located is None:
        return []
    layout, column = located
    rows = list(layout.samples())
    split = _split_column(layout, rows)
    own_part = files.part_of(path)
    parts = [own_part if split is None else role(row.cells[split]) or "" for row in rows]
    others = [
        at
        for at in range(layout.width)
        if at not in (column, split) and any(row.cells[at].strip() for row in rows)
    ]
    columns = _label_columns(layout, rows, others, options, is_test=own_part in ("test", "val"))
    kept = [
        (row, part)
        for row, part in zip(rows, parts, strict=True)
        if columns and (part != "test" or any(row.cells[at].strip() for at in columns))
    ]
    labels = _labels(layout, [row for row, _ in kept], columns) if kept else []
    found = [
        files.sample(row.cells[column], label, part, path, row.number)
        for (row, part), label in zip(kept, labels, strict=True)
    ]
    return found if own_part or split is not None else files.with_parts(found)


def _locate(table: TextTable, files: FileIndex, options: Options) -> tuple[Layout, int] | None:
    """The separator and the column that name files best, and the layout that follows."""
    best: tuple[tuple[int, ...], TextTable, list[Row], int, int] | None = None
    for delimiter in DELIMITERS:
        split, head = replace(table, delimiter=delimiter), list[Row]()
        with suppress(DataError):  # Another separator's quotes. A real fault shows again later.
            head.extend(islice(split.rows(), len(table.head)))
        for column in range(min(max((len(row.cells) for row in head), default=0), _MAX_COLUMNS)):
            cells = [row.cells[column].strip() if column < len(row.cells) else "" for row in head]
            matches = [at for at, cell in enumerate(cells) if files.named(cell)]
            rank = matches and _rank(cells, matches, column, options)
            if rank and (best is None or rank > best[0]):
                best = rank, split, head, column, matches[0]
    if best is None:
        return None
    _, split, head, column, first = best
    return _layout(split, head[:first], head[first:], column), column


def _rank(cells: list[str], matches: list[int], column: int, options: Options) -> tuple[int, ...]:
    """How surely a column names the files; empty if it does not. Row numbers can match too."""
    above = [plain(cell) for cell in cells[: matches[0]]]
    count = len({cells[at] for at in matches})
    if options.files is not None:
        return (count,) if plain(options.files) in (*above, str(column + 1)) else ()
    has_suffix = any(kind_by_name(cells[at]) for at in matches)
    is_named = any(map(_is_file_name, above))
    if not (has_suffix or is_named or 2 * count > len(cells) - matches[0]):
        return ()
    is_index = any(not name or INDEX_NAME.fullmatch(name) for name in above[-1:])
    return has_suffix, is_named, not is_index, count


def _layout(table: TextTable, above: list[Row], below: list[Row], column: int) -> Layout:
    """Above the first file that was found lie titles, the header, and rows of missing files."""
    width = Counter(len(row.cells) for row in below).most_common(1)[0][0]
    values = {(at, cell) for row in below for at, cell in enumerate(row.cells) if cell.strip()}
    wide = [row for row in above if len(row.cells) >= max(width, column + 1)]

    def known_names(row: Row) -> int:
        return sum(_is_file_name(cell) or plain(cell) in _ANY_LABEL_NAME for cell in row.cells)

    def is_sample(row: Row) -> bool:
        cell = row.cells[column].strip()
        recurs = not known_names(row) and not values.isdisjoint(enumerate(row.cells))
        return bool(kind_by_name(cell)) or is_number(cell) or recurs

    if header := max((row for row in wide if not is_sample(row)), key=known_names, default=None):
        return Layout(table, header.cells, header.number + 1, len(header.cells))
    return Layout(table, [], (wide + below)[0].number, width)


def _split_column(layout: Layout, rows: list[Row]) -> int | None:
    for at, name in enumerate(layout.header):
        if plain(name) in _SPLIT_NAMES and all(map(role, {row.cells[at] for row in rows})):
            return at
    return None


def _label_columns(
    layout: Layout, rows: list[Row], columns: list[int], options: Options, *, is_test: bool
) -> list[int]:
    """One column of labels, or several that are one-hot, or none."""
    names = [plain(name) for name in layout.header]
    if options.label is not None:
        if is_test and names and plain(options.label) not in names:
            return []
        return [chosen_column(layout, options.label)]
    if names:
        columns = [at for at in columns if names[at] and not INDEX_NAME.fullmatch(names[at])]
    first, second = ([at for at in columns if names and names[at] in s] for s in LABEL_NAMES)
    cells = (row.cells[at] for row in rows for at in columns)
    if not first and names and len(columns) > 1 and all(map(_ZERO_OR_ONE.fullmatch, cells)):
        return columns
    if is_test and names and not (first or second) and len(columns) > 1:
        return []
    found = first or second or columns
    if len(found) > 1:
        choices = [layout.header[at].strip() if names else str(at + 1) for at in found]
        raise DataError(
            f"{layout.table.path}: the columns {listing(choices, 12)} could each hold the labels: "
            "choose one with label="
        )
    return found


def _labels(layout: Layout, rows: list[Row], columns: list[int]) -> list[Any]:
    if len(columns) == 1:
        labels = Labels(replace(layout, label=columns[0]))
        labels.add(rows)
        return list(labels.array().tolist())
    names = []
    for row in rows:
        marked = [at for at in columns if row.cells[at].strip()[0] in "1tT"]
        if len(marked) != 1:
            raise DataError(
                f"{layout.table.path}, row {row.number}: expected a 1 under one class, found "
                f"{len(marked)}. To learn one of the columns alone, name it with label="
            )
        names.append(layout.header[marked[0]].strip())
    return names


def _is_file_name(cell: str) -> bool:
    return bool(plain(cell) and _FILE_NAME.fullmatch(plain(cell)))
