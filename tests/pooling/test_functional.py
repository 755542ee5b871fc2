"""`nn.functional`: layouts, ranks, types, ownership and threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.plain_pooling import FUNCTIONS, pool, random_pools

import minidnn as nn
from minidnn import functional as F
from minidnn.backends.numpy import NumpyBackend
from minidnn.runtime import eager

X = np.random.default_rng(0).integers(0, 100, (2, 6, 5, 3)).astype(np.float32)
Y, INDICES, _ = pool("MaxPool", {"kernel_size": 2}, X)
UNPOOLED = pool("MaxPool", {"kernel_size": 2}, X, Y)[2]
# How a caller holds the array, and what else says how many axes to pool.
FORMS = {
    "batch": (lambda x: x, {}),
    "batch-first": (lambda x: x.transpose(0, 3, 1, 2), {"data_format": "channels_first"}),
    "image": (lambda x: x[1], {"ndim": 2}),
    "image-by-stride": (lambda x: x[1], {"stride": (2, 2)}),
    "image-by-padding": (lambda x: x[1], {"padding": np.zeros((2, 2), int)}),
    "image-first": (
        lambda x: x[1].transpose(2, 0, 1),
        {"ndim": 2, "data_format": "channels_first"},
    ),
    "grey": (lambda x: x[1, :, :, 2], {}),
    "grey-first": (lambda x: x[1, :, :, 2], {"data_format": "channels_first"}),
}


class Watching(NumpyBackend):
    def __init__(self):
        self.compiled, self.feeds = 0, []

    def compile(self, program, state):
        self.compiled += 1
        return super().compile(program, state)

    def take(self, samples, rows, dtype):
        self.feeds.append(super().take(samples, rows, dtype))
        return self.feeds[-1]


@pytest.mark.parametrize(("held", "options"), FORMS.values(), ids=FORMS)
def test_results_have_the_form_of_the_input(held, options, backend):
    y, indices = F.max_pool(held(X), 2, return_indices=True, backend=backend, **options)
    assert_array_equal(y, held(Y).astype(np.float32), strict=True)
    assert_array_equal(indices, held(INDICES).astype(np.int32), strict=True)
    assert y.flags.c_contiguous
    for size in ((6, 5), held(X).shape):
        unpooled = F.max_unpool(y, indices, 2, output_size=size, backend=backend, **options)
        assert_array_equal(unpooled, held(UNPOOLED).astype(np.float32), strict=True)


@pytest.mark.parametrize("family", FUNCTIONS)
def test_channels_first(family, backend):
    for rng, args, plane in random_pools(family, seed=13, count=4):
        x = rng.standard_normal((2, 3, *plane), np.float32)
        options = {"ndim": len(plane), "data_format": "channels_first", "backend": backend}
        expected = np.moveaxis(pool(family, args, np.moveaxis(x, 1, -1))[0], -1, 1)
        assert_allclose(FUNCTIONS[family](x, **args, **options), expected, 1e-5, 1e-6)


def test_sizes_tell_signals_from_an_image(backend):
    x = np.ones((4, 6, 8), np.float32)
    assert F.avg_pool(x, (2,), backend=backend).shape == (4, 3, 8)
    assert F.avg_pool(x, (2, 2), backend=backend).shape == (2, 3, 8)
    assert F.adaptive_avg_pool(x, [5], backend=backend).shape == (4, 5, 8)
    assert F.fractional_max_pool(x, 3, (2, 2), backend=backend).shape == (3, 3, 8)


@pytest.mark.parametrize(
    ("given", "computed"),
    [
        *[(name, name) for name in ("f2", "f4", "f8")],
        *[(name, "f4") for name in ("bool", "u1", "i1", "i2", "u2", ">f4")],
        *[(name, "f8") for name in ("i4", "u4", "i8", "u8", ">i4", "longdouble")],
        (">f2", "f2"),
    ],
)
def test_types(given, computed, backend):
    expected = Y.astype(given).astype(computed)
    assert_array_equal(F.max_pool(X.astype(given), 2, backend=backend), expected, strict=True)


def test_large_integers_and_float64_lose_nothing(backend):
    assert F.max_pool(np.int32([[2**24, 2**24 + 1]]), (1, 2), backend=backend) == 2**24 + 1
    assert F.max_pool([[1, 1 + 1e-15]], (1, 2), backend=backend) == 1 + 1e-15


def test_float16_is_summed_in_float32(backend):
    assert F.lp_pool(np.float16([[300, 400]]), 2, (1, 2), backend=backend) == 500
    assert F.avg_pool(np.full((2, 2), 60000, np.float16), 2, backend=backend) == 60000
    assert F.adaptive_avg_pool(np.ones((64, 64), np.float16), 1, backend=backend) == 1
    ones, indices = np.ones((60, 50), np.float16), np.zeros((60, 50), int)
    assert F.max_unpool(ones, indices, output_size=1, backend=backend) == 3000


def test_any_memory_will_do_and_none_is_changed(tmp_path, backend):
    np.save(tmp_path / "x.npy", X)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    reversed_twice = X[:, ::-1].copy()[:, ::-1]
    mapped = np.load(tmp_path / "x.npy", "r")
    for x in (unaligned, reversed_twice, np.asfortranarray(X), mapped, X.tolist(), X.copy()):
        y = F.max_pool(x, 2, backend=backend)
        assert type(y) is np.ndarray
        assert_array_equal(y, Y)
        assert_array_equal(x, X)


def test_results_are_the_callers(backend):
    first = F.max_pool(X, 1, backend=backend)
    second = F.max_pool(-X, 1, backend=backend)
    assert first.flags.writeable
    assert not np.shares_memory(first, X)
    assert_array_equal(first, X)
    assert_array_equal(second, -X)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_an_empty_batch(dtype, backend):
    x, options = np.empty((0, 3, 6, 5), dtype), {"data_format": "channels_first"}
    y, indices = F.max_pool(x, 2, return_indices=True, backend=backend, **options)
    assert_array_equal(y, np.empty((0, 3, 3, 2), dtype), strict=True)
    assert_array_equal(indices, np.empty((0, 3, 3, 2), np.int32), strict=True)
    unpooled = F.max_unpool(y, indices, output_size=x.shape, backend=backend, **options)
    assert_array_equal(unpooled, x, strict=True)
    with pytest.raises(nn.ShapeError):
        F.avg_pool(x, 9, backend=backend)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_backend_asked_for_reads_the_input_in_place_and_compiles_once(dtype):
    watching, x = Watching(), X.astype(dtype)
    for _ in range(3):
        F.avg_pool(x, 2, backend=watching)
    assert watching.compiled == 1
    assert [np.shares_memory(feed, x) for feed in watching.feeds] == [True] * 3


def test_the_cache_is_bounded():
    watching = Watching()
    for size in (*range(1, eager.CACHED_PROGRAMS + 2), 1):
        F.adaptive_avg_pool(X, (size, 1), backend=watching)
    assert watching.compiled == eager.CACHED_PROGRAMS + 2


def test_threads_get_their_own_answers(backend):
    def pooled(offset):
        return F.max_pool(X + offset, 2, backend=backend) - offset

    with ThreadPoolExecutor(4) as threads:
        for y in threads.map(pooled, range(100)):
            assert_array_equal(y, Y)


def test_importing_minidnn_does_not_import_torch():
    code = "import sys, minidnn, minidnn.interop; minidnn.functional; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_without_torch_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "minidnn.interop.torch", raising=False)
    with pytest.raises(ImportError, match="'torch' extra"):
        import minidnn.interop.torch  # noqa: F401
