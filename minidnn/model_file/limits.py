"""Bounds on what a file may describe, so that a small file cannot ask for much work."""

from __future__ import annotations

from minidnn.errors import MinidnnError, ModelFileError
from minidnn.layers.base import Tensor
from minidnn.topology import Blueprint, Topology

MAX_USES = 10_000
MAX_CONNECTIONS = 50_000
MAX_LINKED_USES = 100
MAX_TABLE_CELLS = 1 << 24
MAX_COUNTER = 2**63 - 1


def bounded_topology(blueprint: Blueprint, data_format: str) -> Topology:
    """Every shape of the network, found without allocating its weights."""
    inputs = [Tensor(None, (), shape) for shape in blueprint.input_shapes]
    for tensor in inputs:
        tensor._data_format = data_format
    try:
        return Topology(inputs, blueprint.apply(inputs), data_format)
    except MinidnnError:
        raise
    except Exception as error:  # A user's layer may raise anything.
        raise ModelFileError(f"the layers do not fit together: {error!r}") from error
