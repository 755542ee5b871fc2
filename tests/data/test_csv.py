import codecs

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.data_files import csv_text, labels_of, noise, write

from minidnn.data import csv_table, load
from minidnn.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")

X = noise(5, 16)
LABELS = ["10", "2", "1", "2", "10"]
NAMES = [f"pixel{at}" for at in range(16)]
HEADER = ["label", *NAMES]
ROWS = [[label, *pixels] for label, pixels in zip(LABELS, X, strict=True)]
TABLE = [HEADER, *ROWS]
CLEAN = csv_text(TABLE)


def label_last(rows):
    return [[*row[1:], row[0]] for row in rows]


def indexed(rows, *first):
    return [[index, *row] for index, row in zip([*first, *range(5)], rows, strict=True)]


def changed(row, column, cell, table=TABLE):
    rows = [list(cells) for cells in table]
    rows[row][column] = cell
    return csv_text(rows)


def read(folder, content, **arguments):
    return load(write(folder / "data.csv", content), **arguments)


ALPHABETICAL = sorted(range(17), key=HEADER.__getitem__)
SAME_DATA = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "byte-order mark and no header": csv_text(ROWS).encode("utf-8-sig"),
    "UTF-16": csv_text(TABLE, "\t", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "CRLF": csv_text(TABLE, newline="\r\n"),
    "CR": csv_text(TABLE, newline="\r"),
    "no last newline": CLEAN.rstrip(),
    "Ctrl-Z": CLEAN + "\x1a",
    "semicolons": csv_text(TABLE, ";"),
    "Excel's sep line": "sep=;\n" + csv_text(TABLE, ";"),
    "bars": csv_text(TABLE, "|"),
    "spaces": csv_text(ROWS, "  "),
    "padded cells": csv_text(TABLE, " , "),
    "spaces after commas": csv_text(ROWS, ", "),
    "quotes": csv_text([f'"{cell}"' for cell in row] for row in TABLE),
    "trailing delimiters": csv_text(TABLE, newline=",\n"),
    "margin": csv_text(["", *row] for row in TABLE),
    "margin and no header": csv_text(["", *row] for row in ROWS),
    "title": "Digits, scanned in 2024\nRows,5\n\n" + CLEAN,
    "padded title": "Digits, by hand" + ";" * 16 + "\n" + csv_text(TABLE, ";"),
    "title and no header": "My digits\n" + csv_text(ROWS),
    "no header": csv_text(ROWS),
    "blank rows": "\n" + csv_text(TABLE, newline="\n \n" + "," * 16 + "\n"),
    "joined files": csv_text(TABLE[:3]) + "\ufeff" + csv_text([HEADER, *TABLE[3:]]),
    "pandas index": csv_text(indexed(TABLE, "")),
    "pandas index, tabs": csv_text(indexed(TABLE, ""), "\t"),
    "pandas index saved twice": csv_text(indexed(indexed(TABLE, "Unnamed: 0"), "")),
    "pandas index and no header": csv_text(indexed(ROWS)),
    "pandas index and numbered columns": csv_text(indexed([range(17), *ROWS], "")),
    "id column": csv_text(indexed(TABLE, "Image ID")),
    "numbered pixels": csv_text(label_last([["label", *range(16)], *ROWS])),
    "label last": csv_text(label_last(TABLE)),
    "label in capitals": csv_text(label_last([[" LABEL", *NAMES], *ROWS])),
    "label by another name": csv_text(label_last([["Ziffer", *NAMES], *ROWS])),
    "columns sorted by name": csv_text([row[at] for at in ALPHABETICAL] for row in TABLE),
    "numpy.savetxt": "# " + csv_text([HEADER, *([f"{float(n):.18e}" for n in r] for r in ROWS)]),
    "decimal commas": csv_text([HEADER, *([f"{n},0" for n in row] for row in ROWS)], ";"),
    "full-width digits": changed(1, 0, "\uff11\uff10"),
}


