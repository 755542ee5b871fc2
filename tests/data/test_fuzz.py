"""Seeded fuzzing: a damaged file gives a sound result or a DataError, and nothing else.

Each format is damaged in its structure (header fields, cells, chunks), with any checksum made
right again so that the damage reaches the parser, and then perhaps in its bytes as well.
"""

import gzip
import io
import random
import shutil
import struct
import zipfile
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from support.data_files import (
    cifar_bytes,
    csv_text,
    idx_bytes,
    image_bytes,
    labels_of,
    noise,
    npz_bytes,
    png_bytes,
    write,
)

from minidnn.data import load, read_image
from minidnn.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = noise(4, 4, 4), np.array([0, 1, 2, 1], np.uint8)
SIZES = [0, 1, 2, 3, 4, 5, 16, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1]
CELLS = [
    *("", " ", "label", "Unnamed: 0", "id", "pixel1", "cat", "nan", "-inf", "Total", "#N/A", "é"),
    *("0", "1", "-1", "256", "0.5", "1,5", "1.234", "1e999", "1e-999999999999999999999", "9" * 30),
    *(
        '"',
        '""',
        '"a\nb"',
        '"1;2"',
        '"1\n"',
        ";",
        ",",
        "\t",
        "\0",
        "\x1c1",
        "\ufeff",
        "²",
        "\u0663",
    ),
]
DESCRIPTIONS = ["|u1", "<f4", ">i2", "|b1", "<U1", "|S4", "<U0", "|O", "<c8", "|V4", "?!", "2u1"]


def damage(rng, data, keep=0.0):
    """Bytes flipped, overwritten, cut, doubled or dropped, mostly near the start or the end."""
    if rng.random() < keep:
        return data
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        if not data:
            break
        near = min(int(rng.expovariate(1 / 40)), len(data) - 1)
        at = rng.choice([near, len(data) - 1 - near, rng.randrange(len(data))])
        action = rng.randrange(6)
        if action < 2:
            data[at] ^= 1 << rng.randrange(8)
        elif action == 2:
            data[at : at + 4] = rng.choice(SIZES).to_bytes(4, rng.choice(["big", "little"]))
        elif action == 3:
            del data[at:]
        else:
            data[at : at + 8] = data[at : at + 8] * rng.choice([0, 2])
    return bytes(data)


def perhaps_packed(rng, data):
    return damage(rng, gzip.compress(data, mtime=0), 0.6) if rng.random() < 0.3 else data


def idx_files(rng):
    def variant(array):
        if rng.random() < 0.5:
            return idx_bytes(array)
        shape = [rng.choice([side, side, rng.choice(SIZES)]) for side in array.shape]
        shape = [*shape, 1, 3][: rng.choice([array.ndim, array.ndim, rng.randrange(6)])]
        header = bytes([0, 0, rng.choice([8, 8, 9, 11, 12, 13, 14, 15]), len(shape)])
        return damage(rng, header + struct.pack(f">{len(shape)}I", *shape) + array.tobytes(), 0.6)

    arrays = {"train-images-idx3-ubyte": X, "train-labels-idx1-ubyte": Y}
    return {name: perhaps_packed(rng, variant(array)) for name, array in arrays.items()}


def cifar_files(rng):
    def batch():
        labels = rng.choices([0, 0, 0, 1, 1, 1, 9, 10], k=2)
        return perhaps_packed(rng, damage(rng, cifar_bytes(noise(2, 32, 32, 3), labels), 0.7))

    names = damage(rng, "\n".join("abcdefghij").encode(), 0.5)
    return {"data_batch_1.bin": batch(), "test_batch.bin": batch(), "batches.meta.txt": names}


def npy_variant(rng, array):
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    choice = rng.randrange(12)
    if choice == 0:
        header["descr"] = rng.choice([*DESCRIPTIONS, [("a", "u1")], (), 3, None])
    elif choice == 1:
        header["shape"] = tuple(rng.choices([*SIZES, -1, True, 2**70], k=rng.randrange(6)))
    elif choice == 2:
        header[rng.choice([*header, "extra"])] = rng.choice([True, "x", [], {}, 1.5])
    elif choice == 3:  # another reading of the same bytes
        header["descr"] = rng.choice(["<f4", ">u4", "<U1", "|S4"])
        header["shape"] = rng.choice([(array.nbytes // 4,), (1, array.nbytes // 4), (4, 2, 2), ()])
    text = damage(rng, repr(header).encode() + b"\n", 0.9)
    return damage(
        rng, b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + array.tobytes(), 0.9
    )


def npz_files(rng):
    labels = rng.choice([Y, Y / 1, np.eye(3)[Y], np.array(list("abcb"))])
    arrays = {"x": X, "y": labels, "x_test": X, "y_test": Y, "classes": np.array(list("abc"))}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in ["x", "y", *rng.choice([[], ["classes"], ["x_test", "y_test"]])]:
            method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), npy_variant(rng, arrays[name]), method)
    return {"data.npz": damage(rng, file.getvalue(), 0.6)}


def csv_files(rng):
    header = rng.choice([[], [["label", "p0", "p1", "p2", "p3"]], [list(range(5))]])
    rows = header + [[label, *image[0]] for label, image in zip(Y, X, strict=True)]
    for _ in range(rng.randrange(5)):
        row, at = rng.choice(rows), rng.randrange(5)
        action = rng.randrange(4)
        if action == 0:
            rows.insert(at, rng.choices(CELLS, k=rng.randrange(7)))
        elif action == 1:
            cells = rng.choices(CELLS, k=rng.randrange(3))
            for each in rows:
                each[at : at + 1] = cells
        else:
            row[at : at + 1] = rng.choices(CELLS, k=rng.choice([0, 1, 1, 1, 2]))
    rows = rows[: rng.choice([1, 2, 9, 9, 9, 9])]
    text = csv_text(rows, rng.choice(",,;\t |"), rng.choice(["\n", "\r\n", "\r"]))
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))
    return {"data.csv": perhaps_packed(rng, damage(rng, data, 0.8))}


