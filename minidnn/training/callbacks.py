"""Code that runs during `fit`."""

from __future__ import annotations

import csv
import math
import os
from typing import Any

from minidnn import arguments
from minidnn.buffers import Array
from minidnn.errors import ArgumentError, DataError
from minidnn.serialization import check_writable
from minidnn.training.trainer import Logs


class Callback:
    """Override any of these. Set `self.network.stop_training = True` to end `fit`.

    Epochs count from 0 over the network's whole life, and batches from 0 in each epoch. A
    batch's logs are the epoch's means so far.
    """

    network: Any

    def on_train_begin(self, logs: Logs) -> None:
        """`logs` has the names that epochs will log, each with NaN."""

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        """Before an epoch's first step. `logs` is empty."""

    def on_batch_end(self, batch: int, logs: Logs) -> None:
        """After each step, with the epoch's means so far."""

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        """After an epoch and its validation, with their logs."""

    def on_train_end(self, logs: Logs) -> None:
        """When `fit` is about to return, with the last epoch's logs."""


class _Monitor(Callback):
    """Watches one logged value. Accuracies improve upwards, and all others downwards."""

    def __init__(self, monitor: str, min_delta: float = 0.0) -> None:
        self.monitor = monitor
        self.min_delta = arguments.number(type(self).__name__, "min_delta", min_delta, least=0)
        self.best: float | None = None

    def _check_monitor(self, logs: Logs) -> None:
        if self.monitor not in logs:
            raise ArgumentError(
                f"{type(self).__name__}: monitor {self.monitor!r} is not logged; choose from "
                f"{', '.join(logs)} (val_ values need validation data)"
            )

    def _improved(self, logs: Logs) -> bool:
        value, sign = logs[self.monitor], 1 if self.monitor.endswith("accuracy") else -1
        gain = math.inf if self.best is None else sign * (value - self.best)
        if math.isnan(value) or gain <= self.min_delta:
            return False
        self.best = value
        return True


class EarlyStopping(_Monitor):
    """Stops once `monitor` has not improved by `min_delta` for `patience` epochs in a row.

    With `restore_best_weights`, `fit` ends with the weights of the best epoch.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        restore_best_weights: bool = False,
    ) -> None:
        super().__init__(monitor, min_delta)
        self.patience = arguments.integer("EarlyStopping", "patience", patience, least=0)
        self.restore_best_weights = arguments.flag(
            "EarlyStopping", "restore_best_weights", restore_best_weights
        )

    def on_train_begin(self, logs: Logs) -> None:
        self._check_monitor(logs)
        self.best, self._waited = None, 0
        self._best_weights: list[Array] | None = None

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._waited = 0 if self._improved(logs) else self._waited + 1
        if self._waited == 0 and self.restore_best_weights:
            self._best_weights = self.network.get_weights()
        if self._waited >= max(self.patience, 1):
            self.network.stop_training = True

    def on_train_end(self, logs: Logs) -> None:
        if self._best_weights is not None:
            self.network.set_weights(self._best_weights)


class ModelCheckpoint(_Monitor):
    """Saves after each epoch, or only after the best so far. "{epoch}" in `path` counts from 1."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        monitor: str = "val_loss",
        save_best_only: bool = False,
    ) -> None:
        super().__init__(monitor)
        self.path = os.fspath(path)
        self.save_best_only = arguments.flag("ModelCheckpoint", "save_best_only", save_best_only)

    def on_train_begin(self, logs: Logs) -> None:
        if self.save_best_only:
            self._check_monitor(logs)
        check_writable(self._path_after(self.network.epoch))

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self.save_best_only or self._improved(logs):
            self.network.save(self._path_after(epoch))

    def _path_after(self, epoch: int) -> str:
        return self.path.replace("{epoch}", str(epoch + 1))


class CSVLogger(Callback):
    """Adds a row to a CSV file after each epoch, counting epochs from 1.

    Rows for epochs that the network has not had are dropped, so a new network starts the file
    afresh and a resumed one continues it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)

    def on_train_begin(self, logs: Logs) -> None:
        self._names = list(logs)
        # A spreadsheet would run a layer name such as "=1+1" as a formula.
        header = ["epoch", *(f"'{name}" if name[0] in "=+-@\t\r" else name for name in logs)]
        check_writable(self.path)
        # Written with the first new row, so that a refused `fit` leaves the file alone.
        self._earlier: list[list[str]] = [header, *self._earlier_rows(header)]

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        row = [epoch + 1, *(logs[name] for name in self._names)]
        with open(self.path, "w" if self._earlier else "a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([*self._earlier, row])
        self._earlier = []

    def _earlier_rows(self, header: list[str]) -> list[list[str]]:
        if self.network.epoch == 0 or not os.path.isfile(self.path):
            return []
        with open(self.path, newline="", encoding="utf-8-sig", errors="replace") as file:
            found, *rows = [row for row in csv.reader(file) if row] or [header]
        if found != header:
            raise DataError(f"{self.path}: expected the columns {header}, found {found}")
        return [row for row in rows if not row[0].isdecimal() or int(row[0]) <= self.network.epoch]


# Of several ranks, only the first runs these.
FILE_WRITERS = (ModelCheckpoint, CSVLogger)
