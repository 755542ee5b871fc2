"""Every kind of pooling on seeded random geometry, against plain loops and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.plain_pooling import FAMILIES, FUNCTIONS, make_layer, pool, random_pools

import minidnn as nn
from minidnn.backends.numpy import pooling as numpy_kernels

CHANNELS = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 65)
MAX_FAMILIES = [family for family in FAMILIES if "Max" in family]
# Fast paths serve these, so they get every channel count.
COMMON_WINDOWS = [
    ({"kernel_size": 2}, (6, 9)),
    ({"kernel_size": 3, "stride": 2, "padding": 1}, (7, 8)),
    ({"kernel_size": 2}, (4, 2, 5)),
]


def random_shape(rng, plane):
    return (int(rng.integers(1, 4)), *plane, int(rng.choice(CHANNELS)))


def awkward_values(rng, shape, dtype):
    """Few distinct values, so ties are everywhere."""
    kind = np.finfo(dtype)
    tiny = kind.smallest_subnormal
    choices = [
        (-1, 0, 1),
        (-0.0, 0.0),
        (np.nan, -np.inf, np.inf, 0, 1, 2, 3, -1, -2),
        (-np.inf,) * 7 + (kind.min,),
        (-tiny, 0, tiny, 2 * tiny),
    ]
    return rng.choice(np.array(choices[rng.integers(len(choices))], dtype), shape)


def assert_same_values(found, expected, note):
    assert_array_equal(found, expected, note)
    assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]), note)


def check_network(family, args, x, rng, backend, rtol=1e-5, atol=1e-6):
    net = nn.Sequential([make_layer(family, args, x.shape[1:-1])], x.shape[1:], backend)
    y = net.forward(x)
    dy = rng.standard_normal(y.shape, np.float32)
    expected_y, _, expected_dx = pool(family, args, x, dy)
    note = f"{args} on {x.shape}"
    assert y.shape == expected_y.shape, note
    if "Max" in family:
        assert_same_values(y, expected_y, note)
    assert_allclose(y, expected_y, rtol, atol, err_msg=note)
    scale = np.abs(expected_dx[np.isfinite(expected_dx)]).max(initial=1)
    assert_allclose(net.backward(dy), expected_dx, rtol, rtol * scale, err_msg=note)
    assert_array_equal(net.predict(x), y, note)


@pytest.mark.parametrize("family", FAMILIES)
def test_networks_match_the_plain_loop(family, backend):
    for rng, args, plane in random_pools(family, seed=1, count=20):
        x = rng.standard_normal(random_shape(rng, plane), np.float32)
        x[rng.random(x.shape) < 0.2] = 0
        check_network(family, args, x, rng, backend)


@pytest.mark.parametrize("family", MAX_FAMILIES)
def test_max_with_ties_nan_infinities_signed_zeros_and_denormals(family, backend):
    for rng, args, plane in random_pools(family, seed=2, count=20):
        x = awkward_values(rng, random_shape(rng, plane), np.float32)
        check_network(family, args, x, rng, backend)


@pytest.mark.parametrize(("args", "plane"), COMMON_WINDOWS)
@pytest.mark.parametrize("family", ["MaxPool", "AvgPool", "LPPool"])
def test_common_windows_at_many_channel_counts(family, args, plane, backend):
    rng = np.random.default_rng(3)
    args = {**args, "p": 2} if family == "LPPool" else args
    for channels in CHANNELS:
        shape = (2, *plane, channels)
        x = rng.standard_normal(shape, np.float32)
        if family == "MaxPool":
            x[0] = awkward_values(rng, shape[1:], np.float32)
        check_network(family, args, x, rng, backend)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, 8, 17])
def test_lp_at_every_magnitude(p, backend):
    """Neighbouring channels differ by many orders, so no one scale can serve a whole vector."""
    rng = np.random.default_rng(4)
    for args, plane in COMMON_WINDOWS:
        magnitudes = 10.0 ** rng.integers(-34, 36, (2, *(1,) * len(plane), 19))
        values = rng.choice([-1, 0, 1], (2, *plane, 19)) * rng.uniform(0.1, 9, (2, *plane, 19))
        x = (values * magnitudes).astype(np.float32)
        check_network("LPPool", {**args, "p": p}, x, rng, backend, atol=0)


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 1e-3), ("f4", 1e-5), ("f8", 1e-12)])
@pytest.mark.parametrize("family", FUNCTIONS)
def test_functions_match_the_plain_loop(family, dtype, rtol, backend):
    for rng, args, plane in random_pools(family, seed=5, count=8):
        shape, note = random_shape(rng, plane), f"{args} on {plane}"
        options = {**args, "ndim": len(plane), "backend": backend}
        if "Max" in family:
            x = awkward_values(rng, shape, dtype)
            y, indices = FUNCTIONS[family](x, **options, return_indices=True)
            expected, expected_indices, _ = pool(family, args, x)
            assert_same_values(y, expected, note)
            assert_array_equal(indices, expected_indices, note)
        else:
            x = rng.standard_normal(shape).astype(dtype)
            y = FUNCTIONS[family](x, **options)
            assert_allclose(y, pool(family, args, x)[0], rtol, rtol / 10, err_msg=note)
        assert y.dtype == dtype


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("family", "p"), [("AvgPool", None), ("LPPool", 2), ("LPPool", 2.5)])
def test_nan_and_infinity_stay_in_their_windows(family, p, dtype, backend):
    rng = np.random.default_rng(6)
    x = rng.choice([1, -2, 0.5] * 9 + [np.nan, np.inf, -np.inf], (2, 7, 8, 11)).astype(dtype)
    for args, _ in COMMON_WINDOWS[:2]:
        args = {**args, "p": p} if p else args
        y = FUNCTIONS[family](x, **args, backend=backend)
        assert_allclose(y, pool(family, args, x)[0], 1e-3, 1e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_ends_of_each_type(dtype, backend):
    kind = np.finfo(dtype)
    for unit in (kind.smallest_subnormal * 4, kind.smallest_normal, kind.max / 8):
        x = np.tile(np.array([3, -4], dtype)[:, None] * kind.dtype.type(unit), (1, 1, 9))
        options = {"kernel_size": (2,), "backend": backend}
        norm, mean = FUNCTIONS["LPPool"](x, 2, **options), FUNCTIONS["AvgPool"](x, **options)
        assert_allclose(norm.astype(float) / float(unit), 5, 4 * kind.eps)
        assert_allclose(mean.astype(float) / float(unit), -0.5, 4 * kind.eps)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_finite_differences(family):
    for rng, args, plane in random_pools(family, seed=7, count=8):
        shape = (2, *plane, 3)
        # Values lie apart from each other and from zero, where max and |x| have kinks.
        x = (rng.permutation(np.prod(shape)).reshape(shape) + 9) * rng.choice([-0.01, 0.01], shape)
        net = nn.Sequential([make_layer(family, args, plane)], shape[1:], "numpy", dtype="float64")
        dy = rng.standard_normal(net.forward(x).shape)
        dx = net.backward(dy)
        for step in 1e-6 * rng.standard_normal((3, *shape)):
            change = (dy * (net.predict(x + step) - net.predict(x - step))).sum() / 2
            assert_allclose((dx * step).sum(), change, 1e-5, 1e-12, err_msg=str(args))


def test_a_gradient_that_is_not_finite_reaches_only_the_maximum(backend):
    net = nn.Sequential([nn.MaxPool2D(2)], (2, 4, 9), backend)
    x = np.arange(72, dtype=np.float32).reshape(1, 2, 4, 9)
    dy = np.broadcast_to(np.float32([np.nan, np.inf])[:, None], net.forward(x).shape)
    assert_array_equal(net.backward(dy), pool("MaxPool", {"kernel_size": 2}, x, dy)[2])


@pytest.mark.parametrize("family", ["GlobalMaxPool", "GlobalAvgPool"])
def test_windows_too_large_for_small_integers(family, backend):
    rng = np.random.default_rng(8)
    x = rng.uniform(1, 2, (1, 260, 270, 2)).astype(np.float32)
    x[0, -1, -2] = 3
    net = nn.Sequential([make_layer(family, {}, x.shape[1:-1])], x.shape[1:], backend)
    is_max = "Max" in family
    assert_allclose(net.forward(x), 3 if is_max else x.mean(axis=(1, 2), dtype=float), 1e-5)
    assert_allclose(net.backward([[1, 1]]), x == 3 if is_max else 1 / (260 * 270), 1e-6)


@pytest.mark.parametrize("family", ["MaxPool", "AvgPool", "LPPool"])
def test_the_reference_gives_the_same_in_small_blocks(family, monkeypatch):
    monkeypatch.setattr(numpy_kernels, "BLOCK_ELEMENTS", 200)
    for rng, args, plane in random_pools(family, seed=9, count=5):
        x = rng.standard_normal((2, *plane, 3), np.float32)
        check_network(family, args, x, rng, "numpy")
