"""`minidnn.interop.torch` against PyTorch's own pooling and a plain loop."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import plain_pooling as plain

import minidnn as nn
from minidnn.backends import registry
from minidnn.backends.numpy import NumpyBackend

torch = pytest.importorskip("torch")
from minidnn.interop.torch import MaxPool2d_NHWC, Pooling  # noqa: E402

pytestmark = pytest.mark.ci


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sample(*shape, dtype=torch.float32):
    return torch.randn(shape or (2, 7, 8, 9)).to(dtype).requires_grad_()


def their_max_pool(x, *window):
    return torch.nn.functional.max_pool2d(x.permute(0, 3, 1, 2), *window).permute(0, 2, 3, 1)


def assert_same_both_ways(found, expected, x):
    dy = torch.randint(-4, 5, expected.shape).to(x.dtype)  # Sums of these are exact in any type.
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    gradients = (torch.autograd.grad(y, x, dy, retain_graph=True) for y in (found, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), ((2, 3), (1, 2), (1, 0), (2, 1))])
def test_max_pool_2d_nhwc(window, dtype, backend):
    x = sample(dtype=getattr(torch, dtype))
    y = MaxPool2d_NHWC(*window, backend=backend)(x)
    assert y.is_contiguous()
    assert_same_both_ways(y, their_max_pool(x, *window), x)


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 4e-3), ("float64", 1e-12)])
@pytest.mark.parametrize("family", plain.FAMILIES)
def test_any_pooling_layer(family, dtype, rtol, backend):
    for _, args, plane in plain.random_pools(family, seed=22, count=3):
        x = sample(2, *plane, 9, dtype=getattr(torch, dtype))
        y = Pooling(plain.make_layer(family, args, plane), backend=backend)(x)
        dy = torch.randn_like(y)
        y.backward(dy)
        expected_y, _, expected_dx = plain.pool(family, args, x.detach().numpy(), dy.numpy())
        assert y.dtype == x.grad.dtype == x.dtype
        assert_allclose(y.detach(), expected_y, rtol, rtol)
        assert_allclose(x.grad, expected_dx, rtol, rtol)


@pytest.mark.parametrize(
    "layer", [nn.LPPool2D(3, 2, 1), nn.AvgUnpool2D(2, 1), nn.Upsample2D(2)], ids=repr
)
def test_gradcheck(layer, backend):
    x = sample(1, 3, 2, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(Pooling(layer, backend=backend), x)


def test_channels_first(backend):
    x, options = sample(), {"data_format": "channels_first", "backend": backend}
    assert_same_both_ways(Pooling(nn.MaxPool2D(2), **options)(x), torch.nn.MaxPool2d(2)(x), x)
    assert_same_both_ways(Pooling(nn.GlobalMaxPool2D(), **options)(x), x.amax((2, 3)), x)


def test_many_calls_before_backward_and_a_retained_graph(backend):
    module, xs = MaxPool2d_NHWC(2, backend=backend), [sample(), sample(), sample(1, 4, 4, 3)]
    ys = [module(module(x)) for x in xs]
    for x, y in 2 * list(zip(xs, ys, strict=True)):
        assert_same_both_ways(y, their_max_pool(their_max_pool(x, 2), 2), x)


def test_strided_inputs_and_gradients(backend):
    base = sample(2, 9, 8, 14)
    x = base.permute(0, 3, 2, 1)[:, ::2]
    y, expected = MaxPool2d_NHWC(2, backend=backend)(x), their_max_pool(x, 2)
    assert_same_both_ways(y, expected, base)
    # The gradient of a sum is one number with strides of 0.
    assert torch.equal(*(torch.autograd.grad(value.sum(), base)[0] for value in (y, expected)))


def test_changes_in_place(backend):
    x = sample()
    y = MaxPool2d_NHWC(2, backend=backend)(x).relu_()
    assert_same_both_ways(y, their_max_pool(x, 2).relu(), x)
    for change_input in (False, True):
        hidden = x * 1
        y = Pooling(nn.LPPool2D(2, 2), backend=backend)(hidden)
        (hidden if change_input else y).mul_(2)
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()


def test_without_gradients_and_with_an_empty_batch(backend):
    module, x, empty = MaxPool2d_NHWC(2, backend=backend), sample(), sample(0, 7, 8, 9)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(module(x), their_max_pool(x, 2))
    assert torch.equal(module(x.detach()), their_max_pool(x, 2))
    assert_same_both_ways(module(empty), their_max_pool(empty, 2), empty)


def test_cpu_tensors_are_shared(monkeypatch):
    addresses = set()

    class Watching(NumpyBackend):
        def compile(self, program, state):
            runner = super().compile(program, state)
            run = runner.run

            def watched(feeds):
                results = run(feeds)
                addresses.update(a.ctypes.data for a in (*feeds.values(), *results.values()))
                return results

            runner.run = watched
            return runner

    monkeypatch.setitem(registry._instances, "watching", Watching())
    x, dy = sample(), torch.randn(2, 3, 4, 9)
    y = Pooling(nn.MaxPool2D(2, backend="watching"))(x)
    (dx,) = torch.autograd.grad(y, x, dy)
    assert {tensor.data_ptr() for tensor in (x, y, dy, dx)} <= addresses


def test_random_windows_follow_torchs_seed_and_mode(backend):
    module, x = Pooling(nn.FractionalMaxPool2D((5, 5)), backend=backend), sample(1, 13, 12, 2)
    torch.manual_seed(1)
    ys = [module(x) for _ in range(6)]
    assert len({y.detach().numpy().tobytes() for y in ys}) > 1
    for y in ys:  # These windows tile the input, so each maximum gets its own value back.
        (dx,) = torch.autograd.grad(y, x, y)
        assert torch.equal(dx, x * torch.isin(x, y))
    torch.manual_seed(1)
    assert torch.equal(module(x), ys[0])

    state = torch.get_rng_state()
    expected = plain.pool("FractionalMaxPool", {"output_size": 5}, x.detach().numpy())[0]
    assert np.array_equal(module.eval()(x).detach(), expected)
    MaxPool2d_NHWC(2, backend=backend)(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_module_copies_and_pickles_and_leaves_its_layer_alone(backend):
    layer, x = nn.MaxPool2D(3, 2, 1), sample()
    net = nn.Sequential([layer], (4, 4, 1), "numpy")
    for module in (Pooling(layer, backend=backend), MaxPool2d_NHWC(3, 2, 1, backend=backend)):
        module(x)
        assert not module.state_dict()
        assert "kernel_size=(3, 3)" in repr(module)
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert_same_both_ways(twin(x), their_max_pool(x, 3, 2, 1), x)
    assert net.predict(np.ones((1, 4, 4, 1))).shape == (1, 2, 2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MaxPool2d_NHWC(2, 0), "MaxPool2d_NHWC.*stride"),
        (lambda: MaxPool2d_NHWC(9)(sample()), r"MaxPool2d_NHWC.*\(7, 8, 9\).*\(9, 9\)"),
        (lambda: MaxPool2d_NHWC(2)(sample(4, 4, 3)), r"rank 4.*\(4, 4, 3\)"),
        (lambda: MaxPool2d_NHWC(2)(sample(1, 4, 4, 0)), "only the batch may be empty"),
        (lambda: MaxPool2d_NHWC(2)(sample().long()), "int64"),
        (lambda: MaxPool2d_NHWC(2)(sample().to("meta")), "meta"),
        (lambda: MaxPool2d_NHWC(2)(np.ones((1, 4, 4, 1))), "ndarray"),
        (lambda: Pooling(nn.Dense(2)), "pooling layer.*Dense"),
        (lambda: Pooling(nn.MaxUnpool2D(nn.MaxPool2D(2))), "one input.*MaxUnpool2D"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(nn.MinidnnError, match=message):
        call()
