"""The columns of a table of labels: which names the files, and which give labels and parts."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from minidnn.data.csv_layout import INDEX_NAME, LABEL_NAMES, Layout, chosen_column, plain
from minidnn.data.csv_table import Labels
from minidnn.data.csv_text import DELIMITERS, Row, TextTable, is_number
from minidnn.data.file_index import FileIndex
from minidnn.data.folders import kind_by_name
from minidnn.data.parts import Options, role
from minidnn.errors import DataError, listing

_FILE_NAME = re.compile(r"(image|img|audio|sound|clip|f)?(file)?(name|path|id|code)?s?")
_LABEL_NAMES = (*LABEL_NAMES, {"classid", "labelid", "categoryid"})
ANY_LABEL_NAME = set[str]().union(*_LABEL_NAMES)
_SPLIT_NAMES = {"split", "set", "subset", "dataset", "partition", "part", "usage"}
_ZERO_OR_ONE = re.compile(r"\s*([01]([.,]0*)?|true|false)\s*", re.IGNORECASE)
_MAX_COLUMNS = 64  # among which the files' names are sought


def could_be_label(cell: str) -> bool:
    """A second column of files holds masks, or pairs."""
    return bool(cell.strip()) and not kind_by_name(cell.strip())


def locate(table: TextTable, files: FileIndex, options: Options) -> tuple[Layout, int] | None:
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
    is_named = any(map(is_file_name, above))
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
        return sum(is_file_name(cell) or plain(cell) in ANY_LABEL_NAME for cell in row.cells)

    def is_sample(row: Row) -> bool:
        cell = row.cells[column].strip()
        recurs = not known_names(row) and not values.isdisjoint(enumerate(row.cells))
        return bool(kind_by_name(cell)) or is_number(cell) or recurs

    if header := max((row for row in wide if not is_sample(row)), key=known_names, default=None):
        return Layout(table, header.cells, header.number + 1, len(header.cells))
    return Layout(table, [], (wide + below)[0].number, width)


def split_column(layout: Layout, rows: list[Row]) -> int | None:
    for at, name in enumerate(layout.header):
        if plain(name) in _SPLIT_NAMES:
            roles = set(map(role, {row.cells[at] for row in rows}))
            if "train" in roles or None not in roles:
                return at
    return None


def label_columns(
    layout: Layout, rows: list[Row], columns: list[int], options: Options, *, is_test: bool
) -> list[int]:
    """One column of labels, or several that are one-hot, or none."""
    names = [plain(name) for name in layout.header]
    if options.label is not None:
        if is_test and names and plain(options.label) not in names:
            return []
        return [chosen_column(layout, options.label)]
    if not names:
        return _only_one(layout, columns)
    is_roboflow = layout.table.path.name.lower() == "_classes.csv"  # A class may be called "id".
    if not is_roboflow:
        columns = [at for at in columns if names[at] and not INDEX_NAME.fullmatch(names[at])]
    ranks = [[at for at in columns if names[at] in known] for known in _LABEL_NAMES]
    named = next(filter(None, ranks), [])
    cells = (row.cells[at] for row in rows for at in columns)
    if columns[1:] and all(map(_ZERO_OR_ONE.fullmatch, cells)):
        is_one_hot = all(len(_marked(row, columns)) == 1 for row in rows)
        if is_roboflow or not named or (is_one_hot and not ranks[0]):
            return columns
    if is_test and not named and columns[1:]:
        return []
    texts = [at for at in named if not is_number(rows[0].cells[at])]
    pairs = {tuple(row.cells[at] for at in named) for row in rows}
    if len(texts) == 1 and all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True)):
        return texts  # The others number the same classes.
    return _only_one(layout, named or columns)


def _only_one(layout: Layout, found: list[int]) -> list[int]:
    if len(found) > 1:
        choices = [layout.header[at].strip() if layout.header else str(at + 1) for at in found]
        raise DataError(
            f"{layout.table.path}: the columns {listing(choices, 12)} could each hold the labels: "
            "choose one with label="
        )
    return found


def labels_in(layout: Layout, rows: list[Row], columns: list[int]) -> list[Any]:
    if len(columns) == 1:
        labels = Labels(replace(layout, label=columns[0]))
        labels.add(rows)
        return list(labels.array().tolist())
    names = []
    for row in rows:
        marked = _marked(row, columns)
        if len(marked) != 1:
            raise DataError(
                f"{layout.table.path}, row {row.number}: expected a 1 under one class, found "
                f"{len(marked)}. To learn one of the columns alone, name it with label="
            )
        names.append(layout.header[marked[0]].strip())
    return names


def _marked(row: Row, columns: list[int]) -> list[int]:
    return [at for at in columns if row.cells[at].strip()[0] in "1tT"]


def is_file_name(cell: str) -> bool:
    return bool(plain(cell) and _FILE_NAME.fullmatch(plain(cell)))
