"""Writes the files in golden/ that are missing. It never replaces one.

Each model stops in the middle of its second epoch. Beside it, an .npz holds a data set, what the
model predicted for it, and its loss and weights after the rest of that epoch, which is one step.
For a new class or argument, add a new model here and run `python tests/files/make_golden.py`.
"""

import tempfile
from pathlib import Path

import numpy as np

import minidnn as nn

FOLDER = Path(__file__).parent / "golden"
SAMPLES, BATCH_SIZE = 7, 4


def chain(tensor, *layers):
    for layer in layers:
        tensor = layer(tensor)
    return tensor


def side_by_side(tensor, branches):
    """Every branch reaches the output, and so is covered by the expected values."""
    return nn.Concat()([chain(tensor, *branch, nn.Flatten()) for branch in branches])


def pooling_branches(rank):
    def layer(family, *arguments, **options):
        return getattr(nn, f"{family}{rank}D")(*arguments, **options)

    pool = layer("MaxPool", 2, ceil_mode=True)
    return [
        [pool, nn.Tanh(), layer("MaxUnpool", pool)],
        [layer("MaxPool", 2, 3, [(1, 0)] * rank, 2)],
        [layer("AvgPool", 3, 2, 1, True, True), layer("AvgUnpool", 2, 1)],
        [layer("AvgPool", 2, 2, "same", dilation=2)],
        [layer("LPPool", 3, 2, 2, 1, True, dilation=2)],
        [layer("LPPool", 1, 2, signed=True)],
        [layer("AdaptiveMaxPool", 2)],
        [layer("AdaptiveAvgPool", 3)],
        [layer("GlobalMaxPool")],
        [layer("GlobalAvgPool")],
    ]


def classifier():
    table = [[1, 0, 1], [1, 1, 0]]
    layers = [
        nn.Rescale([0.5, 2.0], [0.1, -0.1]),
        nn.RandomFlip(),
        nn.RandomShift(1),
        nn.Conv2D(3, 3, padding="same", use_bias=False, connection_table=table, name="stem"),
        nn.BatchNorm(0.2, 1e-3),
        nn.ReLU(),
        nn.AvgPool2D(2),
        nn.ChannelScale(name="frozen"),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Dense(3, initializer="lecun_normal", backend="numpy"),
    ]
    net = nn.Sequential(layers, (6, 6, 2), "numpy", seed=1)
    net.get_layer("frozen").trainable = False
    adam = nn.Adam(nn.OneCycle(0.05, 20, 0.4, 5, 100), (0.8, 0.99), 1e-4, 0.01, clip_norm=1.0)
    net.compile(adam, nn.SoftmaxCrossEntropy(0.1, ignore_index=2))
    net.class_names = ["cat", "dög", "鳥"]
    net.metadata = {
        "plain": [None, True, -1, 0.5, "text", b"\0\xff"],
        "typed": {1: (2, 3), "scalar": np.float32(1.5), "array": np.eye(2, dtype=np.int16)},
    }
    return net


def activations():
    start = nn.Input((4,))
    plain = (nn.ReLU6, nn.SELU, nn.GELU, nn.SiLU, nn.HardSwish, nn.HardSigmoid, nn.Sigmoid)
    plain += (nn.Tanh, nn.ScaledTanh, nn.Softplus, nn.Softsign, nn.Asinh, nn.L2Normalize)
    branches = [[cls()] for cls in plain]
    branches += [[nn.LeakyReLU(0.2)], [nn.ELU(0.5)], [nn.Power(2)]]
    branches += [[nn.LocalResponseNorm(3, 0.5, 0.6, 2.0)]]
    joined = side_by_side(chain(start, nn.Dense(5), nn.Rescale(3, 0.5)), branches)
    net = nn.Graph(start, chain(joined, nn.Dense(3, False), nn.Softmax()), "numpy", seed=2)
    net.compile(nn.SGD(nn.StepDecay(0.01, 2, 0.5), 0.9, True, 0.01), nn.CrossEntropy())
    return net


