"""Many steps in one call, on batches taken in C, give exactly what single steps give."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minidnn as nn
from minidnn.backends.avx import runner

BATCH, SAMPLES = 6, 45


@pytest.fixture
def calls(monkeypatch):
    """How many steps each call took. However slow the machine, time ends no call."""
    counts, run_many = [], runner.AvxRunner.run_many

    def counted(self, feeds):
        outputs = run_many(self, feeds)
        counts.append(len(outputs))
        return outputs

    monkeypatch.setattr(runner.AvxRunner, "run_many", counted)
    monkeypatch.setattr(runner, "CALL_SECONDS", 1e6)
    return counts


class Watch(nn.Callback):
    def on_batch_end(self, batch, logs):
        pass


class Lazy:
    """NumPy takes and converts its batches."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        return self.array[rows]


def network(optimizer=None, *extra, **options):
    layers = [nn.Rescale(1 / 255), nn.Conv2D(4, 3), nn.BatchNorm(), *extra, nn.Flatten()]
    net = nn.Sequential([*layers, nn.Dropout(0.2), nn.Dense(3)], (5, 5, 2), "avx", seed=0)
    net.compile(optimizer or nn.AdamW(nn.OneCycle(0.01, 16)), "softmax_cross_entropy", **options)
    return net


def data(dtype=np.float32):
    rng = np.random.default_rng(0)
    return rng.uniform(0, 255, (SAMPLES, 5, 5, 2)).astype(dtype), rng.integers(0, 3, SAMPLES)


def everything(net):
    return np.concatenate([*net.get_weights(), *net.get_gradients()], axis=None)


@pytest.mark.parametrize(
    ("dtype", "shuffle"),
    [(np.uint8, True), (np.float32, False), (np.float64, True), (np.int16, True)],
)
def test_they_give_the_bits_of_single_steps(calls, dtype, shuffle):
    x, y = data(dtype)
    options = {"epochs": 2, "batch_size": BATCH, "shuffle": shuffle, "verbose": False}
    options["sample_weight"] = np.linspace(0.5, 2, SAMPLES)
    many, single = network(metrics=["f1"]), network(metrics=["f1"])
    assert many.fit(x, y, **options) == single.fit(Lazy(x), y, **options)
    assert calls == [1, 6, 1, 7, 1] + [1] * 16
    assert_array_equal(everything(many), everything(single))


def test_a_divergence_stops_them_at_its_own_step(calls):
    x, y = data()[0], np.zeros((SAMPLES, 3))
    y[4 * BATCH] = 1e30
    nets = network(), network()
    for net, callbacks in zip(nets, ([], [Watch()]), strict=True):
        net.compile("adam", "mse")
        with pytest.raises(nn.DivergenceError, match="at step 5:"):
            net.fit(x, y, batch_size=BATCH, shuffle=False, callbacks=callbacks, verbose=False)
    assert calls == [1, 4] + [1] * 5
    assert_array_equal(*map(everything, nets))


@pytest.mark.parametrize("between", ["rate", "layer"])
def test_a_users_code_gets_single_steps(calls, between):
    if between == "rate":
        net = network(nn.SGD(lambda step: 0.01))
    else:
        net = network(None, nn.ReLU(backend="numpy"))
    net.fit(*data(), batch_size=BATCH, verbose=False)
    assert calls == [1] * 8


@pytest.mark.parametrize("limit", ["CALL_SECONDS", "CALL_BYTES"])
def test_a_call_is_limited_in_time_and_memory(calls, monkeypatch, limit):
    monkeypatch.setattr(runner, limit, 0)
    network().fit(*data(), batch_size=BATCH, verbose=False)
    assert calls == [1] * 8