@pytest.mark.parametrize("form", SAME_DATA)
def test_files_as_people_save_them(tmp_path, form):
    data = read(tmp_path, SAME_DATA[form])
    assert_array_equal(data.x, X.reshape(5, 4, 4, 1), strict=True)
    assert data.class_names == ["1", "2", "10"]
    assert labels_of(data) == LABELS


@pytest.mark.parametrize(
    "content, warning",
    [
        (csv_text([range(17), *ROWS]), "row 1: taken as the header"),
        (csv_text([[*HEADER, "Remarks"], *([*row, ""] for row in ROWS)]), "left out 'Remarks'"),
    ],
)
def test_what_is_left_out_is_warned_of(tmp_path, content, warning):
    with pytest.warns(UserWarning, match=warning) as caught:
        assert_array_equal(read(tmp_path, content).x.reshape(5, 16), X)
    assert caught[0].filename == __file__


def test_a_sample_that_counts_is_kept_below_a_header(tmp_path):
    assert len(read(tmp_path, csv_text([HEADER, range(17), *ROWS]))) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("header", [[], [HEADER]])
@pytest.mark.parametrize("arrange", [list, label_last])
def test_text_labels(tmp_path, encoding, header, arrange):
    labels = ["café", '"shirt, red"', " café ", "7", "NA"]
    rows = [[label, *pixels] for label, pixels in zip(labels, X, strict=True)]
    data = read(tmp_path, csv_text(arrange(header + rows)).encode(encoding))
    assert data.class_names == ["7", "NA", "café", "shirt, red"]
    assert data.y.tolist() == [2, 3, 2, 0, 1]
    assert_array_equal(data.x.reshape(5, 16), X)


@pytest.mark.parametrize("label", ["É", "€", "ÀÉÎÕÜ", "“q”", "猫", "кот", "😀", "BMW", "MZ"])
def test_a_short_file_keeps_its_labels_in_every_encoding(tmp_path, label):
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    fits_windows = label.encode("cp1252", "ignore")
    for encoding in encodings + (["cp1252"] if fits_windows else []):
        for end in ("", "\r\n", "\n\x1a", "\x1e"):
            content = f"{label}|0|0|0|0{end}".encode(encoding)
            assert read(tmp_path, content).class_names == [label], (encoding, end)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("position", [5 * 2**16 - 1, 5 * 2**16])
def test_the_first_accent_may_lie_far_in(tmp_path, encoding, position):
    start = ("tea,1,2,3,4" + " " * 1000 + "\n") * 320
    content = start.ljust(position) + "été,5,6,7,8\n"
    assert read(tmp_path, content.encode(encoding)).class_names == ["tea", "été"]


@pytest.mark.parametrize("delimiter, cell", [(";", "{}"), ("\t", "{}"), (",", '"{}"')])
def test_decimal_commas(tmp_path, delimiter, cell):
    rows = [[1, "1,250", "0,5", "-3", "2,5e1"], [0, "7", "0,125", "0", "300"]]
    data = read(tmp_path, csv_text(([cell.format(n) for n in row] for row in rows), delimiter))
    assert data.x.ravel().tolist() == [1.25, 0.5, -3, 25, 7, 0.125, 0, 300]
    assert data.x.dtype == np.float32


def test_a_late_fraction_widens_the_earlier_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_table, "_BLOCK_CELLS", 17)
    expected = X.astype(np.float32)
    expected[3, 0] = 0.5
    assert_array_equal(read(tmp_path, changed(4, 1, 0.5)).x.reshape(5, 16), expected, strict=True)


class TestWithoutAHeader:
    CLASSES = np.arange(300) // 100  # sorted, so that the first rows alone do not tell

    def labels(self, folder, first, last):
        rows = ([a, 9, 9, 9, b] for a, b in zip(first, last, strict=True))
        return [int(label) for label in labels_of(read(folder, csv_text(rows)))]

    @pytest.mark.parametrize(
        "first, last",
        [
            (CLASSES, CLASSES[::-1]),
            (CLASSES * 50 + 7, CLASSES),
            (np.arange(300) % 200, noise(300)),
            (np.arange(300) == 0, CLASSES),
            (CLASSES * 0, np.arange(300) == 0),
        ],
    )
    def test_the_label_is_first_if_it_can_be(self, tmp_path, first, last):
        assert self.labels(tmp_path, first * 1, last * 1) == first.tolist()

    def test_fractions_are_no_labels(self, tmp_path):
        assert self.labels(tmp_path, noise(300) / 256, self.CLASSES) == self.CLASSES.tolist()

    @pytest.mark.parametrize("corner", [CLASSES * 0, noise(300), (np.arange(300) == 5) * 14])
    def test_a_corner_pixel_is_no_label(self, tmp_path, corner):
        with pytest.warns(UserWarning, match="the last gave the labels"):
            assert self.labels(tmp_path, corner, self.CLASSES) == self.CLASSES.tolist()


