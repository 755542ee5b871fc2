"""The options for reading data, and that a model reads files as its training data was read."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.data_files import image_bytes, noise, write

import minidnn as nn

LEVELS = noise(12, 8, 8).astype(np.uint16) * 4 + np.repeat([0, 3000], 6)[:, None, None].astype("u2")
STROKES = np.dstack([np.full((8, 8), 255, np.uint8), np.eye(8, dtype=np.uint8) * 255])


@pytest.fixture
def scans(tmp_path):
    for at, image in enumerate(LEVELS):
        write(tmp_path / "scans" / "ab"[at // 6] / f"{at:02}.png", image_bytes(image))
    return tmp_path / "scans"


def small_network():
    net = nn.Sequential([nn.Rescale(1 / 4095), nn.Flatten(), nn.Dense(2)], input_shape=(8, 8, 1))
    net.compile("adam", nn.SoftmaxCrossEntropy())
    return net


def assert_reads_as(net, source, pixels):
    scores = np.exp(net.predict(pixels[None, ..., None].astype("f4"))[0])
    assert_allclose(net.classify(source)[0].probabilities, scores / scores.sum(), rtol=1e-5)


def test_a_model_keeps_the_rule_of_its_data(scans, tmp_path):
    net, path = small_network(), scans / "b" / "11.png"
    assert_reads_as(net, path, LEVELS[11] >> 8)
    assert_reads_as(net, image_bytes(STROKES), np.full((8, 8), 255))
    data = nn.data.load(scans)
    net.fit(data, epochs=0, verbose=False)
    assert not net.metadata
    net.fit(data, verbose=False)
    net.save(tmp_path / "m.mdnn")
    net = nn.load(tmp_path / "m.mdnn")
    assert_reads_as(net, path, LEVELS[11])
    assert_reads_as(net, image_bytes(STROKES), np.eye(8) * 4095)
    assert_reads_as(net, np.full((8, 8), 51, np.uint8), np.full((8, 8), 819))


@pytest.mark.ci
def test_the_commands_keep_the_levels(cli, scans, tmp_path):
    out, exported = tmp_path / "m.mdnn", tmp_path / "m.onnx"
    assert cli.json("train", scans, "--out", out, "--epochs", 40)["accuracy"] == 1
    cli.ok("export", out, exported)
    for model in (out, exported):
        result = cli.ok("evaluate", model, scans, "--all")
        assert "Accuracy 100.0%" in result.out and "pixels" not in result.err
        labels = [row["label"] for row in cli.json("predict", model, scans)]
        assert labels == ["a"] * 6 + ["b"] * 6


def test_options_reach_the_loader_and_advice_names_them(cli, scans, tmp_path):
    rows = [f"{at:02},{'xy'[at % 2]},{at % 3}\n" for at in range(13)]
    write(scans / "notes.csv", "scan,side,ward\n" + "".join(rows))
    train = ["train", scans, "--out", tmp_path / "m.mdnn", "--epochs", 1, "--files", "scan"]
    assert cli.refusal(*train).strip().endswith("choose one with --label")
    assert "use --skip-bad: " in cli.refusal(*train, "--label", "side")
    chosen = ["--label", "side", "--skip-bad"]
    assert cli.json(*train, *chosen)["class_names"] == ["x", "y"]
    assert cli.json("evaluate", tmp_path / "m.mdnn", scans, *chosen, "--all")["samples"] == 12
