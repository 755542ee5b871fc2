"""LogMel, against NumPy's FFT and SciPy's spectrogram."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidnn as nn


def triangles(rate, points, bands):
    """HTK's mel scale, in its usual form."""
    mels = np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), bands + 2)
    corners, hertz = 700 * (10 ** (mels / 2595) - 1), np.fft.rfftfreq(points, 1 / rate)[:, None]
    rising = (hertz - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - hertz) / (corners[2:] - corners[1:-1])
    return np.maximum(np.minimum(rising, falling), 0)


def sounds(length):
    """Noise, a tone over quiet noise, and silence."""
    noise = np.random.default_rng(length).uniform(-1, 1, length)
    return np.stack([noise, 0.5 * np.sin(0.3 * np.arange(length)) + noise / 100, 0 * noise])


@pytest.mark.parametrize(
    ("rate", "options", "width", "step", "points", "length"),
    [
        (8000, {}, 200, 80, 256, 500),
        (16000, {"bands": 64, "window": 0.032, "hop": 0.04}, 512, 640, 512, 1200),
        (44100, {}, 1102, 441, 2048, 1102 + 441),
        (100, {"bands": 2, "window": 0.07}, 7, 1, 8, 9),
    ],
)
def test_against_an_fft(backend, rate, options, width, step, points, length):
    x = sounds(length)
    frames = np.lib.stride_tricks.sliding_window_view(x, width, axis=1)[:, ::step]
    power = np.abs(np.fft.rfft(frames * np.hanning(width + 1)[:-1], points)) ** 2
    expected = np.log(power @ triangles(rate, points, options.get("bands", 40)) + 1e-6)
    net = nn.Sequential([nn.LogMel(rate, **options)], (length, 1), backend)
    assert_allclose(net.predict(x[..., None]), expected[..., None], atol=1e-3)


@pytest.mark.ci
def test_against_scipy():
    from scipy import signal

    x = sounds(16000)
    _, _, spectra = signal.stft(x, 16000, "hann", 400, 240, 512, boundary=None, padded=False)
    power = np.abs(spectra.swapaxes(1, 2) * 200) ** 2  # SciPy divides by the window's sum.
    net = nn.Sequential([nn.LogMel(16000)], (16000, 1), "numpy", dtype="float64")
    expected = np.log(power @ triangles(16000, 512, 40) + 1e-6)
    assert_allclose(net.predict(x[..., None])[..., 0], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"window": 25}, (800, 1), "in seconds"),
        ({"hop": 1e-5}, (800, 1), "in seconds"),
        ({"bands": 128}, (800, 1), "fewer bands or a longer window"),
        ({}, (199, 1), "200 or more"),
        ({}, (800, 2), "mono"),
        ({}, (800,), "mono"),
    ],
)
def test_refusals(options, shape, message):
    with pytest.raises(nn.MinidnnError, match=message):
        nn.Sequential([nn.LogMel(8000, **options)], shape)
