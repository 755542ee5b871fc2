"""Finding the table in a CSV file: where it starts, its header and what each column holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice

from minidnn.data.assembly import image_shape
from minidnn.data.csv_text import Row, TextTable, is_number
from minidnn.data.parts import Options
from minidnn.errors import DataError, listing, warn

# In order of preference.
LABEL_NAMES = (
    {"label", "labels"},
    {"class", "classname", "labelname", "target", "category", "digit", "y"},
)
INDEX_NAME = re.compile(r"unnamed\d+|level\d|index|idx|(image|sample|row)?id")
_TIME_NAMES = {"t", "time", "timestamp", "seconds", "step"}
_NUMBERED_NAME = re.compile(r"(\D*)(\d{1,9})")
_CHANNEL_NAME = re.compile(r"(.*?)(\d{1,9})(\D*)")
_MAX_SCATTERED_CLASSES = 32
_MAX_COUNTED_CLASSES = 128  # more values than this are as likely to be shades of grey


@dataclass
class Layout:
    table: TextTable
    header: list[str]  # empty if there is none
    start: int  # the number of the first row of samples
    width: int
    label: int = 0
    pixels: list[int] = field(default_factory=list)
    noun: str = "pixel value"  # for messages

    def samples(self) -> Iterator[Row]:
        """The rows of samples, each of the table's width."""
        for row in self.table.rows():
            if row.number < self.start or self._repeats_header(row):
                continue
            if not len(row.cells) <= self.width <= row.length:
                raise DataError(
                    f"{self.table.path}, row {row.number}: the row is ragged: "
                    f"expected {self.width} columns, found {len(row.cells)}"
                )
            row.cells.extend([""] * (self.width - len(row.cells)))
            yield row

    def where(self, row: int, column: int) -> str:
        name = f" ({self.header[column].strip()})" if self.header else ""
        return f"{self.table.path}, row {row}, column {column + 1}{name}"

    def _repeats_header(self, row: Row) -> bool:
        # A header of bare numbers could equal a sample.
        return row.cells == self.header and not all(map(is_number, self.header))


def find_columns(table: TextTable) -> tuple[Layout, list[int]]:
    """The table, and its columns but for a margin and a named index."""
    head = list(islice(table.rows(), len(table.head)))
    header, samples = _split_head(table, head)
    width = len(header) or Counter(len(row.cells) for row in samples).most_common(1)[0][0]
    layout = Layout(table, header, samples[0].number, width)
    names = [plain(cell) for cell in header]

    # Unnamed columns at the left are a spreadsheet's margin, or the index that pandas writes.
    margin = _margin(header) if header else min(_margin(row.cells) for row in samples)
    columns = [
        column
        for column in range(margin, width)
        if not (header and INDEX_NAME.fullmatch(names[column]))
    ]
    return layout, columns


def find_layout(table: TextTable, options: Options, *, is_ucr: bool) -> Layout:
    layout, columns = find_columns(table)
    header, names = layout.header, [plain(cell) for cell in layout.header]
    if len(columns) < 2:
        raise DataError(
            f"{table.path}: expected a column of labels, and columns of pixels or one that names "
            "files in its folder"
        )
    if not header and _starts_with_index(layout, columns, options, is_ucr):
        del columns[0]
    if options.label is not None:
        layout.label = chosen_column(layout, options.label)
    elif header and (label := _named_label(layout, names, columns)) is not None:
        layout.label = label
    else:
        layout.label = columns[0] if is_ucr and not header else _label_by_content(layout, columns)
    columns = [column for column in columns if column != layout.label]
    layout.pixels = _numbered_pixels(layout, columns) if header else columns
    return layout


def find_unlabelled(table: TextTable, length: int, channels: int) -> Layout | None:
    """If each row is just a signal of this size or one step of it, beside any named label."""
    layout, columns = find_columns(table)
    if layout.header:
        others = LABEL_NAMES[0] | LABEL_NAMES[1] | _TIME_NAMES
        if len(columns) == channels:
            others = set()
        elif "x" in map(plain, layout.header):  # Then y is an axis.
            others = others - {"y"}
        columns = [column for column in columns if plain(layout.header[column]) not in others]
    if len(columns) not in (channels, length * channels):
        return None
    layout.pixels, layout.noun = columns, "number"
    if len(columns) > channels and (named := named_channels(layout)):
        layout.pixels = [column for step in zip(*named, strict=True) for column in step]
    return layout


