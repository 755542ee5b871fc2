"""Resize, Upsample1D and ConvTranspose1D, against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.recordings import Draws, distance, norm

import minidnn as nn


def compare(pytorch, net, draws, function):
    """`function(torch, x, *weights)` has channels first. All gradients are compared too."""
    x, dy = (
        draws.standard_normal((2, *s), np.float32) for s in (net.input_shape, net.output_shape)
    )
    net.set_weights([draws.standard_normal(item.shape, np.float32) for item in net.get_weights()])

    def question(torch):
        leaves = [torch.tensor(item).double().requires_grad_() for item in (x, *net.get_weights())]
        y = function(torch, leaves[0].movedim(-1, 1), *leaves[1:]).movedim(1, -1)
        return y, *torch.autograd.grad(y, leaves, torch.tensor(dy).double())

    found = net.forward(x, training=True), net.backward(dy), *net.get_gradients()
    for ours, theirs in zip(found, pytorch(question, sketch=True), strict=True):
        assert distance(ours, theirs) < 1e-5 * norm(theirs)


@pytest.mark.parametrize("seed", range(24))
def test_resize(seed, backend, pytorch):
    draws, rank = Draws(seed), (2, 2, 1, 3)[seed % 4]
    mode, align = [("bilinear", False), ("bilinear", True), ("nearest", False)][seed % 3]
    lengths, size = draws.integers(1, 14, (2, rank)).tolist()
    net = nn.Sequential(
        [nn.Resize(size, mode, align)], (*lengths, draws.choice([1, 3, 35])), backend
    )
    linear = {"mode": ("linear", "bilinear", "trilinear")[rank - 1], "align_corners": align}
    how = linear if mode == "bilinear" else {}
    compare(pytorch, net, draws, lambda torch, x: torch.nn.functional.interpolate(x, size, **how))


def test_a_grid_can_follow_a_scale_that_is_not_the_ratio_of_the_sizes(backend, pytorch):
    grid = [(0.5 / scale - 0.5, 1 / scale) for scale in (1.7, 0.6)]
    net = nn.Sequential([nn.Resize((8, 4), grid=grid)], (5, 8, 2), backend)
    how = {"scale_factor": (1.7, 0.6), "mode": "bilinear"}
    compare(pytorch, net, Draws(0), lambda torch, x: torch.nn.functional.interpolate(x, **how))


def test_upsample1d(backend, pytorch):
    net = nn.Sequential([nn.Upsample1D(3)], (5, 19), backend)
    compare(pytorch, net, Draws(0), lambda torch, x: x.repeat_interleave(3, dim=2))


@pytest.mark.parametrize("seed", range(6))
def test_conv_transpose1d(seed, backend, pytorch):
    draws = Draws(seed)
    kernel, stride, dilation, groups = draws.integers(1, 5, 4).tolist()
    how = {"stride": stride, "dilation": dilation, "groups": groups, "padding": seed % 3}
    how["output_padding"] = seed % stride
    net = nn.Sequential([nn.ConvTranspose1D(3 * groups, kernel, **how)], (9, 2 * groups), backend)

    def function(torch, x, weights, bias):
        return torch.conv_transpose1d(x, weights.permute(2, 1, 0), bias, **how)

    compare(pytorch, net, draws, function)


@pytest.mark.parametrize("how", [(), ("bilinear", True), ("nearest",)])
def test_tables_list_exactly_the_cells_that_have_weight(how):
    layer = nn.Resize((7, 2), *how)
    net = nn.Sequential([layer], (4, 6, 1), "numpy")
    weights = net.predict(np.eye(24).reshape(24, 4, 6, 1)).reshape(4, 6, 7, 2)
    assert_allclose(weights.sum((0, 1)), 1, rtol=1e-6)
    for output in np.ndindex(7, 2):
        cells = [tuple(cell) for cell in np.argwhere(weights[(..., *output)])]
        assert layer.out2in(output) == net.receptive_field(layer, output) == cells
    for cell in np.ndindex(4, 6):
        assert layer.in2out(cell) == [tuple(output) for output in np.argwhere(weights[cell])]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Resize(0), "size"),
        (lambda: nn.Resize(1.5), "size .* integer"),
        (lambda: nn.Resize((2, 2, 2)), "one entry for each spatial axis"),
        (lambda: nn.Resize(2, "bicubic"), "one of bilinear, nearest"),
        (lambda: nn.Resize(2, "nearest", True), "align_corners needs mode 'bilinear'"),
        (lambda: nn.Resize(2, grid=(0, 1)), r"\(start, step\) for each axis"),
        (lambda: nn.Resize(2, grid=[(0, 1)]), "grid .* one entry for each"),
        (lambda: nn.Resize(2**20), "past the limit"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(nn.MinidnnError, match=message):
        nn.Sequential([make()], (4, 4, 3), "numpy")
