"""minidnn's pooling as PyTorch modules, with autograd. See docs/pooling.md."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidnn import arguments
from minidnn.backends import Backend
from minidnn.backends.registry import get_backend
from minidnn.buffers import Array
from minidnn.errors import ArgumentError, BackendError, DataError, ShapeError, import_extra
from minidnn.graph.layer import Layer
from minidnn.graph.topology import DATA_FORMATS
from minidnn.layers.pooling import FractionalMaxPoolND, LPPoolND, MaxPool2D, Pool
from minidnn.layers.unpooling import Spread
from minidnn.layers.windows import Size
from minidnn.runtime.eager import Pooler

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch", "minidnn.interop.torch")

__all__ = ["MaxPool2d_NHWC", "Pooling"]


@dataclass(frozen=True)
class _HostMemory:
    """Lends CPU tensors to a backend, and its results to PyTorch, with no copy either way."""

    backend: Backend

    @classmethod
    def of(cls, x: torch.Tensor, backend: str) -> _HostMemory:
        return cls(get_backend(backend))

    def in_order(self, x: torch.Tensor) -> AbstractContextManager[None]:
        return nullcontext()

    def array(self, tensor: torch.Tensor) -> Any:
        return tensor.detach().resolve_neg().numpy()

    def tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array)


@dataclass(frozen=True)
class _CudaMemory(_HostMemory):
    """The same for CUDA tensors, through DLPack, on the cupy backend of their own GPU."""

    backend: Any

    @classmethod
    def of(cls, x: torch.Tensor, backend: str) -> _HostMemory:
        return cls(get_backend(f"cupy:{x.device.index}"))

    def in_order(self, x: torch.Tensor) -> AbstractContextManager[None]:
        """CuPy takes on PyTorch's stream, so that neither reuses memory that the other reads."""
        stream = torch.cuda.current_stream(x.device).cuda_stream
        context: AbstractContextManager[None] = self.backend.device.called_from(stream)
        return context

    def array(self, tensor: torch.Tensor) -> Any:
        return self.backend.adopt(tensor.detach().resolve_neg())

    def tensor(self, array: Any) -> torch.Tensor:
        return torch.utils.dlpack.from_dlpack(array)


# By device type. A class here picks the backend for a tensor, and converts in both directions.
_MEMORIES = {"cpu": _HostMemory, "cuda": _CudaMemory}


class _PoolFunction(torch.autograd.Function):
    """All that one call's backward pass needs lives in its `ctx`."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, pooler: Pooler, memory: _HostMemory, random: Array | None
    ) -> torch.Tensor:
        with memory.in_order(x):
            arrays = pooler.forward(
                memory.backend, memory.array(x), indices=ctx.needs_input_grad[0], random=random
            )
            saved = {name: memory.tensor(array) for name, array in arrays.items()}
        # Only LP's gradient reads the output. After the others, a ReLU may work in place.
        y = saved["y"] if issubclass(pooler.kind, LPPoolND) else saved.pop("y")
        ctx.save_for_backward(x, *saved.values())
        ctx.names, ctx.pooler, ctx.memory, ctx.random = list(saved), pooler, memory, random
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        memory = ctx.memory
        with memory.in_order(dy):
            x, *arrays = map(memory.array, ctx.saved_tensors)
            saved = dict(zip(ctx.names, arrays, strict=True))
            dx = ctx.pooler.backward(memory.backend, x, saved, memory.array(dy), ctx.random)
            return memory.tensor(dx), None, None, None


class Pooling(torch.nn.Module):
    """Any pooling layer, `AvgUnpool` or `Upsample2D`, on (batch, *spatial, channels) tensors.

    `backend` computes CPU tensors; by default it is the layer's own, or "auto". CUDA tensors
    go to the cupy backend. In training mode, a random fractional pool draws from PyTorch's
    generator.
    """

    def __init__(
        self, layer: Layer, *, data_format: str = "channels_last", backend: str | None = None
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        if not isinstance(layer, Pool | Spread):
            raise ArgumentError(
                f"{owner}: layer must be a pooling layer of one input, such as nn.AvgPool2D(2), "
                f"got {layer!r}"
            )
        self.data_format = arguments.choice(owner, "data_format", data_format, DATA_FORMATS)
        self.backend = (layer.backend or "auto") if backend is None else backend
        self._pooler, self._rank = Pooler.of(layer), layer._rank
        self._is_random = isinstance(layer, FractionalMaxPoolND) and layer.random_u is None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._check(x)
        if x.dtype is torch.bfloat16:  # As autocast gives; NumPy has no such type.
            return self.forward(x.float()).bfloat16()
        random = None
        if self._is_random and self.training:
            random = np.array([int(torch.randint(2**32, (), device="cpu")), 0], np.uint32)
        channels_first = self.data_format == "channels_first"
        y: torch.Tensor = _PoolFunction.apply(  # type: ignore[no-untyped-call]
            x.movedim(1, -1) if channels_first else x,
            self._pooler,
            _MEMORIES[x.device.type].of(x, self.backend),
            random,
        )
        return y.movedim(-1, 1) if channels_first else y

    def extra_repr(self) -> str:
        return f"{self._pooler.layer()!r}, {self.data_format}, backend={self.backend!r}"

    def _check(self, x: Any) -> None:
        owner = type(self).__name__
        if not isinstance(x, torch.Tensor):
            raise ArgumentError(f"{owner}: expected a tensor, got {type(x).__name__}")
        if x.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise DataError(f"{owner}: expected a floating-point tensor, got {x.dtype}")
        if x.device.type not in _MEMORIES or x.layout is not torch.strided:
            raise BackendError(
                f"{owner}: expected a dense tensor on {' or '.join(_MEMORIES)}, "
                f"got a {x.layout} one on {x.device}"
            )
        if x.ndim != self._rank + 2:
            raise ShapeError(
                f"{owner}: expected a tensor of rank {self._rank + 2} (batch, channels and "
                f"{self._rank} spatial axes), got shape {tuple(x.shape)}"
            )


class MaxPool2d_NHWC(Pooling):
    """`torch.nn.MaxPool2d` for tensors of shape (N, H, W, C)."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Any = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
        backend: str | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation, ceil_mode)
        super().__init__(MaxPool2D(*window, name=type(self).__name__), backend=backend)
