"""What every layer shares, and the symbolic tensors that connect layers into graphs.

A layer knows geometry only. A subclass overrides `_output_shape` and `_emit`, and as needed
`_weights` and `_connect`. Shapes leave the batch out and have channels last.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from minidnn import arguments
from minidnn.buffers import Array, Buffer, Shape
from minidnn.errors import ArgumentError, ShapeError, StateError
from minidnn.tables import Connections, Position, checked_position
from minidnn.tape import Tape

if TYPE_CHECKING:
    from numpy.random import Generator

Option = str | None
LAYERS = arguments.Registry()
_serials = itertools.count()


class Tensor:
    """The output of a layer, or an input, in a graph that is being described."""

    def __init__(self, layer: Layer | None, inputs: Sequence[Tensor], shape: Shape | None) -> None:
        self._layer = layer
        self._inputs = tuple(inputs)
        self._shape = shape
        self._serial = next(_serials)
        # A network makes its own tensors. They remember which one each stands for, and the
        # network's layout, so that a new graph can be cut using either.
        self._origin: object = self._serial
        self._data_format: str | None = None
        # For a user's Input: the layout in which a network last read its shape.
        self._read_as = "channels_last"

    @property
    def shape(self) -> Shape:
        """Without the batch axis. Before a network is built, inputs count as channels-last."""
        if self._shape is None:
            assert self._layer is not None
            self._shape = self._layer._infer([tensor.shape for tensor in self._inputs])
        return self._shape


class Input(Tensor):
    """Where a `Graph` starts. `shape` leaves the batch out."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(None, (), arguments.integers("Input", "shape", shape))


class Weight(NamedTuple):
    name: str
    shape: Shape
    # A constant, or a function of a generator and the default initialiser's name.
    initial: float | Callable[[Generator, str], Array]
    is_statistic: bool = False


class WeightStore(Protocol):
    def get(self, layers: Sequence[Layer]) -> list[Array]: ...
    def set(self, owner: str, layers: Sequence[Layer], arrays: Sequence[Any]) -> None: ...
    def gradients(self, layers: Sequence[Layer]) -> list[Array]: ...


class Home(NamedTuple):
    """A built layer's place in its network: the weights, and its first use."""

    store: WeightStore
    tensor: Tensor


class Layer(arguments.Configured):
    # How many inputs it takes; None for two or more.
    _arity: ClassVar[int | None] = 1
    # Whether each output position reads only the same input position.
    _pointwise: ClassVar[bool] = False

    name: str | None = None
    backend: str | None = None
    trainable: bool = True
    _home: Home | None = None
    _named_by_network = False

    def __init__(self, *, name: Option = None, backend: Option = None, **unknown: Any) -> None:
        if unknown:
            hint = ": an activation is a layer of its own" if "activation" in unknown else ""
            raise ArgumentError(f"{self._label} takes no argument {', '.join(unknown)}{hint}")
        for argument, value in (("name", name), ("backend", backend)):
            if value is not None and not (isinstance(value, str) and value):
                raise ArgumentError(f"{self._label}: {argument} must be text, got {value!r}")
        self.name = name
        self.backend = backend

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":
            value = arguments.flag(self._label, name, value)
        elif self._home is not None and self._is_fixed(name):
            raise StateError(f"{self._label}: {name} cannot change once the layer is in a network")
        super().__setattr__(name, value)

    def __call__(self, inputs: Tensor | Sequence[Tensor]) -> Tensor:
        """Apply the layer to symbolic tensors. Applying it again shares its weights."""
        return Tensor(self, as_tensors(self._label, inputs), None)

    @property
    def input(self) -> Tensor:
        return self._built().tensor._inputs[0]

    @property
    def output(self) -> Tensor:
        """Of its first use, if the layer is shared."""
        return self._built().tensor

    def get_weights(self) -> list[Array]:
        return self._built().store.get([self])

    def set_weights(self, arrays: Sequence[Any]) -> None:
        self._built().store.set(self._label, [self], arrays)

    def get_gradients(self) -> list[Array]:
        """For trainable weights, from the last `backward` or training step."""
        return self._built().store.gradients([self])

    def out2in(self, position: Any) -> list[Position]:
        """The input positions that an output position reads, row-major."""
        return self._look_up(Connections.out2in, position)

    def in2out(self, position: Any) -> list[Position]:
        """The output positions that read an input position, row-major."""
        return self._look_up(Connections.in2out, position)

    # What subclasses override.

    def _output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def _weights(self, *shapes: Shape) -> list[Weight]:
        return []

    def _connect(self, *shapes: Shape) -> Connections | None:
        return None

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        """Write the forward ops. The result may have any shape with the output's elements."""
        raise NotImplementedError

    # What the rest of minidnn calls.

    @property
    def _label(self) -> str:
        return type(self).__name__ + (f" {self.name!r}" if self.name else "")

    def _is_fixed(self, attribute: str) -> bool:
        return attribute in ("name", "backend", *self.get_config())

    def _infer(self, shapes: Sequence[Shape]) -> Shape:
        self._check_arity(len(shapes))
        shape = self._output_shape(*shapes)
        arguments.check_size(self._label, "the output", shape)
        return shape

    def _check_arity(self, count: int) -> None:
        if count < 2 if self._arity is None else count != self._arity:
            expected = self._arity or "a list of two or more"
            raise ShapeError(f"{self._label}: expected {expected} input(s), got {count}")

    def _tables(self, *shapes: Shape) -> Connections | None:
        """The connection tables for these input shapes, computed once."""
        known: dict[tuple[Shape, ...], Connections | None] = vars(self).setdefault("_known", {})
        if shapes not in known:
            known[shapes] = self._connect(*shapes)
        return known[shapes]

    def _check_rank(self, shape: Shape, rank: int) -> None:
        if len(shape) != rank + 1:
            axes = ", ".join(("length",) if rank == 1 else ("depth", "height", "width")[-rank:])
            raise ShapeError(
                f"{self._label}: expected an input of rank {rank + 1}, ({axes}, channels), "
                f"got shape {shape}"
            )

    def _built(self) -> Home:
        if self._home is None:
            raise StateError(f"{self._label} is not built yet: put it in a Sequential or Graph")
        return self._home

    def _unbuilt_copy(self) -> Layer:
        twin = copy.copy(self)
        vars(twin).update(_home=None, _known={})
        return twin

    def _look_up(
        self, direction: Callable[[Connections, Any], list[Position]], position: Any
    ) -> list[Position]:
        tables = self._tables(*(tensor.shape for tensor in self.output._inputs))
        if tables is None and not self._pointwise:
            raise StateError(f"{self._label} is not a spatial layer, so it has no tables")
        try:
            if tables is None:
                return [checked_position(position, self.output.shape[:-1])]
            return direction(tables, position)
        except ShapeError as error:
            raise ShapeError(f"{self._label}: {error}") from None


def as_tensors(owner: str, value: Any) -> list[Tensor]:
    tensors = list(value) if isinstance(value, list | tuple) else [value]
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        hint = ": to run arrays, use a network's predict" if isinstance(value, np.ndarray) else ""
        raise ArgumentError(
            f"{owner}: expected nn.Input or the outputs of layers, got {type(value).__name__}{hint}"
        )
    return tensors
