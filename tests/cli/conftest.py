import json
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from minidnn.backends.registry import get_backend
from minidnn.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """Runs `minidnn` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words):
        status = main([str(word) for word in words])
        return Result(status, *self._capsys.readouterr())

    def ok(self, *words):
        result = self(*words)
        assert result.status == 0, result.err
        return result

    def json(self, *words):
        return json.loads(self.ok(*words, "--json").out)

    def refusal(self, *words):
        """The one line that a mistake must get."""
        status, out, err = self(*words)
        shown = [line.split("\r")[-1] for line in err.split("\n")[:-1]]  # Bars erase themselves.
        assert (status != 0, out, len(shown)) == (True, "", 1), err
        assert shown[0].startswith("minidnn: error: ")
        return shown[0]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        get_backend("auto")  # Without a compiler this warns, once.
    return Command(capsys)


def _stripes(sizes, side=8, seed=0):
    """Noisy grey images: class 0 has level stripes, 1 upright ones, 2 checks and 3 none."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((side, side)) // 2 % 2
    patterns = np.stack([rows, columns, rows ^ columns, 0 * rows + 0.5])
    y = np.repeat(np.arange(len(sizes)), sizes)
    return (patterns[y] * 130 + rng.uniform(0, 125, (len(y), side, side))).astype(np.uint8), y


@pytest.fixture
def stripes():
    return _stripes


@pytest.fixture
def folder(tmp_path):
    """Writes `stripes` as PNG files, given the number of images by class name."""

    def write(name, sizes, seed=0):
        x, y = _stripes(list(sizes.values()), seed=seed)
        for index, (image, label) in enumerate(zip(x, y, strict=True)):
            path = tmp_path / name / list(sizes)[label] / f"{seed}-{index:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
        return tmp_path / name

    return write


@pytest.fixture
def data(tmp_path):
    """data.npz: 60 images in 3 classes, with no test part."""
    x, y = _stripes([20, 20, 20])
    np.savez(tmp_path / "data.npz", x=x, y=y)
    return tmp_path / "data.npz"
