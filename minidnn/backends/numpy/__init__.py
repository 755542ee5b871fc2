"""The reference backend: each op is a short NumPy function, run one after another."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.base import Backend, Runner, State, Timing
from minidnn.backends.numpy import (
    arrays,
    conv,
    losses,
    maps,
    norm,
    pooling,
    random,
    recurrent,
    resampling,
    updates,
)
from minidnn.buffers import Array, Buffer, Space, Storage

# A kernel gets its op's fields, with arrays in place of buffers, and fills the written ones.
KERNELS: dict[type[ops.Op], Callable[[Any], None]] = {
    ops.Conv: conv.forward,
    ops.ConvGradData: conv.grad_data,
    ops.ConvGradWeights: conv.grad_weights,
    ops.Pool: pooling.forward,
    ops.PoolGrad: pooling.grad,
    ops.Resample: resampling.resample,
    ops.Warp: resampling.warp,
    ops.Gather: pooling.gather,
    ops.Scatter: pooling.scatter,
    ops.Map: maps.forward,
    ops.MapGrad: maps.grad,
    ops.Softmax: maps.softmax,
    ops.SoftmaxGrad: maps.softmax_grad,
    ops.Binary: arrays.binary,
    ops.Reduce: arrays.reduce,
    ops.ReduceMax: arrays.reduce_max,
    ops.MatMul: arrays.matmul,
    ops.Recurrent: recurrent.forward,
    ops.RecurrentGrad: recurrent.grad,
    ops.Fill: arrays.fill,
    ops.Copy: arrays.copy,
    ops.Host: arrays.host,
    ops.Moments: norm.moments,
    ops.Norm: norm.forward,
    ops.NormGradWeights: norm.grad_weights,
    ops.NormGradData: norm.grad_data,
    ops.Dropout: random.dropout,
    ops.Jitter: random.jitter,
    ops.Draw: random.draw,
    ops.Motion: random.motion,
    ops.FractionalTables: random.fractional_tables,
    ops.Loss: losses.score,
    ops.Guard: updates.guard,
    ops.Update: updates.update,
    ops.Blend: updates.blend,
    ops.Tally: updates.tally,
}


class NumpyRunner(Runner):
    def __init__(self, program: ops.Program, state: State) -> None:
        self.batch = program.batch
        self.phases = program.phases()
        self.state = state
        self.last_user = {
            buffer.storage: op for op in program.ops for buffer in op.reads + op.writes
        }
        self.live: dict[Storage, Array] = {}
        self.memo: dict[Any, Any] = {}

    def run(self, feeds: Mapping[str, Any], phase: int = 0) -> dict[str, Any]:
        outputs: dict[str, Array] = {}
        # Infinities and NaN are results like any other; Guard reports them in training.
        with np.errstate(all="ignore"):
            for _ in self._execute(self.phases[phase], feeds, outputs):
                pass
        return outputs

    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        timings = []
        start = time.perf_counter()
        with np.errstate(all="ignore"):
            for op in self._execute(self.phases[0], feeds, {}):
                timings.append(Timing(op.layer, type(op).__name__, time.perf_counter() - start))
                start = time.perf_counter()
        return timings

    def _execute(
        self, phase: list[ops.Op], feeds: Mapping[str, Any], outputs: dict[str, Array]
    ) -> Iterator[ops.Op]:
        def array_of(buffer: Buffer) -> Any:
            storage = buffer.storage
            if storage.space is Space.INPUT:
                return buffer.view(feeds[storage.name].reshape(-1))
            if storage.space is Space.STATE:
                return buffer.view(self.state.arenas[storage.name])
            if storage.space is Space.CONSTANT:
                return buffer.view(storage.data)
            if storage.space is Space.OUTPUT:
                return buffer.view(_allocated(outputs, storage.name, storage))
            return buffer.view(_allocated(self.live, storage, storage))

        for op in phase:
            fields = SimpleNamespace(**vars(op.with_buffers(array_of)), memo=self.memo)
            fields.samples = self.batch if all(item.batched for item in op.writes) else 1
            KERNELS[type(op)](fields)
            for buffer in op.reads + op.writes:
                if self.last_user[buffer.storage] is op:
                    self.live.pop(buffer.storage, None)
            yield op


def _allocated(arrays: dict[Any, Array], key: Any, storage: Storage) -> Array:
    if key not in arrays:
        arrays[key] = np.empty(storage.size, storage.dtype)
    return arrays[key]


class NumpyBackend(Backend):
    name = "numpy"
    network_dtypes = ("float32", "float64")

    def compile(self, program: ops.Program, state: State) -> Runner:
        return NumpyRunner(program, state)

    def describe(self) -> str:
        return f"NumPy {np.__version__}"


def create() -> Backend:
    return NumpyBackend()
