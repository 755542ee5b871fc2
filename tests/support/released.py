"""What a program does with each kind of stored object, through released names only.

files/released/make.py recorded what these functions gave at the released commit, and
files/test_released.py compares. The pickles name this module for its two classes.
"""

import contextlib
import io
import json
from pathlib import Path

import numpy as np

import minidnn as nn
from minidnn.cli import main

SAMPLES, BATCH_SIZE = 10, 4


@nn.register_layer
class LearnedSlope(nn.CustomLayer):
    def __init__(self, slope=0.25, **options):
        super().__init__(**options)
        self.slope = slope

    def initial_weights(self, rng, input_shape):
        return [np.full(input_shape[-1], self.slope)]

    def forward(self, x, slopes):
        return np.where(x > 0, x, x * slopes), (x, slopes)

    def backward(self, saved, dy):
        x, slopes = saved
        by_channel = (dy * np.minimum(x, 0)).reshape(-1, len(slopes))
        return np.where(x > 0, dy, dy * slopes), by_channel.sum(axis=0)


@nn.register_loss
class ScaledSquares(nn.CustomLoss):
    def __init__(self, scale=1.0):
        self.scale = scale

    def forward(self, y, target):
        return self.scale * (y - target) ** 2

    def backward(self, y, target):
        return 2 * self.scale * (y - target)


def numbers(shape, seed=0):
    """A batch from -1 to 1, or one for each shape. RandomState's numbers are fixed for good."""
    if isinstance(shape, list):
        return [numbers(item, seed + index) for index, item in enumerate(shape)]
    return np.random.RandomState(seed).uniform(-1, 1, (SAMPLES, *shape)).astype(np.float32)


def samples(net):
    x = numbers(net.input_shape)
    if isinstance(net.loss, nn.SoftmaxCrossEntropy | nn.CrossEntropy):
        return x, np.arange(SAMPLES) % net.output_shape[-1]
    y = numbers(net.output_shape, seed=9)
    return x, y / 2 + 0.5 if isinstance(net.loss, nn.SigmoidCrossEntropy) else y


def fit(net, epochs, callbacks=()):
    x, y = samples(net)
    options = {"batch_size": BATCH_SIZE, "validation_data": (x, y), "verbose": False}
    return net.fit(x, y, epochs=epochs, callbacks=callbacks, **options)


def small_network(optimizer="sgd", loss="mse"):
    ending = [nn.Softmax()] if isinstance(loss, nn.CrossEntropy) else []
    net = nn.Sequential([nn.Dense(3), *ending], (4,), "numpy")
    net.compile(optimizer, loss)
    return net


def applied(layer, x):
    if isinstance(layer, nn.Add | nn.Multiply | nn.Concat):
        return layer([x, nn.Tanh()(x)])
    return layer(layer.pool(x) if hasattr(layer, "pool") else x)


def use_network(net):
    found = {
        "kind": [type(net).__name__, net.backend, net.data_format, net.dtype, net.epoch],
        "layers": [[layer.name, type(layer).__name__, layer.trainable] for layer in net.layers],
        "notes": [net.class_names, net.metadata],
        "outputs": net.predict(numbers(net.input_shape)),
    }
    return found | (_resume(net.to("numpy")) if net.optimizer else {})


def _resume(net):
    before = net.get_weights()
    history = fit(net, epochs=2)
    changes = [new - old for new, old in zip(net.get_weights(), before, strict=True)]
    return {"history": history, "epoch": net.epoch, "changes": changes}


def use_layer(layer, shape):
    start = nn.Input(shape)
    return use_tensors((start, applied(layer, start)))


def use_tensors(ends):
    net = nn.Graph(*ends, "numpy")
    x = numbers(net.input_shape)
    return [net.output_shape, net.layers[-1].trainable, net.forward(x, training=True)[0]]


def use_input(start):
    return [start.name, start.shape, use_tensors((start, nn.Dense(2)(start)))]


def use_optimizer(optimizer):
    return _resume(small_network(optimizer))


def use_schedule(schedule):
    return use_optimizer(nn.SGD(schedule))


def use_loss(loss):
    return _resume(small_network(nn.SGD(0.1), loss))


def use_callback(callback):
    """In an empty folder."""
    net = getattr(callback, "network", None) or small_network(nn.SGD(0.1))
    history = fit(net, epochs=4, callbacks=[callback])
    written = sorted(Path().iterdir())
    for path in written:
        path.unlink()
    return [history, net.get_weights(), [path.name for path in written]]


def use_mapping(mapping):
    return dict(mapping)


def use_dataset(data):
    return [data.x[:], data.y, data.class_names, data.paths, data.test and use_dataset(data.test)]


def use_error(error):
    return [type(error).__name__, str(error), getattr(error, "step", None)]


def use_module(module, shape):
    import torch

    x = torch.from_numpy(numbers(shape)[:2]).requires_grad_()
    y = module.eval()(x)
    y.sum().backward()
    return [y.detach().numpy(), x.grad.numpy()]


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*words, "--json"]) == 0
    result = json.loads(printed.getvalue())
    return {key: value for key, value in result.items() if key != "seconds"}


def use_checkpoint():
    """In a folder with data.npz and the unfinished run.mdnn."""
    before = nn.load("run.mdnn", "numpy").get_weights()
    trained = command("train", "data.npz", "--resume", "--out", "run.mdnn")
    after = nn.load("run.mdnn", "numpy").get_weights()
    return {
        "train": trained,
        "evaluate": command("evaluate", "run.mdnn", "data.npz", "--backend", "numpy"),
        "options": command("info", "run.mdnn")["options"],
        "changes": [new - old for new, old in zip(after, before, strict=True)],
    }
