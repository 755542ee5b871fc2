"""IDX, CIFAR-10 and .npz, and how a file or folder is recognised."""

import io
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.data_files import (
    IDX_CODES,
    cifar_bytes,
    csv_text,
    idx_bytes,
    image_bytes,
    labels_of,
    noise,
    npz_bytes,
    write,
    write_idx,
)

from minidnn.data import load, read_image
from minidnn.errors import ArgumentError, DataError

pytestmark = pytest.mark.filterwarnings("error")

X, Y = noise(4, 5, 6), np.array([1, 0, 2, 1], np.uint8)
COLOUR = noise(4, 32, 32, 3)


def assert_holds(data, x, y):
    assert_array_equal(data.x, x.reshape(*x.shape[:3], -1))
    assert_array_equal(data.y, y)
    assert data.y.dtype == np.int64


class TestIdx:
    @pytest.mark.parametrize("suffix", ["", ".gz"])
    @pytest.mark.parametrize("name", ["{}-{}-idx{}-ubyte", "{}-{}.idx{}-ubyte", "{}_{}{}"])
    def test_namings(self, tmp_path, name, suffix):
        for part, x, y in [("train", X, Y), ("t10k", X[:1], Y[:1])]:
            write(tmp_path / "raw" / (name.format(part, "images", 3) + suffix), idx_bytes(x))
            write(tmp_path / "raw" / (name.format(part, "labels", 1) + suffix), idx_bytes(y))
        data = load(tmp_path)
        assert_holds(data, X, Y)
        assert_holds(data.test, X[:1], Y[:1])
        assert data.class_names == ["0", "1", "2"]
        assert data.x.dtype == np.uint8

    @pytest.mark.parametrize("dtype", IDX_CODES)
    def test_types(self, tmp_path, dtype):
        x = (X.astype(int) - 100).astype(dtype)
        assert_holds(load(write_idx(tmp_path, "train", x, Y)), x, Y)

    def test_a_file_finds_its_own_partner(self, tmp_path):
        write_idx(tmp_path, "digits-train", X[::-1], Y[::-1])
        write_idx(tmp_path, "letters-test", X[:1], [0])
        write_idx(tmp_path, "letters-train", X, Y)
        for kind in ("images-idx3", "labels-idx1"):
            assert_holds(load(tmp_path / f"letters-train-{kind}-ubyte"), X, Y)
        with pytest.raises(DataError, match="found 2 of images and 2 of labels"):
            load(tmp_path)

    def test_copies_and_bystanders_change_nothing(self, tmp_path):
        write_idx(tmp_path, "train", X, Y)
        write_idx(tmp_path, "train", X, Y, ".gz")
        write(tmp_path / "README.txt", "1,2,3")
        write(tmp_path / "report" / "curves.png", image_bytes(X[0]))
        assert_holds(load(tmp_path), X, Y)

    @pytest.mark.parametrize("suffix", ["", ".gz"])
    @pytest.mark.parametrize(
        "content, message",
        [
            (idx_bytes(X)[:-1], "promises 120 bytes of data, but 119 follow"),
            (idx_bytes(X) + b"\0", "promises 120 bytes"),
            (idx_bytes(X)[:9], "header is cut short"),
            (b"\0\0\x08\x03" + struct.pack(">3I", *[2**32 - 1] * 3), "promises 79,228,"),
            (b"\7" + idx_bytes(X)[1:], "expected an IDX header"),
            (idx_bytes(X[:3]), "one label for each of 3 images"),
            (idx_bytes(X[:0]), "holds no samples"),
        ],
    )
    def test_a_damaged_test_part_is_reported(self, tmp_path, content, message, suffix):
        write_idx(tmp_path, "train", X, Y)
        write(write_idx(tmp_path, "t10k", X, Y, suffix), content)
        with pytest.raises(DataError, match=f"t10k-images.*{message}"):
            load(tmp_path)

    def test_a_cut_gzip_file(self, tmp_path):
        path = write_idx(tmp_path, "train", X, Y, ".gz")
        path.write_bytes(path.read_bytes()[:-4])
        with pytest.raises(DataError, match=r"train-images.*damaged or cut short"):
            load(tmp_path)


