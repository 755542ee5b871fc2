"""Each weight's optimizer counts that weight's own updates."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.runs import state

import minidnn as nn

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(5, 3)), RNG.normal(size=(5, 2))
OPTIMIZERS = [nn.Adam(0.01), nn.AdamW(0.01), nn.Adamax(0.01), nn.Adagrad(0.01, lr_decay=0.5)]
OPTIMIZERS += [nn.SGD(0.01, 0.9), nn.RMSprop(0.01, momentum=0.5)]


def branches(backend, optimizer):
    """Three layers that learn the same task apart."""
    x = nn.Input((3,))
    net = nn.Graph(x, [nn.Dense(2)(x) for _ in range(3)], backend)
    net.set_weights(net.get_weights()[:2] * 3)
    net.compile(optimizer, "mse")
    return net


def train(net, *pattern):
    """A step for each of the flags, which say whether the middle layer takes part."""
    for flag in pattern:
        net.layers[1].trainable = bool(flag)
        net.train_step(X, [Y] * 3)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda item: type(item).__name__)
def test_a_thawed_layer_goes_on_as_if_no_time_had_passed(backend, optimizer):
    net = branches(backend, optimizer)
    train(net, 0, 0, 0)
    after_three = net.layers[0].get_weights()
    train(net, 1, 0, 1, 1)
    for found, expected in zip(net.layers[1].get_weights(), after_three, strict=True):
        assert_allclose(found, expected, rtol=1e-6)
    weights = state(net)["weights"]
    assert weights[:2] == weights[4:]


def test_the_counts_are_saved_and_restart_at_compile(tmp_path):
    net = branches("numpy", nn.Adam(0.01))
    train(net, 0, 0, 1)
    net.save(tmp_path / "run.mdnn")
    copies = nn.load(tmp_path / "run.mdnn", "numpy"), pickle.loads(pickle.dumps(net))
    for each in (net, *copies):
        train(each, 1)
    assert state(copies[0]) == state(copies[1]) == state(net)

    before = net.get_weights()
    net.compile(nn.Adam(0.01), "mse")
    train(net, 1)
    for new, old in zip(net.get_weights(), before, strict=True):
        assert_allclose(np.abs(new - old), 0.01, rtol=1e-3)


def test_a_diverged_step_is_not_counted(backend):
    net, twin = branches(backend, nn.Adam(0.01)), branches(backend, nn.Adam(0.01))
    train(net, 0), train(twin, 0)
    with pytest.raises(nn.DivergenceError):
        net.train_step(X * 1e30, [Y] * 3)
    assert state(net) == state(twin)
