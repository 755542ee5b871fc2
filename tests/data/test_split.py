import hashlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.data_files import noise

from minidnn.data import Dataset, storage
from minidnn.data.split import Rows, fingerprint, hold_out
from minidnn.errors import ArgumentError, DataError

X, Y, NAMES = noise(6, 2, 3, 1), [0, 1, 0, 1, 1, 0], ["a", "b"]


@pytest.mark.parametrize(
    "fraction, expected", [(0.2, [108, 12, 1, 0]), (0.001, [1, 1, 1, 0]), (0.999, [539, 59, 1, 0])]
)
def test_hold_out_is_a_stratified_partition(fraction, expected):
    y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [540, 60, 2, 1]))
    train, held = hold_out(y, fraction, seed=0)
    assert np.bincount(y[held], minlength=4).tolist() == expected
    assert train.tolist() == sorted(set(range(len(y))) - set(held))


@pytest.mark.parametrize("seed", [0, 1, -5, 2**70, np.int64(3)])
def test_hold_out_depends_on_a_standard_hash_alone(seed):
    stream = hashlib.shake_128(str(seed).encode()).digest(800)
    order = sorted(range(100), key=lambda at: int.from_bytes(stream[8 * at :][:8], "little"))
    assert hold_out([0] * 100, 0.1, seed)[1].tolist() == sorted(order[:10])


@pytest.mark.parametrize("fraction", [0, 1, -0.1, float("nan")])
def test_hold_out_refuses_a_wrong_fraction(fraction):
    with pytest.raises(ArgumentError, match="between 0 and 1"):
        hold_out(Y, fraction, 0)


@pytest.mark.parametrize("rows", [1, -1, slice(1, None), slice(0), [2, 0, 2], np.array([1])])
def test_rows_index_like_the_copy(rows):
    view = Rows(X, [5, 0, 3])
    assert (len(view), view.shape, view.dtype) == (3, (3, 2, 3, 1), np.uint8)
    assert_array_equal(view[rows], X[[5, 0, 3]][rows], strict=True)


def test_rows_copy_nothing_up_front():
    huge = np.broadcast_to(np.uint8(7), (10**6, 10**3, 10**3, 1))
    assert Rows(huge, np.arange(10**6))[5:7].shape == (2, 1000, 1000, 1)


def test_the_fingerprint_follows_content_and_not_storage(monkeypatch):
    original = fingerprint(Dataset(X, Y, NAMES))
    monkeypatch.setattr(storage, "CHUNK_BYTES", 7)
    for x in (np.asfortranarray(X), Rows(X[::-1], [5, 4, 3, 2, 1, 0])):
        assert fingerprint(Dataset(x, np.uint8(Y), NAMES)) == original
    touched = X.copy()
    touched[-1, -1, -1] ^= 1
    others = [
        Dataset(touched, Y, NAMES),
        Dataset(X.reshape(6, 3, 2, 1), Y, NAMES),
        Dataset(X, Y[::-1], NAMES),
        Dataset(X, Y, ["ab", ""]),
    ]
    assert len({original, *map(fingerprint, others)}) == 5


def test_a_dataset_describes_itself():
    data = Dataset(X, Y, NAMES, Dataset(X[:1], [0], NAMES))
    assert len(data) == 6
    assert repr(data) == "<Dataset: 6 images of 2×3×1 in 2 classes, 1 more for testing>"


@pytest.mark.parametrize("y", [Y[:5], [0.5] * 6, [2] * 6, [-1] * 6])
def test_a_dataset_refuses_labels_that_do_not_fit(y):
    with pytest.raises(DataError):
        Dataset(X, y, NAMES)
