"""Letting many threads read a network while one at a time changes it."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable
from threading import RLock, get_ident
from typing import Any, TypeVar

from minidnn.errors import StateError

_Result = TypeVar("_Result")
# Polling keeps a reader's path short, and a writer rarely meets one.
POLL_SECONDS = 1e-4
# A step may itself be waiting for the thread that forks, so `fork` cannot wait for ever.
FORK_PATIENCE_SECONDS = 2.0

_gates: set[weakref.ref[Gate]] = set()


class Gate:
    """A writer lets in all who came before it, so a running `fit` starves nobody.

    It takes functions, because Ctrl-C can skip the exit of a context manager written in Python.
    """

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

    def read(self, look: Callable[..., _Result], *arguments: Any) -> _Result:
        thread, ticket = get_ident(), object()
        try:
            # A writer announces itself and then looks for readers; a reader does the reverse.
            self._readers[ticket] = thread
            if self._writer is not None:
                self._wait_for_writer(ticket, thread)
            return look(*arguments)
        finally:
            self._readers.pop(ticket, None)

    def write(
        self, change: Callable[..., _Result], *arguments: Any, outside_fit: str = ""
    ) -> _Result:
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
                    return change(*arguments)
                finally:
                    self._writer = None
        finally:
            self._waiting.pop(ticket, None)

    def fit(self, train: Callable[[], _Result]) -> _Result:
        """Run a whole `fit`, which takes the gate only a step at a time."""
        ticket = object()
        try:
            self.write(setattr, self, "_fit", ticket, outside_fit="fit")
            return train()
        finally:
            if self._fit is ticket:
                self._fit = None

    def _wait_for_writer(self, ticket: object, thread: int) -> None:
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
        if self._is_reading(thread):
            return
        ticket = "fork", thread
        try:
            self._waiting[ticket] = thread
            if self._turnstile.acquire(timeout=FORK_PATIENCE_SECONDS):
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
        gate._readers.pop(("fork", get_ident()), None)


def _in_child() -> None:
    for gate in _living_gates():
        gate._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
