"""Answers that other frameworks computed (see README.md), and the faults that they shipped."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.plain_pooling import FUNCTIONS, pool

import minidnn as nn
from minidnn import functional as F

with np.load(Path(__file__).with_name("pooling-cases.npz")) as archive:
    ARRAYS = dict(archive)
CASES = json.loads(str(ARRAYS["cases"]))
LAYERS = sorted({case["layer"] for case in CASES})


def recorded(layer):
    for case in CASES:
        if case["layer"] == layer:
            names = ("x", "y", "dy", "dx", "indices")
            yield case, *(ARRAYS.get(f"{case['id']}.{name}") for name in names)


def assert_matches(found, expected, case):
    assert found.shape == expected.shape, case
    assert_allclose(found, expected, rtol=1e-5, atol=2e-6, err_msg=str(case))


def both_ways(layer, values, backend):
    """y, and dx for a dy of ones, given one channel of one sample."""
    x = np.array(values, np.float32)[None, ..., None]
    net = nn.Sequential([layer], x.shape[1:], backend)
    y = net.forward(x)
    return y[0, ..., 0], net.backward(np.ones_like(y))[0, ..., 0]


def test_no_case_is_missing():
    assert len({case["id"] for case in CASES}) == 306


@pytest.mark.parametrize("layer", LAYERS)
def test_recorded_cases(layer, backend):
    for case, x, y, dy, dx, indices in recorded(layer):
        net = nn.Sequential([getattr(nn, layer)(**case["args"])], x.shape[1:], backend)
        assert_matches(net.predict(x), y, case)
        assert_matches(net.forward(x), y, case)
        assert_matches(net.backward(dy), dx, case)
        if indices is not None and layer[:-2] in FUNCTIONS:
            options = {"ndim": x.ndim - 2, "return_indices": True, "backend": backend}
            found = FUNCTIONS[layer[:-2]](x, **case["args"], **options)
            assert_array_equal(found[0], y, str(case))
            assert_array_equal(found[1], indices, str(case))


@pytest.mark.parametrize("layer", LAYERS)
def test_the_plain_loop_agrees_with_the_recorded_cases(layer):
    for case, x, y, dy, dx, indices in recorded(layer):
        found = pool(layer[:-2], case["args"], x, dy)
        assert_matches(found[0], y, case)
        assert_matches(found[2], dx, case)
        if indices is not None:
            assert_array_equal(found[1], indices, str(case))


def test_ceil_mode_drops_a_window_that_starts_past_the_input(backend):
    x = np.arange(42).reshape(6, 7)
    y, _ = both_ways(nn.MaxPool2D(1, 2, ceil_mode=True), x, backend)
    assert y.shape == (3, 4)
    assert_array_equal(y, x[::2, ::2])


def test_the_ceil_overhang_is_never_counted(backend):
    layer = nn.AvgPool2D(3, 2, 1, ceil_mode=True, count_include_pad=True)
    y, _ = both_ways(layer, np.arange(1, 17).reshape(4, 4), backend)
    assert_allclose(y[-1], [4.5, 7.5, 4], rtol=1e-6)


def test_a_dilated_window_that_steps_over_the_input_is_refused(backend):
    with pytest.raises(nn.ShapeError):
        nn.Sequential([nn.MaxPool1D(3, 6, 1, 2, ceil_mode=True)], (1, 1), backend)


def test_dilation_with_padding_starts_at_the_right_cell(backend):
    x = np.float32([1, 9, 2]).reshape(1, 3, 1)
    y, indices = F.max_pool(x, 2, 1, 1, 2, ndim=1, return_indices=True, backend=backend)
    assert y.ravel().tolist() == [9, 2, 9]
    assert indices.ravel().tolist() == [1, 2, 1]


@pytest.mark.parametrize("p", [0.5, 1, 2, 2.3])
def test_lp_of_zeros_has_gradient_zero(p, backend):
    y, dx = both_ways(nn.LPPool1D(p, 2), [0, 0], backend)
    assert y.tolist() == [0]
    assert dx.tolist() == [0, 0]


def test_lp_of_a_negative_number_is_its_magnitude(backend):
    y, dx = both_ways(nn.LPPool1D(2.3, 1), [-3], backend)
    assert_allclose([y, dx], [[3], [-1]], rtol=1e-6)


@pytest.mark.parametrize(
    ("p", "values", "expected"), [(8, [1e-6, 2e-6], 2.00097e-6), (17, [255, 200], 255.239)]
)
def test_lp_neither_underflows_nor_overflows(p, values, expected, backend):
    y, dx = both_ways(nn.LPPool1D(p, 2), values, backend)
    assert_allclose(y, [expected], rtol=5e-6)
    assert_allclose(dx, (np.array(values) / expected) ** (p - 1), rtol=1e-4)


def test_adaptive_windows_overlap(backend):
    y, _ = both_ways(nn.AdaptiveMaxPool2D(3), np.arange(25).reshape(5, 5), backend)
    assert y.tolist() == [[6, 8, 9], [16, 18, 19], [21, 23, 24]]


def test_same_padding_is_not_averaged_in(backend):
    y, _ = both_ways(nn.AvgPool1D(3, 2, "same"), [10, 20], backend)
    assert y.tolist() == [15]


def test_same_padding_is_never_negative(backend):
    y, dx = both_ways(nn.MaxPool1D(1, 4, "same"), np.arange(1, 9), backend)
    assert y.tolist() == [1, 5]
    assert dx.tolist() == [1, 0, 0, 0, 1, 0, 0, 0]


def test_no_fractional_window_is_empty(backend):
    x = -np.arange(1, 122).reshape(11, 11)
    y, dx = both_ways(nn.FractionalMaxPool2D(4, 1, 0.9), x, backend)
    # In float32, 0.9 * (10 / 3) is just below 3, which pushes the last window off the end.
    assert_array_equal(y, x[np.ix_([0, 4, 7, 10], [0, 4, 7, 10])])
    assert dx.sum() == 16
