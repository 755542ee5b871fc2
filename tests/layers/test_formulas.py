"""Operators on tensors, nn.math, and the norms that are made of the same ops."""

import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.recordings import Draws

import minidnn as nn

BATCH = 2
PAIRS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")},
    "maximum": nn.math.maximum,
    "minimum": nn.math.minimum,
    "matmul": operator.matmul,
}


def ours(function, arrays, backend, weights=(), **options):
    """The output and all gradients, flat, for an output gradient that varies by element."""
    inputs = [nn.Input(array.shape[1:]) for array in arrays]
    net = nn.Graph(inputs, function(*inputs), backend, **options)
    net.set_weights(list(weights))
    y = net.forward(arrays)
    dx = net.backward(np.cos(np.arange(y.size)).reshape(y.shape))
    return [y, *(dx if len(arrays) > 1 else [dx]), *net.get_gradients()]


def theirs(torch, function, arrays):
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = function(*leaves)
    y = y[:, None] if y.ndim == 1 else y
    y.backward(torch.arange(y.numel(), dtype=y.dtype).cos().reshape(y.shape))
    return [y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)]


def compare(found, expected, note=""):
    for array, right in zip(found, expected, strict=True):
        assert array.shape == right.shape, note
        scale = np.abs(right[np.isfinite(right)]).max(initial=1)
        assert_allclose(array, right, rtol=1e-5, atol=3e-6 * scale, err_msg=str(note))


def coarse(rng, shape, least=-2):
    """Few different values, so that there are ties and zeros."""
    return rng.integers(2 * least, 5, shape) / 2


def random_shapes(rng, name):
    def broadcasting(shape):
        return tuple(int(size if rng.rand() < 0.7 else 1) for size in shape[rng.randint(3) :])

    whole = rng.integers(2, 5, 3)
    if name != "matmul":
        return broadcasting(whole), broadcasting(whole)
    m, k, n = map(int, rng.choice([1, 2, 3, 9], 3))
    left = (k,) if rng.rand() < 0.2 else (*broadcasting(whole[:2]), m, k)
    return left, (k,) if rng.rand() < 0.2 else (*broadcasting(whole[:2]), k, n)


def check_pair(backend, pytorch, name, seed):
    """In turn: two tensors, an array on the right and on the left, and a number likewise."""
    rng, kind = Draws(seed), seed % (3 if name == "matmul" else 5)
    least = {"pow": 0, "truediv": 0.5}.get(name, -2)
    pair = [coarse(rng, (BATCH, *shape), least) for shape in random_shapes(rng, name)]
    if name == "pow":
        pair[1] *= 2  # A power under 1 has no slope at 0.
    place = kind % 2
    constant = pair.pop(place)[0] if kind else None
    if kind > 2:
        constant = constant.flat[0]

    def arguments(values, constant):
        return [*values[:place], constant, *values[place:]] if kind else values

    def by_sample(torch, *tensors):
        function = getattr(torch, name) if name.endswith("imum") else PAIRS[name]
        fixed = torch.tensor(constant) if kind else None
        samples = zip(*tensors, strict=True)
        return torch.stack([function(*arguments(sample, fixed)) for sample in samples])

    expected = pytorch(lambda torch: theirs(torch, lambda *x: by_sample(torch, *x), pair))
    found = ours(lambda *x: PAIRS[name](*arguments(x, constant)), pair, backend)
    compare(found, expected, (seed, [x.shape for x in pair], np.shape(constant)))


