"""Letting many threads read a network while one at a time changes it."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from minidnn.errors import StateError

_gates: weakref.WeakSet[Gate] = weakref.WeakSet()


class Gate:
    def __init__(self) -> None:
        self._reset()
        _gates.add(self)

    def _reset(self) -> None:
        self._turnstile = threading.RLock()
        self._readers: dict[object, int] = {}
        # Held for a whole `fit`, which lets readers in between its steps.
        self.training = threading.RLock()

    def enter(self, ticket: object) -> None:
        """Start reading. Call it inside the `try` whose `finally` calls `leave`."""
        thread = threading.get_ident()
        if thread in list(self._readers.values()):  # A waiting writer must not block a nested read.
            self._readers[ticket] = thread
            return
        with self._turnstile:
            self._readers[ticket] = thread

    def leave(self, ticket: object) -> None:
        self._readers.pop(ticket, None)

    @contextmanager
    def reading(self) -> Iterator[None]:
        ticket = object()
        try:
            self.enter(ticket)
            yield
        finally:
            self.leave(ticket)

    @contextmanager
    def writing(self) -> Iterator[None]:
        if threading.get_ident() in list(self._readers.values()):
            raise StateError("a network cannot be changed from inside its own forward pass")
        with self.training, self._turnstile:
            # Polling keeps `leave` trivial, and a writer rarely meets a reader.
            while self._readers:
                time.sleep(1e-4)
            yield


def _reset_in_child() -> None:
    for gate in _gates:
        gate._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