def test_a_folder_with_both_parts_gzipped(tmp_path):
    write(tmp_path / "mnist_train.csv.gz", CLEAN)
    write(tmp_path / "mnist_test.csv.gz", csv_text(ROWS[:2]))
    assert load(tmp_path).test.y.tolist() == [2, 1]


def test_images_that_are_not_square_need_their_size(tmp_path):
    content = csv_text(row[:13] for row in TABLE)
    assert_array_equal(read(tmp_path, content, size=(3, 4)).x, X[:, :12].reshape(5, 3, 4, 1))
    with pytest.raises(DataError, match="15 values a sample make no square image"):
        read(tmp_path, csv_text(row[:16] for row in TABLE))


BROKEN = [
    (csv_text([*TABLE[:3], TABLE[3][:-1]]), "row 4: .*ragged: expected 17 columns, found 16"),
    ("\n\n" + changed(2, 3, "1,2"), "row 5: .*ragged: expected 17 columns, found 18"),
    (csv_text([ROWS[0][:3], *ROWS]), "row 1: .*ragged"),
    (csv_text([["cat", *["nan"] * 16], *ROWS]), "row 1, column 2: expected a pixel value"),
    (csv_text([HEADER, ["cat"], *ROWS]), "row 2: .*ragged"),
    (changed(2, 3, "abc"), r"row 3, column 4 \(pixel2\): expected a pixel value, found 'abc'"),
    (changed(0, 3, "abc", ROWS), "row 1, column 4: expected a pixel value"),
    (changed(1, -1, "abc", ROWS), "row 2, column 17: expected a pixel value"),
    (changed(2, -1, ""), "row 3, column 17 .*found an empty cell"),
    *((changed(2, 3, cell), "row 3, column 4") for cell in ("", "NaN", "inf", "1e99", "1_0")),
    (changed(2, 3, '"1,234"'), "row 3, column 4 .*fraction or a number in the thousands"),
    (changed(2, 3, "1.234").replace(",", ";"), "fraction or a number in the thousands"),
    (changed(2, 3, '"12'), "row 3: a quote is misplaced or never closed"),
    *((changed(2, 0, cell), "row 3, .*label is missing") for cell in ("", "nan", "NA", "#REF!")),
    (changed(2, 0, "0.5"), "row 3, .*expected a whole number"),
    (changed(2, 0, "1e99999999999999999999"), "row 3, .*expected a whole number"),
    (changed(2, 0, "1O"), "row 3, .*every other label is a number"),
    (changed(5, 0, "Total"), "row 6, .*looks like a summary"),
    (changed(2, 0, '"two\nlines"'), "row 3, .*expected a plain line"),
    (changed(2, 0, "café").encode() + b"caf\xe9", "row 7: is not utf-8 text"),
    (b"caf\xe9\n" + changed(2, 0, "café").encode(), "row 4: is not cp1252 text"),
    (bytes(range(256)), "is not text"),
    (changed(0, 1, "Label"), "'label', 'Label' could each be the label column"),
    (csv_text(row[1:] for row in TABLE), "only pixel columns"),
    (csv_text([HEADER]), "no rows"),
    ("file,label\na.png,cat\n", "no rows of a label and numeric pixel values"),
]


@pytest.mark.parametrize("content, message", BROKEN, ids=[message for _, message in BROKEN])
def test_what_is_ambiguous_or_broken_is_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=rf"data\.csv.*{message}"):
        read(tmp_path, content)
