"""What `compile` makes: it takes steps, and scores data."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Array
from minidnn.compiler.moved_targets import loses_cells
from minidnn.compiler.moves import moves_of_outputs, refusal
from minidnn.errors import ArgumentError, DivergenceError, ShapeError, StateError
from minidnn.graph.layer import Tensor
from minidnn.graph.topology import Topology
from minidnn.runtime.engine import Engine
from minidnn.training.composed_losses import as_loss, terms_of
from minidnn.training.distributed import ALONE, Ranks, Team
from minidnn.training.divergence import STEADY_IT, explain
from minidnn.training.formulas import Formula, outer_shape
from minidnn.training.interrupts import Shield
from minidnn.training.losses import CustomLoss, Loss, Objective
from minidnn.training.metrics import Meter, Seen, checked_metrics
from minidnn.training.optimizers import as_optimizer
from minidnn.training.probabilities import check_suits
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
        self.set_metrics(())
        self.last_rate: float | None = None
        self._has_weights = [bool(weights) for weights in engine.topology.weights.values()]
        self._objection = _objection_to_augmentation(engine.topology, self.losses)
        self._sums: list[float] = []
        self._steps = 0  # Since `start_sums`.
        self._running = False
        self.unsettled: list[Batch] = []  # Those whose steps have not been waited for.

    @property
    def rule(self) -> ops.Rule:
        return self.optimizer._rule()

    def rate(self, step: int) -> float:
        return self.optimizer._rate(step)

    def set_metrics(self, metrics: Any) -> None:
        topology = self.engine.topology
        meters = [
            Meter(output, objective, topology.data_format == "channels_first")
            for output, objective in zip(topology.outputs, self.objectives, strict=True)
        ]
        self.metrics = checked_metrics(metrics, meters)
        for meter, own in zip(meters, self.metrics, strict=True):
            for metric in own:
                meter.include(metric)
        self.meters = meters
        # The outputs that programs must return, for their metrics.
        self.metered = tuple(index for index, meter in enumerate(meters) if meter.metrics)

    def can_continue_epoch(self) -> bool:
        """Whether the cursor holds all that the metrics need of the epoch's earlier batches."""
        gathered = self.engine.cursor.seen or [{}] * len(self.meters)
        return all(map(Meter.can_continue, self.meters, gathered))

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

    def feeds(
        self, batch: Batch, lags: Sequence[int] | None = None, ahead: int = 0
    ) -> dict[str, Any]:
        """Of the step that comes `ahead` steps after the next."""
        cursor, dtype, feeds = self.engine.cursor, self.engine.parameters.dtype, batch.feeds
        feeds["random"] = cursor.random(batch.share.start, ahead)
        self._add_rates(feeds, cursor.step + ahead, self._cohorts()[1] if lags is None else lags)
        for index, targets in enumerate(batch.targets):
            scale = self.loss_weights[index] / targets.mass if targets.mass else 0.0
            feeds[f"scale{index}"] = np.array([scale], dtype)
        return feeds

    def _add_rates(self, feeds: dict[str, Any], step: int, lags: Sequence[int]) -> None:
        self.last_rate = rate = self.rate(step)
        for cohort, lag in enumerate(lags):
            rates = self.optimizer._rates(rate, step - lag)
            feeds[f"rates{cohort}"] = np.array(rates, self.engine.parameters.dtype)

    def program(
        self, batch: Batch, ranks: Ranks | None = None, reveals: Sequence[int] = ()
    ) -> ops.Program:
        lowering = self.engine.lowering(batch.size, training=True)
        lowering.reveal(reveals)
        cohorts, _ = self._cohorts()
        return lowering.train(batch.heads, self.rule, self.optimizer.clip_norm, ranks, cohorts)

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

    def apply_gradients(self) -> None:
        """One whole update from the gradients in the arena. The caller holds the gate."""
        engine, (cohorts, lags), feeds = self.engine, self._cohorts(), dict[str, Any]()
        settings = self.rule, self.optimizer.clip_norm, cohorts
        self._add_rates(feeds, engine.cursor.step, lags)
        self.start_sums([])

        def whole_step() -> None:
            try:
                engine.run(
                    ("update", settings), lambda: engine.lowering(1).update_only(*settings), feeds
                )
            finally:
                engine.parameters.state.version += 1
            self._count_steps(1, cohorts)
            self._steps += 1
            self.settle()

        with Shield(lambda: False).installed() as shield:
            shield.cover(whole_step)

    def start_sums(self, sums: list[float]) -> None:
        """Have the next steps add to `sums`, or if that is empty to zeros."""
        self._sums, self._steps = list(sums) or [0.0] * SUMS * len(self.losses), 0
        totals = [total for at, total in enumerate(self._sums) if at % SUMS in (LOSS, METRIC)]
        backend, arenas = self.engine.parameters.backend, self.engine.parameters.state.arenas
        backend.write(arenas["totals"], 0, np.array(totals, np.float64))
        backend.write(arenas["health"], 0, np.zeros(3, np.int32))

    def step(
        self,
        batch: Batch,
        ranks: Ranks | None = None,
        reveals: Sequence[int] = (),
        more: Iterable[Batch] = (),
    ) -> int:
        """Start an update, and one for each of as many `more` as the backend takes at once.

        Returns how many in all. The caller holds the gate, and calls `settle` sooner or later.
        `reveals` is `metered` if the batches count for the epoch's metrics.
        """
        engine, (cohorts, lags) = self.engine, self._cohorts()
        settings = self.rule, self.optimizer.clip_norm, cohorts, reveals
        key, taken = (batch.size, batch.heads, settings, ranks), list[Batch]()

        def feeds() -> Iterator[dict[str, Any]]:
            for ahead, each in enumerate(itertools.chain([batch], more)):
                taken.append(each)
                yield self.feeds(each, lags, ahead)

        try:
            self._running = True
            results = engine.run_many(key, lambda: self.program(batch, ranks, reveals), feeds())
        finally:
            self._running = False
            engine.parameters.state.version += 1  # It may have failed after the update.
        self._count_steps(len(results), cohorts)
        self._steps += len(results)
        self.unsettled += taken[: len(results)]
        for each, outputs in zip(taken, results, strict=False):
            _add_masses(self._sums, each)
            if reveals:
                engine.cursor.seen = engine.cursor.seen or [{} for _ in self.meters]
                self._measure(engine.cursor.seen, each, outputs, ranks or ALONE)
        return len(results)

    def can_abandon_step(self) -> bool:
        """Whether a step is under way that has not reached its guard, and so changed nothing."""
        if not self._running or self.engine.parameters.backend.asynchronous:
            return False
        stopped, overflowed, completed = self._read("health")
        return not (stopped or overflowed) and bool(completed == self._steps)

    def settle(self) -> list[float]:
        """Wait for the steps since `start_sums`, and return the sums."""
        batches, self.unsettled = self.unsettled, []
        health = self._read("health")
        if health[ops.STOPPED] or health[ops.OVERFLOWED]:
            cursor, lost = self.engine.cursor, self._steps - health[ops.COMPLETED_STEPS]
            self._count_steps(-lost, self._cohorts()[0])
            step = cursor.step + (0 if health[ops.OVERFLOWED] else 1)
            cause = "the update" if health[ops.OVERFLOWED] else "the loss or a gradient"
            where, advice = "", STEADY_IT
            if not health[ops.OVERFLOWED] and 0 < lost <= len(batches):
                failed, is_own = batches[-lost], any(map(_own_terms, self.losses))
                # It may not fit in memory, and a user's layer may raise anything.
                with contextlib.suppress(Exception):
                    where, advice = explain(
                        self.engine, failed.size, failed.heads, self.feeds(failed), is_own
                    )
            self.start_sums([])
            raise DivergenceError(
                f"training diverged at step {step}: {cause} is not finite"
                f"{where and f', and {where}'}. The weights are still finite; {advice}",
                step,
            )
        sums, totals = self._sums.copy(), self._read("totals")
        sums[LOSS::SUMS], sums[METRIC::SUMS] = totals[0::2], totals[1::2]
        return sums

    def evaluate(self, source: Iterable[Samples], team: Team = ALONE) -> Logs:
        engine, sums = self.engine, np.zeros(SUMS * len(self.losses))
        seen: list[Seen] = [{} for _ in self.meters]

        def add(samples: Samples) -> None:
            for batch in samples.batches(engine.chunk):
                sums.reshape(-1, SUMS)[:, [LOSS, METRIC]] += self._score(batch, seen)
                _add_masses(sums, batch)

        for samples in source:
            engine.parameters.gate.read(add, samples.share(team))
        all_sums, (seen, *others) = zip(*team.all((sums, seen)), strict=True)
        for other in others:
            for meter, own, more in zip(self.meters, seen, other, strict=True):
                meter.add(own, more)
        return self.logs(np.sum(all_sums, axis=0), seen, whole=True)

    def logs(
        self, sums: Sequence[float] | Array, seen: Sequence[Seen] = (), whole: bool = False
    ) -> Logs:
        """Metrics that go through all outputs are left out unless `whole`."""
        logs = {"loss": 0.0}
        for index, objective in enumerate(self.objectives):
            total, metric, mass, counted = map(float, sums[SUMS * index : SUMS * (index + 1)])
            mean = total / mass if mass else 0.0
            logs["loss"] += self.loss_weights[index] * mean
            prefix = self._prefixes[index] if len(self.losses) > 1 else ""
            if prefix:
                logs[f"{prefix}loss"] = mean
            if counted or not objective.takes_any_shape:  # Other shapes have no error to measure.
                logs[prefix + objective.metric] = metric / counted if counted else 0.0
            if seen:
                values = self.meters[index].logs(seen[index], whole)
                logs.update({prefix + name: value for name, value in values.items()})
        return logs

    def log_names(self) -> list[str]:
        outputs = len(self.losses)
        return list(self.logs([1.0] * SUMS * outputs, [{}] * outputs, whole=True))

    def _cohorts(self) -> tuple[tuple[int | None, ...], list[int]]:
        """Each layer's cohort, or None if it is frozen; and the updates that each cohort missed."""
        missed, layers = self.engine.cursor.missed, self.engine.topology.layers
        if not missed:
            return tuple([0 if layer.trainable else None for layer in layers]), [0]
        lags: dict[int, int] = {}
        cohorts = [
            lags.setdefault(lag, len(lags)) if layer.trainable else None
            for layer, lag in zip(layers, missed, strict=True)
        ]
        return tuple(cohorts), list(lags)

    def _count_steps(self, steps: int, cohorts: Sequence[int | None]) -> None:
        """A negative count takes steps back."""
        cursor = self.engine.cursor
        cursor.step += steps
        cursor.draws += steps
        if None in cohorts or steps < 0:
            missed = cursor.missed or [0] * len(cohorts)
            for index, cohort in enumerate(cohorts):
                if cohort is None and self._has_weights[index]:
                    missed[index] += steps
                if steps < 0:  # Another thread may have frozen or thawed it meanwhile.
                    missed[index] = min(max(missed[index], 0), cursor.step)
            cursor.missed = missed if any(missed) else []

    def _score(self, batch: Batch, seen: list[Seen]) -> list[Array]:
        def program() -> ops.Program:
            lowering = self.engine.lowering(batch.size)
            lowering.reveal(self.metered)
            return lowering.evaluate(batch.heads)

        key = "evaluate", batch.size, batch.heads, self.metered
        results = self.engine.run(key, program, batch.feeds)
        self._measure(seen, batch, results, ALONE)
        scores = (results[f"scores{index}"].reshape(-1, 2) for index in range(len(self.losses)))
        return [part.sum(axis=0, dtype=np.float64) for part in scores]

    def _measure(self, seen: list[Seen], batch: Batch, results: dict[str, Any], team: Team) -> None:
        """Every rank measures the whole batch, so that any of them can be saved at any step."""

        def gathered(name: str) -> Array:
            own = results[name].reshape(batch.size, -1)[: len(batch.share)]
            return np.concatenate(team.all(own))

        for index in self.metered:
            meter, targets, outputs = self.meters[index], batch.given[index], gathered(f"y{index}")
            if f"moved{index}" in results:
                moved, visible = gathered(f"moved{index}"), gathered(f"visible{index}") > 0
                given = functools.partial(targets.as_given, moved)
                found = meter.measure(outputs, moved, given, visible.ravel())
            else:
                given = functools.partial(targets.array.__getitem__, batch.rows)
                values = batch.targets[index].values
                values = meter.as_labels(values) if targets.are_opaque else values
                found = meter.measure(outputs, values, given)
            meter.add(seen[index], found)

    def _read(self, arena: str) -> Any:
        parameters = self.engine.parameters
        return parameters.backend.read(parameters.state.arenas[arena]).tolist()


