"""The loop behind `fit`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import closing, nullcontext
from typing import Any

from minidnn import arguments
from minidnn.errors import ArgumentError, DivergenceError
from minidnn.training.callbacks import FILE_WRITERS, Callback
from minidnn.training.distributed import Ranks, StopRequested, Team
from minidnn.training.interrupts import Shield
from minidnn.training.progress import Progress
from minidnn.training.samples import Batch, Samples, ShuffledEpochs, Stream
from minidnn.training.trainer import Logs, Trainer

History = dict[str, list[float]]
# An asynchronous backend is waited for once in this many steps.
STEPS_IN_FLIGHT = 64


class Loop:
    def __init__(
        self,
        network: Any,  # What callbacks see.
        trainer: Trainer,
        team: Team,
        data: ShuffledEpochs | Stream,
        validation: Iterable[Samples] | None,
        epochs: int,
        callbacks: Any,
        verbose: Any,
    ) -> None:
        self.epochs = arguments.integer("fit", "epochs", epochs, least=0)
        for name, source in (("fit", data), ("validation_data", validation)):
            if isinstance(source, Stream):
                source.check_repeatable(name, self.epochs)
        callbacks = () if callbacks is None else callbacks
        if not isinstance(callbacks, list | tuple) or not all(
            isinstance(callback, Callback) for callback in callbacks
        ):
            raise ArgumentError(f"fit: callbacks must be a list of nn.Callback, got {callbacks!r}")
        if type(verbose) is not int or verbose not in (0, 1):
            arguments.flag("fit", "verbose", verbose)
        self.network, self.trainer, self.team = network, trainer, team
        self.ranks = team if isinstance(team, Ranks) else None
        self.data, self.validation = data, validation
        self.callbacks = [
            item for item in callbacks if team.rank == 0 or not isinstance(item, FILE_WRITERS)
        ]
        self.verbose = verbose and team.rank == 0
        self.cursor, self.gate = trainer.engine.cursor, trainer.engine.parameters.gate
        self.shield = Shield(trainer.can_abandon_step)
        self.watches_batches = any(
            getattr(callback.on_batch_end, "__func__", None) is not Callback.on_batch_end
            for callback in self.callbacks
        )
        # The exchange between ranks waits for the backend anyway.
        asynchronous = trainer.engine.parameters.backend.asynchronous and not self.ranks
        self.settles_each_step = self.watches_batches or not asynchronous

    def run(self) -> History:
        """The caller holds `Gate.fit`."""
        with self.team.working():
            self.team.follow_first(self.trainer.engine)
        names = self.trainer.log_names()
        if self.validation is not None:
            names += [f"val_{name}" for name in names]
        history: History = {name: [] for name in names}
        logs = dict.fromkeys(names, math.nan)
        for callback in self.callbacks:
            callback.network = self.network
        with self.team.agreeing():
            self._notify("on_train_begin", logs)

        last = self.cursor.epoch + self.epochs
        with self.team.working(), self.shield.installed():
            while not self._stopping() and self.cursor.epoch < last:
                epoch = self.cursor.epoch
                self._notify("on_epoch_begin", epoch, {})
                finished = self._epoch(f"epoch {epoch + 1}/{last}")
                if finished is None:
                    break
                logs = finished
                for name in names:
                    history[name].append(logs[name])
                self._notify("on_epoch_end", epoch, logs)
            self._notify("on_train_end", logs)
            # Processors of different kinds may have rounded the updates differently.
            self.team.follow_first(self.trainer.engine)
        return history

    def _stopping(self) -> bool:
        stops = self.team.any(bool(self.network.stop_training))
        if stops:
            self.network.stop_training = True
        return stops

    def _epoch(self, title: str) -> Logs | None:
        """Its logs, or None if it was stopped early."""
        cursor, layout = self.cursor, self.data.layout
        done = cursor.batch if layout and cursor.layout == layout else 0
        progress = Progress(title, done, self.data.length) if self.verbose else None
        with closing(progress) if progress else nullcontext():
            if self._stopping() or not self._train(done, progress):
                return None
            self._stopping()  # Also shows that no rank has more batches.
            logs = self._logs()
            if self.validation is not None:
                scores = self.trainer.evaluate(self.validation, self.team)
                logs.update({f"val_{name}": value for name, value in scores.items()})
            self.gate.write(self.shield.cover, cursor.finish_epoch)
            if progress:
                progress.show(logs)
            return logs

    def _train(self, done: int, progress: Progress | None) -> bool:
        """Take the steps of the epoch after the first `done`. Returns whether it got to the end."""
        self.gate.write(self.trainer.start_sums, self.cursor.sums if done else [])
        try:
            for index, batch in enumerate(self.data.epoch(self.cursor, done, self.team), done):
                self.gate.write(self.shield.cover, self._step, index, batch)
                if progress:
                    progress.advance(self._logs)
                if self.watches_batches:
                    self._notify("on_batch_end", index, self._logs())
                if self.network.stop_training and not self.ranks:
                    return index + 1 == self.data.length
            return True
        except StopRequested:
            self.network.stop_training = True
            return False
        finally:
            if self.trainer.unsettled:
                self.gate.write(self.shield.cover, self._settle)

    def _step(self, index: int, batch: Batch) -> None:
        if self.ranks:
            # Votes to stop travel with the gradients, so they need no message of their own.
            self.ranks.announce(len(batch.share), batch.outline, bool(self.network.stop_training))
        self.trainer.step(batch, self.ranks)
        self.cursor.layout, self.cursor.batch = self.data.layout, index + 1
        if self.settles_each_step or index % STEPS_IN_FLIGHT == 0:
            self._settle()

    def _settle(self) -> None:
        try:
            self.cursor.sums = self.trainer.settle()
        except DivergenceError:
            self.cursor.restart_epoch()
            raise

    def _logs(self) -> Logs:
        return self.trainer.logs(self.cursor.sums)

    def _notify(self, event: str, *details: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*details)
