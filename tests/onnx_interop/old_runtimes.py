"""Exports in ONNX Runtime 1.16 and OpenCV 4.6. `.ci/run old-onnx` installs them and runs this."""

import os
import subprocess

import numpy as np
import pytest
from support import old_runtime
from support.onnx_cases import CASES, WINDOW_KINDS, WINDOW_SHAPES, build, windows
from support.onnx_models import assert_same, kinds, predict, random_inputs, shake_weights

import minidnn as nn


def check(runtime, nets, folder, batch=3):
    inputs = [3 * random_inputs(net, batch)[0] for net in nets]
    for number, (net, x) in enumerate(zip(nets, inputs, strict=True)):
        nn.to_onnx(net, folder / f"{number}.onnx")
        np.save(folder / f"{number}.npy", x)
    command = ["/usr/bin/python3", old_runtime.__file__, runtime, folder]
    subprocess.run(command, env={"PYTHONPATH": os.environ["OLD_ONNX_RUNTIME"]}, check=True)
    failures = []
    for number, (net, x) in enumerate(zip(nets, inputs, strict=True)):
        try:
            error = folder / f"{number}.txt"
            assert not error.exists(), error.read_text(encoding="utf-8")
            with np.load(folder / f"{number}.npz") as found:
                assert_same(list(found.values()), predict(net, x))
        except AssertionError as error:
            failures.append(f"{number} {kinds(net)[:9]}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_onnx_runtime_runs_every_layer(data_format, tmp_path):
    check("onnxruntime", [build(*case, data_format) for case in CASES], tmp_path)


def test_onnx_runtime_runs_every_kind_of_window(tmp_path):
    nets = [windows(shape, *kind) for shape in WINDOW_SHAPES for kind in WINDOW_KINDS]
    check("onnxruntime", nets, tmp_path)


def lenet(x):
    for layer in [
        *(nn.Rescale(1 / 3), nn.Conv2D(6, 5, padding="same"), nn.Tanh(), nn.AvgPool2D(2)),
        *(nn.Conv2D(8, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Dropout(0.3)),
        *(nn.Dense(12), nn.ReLU(), nn.Dense(4), nn.Softmax()),
    ]:
        x = layer(x)
    return x


def mobile(activation, gated):
    def apply(x):
        x = nn.Rescale([0.1, 0.2, 0.3][: x.shape[-1]], -0.5)(x) if x.shape[-1] <= 3 else x
        x = nn.BatchNorm()(nn.Conv2D(8, 3, 2, 1, use_bias=False)(x))
        y = activation()(nn.Conv2D(8, 3, padding=1, groups=8)(x))
        if gated:
            gate = nn.Conv2D(8, 1)(nn.Reshape((1, 1, 8))(nn.GlobalAvgPool2D()(y)))
            y = nn.Multiply()([y, nn.HardSigmoid()(gate)])
        return nn.Dense(4)(nn.GlobalAvgPool2D()(nn.Add()([x, nn.Conv2D(8, 1)(y)])))

    return apply


def unet(x):
    skip = nn.ReLU()(nn.Conv2D(4, 3, padding=1)(x))
    y = nn.Conv2D(4, 1)(nn.MaxPool2D(2)(skip))
    ups = [nn.Upsample2D(2)(y), nn.Resize(16)(y), nn.ConvTranspose2D(2, 2, 2)(y)]
    return nn.Sigmoid()(nn.Conv2D(1, 1)(nn.Concat()([skip, *ups])))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_opencv_runs_the_usual_networks(data_format, batch, tmp_path):
    activations = [nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.HardSwish, nn.GELU]
    # OpenCV 4.6 multiplies by a gate only for one sample.
    mobiles = [mobile(activation, gated=batch == 1) for activation in activations]
    nets = [
        build((16, 16, channels), apply, data_format)
        for apply in (lenet, unet, *mobiles)
        for channels in (1, 3)
    ]
    dense = nn.Sequential([nn.Dense(5), nn.ReLU(), nn.Dense(2, use_bias=False)], (7,), "numpy")
    check("opencv", [*nets, shake_weights(dense)], tmp_path, batch)
