"""Each kind of pooling comes back from a file as it was."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.plain_pooling import FAMILIES, make_layer, random_pools

import minidnn as nn


def assert_survives(layers, shape, path, backend):
    net = nn.Sequential(layers, shape, backend)
    x = np.random.default_rng(19).standard_normal((2, *shape), np.float32)
    net.forward(x, training=True)  # Moves the random counter, which is saved too.
    net.save(path / "pool.mdnn")
    copies = nn.load(path / "pool.mdnn", backend), pickle.loads(pickle.dumps(net))
    y = net.forward(x, training=True)
    dx = net.backward(y)
    for copy in copies:
        assert repr(copy.layers) == repr(net.layers)
        assert_array_equal(copy.forward(x, training=True), y)
        assert_array_equal(copy.backward(y), dx)


@pytest.mark.parametrize("family", FAMILIES)
def test_pools(family, tmp_path, backend):
    by_rank = {len(plane): (args, plane) for _, args, plane in random_pools(family, 20, 15)}
    assert len(by_rank) == (2 if family.startswith("Fractional") else 3)
    for rank, (args, plane) in by_rank.items():
        layers = [make_layer(family, args, plane)]
        if "Max" in family:
            layers.append(getattr(nn, f"MaxUnpool{rank}D")(layers[0]))
        elif family == "AvgPool":
            layers.append(getattr(nn, f"AvgUnpool{rank}D")(3, 2))
        assert_survives(layers, (*plane, 2), tmp_path, backend)


def test_keyword_arguments_and_random_windows(tmp_path, backend):
    layers = [
        nn.FractionalMaxPool2D((9, 8)),
        nn.LPPool2D(1, 2, 1, dilation=(2, 1), signed=True),
        nn.AvgPool2D(2, 1, 1, True, True, dilation=2),
    ]
    assert_survives(layers, (14, 13, 2), tmp_path, backend)
