"""What only the stand-in can show: calls counted, a second GPU, and a GPU that is full."""

import gc

import cupy
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.cuda import stripes, tiny_cnn

import minidnn as nn
from minidnn.backends.cupy import create, device

pytestmark = pytest.mark.rung(4)


def calls_during(action):
    before = cupy.counts.copy()
    action()
    return cupy.counts - before


def test_a_step_is_one_upload_one_gather_and_one_replay():
    net = tiny_cnn("cupy")

    def fit(steps):
        return calls_during(lambda: net.fit(*stripes(2 * steps), batch_size=2, verbose=False))

    assert fit(1)["capture"] == 1
    assert fit(60) - fit(10) == {"upload": 50, "kernel": 50, "replay": 50}


def test_predicting_on_the_device_never_waits():
    net, x = tiny_cnn("cupy"), cupy.asarray(stripes(3)[0])
    calls = calls_during(lambda: [net.predict(x) for _ in range(100)])
    assert calls["replay"] == 100 and calls["wait"] == calls["download"] == 0


def test_the_host_cannot_run_ahead_without_limit(monkeypatch):
    monkeypatch.setattr("cupy._streams.LAG", 10**9)
    backend = create()
    arena = backend.zeros(1, np.dtype(np.float32))
    writes = 4 * device.MOST_LOANS
    calls = calls_during(lambda: [backend.write(arena, 0, np.ones(1)) for _ in range(writes)])
    assert 1 <= calls["wait"] <= 8
    assert backend.read(arena) == 1


def test_the_second_gpu_is_used_when_named():
    x, y = stripes(8)
    first, second = tiny_cnn("cupy"), tiny_cnn("cupy:1")
    assert first.fit(x, y, verbose=False) == second.fit(x, y, verbose=False)
    with cupy.cuda.Device(1):
        there = cupy.asarray(x)
    result = second.predict(there)
    assert (second.backend, result.device.id, cupy.cuda.Device().id) == ("cupy:1", 1, 0)
    with result.device:
        assert_array_equal(result.get(), first.predict(x))
    with pytest.raises(nn.BackendError, match="backend='cupy:1'"):
        first.predict(there)


def test_functional_on_the_second_gpu_while_the_first_is_current():
    x, options = np.arange(32).reshape(1, 2, 4, 4), {"data_format": "channels_first"}
    with cupy.cuda.Device(1):
        there = cupy.asarray(x)
    pooled = nn.functional.max_pool(there, 2, return_indices=True, backend="cupy:1", **options)
    result = nn.functional.max_unpool(*pooled, 2, backend="cupy:1", **options)
    with cupy.cuda.Device(1):
        assert_array_equal(result.get(), np.where((x % 2 == 1) & (x // 4 % 2 == 1), x, 0))


@pytest.fixture
def leave_free(monkeypatch):
    def limit(nbytes):
        pool = cupy.get_default_memory_pool()
        monkeypatch.setattr(pool, "capacity", pool.used + nbytes)

    gc.collect()
    return limit


def test_a_full_gpu_says_what_to_do_and_loses_nothing(leave_free):
    net, (x, y) = tiny_cnn("cupy"), stripes(200)
    expected = tiny_cnn("cupy").train_step(x[:2], y[:2])
    wide = nn.Sequential([nn.Dense(1000)], (1000,), backend="numpy")
    leave_free(100_000)
    for action in (lambda: net.train_step(x, y), lambda: net.predict(x), lambda: wide.to("cupy")):
        with pytest.raises(nn.BackendError, match=r"out of memory.*smaller batch"):
            action()
    assert wide.backend == "numpy"
    assert net.train_step(x[:2], y[:2]) == expected


def test_a_data_set_that_does_not_fit_stays_on_the_host(leave_free):
    net = nn.Sequential([nn.Dense(1)], (1000,), backend="cupy")
    net.compile("adam", "mse")
    leave_free(300_000)
    calls = calls_during(
        lambda: net.fit(np.ones((100, 1000), "f4"), np.ones(100), batch_size=10, verbose=False)
    )
    assert calls["replay"] == 10 and calls["kernel"] == calls["pageable upload"] == 0
