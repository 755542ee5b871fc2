"""Backends do the arithmetic. This protocol is provisional: see docs/backends.md."""

from minidnn.backends.base import Backend, Runner, State, Timing

__all__ = ["Backend", "Runner", "State", "Timing"]
