"""Layers, and the symbolic tensors that connect them into graphs. Each is made from the other.

A layer knows geometry only. A subclass overrides `_output_shape` and `_emit`, and as needed
`_weights` and `_connect`. Shapes leave the batch out and have channels last. These hooks have
underscores to stay clear of users' own attributes; other modules reach them through a `Node`.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, Protocol, cast

import numpy as np

from minidnn import arguments
from minidnn.buffers import Array, Buffer, Shape
from minidnn.errors import ArgumentError, ShapeError, StateError
from minidnn.ir.tables import Connections, Position, checked_position
from minidnn.ir.tape import Tape

Option = str | None
LAYERS = arguments.Registry()
_serials = itertools.count()


def combined(function: str, a: Any, b: Any) -> Tensor:
    """A function of two tensors, or of a tensor and a constant. See layers/formulas.py."""
    tensors = [operand for operand in (a, b) if isinstance(operand, Tensor)]
    if not tensors or a is None or b is None:
        raise ArgumentError(
            f"{function}: expected a tensor with a tensor, number or array, "
            f"got {type(a).__name__} and {type(b).__name__}"
        )
    constant = [] if len(tensors) == 2 else [a, True] if tensors[0] is b else [b]
    kind, *settings = ["nn.MatMul"] if function == "matmul" else ["nn.Arithmetic", function]
    return Tensor(LAYERS[kind](*settings, *constant), tensors, None)


def _operators(function: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return lambda a, b: combined(function, a, b), lambda b, a: combined(function, a, b)


class Part(NamedTuple):
    """A named network inside another, by its first and last values.

    On a tensor these are origins, and in a topology or blueprint the numbers of values.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Tensor:
    """The output of a layer, or an input, in a graph that is being described.

    It takes `+ - * / ** @` with tensors, numbers and arrays, which have no batch axis, and indices
    such as `x[:, 1:, ::2]`, which have one. `nn.math` has functions of it.

    It is made after all that it reads and never rewired, so the order of making is one in which
    the layers can run.
    """

    name: str | None = None
    # The named networks that end here, and how its layer came, if it came with a nested network.
    parts: tuple[Part, ...] = ()
    nesting: Literal["copied", "shared"] | None = None

    def __init__(
        self,
        layer: Layer | None,
        inputs: Sequence[Tensor],
        shape: Shape | None,
        data_format: str | None = None,
        like: Tensor | None = None,
    ) -> None:
        """A network makes its own tensors, which have its `data_format`.

        Each stands for the one that it is `like`, so that a new graph can be cut using either.
        """
        self._layer, self._given, self._shape = layer, tuple(inputs), shape
        self._serial = next(_serials)
        self._origin: int = like.origin if like else self._serial
        self._data_format = data_format
        # For a user's Input: the layout in which a network last read its shape.
        self._read_as = "channels_last"
        if like:
            self.name, self.parts = like.name, like.parts

    @property
    def layer(self) -> Layer | None:
        """The layer that makes it, or None for an input."""
        return self._layer

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """What its layer was called on."""
        return self._given

    @property
    def origin(self) -> int:
        """Equal for a tensor and for all that stand for it."""
        return self._origin

    @property
    def data_format(self) -> str | None:
        """That of the network whose own tensor this is. Its `shape` then has channels last."""
        return self._data_format

    @property
    def shape(self) -> Shape:
        """Without the batch axis. Before a network is built, inputs count as channels-last."""
        if self._shape is None:
            for tensor in upstream([self], until=lambda tensor: tensor._shape is not None):
                if tensor.layer is not None and tensor._shape is None:
                    tensor._shape = infer(tensor.layer, operands_of(tensor.layer, tensor.inputs))
        assert self._shape is not None
        return self._shape

    def __repr__(self) -> str:
        return f"<output of {label(self.layer)}>" if self.layer else f"<Input {self._shape}>"

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __iter__ = None  # Or Python would iterate by index.

    def __neg__(self) -> Tensor:
        return self * -1

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return Tensor(LAYERS["nn.Function"]("abs"), [self], None)

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor(cast(Any, LAYERS["nn.Index"]).of(key), [self], None)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Tensor:
        """NumPy's arrays and scalars on the left of an operator come here."""
        operators = (np.add, np.subtract, np.multiply, np.divide, np.power, np.matmul)
        if function not in operators or method != "__call__" or options:
            self.__array_function__(function)
        return combined(function.__name__, *operands)

    def __array_function__(self, function: Any, *arguments: Any) -> NoReturn:
        raise ArgumentError(
            f"np.{function.__name__} needs values, and a tensor has none until its network runs: "
            "use operators (not in place on an array), nn.math and layers"
        )


