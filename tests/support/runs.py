"""Small networks, data and comparisons for the tests of training runs."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import minidnn as nn
from minidnn.compiler.layout import OPTIMIZER_ARENAS

CLASSES = 3


def images(count=23, seed=0):
    """Noise, brighter by class so that there is something to learn."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(count) % CLASSES
    x = rng.normal(size=(count, 7, 7, 2)) + y[:, None, None, None] - 1
    return x.astype(np.float32), y


def plain_network(backend, seed=0, optimizer=None, **options):
    layers = [nn.Conv2D(4, 3), nn.Tanh(), nn.AvgPool2D(2), nn.Flatten(), nn.Dense(CLASSES)]
    net = nn.Sequential(layers, (7, 7, 2), backend, seed, **options)
    net.compile(optimizer or nn.Adam(0.01), nn.SoftmaxCrossEntropy())
    return net


def random_network(backend, seed=0, batch_norm=True):
    """Has every kind of state that a resumed run needs."""
    layers = [
        nn.RandomFlip(),
        nn.RandomShift(1),
        nn.Conv2D(4, 3, padding="same", use_bias=False),
        *([nn.BatchNorm()] if batch_norm else []),
        nn.Tanh(),
        nn.FractionalMaxPool2D(4),
        nn.Dropout(0.3),
        nn.Flatten(),
        nn.Dense(CLASSES),
    ]
    net = nn.Sequential(layers, (7, 7, 2), backend, seed)
    net.compile(nn.Adam(nn.OneCycle(0.02, 20), eps=1e-3), nn.SoftmaxCrossEntropy())
    return net


def state(net):
    """Everything that training changes, in a form that `==` compares bit for bit."""
    parameters = net._engine.parameters
    return {
        "weights": [array.tobytes() for array in net.get_weights()],
        "moments": [
            parameters.read(parameters.arenas[name]).tobytes() for name in OPTIMIZER_ARENAS
        ],
        "cursor": copy.deepcopy(net._engine.cursor),
        "class_names": net.class_names,
    }


def steps(net):
    return net._engine.cursor.step


class AfterBatch(nn.Callback):
    """Calls `action(network)` when the network has taken `step` steps. By default it stops."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_batch_end(self, batch, logs):
        if steps(self.network) == self.step:
            if self.action:
                self.action(self.network)
            else:
                self.network.stop_training = True


class Hook(nn.CustomLayer):
    """The identity, which calls `Hook.action()` in each forward pass."""

    action = None

    def output_shape(self, shape):
        return shape

    def forward(self, x):
        if Hook.action:
            Hook.action()
        return x, None

    def backward(self, saved, dy):
        return dy


def hooked_network(backend):
    net = nn.Sequential([nn.Flatten(), nn.Dense(5), Hook(), nn.Dense(CLASSES)], (7, 7, 2), backend)
    net.compile(nn.Adam(0.01), nn.SoftmaxCrossEntropy())
    return net


def child_environment():
    """Lets a child process import `support`, and keeps it to one thread."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return {**os.environ, **one_thread, "PYTHONPATH": os.pathsep.join(paths)}


def run_python(code, *arguments, timeout=300):
    """The output of a child process, which must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, env=child_environment(), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
