"""Letting many threads read a network while one at a time changes it."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Callable
from itertools import takewhile
from threading import Lock, get_ident
from typing import Any, TypeVar

from minidnn.errors import StateError
from minidnn.runtime.sharing import Links

_Result = TypeVar("_Result")
# A waiting thread is woken by the one ahead, and looks again this often in case it was not.
RECHECK_SECONDS = 0.01
# A step may itself be waiting for the thread that forks, so `fork` cannot wait for ever.
FORK_PATIENCE_SECONDS = 2.0

_gates: set[weakref.ref[Gate]] = set()


class Gate:
    """A queue of threads. Each waits for all before it, except that readers go together.

    Nobody is overtaken, so a running `fit` starves nobody. The gate takes functions, because
    Ctrl-C can skip the exit of a context manager written in Python.
    """

    def __init__(self) -> None:
        # In order of arrival: a lock that the thread holds until it leaves, and whether it writes.
        self._queue: dict[object, tuple[Lock, bool]] = {}
        self._fit: object = None
        self.links: Links | None = None  # To weights that other networks share.
        _gates.add(weakref.ref(self, _gates.discard))

    def read(self, look: Callable[..., _Result], *arguments: Any) -> _Result:
        if get_ident() not in self._queue:
            if self.links and self.links.are_stale():
                self.write(self.links.fetch)
            return self._take_turn(look, arguments, writes=False)
        self._wait(get_ident(), writes=False)  # A signal handler may call from a waiting thread.
        return look(*arguments)

    def write(
        self, change: Callable[..., _Result], *arguments: Any, outside_fit: str = ""
    ) -> _Result:
        """`outside_fit` names a call that is refused, on any thread, while `fit` runs."""
        if get_ident() in self._queue:
            raise StateError("a network cannot be changed from inside one of its own calls")

        def checked_change() -> _Result:
            if outside_fit and self._fit:
                raise StateError(f"{outside_fit} cannot be called while this network is in fit")
            if not self.links:
                return change(*arguments)
            self.links.fetch()
            try:
                return change(*arguments)
            finally:
                self.links.publish()

        return self._take_turn(checked_change, (), writes=True)

    def fit(self, train: Callable[[], _Result]) -> _Result:
        """Run a whole `fit`, which takes the gate only a step at a time."""
        ticket = object()
        try:
            self.write(setattr, self, "_fit", ticket, outside_fit="fit")
            return train()
        finally:
            if self._fit is ticket:
                self._fit = None

    def _take_turn(self, call: Callable[..., _Result], arguments: Any, *, writes: bool) -> _Result:
        thread, turn = get_ident(), Lock()
        with turn:
            try:
                self._queue[thread] = turn, writes
                if len(self._queue) > 1:
                    self._wait(thread, writes=writes)
                return call(*arguments)
            finally:
                self._queue.pop(thread, None)

    def _wait(self, place: object, *, writes: bool, patience: float = math.inf) -> None:
        deadline = time.monotonic() + patience
        while (ahead := self._ahead_of(place, writes=writes)) and time.monotonic() < deadline:
            if ahead[-1].acquire(timeout=RECHECK_SECONDS):
                ahead[-1].release()

    def _ahead_of(self, place: object, *, writes: bool) -> list[Lock]:
        earlier = takewhile(lambda entry: entry[0] != place, self._queue.copy().items())
        return [turn for _, (turn, other_writes) in earlier if writes or other_writes]

    def before_fork(self) -> None:
        """Read across the fork, so that the child does not get half an update."""
        if get_ident() in self._queue:
            return
        place, turn = ("fork", get_ident()), Lock()
        turn.acquire()
        self._queue[place] = turn, False
        self._wait(place, writes=False, patience=FORK_PATIENCE_SECONDS)

    def after_fork_in_parent(self) -> None:
        self._queue.pop(("fork", get_ident()), None)

    def after_fork_in_child(self) -> None:
        self._queue, self._fit = {}, None


def _on_every_gate(action: Callable[[Gate], None]) -> None:
    for reference in _gates.copy():
        if gate := reference():
            action(gate)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _on_every_gate(Gate.before_fork),
        after_in_parent=lambda: _on_every_gate(Gate.after_fork_in_parent),
        after_in_child=lambda: _on_every_gate(Gate.after_fork_in_child),
    )
