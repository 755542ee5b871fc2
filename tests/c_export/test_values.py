"""Exported C computes what `predict` does, on each kind of target and under the sanitizers."""

import itertools
import platform
from pathlib import Path

import numpy as np
import pytest
from layers import test_contract
from support import c_programs, fast_paths, random_networks
from support.c_programs import GCC, SANITIZED, STRICT, check, inputs_for, listed

import minidnn as nn

pytestmark = pytest.mark.ci

IS_X86 = platform.machine() == "x86_64"
# Without optimisation each kernel is compiled once, however many shapes use it.
BUILDS = {
    "plain": [*GCC, *SANITIZED, "-DMINIDNN_PLAIN_C"],
    "narrow": [*GCC, *SANITIZED],
    "native": ["g++", "-std=c++11", *STRICT, *SANITIZED, "-march=native"],
}
if IS_X86 and " fma " in Path("/proc/cpuinfo").read_text():
    BUILDS["avx"] = ["clang", "-std=c99", *STRICT, "-mavx", "-mfma"]
every_build = pytest.mark.parametrize("compiler", BUILDS.values(), ids=BUILDS)
ODD_VALUES = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 100, -100, 1e-30, 1, 1], np.float32)


def side_by_side(cases):
    """One network, and so one C file, from (input shapes, function of tensors) pairs."""
    inputs, outputs = [], []
    for shapes, connect in cases:
        own = [nn.Input(shape) for shape in shapes]
        inputs += own
        outputs += listed(connect(own))
        outputs[-1].layer.name = f"case{len(outputs) - 1}"
    return shaken(nn.Graph(inputs, outputs, "numpy"))


def shaken(net):
    rng = np.random.default_rng(0)
    net.set_weights(
        [w + rng.uniform(-0.3, 0.3, w.shape) * (w.ndim == 1) for w in net.get_weights()]
    )
    return net


def chain(shape, *steps):
    def connect(inputs):
        (x,) = inputs
        for step in steps:
            x = step(x)
        return x

    return [shape], connect


def with_odd_values(x, share):
    """The first sample stays as it is."""
    rng = np.random.default_rng(1)
    for array in x:
        odd = rng.random(array[1:].shape) < share
        array[1:][odd] = rng.choice(ODD_VALUES, odd.sum())
    return x


@every_build
def test_every_layers_contract_case(compiler, tmp_path):
    net = side_by_side((case.inputs, case.connect) for case in test_contract.CASES.values())
    x = inputs_for(net, 3)
    for array in x:
        array[2].flat[array[2].size // 3] = np.nan
    check({"layers": (net, x)}, tmp_path, compiler)


@every_build
def test_functions_of_extreme_values(compiler, tmp_path):
    names = "ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU HardSwish HardSigmoid Sigmoid Tanh Softplus"
    steps = [getattr(nn, name)() for name in (*names.split(), "Softsign", "Asinh")]
    steps += [getattr(nn.math, name) for name in ("log", "sqrt", "abs", "erf", "square")]
    steps += [lambda x: nn.math.exp(x / 20), lambda x: x**-1.5, lambda x: nn.math.max(x, 1)]
    steps += [lambda x, f=f: f(x, x[:, ::-1]) for f in (nn.math.maximum, nn.math.minimum)]
    net = side_by_side([*(chain((3, 37), step) for step in steps), chain((37, 3), nn.Softmax())])
    x = with_odd_values(inputs_for(net, 4), 0.2)
    found, expected = c_programs.compared({"maps": (net, x)}, tmp_path, compiler)["maps"]
    for index, pair in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6, err_msg=f"output {index}")