def chosen_column(layout: Layout, name: str) -> int:
    """The column that `label=` names, or numbers from 1."""
    for spell in (str.strip, plain):
        found = [at for at, cell in enumerate(layout.header) if spell(cell) == spell(name)]
        if len(found) == 1:
            return found[0]
    if name in map(str, range(1, layout.width + 1)):
        return int(name) - 1
    known = listing(layout.header, 12) if layout.header else f"numbered 1 to {layout.width}"
    raise DataError(f"{layout.table.path}: expected one column {name!r}, but they are {known}")


def named_channels(layout: Layout) -> list[list[int]]:
    """The columns of each channel, if they are named like x0, y0, x1, y1; else no channels."""
    channels: dict[str, dict[int, int]] = {}
    for column in layout.pixels if layout.header else []:
        match = _CHANNEL_NAME.fullmatch(layout.header[column].strip())
        if match is None:
            return []
        channels.setdefault(match[1].lower() + match[3].lower(), {})[int(match[2])] = column
    if len({frozenset(steps) for steps in channels.values()}) != 1:
        return []
    found = [[steps[step] for step in sorted(steps)] for steps in channels.values()]
    return found if sum(map(len, found)) == len(layout.pixels) else []


def _numbered_pixels(layout: Layout, columns: list[int]) -> list[int]:
    """Columns named like pixel0, pixel1, ... in the order of their numbers; others as they are."""
    names = {column: layout.header[column].strip() for column in columns}
    matches = {column: _NUMBERED_NAME.fullmatch(name) for column, name in names.items()}
    numbered = {column: match for column, match in matches.items() if match}
    stems = {match[1].lower() for match in numbered.values()}
    if len(stems) != 1 or 2 * len(numbered) <= len(columns):
        return columns
    pixels = sorted(numbered, key=lambda column: int(numbered[column][2]))
    numbers = [int(numbered[column][2]) for column in pixels]
    if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return columns  # no plain count, but perhaps rows and columns, as in p11, p12, p21
    if unused := [names[column] for column in columns if column not in numbered]:
        warn(f"{layout.table.path}: left out {listing(unused)}, as neither label nor pixels")
    return pixels


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _margin(cells: list[str]) -> int:
    return next(column for column, cell in enumerate(cells) if cell.strip())


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell.strip()]


def _names_label(row: Row) -> bool:
    return any(plain(cell) in LABEL_NAMES[0] | LABEL_NAMES[1] for cell in row.cells)


def _is_numeric(row: Row) -> bool:
    cells = _filled(row)
    return len(cells) > 1 and 2 * sum(map(is_number, cells)) > len(cells)


def _split_head(table: TextTable, head: list[Row]) -> tuple[list[str], list[Row]]:
    """The header, if any, and the rows of samples among the first rows. Titles are left out."""
    numeric = [row for row in head if _is_numeric(row)]
    if not numeric:
        raise DataError(
            f"{table.path}: found no rows of a label and numeric pixel values, "
            "nor labels beside the names of files in its folder"
            + (f": it begins with {table.head[0].strip()[:60]!r}" if table.head else "")
        )
    width = Counter(len(_filled(row)) for row in numeric).most_common(1)[0][0]
    first = next(at for at, row in enumerate(head) if row in numeric and _is_wide(row, width))
    headers = [at for at in range(first) if _could_be_header(head[at], width)]
    is_named = any(_names_label(head[at]) or len(_filled(head[at])) >= width for at in headers)
    if not is_named and _is_counting_header(table, head[first], head[first + 1 :]):
        headers = [first]
    if headers:
        at = max(headers, key=lambda at: _header_score(head[at], width))
        return head[at].cells, head[at + 1 :]
    # With no header to mark the start, a row that is wide or has numbers is a sample, even broken.
    return [], list(dropwhile(lambda row: _is_title(row, width), head))


def _is_title(row: Row, width: int) -> bool:
    return not (_is_wide(row, width) or any(map(is_number, row.cells)))


def _could_be_header(row: Row, width: int) -> bool:
    """Names differ from each other, as the cells of a sample full of "nan" do not."""
    return _is_wide(row, width) and (_names_label(row) or 2 * len(set(row.cells)) > width)


def _is_wide(row: Row, width: int) -> bool:
    return 2 * len(_filled(row)) > width


def _header_score(row: Row, width: int) -> tuple[bool, int]:
    return _names_label(row), min(len(_filled(row)), width)


