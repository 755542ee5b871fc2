import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.data_files import csv_text, labels_of, npz_bytes, write

from minidnn.data import load, windows
from minidnn.errors import ArgumentError, DataError

pytestmark = pytest.mark.filterwarnings("error")

X = (np.random.default_rng(0).integers(-99, 99, (4, 144, 2)) / 16).astype(np.float32)
Y = [1, -1, 1, 10]
ROWS = [[label, *signal[:, 0]] for label, signal in zip(Y, X, strict=True)]


def ts(signals, labels=Y, header="@classLabel true -1 1 10"):
    channels = ([",".join(map(str, channel)) for channel in signal.T] for signal in signals)
    rows = ([*row, label] for row, label in zip(channels, labels, strict=True))
    return f"# About\n@problemName Toy\n{header}\n@data\n" + csv_text(rows, ":")


def named(order):
    header = [f"{'xy'[channel]}_{step}" for step, channel in order]
    rows = [[*(signal[at] for at in order), label] for signal, label in zip(X, Y, strict=True)]
    return csv_text([[*header, "label"], *rows])


SIGNAL = {"kind": "signal"}
FORMS = {
    "Toy_TRAIN.tsv": (csv_text(ROWS, "\t"), {}, 1),
    "Toy_TRAIN.txt": (csv_text((["", *row] for row in ROWS), "  "), {}, 1),
    "rows.csv": (csv_text(ROWS), SIGNAL, 1),
    "label last.csv": (csv_text([*row[1:], row[0]] for row in ROWS), SIGNAL, 1),
    "by channel.csv": (named([(at, c) for c in (0, 1) for at in range(144)]), SIGNAL, 2),
    "by step.csv": (named([(at, c) for at in range(144) for c in (0, 1)]), SIGNAL, 2),
    "one.ts": (ts(X[..., :1]), {}, 1),
    "two": (ts(X).encode("utf-16"), {}, 2),
    "flat.npz": (npz_bytes(x=X[..., 0].astype("f8"), y=Y), SIGNAL, 1),
    "two.npz": (npz_bytes(x=X, y=Y), SIGNAL, 2),
    "turned.npz": (npz_bytes(x=X.transpose(0, 2, 1), y=Y), {**SIGNAL, "channels": 2}, 2),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_signals(tmp_path, name):
    content, arguments, channels = FORMS[name]
    data = load(write(tmp_path / name, content), **arguments)
    assert_array_equal(data.x, X[..., :channels], strict=True)
    assert (data.class_names, data.y.tolist()) == (["-1", "1", "10"], [1, 0, 1, 2])
    assert (data.kind, data.sample_rate) == ("signal", None)
    assert repr(data) == f"<Dataset: 4 signals of 144×{channels} in 3 classes>"


@pytest.mark.parametrize("suffix", ["ts", "tsv"])
def test_short_signals_end_with_zeros_in_both_parts(tmp_path, suffix):
    for part, lengths in [("TRAIN", [3, 100, 50, 7]), ("TEST", [144, 2, 9, 9])]:
        signals = [signal[:length, :1] for signal, length in zip(X, lengths, strict=True)]
        rows = [
            [*row[: length + 1], *["NaN"] * (max(lengths) - length)]
            for row, length in zip(ROWS, lengths, strict=True)
        ]
        content = ts(signals) if suffix == "ts" else csv_text(rows, "\t")
        write(tmp_path / f"Toy_{part}.{suffix}", content)
    data = load(tmp_path)
    assert data.x.shape == data.test.x.shape == (4, 144, 1)
    assert_array_equal(data.x[2, :, 0], [*X[2, :50, 0], *[0] * 94])
    assert_array_equal(data.test.x[0], X[0, :, :1])
    assert_array_equal(load(tmp_path, length=2).x, X[:, :2, :1])


def test_time_stamps_and_the_case_of_labels(tmp_path):
    content = "@classlabel True Up\n@DATA\n(2007-01-01 01:36:00,2.5),(2007-01-01 01:37:00,4):up\n"
    data = load(write(tmp_path / "a.ts", content))
    assert (data.x.tolist(), labels_of(data)) == ([[[2.5], [4]]], ["Up"])


@pytest.mark.parametrize(
    "name, content", [("a.csv", csv_text(ROWS)), ("a.npz", npz_bytes(x=X, y=Y))], ids=["csv", "npz"]
)
def test_real_values_are_a_picture_only_with_a_warning(tmp_path, name, content):
    with pytest.warns(UserWarning, match="as a picture.*kind='signal'"):
        warned = load(write(tmp_path / name, content))
    assert_array_equal(load(tmp_path / name, kind="image").x, warned.x)


def test_a_recording_is_not_taken_for_signals_in_silence(tmp_path):
    path = write(tmp_path / "a.csv", "ax,ay,az,label\n0.5,1,2,walk\n0.25,1,3,sit\n")
    with pytest.warns(UserWarning, match="nn.data.windows"):
        load(path, kind="signal")


@pytest.mark.parametrize(
    "content, message",
    [
        (ts(X, header="@targetLabel true"), "has no classes"),
        (ts(X, [1, 1, 7, 1]), "row 7: expected ':' and one of the labels"),
        (ts(X)[:-40], "row 8: expected ':' and one of the labels"),
        (ts([X[0], X[1, :, :1]], [1, 1]), "row 6: expected 2 channels, found 1"),
        (ts([], []) + "1,?,3:1\n", r"row 5: expected a number, found '\?'"),
        (ts([], []) + "1,1e99:1\n", "NaN or infinite"),
        (ts([], []), "expected rows of signals"),
    ],
    ids=range(7),
)
def test_a_broken_ts_file(tmp_path, content, message):
    with pytest.raises(DataError, match=rf"a\.ts.*{message}"):
        load(write(tmp_path / "a.ts", content))


@pytest.mark.parametrize(
    "arguments",
    [{"kind": "sound"}, {"kind": "signal", "size": 8}, {"length": 0}, {"label": 3}, {"depth": 7}],
)
def test_wrong_arguments(arguments):
    with pytest.raises(ArgumentError):
        load("fashion-mnist-sample", **arguments)


@pytest.mark.parametrize("length, step", [(1, 1), (4, 2), (3, 5)])
def test_windows_against_a_plain_loop(length, step):
    y, groups = np.repeat(list("abab"), [9, 2, 20, 9]), np.repeat([7, 8], [17, 23])
    expected, start = [], 0
    for at in range(40):
        if (y[at], groups[at]) != (y[start], groups[start]):
            start = at
        first = at + 1 - length
        if first >= start and (first - start) % step == 0:
            expected.append(first)
    x, labels = windows(X[0, :40], y, length, step, groups=groups)
    assert_array_equal(x, np.stack([X[0, at : at + length] for at in expected]), strict=True)
    assert_array_equal(labels, y[expected])


def test_windows_of_one_channel_and_their_errors():
    assert windows(range(5), [0] * 5, 3, 2)[0].tolist() == [[[0], [1], [2]], [[2], [3], [4]]]
    for y, message in [
        ([0, 0, 1], "longest .* has 2"),
        ([0], "each of 3"),
        ([0, np.nan, 0], "NaN"),
    ]:
        with pytest.raises(DataError, match=message):
            windows(range(3), y, 3, 1)
