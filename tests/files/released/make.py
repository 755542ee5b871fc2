"""Writes the files beside it: what commit b50ae5a stored, and what it then made of each.

Run it with that commit's minidnn, built, and with PyTorch installed:

    PYTHONPATH=CHECKOUT_OF_b50ae5a python tests/files/released/make.py

Never remake a file to make a test pass. A later release gets a folder of its own.
"""

import os
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import minidnn as nn
from minidnn.cli import main
from minidnn.interop.torch import MaxPool2d_NHWC, Pooling
from minidnn.training.trainer import Trainer

FOLDER = Path(__file__).resolve().parent
sys.path += [str(FOLDER.parents[1]), str(FOLDER.parent)]

import make_golden  # noqa: E402
from support import released  # noqa: E402

SHAPES = {"1D": (6, 2), "2D": (4, 5, 2), "3D": (4, 4, 4, 2)}
# By class name, less its rank. All other layers need no arguments.
ARGUMENTS = {
    "AdaptiveAvgPool": (2,),
    "AdaptiveMaxPool": (3,),
    "AvgPool": (3, 2, 1),
    "AvgUnpool": (2, 1),
    "BatchNorm": (0.2, 0.1),
    "Conv": (2, 3, 2, 1),
    "ConvTranspose": (1, 2, 2),
    "Dense": (3,),
    "Dropout": (0.3,),
    "ELU": (0.5,),
    "FractionalMaxPool": (3,),
    "LPPool": (3, 2),
    "LeakyReLU": (0.2,),
    "LocalResponseNorm": (3, 0.5),
    "MaxPool": (2,),
    "Permute": ((2, 1, 3),),
    "Power": (2,),
    "RandomShift": (1,),
    "Rescale": ([2.0, 3.0], 0.5),
    "Reshape": ((-1, 4),),
    "Slice": (1, 2),
    "Upsample": (2,),
    "ZeroPad": (1,),
}


class Interrupt(nn.Callback):
    def on_batch_end(self, batch, logs):
        self.network.stop_training = True


def custom():
    layers = [nn.Conv1D(2, 3), released.LearnedSlope(0.1), nn.Flatten(), nn.Dense(2)]
    net = nn.Sequential(layers, (2, 6), "numpy", seed=7, data_format="channels_first")
    net.compile(nn.SGD(0.05, 0.9), released.ScaledSquares(0.5))
    return net


def nested():
    block = nn.Sequential([nn.Dense(4, False), nn.BatchNorm(), nn.Dropout(0.2)], (4,), "numpy")
    start = nn.Input((4,), name="features")
    net = nn.Graph(start, nn.Dense(3)(nn.Add()([start, block(start)])), "avx", seed=8)
    net.compile(nn.Adam(0.01, eps=1e-4), nn.SoftmaxCrossEntropy())
    return net


def networks():
    """The golden models hold every built-in layer, optimizer, schedule and loss."""
    for name, build in {**make_golden.MODELS, "custom": custom, "nested": nested}.items():
        net = build()
        released.fit(net, epochs=1)
        released.fit(net, epochs=1, callbacks=[Interrupt()])
        yield name, net
    yield "uncompiled", nn.Sequential([nn.Conv2D(2, 2), nn.BatchNorm()], (3, 3, 1), "numpy")


def layers():
    for name in nn.layers.__all__:
        family, rank = (name[:-2], name[-2:]) if name[-2:] in SHAPES else (name, "2D")
        is_unpooling = family == "MaxUnpool"
        given = [getattr(nn, f"MaxPool{rank}")(2)] if is_unpooling else ARGUMENTS.get(family, ())
        yield name, getattr(nn, name)(*given), SHAPES[rank]
    frozen = nn.Dense(2, name="frozen", backend="numpy")
    frozen.trainable = False
    yield "frozen layer", frozen, (3,)
    yield "custom layer", released.LearnedSlope(0.3), (3,)


def symbolic():
    for name, layer, shape in layers():
        yield name, layer, "use_layer", shape
        start = nn.Input(shape)
        assert released.applied(layer, start).shape
        yield f"{name} that knows a shape", layer, "use_layer", shape

    start, pool, shared = nn.Input((4, 4, 2), name="image"), nn.MaxPool2D(2), nn.Conv2D(2, 1)
    end = nn.Add()([shared(start), nn.MaxUnpool2D(pool)(shared(pool(start)))])
    yield "Input", start, "use_input"
    yield "tensors", (start, end), "use_tensors"
    assert end.shape
    yield "tensors that know their shapes", (start, end), "use_tensors"
    nn.Graph(start, end, "numpy")
    yield "Input of a network", start, "use_input"


