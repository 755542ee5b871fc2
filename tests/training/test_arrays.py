"""Any real array is accepted as it is, and nothing is shared with the caller."""

import numpy as np
import pytest
from support.runs import images, plain_network, state

import minidnn as nn

# Small whole numbers, which every dtype holds exactly.
X = np.random.default_rng(0).integers(0, 2, (9, 7, 7, 2)).astype(np.float32)
Y = np.arange(9) % 2


def read_only(array, _):
    array = array.copy()
    array.flags.writeable = False
    return array


def mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def unaligned(array, _):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


class Lazy:
    """Indexes like an array, and cannot be converted whole."""

    def __init__(self, array, _):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __getitem__(self, rows):
        return self._array[rows]

    def __array__(self, *_, **__):
        raise AssertionError("converted whole")


DTYPES = ["bool", "uint8", "int8", ">i2", "uint64", "float16", ">f4", "float64", "longdouble"]
FORMS = {
    **{name: lambda array, _, name=name: array.astype(name) for name in DTYPES},
    "fortran": lambda array, _: np.asfortranarray(array),
    "reversed": lambda array, _: np.flip(np.flip(array).copy()),
    "strided": lambda array, _: np.repeat(array, 2, axis=-1)[..., ::2],
    "lists": lambda array, _: array.tolist(),
    "list of arrays": lambda array, _: list(array),
    "unmasked": lambda array, _: np.ma.masked_invalid(array),
    "read-only": read_only,
    "mapped": mapped,
    "unaligned": unaligned,
    "lazy": Lazy,
}


def every_call(backend, x, y, dy, weights):
    net = plain_network(backend)
    results = [net.predict(x), net.forward(x), net.backward(dy)]
    assert all(type(array) is np.ndarray and array.dtype == np.float32 for array in results)
    options = {"batch_size": 5, "validation_data": (x, y), "sample_weight": weights}
    return (
        [array.tobytes() for array in results],
        net.train_step(x, y),
        net.fit(x, y, **options, verbose=False),
        net.evaluate(x, y),
        state(net),
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_array_gives_the_same_bits(backend, tmp_path, form):
    arrays = X, Y, X[:, 0, :3, 0].copy(), np.arange(9) % 4 > 0
    given = [FORMS[form](array, tmp_path / f"{at}.npy") for at, array in enumerate(arrays)]
    assert every_call(backend, *given) == every_call(backend, *arrays)


def test_nothing_is_scaled(backend):
    net = nn.Sequential([nn.Flatten()], (2,), backend)
    assert net.predict(np.array([[255, 7]], np.uint8)).tolist() == [[255, 7]]


@pytest.mark.parametrize("layers", [list, lambda: [nn.Flatten()], lambda: [nn.Dense(4)]])
@pytest.mark.parametrize("count", [1, 300])
def test_results_belong_to_the_caller(backend, layers, count):
    net, x = nn.Sequential(layers(), (4,), backend), np.ones((count, 4), np.float32)

    def results():
        outputs = [net.predict(x), net.forward(x), net.backward(x)]
        return [*outputs, *net.get_weights(), *net.get_gradients()]

    first = results()
    expected = [array.copy() for array in first]
    for array in first:
        array[...] = -7
    for found, wanted in zip(results(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert all((array == -7).all() for array in first)
    assert (x == 1).all()


def test_set_weights_copies(backend):
    net = plain_network(backend)
    given = [np.ones_like(array) for array in net.get_weights()]
    net.set_weights(given)
    given[0][...] = 2
    assert (net.get_weights()[0] == 1).all()


def test_arrays_may_change_between_forward_and_backward(backend):
    net = nn.Sequential([nn.Dense(3), nn.Tanh()], (4,), backend)
    (kernel, bias), x = net.get_weights(), images()[0][:, 0, :4, 0].copy()
    slope = 1 - np.tanh(x @ kernel + bias) ** 2
    expected = slope @ kernel.T, x.T @ slope
    y = net.forward(x)
    x[...], y[...] = np.nan, np.nan
    net.predict(x)
    found = net.backward(np.ones_like(y)), net.get_gradients()[0]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1, 255, 256, 257, 700])
def test_predict_takes_any_batch_size(backend, count):
    net = nn.Sequential([nn.Dense(3)], (4,), backend)
    x = np.random.default_rng(0).normal(size=(count, 4))
    found = net.predict(x)
    assert (found.shape, found.dtype) == ((count, 3), np.float32)
    np.testing.assert_allclose(found, x @ net.get_weights()[0], atol=1e-5)


def test_flatten_is_channels_last_in_either_data_format(backend):
    last = nn.Sequential([nn.Flatten()], (7, 7, 2), backend)
    first = nn.Sequential([nn.Flatten()], (2, 7, 7), backend, data_format="channels_first")
    np.testing.assert_array_equal(last.predict(X), X.reshape(9, -1))
    np.testing.assert_array_equal(first.predict(X.transpose(0, 3, 1, 2)), X.reshape(9, -1))


def test_float64_networks_keep_their_precision():
    net = nn.Sequential([nn.Rescale(3)], (1,), dtype="float64")
    assert net.backend == "numpy"
    assert net.predict([[1 + 2**-40]]).item() == 3 + 3 * 2**-40


def test_a_column_of_targets_equals_a_vector(backend):
    net = nn.Sequential([nn.Flatten(), nn.Dense(1)], (7, 7, 2), backend)
    net.compile("sgd", "mse")
    error = net.predict(X)[:, 0] - Y
    expected = {"loss": np.mean(error**2), "mae": np.mean(np.abs(error))}
    assert net.evaluate(X, Y) == net.evaluate(X, Y[:, None]) == pytest.approx(expected, rel=1e-5)


def test_a_single_input_and_output_may_come_in_lists(backend):
    net = plain_network(backend)
    assert net.evaluate([X], [Y]) == net.evaluate(X, Y)