def _add_masses(sums: list[float] | Array, batch: Batch) -> None:
    for index, targets in enumerate(batch.targets):
        sums[SUMS * index + MASS] += targets.mass
        sums[SUMS * index + COUNTED] += targets.counted


def _objection_to_augmentation(topology: Topology, losses: Sequence[Loss]) -> str | None:
    """It stops only training: such a network can still be compiled, to be scored."""
    try:
        all_moves = moves_of_outputs(topology)
    except ShapeError as error:
        return str(error)
    for output, moves, loss in zip(topology.outputs, all_moves, losses, strict=True):
        unmasked = _own_terms(loss)
        if unmasked and (move := loses_cells(moves)):
            reason = f"{type(unmasked[0]).__name__} cannot leave out pixels that come from outside"
            return str(refusal(move, output, reason))
    return None


def _own_terms(loss: Loss) -> list[Loss]:
    """Those that the user wrote."""
    return [term for term in terms_of(loss) if isinstance(term, CustomLoss | Formula)]


def _per_output(name: str, value: Any, outputs: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * outputs
    if len(values) != outputs:
        raise ArgumentError(f"compile: {name} has {len(values)} entries for {outputs} output(s)")
    return values


def _objective(output: Tensor, loss: Loss) -> Objective:
    check_suits(output, loss)
    objective = Objective(loss, output.shape, output.data_format == "channels_first")
    for term in terms_of(loss):
        if isinstance(term, Formula):
            term.prepare(outer_shape(objective.task))
    return objective


def compiled(trainer: Trainer | None, call: str) -> Trainer:
    if trainer is None:
        raise StateError(f"{call} needs an optimizer and a loss: call compile first")
    return trainer
