"""Arrays that are already on the device are answered there, in order with the caller's stream."""

import cupy
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.cuda import Foreign, stripes, tiny_cnn

import minidnn as nn

pytestmark = pytest.mark.rung(4, 6)
X, Y = stripes(5)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def fetched(result):
    assert isinstance(result, cupy.ndarray)
    return result.get()


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float16", "float32", "float64"])
def test_predict_takes_every_real_type(dtype):
    net = nn.Sequential([nn.Flatten()], (7,), backend="cupy")
    x = np.arange(-10, 11).reshape(3, 7).astype(dtype)
    assert_array_equal(fetched(net.predict(cupy.asarray(x))), x.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-2, :, ::-1],
        lambda x: x[1:, 1:6:2, 2:],
        lambda x: x.transpose(3, 2, 0, 1),
        lambda x: x[2][None],
    ],
)
def test_predict_takes_any_strides(view):
    x = np.arange(5 * 6 * 4 * 3, dtype=np.float32).reshape(5, 6, 4, 3)
    net = nn.Sequential([nn.ReLU()], view(x).shape[1:], backend="cupy")
    assert_array_equal(fetched(net.predict(view(cupy.asarray(x)))), view(x), strict=True)


def test_a_large_batch_is_joined_on_the_device():
    net = nn.Sequential([nn.Dense(3)], (2,), backend="cupy")
    x = np.random.default_rng(0).standard_normal((601, 2))
    assert_array_equal(fetched(net.predict(cupy.asarray(x))), net.predict(x), strict=True)


def test_results_belong_to_the_caller():
    net = tiny_cnn("cupy")
    first = net.predict(cupy.asarray(X))
    net.predict(cupy.asarray(X[::-1]))
    assert_array_equal(fetched(first), net.predict(X))


def test_one_device_array_among_the_inputs_is_enough():
    a, b = nn.Input((3,)), nn.Input((3,))
    net, x = nn.Graph([a, b], nn.Add()([a, b]), backend="cupy"), np.arange(6.0).reshape(2, 3)
    assert_array_equal(fetched(net.predict([x, cupy.asarray(x)])), 2 * x)


def test_forward_and_backward_on_a_stream_of_the_callers():
    net, dy = tiny_cnn("cupy"), np.ones((5, 3), np.float32)
    with cupy.cuda.Stream(non_blocking=True):
        y = net.forward(cupy.asarray(X))
        dx = net.backward(cupy.asarray(dy))
        y, dx = fetched(y), fetched(dx)
    assert_array_equal(y, net.forward(X))
    assert_array_equal(dx, net.backward(dy))


def test_a_dlpack_array_may_be_on_another_stream_and_dropped_at_once():
    net, stream = tiny_cnn("cupy"), cupy.cuda.Stream(non_blocking=True)
    with stream:
        foreign = Foreign(cupy.asarray(X), stream)
    result = net.predict(foreign)
    del foreign
    assert_array_equal(fetched(result), net.predict(X))


def test_a_wrong_shape_or_type_is_refused():
    net = tiny_cnn("cupy")
    with pytest.raises(nn.ShapeError, match="expected shape"):
        net.predict(cupy.asarray(X[:, 1:]))
    with pytest.raises(nn.DataError, match="real numbers"):
        net.predict(cupy.asarray(X.astype(np.complex64)))
