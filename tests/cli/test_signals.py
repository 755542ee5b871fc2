"""Sounds and other signals, from the command line and through Classifier."""

import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn
from minidnn.recipes import front_end, runs
from minidnn.recipes.models import Settings
from minidnn.recipes.wording import Voice

RATE, PITCHES = 4000, {"high": 1200, "low": 300}
QUIET = Voice(verbose=False)


def waves(count=24, length=32, seed=0):
    """Slow or fast, in a tiny channel; beside it a huge one of noise, and a constant one."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    phases = np.outer(0.4 + 1.2 * y, np.arange(length)) + rng.uniform(0, 6, (count, 1))
    noise = rng.normal(5e3, 1e3, phases.shape)
    return np.stack([np.sin(phases) / 1e3, noise, 0 * noise + 7], axis=2).astype(np.float32), y


def tone(pitch, seconds=0.2, rate=RATE, seed=0):
    times = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(seed).normal(0, 0.01, len(times))
    return (0.4 * np.sin(2 * np.pi * pitch * times) + noise).astype(np.float32)


def tones(count=12):
    y = np.arange(count) % 2
    x = [tone([*PITCHES.values()][label] + 5 * at, seed=at) for at, label in enumerate(y)]
    return nn.data.Dataset(np.stack(x)[..., None], y, PITCHES, sample_rate=RATE)


@pytest.fixture
def sounds(tmp_path):
    import soundfile

    data = tones(20)
    for at, (x, label) in enumerate(zip(data.x, data.y, strict=True)):
        path = tmp_path / "sounds" / data.class_names[label] / f"{at:02}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, x, RATE)
    return tmp_path / "sounds"


def test_each_channel_is_scaled_by_the_training_data():
    x, y = waves()
    model = nn.Classifier(epochs=25).fit(x, y)
    scaling = model.network_.layers[0]
    scaled = x.astype(float) * scaling.scale + scaling.offset
    assert_allclose(scaled.mean(axis=(0, 1)), 0, atol=1e-6)
    assert_allclose(scaled.std(axis=(0, 1)), [1, 1, 0], atol=1e-6)
    assert model.score(*waves(seed=1)) > 0.9


@pytest.mark.parametrize(
    ("shape", "options", "taken"),
    [
        ((24, 3), {}, (24, 3)),
        ((8, 8), {}, (8, 8, 1)),
        ((8, 8), {"kind": "signal"}, (8, 8)),
        ((24, 3), {"kind": "image"}, (24, 3, 1)),
        ((1,), {"kind": "signal"}, (1, 1)),
        ((400,), {"sample_rate": RATE}, (400, 1)),
    ],
)
def test_what_an_array_is_taken_for(shape, options, taken):
    x = np.random.default_rng(0).random((4, *shape))
    model = nn.Classifier(epochs=1, **options).fit(x, [0, 1, 0, 1])
    assert model.network_.input_shape == taken
    assert model.predict_proba(x).shape == (4, 2)


def test_a_front_end_computed_once_trains_as_the_whole_network_does(monkeypatch):
    def trained():
        run = runs.start(tones(), Settings(epochs=3, augment=True), QUIET)
        run.fit()
        return run.net

    once = trained()
    assert front_end.split(once) is not None
    monkeypatch.setattr(front_end, "split", lambda net: None)
    whole = trained()
    assert (type(once.layers[0]), once.epoch) == (nn.LogMel, 3)
    for ours, expected in zip(once.get_weights(), whole.get_weights(), strict=True):
        assert_allclose(ours, expected, atol=1e-4)


def test_sound_arrays_of_any_form():
    net = nn.Classifier(epochs=20).fit(tones()).network_
    x = tone(PITCHES["low"])
    (expected,) = net.classify(x)
    assert expected.label == "low"
    for same in (x[:, None], [x], np.stack([x, x], 1), np.tile(x, 2), np.int16(x * 32768)):
        (found,) = net.classify(same)
        assert_allclose(found.probabilities, expected.probabilities, atol=1e-3)
    with pytest.raises(nn.DataError, match="from -1 to 1"):
        net.classify(np.int32(x * 1000))


def test_predict_reads_signals_with_or_without_labels(cli):
    x, y = waves()
    np.savez("data.npz", x=x, y=y)
    assert "held-out signals" in cli.ok("train", "data.npz", "--kind=signal", "--epochs=3").out
    expected = [found.probability for found in nn.load("model.mdnn").classify(x)]
    rows, named = x.reshape(len(x), -1), x.swapaxes(1, 2).reshape(len(x), -1)
    header = ",".join(f"{axis}{step}" for axis in "abc" for step in range(32))
    np.savez("bare.npz", x)
    np.savetxt("bare.csv", rows, delimiter=",")
    np.savetxt("A_TEST.tsv", np.column_stack([y, rows]), delimiter="\t")
    np.savetxt("named.csv", np.c_[named, y], delimiter=",", header=f"{header},label", comments="")
    for name in ("data.npz", "bare.npz", "bare.csv", "A_TEST.tsv", "named.csv"):
        found = cli.json("predict", "model.mdnn", name)
        assert found[3]["path"] == f"{name}[3]"
        assert_allclose([row["probability"] for row in found], expected, rtol=1e-5)
    np.savetxt("one.csv", np.c_[range(32), x[5]], delimiter=";", header="Time;x;y;z", comments="")
    (found,) = cli.json("predict", "model.mdnn", "one.csv")
    assert found["probability"] == pytest.approx(expected[5])

    np.savez("wrong.npz", x=x[..., :2])
    assert "(steps, 3)" in cli.refusal("predict", "model.mdnn", "wrong.npz")
    assert "takes signals" in cli.refusal("predict", "model.mdnn", "a.wav")
    assert "for images" in cli.refusal("train", "data.npz", "--kind=signal", "--model=lenet")
    assert cli.json("evaluate", "model.mdnn", "data.npz")["scored"] == "held-out"


@pytest.mark.ci
def test_sound_files_from_training_to_export(cli, sounds):
    import soundfile

    result = cli.json("train", sounds, "--epochs=30", "--report=report")
    assert result["accuracy"] == 1
    assert "worst-mistakes.png" in os.listdir("report")
    assert "0.2 seconds of sound at 4000 Hz" in cli.ok("info", "model.mdnn").out
    assert cli.json("export", "model.mdnn", "model.onnx")["sample_rate"] == RATE
    late = np.concatenate([np.zeros(44100), tone(PITCHES["low"], 0.3, 44100)])
    soundfile.write("late.flac", np.stack([late, late], 1), 44100)
    for model in ("model.mdnn", "model.onnx"):
        found = cli.json("predict", model, "late.flac", sounds / "high")
        assert [row["label"] for row in found] == ["low", *["high"] * 10]
    assert cli.json("train", sounds, "--model=model.mdnn", "--epochs=2")["accuracy"] == 1

    cli.ok("train", sounds, "--epochs=1", "--sample-rate=2000", "--length=300", "--out=low.mdnn")
    found = cli.json("info", "low.mdnn")
    assert (found["sample_rate"], found["input_shape"]) == (2000, [300, 1])
    assert cli.json("evaluate", "low.mdnn", sounds)["scored"] == "held-out"

    files = sorted(sounds.glob("*/*.wav"))
    model = nn.Classifier(epochs=30).fit(files, [path.parent.name for path in files])
    assert model.predict(["late.flac"]).tolist() == ["low"]


@pytest.mark.ci
def test_a_resumed_run_on_sound_ends_with_the_same_bits(cli, sounds, monkeypatch):
    words = "train", sounds, "--epochs=4"
    cli.ok(*words, "--out=whole.mdnn")
    save = nn.Graph.save

    def save_and_stop(net, path):
        save(net, path)
        if net.epoch == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(nn.Graph, "save", save_and_stop)
        assert cli(*words, "--out=cut.mdnn").status == 128 + signal.SIGTERM
    cli.ok(*words, "--out=cut.mdnn", "--resume")
    whole, cut = (nn.load(name).get_weights() for name in ("whole.mdnn", "cut.mdnn"))
    for ours, expected in zip(cut, whole, strict=True):
        assert_array_equal(ours, expected)