class TestCifar:
    def test_batches_in_order_with_names(self, tmp_path):
        for at, name in enumerate(["data_batch_1.bin", "data_batch_2.bin", "data_batch_10.bin"]):
            write(tmp_path / name, cifar_bytes(COLOUR[at : at + 1], Y[at : at + 1]))
        write(tmp_path / "test_batch.bin.gz", cifar_bytes(COLOUR, Y))
        write(tmp_path / "batches.meta.txt", "zebra\r\nyak\r\nwolf\r\nvole\r\n\r\n")
        write(tmp_path / "readme.html", "<html>")
        data = load(tmp_path)
        assert_holds(data, COLOUR[:3], Y[:3])
        assert_holds(data.test, COLOUR, Y)
        assert data.class_names == ["zebra", "yak", "wolf", "vole"]

    @pytest.mark.parametrize("start", [b"\0\0\x08\x03", b"\t" + b"A" * 3072])
    def test_pixels_that_resemble_another_format(self, tmp_path, start):
        record = start.ljust(3073, b"\1")
        data = load(write(tmp_path / "anything", record))
        assert data.x[0].transpose(2, 0, 1).tobytes() == record[1:]
        assert data.class_names == [str(record[0])]

    @pytest.mark.parametrize(
        "content, message",
        [
            (cifar_bytes(COLOUR, Y)[:-1], "no whole number of CIFAR-10 records"),
            (b"", "no whole number of CIFAR-10 records"),
            (cifar_bytes(COLOUR, [0, 1, 10, 0]), "record 2 has label 10"),
        ],
        ids=["cut", "empty", "label"],
    )
    def test_a_damaged_batch_is_reported(self, tmp_path, content, message):
        write(tmp_path / "data_batch_1.bin", cifar_bytes(COLOUR, Y))
        write(tmp_path / "data_batch_2.bin", content)
        with pytest.raises(DataError, match=rf"data_batch_2\.bin: .*{message}"):
            load(tmp_path)


class TestCifar100:
    FINE, COARSE = (99, 0, 42, 0), (19, 4, 8, 4)

    def records(self):
        rows = zip(self.COARSE, self.FINE, COLOUR, strict=True)
        return b"".join(bytes([coarse]) + cifar_bytes([x], [fine]) for coarse, fine, x in rows)

    @pytest.mark.parametrize("label, expected", [(None, FINE), ("coarse", COARSE)])
    def test_both_labels_with_their_names(self, tmp_path, label, expected):
        write(tmp_path / "train.bin", self.records())
        write(tmp_path / "test.bin", self.records()[:3074])
        write(tmp_path / "fine_label_names.txt", csv_text([f"fine{n}"] for n in range(100)))
        write(tmp_path / "coarse_label_names.txt", csv_text([f"coarse{n}"] for n in range(20)))
        data = load(tmp_path, label=label)
        assert_holds(data, COLOUR, expected)
        assert labels_of(data.test) == [f"{label or 'fine'}{expected[0]}"]

    def test_a_cut_file(self, tmp_path):
        with pytest.raises(DataError, match="no whole number of CIFAR-100 records"):
            load(write(tmp_path / "train.bin", self.records()[:-1]))


def test_emnist_is_upright_and_has_its_characters(tmp_path):
    x = noise(4, 28, 28)
    write_idx(tmp_path, "emnist-letters-train", x.transpose(0, 2, 1), Y + 1, ".gz")
    write_idx(tmp_path, "emnist-letters-test", x[:1].transpose(0, 2, 1), [3], ".gz")
    assert_holds(load(tmp_path), x, Y)
    write(tmp_path / "emnist-letters-mapping.txt", "1 65 97\n2 66 98\n3 67 99\n")
    data = load(tmp_path)
    assert_holds(data.test, x[:1], [2])
    assert labels_of(data) == ["B", "A", "C", "B"]


def load_npz(folder, options=None, **arrays):
    return load(write(folder / "data", npz_bytes(**arrays)), **options or {})


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


