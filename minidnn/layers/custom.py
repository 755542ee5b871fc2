"""Layers that users write in NumPy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array, Buffer, Shape
from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import LAYERS, Layer, Weight
from minidnn.ir.tape import Tape

_Class = TypeVar("_Class", bound=type)


class CustomLayer(arguments.Recorded, Layer):
    """Subclass this and write `forward` and `backward`. It runs inside any backend's network.

    Arrays are batched and channels-last. Constructor arguments are saved with the model.

    If `forward` has an argument `training`, it is told whether this is a training pass. If it has
    `rng`, it gets a NumPy generator: in training one seeded by the network's seed and step, so that
    a resumed run draws the same, and otherwise one that always starts alike.
    """

    if TYPE_CHECKING:  # Subclasses choose how many arrays they take.
        forward: Any
        backward: Any
    else:

        def forward(self, x, *more_inputs_then_weights):
            """Return `(y, saved)`, where `saved` is anything that `backward` needs."""
            raise ArgumentError(f"{self._label} must define forward(x), returning (y, saved)")

        def backward(self, saved, dy):
            """Return the gradient of each argument of `forward`: one array, or a tuple."""
            raise ArgumentError(f"{self._label} must define backward(saved, dy) to be trained")

    def initial_weights(self, rng: np.random.Generator, *input_shapes: Shape) -> Sequence[Any]:
        """Arrays to train. `forward` receives them after its inputs."""
        return []

    def output_shape(self, *input_shapes: Shape) -> Sequence[int]:
        """Without the batch axis. By default, found by calling `forward` on ones."""
        weights = self._draw(np.random.default_rng(0), input_shapes)
        arrays = [np.ones((2, *shape), np.float32) for shape in input_shapes]
        arrays += [np.asarray(array, np.float32) for array in weights]
        with np.errstate(all="ignore"):
            y, _ = self._forward(arrays, self._context(len(arrays)))
        if y.ndim < 2 or len(y) != 2:
            raise ShapeError(
                f"{self._label}: forward must keep the batch axis and at least one more, "
                f"but it turned a batch of 2 into shape {y.shape}"
            )
        return y.shape[1:]

    def _is_fixed(self, attribute: str) -> bool:
        return attribute in ("name", "backend")

    def _check_arity(self, count: int) -> None:
        """Any number of inputs will do."""

    @property
    def _pool_to_undo(self) -> None:
        return None

    def _output_shape(self, *shapes: Shape) -> Shape:
        """Kept, so that a user's `forward` is not probed again for each program."""
        known: dict[tuple[Shape, ...], Shape] = vars(self).setdefault("_output_shapes", {})
        if shapes not in known:
            shape = self.output_shape(*shapes)
            known[shapes] = arguments.integers(self._label, "the output shape", shape)
        return known[shapes]

    def _weights(self, *shapes: Shape) -> list[Weight]:
        drawn: list[Array] = []

        def initial(index: int, rng: np.random.Generator, _: str) -> Array:
            if index == 0:  # One call makes them all, since one may be derived from another.
                drawn[:] = self._draw(rng, shapes)
            return drawn[index]

        return [
            Weight(f"weight {index}", array.shape, functools.partial(initial, index))
            for index, array in enumerate(self._draw(np.random.default_rng(0), shapes))
        ]

    def _draw(self, rng: np.random.Generator, shapes: Sequence[Shape]) -> list[Array]:
        arrays = self.initial_weights(rng, *shapes)
        if not isinstance(arrays, list | tuple) or not all(map(np.size, arrays)):
            raise ArgumentError(
                f"{self._label}: initial_weights must return a list of arrays, none of them empty"
            )
        return [np.asarray(array) for array in arrays]

    def _asks_for(self, name: str, arrays: int) -> bool:
        """Whether `forward` has this argument, and none of the arrays goes there."""
        parameters = inspect.signature(self.forward).parameters
        if name not in parameters:
            return False
        kind, is_free = parameters[name].kind, list(parameters).index(name) >= arrays
        return kind is kind.KEYWORD_ONLY or (kind is kind.POSITIONAL_OR_KEYWORD and is_free)

    def _context(self, arrays: int) -> list[str]:
        return [name for name in ("training", "rng") if self._asks_for(name, arrays)]

    def _forward(
        self, arrays: Sequence[Array], asked: Sequence[str], training: bool = False, seed: Any = 0
    ) -> tuple[Array, Any]:
        context = {
            name: np.random.default_rng(seed) if name == "rng" else training for name in asked
        }
        result = self.forward(*arrays, **context)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ArgumentError(
                f"{self._label}: forward must return (y, saved), got {type(result).__name__}"
            )
        return np.asarray(result[0]), result[1]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        operands = (*inputs, *weights)
        y = tape.new(self._output_shape(*(x.shape[1:] for x in inputs)))
        training, asked = tape.training, self._context(len(operands))
        random = (tape.random,) if training and "rng" in asked else ()
        stream = tape.stream() if random else 0

        # The arrays are the backend's own and get reused, so users receive copies.
        def forward(memo: dict[Any, Any], *arrays: Array) -> list[Array]:
            seed = [stream, *arrays[-1].tolist()] if random else 0
            copies = [array.copy() for array in arrays[: len(operands)]]
            values, memo[y] = self._forward(copies, asked, training, seed)
            return self._checked("forward", [values], [y])

        def backward(memo: dict[Any, Any], dy: Array) -> list[Array]:
            result = self.backward(memo.pop(y), dy.copy())
            gradients = result if isinstance(result, tuple | list) else [result]
            return self._checked("backward", gradients, operands)

        tape.host_gradients[tape.emit(ops.Host(forward, (*operands, *random), (y,)))] = backward
        return y

    def _checked(self, method: str, values: Sequence[Any], like: Sequence[Buffer]) -> list[Array]:
        arrays = [np.asarray(value) for value in values]
        found, expected = [array.shape for array in arrays], [buffer.shape for buffer in like]
        if found != expected or any(array.dtype.kind not in "fiub" for array in arrays):
            described = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
            raise ShapeError(
                f"{self._label}: {method} must return real arrays of shapes {expected}, "
                f"got {described or 'none'}"
            )
        return arrays


def register_layer(cls: _Class) -> _Class:
    """Let model files hold this `CustomLayer` subclass, under its name. Works as a decorator."""
    LAYERS.register(cls, CustomLayer)
    return cls
