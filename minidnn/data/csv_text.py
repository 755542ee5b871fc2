"""From the bytes of a CSV file to rows of cells: encoding, delimiter and quoting."""

from __future__ import annotations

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
DELIMITERS = ",;\t| "
_MIN_HEAD_LINES, _MAX_HEAD_LINES, _HEAD_CHARACTERS = 4, 100, 1 << 17
_NUMBER = re.compile(r"\s*[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?\s*")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE_BYTES = 1 << 16


class Row(NamedTuple):
    number: int  # of its first line, from 1
    cells: list[str]  # without the empty ones at its end
    length: int  # with them


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_text(head: bytes) -> bool:
    """Whether a file's first bytes read as text."""
    encoding = _encoding(head) if head else None
    return encoding is not None and not _CONTROL.search(head.decode(encoding, errors="ignore"))


@dataclass(frozen=True)
class TextTable:
    path: Path
    encoding: str
    delimiter: str
    head: list[str]  # the first lines that are not blank: enough to tell the table's layout
    pads_nan: bool = False  # UCR's way to end a short signal, read as zeros

    def rows(self) -> Iterator[Row]:
        """Every row that is not blank."""
        with closing(lines_of(self.path, self.encoding)) as lines:
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            number = 1
            try:
                for cells in reader:
                    length = len(cells)
                    while cells and not cells[-1].strip():
                        cells.pop()
                    if self.pads_nan:
                        _pad(cells)
                    if cells:
                        yield Row(number, cells, length)
                    number = reader.line_num + 1
            except csv.Error as error:
                raise DataError(
                    f"{self.path}, row {number}: a quote is misplaced or never closed ({error})"
                ) from error


def _pad(cells: list[str]) -> None:
    for at in range(len(cells) - 1, 1, -1):
        if cells[at].strip().lower() != "nan":
            break
        cells[at] = "0"


def encoding_of(path: Path) -> str:
    encoding = _encoding(_sample(path))
    if encoding is None:
        raise DataError(f"{path}: is not text: save the file as CSV, in UTF-8")
    return encoding


def open_table(path: Path) -> TextTable:
    """`csv.Sniffer` is misled by titles and decimal commas; what parts the most numbers is not."""
    encoding = encoding_of(path)
    head: list[str] = []
    with closing(lines_of(path, encoding)) as lines:
        for line in filter(str.strip, lines):
            head.append(line)
            is_ample = len(head) >= _MIN_HEAD_LINES and sum(map(len, head)) > _HEAD_CHARACTERS
            if is_ample or len(head) == _MAX_HEAD_LINES:
                break

    def numbers_found(delimiter: str) -> int:
        cells = (cell for line in head for cell in line.replace('"', "").split(delimiter))
        return sum(is_number(cell) and not cell.endswith(",") for cell in cells)

    return TextTable(path, encoding, max(DELIMITERS, key=numbers_found), head)


def _encoding(data: bytes) -> str | None:
    """The encoding of the text that begins with `data`, or None if it is no text."""
    import chardet

    # Old files hold Ctrl-Z and ASCII's separators, which would make a short one look binary.
    data = re.sub(rb"[\x1a-\x1f]", b" ", data)
    return chardet.detect(data, include_encodings=_ENCODINGS, compat_names=False)["encoding"]


def _sample(path: Path) -> bytes:
    """The file's start, and the part with its first accent, which may lie any distance in."""
    with storage.open_stream(path) as stream:
        sample = head = stream.read(_SAMPLE_BYTES)
        unbroken = 0
        while sample.isascii() and (piece := stream.read(_SAMPLE_BYTES)):
            sample = head + piece
            unbroken = 0 if b"\n" in piece or b"\r" in piece else unbroken + len(piece)
            if unbroken > 4 * MAX_LINE_CHARACTERS:  # in any encoding, `lines_of` will refuse it
                return head.rstrip(b"\0")
        return sample + stream.read(4 * _SAMPLE_BYTES)  # past the 200 kB that chardet reads


def lines_of(path: Path, encoding: str) -> Generator[str, None, None]:
    with (
        storage.open_stream(path) as stream,
        io.TextIOWrapper(stream, encoding, errors="replace") as text,
    ):
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise DataError(f"{path}, row {number}: is longer than {len(line):,} characters")
            if "\ufffd" in line or "\0" in line or (encoding == "cp1252" and _holds_utf8(line)):
                raise DataError(
                    f"{path}, row {number}: is not {encoding} text: save the file as UTF-8"
                )
            # Joined files have byte-order marks inside, and old ones end with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")


def _holds_utf8(line: str) -> bool:
    """In a file joined from two encodings, "café" would silently become a class "cafÃ©"."""
    return not line.encode("cp1252").decode(errors="ignore").isascii()
