"""A bad argument gets an error that names the layer, the argument and the sizes."""

from types import SimpleNamespace

import numpy as np
import pytest

import minidnn as nn
from minidnn import functional as F

X = np.zeros((1, 4, 6, 2), np.float32)
AT = np.zeros(X.shape, int)


def build(*layers):
    return nn.Sequential(layers, (4, 6, 2), "numpy")


def unpool_after(layer):
    pool = nn.MaxPool2D(2)
    return build(pool, layer, nn.MaxUnpool2D(pool))


def assert_refused(call, error, words):
    with pytest.raises(error) as caught:
        call()
    assert isinstance(caught.value, nn.MinidnnError)
    for word in words.split("|"):
        assert word in str(caught.value)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nn.MaxPool2D(2, 0), "MaxPool2D|stride|0"),
        (lambda: nn.MaxPool2D(0), "MaxPool2D|kernel_size|0"),
        (lambda: nn.MaxPool2D(2.0), "kernel_size|2.0"),
        (lambda: nn.MaxPool2D(True), "kernel_size|True"),
        (lambda: nn.MaxPool2D((2, 2, 2)), "kernel_size|2 axes|(2, 2, 2)"),
        (lambda: nn.MaxPool2D(2, dilation=0), "dilation|0"),
        (lambda: nn.MaxPool2D(2, ceil_mode="yes"), "ceil_mode|yes"),
        (lambda: nn.AvgPool1D(2, padding=-1, name="a"), "AvgPool1D 'a'|padding|-1"),
        (lambda: nn.AvgPool2D(2, padding=((0, 1), (0, -2))), "padding|-2"),
        (lambda: nn.AvgPool2D(2, padding="full"), "padding|full"),
        (lambda: nn.AvgPool2D(2, count_include_pad=1), "count_include_pad|1"),
        (lambda: nn.LPPool2D(0, 2), "LPPool2D|p |above 0"),
        (lambda: nn.LPPool2D(-1.5, 2), "p |-1.5"),
        (lambda: nn.LPPool2D(np.inf, 2), "p |inf"),
        (lambda: nn.LPPool2D(np.nan, 2), "p |nan"),
        (lambda: nn.AdaptiveAvgPool2D((2, 0)), "AdaptiveAvgPool2D|output_size|0"),
        (lambda: nn.FractionalMaxPool2D(2, random_u=0), "random_u|0"),
        (lambda: nn.FractionalMaxPool2D(2, random_u=1), "random_u|1"),
        (lambda: nn.MaxUnpool2D(nn.AvgPool2D(2)), "MaxUnpool2D|pool|AvgPool2D"),
        (lambda: nn.MaxUnpool2D(nn.MaxPool1D(2)), "2-D|MaxPool1D"),
        (lambda: nn.AvgUnpool2D(2, 0), "AvgUnpool2D|stride|0"),
        (lambda: F.max_pool(X, 2, 0), "max_pool|stride|0"),
        (lambda: F.max_pool(X, 2, return_indices="no"), "return_indices|no"),
        (lambda: F.max_pool(X, 2, data_format="NCHW"), "data_format|NCHW"),
        (lambda: F.max_pool(X.astype(complex), 2), "max_pool|complex"),
        (lambda: F.lp_pool(X, 0, 2), "lp_pool|p |0"),
        (lambda: F.max_unpool(X, AT), "kernel_size or output_size"),
        (lambda: F.max_unpool(X, X, 2), "indices|integers|float32"),
    ],
)
def test_bad_arguments(call, words):
    assert_refused(call, ValueError, words)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: build(nn.MaxPool2D(5)), "MaxPool2D|kernel_size (5, 5)|(4, 6, 2)"),
        (lambda: build(nn.MaxPool2D(2, padding=2)), "only padding|(2, 2)|(4, 6, 2)"),
        (lambda: build(nn.AvgPool2D(1, 1, ((0, 0), (0, 1)), False, True)), "only padding"),
        (lambda: build(nn.MaxPool2D(2, 1, 3, (5, 1))), "only padding|dilation (5, 1)"),
        (lambda: build(nn.MaxPool1D(2)), "MaxPool1D|rank 2|(4, 6, 2)"),
        (lambda: build(nn.GlobalAvgPool3D()), "GlobalAvgPool3D|rank 4|(4, 6, 2)"),
        (lambda: build(nn.AvgUnpool1D(2)), "AvgUnpool1D|rank 2|(4, 6, 2)"),
        (lambda: build(nn.FractionalMaxPool2D(5)), "output_size (5, 5)|(4, 6, 2)"),
        (lambda: build(nn.FractionalMaxPool2D(3, 3)), "kernel_size (3, 3)|(4, 6, 2)"),
        (lambda: build(nn.AdaptiveMaxPool2D(10**6)), "AdaptiveMaxPool2D|limit"),
        (lambda: build(nn.MaxUnpool2D(nn.MaxPool2D(2))), "MaxUnpool2D|in the network"),
        (lambda: unpool_after(nn.Dense(3)), "MaxUnpool2D|(2, 3, 2)|(2, 3, 3)"),
        (lambda: F.max_pool(X, 5), "max_pool|kernel_size (5, 5)|(4, 6, 2)"),
        (lambda: F.max_pool(X, (2, 2, 2)), "max_pool|kernel_size|(1, 4, 6, 2)"),
        (lambda: F.max_pool(X, 2, ndim=3), "ndim=3|(1, 4, 6, 2)"),
        (lambda: F.max_pool(X[0], 2), "max_pool|ndim=1 or ndim=2|(4, 6, 2)"),
        (lambda: F.max_pool(X[0], (2,), ndim=2), "kernel_size|(2,)"),
        (lambda: F.max_pool(X.ravel(), 2), "rank|(48,)"),
        (lambda: F.max_pool(X[None, None], 2), "rank|(1, 1, 1, 4, 6, 2)"),
        (lambda: F.max_pool([[1, 2], [3]], 1), "max_pool|rectangular"),
        (lambda: F.max_pool(X[..., :0], 2), "empty|(1, 4, 6, 0)"),
        (lambda: F.adaptive_avg_pool(X[0, :0], 2, ndim=2), "empty|(0, 6, 2)"),
        (lambda: F.fractional_max_pool(X[0], 2, ndim=1), "2 or 3 axes|(4, 6, 2)"),
        (lambda: F.max_unpool(X, AT + 96, 2), "max_unpool|indices|96|(8, 12)"),
        (lambda: F.max_unpool(X, AT - 1, 2), "indices|-1|(8, 12)"),
        (lambda: F.max_unpool(X, AT + 2**32, 2), "indices|4294967296"),
        (lambda: F.max_unpool(X, AT[:, :2], 2), "indices|(1, 4, 6, 2)|(1, 2, 6, 2)"),
        (lambda: F.max_unpool(X, AT, 2, output_size=(10, 12)), "output_size (10, 12)|(8, 12)"),
        (lambda: F.max_unpool(X, AT, output_size=(1, 8, 12, 3)), "(1, 8, 12, 3)|channels"),
        (lambda: F.max_unpool(X, AT, output_size=(8, 12, 2)), "output_size|(8, 12, 2)"),
        (lambda: F.max_unpool(X, AT, output_size=10**6), "max_unpool|limit"),
        (lambda: F.max_unpool(X, AT, 1, padding=2), "no output|(4, 6)"),
    ],
)
def test_sizes_that_do_not_fit(call, words):
    assert_refused(call, nn.ShapeError, words)


def test_an_unknown_backend():
    assert_refused(lambda: F.max_pool(X, 2, backend="tpu"), nn.BackendError, "tpu")


def test_a_gpu_array_on_a_cpu_backend():
    on_gpu = SimpleNamespace(shape=X.shape, dtype=X.dtype, __cuda_array_interface__={})
    assert_refused(lambda: F.max_pool(on_gpu, 2, backend="numpy"), nn.BackendError, "GPU|cupy")


def test_huge_strides_and_kernels_cost_nothing(backend):
    x, huge = np.float32([[[1], [2], [6]]]), 10**7
    assert F.max_pool(x, 2, (huge,), backend=backend).ravel().tolist() == [2]
    assert F.avg_pool(x, huge, (1,), "same", backend=backend).ravel().tolist() == [3, 3, 3]
