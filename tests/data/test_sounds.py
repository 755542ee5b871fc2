import io
import sys
import wave

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from support.data_files import image_bytes, labels_of, noise, write

from minidnn.data import load, read_sound
from minidnn.errors import DataError, MissingExtraError

pytestmark = pytest.mark.ci


def tone(hertz, rate=8000, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)[:, None]


def wav(x, rate=8000, width=2):
    """Written by the standard library, and not by the one that reads it."""
    levels = np.rint(x * 2.0 ** (8 * width - 1)).astype("<i8") + (128 if width == 1 else 0)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((x.shape[1], width, rate, 0, "NONE", ""))
        sound.writeframes(levels.reshape(-1, 1).view("u1")[:, :width].tobytes())
    return file.getvalue()


def encoded(x, kind, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, x, 8000, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_depth_has_one_scale(width):
    x = read_sound(wav(tone(440), width=width))
    assert x.dtype == np.float32
    assert_allclose(x, tone(440), atol=max(2.0 ** (-8 * width), 1e-7), rtol=0)


@pytest.mark.parametrize(
    "kind, subtype, error",
    [("FLAC", "PCM_24", 1e-6), ("WAV", "FLOAT", 1e-7), ("AIFF", None, 1e-4), ("OGG", None, 0.1)],
)
def test_other_formats(kind, subtype, error):
    assert_allclose(read_sound(encoded(tone(440), kind, subtype)), tone(440), atol=error)


def test_floats_beyond_one_are_scaled_and_not_clipped():
    assert_allclose(read_sound(encoded(tone(500) * 900, "WAV", "FLOAT")), tone(500) * 2, atol=1e-6)


@pytest.mark.parametrize("rate", [4000, 11025, 44100])
def test_resampling_keeps_the_tone(rate):
    x = read_sound(wav(tone(440, rate, 1), rate), sample_rate=8000)
    assert_allclose(x[200:-200], tone(440, seconds=1)[200:-200], atol=1e-3)


def test_resampling_lets_no_high_tone_fold_down():
    x = read_sound(wav(tone(5000, 44100), 44100), sample_rate=8000)
    assert np.abs(x[200:-200]).max() < 1e-3


def test_channels():
    stereo = np.hstack([tone(440), tone(700)])
    assert_allclose(read_sound(wav(stereo)), (tone(440) + tone(700)) / 2, atol=1e-4)
    assert_allclose(read_sound(wav(stereo), channels=2), stereo, atol=1e-4)
    assert_allclose(read_sound(wav(tone(440)), channels=2), stereo[:, [0, 0]], atol=1e-4)
    with pytest.raises(DataError, match="2 channels, and not 3"):
        read_sound(wav(stereo), channels=3)


def test_a_short_sound_is_padded_and_a_long_one_gives_its_loudest_stretch():
    def between(before, after):
        return np.pad(tone(440), [(before, after), (0, 0)])

    assert_allclose(read_sound(wav(tone(440)), length=2500), between(0, 500), atol=1e-4)
    for before, after in [(0, 900), (8000, 3000), (400_000, 0)]:
        assert_allclose(read_sound(wav(between(before, after)), length=2000), tone(440), atol=1e-4)


def test_a_folder_takes_the_common_rate_and_the_length_that_most_fit(tmp_path):
    for at in range(18):
        write(tmp_path / f"train/low/{at}.wav", wav(tone(300, seconds=0.1)))
    write(tmp_path / "train/high/stereo.wav", wav(tone(900, 44100).repeat(2, 1), 44100))
    write(tmp_path / "train/high/long", encoded(tone(900, seconds=3), "FLAC"))
    write(tmp_path / "train/high/cover.png", image_bytes(noise(4, 4)))
    write(tmp_path / "test/low/1.wav", wav(tone(300, 16000, 5), 16000))
    data = load(tmp_path)
    assert (data.x.shape, data.test.x.shape) == ((20, 2000, 1), (1, 2000, 1))
    assert data.sample_rate == data.test.sample_rate == 8000
    assert labels_of(data) == ["high"] * 2 + ["low"] * 18
    assert_allclose(data.x[1, 200:-200], tone(900)[200:-200], atol=1e-3)
    for part in (data, data.test):
        again = [read_sound(tmp_path / path, sample_rate=8000, length=2000) for path in part.paths]
        assert_array_equal(part.x, np.stack(again), strict=True)
    other = load(tmp_path, sample_rate=16000, length=300)
    assert (other.sample_rate, other.x.shape) == (16000, (20, 300, 1))


@pytest.mark.filterwarnings("ignore:.*number that starts each name")
@pytest.mark.parametrize("name", ["{label}/{n}.wav", "recordings/{label}_ann_{n}.wav", "{n}.wav"])
def test_sounds_are_labelled_as_images_are(tmp_path, name):
    for n in range(6):
        write(tmp_path / name.format(label=n // 3, n=n), wav(tone(100 * n)))
    if name == "{n}.wav":
        write(tmp_path / "set.csv", "fname,label\n" + "".join(f"{n},{n // 3}\n" for n in range(6)))
    data = load(tmp_path)
    assert labels_of(data) == list("000111")
    assert_allclose(data.x, [tone(100 * n) for n in range(6)], atol=1e-4)


LONG = np.random.default_rng(0).uniform(-1, 1, (40_000, 1))
BROKEN = {
    "cut.wav": wav(tone(440))[:-100],
    "cut.flac": encoded(LONG, "FLAC")[:-3000],
    "cut.ogg": encoded(LONG, "OGG")[:-3000],
    "none.wav": wav(tone(440)[:0]),
    "empty.wav": b"",
    "page.wav": b"<html>",
    "nan.wav": encoded(tone(440) * np.nan, "WAV", "FLOAT"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_sound_is_named_and_can_be_skipped(tmp_path, name):
    write(tmp_path / "a" / "good.wav", wav(tone(440, seconds=0.1)))
    write(tmp_path / "a" / name, BROKEN[name])
    with pytest.raises(DataError, match=f"{name}: cannot be read as sound"):
        load(tmp_path)
    with pytest.warns(UserWarning, match=name):
        assert load(tmp_path, skip_bad=True).x.shape == (1, 800, 1)


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(MissingExtraError, match="'sound' extra"):
        load(write(tmp_path / "a" / "1.wav", wav(tone(440))).parents[1])