def image_variant(rng):
    if rng.random() < 0.2:
        width, height = rng.choices([*SIZES, 4, 4, 4, 4], k=2)
        depth, colour = rng.choice([1, 2, 4, 8, 8, 16, 3]), rng.choice([0, 0, 2, 3, 4, 6, 7])
        return png_bytes(width, height, depth, colour, [row.tobytes() for row in X[0]])
    kind, modes = rng.choice(
        [
            ("JPEG", ["L", "RGB", "CMYK"]),
            ("PNG", ["1", "LA", "P", "RGBA", "I;16"]),
            ("TIFF", ["L", "P", "RGB", "I;16", "F"]),
            *((kind, ["L", "RGB"]) for kind in ("GIF", "BMP", "WEBP", "PPM")),
        ]
    )
    exif = Image.Exif()
    exif[0x0112] = rng.randrange(10)
    image = Image.fromarray(noise(6, 9)).convert(rng.choice(modes))
    return damage(rng, image_bytes(image, kind, exif=exif), 0.1)


def image_files(rng):
    return {"a/1.png": image_bytes(X[0]), "b/2.jpg": image_variant(rng)}


def folder_files(rng):
    names = ["train", "test", "val", "a", "b", ".hidden", "__MACOSX"]
    contents = {"1.png": image_bytes(X[0]), "notes.txt": b"1,2", "x.npz": npz_bytes(x=X, y=Y)}
    depth, files = rng.randrange(4), {}
    for _ in range(rng.randrange(1, 6)):
        folders = rng.choices(names, k=rng.choice([depth, depth, depth, rng.randrange(4)]))
        (name,) = rng.choices(list(contents), [6, 1, 1])
        files["/".join([*folders, name])] = contents[name]
    return files


FORMATS = [idx_files, cifar_files, npz_files, csv_files, image_files, folder_files]


def assert_sound(data):
    for part in filter(None, [data, data.test]):
        assert part.x.ndim == 4 and part.x.size and part.x.shape[1:] == data.x.shape[1:]
        assert len(part.x) == len(labels_of(part))
        assert np.isfinite(part.x).all()
    assert all(name.encode() for name in data.class_names)
    assert len(set(data.class_names)) == len(data.class_names)


def fuzz(make_files, seeds, folder):
    outcomes = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        paths = [write(folder / name, data) for name, data in make_files(rng).items()]
        arguments = rng.choice([{}, {}, {"size": 3}, {"size": (2, 8), "channels": 3}])
        try:
            assert_sound(load(rng.choice([folder, folder, paths[0]]), verbose=False, **arguments))
            outcomes["read"] += 1
        except DataError as error:
            assert str(folder) in str(error), f"seed {seed}"
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        shutil.rmtree(folder)
    assert min(outcomes["read"], outcomes["refused"]) > len(seeds) / 20
    return outcomes


@pytest.mark.ci
@pytest.mark.parametrize("make_files", FORMATS)
def test_briefly(tmp_path, make_files):
    fuzz(make_files, range(100), tmp_path / "case")


@pytest.mark.slow
@pytest.mark.parametrize("make_files", FORMATS)
def test_at_length(tmp_path, make_files):
    print(make_files.__name__, dict(fuzz(make_files, range(100, 8200), tmp_path / "case")))


def test_raw_images():
    outcomes = Counter()
    for seed in range(300):
        try:
            outcomes[read_image(image_variant(random.Random(seed)), raw=True).ndim] += 1
        except DataError:
            outcomes["refused"] += 1
    assert set(outcomes) == {3, "refused"}


@pytest.mark.ci
@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("compressed", [False, True])
def test_no_flipped_bit_changes_what_an_npz_gives(tmp_path, compressed, step):
    original = npz_bytes(compressed, x=X, y=Y, x_test=X[:1], y_test=Y[:1])
    for at in range(0, len(original), step):
        damaged = bytearray(original)
        damaged[at] ^= 1 << at % 8
        try:
            data = load(write(tmp_path / "data.npz", damaged))
        except DataError:
            continue
        assert_array_equal(data.x[..., 0], X)
        assert (data.y.tolist(), len(data.test)) == (Y.tolist(), 1)
