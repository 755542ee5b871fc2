"""Dropout, flips and shifts. Bounds on frequencies are five standard deviations."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn

IMAGES = np.random.default_rng(0).uniform(1, 2, (1000, 5, 6, 2)).astype(np.float32)
MAKERS = [lambda: nn.Dropout(0.4), nn.RandomFlip, lambda: nn.RandomShift(2)]
MAKERS += [lambda: nn.RandomFlip(vertical=True), lambda: nn.RandomErase(0.3)]
# These compute with their draws, and so round differently on each backend.
BLENDERS = [lambda: nn.RandomAffine(30, 0.2, (0.5, 2)), lambda: nn.RandomColor(0.5, 0.5)]
BLENDERS += [lambda: nn.GaussianNoise(1)]


def alone(layer, backend, shape=IMAGES.shape[1:], seed=0):
    return nn.Sequential([layer], shape, backend, seed)


def assert_frequency(events, probability):
    deviation = np.sqrt(probability * (1 - probability) / np.size(events))
    assert abs(np.mean(events) - probability) < 5 * deviation


@pytest.mark.parametrize("make", MAKERS + BLENDERS)
def test_inference_is_the_identity(make, backend):
    net = alone(make(), backend)
    assert_array_equal(net.predict(IMAGES), IMAGES)
    assert_array_equal(net.forward(IMAGES), IMAGES)


@pytest.mark.parametrize("make", MAKERS + BLENDERS)
def test_draws_depend_on_seed_and_step_but_not_on_the_backend(make, backend):
    net, reference = alone(make(), backend), alone(make(), "numpy")
    draws = [alone(make(), backend, seed=1).forward(IMAGES, training=True)]
    tolerance = {"rtol": 1e-6, "atol": 2e-5 if make in BLENDERS else 0}
    for _ in range(2):
        draws.append(net.forward(IMAGES, training=True))
        assert_allclose(draws[-1], reference.forward(IMAGES, training=True), **tolerance)
        assert_allclose(net.backward(IMAGES), reference.backward(IMAGES), **tolerance)
    assert not any(np.array_equal(*pair) for pair in itertools.combinations(draws, 2))


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.9])
def test_dropout_drops_independently_and_scales_the_rest(rate, backend):
    net = alone(nn.Dropout(rate), backend)
    y = net.forward(IMAGES, training=True)
    dropped = y == 0
    assert_allclose(y[~dropped], IMAGES[~dropped] / (1 - rate), rtol=1e-6)
    assert_array_equal(net.backward(IMAGES), y)
    assert_frequency(dropped, rate)
    assert_frequency(dropped[::2] & dropped[1::2], rate**2)
    assert_frequency(dropped[..., 0] & dropped[..., 1], rate**2)
    assert_frequency(dropped & (net.forward(IMAGES, training=True) == 0), rate**2)


def test_each_use_of_a_dropout_draws_its_own_mask(backend):
    dropout = nn.Dropout(0.5)
    net = nn.Sequential([dropout, dropout], IMAGES.shape[1:], backend)
    assert_frequency(net.forward(IMAGES, training=True) != 0, 0.25)


@pytest.mark.parametrize("x", [IMAGES, IMAGES[:, 0]], ids=["images", "signals"])
def test_flip_mirrors_half_of_the_samples(x, backend):
    y = alone(nn.RandomFlip(), backend, x.shape[1:]).forward(x, training=True)
    same, mirrored = ((y == item).reshape(1000, -1).all(1) for item in (x, x[..., ::-1, :]))
    assert (same ^ mirrored).all()
    assert_frequency(mirrored, 0.5)


def test_shift_takes_every_offset_equally_often_and_fills_with_zeros(backend):
    y = alone(nn.RandomShift(2), backend).forward(IMAGES, training=True)
    padded = np.pad(IMAGES, ((0, 0), (2, 2), (2, 2), (0, 0)))
    matches = [
        (y == padded[:, top : top + 5, left : left + 6]).all((1, 2, 3))
        for top, left in np.ndindex(5, 5)
    ]
    assert_array_equal(np.sum(matches, axis=0), 1)
    for match in matches:
        assert_frequency(match, 1 / 25)


def test_a_shift_may_exceed_the_image(backend):
    y = alone(nn.RandomShift(10**6), backend).forward(IMAGES, training=True)
    assert not y.any()
