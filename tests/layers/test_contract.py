"""What every built-in layer must do, on every backend."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn
from minidnn import ops
from minidnn.graph.layer import LAYERS

IMAGE = (7, 6, 5)
OF_RANK = {1: (11, 5), 2: IMAGE, 3: (5, 4, 6, 3)}


class Case(NamedTuple):
    connect: Callable  # From symbolic inputs to the output of the layer.
    inputs: list
    output: tuple


def case(name, *args, on=IMAGE, gives=None, **kwargs):
    def connect(inputs):
        return getattr(nn, name)(*args, **kwargs, name="subject")(inputs)

    return name, Case(connect, on if isinstance(on, list) else [on], gives or on)


def family(pattern, *args, gives, **kwargs):
    for rank, shape in gives.items():
        yield case(pattern.format(rank), *args, on=OF_RANK[rank], gives=shape, **kwargs)


def formula(name, function, on, gives):
    def connect(inputs):
        output = function(*inputs)
        output.layer.name = "subject"
        return output

    return name, Case(connect, on, gives)


def unpooling(rank):
    def connect(inputs):
        pool = getattr(nn, f"MaxPool{rank}D")(3, stride=2)
        return getattr(nn, f"MaxUnpool{rank}D")(pool, name="subject")(pool(inputs))

    return f"MaxUnpool{rank}D", Case(connect, [OF_RANK[rank]], OF_RANK[rank])


HALVED = {1: (5, 5), 2: (3, 3, 5), 3: (2, 2, 3, 3)}
THREES = {1: (3, 5), 2: (3, 3, 5), 3: (3, 3, 3, 3)}
CHANNELS = {1: (5,), 2: (5,), 3: (3,)}
CASES = dict(
    [
        *map(case, ("ReLU", "ReLU6", "SELU", "GELU", "SiLU", "HardSwish", "HardSigmoid")),
        *map(case, ("Sigmoid", "Tanh", "ScaledTanh", "Softplus", "Softsign", "Asinh", "Softmax")),
        *map(case, ("L2Normalize", "ChannelScale", "RandomFlip")),
        case("LeakyReLU", 0.2),
        case("ELU", 0.7),
        case("Power", 3),
        case("Rescale", [1, 2, 3, 4, 5], 0.5),
        case("BatchNorm", 0.3, 1e-3),
        case("LocalResponseNorm", 4, 0.5, 0.6, 2.0),
        case("LayerNorm", 1e-3),
        case("GroupNorm", 2, on=(7, 3, 6)),
        case("InstanceNorm"),
        formula("Arithmetic", lambda x: 3 - x, [IMAGE], IMAGE),
        formula("MatMul", lambda a, b: a @ b, [IMAGE, (5, 9)], (7, 6, 9)),
        formula("Function", nn.math.erf, [IMAGE], IMAGE),
        formula("Reduction", lambda x: nn.math.max(x, 2), [IMAGE], (7, 5)),
        formula("Index", lambda x: x[:, ::-2, None, ..., 1], [IMAGE], (4, 1, 6)),
        case("Dropout", 0.3),
        case("RandomShift", 2),
        case("RandomAffine", 40, (0.2, 0.3), (0.7, 1.4)),
        case("RandomColor", 0.5, 0.4, (0.2, 1.7), on=(7, 6, 3)),
        case("RandomErase", 0.3),
        case("GaussianNoise", 0.5),
        case("Resize", (4, 11), gives=(4, 11, 5)),
        case("LogMel", 1000, bands=5, on=(47, 1), gives=(3, 5, 1)),
        case("Upsample1D", 3, on=OF_RANK[1], gives=(33, 5)),
        case("ConvTranspose1D", 3, 3, 2, 1, 1, on=OF_RANK[1], gives=(22, 3)),
        case("RNN", 4, nonlinearity="relu", on=OF_RANK[1], gives=(4,)),
        case("GRU", 3, True, True, on=OF_RANK[1], gives=(11, 6)),
        case("LSTM", 7, bidirectional=True, on=OF_RANK[1], gives=(14,)),
        case("Dense", 9, gives=(7, 6, 9)),
        *family("Conv{}D", 4, 3, 2, 1, gives={1: (6, 4), 2: (4, 3, 4), 3: (3, 2, 3, 4)}),
        case("ConvTranspose2D", 3, 3, 2, 1, (1, 0), gives=(14, 11, 3)),
        *family("MaxPool{}D", 2, gives=HALVED),
        *family("AvgPool{}D", 2, gives=HALVED),
        *family("LPPool{}D", 3, 2, gives=HALVED),
        *family("AdaptiveMaxPool{}D", 3, gives=THREES),
        *family("AdaptiveAvgPool{}D", 3, gives=THREES),
        *family("FractionalMaxPool{}D", 3, gives={2: THREES[2], 3: THREES[3]}),
        *family("GlobalMaxPool{}D", gives=CHANNELS),
        *family("GlobalAvgPool{}D", gives=CHANNELS),
        *map(unpooling, OF_RANK),
        *family("AvgUnpool{}D", 2, 1, gives={1: (12, 5), 2: (8, 7, 5), 3: (6, 5, 7, 3)}),
        case("Upsample2D", (2, 3), gives=(14, 18, 5)),
        case("Flatten", gives=(210,)),
        case("Reshape", (3, -1), gives=(3, 70)),
        case("Permute", (3, 1, 2), gives=(5, 7, 6)),
        case("ZeroPad2D", ((1, 2), (0, 3)), gives=(10, 9, 5)),
        case("Slice", 1, 4, axis=2, gives=(7, 3, 5)),
        case("Add", on=[IMAGE, (6, 1), IMAGE], gives=IMAGE),
        case("Multiply", on=[(7, 1, 5), (1, 6, 5)], gives=IMAGE),
        case("Concat", 1, on=[IMAGE, (2, 6, 5)], gives=(9, 6, 5)),
    ]
)
every_layer = pytest.mark.parametrize("name", CASES)


def build(name, backend, **options):
    inputs = [nn.Input(shape) for shape in CASES[name].inputs]
    net = nn.Graph(inputs, CASES[name].connect(inputs), backend, **options)
    net.compile(nn.Adam(0.01), "mse")
    assert type(net.get_layer("subject")).__name__ == name
    return net


def batch(name, size):
    rng = np.random.default_rng(size)
    x = [2 * rng.standard_normal((size, *shape), np.float32) for shape in CASES[name].inputs]
    return x, rng.standard_normal((size, *CASES[name].output), np.float32)


def test_every_registered_layer_has_a_case():
    built_in = {cls.__name__: cls for cls in LAYERS.values() if not issubclass(cls, nn.CustomLayer)}
    assert set(CASES) == set(built_in)
    exported = {name: getattr(nn, name) for name in nn.__all__}
    classes = {name: item for name, item in exported.items() if isinstance(item, type)}
    layers = {name for name, cls in classes.items() if issubclass(cls, nn.Layer)}
    named = {name for name, cls in built_in.items() if cls.__module__ != "minidnn.layers.formulas"}
    assert layers == {*named, "Layer", "CustomLayer"}


@every_layer
def test_shapes_and_odd_batch_sizes(name, backend):
    net, (x, _) = build(name, backend), batch(name, 13)
    assert net.output_shape == CASES[name].output
    expected = build(name, "numpy", dtype="float64").predict(x)
    for size in (0, 1, 3, 13):
        found = net.predict([array[:size] for array in x])
        assert (found.shape, found.dtype) == ((size, *CASES[name].output), np.float32)
        assert_allclose(found, expected[:size], rtol=1e-4, atol=1e-5)


@every_layer
@pytest.mark.filterwarnings("error")
def test_gradient(name, backend):
    assert nn.gradient_check(build(name, backend), *batch(name, 3), coordinates=6) < 1e-4


@every_layer
def test_a_loaded_network_continues_as_the_saved_one(name, backend, tmp_path):
    net, (x, _) = build(name, backend), batch(name, 5)
    net.forward(x, training=True)
    net.set_weights([array + 0.25 for array in net.get_weights()])
    net.save(tmp_path / "net.mdnn")
    loaded = nn.load(tmp_path / "net.mdnn", backend)
    assert repr(loaded.get_layer("subject")) == repr(net.get_layer("subject"))
    assert_array_equal(loaded.forward(x, training=True), net.forward(x, training=True))
    assert_array_equal(loaded.predict(x), net.predict(x))


@every_layer
def test_config_is_plain_and_rebuilds_the_layer(name):
    layer = build(name, "numpy").get_layer("subject")
    config = layer.get_config()
    pool = {"pool": config.pop("pool")} if "pool" in config else {}
    rebuilt = type(layer)(**json.loads(json.dumps(config)), **pool)
    assert rebuilt.get_config() == layer.get_config()


@every_layer
def test_no_python_runs_inside_a_step(name):
    net = build(name, "numpy")
    program = net._trainer.program(net._trainer.samples(*batch(name, 3)).whole())
    assert not any(isinstance(op, ops.Host) for op in program.ops)


@every_layer
def test_pinned_to_another_backend(name, backend, other_backend):
    def results(net):
        x, dy = batch(name, 3)
        y, dx = net.forward(x, training=True), net.backward(dy)
        return [y, *(dx if len(x) > 1 else [dx]), *net.get_gradients(), *net.get_weights()]

    inputs = [nn.Input(shape) for shape in CASES[name].inputs]
    output = CASES[name].connect(inputs)
    output.layer.backend = other_backend
    pairs = zip(
        results(nn.Graph(inputs, output, backend)), results(build(name, "numpy")), strict=True
    )
    for found, expected in pairs:
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
