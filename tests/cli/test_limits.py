"""The command as a process of its own: with little memory, and interrupted early."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidnn as nn

pytestmark = [pytest.mark.ci, pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits")]

IMAGES, CLASSES = 2000, 10_000
# A table of classes by classes would take 400 MB, and one of images by classes 640 MB as lists.
CAPPED = """
import resource, sys
from minidnn.cli import main
with open("/proc/self/statm") as file:
    in_use = int(file.read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (in_use + (250 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
sys.exit(main(sys.argv[1:]))
"""
INTERRUPTING = """
import os, signal, sys
class Finder:
    def find_spec(self, name, *rest):
        if name == os.environ["INTERRUPT_AT"]:
            signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
"""


def capped(*words, read=-1):
    """The command's output, or so many characters of it."""
    command = [sys.executable, "-c", CAPPED, *words]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        out = process.stdout.read(read)
    assert read > 0 or process.returncode == 0
    return out


def test_predict_streams_many_classes(cli):
    net = nn.Sequential([nn.Rescale(1 / 255), nn.Flatten(), nn.Dense(CLASSES)], (2, 2, 1))
    net.save("model.mdnn")
    image = np.uint8([[0, 90], [200, 30]])
    Image.fromarray(image).save("a.png")
    label, paths = str(net.predict(image[None, ..., None]).argmax()), ["a.png"] * IMAGES
    lines = capped("predict", "model.mdnn", *paths).splitlines()
    assert [line.split()[:2] for line in lines] == [["a.png", label]] * IMAGES
    start = capped("predict", "model.mdnn", *paths, "--json", read=1 << 20)
    first, _ = json.JSONDecoder().raw_decode(start, 1)
    assert (first["label"], len(first["probabilities"])) == (label, CLASSES)


@pytest.mark.slow
def test_many_classes_are_scored_without_a_square_table(cli):
    x = np.random.default_rng(0).integers(0, 256, (CLASSES, 1, 1, 1), np.uint8)
    np.savez("data.npz", x_train=x, y_train=range(CLASSES), x_test=x, y_test=range(CLASSES))
    assert "on 10,000 test images" in capped("train", "data.npz", "--epochs", "1")
    assert "most frequent confusions" in capped("evaluate", "model.mdnn", "data.npz")
    start = capped("evaluate", "model.mdnn", "data.npz", "--json", read=2 << 20)
    row, _ = json.JSONDecoder().raw_decode(start.split('"confusion": [')[1])
    assert (len(row), sum(row)) == (CLASSES, 1)


def interrupted(module, *words):
    Path("sitecustomize.py").write_text(INTERRUPTING)
    path = os.pathsep.join([os.getcwd(), str(Path(nn.__file__).parents[1])])
    environment = {**os.environ, "PYTHONPATH": path, "INTERRUPT_AT": module}
    command = [sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)


@pytest.mark.parametrize("start", [["-m", "minidnn"], ["bin/minidnn"]])
@pytest.mark.parametrize("module", ["numpy", "minidnn.cli.parser", "minidnn.cli.train"])
def test_ctrl_c_during_start_up_is_one_line(cli, start, module):
    os.mkdir("bin")
    Path("bin/minidnn").write_text("from minidnn.cli import main\nraise SystemExit(main())")
    done = interrupted(module, *start, "train")
    assert (done.returncode, done.stderr) == (130, "minidnn: interrupted\n")


def test_other_programs_keep_their_keyboard_interrupt(cli):
    os.mkdir("other")
    Path("other/__init__.py").write_text("import minidnn")
    done = interrupted("numpy", "-m", "other", "minidnn")
    assert (done.returncode, done.stderr.split()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