def training():
    for optimizer in (
        nn.SGD(0.1, 0.9, True, 0.01, clip_norm=0.1),
        nn.Adagrad(0.05, 0.1, 0.01, eps=1e-4),
        nn.Adam(nn.CosineDecay(0.05, 8), (0.8, 0.9), 1e-4, 0.01, clip_value=0.05),
        nn.AdamW(0.05, eps=1e-4, weight_decay=0.1),
        nn.Adamax(0.05, eps=1e-4),
        nn.RMSprop(0.01, 0.9, 1e-4, 0.01, 0.5),
    ):
        yield type(optimizer).__name__, optimizer, "use_optimizer"
    for schedule in (nn.CosineDecay(0.1, 6, 0.01), nn.OneCycle(0.1, 6), nn.StepDecay(0.1, 2, 0.5)):
        yield type(schedule).__name__, schedule, "use_schedule"
    for loss in (
        *(nn.MSE(), nn.MAE(0.2), released.ScaledSquares(0.5)),
        *(nn.CrossEntropy(), nn.SigmoidCrossEntropy(), nn.SoftmaxCrossEntropy(0.1, 2)),
    ):
        yield type(loss).__name__, loss, "use_loss"

    net = released.small_network(nn.AdamW(nn.OneCycle(0.05, 9), eps=1e-4), nn.MAE(0.1))
    yield "history", released.fit(net, epochs=2), "use_mapping"
    yield "optimizer of a network", net.optimizer, "use_optimizer"
    yield "loss of a network", net.loss, "use_loss"
    for callback in (
        nn.Callback(),
        nn.EarlyStopping("loss", patience=2, min_delta=10, restore_best_weights=True),
        nn.ModelCheckpoint("best-{epoch}.mdnn", save_best_only=True),
        nn.CSVLogger("log.csv"),
    ):
        name = type(callback).__name__
        yield name, callback, "use_callback"
        released.use_callback(callback)
        yield f"{name} after fit", callback, "use_callback"


def results():
    x, y = images(2)
    net = nn.Sequential([nn.Rescale(0.01), nn.Flatten(), nn.Dense(3)], x.shape[1:], "numpy")
    net.class_names = ["level", "upright", "checked"]
    yield "Prediction", net.classify(x[0])[0], "use_mapping"
    test = nn.data.Dataset(x[:1], y[:1], net.class_names, paths=["level/0.png"])
    yield "Dataset", nn.data.Dataset(x, y, net.class_names, test), "use_dataset"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/data.npz", x=x, y=y)
        yield "loaded Dataset", nn.data.load(f"{folder}/data.npz"), "use_dataset"

    for name, kind in vars(nn.errors).items():
        if name.endswith("Error") and kind is not nn.DivergenceError:
            yield name, kind("the cause"), "use_error"
    yield "DivergenceError", nn.DivergenceError("the cause", 7), "use_error"
    try:
        nn.Dense(0)
    except nn.ShapeError as error:
        yield "error for a size", error, "use_error"


def modules():
    shape = SHAPES["2D"]
    used = Pooling(nn.LPPool2D(2, 2), data_format="channels_first", backend="numpy")
    yield "MaxPool2d_NHWC", MaxPool2d_NHWC(3, 2, 1), "use_module", shape
    yield "Pooling", Pooling(nn.FractionalMaxPool2D(3)), "use_module", shape
    released.use_module(used, shape)
    yield "Pooling after a call", used, "use_module", shape


def images(per_class):
    rows, columns = np.indices((6, 6)) % 2
    y = np.repeat(np.arange(3), per_class)
    noise = np.random.RandomState(0).uniform(0, 125, (len(y), 6, 6))
    return (np.stack([rows, columns, rows ^ columns])[y] * 130 + noise).astype("u1")[..., None], y


def write_checkpoint():
    """Ctrl-C in the second epoch. A small model is fine-tuned, to keep the file small."""
    x, y = images(10)
    np.savez("data.npz", x=x, y=y)
    layers = [nn.Rescale(1 / 255), nn.Conv2D(3, 3), nn.Tanh(), nn.Flatten(), nn.Dense(2)]
    nn.Sequential(layers, x.shape[1:], "numpy").save("base.mdnn")
    step = Trainer.step

    def interrupting(trainer, *arguments):
        if trainer.engine.cursor.step == 4:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *arguments)

    words = "train data.npz --model base.mdnn --out run.mdnn --backend numpy"
    words += " --epochs 3 --batch-size 7 --lr 0.02 --seed 5 --balance"
    with mock.patch.object(Trainer, "step", interrupting):
        assert main(words.split()) == 128 + signal.SIGINT
    for name in ("data.npz", "run.mdnn"):
        shutil.copy(name, FOLDER)
    return released.use_checkpoint()


def case(thing, use, *arguments):
    """The pickle, how to use what it holds, and the answer."""
    stored = pickle.dumps(thing, protocol=4)
    return stored, use, arguments, getattr(released, use)(pickle.loads(stored), *arguments)


def write():
    answers = {}
    for name, net in networks():
        net.save(FOLDER / f"{name}.mdnn")
        stored, *_, answers[name] = case(net, "use_network")
        (FOLDER / f"{name}.pickle").write_bytes(stored)
    groups = (symbolic, training, results, modules)
    objects = {name: case(*rest) for group in groups for name, *rest in group()}
    index = {"networks": answers, "objects": objects, "checkpoint": write_checkpoint()}
    (FOLDER / "index.pickle").write_bytes(pickle.dumps(index, protocol=4))


if __name__ == "__main__":
    assert not (FOLDER / "index.pickle").exists(), "the files are made once"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write()
