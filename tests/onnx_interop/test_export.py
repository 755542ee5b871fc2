"""Exports, judged by ONNX Runtime and then imported again."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from layers.test_contract import CASES as CONTRACT
from support.onnx_cases import CASES, IMAGE, WINDOW_KINDS, WINDOW_SHAPES, build, windows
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

pytestmark = pytest.mark.ci
Image = pytest.importorskip("PIL.Image")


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


@pytest.mark.parametrize("name", [name for name, case in CONTRACT.items() if len(case.inputs) == 1])
def test_each_contract_case(name, path):
    """Every built-in layer has one. Those of several inputs are among the cases below."""
    check_both_ways(build(CONTRACT[name].inputs[0], lambda x: CONTRACT[name].connect([x])), path)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: kinds(build(*case))[-1])
def test_each_layer(case, data_format, path):
    check_both_ways(build(*case, data_format), path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(0.1, name="it"),
        lambda: nn.GroupNorm(2, 0.1, name="it"),
        lambda: nn.InstanceNorm(0.1, name="it"),
        lambda: nn.Resize(6, grid=[(-0.3, 1.7)], name="it"),
        lambda: nn.ConvTranspose1D(3, 3, 2, 1, name="it"),
        lambda: nn.RNN(3, name="it"),
        lambda: nn.GRU(3, True, name="it"),
        lambda: nn.LSTM(3, False, True, name="it"),
        lambda: nn.RNN(3, True, True, nonlinearity="relu", name="it"),
        lambda: lambda x: nn.Dense(2)(x) * [2.0, 3.0],
    ],
)
def test_a_layer_comes_back_as_itself(make, path):
    net = build((11, 4), make())
    again = check_both_ways(net, path)
    assert list(map(repr, again.layers)) == list(map(repr, net.layers))
    assert all(map(np.array_equal, again.get_weights(), net.get_weights()))


@pytest.mark.parametrize(
    ("layers", "opset"),
    [
        (lambda: [nn.Conv2D(2, 3), nn.GELU(), nn.AvgPool2D(2), nn.GroupNorm(2), nn.Resize(5)], 13),
        (lambda: [nn.Reshape((63, 4)), nn.LSTM(2), nn.L2Normalize(), nn.Dense(2)], 13),
        (lambda: [nn.HardSwish()], 14),
        (lambda: [pool := nn.MaxPool2D(2), nn.MaxUnpool2D(pool)], 16),
        (lambda: [nn.LayerNorm()], 17),
        (lambda: [nn.LPPool2D(2, 2, ceil_mode=True), nn.L2Normalize()], 18),
        (lambda: [nn.AvgPool2D(2, dilation=2)], 19),
    ],
)
def test_the_opset_is_the_lowest_that_has_the_nodes(layers, opset, path):
    check_both_ways(nn.Sequential(layers(), IMAGE, "numpy"), path)
    model = onnx.load(path)
    assert [item.version for item in model.opset_import] == [opset]
    if opset > 13:
        model.opset_import[0].version -= 1
        with pytest.raises(onnx.checker.ValidationError):
            onnx.checker.check_model(model)


@pytest.mark.parametrize("shape", WINDOW_SHAPES, ids=["1D", "2D", "3D"])
@pytest.mark.parametrize(("kind", "settings"), WINDOW_KINDS)
def test_every_kind_of_window(shape, kind, settings, path):
    net = windows(shape, kind, settings)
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
    net.metadata.update(pixel_range=[0, 1], credit="Weights by X", private="stays here")
    again = check_both_ways(net, path)
    assert operators(path).count("Transpose") == transposes
    assert sorted(map(repr, again.layers)) == sorted(map(repr, net.layers))
    assert all(map(np.array_equal, again.get_weights(), net.get_weights()))
    assert repr(again.get_layer("pool")) == repr(net.get_layer("pool"))
    assert isinstance(again.get_layer("first"), nn.Conv2D)
    assert again.class_names == net.class_names
    assert again.metadata == {"pixel_range": [0, 1], "credit": "Weights by X"}
    assert json.loads(notes(path)["class_names"]) == net.class_names


@pytest.mark.parametrize(
    "between",
    [
        nn.Flatten,
        lambda: nn.Permute((1,)),
        lambda: nn.Rescale(2),
        lambda: nn.GaussianNoise(1),
        nn.GELU,
    ],
)
def test_features_keep_their_places_between_flatten_and_dense(between, path):
    layers = [nn.Conv2D(3, 2), nn.Flatten(), between(), nn.Dense(2)]
    check_both_ways(nn.Sequential(layers, IMAGE, "numpy"), path)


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


@pytest.mark.parametrize("name", ["m.tflite", "m.mlmodel", "m.H5", "m.pt", "m.js", "m.mdnn"])
def test_another_formats_extension_is_refused(name, tmp_path):
    with pytest.raises(nn.MinidnnError, match=r"would be ONNX: end the name in \.onnx"):
        nn.to_onnx(classifier((9, 8, 3)), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model", "model.v2", "model.pb", "model.pt.onnx"])
def test_names_that_promise_no_other_format(name, tmp_path):
    check_both_ways(classifier((9, 8, 3)), tmp_path / name)


def notes(path):
    return {note.key: note.value for note in onnx.load(path).metadata_props}


@pytest.mark.parametrize("channels", [1, 3])
def test_the_manuals_snippet_prepares_images_as_classify_does(channels, path):
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    (snippet,) = (block for block in page.split("```") if "def prepared(" in block)
    manual = {}
    exec(snippet.removeprefix("python"), manual)
    nn.to_onnx(classifier((9, 12, channels)), path)
    rule = json.loads(notes(path)["preprocessing"])
    noise = np.random.default_rng(0).integers(0, 256, (203, 411, 4), np.uint8)
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    for name, mode, options in [
        ("large.jpg", "RGB", {}),
        ("turned.jpg", "RGB", {"exif": on_its_side}),
        ("grey.jpg", "L", {}),
        ("clear.png", "RGBA", {}),
        ("clear-grey.png", "LA", {}),
        ("palette.gif", "P", {}),
    ]:
        file = path.with_name(name)
        Image.fromarray(noise).convert(mode).save(file, **options)
        expected = nn.data.read_image(file, size=(9, 12), channels=channels)
        np.testing.assert_array_equal(manual["prepared"](file, rule), expected, name)


def test_the_rule_follows_how_the_training_images_were_read(path):
    net = classifier((9, 8, 1))
    net.metadata["image_reading"] = {"depth": 12, "ground": "auto"}
    nn.to_onnx(net, path)
    description = json.loads(notes(path)["preprocessing"])["description"]
    assert "go over black" in description
    assert "own values" in description


def test_only_networks_that_take_images_have_a_rule_for_them(path):
    no_pixels = classifier((9, 8, 3))
    no_pixels.metadata["pixel_range"] = None
    for net in (no_pixels, classifier((9, 8, 5)), nn.Sequential([nn.Dense(2)], (3,), "numpy")):
        nn.to_onnx(net, path)
        assert "preprocessing" not in notes(path)


def test_onnx_is_a_lazy_extra():
    code = (
        "import sys, minidnn; assert 'onnx' not in sys.modules; "
        "sys.modules['onnx'] = None; minidnn.from_onnx('model.onnx')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "from_onnx needs the 'onnx' extra" in result.stderr
