"""Sequential and Graph: the calls that users make on a network."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from minidnn import arguments
from minidnn.backends import Backend
from minidnn.backends.registry import get_backend
from minidnn.buffers import Array, Shape
from minidnn.errors import ArgumentError, ShapeError, StateError
from minidnn.graph.topology import DATA_FORMATS, Topology, channels_last, default_data_format
from minidnn.layers.base import Input, Layer, Tensor, as_tensors
from minidnn.runtime.arrays import as_list, enough_memory
from minidnn.runtime.engine import Cursor, Engine
from minidnn.runtime.parameters import MOMENTS, Parameters
from minidnn.training.callbacks import Callback
from minidnn.training.fitting import fit
from minidnn.training.loop import History
from minidnn.training.optimizers import Optimizer
from minidnn.training.samples import INITIAL_WEIGHTS
from minidnn.training.snapshot import Snapshot
from minidnn.training.trainer import Trainer

if TYPE_CHECKING:
    from minidnn.classify import Prediction

_Network = TypeVar("_Network", bound="Network")
MAX_SEED = 2**63 - 1


class Network:
    """What Sequential and Graph share."""

    def _build(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        backend: str | Backend,
        seed: int | None,
        dtype: Any,
        data_format: str,
        weights: list[Array] | None = None,
    ) -> None:
        owner = type(self).__name__
        arguments.choice(owner, "data_format", data_format, DATA_FORMATS)
        dtype = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
        arguments.choice(owner, "dtype", dtype, ("float32", "float64"))
        if seed is None:
            seed = int.from_bytes(os.urandom(7), "little")
        seed = arguments.integer(owner, "seed", seed, 0, MAX_SEED)

        topology = Topology(inputs, outputs, data_format)
        with enough_memory("the weights"):
            chosen = get_backend(backend, dtype)
            parameters = Parameters(topology.weights, len(outputs), dtype, chosen)
            if weights is None:
                weights = _initial_weights(topology, seed)
            parameters.set(owner, topology.layers, weights)
        self._engine = Engine(topology, parameters, Cursor(seed))
        self._gate = parameters.gate
        self._trainer: Trainer | None = None
        self._class_names: list[str] | None = None
        self.stop_training = False
        # Plain values that are saved with the model.
        self.metadata: dict[str, Any] = {}

        # Last, so that a refused network leaves its layers free for another.
        for tensor in inputs:
            tensor._read_as = data_format
        topology.claim(parameters)

    # Structure.

    @property
    def layers(self) -> list[Layer]:
        return list(self._engine.topology.layers)

    @property
    def input(self) -> Any:
        """The symbolic input, or a list of several, for starting a new Graph."""
        return _bare(self._engine.topology.inputs)

    @property
    def output(self) -> Any:
        return _bare(self._engine.topology.outputs)

    @property
    def input_shape(self) -> Any:
        return _bare(self._engine.input_shapes)

    @property
    def output_shape(self) -> Any:
        return _bare(self._engine.output_shapes)

    @property
    def data_format(self) -> str:
        return self._engine.topology.data_format

    @property
    def dtype(self) -> str:
        return self._engine.parameters.dtype.name

    @property
    def backend(self) -> str:
        return self._engine.parameters.backend.name

    @property
    def trainable(self) -> bool:
        """Whether any layer is. Assigning sets every layer."""
        return any(self._engine.trainable_flags())

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in self.layers:
            layer.trainable = value

    @property
    def class_names(self) -> list[str] | None:
        return self._class_names and list(self._class_names)

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        if names is not None and not self._fits_classes(names):
            raise ShapeError(
                f"class_names: expected one name for each channel of the output "
                f"{self._engine.topology.outputs[0].shape}, got {names!r}"
            )
        self._class_names = None if names is None else [str(name) for name in names]

    def get_layer(self, name: str) -> Layer:
        layers = {layer.name or "": layer for layer in self.layers}
        return layers[arguments.choice("get_layer", "name", name, layers)]

    def __call__(self, inputs: Tensor | Sequence[Tensor]) -> Any:
        """Use this network as a layer. The new network gets copies of its layers and weights."""
        tensors, blueprint = as_tensors("network", inputs), self._engine.topology.blueprint(False)
        if len(tensors) != len(blueprint.input_shapes):
            raise ShapeError(
                f"the network takes {len(blueprint.input_shapes)} input(s), got {len(tensors)}"
            )
        return _bare(blueprint.apply(tensors))

    def receptive_field(self, layer: Layer | str, position: Any) -> Any:
        """The input positions that one output position of `layer` depends on, row-major."""
        from minidnn.diagnostics.receptive_field import receptive_field

        found = self.get_layer(layer) if isinstance(layer, str) else layer
        return receptive_field(self._engine.topology, found, position)

    def summary(self) -> None:
        """Print layers, shapes, parameter counts and multiply-adds per sample."""
        from minidnn.diagnostics.reports import summary

        print(summary(self._engine))

    def profile(self, x: Any, y: Any = None) -> None:
        """Print time, GFLOP/s and kernels per layer: of a training step, or without `y` predict."""
        from minidnn.diagnostics.reports import profile

        twin = copy.deepcopy(self)  # Profiling must not train this network.
        print(profile(twin._engine, None if y is None else twin._compiled("profile"), x, y))

    # Weights.

    def get_weights(self) -> list[Array]:
        return self._engine.parameters.get(self.layers)

    def set_weights(self, arrays: Sequence[Any]) -> None:
        self._engine.parameters.set("set_weights", self.layers, arrays)

    def get_gradients(self) -> list[Array]:
        """For trainable weights, from the last `backward` or training step."""
        return self._engine.parameters.gradients(self.layers)

    def to(self: _Network, backend: str | Backend) -> _Network:
        """Move the weights and optimizer state to another backend."""
        self._gate.write(self._engine.move, get_backend(backend, self.dtype), outside_fit="to")
        return self

    # Running.

    def predict(self, x: Any) -> Any:
        """Outputs in inference mode. Safe to call from many threads."""
        return _bare(self._gate.read(self._engine.predict, x))

    def classify(self, images: Any) -> list[Prediction]:
        """Classify paths, encoded bytes or arrays, prepared as the training images were."""
        from minidnn.classify import classify

        return classify(self, images)

    def forward(self, x: Any, training: bool = False) -> Any:
        """The output, keeping what `backward` needs. Training mode updates batch statistics."""
        training = arguments.flag("forward", "training", training)
        return _bare(self._gate.write(self._engine.forward, x, training))

    def backward(self, dy: Any) -> Any:
        """The gradient for the input of the last `forward`, given the one for its output."""
        return _bare(self._gate.write(self._engine.backward, dy))

    # Training.

    @property
    def optimizer(self) -> Optimizer | None:
        return self._trainer.optimizer if self._trainer else None

    @property
    def loss(self) -> Any:
        return _bare(self._trainer.losses) if self._trainer else None

    @property
    def epoch(self) -> int:
        """How many epochs `fit` has finished."""
        return self._engine.cursor.epoch

    def compile(self, optimizer: Any, loss: Any, *, loss_weights: Any = None) -> None:
        """Choose the optimizer and the loss (one, or one per output). Optimizer state restarts."""
        engine = self._engine
        trainer = Trainer(engine, optimizer, loss, 1.0 if loss_weights is None else loss_weights)

        def restart() -> None:
            for name in MOMENTS:
                engine.parameters.write(engine.parameters.arenas[name], 0)
            engine.cursor.step = 0
            engine.cursor.restart_epoch()
            self._trainer = trainer

        self._gate.write(restart, outside_fit="compile")

    @enough_memory("fit")
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 64,
        validation_data: Any = None,
        shuffle: bool = True,
        callbacks: Sequence[Callback] = (),
        verbose: bool = True,
        validation_split: float = 0.0,
        sample_weight: Any = None,
        class_weight: Any = None,
        comm: Any = None,
    ) -> History:
        """Train `epochs` more epochs on arrays, a data set, or a re-iterable of batches.

        Returns each logged value by epoch. An interrupted epoch over arrays is continued, and
        counts as the first. With `comm`, an MPI communicator, its ranks share each batch.
        """
        train = functools.partial(
            fit,
            self,
            x,
            y,
            epochs=epochs,
            batch_size=batch_size,
            validation_data=validation_data,
            shuffle=shuffle,
            callbacks=callbacks,
            verbose=verbose,
            validation_split=validation_split,
            sample_weight=sample_weight,
            class_weight=class_weight,
            comm=comm,
        )
        return self._gate.fit(train)

    @enough_memory("train_step")
    def train_step(self, x: Any, y: Any, *, sample_weight: Any = None) -> float:
        """One update on one batch. Returns the loss before it."""
        return self._gate.write(
            lambda: self._compiled("train_step").train_step(x, y, sample_weight),
            outside_fit="train_step",
        )

    @enough_memory("evaluate")
    def evaluate(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> dict[str, float]:
        """The loss, and the accuracy or for regression the mean absolute error."""
        trainer = self._compiled("evaluate")
        return trainer.evaluate(trainer.source(x, y, sample_weight))

    # Copies.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole network, atomically. `nn.load` continues exactly where this was."""
        from minidnn.model_file import save

        save(self._snapshot(), path)

    def clone(self, *, seed: int | None = None) -> Network:
        """The same structure and settings with fresh weights; by default from the next seed."""
        seed = (self._engine.cursor.seed + 1) % MAX_SEED if seed is None else seed
        start = Cursor(arguments.integer("clone", "seed", seed, 0, MAX_SEED))
        fresh = self._snapshot()._replace(cursor=start, weights=None, moments=[], metadata={})
        return restore(fresh, self._engine.parameters.backend)

    def with_input_shape(self, shape: Any) -> Network:
        """A copy, weights included, for another input size (one per input, if several)."""
        snapshot = self._snapshot()
        shapes = [
            channels_last(arguments.integers("with_input_shape", "shape", item), self.data_format)
            for item in as_list("shape", shape, [1] * len(self._engine.input_shapes))
        ]
        blueprint = snapshot.blueprint._replace(input_shapes=shapes)
        resized = snapshot._replace(blueprint=blueprint, metadata=copy.deepcopy(self.metadata))
        return restore(resized, self._engine.parameters.backend)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._snapshot(), self.backend)

    def __copy__(self) -> Network:
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Network:
        return restore(copy.deepcopy(self._snapshot(), memo), self._engine.parameters.backend)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {len(self.layers)} layers on {self.backend}: "
            f"{self.input_shape} -> {self.output_shape}>"
        )

    @enough_memory("a copy of the network")
    def _snapshot(self) -> Snapshot:
        parameters = self._engine.parameters

        def take() -> Snapshot:
            trainer, stepped = self._trainer, self._engine.cursor.step > 0
            return Snapshot(
                sequential=isinstance(self, Sequential),
                blueprint=self._engine.topology.blueprint(copy=True),
                data_format=self.data_format,
                dtype=self.dtype,
                cursor=copy.deepcopy(self._engine.cursor),
                weights=self.get_weights(),
                optimizer=copy.copy(self.optimizer),
                losses=list(trainer.losses) if trainer else [],
                loss_weights=list(trainer.loss_weights) if trainer else [],
                moments=[parameters.read(parameters.arenas[name]) for name in MOMENTS if stepped],
                class_names=self.class_names,
                metadata=copy.copy(self.metadata),
            )

        return self._gate.read(take)

    def _compiled(self, call: str) -> Trainer:
        if self._trainer is None:
            raise StateError(f"{call} needs an optimizer and a loss: call compile first")
        return self._trainer

    def _fits_classes(self, names: Any) -> bool:
        channels = self._engine.topology.outputs[0].shape[-1]
        listed = isinstance(names, Sized) and not isinstance(names, str)
        return listed and len(names) in (channels, max(channels, 2))


