"""The processes that take part in one `fit`: this one alone, or the ranks of an MPI job."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidnn.backends import threads
from minidnn.buffers import Array
from minidnn.compiler.layout import OPTIMIZER_ARENAS
from minidnn.errors import ArgumentError, DataError, DivergenceError, MinidnnError, import_extra
from minidnn.runtime.engine import Engine

# The cells that start each message: the votes to stop, and a checksum of the global batch.
STOP, CHECKSUM = range(2)
HEADER = 2
# A prime so small that float32 adds the checksums of 4,096 ranks exactly.
CHECKSUMS = 4093
# The launcher drops output that it has not forwarded when a job aborts.
LAST_WORDS_SECONDS = 0.2


class StopRequested(Exception):
    """Leaves a step before its update, on every rank, because one of them wants to stop."""


class Team:
    """One process. `Ranks` overrides the methods that communicate."""

    rank, size = 0, 1

    def share(self, count: int) -> range:
        """Which of `count` samples are this rank's."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def first(self, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def all(self, value: Any) -> list[Any]:
        """Every rank's value, in order."""
        return [value]

    def any(self, wish: bool) -> bool:
        """Whether any rank has the wish. Called between steps."""
        return wish

    def follow_first(self, engine: Engine) -> None:
        """Take rank 0's weights, optimizer state and cursor."""

    @contextmanager
    def agreeing(self) -> Iterator[dict[str, Any]]:
        """Fails on every rank if the block fails on one, or if they note different facts."""
        yield {}

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds work in which a failure on one rank would leave the others waiting."""
        yield


ALONE = Team()


class Ranks(Team):
    def __init__(self, comm: Any, engine: Engine) -> None:
        self._comm = comm
        self._in_place = import_extra("mpi4py.MPI", "mpi", "fit with comm").IN_PLACE
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        arenas = engine.parameters.arenas
        gradients, scores, statistics = (
            arenas[name].size for name in ("gradients", "totals", "statistics")
        )
        self._ends = np.cumsum([HEADER, gradients, scores, statistics, statistics])
        self._dtype = engine.parameters.dtype
        self._stops, self._checksum, self._samples = False, 0, 0

    def first(self, value: Any) -> Any:
        return self._comm.bcast(value, root=0)

    def all(self, value: Any) -> list[Any]:
        return list(self._comm.allgather(value))

    def any(self, wish: bool) -> bool:
        # As long as a step's message, which a rank with a longer stream would be sending now.
        return self._all_reduce(wish, checksum=0)

    def follow_first(self, engine: Engine) -> None:
        parameters = engine.parameters

        def follow() -> None:
            for name in ("weights", "statistics", *OPTIMIZER_ARENAS):
                values = parameters.read(parameters.arenas[name])
                self._comm.Bcast(values, root=0)
                parameters.write(parameters.arenas[name], values)
            vars(engine.cursor).update(self.first(vars(engine.cursor)))

        parameters.gate.write(follow)

    @contextmanager
    def agreeing(self) -> Iterator[dict[str, Any]]:
        facts: dict[str, Any] = {}
        try:
            yield facts
        except BaseException as error:
            self._comm.allgather(f"{type(error).__name__}: {error}")
            raise
        reports = self._comm.allgather(facts)
        for rank, report in enumerate(reports):
            if isinstance(report, str):
                raise DataError(f"fit was refused on rank {rank}: {report}")
        for rank, report in enumerate(reports):
            for name, expected in reports[0].items():
                if report.get(name) != expected:
                    raise DataError(
                        "fit: every rank needs the same network, arguments and whole data, but "
                        f"they differ in {name}: {expected} on rank 0, "
                        f"{report.get(name)} on rank {rank}"
                    )

    @contextmanager
    def working(self) -> Iterator[None]:
        allowed = threads.get_num_threads()
        try:
            threads.set_num_threads(min(allowed, self._own_cores()))
            self._message = np.zeros(self._ends[-1], self._dtype)
            self._parts = np.split(self._message, self._ends[:-1])
            yield
        except DivergenceError:
            raise  # Every rank guards the same sums, so every rank is here.
        except BaseException as error:
            self._abort(error)
            raise
        finally:
            threads.set_num_threads(allowed)

    def announce(self, samples: int, batch: tuple[float, ...], stops: bool) -> None:
        """Before a step: this rank's samples, numbers that describe the global batch, its vote."""
        self._samples, self._checksum, self._stops = samples, hash(batch) % CHECKSUMS + 1, stops

    def exchange(
        self, gradients: Array, scores: Sequence[Array], shifts: Array, measured: Array
    ) -> tuple[Array, Array, Array]:
        """The one all-reduce of a step; see `Exchange` in compiler/lowering.py."""
        _, all_gradients, all_scores, all_shifts, witnesses = self._parts
        if self._samples:
            all_gradients[:] = gradients
            all_scores[:] = np.ravel([part.sum(axis=0, dtype=np.float64) for part in scores])
            witnesses[:] = measured * self._samples
            all_shifts[:] = shifts * witnesses
        else:
            self._message[:] = 0
        if self._all_reduce(self._stops, self._checksum):
            raise StopRequested
        return all_gradients, all_scores, all_shifts / np.maximum(witnesses, 1)

    def _all_reduce(self, stops: bool, checksum: int) -> bool:
        message = self._message
        if not checksum:
            message[:] = 0
        message[STOP], message[CHECKSUM] = stops, checksum
        self._comm.Allreduce(self._in_place, message)
        if message[CHECKSUM] != checksum * self.size:
            raise DataError(
                "the ranks disagree on the number, sizes or weights of the batches: "
                "every rank needs the same stream"
            )
        return bool(message[STOP])

    def _own_cores(self) -> int:
        """Ranks that may run on the same cores divide them."""
        import socket

        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        place = socket.gethostname(), cores
        return max(threads.usable_cores() // int(self._comm.allgather(place).count(place)), 1)

    def _abort(self, error: BaseException) -> None:
        import traceback

        try:
            if isinstance(error, Exception) and not isinstance(error, MinidnnError | OSError):
                traceback.print_exception(error)
            cause = traceback.format_exception_only(error)[-1].strip()
            print(f"minidnn: rank {self.rank} failed, which ends the job: {cause}", file=sys.stderr)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(LAST_WORDS_SECONDS)
        finally:
            self._comm.Abort(1)


def team_for(comm: Any, engine: Engine) -> Team:
    if comm is None:
        return ALONE
    if not all(hasattr(comm, method) for method in ("Get_size", "Allreduce", "Abort")):
        raise ArgumentError(
            f"fit: comm must be an mpi4py communicator such as MPI.COMM_WORLD, got {comm!r}"
        )
    return Ranks(comm, engine) if comm.Get_size() > 1 else ALONE