def pooling_cases():
    windows = [
        {"kernel_size": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": 2, "ceil_mode": True},
        {"kernel_size": (3, 1), "stride": (4, 1), "padding": "same"},
        {"kernel_size": 2, "stride": 1, "dilation": 3, "padding": [(0, 2), (3, 1)]},
        {"kernel_size": (2, 3)},
        {"kernel_size": (7, 4)},
        {"kernel_size": (1, 5)},
    ]
    kinds = [(nn.MaxPool2D, {}), (nn.AvgPool2D, {}), (nn.AvgPool2D, {"count_include_pad": True})]
    for window, (kind, settings) in itertools.product(windows, kinds):
        yield chain((7, 11, 19), kind(**window, **settings))
        yield chain((7, 11, 3), nn.Conv2D(3, 1, groups=3), kind(**window, **settings), nn.ReLU())
    for window in windows:
        pool = nn.MaxPool2D(**window)
        yield chain((7, 11, 3), pool, nn.MaxUnpool2D(pool))
        yield chain((7, 11, 3), nn.LPPool2D(3, **window))
    yield chain((3, 5, 2), nn.AdaptiveAvgPool2D((7, 2)), nn.AdaptiveMaxPool2D((2, 9)))
    yield chain((4, 6, 8, 2), nn.Conv3D(5, 1), nn.MaxPool3D((1, 2, 2)), nn.AvgUnpool3D((2, 1, 3)))
    yield chain((23, 2), nn.Conv1D(5, 1), nn.Tanh(), nn.AvgPool1D(4), nn.GlobalMaxPool1D())


@every_build
def test_pooling_at_its_edges_and_with_odd_values(compiler, tmp_path):
    net = side_by_side(pooling_cases())
    x = with_odd_values(inputs_for(net, 5), 0.05)
    for array in x:
        array[3], array[4] = -np.inf, np.round(array[0])  # Nothing to beat; and ties.
    check({"pools": (net, x)}, tmp_path, compiler)


def random_window(rng, rank):
    kernel, stride, dilation = (tuple(rng.integers(1, top, rank).tolist()) for top in (5, 4, 3))
    return {"kernel_size": kernel, "stride": stride, "dilation": dilation}


def convolution_cases(count):
    """Between dense layers, the operand and the result lie in the arena and may overlap."""
    rng = np.random.default_rng(0)
    for index in range(count):
        rank, groups = int(rng.choice([1, 2, 2, 3])), int(rng.choice([1, 1, 2, 3, 21]))
        channels, filters = (groups * rng.integers(1, 2 if groups > 3 else 24, 2)).tolist()
        shape = (*rng.integers(7, {1: 90, 2: 20, 3: 9}[rank], rank).tolist(), 2)
        window = random_window(rng, rank)
        if index % 4 == 0 and rank < 3:
            middle = getattr(nn, f"ConvTranspose{rank}D")(
                filters, **window, groups=groups, padding=index % 3
            )
        else:
            padding = [
                tuple(pair) for pair in (rng.integers(0, 5, (rank, 2)) * (index % 3 > 0)).tolist()
            ]
            middle = getattr(nn, f"Conv{rank}D")(filters, **window, groups=groups, padding=padding)
        yield chain(shape, nn.Dense(channels), middle, nn.Dense(3))
    for filters in (48, 144, 150):  # Too large for the cache.
        yield chain((5, 7, 40), nn.Conv2D(filters, 3, padding=1), nn.MaxPool2D(2))
    add, relu = nn.Add, nn.ReLU
    yield chain(
        (9, 9, 2),
        nn.Dense(20),
        lambda x: relu()(add()([x, nn.Conv2D(20, 3, 1, 1)(x)])),
        nn.Dense(3),
    )
    yield chain((9, 2), nn.Dense(20), lambda x: (x + x) * x[:, :1], nn.BatchNorm(), nn.Dense(3))
    yield chain((3000, 3), nn.LayerNorm(), lambda x: nn.math.sum(x * x, 1))


@every_build
def test_convolutions_of_any_geometry(compiler, tmp_path):
    net = side_by_side(convolution_cases(40))
    check({"convs": (net, inputs_for(net, 1))}, tmp_path, compiler)


def test_random_graphs(tmp_path):
    nets = [random_networks.random_graph(seed).build("numpy") for seed in range(6)]
    assert {net.data_format for net in nets} == {"channels_last", "channels_first"}
    cases = {f"graph{index}": (net, inputs_for(net)) for index, net in enumerate(nets)}
    check(cases, tmp_path, BUILDS["narrow"])


def test_a_result_may_be_an_input_or_another_result(tmp_path):
    x, unread = nn.Input((4, 3)), nn.Input((2,))
    y = nn.Dense(5)(x)
    net = nn.Graph(
        [x, unread], [nn.Dropout(0.5)(x), y, nn.Flatten()(y), nn.ReLU()(y), unread * 2], "numpy"
    )
    check({"aliases": (net, inputs_for(net))}, tmp_path, BUILDS["narrow"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "level", ["-O1", "-O2", "-Os", "-O3 -march=native", "-O3 -DMINIDNN_PLAIN_C"]
)
@pytest.mark.parametrize("compiler", ["gcc -std=c99", "clang++ -xc++ -std=c++17"])
def test_optimised_builds(compiler, level, tmp_path):
    layers = side_by_side((case.inputs, case.connect) for case in test_contract.CASES.values())
    families = fast_paths.pooled, fast_paths.inverted, fast_paths.residual, fast_paths.grouped
    nets = {"layers": layers} | {f.__name__: fast_paths.build(f, 0, "numpy") for f in families}
    cases = {name: (net, inputs_for(net)) for name, net in nets.items()}
    check(cases, tmp_path, [*compiler.split(), *STRICT, *level.split()])
