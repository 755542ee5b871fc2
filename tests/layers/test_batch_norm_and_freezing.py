import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn
from minidnn import ops

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((9, 6, 6, 3), np.float32), RNG.integers(4, size=9)


@pytest.mark.parametrize("shape", [(2, 1), (64, 19), (32, 9, 9, 3)])
def test_values_far_from_zero(shape, backend):
    net = nn.Sequential([nn.BatchNorm(momentum=1.0)], shape[1:], backend)
    x = np.full(shape, 10000.0)
    x[1::2] += 1
    assert_allclose(net.forward(x, training=True), 2 * (x - 10000.5), atol=1e-4)
    count = x.size / shape[-1]
    mean, variance = net.get_weights()[2:]
    assert_array_equal(mean, 10000.5)
    assert_allclose(variance, 0.25 * count / (count - 1), rtol=1e-5)
    assert_allclose(net.predict(x), (x - 10000.5) / np.sqrt(variance), atol=1e-4)


def test_a_constant_channel_gives_its_shift(backend):
    net = nn.Sequential([nn.BatchNorm()], (5, 2), backend)
    assert_allclose(net.forward(np.full((7, 5, 2), 123.456), training=True), 0, atol=1e-6)


def test_a_last_batch_of_one_value_trains_and_keeps_the_statistics(backend):
    def trained(count):
        net = nn.Sequential(
            [nn.Flatten(), nn.Dense(5), nn.BatchNorm(), nn.Dense(4)], (6, 6, 3), backend
        )
        net.compile(nn.SGD(0.01), "softmax_cross_entropy")
        net.fit(X[:count], Y[:count], batch_size=4, shuffle=False, verbose=False)
        return net.layers[2].get_weights()

    even, odd = trained(8), trained(9)
    assert_array_equal(odd[2:], even[2:])
    assert np.isfinite(odd).all()
    assert (odd[0] != even[0]).all()


def test_only_training_moves_the_statistics(backend):
    net = nn.Sequential([nn.BatchNorm(), nn.GlobalAvgPool2D()], (6, 6, 3), backend)
    net.compile("sgd", "mse")
    before = net.get_weights()
    net.predict(X), net.forward(X), net.evaluate(X, X[:, 0, 0])
    assert_array_equal(net.get_weights(), before)
    net.forward(X, training=True)
    assert_allclose(net.get_weights()[2], 0.1 * X.mean((0, 1, 2)), atol=1e-6)
    assert_allclose(net.get_weights()[3], 0.9 + 0.1 * X.var((0, 1, 2), ddof=1), rtol=1e-5)


def convnet(backend, *frozen):
    layers = [
        *(nn.Conv2D(4, 3, name="conv1"), nn.BatchNorm(name="norm1"), nn.ReLU(name="relu")),
        *(nn.Conv2D(4, 3, name="conv2"), nn.BatchNorm(name="norm2"), nn.Flatten()),
        nn.Dense(4, name="head"),
    ]
    net = nn.Sequential(layers, (6, 6, 3), backend)
    net.compile(nn.AdamW(0.01, weight_decay=0.5), "softmax_cross_entropy")
    for name in frozen:
        net.get_layer(name).trainable = False
    return net


def layers_with(net, *kinds):
    program = net._trainer.program(net._trainer.samples(X, Y).whole())
    return {op.layer for op in program.ops if isinstance(op, kinds)}


def test_frozen_layers_cost_no_weight_gradient():
    for_weights = ops.ConvGradWeights, ops.NormGradWeights, ops.Moments
    for_data = ops.ConvGradData, ops.NormGradData, ops.MapGrad
    net = convnet("numpy", "conv2", "norm2")
    assert layers_with(net, *for_weights) == {"conv1", "norm1", "head"}
    assert layers_with(net, *for_data) == {"norm1", "relu", "conv2", "norm2", "head"}
    net = convnet("numpy", "conv1", "norm1", "conv2", "norm2")
    assert layers_with(net, *for_weights) == {"head"}
    assert layers_with(net, *for_data) == set()


def test_freezing_and_thawing_between_steps(backend):
    def changed():
        before = {layer: layer.get_weights() for layer in net.layers}
        net.train_step(X, Y)
        return {
            layer.name
            for layer, arrays in before.items()
            if not all(map(np.array_equal, arrays, layer.get_weights()))
        }

    net = convnet(backend)
    everything = {"conv1", "norm1", "conv2", "norm2", "head"}
    assert changed() == everything
    net.get_layer("norm1").trainable = net.get_layer("conv2").trainable = False
    assert changed() == everything - {"norm1", "conv2"}
    assert net.get_layer("conv2").get_gradients() == []
    assert len(net.get_gradients()) == 6
    net.trainable = False
    assert changed() == set()
    net.trainable = True
    assert changed() == everything
