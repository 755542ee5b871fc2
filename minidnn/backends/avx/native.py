"""Loading the C extension and choosing its instruction set."""

from __future__ import annotations

import importlib
import itertools
import os
from typing import Any

from minidnn.backends.avx.tuning import TUNINGS
from minidnn.errors import BackendError

# Best first. A variant joins this list once it has passed the tests on hardware or an emulator.
AUTOMATIC = ("avx512", "avx2", "neon", "portable")


def _extension() -> Any:
    try:
        return importlib.import_module("minidnn.backends.avx._native")
    except ImportError as error:
        raise BackendError(
            f"the avx backend's C extension is not built ({error}). Install a C compiler (gcc or "
            "clang) and Python's headers, then reinstall minidnn; to import it from inside its "
            "checkout, use pip install -e ."
        ) from None


def variants() -> dict[str, Any]:
    """Those that this CPU can run, by name."""
    extension = _extension()
    found = itertools.takewhile(bool, map(extension.lib.minidnn_variant, itertools.count()))
    return {extension.ffi.string(variant.name).decode(): variant for variant in found}


class Kernels:
    """The kernels of one variant: the one named, else MINIDNN_ISA's, else the best."""

    def __init__(self, name: str | None) -> None:
        extension, usable = _extension(), variants()
        self.ffi, self.lib = extension.ffi, extension.lib
        self.name = name or os.environ.get("MINIDNN_ISA") or next(filter(usable.get, AUTOMATIC))
        if self.name not in usable:
            raise BackendError(
                f"the avx backend cannot use the instruction set {self.name!r} on this CPU: "
                f"unset MINIDNN_ISA, or choose from {', '.join(usable)}"
            )
        self.tuning = TUNINGS[self.name]
        self._single = self._by_name(usable[self.name])
        self._double = self._by_name(self.lib.minidnn_float64())

    def find(self, kernel: str, double: bool) -> Any:
        """Only pooling comes in float64. Other kernels may keep sums in it."""
        return (double and self._double.get(kernel)) or self._single[kernel]

    def _by_name(self, variant: Any) -> dict[str, Any]:
        entries = (variant.kernels[index] for index in itertools.count())
        named = itertools.takewhile(lambda entry: entry.name, entries)
        return {self.ffi.string(entry.name).decode(): entry.kernel for entry in named}