def signals():
    start = nn.Input((2, 13))
    features = nn.Conv1D(4, 3, 2, 1, 2, groups=2)(start)
    end = side_by_side(features, pooling_branches(1))
    net = nn.Graph(start, end, "numpy", seed=3, data_format="channels_first")
    adamw = nn.AdamW(nn.CosineDecay(0.05, 10, 0.01), (0.7, 0.9), 1e-4, 0.1, clip_value=0.05)
    net.compile(adamw, nn.MSE())
    return net


def images():
    start = nn.Input((3, 3, 2))
    features = nn.ConvTranspose2D(2, 3, 2, 1, (0, 1), dilation=(2, 1), groups=2)(start)
    branches = [
        *pooling_branches(2),
        [nn.FractionalMaxPool2D(3)],
        [nn.FractionalMaxPool2D((2, 3), 2, 0.3)],
        [nn.Conv2D(1, (3, 2), (3, 2)), nn.Upsample2D((1, 2)), nn.ZeroPad2D(((1, 0), (0, 2)))],
    ]
    end = side_by_side(nn.Conv2D(2, 3, padding="same")(features), branches)
    net = nn.Graph(start, end, "numpy", seed=4)
    net.compile(nn.Adamax(0.02, (0.8, 0.9), 1e-4, 0.01), nn.SigmoidCrossEntropy())
    return net


def volumes():
    start = nn.Input((5, 6, 6, 1))
    branches = [*pooling_branches(3), [nn.FractionalMaxPool3D(2, random_u=0.7)]]
    net = nn.Graph(start, side_by_side(nn.Conv3D(1, 2)(start), branches), "numpy", seed=5)
    net.compile(nn.Adagrad(0.05, 0.1, 0.01, eps=1e-4), nn.MAE(0.2))
    return net


def towers(dtype="float32"):
    left, right, shared = nn.Input((2, 3)), nn.Input((2, 3)), nn.Dense(4)
    first, second = shared(left), shared(right)
    gate = nn.Slice(1, 2, axis=2)(second)
    mixed = nn.Concat(axis=1)([nn.Add()([first, second]), nn.Multiply()([first, gate])])
    ends = [chain(mixed, nn.Permute((2, 1)), nn.Reshape((-1, 2))), gate]
    net = nn.Graph([left, right], ends, "numpy", seed=6, dtype=dtype)
    net.compile(nn.RMSprop(0.01, 0.9, 1e-4, 0.01, 0.5), ["mse", "mae"], loss_weights=[1, 0.25])
    return net


# Format 2.


def sequences():
    front = nn.Sequential(
        [nn.LogMel(800, bands=4, window=0.02, hop=0.015), nn.Reshape((-1, 4)), nn.LayerNorm(1e-3)],
        (64, 1),
        "numpy",
        name="front",
    )
    start = nn.Input((64, 1))
    branches = [
        [nn.RNN(2, nonlinearity="relu")],
        [nn.GRU(2, return_sequences=True), nn.GaussianNoise(0.1), nn.Upsample1D(2)],
        [nn.LSTM(2, bidirectional=True)],
        [nn.ConvTranspose1D(2, 3, 2, name="thawed"), nn.Tanh()],
    ]
    end = nn.Dense(3)(side_by_side(front(start), branches))
    net = nn.Graph(start, end, "numpy", seed=7, name="sequences")
    net.compile(nn.Adam(0.02, eps=1e-4), nn.SoftmaxCrossEntropy(), metrics=["f1", "auc", "top5"])
    net.get_layer("thawed").trainable = False
    net.train_step(np.ones((2, 64, 1)) * np.sin(np.arange(64))[:, None], [0, 1])
    net.get_layer("thawed").trainable = True
    return net


def augmented():
    layers = [
        nn.RandomFlip(vertical=True),
        nn.RandomAffine(20, 0.1, (0.9, 1.1)),
        nn.RandomColor(0.2, 0.2, 0.2),
        nn.RandomErase(0.2, p=0.5),
        nn.Conv2D(4, 3, use_bias=False),
        nn.GroupNorm(2, 1e-3),
        nn.Resize((5, 3), align_corners=True),
        nn.Tanh(),
        nn.InstanceNorm(1e-3),
        nn.Resize(2, "nearest"),
        nn.Flatten(),
    ]
    net = nn.Sequential(layers, (6, 6, 3), "numpy", seed=8)
    net.compile(nn.SGD(0.05, 0.9), nn.Huber(0.5), metrics=["mae"])
    return net


