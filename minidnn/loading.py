"""`nn.load`."""

from __future__ import annotations

import os
import warnings

from minidnn.backends import Backend
from minidnn.backends.registry import get_backend
from minidnn.errors import BackendError
from minidnn.network import Network, restore
from minidnn.training.snapshot import Snapshot


def load(path: str | os.PathLike[str], backend: str | Backend = "auto") -> Network:
    """Open a file that `save` wrote, on any backend. Training continues exactly where it was.

    A file that is missing, damaged or not understood raises `ModelFileError`.
    """
    from minidnn import model_file

    if backend != "auto":
        get_backend(backend)  # A mistake here is the caller's, not the file's.
    dropped: list[str] = []

    def build(snapshot: Snapshot) -> Network:
        dropped.extend(_drop_unusable_pins(snapshot))
        return restore(snapshot, backend)

    network = model_file.load(path, build)
    for reason in dropped:
        warnings.warn(f"{os.fsdecode(path)}: {reason}", RuntimeWarning, stacklevel=2)
    return network


def _drop_unusable_pins(snapshot: Snapshot) -> list[str]:
    layers, reasons = snapshot.blueprint.layers, []
    for name in sorted({layer.backend for layer in layers if layer.backend}):
        try:
            get_backend(name, snapshot.dtype)
        except BackendError as error:
            pinned = [layer for layer in layers if layer.backend == name]
            for layer in pinned:
                layer.backend = None
            labels = ", ".join(layer._label for layer in pinned)
            reasons.append(f"{labels} will run on the network's backend, not {name!r}: {error}")
    return reasons
