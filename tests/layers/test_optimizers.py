"""Optimizers with their default settings, and schedules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.recordings import Draws

import minidnn as nn

RNG = Draws(0)
X, Y = RNG.standard_normal((16, 11), np.float32), RNG.standard_normal((16, 3), np.float32)


def linear(optimizer, backend):
    net = nn.Sequential([nn.Dense(3, use_bias=False)], (11,), backend)
    net.compile(optimizer, "mse")
    return net


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adamax", "Adagrad", "RMSprop"])
def test_defaults_are_pytorchs(name, backend, pytorch):
    start = Draws(1).standard_normal((11, 3), np.float32) / 4

    def question(torch):
        kernel = torch.tensor(start, dtype=torch.float64, requires_grad=True)
        optimizer = getattr(torch.optim, name)([kernel])
        for _ in range(30):
            optimizer.zero_grad()
            (torch.tensor(X).double() @ kernel - torch.tensor(Y)).square().mean().backward()
            optimizer.step()
        return optimizer.defaults, kernel.detach().numpy() - start

    defaults, expected = pytorch(question)
    net = linear(name.lower(), backend)
    net.set_weights([start])
    for key in defaults.keys() & net.optimizer.get_config().keys():
        assert_array_equal(getattr(net.optimizer, key), defaults[key], key)
    for _ in range(30):
        net.train_step(X, Y)
    assert_allclose(net.get_weights()[0] - start, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "torch_name", "settings"),
    [
        (nn.StepDecay(0.1, 7, 0.5), "StepLR", (7, 0.5)),
        (nn.CosineDecay(0.1, 40, 0.01), "CosineAnnealingLR", (40, 0.01)),
        (nn.OneCycle(0.1, 40), "OneCycleLR", (0.1, 40)),
        (nn.OneCycle(0.1, 40, 0.13), "OneCycleLR", (0.1, 40, None, None, 0.13)),
    ],
)
def test_schedule_gives_pytorchs_rates(schedule, torch_name, settings, pytorch):
    def question(torch):
        optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=0.1), []
        scheduler = getattr(torch.optim.lr_scheduler, torch_name)(optimizer, *settings)
        for _ in range(40):
            rates += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        return rates

    assert list(map(schedule, range(40))) == pytest.approx(pytorch(question), rel=1e-9)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 10])
def test_schedules_of_any_length_stay_at_their_end(steps):
    for schedule, end in ((nn.CosineDecay(1, steps, 0.1), 0.1), (nn.OneCycle(1, steps), 4e-6)):
        assert all(0 < schedule(step) <= 1 for step in range(steps))
        assert schedule(steps) == schedule(10**6) == pytest.approx(end)


def test_any_function_of_the_step_is_a_schedule_and_lr_can_be_assigned(backend):
    net = linear(nn.SGD(lambda step: np.float32([0.5, 0, 0.25][step])), backend)
    for step, rate in enumerate([0.5, 0, 0.25, 0.125]):
        if step == 3:
            net.optimizer.lr = rate
        (before,) = net.get_weights()
        net.train_step(X, Y)
        assert_allclose(net.get_weights()[0], before - rate * net.get_gradients()[0], atol=1e-6)


@pytest.mark.parametrize("rate", [-1.0, float("nan"), "fast"])
def test_a_bad_rate_from_a_schedule_changes_nothing(rate):
    net = linear(nn.Adam(lambda step: rate), "numpy")
    (before,) = net.get_weights()
    with pytest.raises(nn.MinidnnError, match="Adam: lr must be"):
        net.train_step(X, Y)
    assert_array_equal(net.get_weights()[0], before)


def test_clip_norm_survives_gradients_whose_squares_overflow(backend):
    net = linear(nn.SGD(1.0, clip_norm=0.5), backend)
    (before,) = net.get_weights()
    net.train_step(X * 1e12, Y)
    assert np.linalg.norm(net.get_weights()[0] - before) == pytest.approx(0.5, rel=1e-4)


def test_one_optimizer_serves_several_networks(backend):
    optimizer = nn.Adam(0.1)
    first, second = linear(optimizer, backend), linear(optimizer, backend)
    for _ in range(3):
        assert first.train_step(X, Y) == second.train_step(X, Y)