def _is_counting_header(table: TextTable, row: Row, below: list[Row]) -> bool:
    """Whether a row is a header that numbers its columns, as pandas writes by default."""
    numbers = [cell.strip() for cell in row.cells if is_number(cell)]
    if not _counts_up(numbers) or not below:
        return False
    texts = [(column, cell) for column, cell in enumerate(row.cells) if not is_number(cell)]
    if any(other.cells[at : at + 1] == [cell] for at, cell in texts for other in below):
        return False  # its text is a label, or a margin
    if len(numbers) <= 256 and not _names_label(row) and row.cells[0].strip():
        warn(f"{table.path}, row {row.number}: taken as the header, as it counts the columns")
    return True


def _named_label(layout: Layout, names: list[str], columns: list[int]) -> int | None:
    """The column whose name says that it holds the labels, or is the odd one out."""
    for spellings in LABEL_NAMES:
        found = [column for column in columns if names[column] in spellings]
        if len(found) > 1:
            raise DataError(
                f"{layout.table.path}: {listing([layout.header[column] for column in found])} "
                "could each be the label column: choose one with label="
            )
        if found:
            return found[0]
    stems = [re.sub(r"\d+", "", names[column]) for column in columns]
    if len(set(stems)) == 1 and stems[0].startswith(("pix", "px")):
        raise DataError(
            f"{layout.table.path}: has only pixel columns: expected one named 'label' as well"
        )
    if len(columns) > 2 and len(set(stems)) == 2:
        for end in (0, -1):
            if stems.count(stems[end]) == 1:
                return columns[end]
    return None


def _starts_with_index(layout: Layout, columns: list[int], options: Options, is_ucr: bool) -> bool:
    """Whether the first column numbers the rows, and only the rest make a label and a sample."""
    if is_ucr or options.kind == "signal":
        numbers = [row.cells[columns[0]].strip() for row in islice(layout.samples(), 1000)]
        return len(numbers) > 10 and _counts_up(numbers)  # Fewer may be one of each class.
    if image_shape(len(columns) - 1, options) or not image_shape(len(columns) - 2, options):
        return False
    return _counts_up([row.cells[columns[0]].strip() for row in layout.samples()])


def _counts_up(cells: list[str]) -> bool:
    return cells[0] in ("0", "1") and all(
        cell == str(number) for number, cell in enumerate(cells, int(cells[0]))
    )


def _label_by_content(layout: Layout, columns: list[int]) -> int:
    """The first column, unless only the last can hold labels."""
    first: Counter[str] = Counter()
    last: Counter[str] = Counter()
    for row in layout.samples():
        first[row.cells[columns[0]]] += 1
        last[row.cells[columns[-1]]] += 1
    if _is_text(first) or _is_text(last):
        return columns[0] if _is_text(first) else columns[-1]
    first_values, last_values = _numbers(first), _numbers(last)
    if not all(value.is_integer() for value in last_values):
        return columns[0]
    if not all(value.is_integer() for value in first_values):
        return columns[-1]
    if _looks_like_pixels(first_values) and _looks_like_labels(last_values):
        warn(
            f"{layout.table.path}: the first column looks like pixels, so the last gave the labels"
        )
        return columns[-1]
    return columns[0]


def _looks_like_labels(values: Counter[float]) -> bool:
    return _counts_classes(values) and len(values) < values.total() and not _is_background(values)


def _looks_like_pixels(values: Counter[float]) -> bool:
    """The pixel in a corner is nearly always the same, or scattered over its range."""
    if _counts_classes(values) or min(values) < 0 or max(values) > 255:
        return False
    return _is_background(values) or len(values) > min(values.total() // 2, _MAX_SCATTERED_CLASSES)


def _is_text(cells: Counter[str]) -> bool:
    """Whether most of a column is text: a stray word among pixels is a mistake to report."""
    return 2 * sum(count for cell, count in cells.items() if not is_number(cell)) > cells.total()


def _numbers(cells: Counter[str]) -> Counter[float]:
    values: Counter[float] = Counter()
    for cell in filter(is_number, cells):
        values[float(cell.strip().replace(",", "."))] += cells[cell]
    return values


def _counts_classes(values: Counter[float]) -> bool:
    """Whether the values count up from 0 or 1, with few gaps."""
    is_dense = len(values) >= 0.8 * (max(values) - min(values) + 1)
    return 2 <= len(values) <= _MAX_COUNTED_CLASSES and min(values) in (0, 1) and is_dense


def _is_background(values: Counter[float]) -> bool:
    """Whether one value fills nineteen rows in twenty."""
    return 20 * max(values.values()) >= 19 * values.total()
