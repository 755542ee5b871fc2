"""Pooling outside a network, for `functional` and the torch modules.

Each call runs a program of one or two ops, which the layer itself emits. Arrays are batched and
channels-last: NumPy's, or what the backend's `adopt` returned. They are pooled in float16, float32
or float64, which is their own type unless a `dtype` is given.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minidnn import arguments, ops
from minidnn.backends import Backend, Runner, State
from minidnn.buffers import Array, Buffer, Shape, Space
from minidnn.compiler.autodiff import Gradients
from minidnn.compiler.builder import Builder
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, label
from minidnn.graph.node import node_on
from minidnn.runtime.arrays import enough_memory, on_device_of

CACHED_PROGRAMS = 32
Recipe = tuple[Any, ...]  # The arguments of a function that builds a program.


class Pooler(NamedTuple):
    """A pooling layer as a value, which can be a cache key and keeps nothing between calls."""

    kind: type[Layer]
    settings: tuple[tuple[str, Hashable], ...]

    @staticmethod
    def of(layer: Layer) -> Pooler:
        return Pooler(type(layer), (*layer.get_config().items(), ("name", layer.name)))

    def layer(self) -> Layer:
        settings: dict[str, Any] = dict(self.settings)
        return self.kind(**settings)

    def forward(
        self,
        backend: Backend,
        x: Any,
        *,
        dtype: Any = None,
        indices: bool = False,
        random: Array | None = None,
    ) -> dict[str, Any]:
        """The output "y", and if asked a max pool's "indices". `random` means training mode."""
        dtype = x.dtype if dtype is None else dtype
        recipe: Recipe = (self, tuple(x.shape), dtype, random is not None, indices)
        return _compiled(backend, _forward, *recipe).run({"x": x}, random)

    def backward(
        self, backend: Backend, x: Any, saved: Mapping[str, Any], dy: Any, random: Array | None
    ) -> Any:
        """The gradient for `x`. `saved` needs "indices" for a max pool, and "y" for an LP pool."""
        recipe: Recipe = (self, tuple(x.shape), x.dtype, random is not None)
        arrays = {"x": x, "dy": dy, **saved}
        return _compiled(backend, _backward, *recipe).run(arrays, random)["dx"]


def scatter(backend: Backend, x: Any, indices: Any, plane: Shape, dtype: Any) -> Any:
    """Adds each value to the cell of `plane` that its index names. Indices must be in range."""
    compiled = _compiled(backend, _scatter, tuple(x.shape), dtype, plane)
    return compiled.run({"x": x, "indices": indices}, None)["y"]


class _Compiled:
    """A program and its idle runners. Concurrent calls each get their own."""

    def __init__(self, backend: Backend, program: ops.Program, shape: Shape) -> None:
        self.backend, self.program, self.shape = backend, program, shape
        self.inputs = ops.named_buffers(program.ops, Space.INPUT)
        self.outputs = ops.named_buffers(program.ops, Space.OUTPUT)
        self.idle: list[Runner] = []

    def run(self, arrays: Mapping[str, Any], random: Array | None) -> dict[str, Any]:
        x = arrays["x"]
        if x.shape[0] == 0:  # Made from x, so that the results are on its device.
            with on_device_of(x):
                results = {name: x.astype(buffer.dtype) for name, buffer in self.outputs.items()}
        else:
            with enough_memory("pooling"):
                results = self._run(arrays, random)
        return {name: array.reshape(x.shape[0], *self.shape) for name, array in results.items()}

    def _run(self, arrays: Mapping[str, Any], random: Array | None) -> dict[str, Any]:
        feeds = {
            name: self.backend.take(arrays[name], slice(None), buffer.dtype)
            for name, buffer in self.inputs.items()
            if name != "random"
        }
        if random is not None:
            feeds["random"] = random
        try:
            runner = self.idle.pop()
        except IndexError:
            runner = self.backend.compile(self.program, State({}))
        results = runner.run(feeds)
        self.idle.append(runner)
        return results


@functools.lru_cache(CACHED_PROGRAMS)
def _compiled(
    backend: Backend, build: Callable[..., tuple[Builder, Shape]], *recipe: Hashable
) -> _Compiled:
    """`build` returns its tape, and the shape of one sample of every output."""
    tape, shape = build(*recipe)
    return _Compiled(backend, tape.finish(), shape)


def _traced(
    pooler: Pooler, shape: Shape, dtype: Any, training: bool
) -> tuple[Builder, Buffer, dict[str, Buffer]]:
    """The layer's forward ops, their input and their results."""
    layer, (batch, *sample) = pooler.layer(), shape
    if 0 in sample:
        raise ShapeError(f"{label(layer)}: only the batch may be empty, got shape {shape}")
    arguments.check_size(label(layer), "one sample", shape[1:])
    node = node_on(layer, shape[1:])
    tape = Builder(max(batch, 1), dtype, training)
    x = tape.input("x", shape[1:])
    results = {"y": node.emit(tape, [x], [])}
    last = tape.ops[-1]
    if isinstance(last, ops.Pool) and last.indices:
        results["indices"] = last.indices
    return tape, x, results


def _forward(
    pooler: Pooler, shape: Shape, dtype: Any, training: bool, indices: bool
) -> tuple[Builder, Shape]:
    tape, _, results = _traced(pooler, shape, dtype, training)
    for name, buffer in results.items():
        if name == "y" or indices:
            tape.output(name, buffer)
    return tape, results["y"].shape[1:]


def _backward(pooler: Pooler, shape: Shape, dtype: Any, training: bool) -> tuple[Builder, Shape]:
    """The forward pass's results are fed back in. Random tables are drawn again, from one key."""
    tape, x, results = _traced(pooler, shape, dtype, training)
    forward, gradients = list(tape.ops), Gradients(tape)
    gradients.add(results["y"], tape.input("dy", results["y"].shape[1:]))
    gradients.propagate(forward)
    dx = gradients.of(x)
    assert dx is not None
    tape.output("dx", dx)

    fed = {
        buffer.storage: tape.input(name, buffer.shape[1:], buffer.dtype)
        for name, buffer in results.items()
    }

    def saved(buffer: Buffer) -> Buffer:
        return fed.get(buffer.storage, buffer).reshape(*buffer.shape)

    tape.ops = [op.with_buffers(saved) for op in tape.ops if op is not forward[-1]]
    return tape, shape[1:]


def _scatter(shape: Shape, dtype: Any, plane: Shape) -> tuple[Builder, Shape]:
    batch, *positions, channels = shape
    tape, flat = Builder(max(batch, 1), dtype), (math.prod(positions), channels)
    x, indices = tape.input("x", flat), tape.input("indices", flat, np.int32)
    tape.output("y", tape.emit(ops.Scatter(x, indices, tape.new((math.prod(plane), channels)))).y)
    return tape, (*plane, channels)