class Graph(Network):
    """A network between symbolic inputs and outputs, each one tensor or a list.

    Layers that belong to another network are copied with their weights, and `data_format`
    then defaults to that network's. `seed=None` takes a seed from the operating system.
    """

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        backend: str | Backend = "auto",
        seed: int | None = 0,
        *,
        dtype: Any = "float32",
        data_format: str | None = None,
    ) -> None:
        inputs, outputs = as_tensors("Graph inputs", inputs), as_tensors("Graph outputs", outputs)
        if data_format is None:
            data_format = default_data_format(inputs[0])
        self._build(inputs, outputs, backend, seed, dtype, data_format)


class Sequential(Network):
    """Layers in a row. A network in the list is replaced by copies of its layers."""

    def __init__(
        self,
        layers: Sequence[Layer | Network],
        input_shape: Shape | list[int],
        backend: str | Backend = "auto",
        seed: int | None = 0,
        *,
        dtype: Any = "float32",
        data_format: str = "channels_last",
    ) -> None:
        start = Input(arguments.integers("Sequential", "input_shape", input_shape))
        end: Any = start
        for index, layer in enumerate([layers] if isinstance(layers, Layer) else layers):
            if not isinstance(layer, Layer | Network):
                hint = ": call it to make a layer" if isinstance(layer, type) else ""
                raise ArgumentError(f"Sequential: item {index} is not a layer: {layer!r}{hint}")
            if isinstance(layer, Layer) and layer._home is not None:
                raise ArgumentError(
                    f"Sequential: {layer._label} already belongs to a network. Make a new layer, "
                    "or copy its weights by nesting or cutting that network"
                )
            end = layer(end)
        self._build([start], as_tensors("Sequential", end), backend, seed, dtype, data_format)


