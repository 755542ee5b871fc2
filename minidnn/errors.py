"""The errors that minidnn raises."""

import importlib
import inspect
import traceback
import warnings
from itertools import takewhile
from types import ModuleType


class MinidnnError(Exception):
    """The base of every error that minidnn raises on purpose."""


class ShapeError(MinidnnError, ValueError):
    """Sizes, ranks or connections that do not fit together."""


class DataError(MinidnnError, ValueError):
    """Samples, labels or data files that cannot be used."""


class ModelFileError(MinidnnError, ValueError):
    """A model file that cannot be read or written."""


class BackendError(MinidnnError):
    """A backend that cannot run here, or cannot do what was asked."""


class DivergenceError(MinidnnError):
    """A loss or gradient turned non-finite. `step` counts updates from 1."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class ArgumentError(MinidnnError, ValueError, TypeError):
    """An argument of the wrong type or value. Caught as either built-in error."""


class StateError(MinidnnError, RuntimeError):
    """A call made at the wrong time, such as `fit` before `compile`."""


class OutOfMemoryError(BackendError, MemoryError):
    """A request that does not fit in memory."""


class MissingExtraError(MinidnnError, ImportError):
    """An optional dependency that is not installed."""


def listing(names: list[str], limit: int = 6) -> str:
    """Some names for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(repr(name) for name in names[:limit]) + more


def warn(message: str) -> None:
    """Warn at the line that called minidnn."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    ours = list(takewhile({"minidnn", "contextlib"}.__contains__, packages))
    warnings.warn(message, stacklevel=len(ours) + 1)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra ({error}): "
            f'run pip install ".[{extra}]" in the minidnn checkout'
        ) from error
