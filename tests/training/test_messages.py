"""Messages that tell people what to do next."""

import numpy as np
import pytest

import minidnn as nn


@pytest.mark.parametrize(
    ("before", "blame"),
    [
        (nn.Tanh, "Power 'root' is the first layer to make NaN"),
        (nn.Softplus, None),
        (lambda: nn.Rescale(0), "the gradient of Power 'root' is the first to fail"),
    ],
)
def test_divergence_names_the_layer(before, blame, backend):
    layers = [nn.Dense(4), before(), nn.Power(0.5, name="root"), nn.Dense(1)]
    net = nn.Sequential(layers, (3,), backend)
    net.compile("sgd", "mse")
    x = np.random.default_rng(0).standard_normal((32, 3))
    if blame is None:
        assert np.isfinite(net.fit(x, x[:, 0], batch_size=4, verbose=False)["loss"]).all()
        return
    with pytest.raises(nn.DivergenceError, match=f"step 1: .*{blame}") as raised:
        net.fit(x, x[:, 0], batch_size=4, verbose=False)
    assert "learning rate" not in str(raised.value)


def test_the_batch_that_failed_is_the_one_examined(backend):
    net = nn.Sequential([nn.Power(0.5), nn.Dense(1)], (1,), backend)
    net.compile("sgd", "mse")
    x = np.ones((40, 1))
    x[21] = -1
    with pytest.raises(nn.DivergenceError, match=r"step 6: .*Power 'power' is the first"):
        net.fit(x, x, batch_size=4, shuffle=False, verbose=False)


def test_another_size_points_to_with_input_shape():
    net = nn.Sequential([nn.Conv2D(2, 3)], (8, 8, 1))
    with pytest.raises(nn.ShapeError, match=r"with_input_shape\(\(12, 10, 1\)\)"):
        net.predict(np.zeros((1, 12, 10, 1)))
    with pytest.raises(nn.ShapeError) as raised:
        net.predict(np.zeros((1, 8, 8, 3)))
    assert "with_input_shape" not in str(raised.value)


@pytest.mark.parametrize(
    ("make", "ours"),
    [
        (lambda: nn.MaxPool2D(pool_size=2), "kernel_size"),
        (lambda: nn.Conv2D(8, 3, strides=2), "stride"),
        (lambda: nn.Dropout(p=0.5), "rate"),
        (lambda: nn.LSTM(hidden_size=8), "units"),
        (lambda: nn.Adam(learning_rate=0.1), "lr"),
        (lambda: nn.CosineDecay(0.1, decay_steps=5), "steps"),
    ],
)
def test_another_frameworks_argument_gets_our_spelling(make, ours):
    with pytest.raises(TypeError, match=f"here it is {ours}$"):
        make()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("MaxPooling2D", "MaxPool2D"),
        ("GlobalAveragePooling1D", "GlobalAvgPool1D"),
        ("Conv2DTranspose", "ConvTranspose2D"),
        ("BatchNormalization", "BatchNorm"),
        ("Conv2d", "Conv2D"),
        ("Linear", "Dense"),
        ("CrossEntropyLoss", "SoftmaxCrossEntropy"),
    ],
)
def test_another_frameworks_name_gets_ours(theirs, ours):
    with pytest.raises(AttributeError, match=rf"nn\.{ours}\?"):
        getattr(nn, theirs)


@pytest.mark.parametrize("function", [nn.math.sqrt, nn.math.log])
def test_a_loss_function_outside_its_domain_is_blamed(function):
    net = nn.Sequential([nn.Dense(1, initializer="zeros")], (1,))
    net.compile("sgd", lambda y, target: function(y - target))
    with pytest.raises(nn.DivergenceError, match="keep the loss function's input where"):
        net.train_step([[1.0]], [1.0])
