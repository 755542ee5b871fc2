"""Every built-in layer, in the settings that change how it is exported."""

import itertools

import numpy as np

import minidnn as nn
from support.onnx_models import shake_weights

SHAPES = {1: (11, 4), 2: (9, 7, 4), 3: (5, 6, 7, 2)}
IMAGE = SHAPES[2]


def layer(name, *args, **kwargs):
    return lambda x: getattr(nn, name)(*args, **kwargs)(x)


def unpooled(rank, pool):
    def apply(x):
        pooled = pool(x)
        return getattr(nn, f"MaxUnpool{rank}D")(pooled.layer)(nn.Tanh()(pooled))

    return apply


def ranked_cases(rank):
    def of(kind, *args, **kwargs):
        return layer(f"{kind}{rank}D", *args, **kwargs)

    yield from (
        of("Conv", 6, 3, stride=2, padding="same", groups=2),
        of("Conv", 3, 2, padding=[(3, 0)] * rank, dilation=2, use_bias=False),
        of("MaxPool", 3, 2, 1, ceil_mode=True),
        of("AvgPool", 3, 2, 1, ceil_mode=True, count_include_pad=True),
        of("LPPool", 2, 2, ceil_mode=True),
        of("LPPool", 2.5, 3, 2, 1),
        of("LPPool", 1, 2, signed=True),
        of("AdaptiveMaxPool", 3),
        of("AdaptiveAvgPool", 4),
        of("AdaptiveAvgPool", 1),
        of("AdaptiveAvgPool", 12),
        of("GlobalMaxPool"),
        of("GlobalAvgPool"),
        of("AvgUnpool", 3),
        of("AvgUnpool", 3, 2),
        of("AvgUnpool", 1, 2),
        unpooled(rank, of("MaxPool", 2)),
        unpooled(rank, of("MaxPool", 3, 1, 1)),
        unpooled(rank, of("AdaptiveMaxPool", 3)),
        unpooled(rank, of("GlobalMaxPool")),
        layer("LocalResponseNorm", 3, alpha=0.5, k=2),
        layer("LocalResponseNorm", 4, alpha=0.5, beta=0.6),
        layer("BatchNorm", eps=0.1),
        layer("Dense", 3),
        layer("Softmax"),
        layer("LayerNorm", 0.1),
        layer("GroupNorm", 2, 0.1),
        layer("InstanceNorm", 0.1),
        layer("Resize", 8),
        layer("Resize", 4, align_corners=True),
        layer("Resize", 14, "nearest"),
        layer("Resize", 6, grid=[(-0.3, 1.7)] * rank),
        layer("Resize", 6, "nearest", grid=[(4, -0.6)] * rank),
    )
    if rank > 1:
        yield from (of("FractionalMaxPool", 3), of("FractionalMaxPool", 3, 2, random_u=0.9))