def restore(snapshot: Snapshot, backend: str | Backend) -> Network:
    """Build the network that a snapshot describes. It takes over the snapshot's layers."""
    network: Network = object.__new__(Sequential if snapshot.sequential else Graph)
    inputs = [Tensor(None, (), shape) for shape in snapshot.blueprint.input_shapes]
    for tensor in inputs:
        tensor._data_format = snapshot.data_format
    outputs, seed = snapshot.blueprint.apply(inputs), snapshot.cursor.seed
    network._build(
        inputs, outputs, backend, seed, snapshot.dtype, snapshot.data_format, snapshot.weights
    )
    if snapshot.optimizer is not None:
        network.compile(snapshot.optimizer, snapshot.losses, loss_weights=snapshot.loss_weights)
    parameters = network._engine.parameters
    for name, values in zip(MOMENTS, snapshot.moments, strict=False):
        parameters.write(parameters.arenas[name], values)
    network._engine.cursor = snapshot.cursor
    network.class_names, network.metadata = snapshot.class_names, snapshot.metadata
    return network


def _initial_weights(topology: Topology, seed: int) -> list[Array]:
    rng = np.random.default_rng([seed, INITIAL_WEIGHTS])
    weights: list[Array] = []
    for layer, specs in topology.weights.items():
        source = topology.sources.get(layer)
        if source is not None and specs:
            weights += source.get_weights()
            continue
        for spec in specs:
            if callable(spec.initial):
                weights.append(spec.initial(rng, topology.default_initializer(layer)))
            else:
                weights.append(np.full(spec.shape, spec.initial))
    return weights


def _bare(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)
