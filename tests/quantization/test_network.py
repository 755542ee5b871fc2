"""What `nn.quantize` returns, and its files."""

import copy
import json
import pickle

import numpy as np
import pytest
from support.int8_cases import CASES, quantized

import minidnn as nn
from minidnn import serialization
from minidnn.cli import main
from minidnn.errors import ArgumentError, StateError


@pytest.mark.parametrize("name", CASES)
def test_it_is_close_to_float_and_survives_copying(name, tmp_path):
    net, small, x = quantized(name)
    expected, found = net.predict(x), small.predict(x)
    assert np.linalg.norm(found - expected) < 0.04 * np.linalg.norm(expected)
    small.save(tmp_path / "small.mdnn")
    for twin in (
        nn.load(tmp_path / "small.mdnn"),
        pickle.loads(pickle.dumps(small)),
        copy.copy(small),
    ):
        np.testing.assert_array_equal(twin.predict(x), found)


def test_a_dense_layer_by_hand():
    net = nn.Sequential([nn.Dense(1)], (2,))
    net.set_weights([[[1.27], [-0.5]], [0.0]])
    small = nn.quantize(net, np.array([[2.55, 0], [0, 0]]))
    q = small.quantize_input(np.array([[1.0, 0.5], [9.0, -1.0]]))
    assert q.tolist() == [[-28, -78], [127, -128]]
    # The weights are 127 and -50, and a step of the output is 127 steps of the sum.
    assert small.predict_int8(q).tolist() == [[round((100 * 127 - 50 * 50) / 127) - 128], [127]]


def test_a_huge_bias_on_tiny_weights_does_not_overflow():
    net = nn.Sequential([nn.Dense(3)], (4,))
    net.set_weights([np.full((4, 3), [1e-9, 0, 1]), [50.0, -20.0, 0.0]])
    x = np.random.default_rng(0).standard_normal((16, 4))
    np.testing.assert_allclose(nn.quantize(net, x).predict(x), net.predict(x), atol=70 / 255)


def test_evaluate_scores_the_int8_outputs(capsys):
    _, small, x = quantized("lenet")
    small, y = copy.copy(small), np.arange(len(x)) % 3
    small.compile("sgd", nn.CrossEntropy())
    loss = -np.log(small.predict(x)[np.arange(len(x)), y]).mean()
    assert small.evaluate(x, y)["loss"] == pytest.approx(loss, rel=1e-6)
    assert small.predict_int8(small.quantize_input(x[:0])).shape == (0, 3)
    small.summary()
    first_conv = capsys.readouterr().out.splitlines()[3].split()
    assert first_conv[-2:] == [str(13 * 11 + 6 * 5 * 6), str(6 * (25 + 8))]  # RAM and flash.


def test_weights_that_the_bytes_do_not_follow_are_not_saved(tmp_path):
    small = copy.copy(quantized("signal")[1])
    small.compile("sgd", "mse")
    small.compile("adam", "mae")
    small.save(tmp_path / "small.mdnn")
    small.layers[0].set_weights([2 * array for array in small.layers[0].get_weights()])
    with pytest.raises(StateError, match="only predicts"):
        small.save(tmp_path / "small.mdnn")


def test_calibration_data_that_says_nothing_or_hides_a_nan():
    net = nn.Sequential([nn.Dense(2)], (3,))
    with pytest.warns(RuntimeWarning, match="every value is 0.0") as caught:
        nn.quantize(net, np.zeros((4, 3)))
    assert caught[0].filename == __file__
    x = np.random.default_rng(0).random((50_000, 3))
    x[43_210] = np.nan
    with pytest.raises(nn.DataError, match="sample 43210"):
        nn.quantize(net, x)


def test_refusals_name_the_cause():
    net = nn.Sequential([nn.Dense(4), nn.GRU(3, name="memory"), nn.LayerNorm(name="ln")], (5, 2))
    with pytest.raises(ArgumentError, match=r"memory.*ln"):
        nn.quantize(net, np.ones((2, 5, 2)))
    net, small, x = quantized("signal")
    for bad, words in (x[:0], "no samples"), (x * np.nan, "finite"):
        with pytest.raises(nn.DataError, match=words):
            nn.quantize(net, bad)
    with pytest.raises(nn.DataError, match="NaN"):
        small.predict(x * np.nan)
    with pytest.raises(nn.DataError, match="expected int8"):
        small.predict_int8(x)
    with pytest.raises(StateError, match="only predicts"):
        small.fit(x, x)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda int8: int8["ranges"].popitem(), "too few"),
        (lambda int8: int8["ranges"][""].append([0.0, 1.0]), "too many"),
        (lambda int8: int8["ranges"][""][0].reverse(), "lower end first"),
        (lambda int8: int8["ranges"].update({"": [[0.0, np.inf]]}), "finite"),
        (lambda int8: int8["scales"].reverse(), "weights"),
        (lambda int8: int8.update(scales=[s if s is None else -s for s in int8["scales"]]), "posi"),
        (lambda int8: int8.update(more=1), "unknown key"),
    ],
)
def test_a_damaged_file_is_refused(damage, words, tmp_path):
    path = str(tmp_path / "small.mdnn")
    quantized("signal")[1].save(path)
    document = serialization.read(path)
    assert document["layers"][0]["weights"][0].dtype == np.int8
    damage(document["int8"])
    serialization.atomic_write(path, *serialization.pack(document))
    with pytest.raises(nn.ModelFileError, match=words):
        nn.load(path)


@pytest.mark.ci
def test_the_command_line(tmp_path, monkeypatch, capsys):
    def run(command):
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    accuracy = run("train --epochs 1")["accuracy"]
    result = run("export model.mdnn small.mdnn --int8 fashion-mnist-sample")
    assert result["float_accuracy"] == accuracy
    assert result["int8_accuracy"] == pytest.approx(accuracy, abs=0.02)
    assert run("evaluate small.mdnn fashion-mnist-sample")["accuracy"] == result["int8_accuracy"]
    assert run("info small.mdnn")["int8"]
    data = nn.data.load("fashion-mnist-sample")
    outlier = data.x[:50].astype(np.float32)
    outlier[0] *= 1000
    np.savez(
        "odd.npz", x_train=outlier, y_train=data.y[:50], x_test=data.test.x, y_test=data.test.y
    )
    assert main(["export", "model.mdnn", "odd.onnx", "--int8", "odd.npz"]) == 0
    assert "points of accuracy" in capsys.readouterr().err
    run("export small.mdnn small.c")
    assert "small_run_int8" in (tmp_path / "small.h").read_text()
    assert main(["export", "small.mdnn", "model.mdnn"]) != 0
