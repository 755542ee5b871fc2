"""RNN, GRU and LSTM."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.recordings import Draws, distance, norm

import minidnn as nn
from minidnn.model import engine_of

CELLS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]
every_layer = pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])


def errors(pytorch, seed, backend):
    """Against PyTorch, in the output and every gradient. Each 16 seeds have every kind of layer."""
    draws, (name, how) = Draws(seed), CELLS[seed % 4]
    sequences, bidirectional = bool(seed & 4), bool(seed & 8)
    steps, channels, batch = draws.integers(1, 12, 3).tolist()
    units = int(draws.choice([1, 7, 16, 33, 70]))
    layer = getattr(nn, name)(units, sequences, bidirectional, **how)
    net = nn.Sequential([layer], (steps, channels), backend)
    x, dy = (
        draws.standard_normal((batch, *s), np.float32) for s in (net.input_shape, net.output_shape)
    )
    weights = [draws.standard_normal(w.shape, np.float32) / 8 for w in net.get_weights()]
    net.set_weights(weights)

    def question(torch):
        module = getattr(torch.nn, name)(
            channels, units, batch_first=True, bidirectional=bidirectional, **how
        ).double()
        for parameter, array in zip(module.parameters(), weights, strict=True):
            parameter.data.copy_(torch.tensor(array.T))
        given = torch.tensor(x).double().requires_grad_()
        y, last = module(given)
        if not sequences:
            y = torch.cat(list(last[0] if name == "LSTM" else last), dim=1)
        leaves = [given, *module.parameters()]
        dx, *dweights = torch.autograd.grad(y, leaves, torch.tensor(dy).double())
        return y, y, dx, *(gradient.t() for gradient in dweights)

    found = net.predict(x), net.forward(x, training=True), net.backward(dy), *net.get_gradients()
    pairs = zip(found, pytorch(question, sketch=True), strict=True)
    return [distance(ours, theirs) / (norm(theirs) or 1) for ours, theirs in pairs]


@pytest.mark.parametrize("seed", range(32))
def test_values_and_gradients_are_pytorchs(seed, backend, pytorch):
    assert all(error < 1e-5 for error in errors(pytorch, seed, backend))


@every_layer
def test_float64_has_gradients_to_its_own_precision(kind):
    net = nn.Sequential([kind(3, True, True), kind(2)], (4, 2), "numpy", dtype="float64")
    x = np.random.default_rng(0).normal(size=(2, 4, 2))
    assert net.predict(x).dtype == np.float64
    assert nn.gradient_check(net, x, np.ones((2, 2)), coordinates=3) < 1e-7


def test_initial_weights_are_uniform_as_in_pytorch():
    weights = nn.Sequential([nn.LSTM(64, bidirectional=True)], (2, 5), "numpy").get_weights()
    assert [w.shape for w in weights] == [(5, 256), (64, 256), (256,), (256,)] * 2
    assert all(0.95 < -8 * w.min() <= 1 and 0.95 < 8 * w.max() <= 1 for w in weights)
    assert len({w.flat[0] for w in weights}) == 8


def test_a_shared_layer_sums_the_gradients_of_sequences_of_any_length(backend):
    layer, inputs = nn.GRU(5), [nn.Input((1, 3)), nn.Input((6, 3))]
    net = nn.Graph(inputs, layer(inputs[0]) - layer(inputs[1]), backend)
    x = [np.random.default_rng(0).normal(size=(2, *tensor.shape)) for tensor in inputs]
    assert len(net.get_weights()) == 4
    assert nn.gradient_check(net, x, np.ones((2, 5)), coordinates=6) < 1e-4


def test_a_frozen_layer_keeps_its_weights_and_passes_gradients_on(backend):
    net = nn.Sequential([nn.Dense(3), nn.LSTM(4)], (5, 2), backend)
    net.layers[1].trainable = False
    net.compile("sgd", "mse")
    x, y, before = np.ones((2, 5, 2)), np.ones((2, 4)), net.get_weights()
    assert nn.gradient_check(net, x, y, coordinates=4) < 1e-4
    net.train_step(x, y)
    after = pickle.loads(pickle.dumps(net)).get_weights()
    assert list(map(np.array_equal, before, after)) == [False] * 2 + [True] * 4


@pytest.mark.parametrize(("name", "how"), CELLS)
def test_nan_reaches_only_later_steps_of_its_own_sample(name, how, backend):
    net = nn.Sequential([getattr(nn, name)(5, True, **how)], (4, 2), backend)
    x = np.full((70, 4, 2), 1e4)
    clean = net.predict(x)
    x[1, 2, 0] = clean[1, 2:] = np.nan
    assert_array_equal(net.forward(x), clean)
    assert np.isnan(clean).sum() == 10


def test_ten_thousand_steps_take_the_same_ops_as_two(backend):
    def operations(steps):
        net = nn.Sequential([nn.GRU(2, bidirectional=True)], (steps, 1), backend)
        return [type(op) for op in engine_of(net).lowering(1, True).forward_backward().ops]

    assert operations(10_000) == operations(2)


def test_a_state_lasts_ten_thousand_steps(backend):
    net = nn.Sequential([nn.RNN(1, nonlinearity="relu")], (10_000, 1), backend)
    net.set_weights([[[1]], [[1]], [0], [0]])  # A running sum.
    assert net.forward(np.ones((1, 10_000, 1))) == 10_000
    assert_array_equal(net.backward(np.ones((1, 1))), 1)
    assert_allclose(net.get_gradients()[1], sum(range(10_000)), rtol=1e-3)


def test_receptive_fields_follow_the_direction_of_reading():
    layers = [nn.Conv1D(2, 2), nn.GRU(3, True, True), nn.Slice(3, 6), nn.LSTM(2)]
    backwards = nn.Sequential(layers, (6, 1), "numpy")
    forwards = nn.Sequential([nn.Conv1D(2, 2), nn.RNN(3, True)], (6, 1), "numpy")
    steps = [(step,) for step in range(6)]
    assert forwards.receptive_field(forwards.layers[1], (2,)) == steps[:4]
    assert backwards.receptive_field(layers[2], (2,)) == steps[2:]
    assert backwards.receptive_field(layers[1], (2,)) == steps
    assert backwards.receptive_field(layers[3], ()) == steps


def test_the_summary_counts_both_products(capsys):
    nn.Sequential([nn.GRU(10, bidirectional=True)], (7, 4), "numpy").summary()
    printed = capsys.readouterr().out.split()
    assert f"{2 * 30 * (4 + 10 + 2)}" in printed and f"{2 * 7 * 30 * (4 + 10):,}" in printed


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: nn.GRU(0), (4, 3), "units"),
        (lambda: nn.GRU(4, 2), (4, 3), "return_sequences"),
        (lambda: nn.LSTM(4, bidirectional="no"), (4, 3), "bidirectional"),
        (lambda: nn.RNN(4, nonlinearity="gelu"), (4, 3), "one of tanh, relu"),
        (lambda: nn.GRU(4, num_layers=2), (4, 3), "takes no argument num_layers"),
        (lambda: nn.GRU(4), (4, 4, 3), r"\(length, channels\)"),
        (lambda: nn.GRU(4), (4,), r"\(length, channels\)"),
        (lambda: nn.LSTM(2**10), (2**17, 1), "gates.*past the limit"),
        (lambda: nn.LSTM(2**14), (2, 1), "past the limit"),
    ],
)
def test_bad_arguments(make, shape, message):
    with pytest.raises(nn.MinidnnError, match=message):
        nn.Sequential([make()], shape, "numpy")