@pytest.mark.parametrize("name", PAIRS)
def test_two_operands(backend, pytorch, name):
    for seed in range(12 if name == "matmul" else 5):
        check_pair(backend, pytorch, name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_two_operands_in_more_shapes(backend, pytorch, name):
    for seed in range(12, 72):
        check_pair(backend, pytorch, name, seed)


BOUNDS = np.array([-1, 0, 0.5, -np.inf])
# Ours, and PyTorch's if it is spelt otherwise. Both get their library first.
SINGLES = {
    "exp": [lambda m, x: m.exp(-x)],
    "log": [lambda m, x: m.log(abs(x) + 0.25)],
    "sqrt": [lambda m, x: m.sqrt(m.square(x) + 1)],
    "erf": [lambda m, x: m.erf(x) + m.abs(+x) ** 1.5],
    "negative powers": [lambda m, x: (x - 0.25) ** -3],
    "clip": [lambda m, x: m.clip(x, -1, 0.5) + 3 * m.clip(x, max=1)],
    "clip to an array": [lambda m, x: m.clip(x, BOUNDS), lambda m, x: x.clip(m.tensor(BOUNDS))],
    "clip to tensors": [lambda m, x: m.clip(x, x[:, :1] - 1, x[..., :1] ** 2 + 1.25)],
    "a closed gate": [lambda m, x: m.sqrt(m.clip(x - 0.25, 0))],
    "stop_gradient": [lambda m, x: x * m.stop_gradient(x), lambda m, x: x * x.detach()],
    "sum": [lambda m, x: m.sum(x), lambda m, x: x.sum((1, 2, 3))],
    "mean": [lambda m, x: m.mean(x, axis=(1, -1), keepdims=True)],
    "mean of one axis": [lambda m, x: m.mean(x, 2)],
    "max": [lambda m, x: m.max(x, keepdims=True), lambda m, x: x.amax((1, 2, 3), True)],
    "max of two axes": [lambda m, x: m.max(x, [3, 1]), lambda m, x: x.amax((3, 1))],
    "max of one axis": [lambda m, x: m.max(x, -2), lambda m, x: x.amax(-2)],
    "differences": [lambda m, x: x[:, 1:] - x[:, :-1]],
    "attention": [lambda m, x: x[:, 0, :4] @ x[:, 1, 1:] @ x[:, 2, 0, :, None]],
}


@pytest.mark.parametrize("name", SINGLES)
def test_functions(backend, pytorch, name):
    x, spellings = coarse(Draws(0), (BATCH, 3, 5, 4)), SINGLES[name]
    expected = pytorch(lambda torch: theirs(torch, lambda x: spellings[-1](torch, x), [x]))
    compare(ours(lambda x: spellings[0](nn.math, x), [x], backend), expected)


def random_index(rng, shape):
    def item(length):
        if rng.rand() < 0.3:
            return int(rng.randint(-length, length))
        start, stop = (None if rng.rand() < 0.4 else rng.randint(-9, 9) for _ in range(2))
        cells = slice(start, stop, [None, 2, 3, -1, -2][rng.randint(5)])
        return cells if range(length)[cells] else item(length)

    items = [slice(None), *map(item, shape)]
    start = rng.randint(len(items) + 1)
    items[start : start + rng.randint(3)] = [...]
    if start == 0 and len(items) > len(shape) + 1:
        del items[1]
    if rng.rand() < 0.5:
        items.insert(rng.randint(1, len(items) + 1), None)
    return tuple(items)


def test_indices_are_numpys(backend):
    rng = Draws(0)
    x = rng.standard_normal((BATCH, 4, 5, 3))
    for key in (random_index(rng, x.shape[1:]) for _ in range(30)):
        y, dx = x[key], np.zeros_like(x)
        dx[key] = np.cos(np.arange(y.size)).reshape(y.shape)
        y = y[:, None] if y.ndim == 1 else y
        compare(ours(operator.itemgetter(key), [x], backend), [y, dx], key)


@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "InstanceNorm"])
def test_norms(backend, pytorch, name):
    for seed, (shape, groups) in enumerate([((5, 6), 3), ((3, 2, 20), 2), ((2, 3, 2, 4), 1)]):
        rng = Draws(seed)
        arrays = [rng.standard_normal(size) for size in ((BATCH, *shape), shape[-1], shape[-1])]

        def norm(torch, x, *weights, groups=groups):
            f = torch.nn.functional
            if name == "LayerNorm":
                return f.layer_norm(x, x.shape[-1:], *weights, 0.01)
            if name == "GroupNorm":
                return f.group_norm(x.movedim(-1, 1), groups, *weights, 0.01).movedim(1, -1)
            return f.instance_norm(x.movedim(-1, 1), None, None, *weights, eps=0.01).movedim(1, -1)

        expected = pytorch(lambda torch, a=arrays: theirs(torch, lambda *x: norm(torch, *x), a))
        layer = getattr(nn, name)(*[groups] * (name == "GroupNorm"), eps=0.01)
        compare(ours(layer, arrays[:1], backend, arrays[1:]), expected, shape)


def test_a_norm_keeps_the_variance_of_values_far_from_zero(backend):
    x = Draws(0).standard_normal((1, 96, 96, 4), np.float32) + 1000
    centred = x - x.mean(dtype=np.float64)
    found = nn.Sequential([nn.GroupNorm(1)], x.shape[1:], backend).predict(x)
    assert_allclose(found, centred / centred.std(), atol=3e-4)


def formula_network(backend="numpy", **options):
    x = nn.Input((3, 4, 4) if options else (4, 4, 3))
    h = nn.Conv2D(3, 1)(x)
    y = np.float32(2) / (1 + h[:, ::-1] ** 2) @ np.eye(3)[::-1] - nn.math.max(h, (1, 2))
    return nn.Graph(x, np.arange(3) * nn.math.clip(y, -np.inf, 1), backend, **options)


