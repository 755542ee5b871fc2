"""The calls on a network, apart from fit."""

from xml.etree import ElementTree

import numpy as np
import pytest
from support.runs import images, plain_network, random_network, state, steps

import minidnn as nn

X, Y = images(10)


def test_train_step_returns_the_loss_before_its_update(backend):
    net = nn.Sequential([nn.Dense(1, use_bias=False)], (1,), backend)
    net.set_weights([[[3.0]]])
    net.compile(nn.SGD(0.125), nn.MSE())
    loss = net.train_step([[2.0]], [5.0])
    assert (type(loss), loss) == (float, 1.0)
    assert (net.get_gradients()[0].item(), net.get_weights()[0].item()) == (4.0, 2.5)


def test_compile_refuses_probabilities_before_a_loss_on_logits(backend):
    for last, loss in (nn.Softmax, "softmax_cross_entropy"), (nn.Sigmoid, "sigmoid_cross_entropy"):
        for after in ([], [nn.Flatten()], [nn.Dropout(0.1)]):
            net = nn.Sequential([nn.Dense(2), last(), *after], (2,), backend)
            with pytest.raises(nn.MinidnnError, match="takes logits"):
                net.compile("adam", loss)
            assert net.optimizer is None


def test_a_network_without_weights_trains(backend):
    net = nn.Sequential([nn.GlobalAvgPool2D()], (7, 7, 2), backend)
    net.compile("adam", "mse")
    expected = pytest.approx(np.mean(X.mean(axis=(1, 2)) ** 2), rel=1e-5)
    assert net.fit(X, np.zeros((10, 2)), verbose=False)["loss"] == [expected]
    assert net.get_weights() == net.get_gradients() == []


def test_only_forward_in_training_mode_is_random_and_moves_statistics(backend):
    net = random_network(backend)
    before = state(net)
    np.testing.assert_allclose(net.forward(X), net.predict(X), atol=1e-6)
    assert state(net) == before
    assert not np.allclose(net.forward(X, training=True), net.forward(X, training=True))
    changed = np.not_equal(state(net)["weights"], before["weights"])
    assert changed.nonzero()[0].tolist() == [3, 4]


def test_backward_needs_a_matching_forward(backend):
    net, dy = plain_network(backend), np.ones((10, 3))
    for between in (
        lambda: net.backward(dy),
        lambda: net.train_step(X, Y),
        lambda: net.set_weights(net.get_weights()),
        lambda: net.to(backend),
        lambda: net.forward(X[:0]),
    ):
        net.forward(X)
        between()
        with pytest.raises(nn.MinidnnError, match="matching forward"):
            net.backward(dy)


def test_a_refused_call_keeps_the_forward_pass(backend):
    net, dy = plain_network(backend), np.ones((10, 3))
    net.forward(X)
    expected = net.backward(dy)
    net.forward(X)
    for refused in (lambda: net.backward(dy[1:]), lambda: net.forward(dy), lambda: net.fit(dy, Y)):
        with pytest.raises(nn.ShapeError):
            refused()
    np.testing.assert_array_equal(net.backward(dy), expected)


def test_weights_and_gradients_by_layer(backend):
    net = random_network(backend)
    net.get_layer("conv2d").trainable = False
    net.backward(net.forward(X, training=True))
    assert [len(layer.get_weights()) for layer in net.layers] == [0, 0, 1, 4, 0, 0, 0, 0, 2]
    assert [len(layer.get_gradients()) for layer in net.layers] == [0, 0, 0, 2, 0, 0, 0, 0, 2]
    for call in ("get_weights", "get_gradients"):
        by_layer = [array.tolist() for layer in net.layers for array in getattr(layer, call)()]
        assert by_layer == [array.tolist() for array in getattr(net, call)()]
    net.layers[-1].set_weights([np.zeros((64, 3)), [1, 2, 3]])
    assert net.predict(X[:1]).tolist() == [[1, 2, 3]]


def test_predict_follows_every_change_of_weights(backend):
    net = random_network(backend)
    for change in (
        lambda: net.train_step(X, Y),
        lambda: net.fit(X, Y, verbose=False),
        lambda: net.forward(X, training=True),
        lambda: net.set_weights(net.clone().get_weights()),
    ):
        net.predict(X)
        change()
        fresh = net.clone()
        fresh.set_weights(net.get_weights())
        np.testing.assert_array_equal(net.predict(X), fresh.predict(X))


@pytest.mark.parametrize("seed", [7, np.int64(7)])
def test_clone_equals_a_new_network_of_that_seed(backend, seed):
    net, expected = random_network(backend), random_network(backend, seed=7)
    net.fit(X, Y, verbose=False)
    twin = net.clone(seed=seed)
    assert twin.fit(X, Y, verbose=False) == expected.fit(X, Y, verbose=False)
    assert state(twin) == state(expected)
    assert state(net.clone())["weights"] != state(random_network(backend))["weights"]
    assert steps(net) == 1


def test_with_input_shape_copies_the_weights(backend):
    net = nn.Sequential([nn.Conv2D(3, 3), nn.Tanh()], (5, 5, 2), backend)
    larger = net.with_input_shape((7, 7, 2))
    assert (net.output_shape, larger.output_shape) == ((3, 3, 3), (5, 5, 3))
    np.testing.assert_allclose(larger.predict(X)[:, :3, :3], net.predict(X[:, :5, :5]), atol=1e-6)
    larger.set_weights([np.zeros_like(array) for array in larger.get_weights()])
    assert net.get_weights()[0].any()


def test_summary_counts_parameters_and_multiply_adds(backend, capsys):
    plain_network(backend).summary()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["conv2d", "Conv2D", "(5,", "5,", "4)", "76", "1,800"] in lines
    assert ["dense", "Dense", "(3,)", "51", "48"] in lines
    assert " ".join(lines[-1]).startswith("127 parameters (127 trainable), 1,848 multiply-adds")


@pytest.mark.parametrize("data", [(X,), (X, Y)])
def test_profile_lists_every_layer_and_does_not_train(backend, capsys, data):
    net = random_network(backend)
    before = state(net)
    net.profile(*data)
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names[2 : 2 + len(net.layers)] == [layer.name for layer in net.layers]
    assert state(net) == before


def test_the_errors_derive_from_one_base():
    values = nn.ShapeError, nn.DataError, nn.ModelFileError
    for error in (*values, nn.BackendError, nn.DivergenceError):
        assert issubclass(error, nn.MinidnnError)
    assert all(issubclass(error, ValueError) for error in values)


def test_a_notebook_shows_a_table_in_which_names_stay_text():
    page = nn.Sequential([nn.Dense(1000, name="<b>&")], (3,), "numpy")._repr_html_()
    rows = ElementTree.fromstring(f"<div>{page}</div>").iter("tr")
    assert [[cell.text for cell in row] for row in rows][2] == [
        *("<b>&", "Dense", "(1000,)", "4,000", "3,000")
    ]