class Input(Tensor):
    """Where a `Graph` starts: `x = Input((28, 28, 1)); Graph(x, Conv2D(8, 3)(x))`.

    `shape` leaves the batch out, and errors quote `name`.
    """

    def __init__(self, shape: Sequence[int], *, name: Option = None) -> None:
        super().__init__(None, (), arguments.integers("Input", "shape", shape))
        self.name = arguments.optional_text("Input", "name", name)


def upstream(
    tensors: Sequence[Tensor], until: Callable[[Tensor], bool] = lambda tensor: False
) -> list[Tensor]:
    """These and all that they are made from, oldest first, looking no further than `until`."""
    found, pending = set(tensors), list(tensors)
    while pending:
        tensor = pending.pop()
        if not until(tensor):
            pending += set(tensor.inputs) - found
            found.update(tensor.inputs)
    return sorted(found, key=lambda tensor: tensor._serial)


class Weight(NamedTuple):
    name: str
    shape: Shape
    # A constant, or a function of a generator and the default initialiser's name.
    initial: float | Callable[[np.random.Generator, str], Array]
    is_statistic: bool = False


class Slot(NamedTuple):
    """Where one weight array lies in a network's arenas."""

    label: str
    buffer: Buffer


class WeightStore(Protocol):
    def get(self, slots: Sequence[Slot]) -> list[Array]: ...
    def set(self, owner: str, slots: Sequence[Slot], arrays: Sequence[Any]) -> None: ...
    def gradients(self, slots: Sequence[Slot]) -> list[Array]: ...


class Home:
    """A built layer's place in its network: its weights, its first use and the shapes read there.

    That use refers to the layer, so holding it would make a cycle that kept the weights alive
    after `del net`. If the layer outlives it, it is made again.
    """

    def __init__(
        self, store: WeightStore, slots: list[Slot], use: Tensor, shapes: list[Shape]
    ) -> None:
        self.store, self.slots, self.shapes = store, slots, shapes
        # In a part that `get_layer` gave: the layer of the whole, which is frozen with this one.
        self.whole: Layer | None = None
        self._use = weakref.ref(use)
        self._kind, self._fields = type(use), {**vars(use), "_layer": None}

    def first_use(self, layer: Layer) -> Tensor:
        use = self._use()
        if use is None:
            use = object.__new__(self._kind)
            vars(use).update(self._fields, _layer=layer)
            self._use = weakref.ref(use)
        return use


