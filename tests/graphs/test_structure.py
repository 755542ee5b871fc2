"""Connecting, sharing, nesting, cutting and naming layers."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn

X = np.random.default_rng(0).standard_normal((5, 8, 6, 3), np.float32)


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def convnet(backend, data_format="channels_last"):
    layers = [nn.Conv2D(4, 3, name="first"), nn.BatchNorm(), nn.ReLU(name="features")]
    layers += [nn.MaxPool2D(2), nn.Flatten(), nn.Dense(3, name="head")]
    shape = (8, 6, 3) if data_format == "channels_last" else (3, 8, 6)
    net = nn.Sequential(layers, shape, backend, seed=7, data_format=data_format)
    net.forward(X if data_format == "channels_last" else first(X), training=True)
    return net


def first(x):
    return np.moveaxis(x, -1, 1)


def names(net):
    return [layer.name for layer in net.layers]


# Connections.


def test_disconnected_inputs_are_named():
    image, extra = nn.Input((4,)), nn.Input((2,), name="extra")
    joined = nn.Concat(name="join")([nn.Dense(3)(image), extra])
    with pytest.raises(nn.ShapeError, match=r"disconnected: Concat 'join' needs Input 'extra'"):
        nn.Graph(image, joined, "numpy")
    with pytest.raises(
        nn.ShapeError, match=r"input 0, an Input of shape \(4,\), reaches no output"
    ):
        nn.Graph([image, extra], nn.ReLU()(extra), "numpy")
    with pytest.raises(nn.ShapeError, match="listed twice"):
        nn.Graph([image, image, extra], joined, "numpy")


def test_the_only_cycle_that_can_be_written_is_named():
    pool = nn.MaxPool2D(2, name="down")
    with pytest.raises(nn.ShapeError, match=r"MaxUnpool2D 'up'.*MaxPool2D 'down'.*cycle"):
        nn.Sequential([nn.MaxUnpool2D(pool, name="up"), pool], (4, 4, 1), "numpy")


def test_feeding_a_layer_its_own_output_is_sharing(backend):
    x, dense = nn.Input((3,)), nn.Dense(3)
    net = nn.Graph(x, dense(dense(x)), backend)
    kernel, _ = net.get_weights()
    close(net.predict(X[:, 0, 0]), X[:, 0, 0] @ kernel @ kernel)


def test_a_shared_layer_needs_the_same_weights_but_not_the_same_size(backend):
    conv, inputs = nn.Conv2D(2, 3), [nn.Input((8, 6, 3)), nn.Input((4, 4, 3)), nn.Input((4, 4, 1))]
    with pytest.raises(nn.ShapeError, match=r"Conv2D 'conv2d' has weights.*\(4, 4, 1\) needs"):
        nn.Graph(inputs, list(map(conv, inputs)), backend)
    net = nn.Graph(inputs[:2], list(map(conv, inputs[:2])), backend)
    large, small = net.predict([X, X[:, :4, :4]])
    close(small, large[:, :2, :2])
    assert net.layers == [conv]


def test_outputs_may_be_inputs_repeats_or_views_of_each_other(backend):
    x = nn.Input((8, 6, 3))
    doubled = nn.Add()([x, x])
    net = nn.Graph(x, [x, doubled, doubled, nn.Flatten()(doubled)], backend)
    outputs = net.forward(X)
    for found, expected in zip(outputs, [X, 2 * X, 2 * X, 2 * X.reshape(5, -1)], strict=True):
        assert_array_equal(found, expected)
        assert sum(np.shares_memory(found, other) for other in (X, *outputs)) == 1
    close(net.backward([X, X, X, X.reshape(5, -1)]), 7 * X)


def test_backward_ignores_later_changes_to_the_arrays_of_forward(backend):
    net, x = nn.Sequential([nn.Dense(2), nn.Tanh()], (3,), backend), X[:, 0, 0].copy()
    net.forward(x)
    expected = net.backward(np.ones((5, 2))), *net.get_gradients()
    net.forward(x)[...] = 9
    x[...] = 9
    for found, before in zip(
        (net.backward(np.ones((5, 2))), *net.get_gradients()), expected, strict=True
    ):
        assert_array_equal(found, before)


def test_thousands_of_layers_need_no_recursion():
    x = start = nn.Input((2,))
    for _ in range(2000):
        x = nn.Rescale(1, 1)(x)
    assert x.shape == (2,)
    assert_array_equal(nn.Graph(start, x, "numpy").predict([[0, 1]]), [[2000, 2001]])


def test_one_pool_at_two_scales_and_on_two_branches(backend):
    inputs, pool = [nn.Input((8, 6, 3)), nn.Input((8, 6, 3))], nn.MaxPool2D(2)
    unpool, pooled = nn.MaxUnpool2D(pool), [pool(pool(x)) for x in inputs]
    outputs = [unpool(unpool(x)) for x in pooled]
    assert outputs[0].shape == (8, 6, 3)
    for x, y in zip((X, -X), nn.Graph(inputs, outputs, backend).predict([X, -X]), strict=True):
        windows = x[:, :, :4].reshape(5, 2, 4, 4, 3)
        kept = np.where(windows == windows.max((2, 3), keepdims=True), windows, 0)
        assert_array_equal(y, np.pad(kept.reshape(5, 8, 4, 3), ((0, 0), (0, 0), (0, 2), (0, 0))))


def test_unpooling_a_branch_that_did_not_pass_the_pool(backend):
    x, pool = nn.Input((4, 1)), nn.MaxPool1D(2)
    outputs = [pool(x), nn.MaxUnpool1D(pool)(nn.AvgPool1D(2)(x))]
    net = copy.deepcopy(nn.Graph(x, outputs, backend))
    assert_array_equal(net.predict([[[1], [3], [8], [2]]])[1].ravel(), [0, 2, 5, 0])


# Ownership and names.


def test_a_layer_belongs_to_one_network():
    dense = nn.Dense(2)
    with pytest.raises(nn.MinidnnError, match="not built yet"):
        dense.get_weights()
    net = nn.Sequential([dense], (3,), "numpy")
    with pytest.raises(nn.MinidnnError, match="already belongs to a network"):
        nn.Sequential([dense], (3,), "numpy")
    with pytest.raises(nn.MinidnnError, match="units cannot change"):
        dense.units = 5
    with pytest.raises(nn.MinidnnError, match="copy or pickle that"):
        copy.deepcopy(dense)

    x = nn.Input((3,))
    other = nn.Graph(x, dense(x), "numpy", seed=1)
    assert_array_equal(other.get_weights()[0], dense.get_weights()[0])
    dense.set_weights([np.ones((3, 2)), np.ones(2)])
    assert_array_equal(net.get_weights()[0], 1)
    assert (other.get_weights()[0] != 1).all()


def test_a_refused_network_leaves_its_layers_free():
    layers = [nn.Dense(2), nn.Conv1D(1, 3)]
    with pytest.raises(nn.ShapeError, match=r"Conv1D 'conv1d'.*\(2, 2\).*larger"):
        nn.Sequential(layers, (2, 4), "numpy")
    with pytest.raises(nn.BackendError):
        nn.Sequential(layers, (3, 4), "no such backend")
    assert nn.Sequential(layers, (3, 5), "numpy").layers == layers


def test_names_are_unique_and_given_ones_are_kept():
    layers = [nn.Dense(2), nn.LeakyReLU(), nn.Dense(2, name="dense"), nn.Dense(2), nn.L2Normalize()]
    net = nn.Sequential(layers, (2,), "numpy")
    assert names(net) == ["dense_2", "leaky_relu", "dense", "dense_3", "l2_normalize"]
    assert net.get_layer("dense") is layers[2]
    with pytest.raises(nn.MinidnnError, match="dense_2, leaky_relu"):
        net.get_layer("absent")
    with pytest.raises(nn.MinidnnError, match="2 layers are named 'a'"):
        nn.Sequential([nn.ReLU(name="a"), nn.Tanh(name="a")], (2,), "numpy")


def test_nested_networks_keep_their_names_where_they_can():
    short, long = (nn.Sequential([nn.ReLU() for _ in range(n)], (2,), "numpy") for n in (1, 2))
    net = nn.Sequential([short, long, nn.ReLU()], (2,), "numpy")
    assert names(net) == ["relu", "relu_3", "relu_2", "relu_4"]


# Nesting.


def test_nesting_copies_weights_statistics_and_freezing(backend):
    base = convnet("numpy")
    base.get_layer("first").trainable = False
    before = base.get_weights()
    net = nn.Sequential([base, nn.Tanh()], (8, 6, 3), backend)
    close(net.predict(X), np.tanh(base.predict(X)))
    net.compile("adam", "mse")
    net.train_step(X, np.ones((5, 3)))
    assert all(map(np.array_equal, base.get_weights(), before))
    assert list(map(np.array_equal, net.get_weights(), before)) == [True] * 2 + [False] * 6


def test_a_network_nested_twice_is_shared(backend):
    tower, inputs = convnet(backend), [nn.Input((8, 6, 3)), nn.Input((8, 6, 3))]
    net = nn.Graph(inputs, nn.Multiply()([tower(x) for x in inputs]), backend)
    assert len(net.get_weights()) == len(tower.get_weights())
    close(net.predict([X, -X]), tower.predict(X) * tower.predict(-X))
    assert nn.gradient_check(net, [X, -X], np.ones((5, 3)), coordinates=4) < 1e-3


def test_nesting_a_graph_of_several_inputs_and_outputs(backend):
    a, b, x = (nn.Input((3,)) for _ in range(3))
    inner = nn.Graph([a, b], [nn.Add()([a, b]), nn.Multiply()([a, b])], backend)
    net = nn.Graph(x, nn.Concat()(inner([x, nn.Rescale(2)(x)])), backend)
    assert_array_equal(net.predict([[1, 2, 3]]), [[3, 6, 9, 2, 8, 18]])
    with pytest.raises(nn.ShapeError, match="takes 2 input"):
        inner(x)


def test_nesting_on_an_input_that_its_weights_do_not_fit():
    with pytest.raises(nn.ShapeError, match=r"Conv2D 'first' has weights.*\(8, 6, 1\) needs"):
        nn.Sequential([convnet("numpy")], (8, 6, 1), "numpy")


def test_unpooling_follows_its_pool_into_a_nested_network(backend):
    encoder = nn.Sequential([nn.MaxPool1D(2)], (4, 1), backend)
    net = nn.Sequential([encoder, nn.MaxUnpool1D(encoder.layers[0])], (4, 1), backend)
    twice = nn.Sequential([net, nn.Rescale(-1), net], (4, 1), backend)
    assert_array_equal(net.predict([[[1], [3], [-2], [-8]]]).ravel(), [0, 3, -2, 0])
    assert_array_equal(twice.predict([[[1], [3], [-2], [-8]]]).ravel(), [0, 0, 2, 0])


# Cutting.


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_two_halves_of_a_loaded_network_make_the_whole(data_format, backend, tmp_path):
    convnet("numpy", data_format).save(tmp_path / "net.mdnn")
    net, x = nn.load(tmp_path / "net.mdnn", backend), X if "last" in data_format else first(X)
    middle = net.get_layer("features").output
    front, back = nn.Graph(net.input, middle, backend), nn.Graph(middle, net.output, backend)
    assert front.output_shape == back.input_shape == ((6, 4, 4) if x is X else (4, 6, 4))
    assert names(front) + names(back) == names(net)
    close(back.predict(front.predict(x)), net.predict(x))
    assert nn.Graph(net.layers[-1].input, net.output, backend).input_shape == (24,)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_cutting_with_the_tensors_that_described_a_network(data_format, backend):
    x = X if "last" in data_format else first(X)
    image, conv = nn.Input(x.shape[1:]), nn.Conv2D(2, 3)
    middle = conv(image)
    end = nn.Dense(2)(nn.Flatten()(middle))
    net = nn.Graph(image, end, backend, data_format=data_format)
    for start, cut, stop in (
        (image, middle, end),
        (net.input, middle, net.output),
        (image, conv.output, end),
    ):
        features = nn.Graph(start, cut, backend).predict(x)
        close(nn.Graph(cut, stop, backend).predict(features), net.predict(x))


def test_a_new_head_on_frozen_features(backend, tmp_path):
    base = convnet(backend)
    base.trainable = False
    pooled = nn.GlobalAvgPool2D()(base.get_layer("features").output)
    net = nn.Graph(base.input, nn.Dense(2, name="head")(pooled), backend)
    net.compile(nn.Adam(0.1), "softmax_cross_entropy")
    losses = net.fit(X, [0, 1, 1, 0, 1], epochs=20, verbose=False)["loss"]
    assert losses[-1] < losses[0]
    assert all(map(np.array_equal, net.get_weights()[:6], base.get_weights()))
    net.save(tmp_path / "net.mdnn")
    for twin in (nn.load(tmp_path / "net.mdnn", backend), pickle.loads(pickle.dumps(net))):
        assert [layer.trainable for layer in twin.layers] == [False] * 3 + [True] * 2
        assert_array_equal(twin.predict(X), net.predict(X))


def test_a_cut_across_a_skip_connection_is_refused():
    x, inner, add = nn.Input((3,)), nn.Dense(3), nn.Add(name="skip")
    net = nn.Graph(x, add([x, inner(x)]), "numpy")
    assert add.input == [net.input, inner.output]
    with pytest.raises(nn.ShapeError, match="Add 'skip' needs an Input"):
        nn.Graph(inner.output, net.output, "numpy")


def test_channels_first_changes_only_the_outer_layout(backend):
    def build(shape, data_format):
        x = nn.Input(shape)
        maps = nn.Concat()([x, nn.Conv2D(2, 3, padding="same")(x)])
        outputs = [nn.Softmax()(maps), nn.Dropout(0.5)(nn.Flatten()(maps))]
        return nn.Graph(x, outputs, backend, data_format=data_format)

    usual, other = build((8, 6, 3), "channels_last"), build((3, 8, 6), "channels_first")
    assert other.output_shape == [(5, 8, 6), (240,)]
    maps, flat = usual.forward(X, training=True)
    for found, expected in zip(other.forward(first(X), True), (first(maps), flat), strict=True):
        close(found, expected)
    close(other.backward([first(maps), flat]), first(usual.backward([maps, flat])))
