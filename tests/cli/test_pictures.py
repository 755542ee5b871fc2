import csv
import io
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from support.data_files import noise

import minidnn as nn
from minidnn.plot.inside import class_heat

pytestmark = pytest.mark.ci
matplotlib = pytest.importorskip("matplotlib")

# Each would be markup to matplotlib, Graphviz or a spreadsheet.
NAMES = ["$5 or $^", "_hidden", '=1+"1"', "a\\N&lt;b"]


def drawn_text(figure):
    """The strings in the rendered picture. A formula would not come out whole."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return svg_text(svg.getvalue())


def svg_text(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_grad_cam_is_the_class_activation_map(data_format):
    stack = [nn.Conv2D(5, 3, padding="same"), nn.ReLU(), nn.GlobalAvgPool2D(), nn.Dense(3)]
    x = np.random.default_rng(0).normal(size=(2, 6, 7, 1)).astype(np.float32)
    net = nn.Sequential([*stack, nn.Softmax()], (6, 7, 1))
    maps, kernel = nn.Graph(net.input, stack[1].output).predict(x), stack[3].get_weights()[0]
    leads = maps @ (kernel - kernel.mean(axis=1, keepdims=True)) / (6 * 7)
    if data_format == "channels_first":
        net, x = nn.Sequential([net], (1, 6, 7), data_format=data_format), np.moveaxis(x, 3, 1)
    expected = np.maximum([leads[0, ..., 2], leads[1, ..., 0]], 0)
    np.testing.assert_allclose(class_heat(net, x, np.array([2, 0])), expected, atol=1e-6)
    net.class_names = NAMES[:3]
    assert len([text for text in drawn_text(nn.plot.grad_cam(net, x)) if "%" in text]) == 2


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def network(shape=(8, 8, 3), **options):
    layers = [nn.Conv2D(4, 3, name=NAMES[0]), nn.ReLU(), nn.Conv2D(5, 3, name=NAMES[1])]
    net = nn.Sequential([*layers, nn.Flatten(), nn.Dense(4)], shape, "numpy", **options)
    net.class_names = NAMES
    return net


def test_train_writes_a_report(cli, folder):
    images = folder("images", dict.fromkeys(NAMES, 10))
    result = cli.json("train", images, "--epochs", 2, "--lr", 1e-6, "--report", "out/report")
    os.chdir("out/report")
    pictures = [
        "confusion-matrix",
        "feature-maps",
        "filters",
        "grad-cam",
        "learning-curves",
        "worst-mistakes",
    ]
    assert sorted(name[:-4] for name in os.listdir() if name.endswith(".png")) == pictures
    for name in pictures:
        with Image.open(f"{name}.png") as picture:
            assert np.asarray(picture.convert("L")).std() > 10
    assert os.path.getsize("graph.dot")

    header, *rows = read_csv("confusion-matrix.csv")
    assert header[1:] == [row[0] for row in rows] == ["$5 or $^", '\'=1+"1"', "_hidden", NAMES[3]]
    assert [[int(cell) for cell in row[1:]] for row in rows] == result["confusion"]
    assert [float(row[1]) for row in read_csv("history.csv")[1:]] == result["history"]["loss"]
    mistakes = read_csv("mistakes.csv")[1:]
    assert len(mistakes) == round(8 * (1 - result["accuracy"])) > 0
    assert all(row[0].startswith(f"{row[1]}/") and row[1] != row[2] for row in mistakes)


def test_a_report_folder_is_checked_before_training(cli, data):
    assert "expected a folder" in cli.refusal("train", data, "--report", "data.npz/report")


def test_learning_curves_pair_each_value_with_its_validation():
    history = {"loss": [3, 2], "$a$_mae": [5, 4], "val_loss": [7, 6]}
    figure = nn.plot.learning_curves(history)
    curves = [[list(line.get_ydata()) for line in axes.lines] for axes in figure.axes]
    assert curves == [[[3, 2], [7, 6]], [[5, 4]]]
    assert "$a$_mae" in drawn_text(figure)


def test_the_confusion_matrix_has_a_row_for_each_true_class():
    counts = np.diag([30, 2, 0, 1])
    counts[0, 3] = 10
    figure = nn.plot.confusion_matrix(counts, NAMES)
    axes = figure.axes[0]
    assert axes.images[0].get_array()[0].tolist() == [0.75, 0, 0, 0.25]
    assert {text.get_text(): text.get_position() for text in axes.texts}["10"] == (3, 0)
    shown = drawn_text(figure)
    assert [shown.count(name) for name in NAMES] == [2] * 4


def test_the_worst_mistakes_are_the_most_confident():
    net = nn.Sequential([nn.Rescale(0.02), nn.Flatten()], (2, 2, 1), "numpy")
    net.class_names = NAMES
    x = (np.eye(4)[[0, 1, 2, 3]] * [[100], [250], [200], [50]]).astype(np.uint8).reshape(4, 2, 2, 1)
    figure = nn.plot.worst_mistakes(net, x, [1, 1, 0, 0], count=2)
    shown = [axes.images[0].get_array() * 255 for axes in figure.axes]
    np.testing.assert_allclose(shown, x[[2, 0], ..., 0])
    assert f"is {NAMES[0]}" in drawn_text(figure)
    assert "No mistakes in 4 images" in drawn_text(nn.plot.worst_mistakes(net, x, range(4)))


def test_filters_show_the_kernels():
    net = network()
    figure = nn.plot.filters(net)
    kernel = net.get_weights()[0][..., 0]
    tile = figure.axes[0].images[0].get_array()[:18:6, :18:6]
    np.testing.assert_allclose(tile, 0.5 + kernel / np.abs(kernel).max() / 2, atol=1e-6)
    assert f"4 filters of {NAMES[0]}" in drawn_text(figure)
    assert f"5 filters of {NAMES[1]}" in drawn_text(nn.plot.filters(net, layer=NAMES[1]))


@pytest.mark.parametrize("layout", [{}, {"shape": (3, 8, 8), "data_format": "channels_first"}])
def test_feature_maps_show_the_activations(layout):
    net, image = network(**layout), noise(8, 8, 3)
    kernel = net.get_weights()[0][..., 0]
    expected = np.array(
        [[max((image[r : r + 3, c : c + 3] * kernel).sum(), 0) for c in range(6)] for r in range(6)]
    )
    figure = nn.plot.feature_maps(net, image)
    tile = figure.axes[1].images[0].get_array()[:48:8, :48:8]
    np.testing.assert_allclose(tile, (expected - expected.min()) / np.ptp(expected), atol=1e-5)
    assert f"{NAMES[1]}: 5 maps of 4×4" in drawn_text(figure)
    assert len(nn.plot.feature_maps(net, image, layer="relu").axes) == 2


def test_dot_joins_the_layers_and_keeps_names_plain():
    image = nn.Input((4, 4, 2))
    branches = [nn.ReLU(name=name)(image) for name in NAMES]
    dot = nn.plot.to_dot(nn.Graph(image, nn.Concat()(branches), "numpy"))
    edges = set(re.findall(r"(\w+) -> (\w+)", dot))
    inner = [f"n{index}" for index in range(1, 5)]
    assert edges == {("n0", n) for n in inner} | {(n, "n5") for n in inner} | {("n5", "output0")}
    assert r'label="=1+\"1\"\nReLU"' in dot
    assert r'label="a\\N&amp;lt;b\nReLU"' in dot
    if shutil.which("dot"):
        svg = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
        assert set(NAMES) <= set(svg_text(svg.stdout))


def test_bad_requests_are_refused():
    net, dense = network(), nn.Sequential([nn.Flatten()], (2, 2, 1), "numpy")
    for draw, cause in (
        (lambda: nn.plot.learning_curves({"loss": []}), "no epochs"),
        (lambda: nn.plot.confusion_matrix(np.eye(3), NAMES), r"shape \(4, 4\)"),
        (lambda: nn.plot.worst_mistakes(net, noise(2, 8, 8, 3), [0, 4]), "from 0 to 3"),
        (lambda: nn.plot.filters(dense), "no Conv2D"),
        (lambda: nn.plot.filters(net, layer="relu"), "expected a Conv2D"),
        (lambda: nn.plot.filters(net, layer=dense.layers[0]), "of this network"),
        (lambda: nn.plot.feature_maps(net, noise(2, 8, 8, 3)), "one image"),
        (lambda: nn.plot.feature_maps(net, noise(8, 8, 3), layer="dense"), "no maps"),
    ):
        with pytest.raises(nn.MinidnnError, match=cause):
            draw()


def test_matplotlib_is_imported_late_and_pyplot_never():
    script = (
        "import sys, minidnn; assert 'matplotlib' not in sys.modules\n"
        "minidnn.plot.confusion_matrix([[1]]).savefig(sys.stdout.buffer)\n"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120, check=True)


def test_reports_and_models_among_the_photos_are_not_read_as_data(cli, folder):
    photos = folder("photos", {"cat": 5, "dog": 5})
    before = nn.data.load(photos)
    report = photos / "report"
    cli.ok("train", photos, "--epochs", 1, "--out", photos / "cat/m.mdnn", "--report", report)
    for place in (report, photos / "second", photos / "dog", photos):
        if place != report:
            shutil.copytree(report, place, dirs_exist_ok=True)
        after = nn.data.load(photos)
        assert (after.class_names, after.paths) == (["cat", "dog"], before.paths)

    shutil.copy(report / "filters.png", photos / "cat")  # A name alone does not make a report.
    assert "cat/filters.png" in nn.data.load(photos).paths
