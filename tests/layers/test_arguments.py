"""Mistakes in arguments and shapes get an error that says what to change."""

import numpy as np
import pytest

import minidnn as nn


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Dense(128, "relu"), "use_bias must be True or False.*layer of its own"),
        (lambda: nn.Dense(128, activation="relu"), "activation is a layer of its own"),
        (lambda: nn.Conv2D(8, 3, step=2), "no argument step. It takes filters, .*stride,"),
        (lambda: nn.Dense(0), "units must be an integer of at least 1, got 0"),
        (lambda: nn.Dense(2.0), "got 2.0"),
        (lambda: nn.Dense(True), "got True"),
        (lambda: nn.Dense(2, initializer="xavier"), "one of he_uniform"),
        (lambda: nn.Dense(2, name=3), "name must be text"),
        (lambda: nn.Conv2D(8, (3, 3, 3)), "kernel_size needs one entry for each of 2 axes"),
        (lambda: nn.Conv2D(8, 3, "same"), "stride must be an integer"),
        (lambda: nn.Conv2D(8, 3, padding="full"), "'same' or 'valid'"),
        (lambda: nn.Conv2D(8, 3, padding=-1), "padding must be an integer of at least 0"),
        (lambda: nn.Conv2D(8, 3, groups=3), "groups 3 must divide filters 8"),
        (lambda: nn.Conv2D(2, 3, connection_table=[[1, 0, 1]]), r"\(input channels, 2\)"),
        (lambda: nn.Conv2D(2, 3, connection_table=[[1, 0], [1]]), r"\(input channels, 2\)"),
        (lambda: nn.Conv2D(2, 3, connection_table=[[1, 2]]), "needs booleans"),
        (lambda: nn.ConvTranspose2D(2, 3, 2, 0, 2), "output_padding .* less than stride"),
        (lambda: nn.BatchNorm(64), "momentum must be .* at most 1"),
        (lambda: nn.BatchNorm(eps=0), "eps must be .* at least 1e-37"),
        (lambda: nn.Dropout(1), "rate must be .* below 1"),
        (lambda: nn.Dropout(float("nan")), "finite"),
        (lambda: nn.Rescale(10**400), "finite"),
        (lambda: nn.Reshape((-1, -1)), "one -1"),
        (lambda: nn.Permute((1, 1)), "each axis once"),
        (lambda: nn.ZeroPad2D("same"), "must be sizes"),
        (lambda: nn.Input((None, 28, 28)), "leave the batch axis out"),
        (lambda: nn.ReLU()(np.ones(3)), "use a network's predict"),
        (lambda: nn.Add()(nn.Input((2,)), nn.Input((2,))), "as one list"),
        (lambda: nn.Sequential([nn.ReLU], (3,)), "call it"),
        (lambda: nn.Sequential([nn.Layer()], (3,), "numpy"), r"subclass nn\.CustomLayer"),
        (lambda: setattr(nn.ReLU(), "trainable", "no"), "True or False"),
        (lambda: nn.SGD(-0.1), "SGD: lr must be"),
        (lambda: nn.SGD(nn.CosineDecay), "call it"),
        (lambda: nn.SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: nn.Adam(betas=0.9), "two numbers"),
        (lambda: nn.Adam(betas=(0.9, 1)), "below 1"),
        (lambda: nn.Adam(clip_norm=0), "above 0"),
        (lambda: nn.OneCycle(0.1, 0), "steps must be"),
        (lambda: nn.SoftmaxCrossEntropy(True), "label_smoothing"),
        (lambda: nn.Sequential([], (3,), "numpy").compile(nn.Adam, "mse"), "class Adam: call it"),
        (lambda: nn.Sequential([], (3,), "numpy").compile("adam", "l2"), "one of softmax_cross"),
    ],
)
def test_bad_argument(call, message):
    with pytest.raises(nn.MinidnnError, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (nn.Conv2D(2, 3), [(28, 28)], r"\(height, width, channels\), got shape \(28, 28\)"),
        (nn.Conv2D(2, 3, dilation=2), [(4, 9, 1)], "larger than its padded input"),
        (nn.Conv1D(4, 1, groups=2), [(5, 3)], "must divide the 3 input channels"),
        (nn.Conv1D(1, 1, connection_table=[[1]]), [(5, 3)], "1 rows, but the input has 3"),
        (nn.Conv2D(1, 1, padding=2**27), [(2, 2, 1)], "past the limit"),
        (nn.ConvTranspose2D(1, 1, padding=1), [(2, 2, 1)], "leaves no output"),
        (nn.Dense(2**20), [(2**20,)], "past the limit"),
        (nn.Dense(2), [(3,), (3,)], "expected 1 input"),
        (nn.Add(), [(3,)], "two or more"),
        (nn.Add(), [(3,), (4,)], "do not broadcast"),
        (nn.Concat(), [(2, 3), (4, 3)], "only along axis -1"),
        (nn.Concat(1), [(2, 3), (4,)], "only along axis 1"),
        (nn.Concat(0), [(3,), (3,)], "axis 0 is the batch"),
        (nn.Slice(2, 2), [(4,)], "non-empty range"),
        (nn.Slice(0, 5), [(4,)], "within axis"),
        (nn.Reshape((5, -1)), [(4, 3)], "cannot reshape"),
        (nn.Permute((2, 1)), [(4, 3, 2)], "do not fit"),
        (nn.Rescale([1, 2]), [(4, 3)], "2 values, but .* 3 channels"),
        (nn.RandomFlip(), [(4,)], "expected"),
    ],
)
def test_bad_shape_names_the_layer(layer, shapes, message):
    inputs = [nn.Input(shape) for shape in shapes]
    with pytest.raises(nn.ShapeError, match=f"{type(layer).__name__} '.*{message}"):
        nn.Graph(inputs, layer(inputs), "numpy")


def test_numpy_numbers_become_plain_ones():
    layer = nn.Conv2D(np.int64(2), np.array([3, 1]), padding=[np.uint8(1), 0], use_bias=np.True_)
    assert repr(layer) == repr(nn.Conv2D(2, (3, 1), padding=(1, 0)))


def test_a_setting_changed_before_building_is_the_one_used_and_saved():
    layer = nn.LeakyReLU()
    layer.negative_slope = 0.5
    assert nn.Sequential([layer], (1,), "numpy").predict([[-2]]) == -1
    assert layer.get_config() == {"negative_slope": 0.5}
