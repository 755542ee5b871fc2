"""What `compile` makes: it takes single steps, and scores data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array
from minidnn.compiler.lowering import Exchange
from minidnn.errors import ArgumentError, DivergenceError, ShapeError, StateError
from minidnn.graph.layer import Tensor, label
from minidnn.graph.topology import Topology
from minidnn.layers.random import Augmentation
from minidnn.runtime.engine import Engine
from minidnn.training.distributed import ALONE, Team
from minidnn.training.interrupts import Shield
from minidnn.training.losses import Loss, Objective, as_loss
from minidnn.training.optimizers import as_optimizer
from minidnn.training.probabilities import ON_LOGITS, final_squash
from minidnn.training.samples import Batch, Samples, Stream, is_dataset

Logs = dict[str, float]
# Logs come from four sums per output: weighted loss, metric, weights, and counted rows.
SUMS = 4
LOSS, METRIC, MASS, COUNTED = range(SUMS)


class Trainer:
    def __init__(self, engine: Engine, optimizer: Any, loss: Any, loss_weights: Any) -> None:
        self.engine = engine
        outputs = engine.topology.outputs
        self.optimizer = as_optimizer(optimizer)
        self.losses = [as_loss(item) for item in _per_output("loss", loss, len(outputs))]
        self.loss_weights = [
            arguments.number("compile", "loss_weights", weight, least=0)
            for weight in _per_output("loss_weights", loss_weights, len(outputs))
        ]
        self.objectives = list(map(_objective, outputs, self.losses))
        names = [tensor.layer.name if tensor.layer else None for tensor in outputs]
        unique = all(names) and len(set(names)) == len(names)
        self._prefixes = [f"{name if unique else f'output{at}'}_" for at, name in enumerate(names)]
        self._objection = _objection_to_augmentation(engine.topology)
        self._sums: list[float] = []
        self._steps = 0  # Since `start_sums`.
        self._running = False
        self.unsettled = False

    @property
    def rule(self) -> ops.Rule:
        return self.optimizer._rule()

    def samples(self, x: Any, y: Any, sample_weight: Any = None) -> Samples:
        return Samples(self.engine, self.objectives, x, y, sample_weight)

    def source(self, x: Any, y: Any, sample_weight: Any = None) -> Iterable[Samples]:
        if y is not None or is_dataset(x):
            return [self.samples(x, y, sample_weight)]
        if sample_weight is not None:
            raise ArgumentError("a stream gives its sample weights in each batch: (x, y, weights)")
        return Stream(self.engine, self.objectives, x)

    def check_augmentation(self) -> None:
        if self._objection:
            raise ShapeError(self._objection)

    def feeds(self, batch: Batch) -> dict[str, Any]:
        cursor, dtype = self.engine.cursor, self.engine.parameters.dtype
        feeds = batch.feeds
        feeds["random"] = cursor.random(batch.share.start)
        feeds["rates"] = np.array(self.optimizer._rates(cursor.step), dtype)
        for index, targets in enumerate(batch.targets):
            scale = self.loss_weights[index] / targets.mass if targets.mass else 0.0
            feeds[f"scale{index}"] = np.array([scale], dtype)
        return feeds

    def program(self, batch: Batch, ranks: Exchange | None = None) -> ops.Program:
        lowering = self.engine.lowering(batch.size, training=True)
        return lowering.train(batch.heads, self.rule, self.optimizer.clip_norm, ranks)

    def train_step(self, x: Any, y: Any, sample_weight: Any) -> float:
        """One whole update, whose loss it returns. The caller holds the gate."""
        self.check_augmentation()
        batch = self.samples(x, y, sample_weight).whole()
        self.start_sums([])

        def whole_step() -> list[float]:
            self.step(batch)
            return self.settle()

        with Shield(self.can_abandon_step).installed() as shield:
            return self.logs(shield.cover(whole_step))["loss"]

    def start_sums(self, sums: list[float]) -> None:
        """Have the next steps add to `sums`, or if that is empty to zeros."""
        self._sums, self._steps = list(sums) or [0.0] * SUMS * len(self.losses), 0
        totals = [total for at, total in enumerate(self._sums) if at % SUMS in (LOSS, METRIC)]
        backend, arenas = self.engine.parameters.backend, self.engine.parameters.state.arenas
        backend.write(arenas["totals"], 0, np.array(totals, np.float64))
        backend.write(arenas["health"], 0, np.zeros(3, np.int32))

    def step(self, batch: Batch, ranks: Exchange | None = None) -> None:
        """Start one update. The caller holds the gate, and calls `settle` sooner or later."""
        engine, optimizer = self.engine, self.optimizer
        settings = self.rule, optimizer.clip_norm, engine.trainable_flags()
        key, feeds = (batch.size, batch.heads, settings, ranks), self.feeds(batch)
        try:
            self._running = True
            engine.run(key, lambda: self.program(batch, ranks), feeds)
        finally:
            self._running = False
        engine.parameters.state.version += 1
        engine.cursor.step += 1
        engine.cursor.draws += 1
        self._steps += 1
        self.unsettled = True
        _add_masses(self._sums, batch)

    def can_abandon_step(self) -> bool:
        """Whether a step is under way that has not reached its guard, and so changed nothing."""
        if not self._running or self.engine.parameters.backend.asynchronous:
            return False
        stopped, overflowed, completed = self._read("health")
        return not (stopped or overflowed) and bool(completed == self._steps)

    def settle(self) -> list[float]:
        """Wait for the steps since `start_sums`, and return the sums."""
        self.unsettled = False
        health = self._read("health")
        if health[ops.STOPPED] or health[ops.OVERFLOWED]:
            cursor, lost = self.engine.cursor, self._steps - health[ops.COMPLETED_STEPS]
            cursor.step -= lost
            cursor.draws -= lost
            self.start_sums([])
            step = cursor.step + (0 if health[ops.OVERFLOWED] else 1)
            cause = "the update" if health[ops.OVERFLOWED] else "the loss or a gradient"
            raise DivergenceError(
                f"training diverged at step {step}: {cause} is not finite. The weights are "
                "still finite; lower the learning rate, scale the inputs, or set clip_norm",
                step,
            )
        sums, totals = self._sums.copy(), self._read("totals")
        sums[LOSS::SUMS], sums[METRIC::SUMS] = totals[0::2], totals[1::2]
        return sums

    def evaluate(self, source: Iterable[Samples], team: Team = ALONE) -> Logs:
        engine, sums = self.engine, np.zeros(SUMS * len(self.losses))

        def add(samples: Samples) -> None:
            for batch in samples.batches(engine.chunk):
                sums.reshape(-1, SUMS)[:, [LOSS, METRIC]] += self._score(batch)
                _add_masses(sums, batch)

        for samples in source:
            engine.parameters.gate.read(add, samples.share(team))
        return self.logs(team.total(sums))

    def logs(self, sums: Sequence[float] | Array) -> Logs:
        logs = {"loss": 0.0}
        for index, objective in enumerate(self.objectives):
            total, metric, mass, counted = map(float, sums[SUMS * index : SUMS * (index + 1)])
            mean = total / mass if mass else 0.0
            logs["loss"] += self.loss_weights[index] * mean
            prefix = self._prefixes[index] if len(self.losses) > 1 else ""
            if prefix:
                logs[f"{prefix}loss"] = mean
            logs[prefix + objective.metric] = metric / counted if counted else 0.0
        return logs

    def log_names(self) -> list[str]:
        return list(self.logs([0.0] * SUMS * len(self.losses)))

    def _score(self, batch: Batch) -> list[Array]:
        results = self.engine.run(
            ("evaluate", batch.size, batch.heads),
            lambda: self.engine.lowering(batch.size).evaluate(batch.heads),
            batch.feeds,
        )
        scores = (results[f"scores{index}"].reshape(-1, 2) for index in range(len(self.losses)))
        return [part.sum(axis=0, dtype=np.float64) for part in scores]

    def _read(self, arena: str) -> Any:
        parameters = self.engine.parameters
        return parameters.backend.read(parameters.state.arenas[arena]).tolist()


def _add_masses(sums: list[float] | Array, batch: Batch) -> None:
    for index, targets in enumerate(batch.targets):
        sums[SUMS * index + MASS] += targets.mass
        sums[SUMS * index + COUNTED] += targets.counted


def _objection_to_augmentation(topology: Topology) -> str | None:
    moved: dict[Tensor, Any] = {}
    for node in topology.nodes:
        earlier = next((moved[read] for read in node.operands if read in moved), None)
        if earlier or isinstance(node.layer, Augmentation):
            moved[node] = earlier or node.layer
    for output in topology.outputs:
        if output in moved and np.prod(output.shape[:-1]) > 1:
            return (
                f"{label(moved[output])} would move the images but not their per-pixel "
                f"targets, of shape {output.shape}: augment both in a stream of batches"
            )
    return None


def _per_output(name: str, value: Any, outputs: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * outputs
    if len(values) != outputs:
        raise ArgumentError(f"compile: {name} has {len(values)} entries for {outputs} output(s)")
    return values


def _objective(output: Tensor, loss: Loss) -> Objective:
    name, objective = type(loss).__name__, Objective(loss, output.shape)
    if isinstance(loss, ON_LOGITS) and (squash := final_squash(output)):
        raise ArgumentError(
            f"compile: {name} takes logits, but the network ends in {label(squash)}. "
            "Remove that layer, or use a loss on probabilities such as CrossEntropy"
        )
    if objective.targets == "classes" and output.shape[-1] == 1:
        raise ShapeError(
            f"compile: {name} needs one output per class, but the output has shape "
            f"{output.shape}. For a single yes or no, use SigmoidCrossEntropy on a logit"
        )
    return objective


def compiled(trainer: Trainer | None, call: str) -> Trainer:
    if trainer is None:
        raise StateError(f"{call} needs an optimizer and a loss: call compile first")
    return trainer