class Layer(arguments.Configured):
    """The base of every layer. To write your own, subclass `CustomLayer`.

    Every layer takes `name`, which is unique in its network, and `backend`, which pins it to
    another backend than the network's. Set `trainable = False` to freeze its weights.
    """

    # How many inputs it takes; None for two or more.
    _arity: ClassVar[int | None] = 1
    # Whether each output position reads only the same input position.
    _pointwise: ClassVar[bool] = False

    name: str | None = None
    backend: str | None = None
    trainable: bool = True
    _home: Home | None = None

    def __init__(self, *, name: Option = None, backend: Option = None, **unknown: Any) -> None:
        if unknown:
            hint = "An activation is a layer of its own. " if "activation" in unknown else ""
            known = ", ".join([*self._argument_names(), "name", "backend"])
            raise ArgumentError(
                f"{self._label} takes no argument {', '.join(unknown)}. {hint}It takes {known}"
            )
        self.name = arguments.optional_text(self._label, "name", name)
        self.backend = arguments.optional_text(self._label, "backend", backend)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":
            value = arguments.flag(self._label, name, value)
            if self._home is not None and self._home.whole is not None:
                self._home.whole.trainable = value
        elif self._home is not None and self._is_fixed(name):
            raise StateError(f"{self._label}: {name} cannot change once the layer is in a network")
        super().__setattr__(name, value)

    def __call__(self, inputs: Tensor | Sequence[Tensor], *stray: Any) -> Tensor:
        """Apply the layer to symbolic tensors. Applying it again shares its weights."""
        if stray:
            raise ArgumentError(f"{self._label}: give several inputs as one list: layer([a, b])")
        return Tensor(self, as_tensors(self._label, inputs), None)

    def __getstate__(self) -> dict[str, Any]:
        if self._home is not None:
            raise StateError(
                f"{self._label} belongs to a network, which holds its weights: copy or pickle that"
            )
        return vars(self)

    @property
    def input(self) -> Any:
        """The tensor that its first use reads, or for a merge a list of them."""
        given = self.output.inputs
        return given[0] if len(given) == 1 else list(given)

    @property
    def output(self) -> Tensor:
        """The tensor that its first use makes, for starting or ending a new Graph."""
        return self._built().first_use(self)

    def get_weights(self) -> list[Array]:
        """Copies of its arrays, in the order that the layer's class describes."""
        home = self._built()
        return home.store.get(home.slots)

    def set_weights(self, arrays: Sequence[Any]) -> None:
        """Replace its arrays, given as `get_weights` returns them. All change, or none."""
        home = self._built()
        home.store.set(self._label, home.slots, arrays)

    def get_gradients(self) -> list[Array]:
        """For trainable weights, from the last `backward` or training step."""
        home = self._built()
        return home.store.gradients(home.slots if self.trainable else [])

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

    @property
    def _label(self) -> str:
        return label(self)

    def _is_fixed(self, attribute: str) -> bool:
        return attribute in ("name", "backend", *self._argument_names())

    @property
    def _pool_to_undo(self) -> Layer | None:
        """For max unpooling, the layer whose winners it reads."""
        return getattr(self, "pool", None)

    def _infer(self, shapes: Sequence[Shape]) -> Shape:
        if type(self)._emit is Layer._emit:
            raise ArgumentError(f"{self._label}: to write a layer, subclass nn.CustomLayer")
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

    def _look_up(
        self, direction: Callable[[Connections, Any], list[Position]], position: Any
    ) -> list[Position]:
        tables = self._tables(*self._built().shapes)
        if tables is None and not self._pointwise:
            raise StateError(f"{self._label} is not a spatial layer, so it has no tables")
        try:
            if tables is None:
                return [checked_position(position, self.output.shape[:-1])]
            return direction(tables, position)
        except ShapeError as error:
            raise ShapeError(f"{self._label}: {error}") from None


def label(layer: Layer) -> str:
    """What messages call it."""
    return type(layer).__name__ + (f" {layer.name!r}" if layer.name else "")


def home_of(layer: Layer) -> Home | None:
    return layer._home


def is_built(layer: Layer) -> bool:
    return home_of(layer) is not None


def pool_to_undo(layer: Layer) -> Layer | None:
    return layer._pool_to_undo


def infer(layer: Layer, operands: Sequence[Tensor]) -> Shape:
    """The shape that the layer makes of these, which it checks."""
    return layer._infer([operand.shape for operand in operands])


def operands_of(
    layer: Layer, given: Sequence[Tensor], earlier: Sequence[Tensor] = ()
) -> list[Tensor]:
    """What one use reads. Unpooling adds the input and output of a use of its pool.

    That is the latest use that fits: one that led to its input, or else any `earlier` one.
    """
    pool = pool_to_undo(layer)
    if pool is None:
        return list(given)
    if len(given) != 1:
        raise ShapeError(f"{label(layer)}: expected 1 input, got {len(given)}")
    uses = [tensor for tensor in (*earlier, *upstream(given)) if tensor.layer is pool]
    if not uses:
        raise ShapeError(
            f"{label(layer)}: its pool, {label(pool)}, must be in the network and be applied "
            "before it. A pool that came after it would form a cycle"
        )
    use = next((use for use in reversed(uses) if use.shape == given[0].shape), uses[-1])
    return [given[0], use.inputs[0], use]


def as_tensors(owner: str, value: Any) -> list[Tensor]:
    tensors = list(value) if isinstance(value, list | tuple) else [value]
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        hint = ": to run arrays, use a network's predict" if isinstance(value, np.ndarray) else ""
        raise ArgumentError(
            f"{owner}: expected nn.Input or the outputs of layers, got {type(value).__name__}{hint}"
        )
    return tensors
