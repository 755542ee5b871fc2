"""Letting many threads read a network while one at a time changes it."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock, get_ident

from minidnn.errors import StateError

# Polling keeps a reader's path short, and a writer rarely meets one.
POLL_SECONDS = 1e-4
# A step may itself be waiting for the thread that forks, so `fork` cannot wait for ever.
FORK_PATIENCE_SECONDS = 2.0

_gates: set[weakref.ref[Gate]] = set()


class Gate:
    """A writer lets in all who came before it, so a running `fit` starves nobody."""

    def __init__(self) -> None:
        self._reset()
        _gates.add(weakref.ref(self, _gates.discard))

    def _reset(self) -> None:
        self._turnstile = RLock()
        # Tickets, and their threads.
        self._waiting: dict[object, int] = {}
        self._readers: dict[object, int] = {}
        self._writer: int | None = None
        self._fit: object = None

    def enter(self, ticket: object) -> None:
        """Start reading. Call it inside the `try` whose `finally` calls `leave`."""
        # A writer announces itself and then looks for readers; a reader does the reverse.
        thread = self._readers[ticket] = get_ident()
        if self._writer is None:
            return
        del self._readers[ticket]
        if self._is_reading(thread):  # The writer is waiting for this thread.
            self._readers[ticket] = thread
            return
        try:
            self._waiting[ticket] = thread
            with self._turnstile:
                self._readers[ticket] = thread
        finally:
            self._waiting.pop(ticket, None)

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
    def writing(self, outside_fit: str = "") -> Iterator[None]:
        """`outside_fit` names a call that is refused, on any thread, while `fit` runs."""
        thread, ticket = get_ident(), object()
        if self._writer == thread or (self._readers and self._is_reading(thread)):
            raise StateError("a network cannot be changed from inside one of its own calls")
        try:
            if self._waiting:
                self._queue(ticket, thread)
            self._waiting[ticket] = thread
            with self._turnstile:
                self._waiting.pop(ticket, None)
                if outside_fit and self._fit:
                    raise StateError(f"{outside_fit} cannot be called while this network is in fit")
                try:
                    self._writer = thread
                    while self._readers:
                        time.sleep(POLL_SECONDS)
                    yield
                finally:
                    self._writer = None
        finally:
            self._waiting.pop(ticket, None)

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Marks a whole `fit`, which takes the gate only a step at a time."""
        ticket = object()
        try:
            with self.writing(outside_fit="fit"):
                self._fit = ticket
            yield
        finally:
            if self._fit is ticket:
                self._fit = None

    def _is_reading(self, thread: int) -> bool:
        return thread in self._readers.copy().values()

    def _queue(self, ticket: object, thread: int) -> None:
        earlier = [other for other, owner in self._waiting.copy().items() if owner != thread]
        self._waiting[ticket] = thread
        while any(other in self._waiting for other in earlier):
            time.sleep(POLL_SECONDS)

    def _pause_for_fork(self) -> None:
        """Read across the fork, so that the child does not get half an update."""
        thread = get_ident()
        ticket = "fork", thread
        try:
            self._waiting[ticket] = thread
            if not self._is_reading(thread) and self._turnstile.acquire(
                True, FORK_PATIENCE_SECONDS
            ):
                self._readers[ticket] = thread
                self._turnstile.release()
        finally:
            self._waiting.pop(ticket, None)


def _living_gates() -> list[Gate]:
    return [gate for reference in _gates.copy() if (gate := reference())]


def _before_fork() -> None:
    for gate in _living_gates():
        gate._pause_for_fork()


def _in_parent() -> None:
    for gate in _living_gates():
        gate.leave(("fork", get_ident()))


def _in_child() -> None:
    for gate in _living_gates():
        gate._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
