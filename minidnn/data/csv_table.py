"""CSV with one sample a row: a column of labels and a column for each pixel or reading."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from minidnn.data import storage
from minidnn.data.assembly import image_shape
from minidnn.data.csv_layout import Layout, find_layout, find_unlabelled, named_channels
from minidnn.data.csv_text import Row, is_number, open_table
from minidnn.data.parts import Options, Part
from minidnn.errors import DataError, listing, warn

MAX_LABEL_CHARACTERS = 256
_UCR_NAME = re.compile(r"_(TRAIN|TEST)(\.tsv|\.txt)?(\.gz)?$")
_BLOCK_CELLS = 1 << 17
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NO_LABEL = re.compile(r"|nan|n/a|<na>|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)
_NO_NUMERIC_LABEL = re.compile(r"na|null|none|-+|\?|[+-]?inf", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f]")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_THOUSANDS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*")


def read(files: list[Path], options: Options) -> Part:
    (path,) = files
    is_ucr = _UCR_NAME.search(path.name) is not None
    is_tsv = ".tsv" in map(str.lower, path.suffixes)
    pads_nan = options.kind != "image" and (is_ucr or (is_tsv and options.kind == "signal"))
    layout = find_layout(replace(open_table(path), pads_nan=pads_nan), options, is_ucr=is_ucr)
    if is_ucr or options.kind == "signal":
        layout.noun = "number"
    channels = named_channels(layout) if options.kind == "signal" else []
    if channels:
        layout.pixels = [column for step in zip(*channels, strict=True) for column in step]
    elif options.kind == "signal" and layout.header:
        _check_steps(layout)
    labels, marks = Labels(layout), _DecimalMarks(layout)

    def blocks() -> Iterator[NDArray[np.float32]]:
        samples = layout.samples()
        with options.progress(f"Reading {path.name}", unit="row", delay=1) as bar:
            while rows := list(islice(samples, max(1, _BLOCK_CELLS // layout.width))):
                yield _parse_pixels(layout, rows, marks)
                labels.add(rows)
                bar.update(len(rows))

    x = _bytes_if_possible(blocks(), len(layout.pixels))
    marks.check()
    part = Part(str(path), x, labels.array(), is_padded=pads_nan)
    if channels:
        part.x = x.reshape(len(x), -1, len(channels))
    if options.kind is None and not layout.header:
        is_picture = image_shape(x.shape[1], options) is not None
        is_ucr_signal = is_ucr and not (is_picture and x.dtype == np.uint8)
        if is_ucr_signal or (is_tsv and not is_picture):
            part.kind = "signal"
    elif options.kind is None and layout.header[layout.pixels[0]].strip().lower().startswith("pix"):
        part.kind = "image"
    return part


def read_unlabelled(path: Path, length: int, channels: int) -> NDArray[np.float32] | None:
    """The rows of a table that `find_unlabelled` recognises, or else None."""
    layout = find_unlabelled(open_table(path), length, channels)
    if layout is None:
        return None
    marks, samples = _DecimalMarks(layout), layout.samples()
    blocks = iter(lambda: list(islice(samples, max(1, _BLOCK_CELLS // layout.width))), [])
    x = storage.concatenate(_parse_pixels(layout, rows, marks) for rows in blocks)
    marks.check()
    return x


def _check_steps(layout: Layout) -> None:
    names = [layout.header[column].strip() for column in layout.pixels]
    if sum(any(map(str.isdigit, name)) for name in names) <= len(names) / 2:
        warn(
            f"{layout.table.path}: took each row as a whole signal, with {listing(names)} as its "
            "steps. If a row is one moment of a recording, cut that up with nn.data.windows"
        )


def _bytes_if_possible(blocks: Iterator[NDArray[np.float32]], width: int) -> NDArray[Any]:
    """Join blocks as uint8, or as float32 from the first value that is not a byte."""
    unfit: list[NDArray[np.float32]] = []

    def narrowed() -> Iterator[bytes]:
        for block in blocks:
            as_bytes = block.clip(0, 255).astype(np.uint8)
            if not np.array_equal(as_bytes, block):
                unfit.append(block)
                return
            yield as_bytes.tobytes()

    x = storage.spool(narrowed()).reshape(-1, width)
    widened = (chunk.astype(np.float32) for chunk in storage.chunks(x))
    return storage.concatenate(chain(widened, unfit, blocks)) if unfit else x


def _parse_pixels(layout: Layout, rows: list[Row], marks: _DecimalMarks) -> NDArray[np.float32]:
    lines = [";".join([row.cells[column] for column in layout.pixels]) for row in rows]
    if not all(map(str.strip, lines)):
        _refuse_pixels(layout, rows)
    try:
        dotted = [line.replace(",", ".") for line in lines]
        values = np.loadtxt(dotted, delimiter=";", comments=None, ndmin=2)
    except ValueError:
        _refuse_pixels(layout, rows)
    if values.shape != (len(rows), len(layout.pixels)) or not np.abs(values).max() <= _FLOAT32_MAX:
        _refuse_pixels(layout, rows)
    for row, line in zip(rows, lines, strict=True):
        marks.note(row, line)
    return values.astype(np.float32)


def _refuse_pixels(layout: Layout, rows: list[Row]) -> NoReturn:
    """Find the cell that stopped the fast parser."""
    for row in rows:
        for column in layout.pixels:
            cell = row.cells[column].strip()
            if not is_number(cell) or abs(float(cell.replace(",", "."))) > _FLOAT32_MAX:
                found = repr(cell[:40]) if cell else "an empty cell"
                raise DataError(
                    f"{layout.where(row.number, column)}: expected a {layout.noun}, found {found}"
                )
    raise DataError(
        f"{layout.table.path}, rows {rows[0].number} to {rows[-1].number}: "
        f"a {layout.noun} is broken over two lines"
    )


class _DecimalMarks:
    """Refuses 1,234 unless some other cell, such as 0,5, shows that its mark is a decimal one."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # A point groups thousands only where the comma is free to be the decimal mark.
        self._unproven = {",", "."} if layout.table.delimiter in ";\t" else {","}
        self._doubts: dict[str, str] = {}

    def note(self, row: Row, line: str) -> None:
        for mark in [mark for mark in self._unproven if mark in line]:
            for column in self._layout.pixels:
                cell = row.cells[column]
                if mark not in cell:
                    continue
                if not _THOUSANDS.fullmatch(cell):
                    self._unproven.remove(mark)
                    self._doubts.pop(mark, None)
                    break
                if mark not in self._doubts:
                    self._doubts[mark] = f"{self._layout.where(row.number, column)}: {cell!r}"

    def check(self) -> None:
        for doubt in self._doubts.values():
            raise DataError(
                f"{doubt} could be a fraction or a number in the thousands: "
                "save the file without thousands separators, or with another number of decimals"
            )


