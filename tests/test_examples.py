"""Every example runs as a user would run it, and reports a sensible result."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.ci

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(path.stem for path in FOLDER.glob("[!_]*.py"))

# Guessing among the ten classes scores 0.1.
LEARNS = {"Test accuracy": (0.5, 1)}
# For each example, the labels of the figures that it prints, and where they must lie.
FIGURES = {
    "cnn_gru": {"Test accuracy": (0.9, 1)},
    "compare_backends": {"Largest relative error": (1e-9, 1e-3)},
    "custom_layer": {**LEARNS, "Worst relative error of a gradient": (0, 1e-3)},
    "lenet5_1998": {**LEARNS, "Nonzero parameters from C1 to F6": (60_000, 60_000)},
    "pooling_windows": {},
    "resnet8": LEARNS,
    "save_and_load": {**LEARNS, r"Largest difference between \w+ and numpy": (0, 1e-4)},
    # Calling everything background scores about 0.2.
    "segmentation": {"Mean intersection over union": (0.7, 1)},
    "siamese": {**LEARNS, "Pairs judged rightly": (0.75, 1)},
    "signal_regression": {
        "Mean error of always guessing the average": (7, math.inf),
        "Mean error on test signals": (0, 4.5),
    },
    "train_lenet": LEARNS,
    "vae": {
        "Pixel error of the average image": (0.2, 1),
        "Pixel error of reconstructions": (0, 0.13),
        "Nats in a code": (3, 30),
    },
}
TEXTS = {
    "compare_backends": [r"^numpy +\d", r"^avx +(\d|is not usable: \w)", r"^cupy +(\d|is not us)"],
    "pooling_windows": [r"^ +# # \. \. \. \. \. +\. \. # # \. \. \. "],
    "save_and_load": ["^Same bits after one more epoch: True$"],
}


def run(name, folder, *arguments):
    command = [sys.executable, FOLDER / f"{name}.py", "--tiny", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


def printed(output, label):
    (number,) = re.findall(rf"^{label}: (\S+)", output, re.MULTILINE)
    return float(number.replace(",", ""))


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    assert name in FIGURES, "say in FIGURES what this example must print"
    result = run(name, tmp_path)
    assert result.returncode == 0, result.stderr
    for label, (least, most) in FIGURES[name].items():
        assert least <= printed(result.stdout, label) <= most, label
    for pattern in TEXTS.get(name, []):
        assert re.search(pattern, result.stdout, re.MULTILINE), pattern
    assert not list(tmp_path.iterdir())


def test_an_example_takes_another_data_set(tmp_path):
    """Colour images in three classes, each of which brightens its own channel."""
    rng, y = np.random.default_rng(0), np.arange(384) % 3
    x = (rng.uniform(0, 100, (len(y), 20, 24, 3)) + 150 * np.eye(3)[y, None, None]).astype(np.uint8)
    np.savez(tmp_path / "colours.npz", x_train=x[64:], y_train=y[64:], x_test=x[:64], y_test=y[:64])
    result = run("train_lenet", tmp_path, "colours.npz")
    assert "(20, 24, 3)" in result.stdout, result.stderr
    assert printed(result.stdout, "Test accuracy") == 1

    np.savez(tmp_path / "untested.npz", x=x, y=y)
    for source, cause in [("untested.npz", "has no test part"), ("missing.npz", "missing.npz")]:
        result = run("train_lenet", tmp_path, source)
        assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