def test_a_formula_is_saved_pickled_and_resized(backend, tmp_path):
    net, x = formula_network(backend), Draws(0).standard_normal((2, 5, 6, 3))
    net.save(tmp_path / "net.mdnn")
    kernel, bias = net.get_weights()
    h = x @ kernel[0, 0] + bias
    y = (2 / (1 + h[:, ::-1] ** 2))[..., ::-1] - h.max((1, 2), keepdims=True)
    for twin in (nn.load(tmp_path / "net.mdnn", backend), pickle.loads(pickle.dumps(net))):
        found = twin.with_input_shape((5, 6, 3)).predict(x)
        assert_allclose(found, np.arange(3) * np.minimum(y, 1), atol=1e-5)


def test_inside_a_channels_first_network_channels_are_last():
    x = Draws(0).standard_normal((2, 4, 4, 3))
    found = formula_network(data_format="channels_first").predict(np.moveaxis(x, -1, 1))
    assert_array_equal(np.moveaxis(found, 1, -1), formula_network().predict(x))


def test_weights_behind_stop_gradient_stay(backend):
    x = nn.Input((3,))
    net = nn.Graph(x, nn.Dense(2)(nn.math.stop_gradient(nn.Dense(3)(x))), backend)
    net.compile("sgd", "mse")
    before = net.get_weights()
    net.train_step(np.ones((2, 3)), np.ones((2, 2)))
    kept = list(map(np.array_equal, before, net.get_weights()))
    assert kept == [True, True, False, False]


def test_a_constant_is_copied():
    x, constant = nn.Input((2,)), np.ones(2)
    net = nn.Graph(x, x + constant, "numpy")
    constant[:] = 5
    assert_array_equal(net.predict([[0, 1]]), [[1, 2]])


def test_receptive_fields_go_through_formulas():
    x = nn.Input((6, 2))
    rows, columns = x[:, 1:3], nn.Permute((2, 1))(x[:, :3:-1])
    net = nn.Graph(x, nn.ReLU(name="end")(rows @ columns), "numpy")
    assert net.receptive_field("end", 0) == [(1,), (4,), (5,)]


def test_importing_everything_leaves_pythons_math_alone():
    names = {}
    exec("import math; from minidnn import *", names)
    assert names["math"].exp(0) == 1


def test_tensors_are_hashable_true_and_not_iterable():
    x = nn.Input((2,))
    assert x and len({x, x, x + 0}) == 2 and x != x + 0
    assert not np.iterable(x)
    assert sum([x, x]).shape == (2,)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: nn.math.sum(x, 0), "axis 0 is the batch"),
        (lambda x: nn.math.max(x, (1, -3)), "axis 0 is the batch"),
        (lambda x: nn.math.mean(x, (2, -1)), "needs different axes"),
        (lambda x: x[0], "axis 0 is the batch"),
        (lambda x: x[1:], "axis 0 is the batch"),
        (lambda x: x[None], "axis 0 is the batch"),
        (lambda x: x[..., 0, 0, 0], "too many indices"),
        (lambda x: x[:, 3], "3 selects nothing of axis 1"),
        (lambda x: x[..., -5], "-5 selects nothing of axis 2"),
        (lambda x: x[:, 2:1], "selects nothing"),
        (lambda x: x[:, ::0], "step other than 0"),
        (lambda x: x[:, 0.5:], "must be an integer"),
        (lambda x: x[:, [0, 1]], "takes integers, slices"),
        (lambda x: x[:, x], "takes integers, slices"),
        (lambda x: x[..., 0, ...], "only one"),
        (lambda x: x + np.ones(3), r"cannot broadcast shapes \(3, 4\) and \(3,\)"),
        (lambda x: x @ x, r"cannot multiply shapes \(3, 4\) @ \(3, 4\)"),
        (lambda x: x @ 2, "cannot multiply"),
        (lambda x: x * "2", "a real number or an array"),
        (lambda x: x * 1j, "a real number or an array"),
        (lambda x: x * [x, x], "a real number or an array"),
        (lambda x: x * None, "got Input and NoneType"),
        (lambda x: x * np.nan, "no NaN"),
        (np.exp, "np.exp needs values.*nn.math"),
        (np.mean, "np.mean needs values.*nn.math"),
        (lambda x: nn.math.log(2.0), "expected a tensor"),
        (nn.math.clip, "give min, max or both"),
        (nn.GroupNorm(3), "groups 3 must divide the 4 channels"),
        (lambda x: nn.InstanceNorm()(x[:, 0]), "one value a channel"),
    ],
)
def test_refusals(formula, message):
    x = nn.Input((3, 4))
    with pytest.raises(nn.MinidnnError, match=message):
        nn.Graph(x, formula(x), "numpy")