class Labels:
    """The label column, kept as one code a row."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._codes: list[int] = []
        self._seen: dict[str, tuple[int, int]] = {}  # each label's code and first row

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            label = row.cells[self._layout.label].strip()
            if label.isdecimal():  # in any script, such as full-width digits
                label = "".join(str(int(digit)) for digit in label)
            self._codes.append(self._seen.setdefault(label, (len(self._seen), row.number))[0])

    def array(self) -> NDArray[Any]:
        """Integers if every label is a number, else text."""
        texts = [label for label in self._seen if not is_number(label)]
        for label in texts:
            self._check_text(label, among_numbers=len(texts) == 1 < len(self._seen))
        distinct = list(self._seen) if texts else [self._whole(label) for label in self._seen]
        return np.array(distinct)[self._codes]

    def _check_text(self, label: str, *, among_numbers: bool) -> None:
        if _NO_LABEL.fullmatch(label) or (among_numbers and _NO_NUMERIC_LABEL.fullmatch(label)):
            self._refuse(label, "the label is missing")
        if len(label) > MAX_LABEL_CHARACTERS or _CONTROL.search(label):
            self._refuse(
                label, f"expected a plain line of at most {MAX_LABEL_CHARACTERS} characters"
            )
        code = self._seen[label][0]
        if _SUMMARY.fullmatch(label) and self._codes.count(code) == 1:
            self._refuse(label, "this looks like a summary and not a sample, so remove the row")
        if among_numbers and self._codes.count(code) == 1:
            self._refuse(label, "every other label is a number")

    def _whole(self, label: str) -> int:
        try:
            value = Decimal(label.replace(",", "."))
            is_whole = value.copy_abs() < 2**63 and value == value.to_integral_value()
        except InvalidOperation:  # an exponent beyond even Decimal's range
            is_whole = False
        if not is_whole:
            self._refuse(label, "expected a whole number or a name as the label")
        return int(value)

    def _refuse(self, label: str, cause: str) -> NoReturn:
        where = self._layout.where(self._seen[label][1], self._layout.label)
        raise DataError(f"{where}: {cause} (found {label[:40]!r})")
