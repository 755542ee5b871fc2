"""A refused call names its cause and leaves the network as it was."""

import numpy as np
import pytest
from support.runs import AfterBatch, images, plain_network, random_network, state, steps

import minidnn as nn
from minidnn.data import Dataset

X, Y = images(700)  # The checks take more than one pass over these.
FEW = X[:9], Y[:9]


def with_last(array, value, dtype=np.float64):
    array = array.astype(dtype)
    array.reshape(-1)[-1] = value
    return array


@pytest.fixture
def net(backend):
    """In the middle of an epoch, where it must still be at the end of the test."""
    net = random_network(backend)
    net.class_names = ["a", "b", "c"]
    net.fit(*FEW, batch_size=4, callbacks=[AfterBatch(1)], verbose=False)
    before = state(net), net.optimizer, net.loss, net.backend
    yield net
    assert (state(net), net.optimizer, net.loss, net.backend) == before


BAD_INPUTS = {
    "wrong size": (X[:, :6], nn.ShapeError, r"\(batch, 7, 7, 2\), got \(700, 6, 7, 2\)"),
    "no batch axis": (X[0], nn.ShapeError, r"x\[None\]"),
    "channels first": (X.transpose(0, 3, 1, 2), nn.ShapeError, "channels_first"),
    "scalar": (3.0, nn.ShapeError, "expected shape"),
    "ragged": ([[1, 2], [3]], nn.ShapeError, "rectangular"),
    "complex": (X.astype(complex), nn.DataError, "real numbers"),
    "text": (np.full(X.shape, "1"), nn.DataError, "real numbers"),
    "path": ("photo.png", nn.DataError, "real numbers"),
    "none": (None, nn.DataError, "real numbers"),
    "masked": (np.ma.masked_greater(X, 1), nn.DataError, "masked"),
}
BAD_DATA = {
    **{name: (x, Y, error, message) for name, (x, error, message) in BAD_INPUTS.items()},
    "nan": (with_last(X, np.nan, np.float32), Y, nn.DataError, "sample 699 holds nan"),
    "inf": (with_last(X, -np.inf, np.float16), Y, nn.DataError, "sample 699 holds -inf"),
    "beyond float32": (with_last(X, 1e39), Y, nn.DataError, r"sample 699 holds 1e\+39"),
    "large label": (X, with_last(Y, 3, int), nn.DataError, "0 to 2, but sample 699 has 3"),
    "negative label": (X, with_last(Y, -1, int), nn.DataError, "sample 699 has -1"),
    "label that wraps": (X, with_last(Y, 2**32, np.int64), nn.DataError, "sample 699"),
    "fractional label": (X, with_last(Y, 0.5), nn.DataError, "sample 699 has 0.5"),
    "nan label": (X, with_last(Y, np.nan), nn.DataError, "sample 699"),
    "text labels": (X, Y.astype(str), nn.DataError, "real numbers"),
    "unequal lengths": (X, Y[1:], nn.ShapeError, "700 samples, but y has 699"),
    "one label for all": (X, Y[:1], nn.ShapeError, "700 samples, but y has 1"),
    "scalar label": (X, 1, nn.ShapeError, "expected shape"),
    "wrong one-hot": (X, np.eye(4)[Y], nn.ShapeError, r"\(700, 4\)"),
    "no samples": (X[:0], Y[:0], nn.DataError, "no samples"),
    "empty lists": ([], [], nn.DataError, "no samples"),
    "no targets": (X, None, nn.MinidnnError, "y is missing"),
}


def test_bad_inputs(net):
    for x, error, message in BAD_INPUTS.values():
        for call in (net.predict, net.forward, lambda x: net.forward(x, training=True)):
            with pytest.raises(error, match=message):
                call(x)


@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data(net, case):
    x, y, error, message = BAD_DATA[case]
    calls = [
        lambda: net.fit(x, y, batch_size=1, shuffle=False, verbose=False),
        lambda: net.fit(*FEW, validation_data=(x, y), verbose=False),
        lambda: net.fit([(x, y)], verbose=False),
        lambda: net.train_step(x, y),
        lambda: net.evaluate(x, y),
    ]
    for call in calls:
        with pytest.raises(error, match=message):
            call()


def test_bad_validation_data_is_told_from_bad_training_data(net):
    x, y = FEW
    for data, error in (((x, y + 100), nn.DataError), ((x, y[1:]), nn.ShapeError)):
        with pytest.raises(error, match=r"^validation_data: "):
            net.fit(x, y, validation_data=data, verbose=False)


