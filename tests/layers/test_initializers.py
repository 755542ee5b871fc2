import numpy as np
import pytest

import minidnn as nn

FAN_IN, FAN_OUT = 9 * 20, 9 * 60
VARIANCES = {"he": 2 / FAN_IN, "glorot": 2 / (FAN_IN + FAN_OUT), "lecun": 1 / FAN_IN}


def kernel(*after, seed=0, **options):
    net = nn.Sequential([nn.Conv2D(60, 3, **options), *after], (6, 6, 20), "numpy", seed)
    values, bias = net.get_weights()[:2]
    assert not bias.any()
    return values


@pytest.mark.parametrize("rule", VARIANCES)
@pytest.mark.parametrize("law", ["uniform", "normal"])
def test_named_initializers(rule, law):
    values = kernel(initializer=f"{rule}_{law}") / np.sqrt(VARIANCES[rule])
    assert values.var() == pytest.approx(1, rel=0.06)
    assert abs(values.mean()) < 0.05
    assert (np.abs(values).max() < 1.7321) == (law == "uniform")


def test_zeros_and_seeds():
    assert not kernel(initializer="zeros").any()
    assert np.array_equal(kernel(seed=5), kernel(seed=5))
    assert not np.array_equal(kernel(seed=5), kernel(seed=6))


@pytest.mark.parametrize(
    ("after", "name"),
    [
        ([nn.ReLU()], "he_uniform"),
        ([nn.BatchNorm(), nn.MaxPool2D(2), nn.GELU()], "he_uniform"),
        ([nn.SELU()], "lecun_normal"),
        ([nn.Tanh(), nn.ReLU()], "glorot_uniform"),
        ([nn.Dense(2), nn.ReLU()], "glorot_uniform"),
    ],
)
def test_the_default_suits_the_next_activation(after, name):
    assert np.array_equal(kernel(*after), kernel(initializer=name))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Dense(48),
        lambda: nn.Conv2D(48, 2),
        lambda: nn.Conv2D(48, 2, groups=4),
        lambda: nn.Conv2D(48, 2, connection_table=np.random.default_rng(1).random((48, 48)) < 0.3),
        lambda: nn.ConvTranspose2D(48, 2, 2),
    ],
)
def test_a_rectified_layer_keeps_the_signals_power(make):
    x = np.random.default_rng(0).standard_normal((8, 5, 5, 48))
    y = nn.Sequential([make(), nn.ReLU()], x.shape[1:], "numpy").predict(x)
    assert np.mean(y**2) == pytest.approx(1, rel=0.1)
