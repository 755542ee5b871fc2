"""Exports, judged by ONNX Runtime and then imported again."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from support.onnx_models import (
    assert_same,
    kinds,
    normal,
    onnx,
    operators,
    predict,
    random_inputs,
    run_onnx,
    shake_weights,
)
from support.random_networks import random_graph, random_sequential

import minidnn as nn
from minidnn.graph.layer import LAYERS

pytestmark = pytest.mark.ci

SHAPES = {1: (11, 4), 2: (9, 7, 4), 3: (5, 6, 7, 2)}
IMAGE = SHAPES[2]


def layer(name, *args, **kwargs):
    return lambda x: getattr(nn, name)(*args, **kwargs)(x)


def unpooled(rank, pool):
    def apply(x):
        pooled = pool(x)
        return getattr(nn, f"MaxUnpool{rank}D")(pooled.layer)(nn.Tanh()(pooled))

    return apply


def ranked_cases(rank):
    def of(kind, *args, **kwargs):
        return layer(f"{kind}{rank}D", *args, **kwargs)

    yield from (
        of("Conv", 6, 3, stride=2, padding="same", groups=2),
        of("Conv", 3, 2, padding=[(3, 0)] * rank, dilation=2, use_bias=False),
        of("MaxPool", 3, 2, 1, ceil_mode=True),
        of("AvgPool", 3, 2, 1, ceil_mode=True, count_include_pad=True),
        of("LPPool", 2, 2, ceil_mode=True),
        of("LPPool", 2.5, 3, 2, 1),
        of("LPPool", 1, 2, signed=True),
        of("AdaptiveMaxPool", 3),
        of("AdaptiveAvgPool", 4),
        of("AdaptiveAvgPool", 1),
        of("AdaptiveAvgPool", 12),
        of("GlobalMaxPool"),
        of("GlobalAvgPool"),
        of("AvgUnpool", 3),
        of("AvgUnpool", 3, 2),
        of("AvgUnpool", 1, 2),
        unpooled(rank, of("MaxPool", 2)),
        unpooled(rank, of("MaxPool", 3, 1, 1)),
        unpooled(rank, of("AdaptiveMaxPool", 3)),
        unpooled(rank, of("GlobalMaxPool")),
        layer("LocalResponseNorm", 3, alpha=0.5, k=2),
        layer("LocalResponseNorm", 4, alpha=0.5, beta=0.6),
        layer("BatchNorm", eps=0.1),
        layer("Dense", 3),
        layer("Softmax"),
    )
    if rank > 1:
        yield from (of("FractionalMaxPool", 3), of("FractionalMaxPool", 3, 2, random_u=0.9))


PLAIN = ["ReLU", "ReLU6", "SELU", "GELU", "SiLU", "HardSwish", "HardSigmoid", "Sigmoid", "Tanh"]
PLAIN += ["ScaledTanh", "Softplus", "Softsign", "Asinh", "L2Normalize", "ChannelScale", "Flatten"]
IMAGE_CASES = [
    *map(layer, PLAIN),
    layer("LeakyReLU", 0.3),
    layer("ELU", 0.7),
    layer("Power", 3),
    layer("Dropout", 0.3),
    layer("RandomFlip"),
    layer("RandomShift", 2),
    layer("Rescale", 0.5, -1),
    layer("Rescale", [1, 2, 3, 4], [0, 1, 0, -1]),
    layer("Reshape", (3, -1, 2)),
    layer("Permute", (3, 1, 2)),
    layer("Permute", (2, 1, 3)),
    layer("ZeroPad2D", ((1, 2), (0, 3))),
    layer("Upsample2D", (2, 3)),
    layer("Slice", 1, -1),
    layer("Slice", -4, None, axis=1),
    layer("Conv2D", 3, 3, connection_table=np.eye(4, 3, dtype=bool)),
    layer("ConvTranspose2D", 3, 3, 2, 1, (1, 0)),
    layer("ConvTranspose2D", 6, (2, 3), (3, 2), "same", groups=2),
    layer("ConvTranspose2D", 2, 2, padding=((0, 3), (1, 0)), dilation=2, use_bias=False),
    lambda x: nn.Add()([x, nn.Conv2D(4, 1)(x), nn.Conv2D(1, 1)(x)]),
    lambda x: nn.Multiply()([nn.GlobalAvgPool2D()(x), nn.Conv2D(4, 1)(x)]),
    lambda x: nn.Multiply()([nn.Reshape((7, 36))(x), nn.Reshape((1, 7, 36))(x)]),
    lambda x: nn.Concat()([x, nn.Conv2D(2, 1)(x)]),
    lambda x: nn.Concat(axis=2)([nn.MaxPool2D((1, 2))(x), x]),
]
CASES = [(SHAPES[rank], case) for rank in SHAPES for case in ranked_cases(rank)]
CASES += [(IMAGE, case) for case in IMAGE_CASES]


def build(shape, apply, data_format="channels_last", backend="numpy"):
    start = nn.Input(shape if data_format == "channels_last" else (shape[-1], *shape[:-1]))
    return shake_weights(nn.Graph(start, apply(start), backend, data_format=data_format))


def check_both_ways(net, path, batch=3):
    nn.to_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)
    inputs = [3 * x for x in random_inputs(net, batch)]
    expected = predict(net, *inputs)
    assert_same(run_onnx(path, *inputs), expected)
    again = nn.from_onnx(path, net.backend)
    assert again.data_format == net.data_format
    assert_same(predict(again, *inputs), expected)
    return again


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_the_cases_cover_every_built_in_layer():
    """ONNX can express them all, so a new layer needs an exporter and a case."""
    covered = {kind for case in CASES for kind in kinds(build(*case))}
    built_in = {name for name, cls in LAYERS.items() if cls.__module__.startswith("minidnn.")}
    assert covered == built_in


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: kinds(build(*case))[-1])
def test_each_layer(case, data_format, path):
    check_both_ways(build(*case, data_format), path)


def window_grid():
    paddings = [0, 1, [(0, 2)], [(3, 1)], "same"]
    for kernel, stride, dilation, padding, ceil_mode in itertools.product(
        (1, 2, 3), (1, 2, 4), (1, 2), paddings, (False, True)
    ):
        yield {
            "kernel_size": kernel,
            "stride": stride,
            "dilation": dilation,
            "padding": padding,
            "ceil_mode": ceil_mode,
        }


@pytest.mark.parametrize("shape", [(6, 2), (7, 6, 2), (5, 7, 6, 1)], ids=["1D", "2D", "3D"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Max", {}), ("Avg", {}), ("Avg", {"count_include_pad": True}), ("LP", {"p": 3})],
)
def test_every_kind_of_window(shape, kind, settings, path):
    rank, start, outputs = len(shape) - 1, nn.Input(shape), []
    for window in window_grid():
        if isinstance(window["padding"], list):
            window["padding"] = window["padding"] * rank
        y = getattr(nn, f"{kind}Pool{rank}D")(**window, **settings)(start)
        try:
            outputs += [y] if y.shape else []
        except nn.ShapeError:
            continue  # A window that sees only padding.
    assert len(outputs) > 100
    net = nn.Graph(start, outputs, "numpy")
    nn.to_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)
    x = normal(2, *shape) - 1
    assert_same(run_onnx(path, x), predict(net, x))


@pytest.mark.parametrize(
    ("p", "values", "norm"),
    [(8, [1e-6, 2e-6], 2.00097e-6), (17, [255, 200], 255.239), (5, [0, 0], 0)],
)
def test_large_powers_neither_overflow_nor_vanish(p, values, norm, path):
    nn.to_onnx(nn.Sequential([nn.LPPool1D(p, 2)], (2, 1), "numpy"), path)
    (y,) = run_onnx(path, np.float32(values).reshape(1, 2, 1))
    assert y.item() == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("draw", [random_sequential, random_graph])
def test_random_networks(draw, seeds, backend, path):
    for seed in seeds:
        print(plan := draw(seed))
        check_both_ways(shake_weights(plan.build(backend)), path)


def classifier(shape, **options):
    layers = [nn.Rescale(0.5), nn.Conv2D(4, 3, name="first"), nn.BatchNorm(0.2), nn.ReLU()]
    layers += [nn.FractionalMaxPool2D(4, name="pool"), nn.Flatten(), nn.Dropout(0.3), nn.Dense(3)]
    return shake_weights(nn.Sequential(layers, shape, "numpy", **options))


@pytest.mark.parametrize(
    ("shape", "data_format", "transposes"),
    [
        ((9, 8, 3), "channels_last", 1),
        ((9, 8, 1), "channels_last", 0),
        ((3, 9, 8), "channels_first", 0),
    ],
)
def test_a_classifier_comes_back_as_it_was(shape, data_format, transposes, path):
    net = classifier(shape, data_format=data_format)
    net.class_names = ["Äpfel", 'a "pear"', "3"]
    net.metadata.update(pixel_range=[0, 1], private="stays here")
    again = check_both_ways(net, path)
    assert operators(path).count("Transpose") == transposes
    assert sorted(map(repr, again.layers)) == sorted(map(repr, net.layers))
    assert all(map(np.array_equal, again.get_weights(), net.get_weights()))
    assert repr(again.get_layer("pool")) == repr(net.get_layer("pool"))
    assert isinstance(again.get_layer("first"), nn.Conv2D)
    assert (again.class_names, again.metadata) == (net.class_names, {"pixel_range": [0, 1]})
    notes = {note.key: note.value for note in onnx.load(path).metadata_props}
    assert json.loads(notes["class_names"]) == net.class_names


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_the_batch_size_is_free(batch, path):
    check_both_ways(classifier((9, 8, 1)), path, batch)


def test_an_edited_graph_outranks_the_record_of_its_layer(path):
    nn.to_onnx(nn.Sequential([nn.Rescale(2.0)], (3,), "numpy"), path)
    model = onnx.load(path)
    (scale,) = model.graph.initializer
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(5), scale.name))
    onnx.save(model, path)
    assert nn.from_onnx(path, "numpy").predict([[1, 2, 3]]).tolist() == [[5, 10, 15]]


def test_shared_layers_stay_shared_and_odd_outputs_work(path):
    a, b, conv = nn.Input(IMAGE), nn.Input(IMAGE), nn.Conv2D(4, 3, name="input_0")
    flat = nn.Flatten()(conv(a))
    outputs = [flat, nn.Dense(2)(flat), flat, conv(b), b]
    net = shake_weights(nn.Graph([a, b], outputs, "numpy"))
    assert kinds(check_both_ways(net, path)).count("Conv2D") == 1


def test_a_float64_network_is_written_in_float32(path):
    net = classifier((9, 8, 3), dtype="float64")
    nn.to_onnx(net, path)
    x = normal(2, 9, 8, 3)
    assert_same(run_onnx(path, x), net.predict(x))


def softmax(z, axis):
    return np.exp(z) / np.exp(z).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("ending", "loss", "expected"),
    [
        (lambda: [nn.Conv2D(3, 1)], None, lambda z: softmax(z, 1)),
        (lambda: [nn.Conv2D(1, 1)], None, lambda z: 1 / (1 + np.exp(-z))),
        (lambda: [nn.Conv2D(3, 1)], nn.SigmoidCrossEntropy(), lambda z: 1 / (1 + np.exp(-z))),
        (lambda: [nn.Conv2D(3, 1), nn.Softmax()], None, lambda p: p),
        (lambda: [nn.Conv2D(3, 1), nn.Sigmoid(), nn.Flatten()], None, lambda p: p),
    ],
)
def test_probabilities(ending, loss, expected, path):
    net = nn.Sequential(ending(), (2, 4, 5), "numpy", data_format="channels_first")
    if loss:
        net.compile("sgd", loss)
    nn.to_onnx(net, path, probabilities=True)
    x = normal(2, 2, 4, 5)
    assert_same(run_onnx(path, x), expected(net.predict(x)))


def test_custom_layers_are_all_named_and_the_old_file_stays(path):
    class Twice(nn.CustomLayer):
        def forward(self, x):
            return 2 * x, None

    path.write_bytes(b"old")
    net = nn.Sequential([Twice(name="a"), nn.ReLU(), Twice(name="b")], (3,), "numpy")
    with pytest.raises(
        nn.ModelFileError, match="cannot express these layers: Twice 'a', Twice 'b'"
    ):
        nn.to_onnx(net, path)
    assert path.read_bytes() == b"old"


def test_a_subclass_is_written_as_its_base(path):
    class Halve(nn.AvgPool2D):
        def __init__(self):
            super().__init__(2)

    check_both_ways(build(IMAGE, Halve()), path)


def test_bad_arguments(path):
    net = classifier((9, 8, 3))
    with pytest.raises(nn.ModelFileError, match="nowhere"):
        nn.to_onnx(net, path.parent / "nowhere" / "model.onnx")
    with pytest.raises(nn.MinidnnError, match="expected a network"):
        nn.to_onnx(path, net)
    with pytest.raises(nn.MinidnnError, match="True or False"):
        nn.to_onnx(net, path, probabilities="yes")


def test_onnx_is_a_lazy_extra():
    code = (
        "import sys, minidnn; assert 'onnx' not in sys.modules; "
        "sys.modules['onnx'] = None; minidnn.from_onnx('model.onnx')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "from_onnx needs the 'onnx' extra" in result.stderr