def test_bad_arguments_of_fit(net, tmp_path):
    data = Dataset(*FEW, ["x", "y", "z"])
    refused = [
        ({"epochs": -1}, "epochs"),
        ({"epochs": 1.5}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": True}, "batch_size"),
        ({"shuffle": "no"}, "shuffle"),
        ({"verbose": "no"}, "verbose"),
        ({"verbose": np.zeros(2)}, "verbose"),
        ({"callbacks": [print]}, "callbacks"),
        ({"callbacks": nn.EarlyStopping()}, "callbacks"),
        ({"callbacks": [nn.EarlyStopping()]}, "'val_loss' is not logged"),
        ({"callbacks": [nn.ModelCheckpoint(tmp_path / "missing" / "m.mdnn")]}, "missing"),
        ({"callbacks": [nn.CSVLogger(tmp_path / "missing" / "log.csv")]}, "missing"),
        ({"validation_split": 1}, "validation_split"),
        ({"validation_split": 0.01}, "leaves one part empty"),
        ({"validation_split": 0.5, "validation_data": FEW}, "not both"),
        ({"validation_data": FEW[:1]}, "validation_data"),
        ({"validation_data": []}, "validation_data"),
        ({"validation_data": X}, "y is missing"),
        ({"sample_weight": np.ones(8)}, "sample_weight"),
        ({"sample_weight": -np.ones(9)}, "negative"),
        ({"class_weight": {3: 1.0}}, "class_weight"),
        ({"class_weight": "even"}, "balanced"),
        ({"comm": "world"}, "communicator"),
    ]
    for options, message in refused:
        with pytest.raises(nn.MinidnnError, match=message):
            net.fit(data, **{"verbose": False, **options})


def test_other_refused_calls(net):
    weights = [np.zeros_like(array) for array in net.get_weights()]
    refused = [
        (lambda: net.set_weights(weights[1:]), nn.ShapeError, "7 arrays, got 6"),
        (lambda: net.set_weights([*weights[:-1], np.ones(4)]), nn.ShapeError, r"'dense' bias"),
        (lambda: net.set_weights([*weights[:-1], 0.0]), nn.ShapeError, r"\(3,\), got \(\)"),
        (lambda: net.set_weights([*weights[:-1], [0, 0, np.nan]]), nn.DataError, "finite"),
        (lambda: net.set_weights([array - 1 for array in weights]), nn.DataError, "variance"),
        (lambda: net.compile("adamm", "mse"), nn.MinidnnError, "one of sgd, adam"),
        (lambda: net.compile("adam", "hinge"), nn.MinidnnError, "one of"),
        (lambda: net.compile("adam", ["mse", "mse"]), nn.MinidnnError, "2 entries"),
        (lambda: net.to("tpu"), nn.BackendError, "unknown backend"),
        (lambda: net.forward(X, training="yes"), nn.MinidnnError, "True or False"),
        (lambda: net.backward(np.ones((9, 3))), nn.MinidnnError, "matching forward"),
        (lambda: net.get_layer("dense_2"), nn.MinidnnError, "dense_2"),
        (lambda: net.clone(seed=-1), nn.MinidnnError, "seed"),
        (lambda: net.with_input_shape((7, 7, 3)), nn.ShapeError, "conv2d"),
        (lambda: setattr(net, "class_names", ["a", "b"]), nn.ShapeError, "class_names"),
        (lambda: setattr(net, "class_names", "abc"), nn.ShapeError, "class_names"),
        (lambda: setattr(net, "class_names", 3), nn.ShapeError, "class_names"),
    ]
    for call, error, message in refused:
        with pytest.raises(error, match=message):
            call()


def test_training_needs_compile(backend):
    net = nn.Sequential([nn.Flatten()], (7, 7, 2), backend)
    for call in (net.fit, net.train_step, net.evaluate):
        with pytest.raises(nn.MinidnnError, match="call compile first"):
            call(*FEW)


def test_a_kernel_larger_than_its_input_leaves_the_layers_free(backend):
    layers = [nn.Conv2D(2, 3), nn.MaxPool2D(4)]
    with pytest.raises(nn.ShapeError, match="MaxPool2D"):
        nn.Sequential(layers, (5, 5, 1), backend)
    assert nn.Sequential(layers, (6, 6, 1), backend).output_shape == (1, 1, 2)


def test_targets_never_broadcast(backend):
    net = nn.Sequential([nn.Dense(3)], (3,), backend)
    net.compile("sgd", "mse")
    for y in (np.ones(3), np.ones((3, 1)), np.ones((1, 3)), np.ones((3, 3, 1))):
        with pytest.raises(nn.ShapeError):
            net.train_step(np.ones((3, 3)), y)


def regressor(backend, optimizer):
    net = nn.Sequential([nn.Dropout(0.1), nn.Dense(3), nn.BatchNorm(), nn.Dense(1)], (4,), backend)
    net.compile(optimizer, "mse")
    return net


def test_a_step_that_diverges_is_not_taken_and_training_can_go_on(backend):
    x, y = X[:12, 0, :4, 0], with_last(Y[:12], 1e30)
    net, expected = regressor(backend, "adam"), regressor(backend, "adam")
    options = {"batch_size": 4, "shuffle": False, "verbose": False}
    with pytest.raises(nn.DivergenceError, match="at step 3") as caught:
        net.fit(x, y, **options)
    assert caught.value.step == 3
    with pytest.raises(nn.DivergenceError, match="at step 3"):
        net.train_step(x, y)
    for start in (0, 4):
        expected.train_step(x[start : start + 4], y[start : start + 4])
    assert state(net) == state(expected)
    assert net.fit(x, Y[:12], **options) == expected.fit(x, Y[:12], **options)
    assert state(net) == state(expected)


@pytest.mark.parametrize("lr", [1e4, 1e37])
def test_a_wild_learning_rate_leaves_finite_weights(backend, lr):
    net = regressor(backend, nn.SGD(lr, momentum=0.9))
    with pytest.raises(nn.DivergenceError) as caught:
        net.fit(X[:, 0, :4, 0], Y * 100, epochs=9, verbose=False)
    assert caught.value.step in (steps(net), steps(net) + 1)
    assert all(np.isfinite(array).all() for array in net.get_weights())


def test_a_failing_callback_leaves_a_run_that_continues_exactly(backend):
    net, whole = plain_network(backend), plain_network(backend)
    with pytest.raises(ZeroDivisionError):
        net.fit(*FEW, batch_size=2, callbacks=[AfterBatch(2, lambda _: 1 / 0)], verbose=False)
    assert net.fit(*FEW, batch_size=2, verbose=False) == whole.fit(
        *FEW, batch_size=2, verbose=False
    )
    assert state(net) == state(whole)
