"""`minidnn train`."""

from __future__ import annotations

import argparse
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import minidnn as nn
from minidnn.backends.registry import get_backend
from minidnn.cli import console, mpi, planning, report
from minidnn.cli.planning import Plan
from minidnn.cli.record import Record, position
from minidnn.cli.scores import Scores
from minidnn.data import Dataset

# With a class this many times the size of another, --balance is suggested.
LOPSIDED = 3


def run(options: argparse.Namespace) -> int:
    comm = mpi.world() if options.mpi else None
    if comm is not None and comm.Get_rank() > 0:
        return _follow(options, comm)
    plan = None
    try:
        get_backend(options.backend or "auto")
        report.check(options.report)
        plan = planning.resumed_run(options) if options.resume else planning.new_run(options)
    finally:
        if comm is not None:
            comm.bcast(plan and (plan.net, plan.record))

    net, record, data, destination = plan
    with mpi.ending_the_job_on_error(comm):
        training, unseen = planning.parts(data, record)
        _describe(plan, training, unseen)
    start = time.perf_counter()
    with _stopping_on_signals(net) as stop:
        _fit(net, record, training, unseen, [stop, _Checkpoints(plan)], comm)
        if net.epoch < record.epochs:
            return _save_unfinished(plan, stop.signal)
        record.store(net)
        destination.finish(net)
    _conclude(options, plan, unseen or training, time.perf_counter() - start)
    return 0


def _follow(options: argparse.Namespace, comm: Any) -> int:
    """A rank other than 0 needs the data, and gets all else from rank 0."""
    shared = comm.bcast(None)
    if shared is None:
        return 1  # Rank 0 says why.
    net, record = shared
    with mpi.ending_the_job_on_error(comm):
        data = planning.load_again(options.data, net, record, verbose=False)
        training, unseen = planning.parts(data, record)
    with _stopping_on_signals(net) as stop:
        _fit(net, record, training, unseen, [stop], comm)
    # Even when stopped: at a failure, a launcher may kill rank 0 before it has saved.
    return 0


def _fit(
    net: nn.Network,
    record: Record,
    training: Dataset,
    unseen: Dataset | None,
    callbacks: list[nn.Callback],
    comm: Any,
) -> None:
    net.fit(
        training,
        epochs=max(record.epochs - net.epoch, 0),
        batch_size=record.options["batch_size"],
        validation_data=unseen,
        class_weight="balanced" if record.options["balance"] else None,
        callbacks=callbacks,
        comm=comm,
    )


class _Checkpoints(nn.Callback):
    def __init__(self, plan: Plan) -> None:
        self.record, self.destination = plan.record, plan.destination

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        for name, value in logs.items():
            self.record.history.setdefault(name, []).append(value)
        if epoch + 1 < self.record.epochs:
            self.record.store(self.network)
            self.destination.save_unfinished(self.network)


class _Stop(nn.Callback):
    """Ends `fit` after the current step, also if the signal came before `fit` had begun."""

    def __init__(self, network: nn.Network) -> None:
        self.network, self.signal = network, 0

    def receive(self, number: int, frame: object) -> None:
        self.signal = self.signal or number
        self.network.stop_training = True

    def on_train_begin(self, logs: dict[str, float]) -> None:
        if self.signal:
            self.network.stop_training = True


@contextmanager
def _stopping_on_signals(net: nn.Network) -> Iterator[_Stop]:
    """No signal interrupts the block itself, so that a second Ctrl-C cannot cancel the save."""
    stop = _Stop(net)
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, stop.receive) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _save_unfinished(plan: Plan, number: int) -> int:
    net, record, _, destination = plan
    record.store(net)
    destination.save_unfinished(net)
    console.note(
        f"Stopped after {position(net, record)}. The unfinished run is saved in "
        f"{destination.checkpoint}: repeat the command with --resume to continue it"
    )
    return 128 + (number or signal.SIGTERM)  # Without a number, another rank got the signal.


def _describe(plan: Plan, training: Dataset, unseen: Dataset | None) -> None:
    net, record, data, _ = plan
    if net.epoch >= record.epochs:
        return
    purpose = "held out" if record.held_out else "for testing"
    kept = "" if unseen is None else f", {len(unseen):,} more {purpose}"
    console.note(
        f"Training {record.options['model']} on {net.backend}: "
        f"{console.count(len(training), 'image')} of {console.size(data.x.shape[1:])} "
        f"in {len(data.class_names)} classes{kept}"
    )
    sizes = np.unique(training.y, return_counts=True)[1]
    if sizes.max() >= LOPSIDED * sizes.min() and not record.options["balance"]:
        console.note(f"The classes have {sizes.min():,} to {sizes.max():,} images: try --balance")
    if unseen is None:
        console.warn("no image can be held out, so the accuracy says nothing about new ones")


def _conclude(options: argparse.Namespace, plan: Plan, scored: Dataset, seconds: float) -> None:
    net, record, data, destination = plan
    part = "held-out" if record.held_out else "test" if data.test else "training"
    scores = Scores(net, scored, part)
    scores.warn_of_false_success()
    result = {"backend": net.backend, "seconds": seconds, "model": destination.out}
    result |= {"epochs": record.epochs, "history": record.history}
    saved = f"Trained in {seconds:.1f} s on {net.backend}, and saved {destination.out}"
    console.show(options, scores.as_json() | result, [*scores.lines(), saved])
    if options.report:
        report.write(options.report, net, scores)
