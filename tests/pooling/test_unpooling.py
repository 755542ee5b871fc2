"""Unpooling layers and `max_unpool`, against plain loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.plain_pooling import FAMILIES, make_layer, pool, random_pools

import minidnn as nn
from minidnn import functional as F


@pytest.mark.parametrize("family", [family for family in FAMILIES if "Max" in family])
def test_max_unpooling_is_its_pools_gradient(family, backend):
    for rng, args, plane in random_pools(family, seed=14, count=6):
        x = rng.integers(-9, 9, (2, *plane, 9)).astype(np.float32)
        layer = make_layer(family, args, plane)
        unpool = getattr(nn, f"MaxUnpool{len(plane)}D")(layer)
        net = nn.Sequential([layer, nn.Rescale(2), unpool], x.shape[1:], backend)
        y, indices, _ = pool(family, args, x)
        expected = pool(family, args, x, 2 * y)[2]
        assert_array_equal(net.predict(x), expected)
        assert_array_equal(net.forward(x), expected)

        dy = rng.integers(-9, 9, x.shape)
        picked = np.take_along_axis(dy.reshape(2, -1, 9), indices.reshape(2, -1, 9), axis=1)
        assert_array_equal(net.backward(dy), pool(family, args, x, 2 * picked)[2])


def test_unpooling_follows_the_windows_that_a_training_step_drew(backend):
    layer = nn.FractionalMaxPool2D((4, 5))
    net = nn.Sequential([layer, nn.MaxUnpool2D(layer)], (11, 13, 2), backend)
    x = np.random.default_rng(15).uniform(1, 2, (1, 11, 13, 2)).astype(np.float32)
    for _ in range(4):
        y = net.forward(x, training=True)
        assert np.count_nonzero(y) == 4 * 5 * 2
        assert_array_equal(y, x * (y != 0))
        assert_array_equal(net.backward(np.ones_like(y)), y != 0)


def test_a_second_input_can_be_unpooled(backend):
    guide, values, layer = nn.Input((4, 1)), nn.Input((2, 1)), nn.MaxPool1D(2)
    net = nn.Graph([guide, values], [layer(guide), nn.MaxUnpool1D(layer)(values)], backend)
    _, y = net.predict([[[[1], [5], [3], [2]]], [[[7], [8]]]])
    assert y.ravel().tolist() == [0, 7, 8, 0]


@pytest.mark.parametrize(
    ("plane", "kernel", "stride"),
    [
        ((5,), (3,), (2,)),
        ((3, 4), (2, 2), None),
        ((3, 2), (1, 3), (3, 1)),
        ((2, 1, 3), (2,) * 3, 1),
    ],
)
def test_average_unpooling_copies_each_value_over_its_window(plane, kernel, stride, backend):
    rng = np.random.default_rng(16)
    x = rng.standard_normal((2, *plane, 9), np.float32)
    layer = getattr(nn, f"AvgUnpool{len(plane)}D")(kernel, stride)
    net = nn.Sequential([layer], x.shape[1:], backend)
    steps = np.broadcast_to(stride or kernel, len(plane))
    expected = np.zeros((2, *((np.array(plane) - 1) * steps + kernel), 9))
    dy, expected_dx = rng.standard_normal(expected.shape), np.zeros(x.shape)
    for position in np.ndindex(plane):
        for tap in np.ndindex(kernel):
            source, target = (slice(None), *position), (slice(None), *(position * steps + tap))
            expected[target] += x[source]
            expected_dx[source] += dy[target]
    assert_allclose(net.forward(x), expected, 1e-5, 1e-6)
    assert_allclose(net.backward(dy), expected_dx, 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("index_type", ["uint8", "int64", ">i4"])
def test_any_indices_in_range_will_do_and_repeats_add(dtype, index_type, backend):
    rng = np.random.default_rng(17)
    x = rng.integers(-9, 9, (2, 3, 4, 9)).astype(dtype)
    indices = rng.integers(10, size=x.shape).astype(index_type)
    expected = np.zeros((2, 2, 5, 9), dtype)
    for at in np.ndindex(x.shape):
        expected[(at[0], *divmod(int(indices[at]), 5), at[-1])] += x[at]
    y = F.max_unpool(x, indices, output_size=(2, 5), backend=backend)
    assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize(
    ("args", "length"),
    [
        ({"kernel_size": 2}, 8),
        ({"kernel_size": 3, "stride": 2, "padding": 1}, 7),
        ({"kernel_size": 3, "stride": 2, "padding": [(2, 0)]}, 7),
        ({"kernel_size": 3, "stride": 2, "padding": "same"}, 8),
        ({"kernel_size": 3, "stride": 1, "dilation": 2}, 8),
    ],
)
def test_the_default_size_is_what_the_windows_cover(args, length):
    x = np.zeros((1, 4, 1))
    assert F.max_unpool(x, x.astype(int), **args, ndim=1, backend="numpy").shape == (1, length, 1)


def test_every_pools_own_arguments_and_input_size_are_accepted():
    for rng, args, plane in random_pools("MaxPool", seed=18, count=60):
        x = rng.standard_normal((1, *plane, 2))
        y, indices, _ = pool("MaxPool", args, x)
        window = {name: value for name, value in args.items() if name != "ceil_mode"}
        found = F.max_unpool(y, indices, **window, output_size=plane, backend="numpy")
        assert_allclose(found, pool("MaxPool", args, x, y)[2], 1e-12)
