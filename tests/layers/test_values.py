"""Each layer's values, against a plain formula or PyTorch."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.recordings import Draws

import minidnn as nn

X = Draws(0).standard_normal((3, 4, 5, 6), np.float32)
# Kinks, both sides of each, and values at which a naive formula overflows.
EDGES = np.float32(
    [0, 1e-20, 1e-4, 0.5, 1, 2.999, 3, 3.001, 5.999, 6, 7, 15, 30, 89, 200, 1e4, 1e15]
)
EDGES = np.concatenate([EDGES, -EDGES])[None]


def run(layer, x, backend):
    return nn.Sequential([layer], x.shape[1:], backend).predict(x)


@pytest.mark.parametrize(
    ("name", "arguments", "torch_name"),
    [
        *((name, (), name) for name in ("ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "GELU")),
        *((name, (), name) for name in ("SiLU", "Sigmoid", "Tanh", "Softplus", "Softsign")),
        ("HardSwish", (), "Hardswish"),
        ("HardSigmoid", (), "Hardsigmoid"),
        ("LeakyReLU", (-0.3,), "LeakyReLU"),
        ("ELU", (0.4,), "ELU"),
    ],
)
def test_activation_matches_pytorch_at_kinks_and_extremes(
    name, arguments, torch_name, backend, pytorch
):
    def question(torch):
        x = torch.tensor(EDGES, dtype=torch.float64, requires_grad=True)
        y = getattr(torch.nn, torch_name)(*arguments)(x)
        y.sum().backward()
        return y, x.grad

    y, dx = pytorch(question)
    net = nn.Sequential([getattr(nn, name)(*arguments)], EDGES.shape[1:], backend)
    assert_allclose(net.forward(EDGES), y, rtol=1e-5, atol=1e-6)
    assert_allclose(net.backward(np.ones_like(EDGES)), dx, rtol=1e-5, atol=1e-6)


def local_response_norm(x, size, alpha, beta, k):
    sums = [
        np.square(x[..., max(at - size // 2, 0) : at + (size + 1) // 2]).sum(-1)
        for at in range(x.shape[-1])
    ]
    return x / (k + alpha * np.stack(sums, -1) / size) ** beta


FORMULAS = [
    (nn.ScaledTanh, (), lambda x: 1.7159 * np.tanh(2 * x / 3)),
    (nn.Asinh, (), np.arcsinh),
    (nn.GELU, (), lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
    (nn.Softmax, (), lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    (nn.Power, (3,), lambda x: x * x * x),
    (nn.Power, (-2,), lambda x: 1 / (x * x)),
    (nn.Power, (0,), np.ones_like),
    (nn.Rescale, (2, -1), lambda x: x * 2 - 1),
    (nn.Rescale, (np.arange(6), 1), lambda x: x * np.arange(6) + 1),
    (nn.Rescale, (0.5, [1, 2, 3, 4, 5, 6]), lambda x: x / 2 + np.arange(1, 7)),
    (nn.L2Normalize, (), lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    (nn.LocalResponseNorm, (3,), lambda x: local_response_norm(x, 3, 1e-4, 0.75, 1)),
    (nn.LocalResponseNorm, (4, 2, 0.6, 3), lambda x: local_response_norm(x, 4, 2, 0.6, 3)),
    (nn.LocalResponseNorm, (9, 2), lambda x: local_response_norm(x, 9, 2, 0.75, 1)),
    (nn.Flatten, (), lambda x: x.reshape(3, 120)),
    (nn.Reshape, ((-1, 8),), lambda x: x.reshape(3, 15, 8)),
    (nn.Permute, ((3, 1, 2),), lambda x: x.transpose(0, 3, 1, 2)),
    (nn.Permute, ((2, 0, 1),), lambda x: x.transpose(0, 3, 1, 2)),
    (nn.Permute, ((0, 3, 1, 2),), lambda x: x.transpose(0, 3, 1, 2)),
    (nn.Slice, (1, 4), lambda x: x[..., 1:4]),
    (nn.Slice, (-3, None, 1), lambda x: x[:, -3:]),
    (nn.Slice, (0, -1, -2), lambda x: x[:, :, :-1]),
    (nn.ZeroPad2D, (1,), lambda x: np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))),
    (nn.ZeroPad2D, ((2, (0, 3)),), lambda x: np.pad(x, ((0, 0), (2, 2), (0, 3), (0, 0)))),
    (nn.Upsample2D, ((2, 3),), lambda x: x.repeat(2, 1).repeat(3, 2)),
]


@pytest.mark.parametrize(("cls", "arguments", "formula"), FORMULAS)
def test_layer_follows_its_formula(cls, arguments, formula, backend):
    expected = formula(X.astype(np.float64))
    assert_allclose(run(cls(*arguments), X, backend), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "ReLU",
        "ReLU6",
        "LeakyReLU",
        "ELU",
        "SELU",
        "GELU",
        "SiLU",
        "HardSwish",
        "HardSigmoid",
        "Sigmoid",
        "Tanh",
        "Softplus",
    ],
)
def test_activations_do_not_hide_nan(name, backend):
    assert np.isnan(run(getattr(nn, name)(), np.full((1, 19), np.nan), backend)).all()


def test_softmax_of_huge_values(backend):
    found = run(nn.Softmax(), np.float32([[1e30, 0, -1e30], [1e4, 1e4, -np.inf]]), backend)
    assert_array_equal(found, [[1, 0, 0], [0.5, 0.5, 0]])


def test_l2_normalize_leaves_zeros_alone(backend):
    net = nn.Sequential([nn.L2Normalize()], (3,), backend)
    assert_array_equal(net.forward(np.zeros((2, 3))), 0)
    assert np.isfinite(net.backward(np.ones((2, 3)))).all()


@pytest.mark.parametrize(
    ("cls", "arguments", "shapes", "formula"),
    [
        (nn.Add, (), [(4, 3), (3,), (4, 1)], lambda a, b, c: a + b[:, None] + c),
        (nn.Multiply, (), [(2, 4, 3), (3,)], lambda a, b: a * b[:, None, None]),
        (nn.Multiply, (), [(1,), (4, 3), (4, 3)], lambda a, b, c: a[:, None] * b * c),
        (nn.Concat, (), [(4, 1), (4, 3), (4, 2)], lambda *parts: np.concatenate(parts, -1)),
        (nn.Concat, (2,), [(2, 4, 3), (2, 1, 3)], lambda *parts: np.concatenate(parts, 2)),
    ],
)
def test_merges_never_broadcast_over_the_batch(cls, arguments, shapes, formula, backend):
    rng, inputs = np.random.default_rng(0), [nn.Input(shape) for shape in shapes]
    x = [rng.standard_normal((4, *shape)) for shape in shapes]
    net = nn.Graph(inputs, cls(*arguments)(inputs), backend)
    assert_allclose(net.predict(x), formula(*x), rtol=1e-5, atol=1e-6)
    assert nn.gradient_check(net, x, np.zeros_like(formula(*x)), coordinates=4) < 1e-4


def test_dense_acts_on_the_last_axis(backend):
    net = nn.Sequential([nn.Dense(2)], X.shape[1:], backend)
    kernel, bias = net.get_weights()[0], np.float32([1, -2])
    net.set_weights([kernel, bias])
    assert_allclose(net.predict(X), X @ kernel + bias, rtol=1e-5, atol=1e-5)


def test_same_padding_puts_the_odd_cell_after(backend):
    net = nn.Sequential([nn.Conv1D(1, 2, padding="same", use_bias=False)], (3, 1), backend)
    net.set_weights([[[[1]], [[10]]]])
    assert_array_equal(net.predict([[[1], [2], [3]]]).ravel(), [21, 32, 3])


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 2, "padding": 2, "dilation": (2, 3), "output_padding": 1},
        {"stride": (3, 1), "groups": 2},
        {"stride": 4, "padding": (1, 0), "output_padding": (3, 2)},
    ],
)
def test_transposed_convolution_matches_pytorch(settings, backend, pytorch):
    net = nn.Sequential([nn.ConvTranspose2D(4, (3, 2), **settings)], X.shape[1:], backend)
    kernel, bias = net.get_weights()
    kernel = Draws(1).standard_normal(kernel.shape, np.float32) / 4
    net.set_weights([kernel, bias])

    def question(torch):
        x, weights = torch.tensor(X).permute(0, 3, 1, 2), torch.tensor(kernel).permute(3, 2, 0, 1)
        return torch.conv_transpose2d(x.double(), weights.double(), **settings).permute(0, 2, 3, 1)

    expected = pytorch(question)
    assert_allclose(net.predict(X), expected, rtol=1e-4, atol=1e-5)
    assert nn.gradient_check(net, X, expected + 1, coordinates=6) < 1e-4


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (2, 2), (4, 3), (1, 2), (3, 1)])
def test_same_transposed_convolution_is_the_gradient_of_the_same_convolution(
    kernel, stride, backend
):
    up = nn.Sequential([nn.ConvTranspose2D(2, kernel, stride, "same")], X.shape[1:], backend)
    assert up.output_shape == (4 * stride, 5 * stride, 2)
    down = nn.Sequential(
        [nn.Conv2D(6, kernel, stride, "same", use_bias=False)], up.output_shape, "numpy"
    )
    down.set_weights(up.get_weights()[:1])
    down.forward(np.zeros((3, *up.output_shape)))
    assert_allclose(up.predict(X), down.backward(X), rtol=1e-4, atol=1e-5)


def test_connection_table_cuts_connections_for_good(backend):
    table = np.random.default_rng(1).random((6, 4)) < 0.5
    layer = nn.Conv2D(4, 3, connection_table=table)
    net = nn.Sequential([layer], X.shape[1:], backend)
    net.compile(nn.Adam(0.1, weight_decay=0.1), "mse")
    for _ in range(3):
        net.train_step(X, np.ones((3, 2, 3, 4)))
    kernel, bias = net.get_weights()
    assert_array_equal(kernel != 0, np.broadcast_to(table, kernel.shape))

    before = net.predict(X)
    net.set_weights([np.where(table, kernel, 9), bias])
    assert_array_equal(net.predict(X), before)
    assert layer.get_config()["connection_table"] == table.tolist()


def test_convolution_and_activation_tables():
    conv, relu, up = (
        nn.Conv2D(2, 2, 2, 1, dilation=(1, 2)),
        nn.ReLU(),
        nn.ConvTranspose2D(1, 3, 2, 1),
    )
    nn.Sequential([conv, relu, up], (5, 5, 1), "numpy")
    assert conv.out2in((0, 1)) == [(0, 1), (0, 3)]
    assert conv.in2out((2, 1)) == [(1, 0), (1, 1)]
    assert conv.in2out((2, 2)) == []
    assert relu.out2in((2, 1)) == relu.in2out((2, 1)) == [(2, 1)]
    assert up.in2out((0, 0)) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert up.out2in((1, 2)) == [(0, 1), (1, 1)]
    with pytest.raises(nn.ShapeError, match=r"ReLU 'relu'.*outside"):
        relu.out2in((3, 0))
