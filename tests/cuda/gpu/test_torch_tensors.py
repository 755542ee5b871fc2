"""Real CUDA tensors, behind slow work that a missing wait would overtake."""

import pytest
import torch
from support.cuda import stripes, tiny_cnn

from minidnn.interop.torch import MaxPool2d_NHWC

pytestmark = pytest.mark.rung(6)
BUSY_CYCLES = 50_000_000


@pytest.fixture(params=["default", "side"])
def stream(request):
    chosen = torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        yield


def late(values):
    """A tensor that holds zeros until the current stream has been busy for a while."""
    result = torch.zeros_like(values)
    torch.cuda._sleep(BUSY_CYCLES)
    return result.copy_(values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_max_pool_with_autograd(stream, dtype):
    torch.manual_seed(0)
    for _ in range(3):  # The first turn compiles, which would hide a race.
        x = late(torch.randn(4, 9, 8, 17, dtype=dtype, device="cuda")).requires_grad_()
        y = MaxPool2d_NHWC(2)(x)
        expected = torch.nn.functional.max_pool2d(x.movedim(-1, 1), 2).movedim(1, -1)
        dy = late(torch.randn_like(y))
        gradients = [torch.autograd.grad(out, x, dy) for out in (y, expected)]
        torch.testing.assert_close(y, expected, rtol=0, atol=0)
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_predict(stream):
    net, (x, _) = tiny_cnn("cupy"), stripes(5)
    expected = torch.from_numpy(net.predict(x))
    found = torch.from_dlpack(net.predict(late(torch.from_numpy(x).cuda())))
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)
