"""Networks inside networks: shared weights, names, and steps that users take themselves."""

import copy
import gc
import pickle
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn
from minidnn.errors import ArgumentError, StateError
from minidnn.model import engine_of

X = np.random.default_rng(0).standard_normal((16, 4)).astype(np.float32)


def halves(backend="auto"):
    layers = [nn.Dense(3), nn.BatchNorm(), nn.Tanh()]
    return (
        nn.Sequential(layers, (4,), backend, name="encoder"),
        nn.Sequential([nn.Dense(4)], (3,), backend, seed=1, name="decoder"),
    )


def joined(*parts, backend="auto"):
    net = nn.Sequential(parts, (4,), backend)
    net.compile(nn.Adam(0.05), "mse")
    return net


def assert_same(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_array_equal(*pair)


def test_training_the_whole_trains_shared_parts_as_it_would_copies(backend):
    encoder, decoder = halves(backend)
    encoder.predict(X)  # So that anything derived from the old weights is there to go stale.
    plain = joined(*map(copy.deepcopy, (encoder, decoder)), backend=backend)
    whole = joined(encoder.shared(), decoder.shared(), backend=backend)
    for net in (plain, whole):
        net.fit(X, X, epochs=2, batch_size=4, verbose=False)
    assert_same(encoder.get_weights() + decoder.get_weights(), plain.get_weights())
    assert_allclose(decoder.predict(encoder.predict(X)), plain.predict(X), atol=1e-6)


def test_a_change_reaches_every_sharer_whatever_its_backend(backend):
    encoder, decoder = halves(backend)
    whole = joined(encoder.shared(), decoder.shared(), backend="numpy")
    outer = joined(whole.shared(), backend=backend)
    before = outer.predict(X)
    encoder.compile("sgd", "mse")
    encoder.train_step(X, X[:, :3])
    decoder.to("numpy").layers[0].set_weights([np.ones((3, 4)), np.zeros(4)])
    assert_same(outer.get_weights(), encoder.get_weights() + decoder.get_weights())
    assert not np.allclose(outer.predict(X), before)
    assert_allclose(outer.predict(X)[:, 0], encoder.predict(X).sum(axis=1), atol=1e-5)


def test_a_tower_used_twice_gets_the_sum_of_both_gradients(backend):
    tower = nn.Sequential([nn.Dense(1, use_bias=False)], (4,), backend)
    a, b = nn.Input((4,)), nn.Input((4,))
    net = nn.Graph([a, b], tower.shared()(a) + tower.shared()(b), backend)
    net.compile(nn.SGD(0.1), "mse")
    (kernel,), total = tower.get_weights(), X[:8] + X[8:]
    net.train_step([X[:8], X[8:]], np.zeros((8, 1)))
    expected = kernel - 0.1 * 2 * total.T @ total @ kernel / 8
    assert_allclose(tower.get_weights()[0], expected, rtol=1e-5)


def test_a_frozen_sharer_follows_the_original_and_leaves_it_alone():
    generator, critic = halves()
    critic.trainable = False
    gan = joined(generator.shared(), critic.shared())
    critic.trainable = True
    critic.compile("sgd", "mse")
    critic.train_step(generator.predict(X), X)
    trained = critic.get_weights()
    gan.train_step(X, X)
    assert_same(critic.get_weights(), trained)
    assert_same(gan.get_weights()[-2:], trained)


def test_copies_of_a_sharer_are_on_their_own(tmp_path):
    encoder, decoder = halves()
    whole, before = joined(encoder.shared(), decoder.shared()), encoder.get_weights()
    whole.save(tmp_path / "whole")
    for twin in (nn.load(tmp_path / "whole"), pickle.loads(pickle.dumps(whole)), whole.clone()):
        twin.train_step(X, X)
        assert_same(twin.get_layer("encoder").get_weights(), twin.get_weights()[:6])
    assert_same(encoder.get_weights(), before)


def test_sharers_are_freed_one_by_one():
    encoder, decoder = halves()
    whole = joined(encoder.shared(), decoder.shared())
    whole.train_step(X, X)
    trained, weights = whole.get_weights()[:6], weakref.ref(engine_of(whole).parameters)
    gc.disable()
    try:
        del whole
        assert weights() is None
    finally:
        gc.enable()
    assert_same(encoder.get_weights(), trained)


def test_another_dtype_cannot_share():
    with pytest.raises(ArgumentError, match="float32, so a network of float64 cannot share"):
        nn.Sequential([halves()[0].shared()], (4,), dtype="float64")


def test_a_nested_network_is_found_by_name_at_any_depth(tmp_path):
    inner = joined(*halves())
    inner.name = "autoencoder"
    joined(inner, copy.deepcopy(inner)).save(tmp_path / "net")
    net = nn.load(tmp_path / "net")
    net.get_layer("autoencoder").get_layer("decoder").trainable = False
    before = net.get_weights()
    net.train_step(X, X)
    assert_same(net.get_weights()[6:8], before[6:8])
    assert not np.array_equal(net.get_weights()[0], before[0])
    y = X
    for name in ("encoder", "decoder", "autoencoder_2"):
        y = net.get_layer(name).predict(y)
    assert_allclose(y, net.predict(X), atol=1e-6)


def test_an_original_warns_once_that_its_copy_was_trained():
    encoder, decoder = halves()
    decoder.trainable = False
    whole = joined(encoder, decoder)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        before = encoder.predict(X)
        whole.fit(X, X, verbose=False)
        decoder.predict(before)  # Its copy is frozen.
        with pytest.warns(UserWarning, match=r"shared\(\).*get_layer\('encoder'\)"):
            assert_array_equal(encoder.predict(X), before)
        whole.train_step(X, X)
        encoder.predict(X)


@pytest.mark.parametrize(
    "optimizer", [nn.Adam(0.05, clip_norm=0.1), nn.SGD(nn.StepDecay(0.1, 1), 0.9)]
)
def test_forward_backward_and_apply_make_a_training_step(optimizer, backend):
    by_hand, whole = (joined(*halves(), backend=backend) for _ in range(2))
    for net in (by_hand, whole):
        net.compile(optimizer, "mse")
    for step in range(3):
        for net in (by_hand, whole):
            net.layers[-1].trainable = step != 1
        by_hand.backward(2 * (by_hand.forward(X, training=True) - X) / X.size)
        by_hand.apply_gradients()
        whole.train_step(X, X)
    # Not the first bias, whose gradient under batch norm is only rounding.
    for index in (0, 2, 3, 6, 7):
        assert_allclose(by_hand.get_weights()[index], whole.get_weights()[index], atol=1e-5)


def test_gradients_are_applied_only_when_fresh_and_finite(backend):
    net = joined(nn.Dense(4), backend=backend)
    with pytest.raises(StateError, match="needs a backward first"):
        net.apply_gradients()
    net.backward(net.forward(X))
    net.apply_gradients()
    with pytest.raises(StateError, match="needs a backward first"):
        net.apply_gradients()
    before = net.get_weights()
    net.backward(np.full_like(net.forward(X), 3e38))
    with pytest.raises(nn.DivergenceError):
        net.apply_gradients()
    assert_same(net.get_weights(), before)


@pytest.mark.parametrize(
    "use", ["nest", "resize", "pickle", "to_c", pytest.param("to_onnx", marks=pytest.mark.ci)]
)
def test_taking_an_outdated_originals_weights_elsewhere_warns(use, tmp_path):
    if use == "to_onnx":
        pytest.importorskip("onnx")
    encoder, decoder = halves()
    joined(encoder, decoder).train_step(X, X)
    uses = {
        "nest": lambda: joined(encoder, nn.Dense(2)),
        "resize": lambda: encoder.with_input_shape((5, 4)),
        "pickle": lambda: pickle.dumps(encoder),
        "to_c": lambda: nn.to_c(encoder, tmp_path / "encoder.c"),
        "to_onnx": lambda: nn.to_onnx(encoder, tmp_path / "encoder.onnx"),
    }
    with pytest.warns(UserWarning, match="this original has not"):
        uses[use]()
