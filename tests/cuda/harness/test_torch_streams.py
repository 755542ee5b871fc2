"""The PyTorch modules' path for CUDA tensors, with CPU tensors copied in and out in their place."""

from types import SimpleNamespace

import cupy
import pytest
from support.cuda import Foreign

from minidnn.backends.registry import get_backend

torch = pytest.importorskip("torch")
interop = pytest.importorskip("minidnn.interop.torch")
pytestmark = pytest.mark.rung(4)


def test_forward_and_backward_keep_to_the_current_stream_of_pytorch(monkeypatch):
    stream = cupy.cuda.Stream(non_blocking=True)

    class Pretended(interop._CudaMemory):
        @classmethod
        def of(cls, x, backend):
            return cls(get_backend("cupy:0"))

        def array(self, tensor):
            with stream:
                return self.backend.adopt(Foreign(cupy.asarray(tensor.detach().numpy()), stream))

        def tensor(self, array):
            # With no event in between: the result must already be in this stream's order.
            with stream:
                return torch.from_numpy(array.get())

    monkeypatch.setitem(interop._MEMORIES, "cpu", Pretended)
    current = SimpleNamespace(cuda_stream=stream.ptr)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    x = torch.randn(2, 7, 6, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = torch.nn.functional.max_pool2d(x.movedim(-1, 1), 3, 2, 1).movedim(1, -1)
    replays = cupy.counts["replay"]
    y = interop.MaxPool2d_NHWC(3, 2, 1)(x)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, y) for out in (y, expected)))
    assert cupy.counts["replay"] == replays + 2