def formulas():
    start = nn.Input((2, 3))
    x = nn.Dense(2)(start)
    mixed = nn.math.exp(-abs(x @ x)) / (2 + x**2) - nn.math.maximum(x[:, ::-1], np.array([0, 0.5]))
    score = nn.math.mean(mixed) + nn.math.max(x)
    net = nn.Graph(start, [mixed, score, nn.Sigmoid()(score)], "numpy", seed=9)
    losses = [
        lambda y, target: nn.math.mean(abs(y - target) ** 1.5),
        nn.Dice() + 0.5 * nn.Focal(1.5),
        nn.BinaryCrossEntropy(),
    ]
    net.compile(nn.SGD(0.05), losses)
    return net


MODELS = {
    "classifier": classifier,
    "activations": activations,
    "signals": signals,
    "images": images,
    "volumes": volumes,
    "towers": towers,
    "towers64": lambda: towers("float64"),
    "sequences": sequences,
    "augmented": augmented,
    "formulas": formulas,
}


class StopAfterOneBatch(nn.Callback):
    def on_batch_end(self, batch, logs):
        self.network.stop_training = True


def listed(value):
    return value if isinstance(value, list) else [value]


def write(name, net):
    rng = np.random.default_rng(0)
    x = [rng.standard_normal((SAMPLES, *shape), np.float32) for shape in listed(net.input_shape)]
    y = [rng.random((SAMPLES, *shape), np.float32) for shape in listed(net.output_shape)]
    if isinstance(net.loss, nn.SoftmaxCrossEntropy | nn.CrossEntropy):
        y = [np.arange(SAMPLES) % 3]
    data = [arrays if len(arrays) > 1 else arrays[0] for arrays in (x, y)]
    with tempfile.TemporaryDirectory() as folder:
        best = nn.ModelCheckpoint(Path(folder, "best.mdnn"), monitor="loss", save_best_only=True)
        for callbacks in ([best, nn.ReduceLROnPlateau("loss")], [StopAfterOneBatch()]):
            net.fit(*data, batch_size=BATCH_SIZE, verbose=False, callbacks=callbacks)
    net.save(FOLDER / f"{name}.mdnn")

    groups = {"x": x, "y": y, "output": listed(net.predict(data[0])), "before": net.get_weights()}
    loss = net.fit(*data, batch_size=BATCH_SIZE, verbose=False)["loss"]
    groups["after"] = net.get_weights()
    arrays = {f"{key}{at}": item for key, group in groups.items() for at, item in enumerate(group)}
    np.savez_compressed(FOLDER / f"{name}.npz", loss=loss, batch_size=BATCH_SIZE, **arrays)


def write_int8(name):
    """Loading derives the integer program anew, so only stored bytes show that it is the same."""
    start = nn.Input((8, 8, 2))
    stem = chain(start, nn.Rescale(0.5), nn.Conv2D(4, 3, padding="same"), nn.BatchNorm(), nn.ReLU())
    block = nn.Add()([stem, chain(stem, nn.Conv2D(4, 3, padding="same", groups=4), nn.SiLU())])
    pools = nn.Concat()([nn.MaxPool2D(2)(block), nn.AvgPool2D(2)(block)])
    ending = nn.Conv2D(6, 3), nn.MaxPool2D(2), nn.BatchNorm(), nn.Flatten(), nn.Dense(3)
    net = nn.Graph(start, chain(pools, *ending), "numpy", seed=10)
    x = np.random.default_rng(0).standard_normal((SAMPLES, 8, 8, 2), np.float32)
    net.forward(x, training=True)
    small = nn.quantize(net, x)
    small.save(FOLDER / f"{name}.mdnn")
    q = small.quantize_input(x)
    np.savez_compressed(FOLDER / f"{name}.npz", x=x, q=q, output=small.predict_int8(q))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, make in MODELS.items():
        if not (FOLDER / f"{name}.mdnn").exists():
            write(name, make())
    if not (FOLDER / "int8.mdnn").exists():
        write_int8("int8")
