"""Layers that are exported from their ops, as a user's subclass of `nn.Layer` is."""

import numpy as np
import pytest
from support import random_programs as programs
from support.onnx_cases import IMAGE, build
from support.onnx_models import assert_same, normal, onnx, operators, run_onnx

import minidnn as nn
from minidnn import ops
from minidnn.graph.layer import Weight
from minidnn.ops import Strided

pytestmark = pytest.mark.ci


class Composed(nn.Layer):
    def __init__(self, emit, shape=IMAGE):
        super().__init__()
        self.emit, self.shape = emit, shape

    def _output_shape(self, *shapes):
        return self.shape

    def _weights(self, *shapes):
        return [Weight("gain", shapes[0][-1:], 1.0)]

    def _emit(self, tape, inputs, weights):
        return self.emit(tape, *inputs, *weights)


def borrowed(layer):
    """The ops of a layer that is otherwise written as ONNX's operator."""

    def emit(tape, x, gain):
        arrays = [
            0.5 + np.abs(normal(*at.shape, seed=n)) for n, at in enumerate(layer._weights(IMAGE))
        ]
        return layer._emit(tape, [x], list(map(tape.constant, arrays)))

    return Composed(emit, layer._output_shape(IMAGE))


def overwritten(tape, x, gain):
    y = tape.pad(x, (1, 0, 0), (10, 7, 4))
    tape.paste(tape.map("tanh", tape.crop(x, (0, 0, 0), (2, 3, 4))), y, (4, 1, 0))
    return y


def interleaved(tape, x, gain):
    y = tape.zeros(tape.new((504,)))
    return tape.emit(ops.Copy(x, y, (252,), Strided((1,)), Strided((2,), 1))).y


LAYERS = {
    "mish": lambda: Composed(
        lambda tape, x, gain: tape.binary("multiply", x, tape.map("tanh", tape.map("softplus", x)))
    ),
    "computed weights": lambda: Composed(
        lambda tape, x, gain: tape.binary("multiply", x, tape.map("sigmoid", gain))
    ),
    "zeros": lambda: Composed(lambda tape, x, gain: tape.zeros(x)),
    "frames that overlap": lambda: Composed(
        lambda tape, x, gain: tape.select(x, (20, 30), Strided((10, 1), 3)), (20, 30)
    ),
    "a run across rows": lambda: Composed(
        lambda tape, x, gain: tape.select(x, (6,), Strided((1,), 2)), (6,)
    ),
    "repeats": lambda: Composed(
        lambda tape, x, gain: tape.select(x, (3, 4), Strided((0, -1), 7)), (3, 4)
    ),
    "overwritten": lambda: Composed(overwritten, (10, 7, 4)),
    "interleaved": lambda: Composed(interleaved, (504,)),
    "conv": lambda: borrowed(nn.Conv2D(6, 3, 2, "same", groups=2)),
    "dense": lambda: borrowed(nn.Dense(3)),
    "batch norm": lambda: borrowed(nn.BatchNorm()),
    "group norm": lambda: borrowed(nn.GroupNorm(2)),
    "local norm": lambda: borrowed(nn.LocalResponseNorm(3, 0.5)),
    "max pool": lambda: borrowed(nn.MaxPool2D(2)),
    "mean pool": lambda: borrowed(nn.AvgPool2D(3, 2, 1, count_include_pad=True)),
    "permute": lambda: borrowed(nn.Permute((3, 1, 2))),
    "pad": lambda: borrowed(nn.ZeroPad2D(((1, 2), (0, 3)))),
    "resize": lambda: borrowed(nn.Resize((4, 11))),
}


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("name", LAYERS)
def test_ops(name, data_format, tmp_path):
    net, path = build(IMAGE, LAYERS[name](), data_format), tmp_path / "model.onnx"
    nn.to_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)
    x = normal(3, *net.input_shape)
    assert_same(run_onnx(path, x), net.predict(x))


class RandomOps(programs.RandomProgram):
    """Forward only, on a layer's tape."""

    def __init__(self, seed, tape, x):
        self.rng, self.tape = np.random.default_rng(seed), tape
        self.arena = tape.constant(normal(programs.WEIGHTS))
        self.values = [tape.map("tanh", x)]


STEPS = [
    *(programs.strided_read, programs.shift, programs.overlapping_pastes, programs.in_place),
    *(programs.overwrite_a_part, programs.overwrite_any, programs.activation, programs.product),
    *(programs.weighted, programs.copied_weights, programs.reduced_weights),
    *(programs.arithmetic, programs.largest),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed, tmp_path):
    def emit(tape, x, gain):
        program = RandomOps(seed, tape, x)
        for step in program.rng.choice(STEPS, 4):
            program.values.append(step(program, program.pick()).reshape(*x.shape))
        return tape.binary("add", *program.values[-2:])

    data_format = ["channels_last", "channels_first"][seed % 2]
    net = build(programs.SHAPE, Composed(emit, programs.SHAPE), data_format)
    nn.to_onnx(net, tmp_path / "model.onnx")
    x = normal(3, *net.input_shape)
    assert_same(run_onnx(tmp_path / "model.onnx", x), net.predict(x))
    assert_same(nn.from_onnx(tmp_path / "model.onnx", "numpy").predict(x), net.predict(x))


def test_arithmetic_between_convolutions_adds_no_transpose(tmp_path):
    def apply(x):
        y = nn.Conv2D(4, 1)(x)
        return nn.Conv2D(2, 1)(nn.math.exp(y * normal(7, 4) - nn.math.mean(y, 1, keepdims=True)))

    nn.to_onnx(build(IMAGE, apply, "channels_first"), tmp_path / "model.onnx")
    assert "Transpose" not in operators(tmp_path / "model.onnx")


def test_a_subclass_with_ops_of_its_own_is_not_written_as_its_base(tmp_path):
    class Doubled(nn.MaxPool2D):
        def _emit(self, tape, inputs, weights):
            return tape.map("affine", super()._emit(tape, inputs, weights), 2.0)

    nn.to_onnx(build(IMAGE, Doubled(2)), tmp_path / "model.onnx")
    x = normal(2, *IMAGE)
    assert_same(run_onnx(tmp_path / "model.onnx", x), 2 * nn.functional.max_pool(x, 2))


def test_an_op_that_is_not_written_names_its_layer(tmp_path):
    net = build(IMAGE, borrowed(nn.AvgUnpool2D(2)))
    with pytest.raises(nn.ModelFileError, match="cannot express these layers: Composed"):
        nn.to_onnx(net, tmp_path / "model.onnx")
