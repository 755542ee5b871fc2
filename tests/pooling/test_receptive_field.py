"""Receptive fields against what really changes an output: one input pixel at a time."""

import numpy as np
import pytest

import minidnn as nn


def chain(*layers):
    def apply(x):
        for layer in layers:
            x = layer(x)
        return x

    return apply


def two_branches(x):
    """Channels 0 and 1 see a row, and 2 and 3 a column."""
    return nn.Concat()([nn.Conv2D(2, size, padding="same")(x) for size in ((1, 3), (3, 1))])


def shared_twice(x):
    conv = nn.Conv2D(2, 2)
    return nn.ReLU()(conv(conv(x)))


def gated(x):
    rows = nn.AvgPool2D((1, 2), (1, 9))(x)
    column = nn.Reshape((7, 2))(nn.Slice(5, 6, axis=1)(x))
    return nn.Add()([nn.Multiply()([x, rows]), column])


GRAPHS = {
    "stack": lambda: chain(nn.Conv2D(3, 2, padding=1, dilation=2), nn.ReLU(), nn.MaxPool2D(2, 3)),
    "adaptive": lambda: chain(nn.LPPool2D(2, 2, 1), nn.BatchNorm(), nn.AdaptiveAvgPool2D((7, 4))),
    "padding only": lambda: chain(nn.Conv2D(1, 1, padding=1)),
    "moves": lambda: chain(
        nn.ZeroPad2D(((2, 0), (1, 1))), nn.Slice(1, 5, 2), nn.Permute((2, 1, 3)), nn.Conv2D(1, 2)
    ),
    "channels become space": lambda: chain(nn.Permute((3, 1, 2)), nn.MaxPool2D((1, 2))),
    "reshape": lambda: chain(nn.Flatten(), nn.Dropout(0.5), nn.Reshape((28, 3)), nn.AvgPool1D(2)),
    "dense rows": lambda: chain(nn.Reshape((6, 14)), nn.Dense(3), nn.Reshape((9, 2))),
    "transposed": lambda: chain(nn.MaxPool2D(2), nn.ConvTranspose2D(2, (3, 1), 2, (1, 0))),
    "spread": lambda: chain(nn.AvgPool2D(3), nn.AvgUnpool2D(3, 2), nn.Upsample2D((1, 2))),
    "residual": lambda: lambda x: nn.Add()([x, nn.Conv2D(2, (1, 2), 1, "same", 2)(x)]),
    "side by side": lambda: lambda x: nn.Concat(axis=2)([x, nn.MaxPool2D((1, 3))(x)]),
    "broadcast": lambda: gated,
    "shared": lambda: shared_twice,
    "global gate": lambda: lambda x: nn.Multiply()([x, nn.GlobalAvgPool2D()(x)]),
    **{
        f"first channel after {name}": lambda make=make: chain(two_branches, make(), nn.Slice(0, 1))
        for name, make in {
            "tanh": nn.Tanh,
            "rescale": lambda: nn.Rescale([1, 2, 3, 4]),
            "scale": nn.ChannelScale,
            "norm": nn.BatchNorm,
            "pool": lambda: nn.AvgPool2D(2),
            "softmax": nn.Softmax,
            "l2": nn.L2Normalize,
            "narrow lrn": lambda: nn.LocalResponseNorm(3),
            "wide lrn": lambda: nn.LocalResponseNorm(5),
            "dense": lambda: nn.Dense(2),
            "conv": lambda: nn.Conv2D(2, 1),
            "groups": lambda: nn.Conv2D(6, 1, groups=2),
            "transposed groups": lambda: nn.ConvTranspose2D(2, 1, groups=2),
        }.items()
    },
}


def poisoned(net):
    """For each input position, the outputs that a NaN there turns to NaN."""
    *plane, channels = net.input_shape
    cells = list(np.ndindex(*plane))
    x = np.where(np.eye(len(cells)), np.nan, 1).reshape(-1, *plane, 1).repeat(channels, axis=-1)
    return dict(zip(cells, np.isnan(net.predict(x)), strict=True))


@pytest.mark.parametrize("make", GRAPHS.values(), ids=GRAPHS)
def test_the_field_is_where_a_nan_reaches_the_output_from(make):
    x = nn.Input((6, 7, 2))
    net = nn.Graph(x, make()(x), "numpy")
    reached = poisoned(net)
    for position in np.ndindex(net.output_shape[:-1]):
        expected = [cell for cell, outputs in reached.items() if outputs[position].any()]
        assert net.receptive_field(net.layers[-1], position) == expected


def test_flat_outputs():
    layers = [nn.MaxPool2D(2), nn.Flatten(name="flat"), nn.Dense(3, name="dense")]
    net = nn.Sequential(layers, (3, 5, 2), "numpy")
    assert net.receptive_field("flat", 3) == [(0, 2), (0, 3), (1, 2), (1, 3)]
    for name, position in (("flat", ()), ("dense", ()), ("dense", (2,))):
        assert net.receptive_field(name, position) == list(np.ndindex(2, 4))


def test_a_global_pool_has_one_position():
    net = nn.Sequential([nn.GlobalMaxPool2D(name="all")], (2, 3, 4), "numpy")
    for position in ((), (0, 0)):
        assert net.receptive_field("all", position) == list(np.ndindex(2, 3))


def test_a_connection_table_leaves_branches_out():
    x = nn.Input((3, 3, 1))
    conv = nn.Conv2D(1, 1, connection_table=[[False], [False], [True], [False]])
    net = nn.Graph(x, conv(two_branches(x)), "numpy")
    assert net.receptive_field(conv, (1, 1)) == [(0, 1), (1, 1), (2, 1)]


def test_channels_first_changes_nothing():
    net = nn.Sequential([nn.MaxPool2D(2)], (3, 4, 6), "numpy", data_format="channels_first")
    assert net.receptive_field(net.layers[0], (1, 2)) == [(2, 4), (2, 5), (3, 4), (3, 5)]


def test_a_shared_layer_answers_for_its_first_use():
    x, pool = nn.Input((8, 1)), nn.MaxPool1D(2)
    assert nn.Graph(x, pool(pool(x)), "numpy").receptive_field(pool, 1) == [(2,), (3,)]


def test_several_inputs_get_a_list_each_and_unpooling_reads_both():
    guide, values, pool = nn.Input((5, 1)), nn.Input((2, 1)), nn.MaxPool1D(2)
    unpool = nn.MaxUnpool1D(pool)
    net = nn.Graph([guide, values], [pool(guide), unpool(values)], "numpy")
    assert net.receptive_field(pool, 0) == [[(0,), (1,)], []]
    assert net.receptive_field(unpool, 3) == [[(2,), (3,)], [(1,)]]
    assert net.receptive_field(unpool, 4) == [[], []]


def test_refusals():
    class Mystery(nn.CustomLayer):
        def forward(self, x):
            return x, None

    layers = [nn.MaxPool1D(2, name="before"), Mystery(), nn.ReLU(name="after")]
    net = nn.Sequential(layers, (4, 1), "numpy")
    assert net.receptive_field("before", 1) == [(2,), (3,)]
    with pytest.raises(nn.MinidnnError, match=r"Mystery.*custom layer"):
        net.receptive_field("after", 0)
    with pytest.raises(nn.ShapeError, match=r"'before'.*outside.*\(2,\)"):
        net.receptive_field("before", 2)
    for stranger in (nn.MaxPool1D(2), 0, None):
        with pytest.raises(nn.MinidnnError, match="not a layer of this network"):
            net.receptive_field(stranger, 0)
