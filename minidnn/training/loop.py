"""The loop behind `fit`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minidnn import arguments
from minidnn.errors import ArgumentError
from minidnn.training.callbacks import Callback
from minidnn.training.interrupts import Shield
from minidnn.training.progress import Progress
from minidnn.training.samples import Batch, Samples, ShuffledEpochs, Stream, is_dataset
from minidnn.training.trainer import Logs, Trainer

History = dict[str, list[float]]
# An asynchronous backend is waited for once in this many steps.
STEPS_IN_FLIGHT = 64


def prepare_data(
    trainer: Trainer,
    x: Any,
    y: Any,
    *,
    epochs: int,
    batch_size: int,
    shuffle: bool,
    validation_data: Any,
    validation_split: float,
    sample_weight: Any,
    class_weight: Any,
) -> tuple[ShuffledEpochs | Stream, Iterable[Samples] | None]:
    """Check everything that can be checked before the first step."""
    batch_size = arguments.integer("fit", "batch_size", batch_size)
    shuffle = arguments.flag("fit", "shuffle", shuffle)
    fraction = arguments.number("fit", "validation_split", validation_split, least=0, below=1)
    if fraction and validation_data is not None:
        raise ArgumentError("fit: give validation_data or validation_split, not both")
    trainer.check_augmentation()
    validation = _validation_source(trainer, validation_data)
    if isinstance(validation, Stream):
        validation.check_repeatable("validation_data", epochs)

    if y is None and not is_dataset(x):
        if fraction or sample_weight is not None:
            raise ArgumentError("fit: validation_split and sample_weight need arrays, not a stream")
        stream = Stream(trainer.engine, trainer.losses, x, class_weight)
        stream.check_repeatable("fit", epochs)
        return stream, validation
    samples = trainer.samples(x, y, sample_weight)
    if fraction:
        samples, held_out = samples.split(fraction, trainer.engine.cursor.seed)
        validation = [held_out]
    samples.weigh_classes(class_weight)
    return ShuffledEpochs(samples, batch_size, shuffle), validation


def _validation_source(trainer: Trainer, data: Any) -> Iterable[Samples] | None:
    if data is None:
        return None
    # A list of (x, y) tuples is a stream; any other pair or triple is the data itself.
    listed = isinstance(data, list) and all(isinstance(item, tuple) for item in data)
    if isinstance(data, tuple | list) and not listed:
        if len(data) not in (2, 3):
            raise ArgumentError(f"fit: validation_data must be (x, y), got {len(data)} items")
        return trainer.source(*data)
    return trainer.source(data, None)


class Loop:
    def __init__(
        self,
        network: Any,
        trainer: Trainer,
        data: ShuffledEpochs | Stream,
        validation: Iterable[Samples] | None,
        callbacks: Sequence[Callback],
        verbose: bool,
    ) -> None:
        if not isinstance(callbacks, list | tuple) or not all(
            isinstance(callback, Callback) for callback in callbacks
        ):
            raise ArgumentError(f"fit: callbacks must be a list of nn.Callback, got {callbacks!r}")
        self.network, self.trainer, self.cursor = network, trainer, trainer.engine.cursor
        self.data, self.validation = data, validation
        self.callbacks, self.verbose = callbacks, verbose
        self.gate = trainer.engine.parameters.gate
        self.shield = Shield()
        self.watches_batches = any(
            getattr(callback.on_batch_end, "__func__", None) is not Callback.on_batch_end
            for callback in callbacks
        )

    def run(self, epochs: int) -> History:
        names = self.trainer.log_names()
        if self.validation is not None:
            names += [f"val_{name}" for name in names]
        history: History = {name: [] for name in names}
        self.network.stop_training = False
        for callback in self.callbacks:
            callback.network = self.network
        logs = dict.fromkeys(names, math.nan)
        self._notify("on_train_begin", logs)

        last = self.cursor.epoch + epochs
        with self.shield.installed():
            while self.cursor.epoch < last and not self.network.stop_training:
                epoch = self.cursor.epoch
                self._notify("on_epoch_begin", epoch, {})
                finished = self._epoch(f"epoch {epoch + 1}/{last}")
                if finished is not None:
                    logs = finished
                    for name in names:
                        history[name].append(logs[name])
                    self._notify("on_epoch_end", epoch, logs)
        self._notify("on_train_end", logs)
        return history

    def _epoch(self, title: str) -> Logs | None:
        """Its logs, or None if a callback stopped it early."""
        with self.gate.writing():
            batches = self.data.epoch(self.cursor)
        progress = Progress(title, self.cursor.batch, self.data.length) if self.verbose else None
        try:
            if not self._train(batches, progress):
                return None
            logs = self._logs()
            if self.validation is not None:
                scores = self.trainer.evaluate(self.validation)
                logs.update({f"val_{name}": value for name, value in scores.items()})
            with self.shield, self.gate.writing():
                self.cursor.epoch += 1
                self.cursor.restart_epoch()
            if progress:
                progress.show(logs)
            return logs
        finally:
            if progress:
                progress.close()

    def _train(self, batches: Iterator[Batch], progress: Progress | None) -> bool:
        cursor = self.cursor
        waits = self.watches_batches or not self.trainer.engine.parameters.backend.asynchronous
        try:
            for batch in batches:
                with self.shield, self.gate.writing():
                    self.trainer.step(batch)
                    cursor.batch += 1
                    if waits or cursor.batch % STEPS_IN_FLIGHT == 0:
                        self._settle()
                if progress:
                    progress.advance(self._logs)
                if self.watches_batches:
                    self._notify("on_batch_end", cursor.batch - 1, self._logs())
                if self.network.stop_training:
                    return cursor.batch == self.data.length
            return True
        finally:
            with self.shield, self.gate.writing():
                self._settle()

    def _settle(self) -> None:
        sums = self.trainer.settle()
        self.cursor.sums = (sums + self.cursor.sums if self.cursor.sums else sums).tolist()

    def _logs(self) -> Logs:
        return self.trainer.logs(self.cursor.sums) if self.cursor.sums else {}

    def _notify(self, event: str, *details: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*details)