PLAIN = ["ReLU", "ReLU6", "SELU", "GELU", "SiLU", "HardSwish", "HardSigmoid", "Sigmoid", "Tanh"]
PLAIN += ["ScaledTanh", "Softplus", "Softsign", "Asinh", "L2Normalize", "ChannelScale", "Flatten"]
IMAGE_CASES = [
    *map(layer, PLAIN),
    layer("LeakyReLU", 0.3),
    layer("ELU", 0.7),
    layer("Power", 3),
    layer("Dropout", 0.3),
    layer("RandomFlip"),
    layer("RandomAffine", 10),
    layer("RandomColor", 0.2),
    layer("RandomErase"),
    layer("GaussianNoise", 0.1),
    layer("RandomShift", 2),
    layer("Rescale", 0.5, -1),
    layer("Rescale", [1, 2, 3, 4], [0, 1, 0, -1]),
    layer("Reshape", (3, -1, 2)),
    layer("Permute", (3, 1, 2)),
    layer("Permute", (2, 1, 3)),
    layer("ZeroPad2D", ((1, 2), (0, 3))),
    layer("Upsample2D", (2, 3)),
    layer("Slice", 1, -1),
    layer("Slice", -4, None, axis=1),
    layer("Conv2D", 3, 3, connection_table=np.eye(4, 3, dtype=bool)),
    layer("ConvTranspose2D", 3, 3, 2, 1, (1, 0)),
    layer("ConvTranspose2D", 6, (2, 3), (3, 2), "same", groups=2),
    layer("ConvTranspose2D", 2, 2, padding=((0, 3), (1, 0)), dilation=2, use_bias=False),
    lambda x: nn.Add()([x, nn.Conv2D(4, 1)(x), nn.Conv2D(1, 1)(x)]),
    lambda x: nn.Multiply()([nn.GlobalAvgPool2D()(x), nn.Conv2D(4, 1)(x)]),
    lambda x: nn.Multiply()([nn.Reshape((7, 36))(x), nn.Reshape((1, 7, 36))(x)]),
    lambda x: nn.Concat()([x, nn.Conv2D(2, 1)(x)]),
    lambda x: nn.Concat(axis=2)([nn.MaxPool2D((1, 2))(x), x]),
]
TABLE = np.arange(1, 29).reshape(7, 4) / 9
FORMULAS = [
    lambda x: (2 - x) / (3 + nn.math.square(x)),
    lambda x: nn.math.log(nn.math.exp(x) + TABLE) * TABLE[:, :1],
    lambda x: nn.math.sqrt(nn.math.abs(x)) ** TABLE - 1.5 ** nn.math.erf(x),
    lambda x: nn.math.maximum(x, nn.math.minimum(-x, 0.5)),
    lambda x: nn.math.clip(nn.math.stop_gradient(x), -1, 2),
    lambda x: x - nn.math.mean(x, axis=(1, 2), keepdims=True),
    lambda x: nn.math.max(x, axis=1) / nn.math.sum(nn.math.abs(x)),
    lambda x: x @ TABLE.T,
    lambda x: x @ TABLE[0],
    lambda x: TABLE.T @ x,
    lambda x: x @ nn.Permute((1, 3, 2))(x),
    lambda x: x[:, ::-2, 3, None, 1:],
]
# After a convolution, values have their channels first.
IMAGE_CASES += FORMULAS + [lambda x, f=f: f(nn.Conv2D(4, 1)(x)) for f in FORMULAS]
SIGNAL_CASES = [
    layer("Upsample1D", 3),
    lambda x: nn.LogMel(1000, bands=3, window=0.019, hop=0.004)(nn.Reshape((-1, 1))(x)),
    layer("ConvTranspose1D", 3, 3, 2, 1, 1),
    *(
        layer(kind, 3, sequences, bidirectional)
        for kind in ("RNN", "GRU", "LSTM")
        for sequences, bidirectional in itertools.product((False, True), repeat=2)
    ),
    lambda x: nn.GRU(2)(nn.Conv1D(3, 2)(x)),
]
CASES = [(SHAPES[rank], case) for rank in SHAPES for case in ranked_cases(rank)]
CASES += [(IMAGE, case) for case in IMAGE_CASES]
CASES += [(SHAPES[1], case) for case in SIGNAL_CASES]


def build(shape, apply, data_format="channels_last", backend="numpy"):
    start = nn.Input(shape if data_format == "channels_last" else (shape[-1], *shape[:-1]))
    return shake_weights(nn.Graph(start, apply(start), backend, data_format=data_format))


WINDOW_SHAPES = [(6, 2), (7, 6, 2), (5, 7, 6, 1)]
WINDOW_KINDS = [("Max", {}), ("Avg", {}), ("Avg", {"count_include_pad": True}), ("LP", {"p": 3})]


def window_grid():
    paddings = [0, 1, [(0, 2)], [(3, 1)], "same"]
    for kernel, stride, dilation, padding, ceil_mode in itertools.product(
        (1, 2, 3), (1, 2, 4), (1, 2), paddings, (False, True)
    ):
        yield {
            "kernel_size": kernel,
            "stride": stride,
            "dilation": dilation,
            "padding": padding,
            "ceil_mode": ceil_mode,
        }


def windows(shape, kind, settings):
    """A network with an output for each window of the grid."""
    rank, start, outputs = len(shape) - 1, nn.Input(shape), []
    for window in window_grid():
        if isinstance(window["padding"], list):
            window["padding"] = window["padding"] * rank
        y = getattr(nn, f"{kind}Pool{rank}D")(**window, **settings)(start)
        try:
            outputs += [y] if y.shape else []
        except nn.ShapeError:
            continue  # A window that sees only padding.
    assert len(outputs) > 100
    return nn.Graph(start, outputs, "numpy")
