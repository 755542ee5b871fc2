"""What the recorded cases lack, with answers from PyTorch: unpooling, `signed` and float16."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.recordings import Draws

import minidnn as nn
from minidnn import functional as F

PLANES = [(11,), (7, 8), (4, 5, 6)]
FIRST = {"data_format": "channels_first"}


def theirs(torch, name, plane):
    return getattr(torch.nn.functional, name.format(len(plane)))


def normal(*shape):
    return Draws(21).standard_normal(shape, np.float32)


def assert_network_matches(layers, function, x, backend, pytorch):
    def question(torch):
        tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        y = function(torch, tensor)
        y.backward(torch.tensor(normal(*y.shape)))
        return y, tensor.grad

    y, dx = pytorch(question)
    net = nn.Sequential(layers, x.shape[1:], backend, **FIRST)
    assert_allclose(net.forward(x), y, 1e-5, 1e-6)
    assert_allclose(net.backward(normal(*y.shape)), dx, 1e-4, 1e-6)


@pytest.mark.parametrize("plane", PLANES)
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 3, 1), (2, 3, 0)])
def test_max_unpooling(plane, window, backend, pytorch):
    """Windows do not overlap here: where indices repeat, PyTorch keeps only one value."""

    def pool(torch, x):
        return theirs(torch, "max_pool{}d", plane)(x, *window, return_indices=True)

    def unpool(torch, y, indices, size=None):
        return theirs(torch, "max_unpool{}d", plane)(y, indices, *window, size)

    def round_trip(torch, x):
        return unpool(torch, *pool(torch, x), plane)

    x, layer = normal(2, 3, *plane), getattr(nn, f"MaxPool{len(plane)}D")(*window)
    layers = [layer, getattr(nn, f"MaxUnpool{len(plane)}D")(layer)]
    assert_network_matches(layers, round_trip, x, backend, pytorch)

    def question(torch):
        y, indices = pool(torch, torch.tensor(x))
        return y, indices, unpool(torch, y, indices, plane), unpool(torch, y, indices * 0).shape

    y, indices, expected, default_shape = pytorch(question)
    options = {"ndim": len(plane), "backend": backend, **FIRST}
    assert_array_equal(F.max_unpool(y, indices, *window, plane, **options), expected)
    assert F.max_unpool(y, indices * 0, *window, **options).shape == tuple(default_shape)


@pytest.mark.parametrize("plane", PLANES)
def test_average_unpooling_is_a_transposed_convolution_with_ones(plane, backend, pytorch):
    def spread(torch, x):
        ones = x.new_ones(2, 1, *(3,) * len(plane))
        return theirs(torch, "conv_transpose{}d", plane)(x, ones, stride=2, groups=2)

    layer = getattr(nn, f"AvgUnpool{len(plane)}D")(3, 2)
    assert_network_matches([layer], spread, normal(2, 2, *plane), backend, pytorch)


@pytest.mark.parametrize("plane", [(10,), (6, 8), (4, 2, 6)])
@pytest.mark.parametrize("p", [1, 2, 3, 2.5])
def test_signed_lp(plane, p, backend, pytorch):
    """At p = 3 a negative sum gives NaN, and at 2.5 any negative cell does."""
    x = normal(2, 9, *plane)
    x[0] = np.abs(x[0])
    x[0, 0].flat[::3] = 0

    def signed_norm(torch, x):
        return (theirs(torch, "avg_pool{}d", plane)(x**p, 2) * 2 ** len(plane)) ** (1 / p)

    layer = getattr(nn, f"LPPool{len(plane)}D")(p, 2, signed=True)
    assert_network_matches([layer], signed_norm, x, backend, pytorch)


@pytest.mark.parametrize("plane", PLANES)
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("max_pool", (3, 2, 1)),
        ("avg_pool", (3, 2, 1, True, False)),
        ("adaptive_max_pool", (3,)),
        ("adaptive_avg_pool", (3,)),
        ("lp_pool", (4, 2, 1)),
    ],
)
def test_float16_is_the_wide_answer_rounded_once(name, args, plane, backend, pytorch):
    x = (normal(2, 9, *plane) * 9000).astype(np.float16)
    expected = pytorch(
        lambda torch: theirs(torch, name + "{}d", plane)(torch.tensor(x).double(), *args)
    )
    found = getattr(F, name)(x, *args, ndim=len(plane), backend=backend, **FIRST)
    assert found.dtype == np.float16
    # Half a unit in float16's last place, and float32's own error in summing.
    assert_allclose(found, expected, 2**-11, 0.01)
