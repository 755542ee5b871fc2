"""From the bytes of a CSV file to rows of cells: encoding, delimiter and quoting."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from minidnn.data import storage
from minidnn.errors import DataError

MAX_LINE_CHARACTERS = 1 << 25
_DELIMITERS = ",;\t| "
_MIN_HEAD_LINES, _MAX_HEAD_LINES, _HEAD_CHARACTERS = 4, 100, 1 << 17
_NUMBER = re.compile(r"\s*[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?\s*")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class Row(NamedTuple):
    number: int  # of its first line, from 1
    cells: list[str]  # without the empty ones at its end
    length: int  # with them


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_text(head: bytes) -> bool:
    """Whether a file's first bytes read as text."""
    text = head.decode(_declared_encoding(head) or "latin-1", errors="ignore")
    return bool(text) and not _CONTROL.search(text)


@dataclass(frozen=True)
class TextTable:
    path: Path
    encoding: str
    delimiter: str
    head_lines: int  # how many rows are enough to tell the table's layout

    def rows(self) -> Iterator[Row]:
        """Every row that is not blank."""
        with closing(_lines(self.path, self.encoding)) as lines:
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            number = 1
            try:
                for cells in reader:
                    length = len(cells)
                    while cells and not cells[-1].strip():
                        cells.pop()
                    if cells:
                        yield Row(number, cells, length)
                    number = reader.line_num + 1
            except csv.Error as error:
                raise DataError(
                    f"{self.path}, row {number}: a quote is misplaced or never closed ({error})"
                ) from error


def open_table(path: Path) -> TextTable:
    encoding = _encoding(path)
    head: list[str] = []
    with closing(_lines(path, encoding)) as lines:
        for line in filter(str.strip, lines):
            head.append(line)
            is_ample = len(head) >= _MIN_HEAD_LINES and sum(map(len, head)) > _HEAD_CHARACTERS
            if is_ample or len(head) == _MAX_HEAD_LINES:
                break

    def numbers_found(delimiter: str) -> int:
        cells = (cell for line in head for cell in line.replace('"', "").split(delimiter))
        return sum(is_number(cell) and not cell.endswith(",") for cell in cells)

    return TextTable(path, encoding, max(_DELIMITERS, key=numbers_found), len(head))


def _declared_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero that is half of every digit.
    half = len(head) // 4
    if half and head[1::2].count(0) > half and head[::2].count(0) < half // 8 + 1:
        return "utf-16-le"
    if half and head[::2].count(0) > half and head[1::2].count(0) < half // 8 + 1:
        return "utf-16-be"
    return None


def _encoding(path: Path) -> str:
    """The declared encoding, else UTF-8 if all of the file is, else that of Excel's plain CSV."""
    with storage.open_stream(path) as stream:
        data = stream.read(storage.CHUNK_BYTES)
        if declared := _declared_encoding(data[:4096]):
            return declared
        decoder, has_accents = codecs.getincrementaldecoder("utf-8")(), False
        try:
            while data:
                has_accents |= not decoder.decode(data).isascii()
                data = stream.read(storage.CHUNK_BYTES)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            # A file that is partly UTF-8 is damaged or mixed: its row is reported when it is read.
            has_accents |= not error.object.decode(errors="ignore").isascii()
            return "utf-8" if has_accents else "cp1252"
    return "utf-8"


def _lines(path: Path, encoding: str) -> Generator[str, None, None]:
    with (
        storage.open_stream(path) as stream,
        io.TextIOWrapper(stream, encoding, errors="replace") as text,
    ):
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise DataError(f"{path}, row {number}: is longer than {len(line):,} characters")
            if "\ufffd" in line or "\0" in line:
                raise DataError(
                    f"{path}, row {number}: is not {encoding} text: save the file as UTF-8"
                )
            # Joined files have byte-order marks inside, and old ones end with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")
