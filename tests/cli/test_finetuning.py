import signal
from pathlib import Path

import numpy as np
import pytest

import minidnn as nn
from minidnn.recipes import finetuning, runs
from minidnn.recipes.classifier import plan
from minidnn.recipes.phases import Score
from minidnn.recipes.wording import Voice

STILL = ("--epochs", 1, "--lr", 1e-12, "--freeze")


def features(net, x):
    return nn.Graph(net.input, net.layers[-1].input).predict(x)


@pytest.fixture
def base(cli, folder):
    cli.ok("train", folder("old", {"a": 10, "b": 10}), "--epochs", 4, "--out", "base.mdnn")
    return nn.load("base.mdnn")


@pytest.fixture
def foreign(cli):
    """foreign.onnx as PyTorch would write it, and the runtime's session for its features."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    rng, make = np.random.default_rng(0), onnx.helper
    weights = [
        onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype(np.float32), name)
        for name, shape in (("kernel", (16, 3, 3, 3)), ("matrix", (7, 16)))
    ]
    nodes = [
        make.make_node("Conv", ["x", "kernel"], ["maps"]),
        make.make_node("Relu", ["maps"], ["active"]),
        make.make_node("GlobalAveragePool", ["active"], ["pooled"]),
        make.make_node("Flatten", ["pooled"], ["features"]),
        make.make_node("Gemm", ["features", "matrix"], ["logits"], transB=1),
        make.make_node("Softmax", ["logits"], ["y"]),
    ]

    def model(output, width, size):
        ends = ("x", ["n", 3, *size]), (output, ["n", width])
        x, y = (make.make_tensor_value_info(name, 1, shape) for name, shape in ends)
        graph = make.make_graph(nodes, "foreign", [x], [y], weights)
        return make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)

    onnx.save(model("y", 7, [8, 8]), "foreign.onnx")
    onnx.save(model("y", 7, ["h", "w"]), "any-size.onnx")
    return runtime.InferenceSession(model("features", 16, ["h", "w"]).SerializeToString())


def test_new_classes_get_a_new_head_on_the_old_features(cli, base, data):
    saved = Path("base.mdnn").read_bytes()
    result = cli.json("train", data, "--model", "base.mdnn", "--freeze", "--epochs", 5)
    tuned, x = nn.load("model.mdnn"), nn.data.load(data).x
    assert (tuned.class_names, result["accuracy"]) == (["0", "1", "2"], 1)
    np.testing.assert_array_equal(features(tuned, x), features(base, x))

    assert Path("base.mdnn").read_bytes() == saved


def small_base(*tail):
    """Random, and too narrow to tell stripes apart until its filters have learnt."""
    stack = [nn.Rescale(1 / 255), nn.Conv2D(2, 3), nn.Tanh(), *tail]
    nn.Sequential(stack, (8, 8, 1)).save("small.mdnn")
    return nn.load("small.mdnn")


def test_all_layers_are_kept_if_they_win(cli, data):
    base = small_base(nn.GlobalAvgPool2D(), nn.Dense(7))
    words = "train", data, "--model", "small.mdnn"
    frozen = cli.json(*words, "--freeze", "--out", "frozen.mdnn")
    thawed = cli.json(*words, "--lr", 0.05, "--epochs", 40, "--out", "thawed.mdnn")
    assert thawed["accuracy"] > frozen["accuracy"]
    assert (nn.load("thawed.mdnn").get_weights()[0] != base.get_weights()[0]).any()


def test_a_ruinous_rate_leaves_the_first_phase(cli, base, data):
    words = "train", data, "--model", "base.mdnn"
    cli.ok(*words, "--freeze", "--out", "frozen.mdnn")
    assert "keeping the last alone" in cli.ok(*words, "--lr", 30, "--epochs", 1).err
    ruined, frozen = nn.load("model.mdnn"), nn.load("frozen.mdnn")
    np.testing.assert_equal(ruined.get_weights(), frozen.get_weights())
    assert "only the first phase was kept" in cli.ok("info", "model.mdnn").out


def test_a_convolution_that_classifies_is_replaced(cli, data):
    small_base(nn.Conv2D(32, 3), nn.ReLU(), nn.Conv2D(2, 1), nn.GlobalAvgPool2D(), nn.Softmax())
    cli.ok("train", data, "--model", "small.mdnn", *STILL)
    assert nn.load("model.mdnn").layers[-1].input.shape == (32,)


def test_a_convolution_for_the_same_classes_is_the_start(cli, data):
    base = small_base(nn.Conv2D(3, 1), nn.GlobalAvgPool2D())
    base.class_names = ["0", "1", "2"]
    base.save("small.mdnn")
    cli.ok("train", data, "--model", "small.mdnn", *STILL)
    x = nn.data.load(data).x
    np.testing.assert_allclose(nn.load("model.mdnn").predict(x), base.predict(x), atol=1e-5)


def test_the_last_two_stages_are_read(cli, data):
    small_base(nn.MaxPool2D(2), nn.Conv2D(5, 2), nn.ReLU(), nn.GlobalAvgPool2D(), nn.Dense(7))
    cli.ok("train", data, "--model", "small.mdnn", "--augment", *STILL)
    assert nn.load("model.mdnn").layers[-1].input.shape == (2 + 5,)


@pytest.mark.ci
def test_the_last_layer_is_logistic_regression(cli, stripes):
    linear_model = pytest.importorskip("sklearn.linear_model")
    base = small_base(nn.Conv2D(6, 3), nn.ReLU(), nn.GlobalAvgPool2D(), nn.Dense(7))
    x, y = stripes([60, 60, 60, 60])
    found = nn.Classifier("small.mdnn", freeze=True, epochs=300).fit(x, y).predict_proba(x)
    values = features(base, x[..., None])
    variance = values.var(axis=0)
    standard = (values - values.mean(axis=0)) / np.sqrt(6 * (variance + variance.mean()) / 2)
    expected = linear_model.LogisticRegression(C=30).fit(standard, y).predict_proba(standard)
    assert np.abs(found - expected).mean() < 0.02


@pytest.mark.ci
@pytest.mark.parametrize(("flag", "fits"), [("--freeze", 1), ("--unfreeze", 2), ("--unfreeze", 3)])
def test_either_phase_resumes_to_the_same_bytes(cli, data, monkeypatch, flag, fits):
    small_base(nn.GlobalAvgPool2D(), nn.Dense(7))
    words = "train", data, "--model", "small.mdnn", flag, "--epochs", 4, "--augment"
    cli.ok(*words, "--out", "whole.mdnn")
    fit, calls = nn.Network.fit, []

    class Interrupt(nn.Callback):
        def on_epoch_begin(self, epoch, logs):
            if epoch == 2:
                signal.raise_signal(signal.SIGINT)

    def interrupted(net, *arguments, callbacks, **options):
        calls.append(net)
        more = [Interrupt()] if len(calls) == fits else []
        return fit(net, *arguments, callbacks=[*callbacks, *more], **options)

    monkeypatch.setattr(nn.Network, "fit", interrupted)
    assert cli(*words).status == 130
    Path("small.mdnn").unlink()
    cli.ok("train", data, "--resume")
    assert Path("model.mdnn").read_bytes() == Path("whole.mdnn").read_bytes()


def test_the_same_classes_keep_their_head_in_any_order(cli, base):
    base.class_names = ["b", "a"]
    base.save("swapped.mdnn")
    cli.ok("train", "old", "--model", "swapped.mdnn", *STILL)
    x = nn.data.load("old").x
    np.testing.assert_allclose(
        nn.load("model.mdnn").predict(x), base.predict(x)[:, ::-1], atol=1e-5
    )


def test_another_size_gets_a_new_head_even_for_the_same_classes(cli, base):
    assert (
        "new last layer" in cli.ok("train", "old", "--model", "base.mdnn", "--size", 12, *STILL).err
    )
    x = nn.data.load("old", size=12).x
    trunk = nn.Graph(base.input, base.layers[-1].input).with_input_shape((12, 12, 1))
    np.testing.assert_allclose(features(nn.load("model.mdnn"), x), trunk.predict(x), atol=1e-5)


def test_images_that_the_base_learnt_are_not_held_out(cli, base, folder):
    folder("old", {"a": 5, "b": 5, "c": 10}, seed=1)
    assert cli.json("train", "old", "--model", "base.mdnn", "--seed", 9, *STILL)["samples"] == 8
    before, after = base.metadata["run"], nn.load("model.mdnn").metadata["run"]
    assert after["held_out"].startswith(before["held_out"])
    assert after["trained"].startswith(before["trained"])


def test_data_on_another_scale_is_brought_to_the_base(cli, base, stripes):
    x, y = stripes([10, 10])
    np.savez("floats.npz", x=x / 255, y=y)
    cli.ok("train", "floats.npz", "--model", "base.mdnn", *STILL)
    found = features(nn.load("model.mdnn"), x[..., None] / 255)
    np.testing.assert_allclose(found, features(base, x[..., None]), atol=1e-4)


@pytest.mark.ci
@pytest.mark.parametrize(
    ("words", "mean", "std"),
    [
        (
            ["foreign.onnx", "--mean", "0.4,0.5,0.6", "--std", 0.2, 0.3, 0.4],
            [0.4, 0.5, 0.6],
            [0.2, 0.3, 0.4],
        ),
        (["foreign.onnx", "--std", 0.5, "--size", "10x12"], 0, 0.5),
        (["any-size.onnx", "--size", "10x12"], 0, 1),
        (["foreign.onnx", "--mean", 102, "--std", 51], 0.4, 0.2),
    ],
)
def test_an_onnx_model_keeps_its_normalisation(cli, foreign, data, words, mean, std):
    cli.ok("train", data, "--model", *words, *STILL)
    tuned = nn.load("model.mdnn")
    x = np.random.default_rng(0).integers(0, 256, (4, *tuned.input_shape), np.uint8)
    normalised = ((x / 255 - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)
    (expected,) = foreign.run(None, {"x": normalised})
    np.testing.assert_allclose(features(tuned, x), expected, atol=1e-4)


@pytest.mark.ci
def test_our_own_export_is_not_scaled_twice(cli, base):
    pytest.importorskip("onnx")
    cli.ok("export", "base.mdnn", "base.onnx")
    cli.ok("train", "old", "--model", "base.onnx", *STILL)
    x = nn.data.load("old").x
    np.testing.assert_allclose(nn.load("model.mdnn").predict(x), base.predict(x), atol=1e-4)


@pytest.mark.ci
def test_an_onnx_model_without_scaling_is_warned_of(cli, base, foreign, data):
    cli.ok("export", "base.mdnn", "base.onnx")
    assert "no scaling" in cli.ok("predict", "foreign.onnx", "old").err
    assert "no scaling" in cli.ok("evaluate", "foreign.onnx", data).err
    assert "no scaling" not in cli.ok("predict", "base.onnx", "old").err
    assert "fixed sizes" in cli.refusal("predict", "any-size.onnx", "old")


@pytest.mark.ci
def test_mistakes(cli, base, foreign, data):
    for words, cause in (
        (["base.mdnn", "--mean", 0.5], "its own scaling"),
        (["foreign.onnx", "--mean", "0.5,0.5"], "3 channels"),
        (["foreign.onnx", "--std", 0], "above 0"),
        (["foreign.onnx", "--std", 1, "--size", 2], "2x2x3"),
        (["any-size.onnx"], "--size"),
        (["base.mdnn", "--freeze", "--unfreeze"], "not both"),
    ):
        assert cause in cli.refusal("train", data, "--model", *words)


def test_many_weights_are_not_unfrozen_unasked_nor_saved_at_every_step(
    cli, base, data, monkeypatch
):
    weights = sum(array.size for array in base.get_weights())
    monkeypatch.setattr(finetuning, "FEW_WEIGHTS", weights // 2)
    cli.ok("train", data, "--model", "base.mdnn", "--out", "head.mdnn")
    assert np.array_equal(nn.load("head.mdnn").get_weights()[0], base.get_weights()[0])

    classifier, saved = nn.Classifier("base.mdnn", epochs=7, batch_size=1000), []
    monkeypatch.setattr(runs, "WEIGHTS_PER_STEP", weights / 2.5)
    plan(classifier, str(data), Voice(verbose=False)).fit(save=lambda net: saved.append(net.epoch))
    assert saved == [3, 6]


def test_one_image_cannot_show_a_gain():
    assert not Score(1.0, np.array([0.0])).beats(Score(0.0, np.array([2.0])))
    assert Score(1.0, np.array([0.0, 0.1])).beats(Score(0.0, np.array([2.0, 2.0])))