class TestNpz:
    @pytest.mark.parametrize("compressed", [False, True])
    @pytest.mark.parametrize(
        "keys",
        [
            "x_train y_train x_test y_test",
            "X y X_val y_val",
            "train_images train_labels test_images test_labels",
            "trainX trainY testX testY",
            "xtrain ytrain xtest ytest",
            "arr_0 arr_1 arr_2 arr_3",
        ],
    )
    def test_namings(self, tmp_path, keys, compressed):
        arrays = dict(zip(keys.split(), [X, Y, X[2:], Y[2:]], strict=True))
        data = load_npz(tmp_path, compressed=compressed, **arrays)
        assert_holds(data, X, Y)
        assert_holds(data.test, X[2:], Y[2:])

    @pytest.mark.parametrize(
        "stored",
        [
            COLOUR,
            np.asfortranarray(COLOUR),
            COLOUR.astype(">f4"),
            COLOUR.transpose(0, 3, 1, 2),
            COLOUR.reshape(4, -1),
        ],
    )
    def test_layouts(self, tmp_path, stored):
        data = load_npz(tmp_path, images=stored, labels=Y, image_ids=Y)
        assert_holds(data, COLOUR, Y)
        assert data.x.dtype == stored.dtype

    @pytest.mark.parametrize(
        "y, names, expected",
        [
            ([10, 2, -1, 2], ["-1", "2", "10"], [2, 1, 0, 1]),
            ([[1.0], [0.0], [2.0], [1.0]], ["0", "1", "2"], Y),
            (np.eye(3)[Y], ["0", "1", "2"], Y),
            (["e\u0301", "b", "\u00e9", "a"], ["a", "b", "\u00e9"], [2, 1, 2, 0]),
            ([b"b", b"a", b"cc", b"b"], ["a", "b", "cc"], Y),
        ],
    )
    def test_labels(self, tmp_path, y, names, expected):
        data = load_npz(tmp_path, x=X, y=y)
        assert data.class_names == names
        assert_holds(data, X, expected)

    @pytest.mark.parametrize("y", [Y, ["c", "z", "a", "c"]])
    def test_stated_names_keep_their_order(self, tmp_path, y):
        data = load_npz(tmp_path, x=X, y=y, class_names=["z", "c", "a"])
        assert data.class_names == ["z", "c", "a"]
        assert_holds(data, X, Y)

    def test_size_and_channels_act_as_on_files(self, tmp_path):
        arrays = {"x": COLOUR, "y": Y, "x_test": COLOUR[:, :9], "y_test": Y}
        data = load_npz(tmp_path, {"size": (7, 5), "channels": 1}, **arrays)
        for part, x in [(data, COLOUR), (data.test, COLOUR[:, :9])]:
            expected = [read_image(image_bytes(image), size=(7, 5), channels=1) for image in x]
            assert_array_equal(part.x, np.stack(expected), strict=True)

    def test_flat_rows_take_the_size_that_fits(self, tmp_path):
        assert_holds(load_npz(tmp_path, {"size": (5, 6)}, x=X.reshape(4, 30), y=Y), X, Y)

    @pytest.mark.parametrize(
        "arrays, message",
        [
            ({"y": [0, 1, 0.5, 1]}, "sample 2 has a label that is not a whole number"),
            ({"y": [0, np.nan, 0, 1]}, "sample 1 has a label that is not a whole number"),
            ({"y": np.ones((4, 3))}, "not one-hot"),
            ({"y": Y[:3]}, "one label for each of 4 images"),
            ({"x": X * np.array([1, 1, 1, np.nan])[:, None, None]}, "sample 3 has a pixel"),
            ({"x": X.reshape(4, 30)}, "30 values a sample make no square image"),
            ({"x": X.astype(complex)}, "expected numbers or text"),
            ({"images": X}, "expected arrays named x and y"),
            ({"x_test": X}, "expected arrays named x and y"),
            ({"x_test": X, "y_test": [0, 1, 7, 1]}, "class 7 is only in the test part"),
            ({"x_test": X[:, :2], "y_test": Y}, "test images have shape"),
            ({"class_names": ["a", "b"]}, "sample 2 has label 2, which is not one of the 2"),
            ({"class_names": ["a", "b", "a"]}, "distinct class names"),
        ],
    )
    def test_wrong_content(self, tmp_path, arrays, message):
        with pytest.raises(DataError, match=message):
            load_npz(tmp_path, **{"x": X, "y": Y, **arrays})

    def test_pickles_are_never_run(self, tmp_path):
        class MakesFolder:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "ran"),)

        with pytest.raises(DataError, match="pickled"):
            load_npz(tmp_path, x=X, y=np.array([MakesFolder()] * 4))
        assert not (tmp_path / "ran").exists()

    def test_a_false_shape_allocates_nothing(self, tmp_path):
        header = io.BytesIO()
        claim = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 10**3, 10**3)}
        np.lib.format.write_array_header_1_0(header, claim)
        content = zipped(**{"x.npy": header.getvalue(), "y.npy": b""})
        with pytest.raises(DataError, match="promises 1,000,000,000,000,000 bytes"):
            load(write(tmp_path / "data.npz", content))


def test_a_folder_of_train_and_test_files(tmp_path):
    write(tmp_path / "train.npz", npz_bytes(x=X, y=[3, 5, 9, 5]))
    write(tmp_path / "test.npz", npz_bytes(x=X[:1], y=[9]))
    assert labels_of(load(tmp_path).test) == ["9"]
    write(tmp_path / "train.csv", csv_text([[0, 5, 5, 5, 5]]))
    with pytest.warns(UserWarning, match="left out the CSV ones"):
        assert len(load(tmp_path)) == 4


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "the file is empty"),
        (image_bytes(X[0]), "this is one image"),
        (pickle.dumps({"data": X}), "pickles are never loaded"),
        (b"\x93NUMPY\1\0", "a single array"),
        (b"Rar!\x1a\7\0", "unpack it"),
        (zipped(**{"[Content_Types].xml": b""}), "save a sheet as CSV"),
        (npz_bytes(x=X, y=Y)[:-9], "damaged or cut short"),
        (b"\xff\0\1\2", "expected a folder of images for each class, IDX"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_get_advice(tmp_path, content, message):
    with pytest.raises(DataError, match=f"mystery: .*{message}"):
        load(write(tmp_path / "mystery", content))


@pytest.mark.parametrize("source", ["", None, 3, b"data", X])
def test_a_source_of_the_wrong_type(source):
    with pytest.raises(ArgumentError, match="a folder or a file"):
        load(source)
