"""Layers and losses that users write in NumPy."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn

RNG = np.random.default_rng(0)
X, LABELS = RNG.standard_normal((10, 5, 4, 3), np.float32), RNG.integers(3, size=10)


class MyTanh(nn.CustomLayer):
    def forward(self, x):
        y = np.tanh(x)
        return y, y

    def backward(self, y, dy):
        return dy * (1 - y * y)


class Gate(nn.CustomLayer):
    """Two inputs, a setting and two weights, one of them a scalar."""

    def __init__(self, gain=1.0, **options):
        super().__init__(**options)
        self.gain = gain

    def initial_weights(self, rng, shape, _):
        return [rng.normal(size=shape[-1]), 0.5]

    def forward(self, a, b, scale, shift):
        return self.gain * a * b * scale + shift, (a, b, scale)

    def backward(self, saved, dy):
        a, b, scale = saved
        inner = self.gain * dy
        return inner * b * scale, inner * a * scale, (inner * a * b).sum((0, 1, 2)), dy.sum()


class MyMSE(nn.CustomLoss):
    def forward(self, y, target):
        return (y - target) ** 2

    def backward(self, y, target):
        return 2 * (y - target)


class MyCrossEntropy(nn.CustomLoss):
    classifies = True

    def forward(self, y, target):
        return np.log(np.exp(y).sum(-1)) - (y * target).sum(-1)

    def backward(self, y, target):
        return np.exp(y) / np.exp(y).sum(-1, keepdims=True) - target


def classifier(activation, backend, loss="softmax_cross_entropy"):
    layers = [nn.Conv2D(4, 2), activation, nn.Conv2D(4, 2), activation, nn.Flatten(), nn.Dense(3)]
    net = nn.Sequential(layers, X.shape[1:], backend)
    net.compile(nn.SGD(0.1, 0.9), loss)
    return net


def assert_train_alike(net, reference, y, **options):
    found, expected = (
        item.fit(X, y, epochs=2, batch_size=4, validation_data=(X, y), verbose=False, **options)
        for item in (net, reference)
    )
    assert found == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}
    for ours, theirs in zip(net.get_weights(), reference.get_weights(), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_shared_custom_layer_trains_as_the_built_in_one(pinned, backend, other_backend):
    custom = MyTanh(backend=other_backend if pinned else None)
    assert_train_alike(classifier(custom, backend), classifier(nn.Tanh(), "numpy"), LABELS)


def gated(backend):
    x = nn.Input(X.shape[1:])
    gate = Gate(2.0, name="gate")([nn.Conv2D(3, 1)(x), x])
    net = nn.Graph(x, nn.GlobalAvgPool2D()(nn.Tanh()(gate)), backend)
    net.compile(nn.Adam(0.05), "softmax_cross_entropy")
    return net


def test_weights_and_several_inputs(backend):
    net = gated(backend)
    assert [array.shape for array in net.get_layer("gate").get_weights()] == [(3,), ()]
    assert nn.gradient_check(net, X, LABELS, coordinates=6) < 1e-4
    assert_train_alike(net, gated("numpy"), LABELS)
    frozen, net.get_layer("gate").trainable = net.get_layer("gate").get_weights(), False
    net.train_step(X, LABELS)
    assert all(map(np.array_equal, net.get_layer("gate").get_weights(), frozen))


def test_weights_come_from_one_call_with_the_networks_seed():
    class Tied(MyTanh):
        def initial_weights(self, rng, shape):
            values = rng.normal(size=3)
            return [values, -values]

        def output_shape(self, shape):
            return shape

    draws = [nn.Sequential([Tied()], (3,), "numpy", seed).get_weights() for seed in (0, 0, 1)]
    assert_array_equal(draws[0][0], -draws[0][1])
    assert_array_equal(draws[0], draws[1])
    assert not np.array_equal(draws[0], draws[2])


def test_a_layer_may_change_shape_and_scribble_on_its_arrays(backend):
    class Halves(nn.CustomLayer):
        def forward(self, x):
            x *= 2
            return x[:, ::2].astype(np.float64), x.shape

        def backward(self, shape, dy):
            dy *= 2
            dx = np.zeros(shape)
            dx[:, ::2] = dy
            return dx

    x, given = nn.Input(X.shape[1:]), X.copy()
    net = nn.Graph(x, [Halves()(x), nn.ReLU()(x)], backend)
    halves, rectified = net.forward(given)
    assert_array_equal(net.backward([halves, 0 * X])[:, ::2], 4 * X[:, ::2])
    assert_array_equal(halves, 2 * X[:, ::2])
    assert_array_equal(rectified, np.maximum(X, 0))
    assert_array_equal(given, X)


def test_saving_needs_registering(backend, tmp_path):
    net, path = gated(backend), tmp_path / "net.mdnn"
    with pytest.raises(nn.ModelFileError, match=r"Gate.*register_layer"):
        net.save(path)
    assert nn.register_layer(Gate) is Gate
    net.train_step(X, LABELS)
    net.save(path)
    loaded = nn.load(path, backend)
    assert loaded.get_layer("gate").gain == 2.0
    assert [loaded.train_step(X, LABELS) for _ in "ab"] == [net.train_step(X, LABELS) for _ in "ab"]


def test_registering_a_name_again_replaces_it(tmp_path):
    def cell(factor):
        @nn.register_layer
        class Times(nn.CustomLayer):
            def forward(self, x):
                return x * factor, None

        return nn.Sequential([Times()], (1,), "numpy")

    old, _ = cell(2), cell(3)
    old.save(tmp_path / "net.mdnn")
    assert (old.predict([[1]]), nn.load(tmp_path / "net.mdnn", "numpy").predict([[1]])) == (2, 3)
    with pytest.raises(nn.MinidnnError, match="built-in name"):
        nn.register_layer(type("Dense", (MyTanh,), {}))
    with pytest.raises(nn.MinidnnError, match=r"subclass of nn\.CustomLayer"):
        nn.register_layer(MyTanh())


def test_a_dataclass_must_keep_identity():
    @dataclasses.dataclass
    class Equal(MyTanh):
        gain: float

    @dataclasses.dataclass(eq=False)
    class Distinct(MyTanh):
        gain: float

    with pytest.raises(nn.MinidnnError, match=r"dataclass\(eq=False\)"):
        Equal(1.0)
    net = nn.Sequential([Distinct(1.0), Distinct(1.0)], (2,), "numpy")
    assert [layer.get_config() for layer in net.layers] == [{"gain": 1.0}] * 2


def fails(*_):
    raise ZeroDivisionError("from the user's code")


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({"forward": lambda self, x: x}, nn.MinidnnError, r"must return \(y, saved\)"),
        ({"forward": lambda self, x: (x.sum(0), None)}, nn.ShapeError, "keep the batch axis"),
        ({"forward": lambda self, x: (x[:2], None)}, nn.ShapeError, "forward must return real"),
        ({"forward": lambda self, x: (x * 1j, None)}, nn.ShapeError, "complex"),
        ({"backward": lambda self, y, dy: dy[0]}, nn.ShapeError, "backward must return real"),
        ({"backward": lambda self, y, dy: None}, nn.ShapeError, "backward must return real"),
        ({"backward": nn.CustomLayer.backward}, nn.MinidnnError, "must define backward"),
        ({"backward": fails}, ZeroDivisionError, "user's code"),
        ({"initial_weights": lambda *_: np.ones(3)}, nn.MinidnnError, "list of arrays"),
    ],
)
def test_mistakes_in_a_layer_are_explained(methods, error, message, backend):
    with pytest.raises(error, match=message):
        classifier(type("Faulty", (MyTanh,), methods)(), backend).train_step(X, LABELS)


def test_a_step_that_raised_changed_nothing(backend):
    layer = MyTanh()
    net, layer.backward = classifier(layer, backend), fails
    with pytest.raises(ZeroDivisionError):
        net.fit(X, LABELS, verbose=False)
    del layer.backward
    assert_train_alike(net, classifier(nn.Tanh(), "numpy"), LABELS)


@pytest.mark.parametrize("weights", [{}, {"sample_weight": np.arange(10)}])
def test_a_custom_loss_on_maps_trains_as_the_built_in_one(weights, backend):
    nets = [nn.Sequential([nn.Conv2D(3, 1)], X.shape[1:], backend) for _ in "ab"]
    for net, loss in zip(nets, (MyMSE(), "mse"), strict=True):
        net.compile(nn.SGD(0.1), loss, loss_weights=0.5)
    assert_train_alike(*nets, X[::-1], **weights)


@pytest.mark.parametrize("weights", [{}, {"class_weight": "balanced"}])
def test_a_custom_loss_on_labels_trains_as_the_built_in_one(weights, backend):
    net = classifier(nn.Tanh(), backend, MyCrossEntropy())
    assert_train_alike(net, classifier(nn.Tanh(), "numpy"), LABELS, **weights)


def test_a_custom_loss_saves_once_registered(backend, tmp_path):
    net = classifier(nn.Tanh(), backend, MyCrossEntropy())
    with pytest.raises(nn.ModelFileError, match="register_loss"):
        net.save(tmp_path / "net.mdnn")
    nn.register_loss(MyCrossEntropy)
    net.save(tmp_path / "net.mdnn")
    assert nn.load(tmp_path / "net.mdnn", backend).evaluate(X, LABELS) == net.evaluate(X, LABELS)


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_loss_must_keep_the_batch_axis(method, backend):
    loss = type("Faulty", (MyCrossEntropy,), {method: lambda self, y, target: y.mean()})()
    with pytest.raises(nn.ShapeError, match=f"Faulty: {method} must return"):
        classifier(nn.Tanh(), backend, loss).train_step(X, LABELS)
