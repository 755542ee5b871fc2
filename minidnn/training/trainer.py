"""What `compile` makes: it takes single steps, and scores data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array
from minidnn.engine import Engine
from minidnn.errors import ArgumentError, DivergenceError, ShapeError
from minidnn.layers import Sigmoid, Softmax
from minidnn.layers.base import Tensor
from minidnn.layers.random import _Augmentation
from minidnn.layers.reshaping import _View
from minidnn.training.losses import Loss, as_loss
from minidnn.training.optimizers import as_optimizer
from minidnn.training.samples import Batch, Samples, Stream, is_dataset

Logs = dict[str, float]
# Logs come from four sums per output: weighted loss, metric, weights, and counted rows.
SUMS = 4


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
        for output, checked in zip(outputs, self.losses, strict=True):
            _check_output(output, checked)
        names = [tensor._layer.name if tensor._layer else None for tensor in outputs]
        unique = all(names) and len(set(names)) == len(names)
        self._prefixes = [f"{name if unique else f'output{at}'}_" for at, name in enumerate(names)]
        self._unsettled: list[Batch] = []
        self._zeros = {
            name: np.zeros(arena.size, arena.dtype)
            for name, arena in engine.parameters.arenas.items()
            if name in ("health", "totals")
        }

    def samples(self, x: Any, y: Any, sample_weight: Any = None) -> Samples:
        return Samples(self.engine, self.losses, x, y, sample_weight)

    def source(self, x: Any, y: Any, sample_weight: Any = None) -> Iterable[Samples]:
        if y is not None or is_dataset(x):
            return [self.samples(x, y, sample_weight)]
        if sample_weight is not None:
            raise ArgumentError("a stream gives its sample weights in each batch: (x, y, weights)")
        return Stream(self.engine, self.losses, x)

    def check_augmentation(self) -> None:
        moved: dict[Tensor, Any] = {}
        for node in self.engine.topology.nodes:
            earlier = next((moved[read] for read in node._inputs if read in moved), None)
            if earlier or isinstance(node._layer, _Augmentation):
                moved[node] = earlier or node._layer
        for output in self.engine.topology.outputs:
            if output in moved and np.prod(output.shape[:-1]) > 1:
                raise ShapeError(
                    f"{moved[output]._label} would move the images but not their per-pixel "
                    f"targets, of shape {output.shape}: augment both in a stream of batches"
                )

    def feeds(self, batch: Batch) -> dict[str, Any]:
        cursor, dtype = self.engine.cursor, self.engine.parameters.dtype
        feeds = batch.feeds
        feeds["random"] = cursor.random()
        feeds["rates"] = np.array(self.optimizer._rates(cursor.step), dtype)
        for index, targets in enumerate(batch.targets):
            scale = self.loss_weights[index] / targets.mass if targets.mass else 0.0
            feeds[f"scale{index}"] = np.array([scale], dtype)
        return feeds

    def program(self, batch: Batch) -> ops.Program:
        lowering = self.engine.lowering(batch.size, training=True)
        return lowering.train(batch.heads, self.optimizer._rule(), self.optimizer.clip_norm)

    def step(self, batch: Batch) -> None:
        """Start one update. The caller holds the gate, and calls `settle` sooner or later."""
        engine, optimizer = self.engine, self.optimizer
        key = batch.size, batch.heads, optimizer._rule(), optimizer.clip_norm
        engine.run((key, engine.trainable_flags()), lambda: self.program(batch), self.feeds(batch))
        engine.parameters.state.version += 1
        engine.cursor.step += 1
        engine.cursor.draws += 1
        self._unsettled.append(batch._replace(feeds={}))

    def settle(self) -> Array:
        """Wait for the steps taken since the last call, and return their sums."""
        batches, self._unsettled = self._unsettled, []
        health, totals = self._drain("health").tolist(), self._drain("totals")
        if health[ops.STOPPED] or health[ops.OVERFLOWED]:
            cursor, lost = self.engine.cursor, len(batches) - health[ops.COMPLETED_STEPS]
            cursor.step -= lost
            cursor.draws -= lost
            cursor.restart_epoch()
            step = cursor.step + (0 if health[ops.OVERFLOWED] else 1)
            cause = "the update" if health[ops.OVERFLOWED] else "the loss or a gradient"
            raise DivergenceError(
                f"training diverged at step {step}: {cause} is not finite. The weights are "
                "still finite; lower the learning rate, scale the inputs, or set clip_norm",
                step,
            )
        return _sums(totals.tolist(), batches)

    def evaluate(self, source: Iterable[Samples]) -> Logs:
        engine, sums = self.engine, np.zeros(SUMS * len(self.losses))
        for samples in source:
            with engine.parameters.gate.reading():
                for batch in samples.batches(engine.chunk):
                    sums += _sums(self._score(batch), [batch])
        return self.logs(sums)

    def logs(self, sums: Sequence[float] | Array) -> Logs:
        logs = {"loss": 0.0}
        for index, loss in enumerate(self.losses):
            total, metric, mass, counted = map(float, sums[SUMS * index : SUMS * (index + 1)])
            mean = total / mass if mass else 0.0
            logs["loss"] += self.loss_weights[index] * mean
            prefix = self._prefixes[index] if len(self.losses) > 1 else ""
            if prefix:
                logs[f"{prefix}loss"] = mean
            logs[prefix + loss._metric] = metric / counted if counted else 0.0
        return logs

    def log_names(self) -> list[str]:
        return list(self.logs([0.0] * SUMS * len(self.losses)))

    def _score(self, batch: Batch) -> list[float]:
        results = self.engine.run(
            ("evaluate", batch.size, batch.heads),
            lambda: self.engine.lowering(batch.size).evaluate(batch.heads),
            batch.feeds,
        )
        scores = (results[f"scores{index}"].reshape(-1, 2) for index in range(len(self.losses)))
        return [total for part in scores for total in part.sum(axis=0, dtype=np.float64).tolist()]

    def _drain(self, name: str) -> Array:
        backend, arena = self.engine.parameters.backend, self.engine.parameters.state.arenas[name]
        values = backend.read(arena)
        backend.write(arena, 0, self._zeros[name])
        return values


def _sums(totals: list[float], batches: Sequence[Batch]) -> Array:
    sums = []
    for index in range(len(totals) // 2):
        mass = sum([batch.targets[index].mass for batch in batches])
        counted = sum([batch.targets[index].counted for batch in batches])
        sums += [totals[2 * index], totals[2 * index + 1], mass, counted]
    return np.array(sums)


def _per_output(name: str, value: Any, outputs: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * outputs
    if len(values) != outputs:
        raise ArgumentError(f"compile: {name} has {len(values)} entries for {outputs} output(s)")
    return values


def _check_output(output: Tensor, loss: Loss) -> None:
    name, last = type(loss).__name__, output
    while isinstance(last._layer, _View):
        last = last._inputs[0]
    if loss._takes_logits and isinstance(last._layer, Softmax | Sigmoid):
        raise ArgumentError(
            f"compile: {name} takes logits, but the network ends in {last._layer._label}. "
            "Remove that layer, or use a loss on probabilities such as CrossEntropy"
        )
    if loss._targets == "classes" and output.shape[-1] == 1:
        raise ShapeError(
            f"compile: {name} needs one output per class, but the output has shape "
            f"{output.shape}. For a single yes or no, use SigmoidCrossEntropy on a logit"
        )
