"""Bounds on what a file may describe, so that a small file cannot ask for much work."""

from __future__ import annotations

from minidnn.errors import MinidnnError, ModelFileError
from minidnn.graph.topology import Blueprint, Topology
from minidnn.layers.pooling import Pool
from minidnn.layers.resizing import Resize
from minidnn.layers.unpooling import Spread

MAX_USES = 10_000
MAX_CONNECTIONS = 50_000
MAX_LINKED_USES = 100  # Each searches the graph for its pool.
MAX_TABLE_CELLS = 1 << 24
MAX_COUNTER = 2**63 - 1


def bounded_topology(blueprint: Blueprint, data_format: str) -> Topology:
    """Every shape of the network, found without allocating weights or tables."""
    inputs = blueprint.starts(data_format)
    try:
        topology = Topology(inputs, blueprint.apply(inputs), data_format)
    except MinidnnError:
        raise
    except Exception as error:  # A user's layer may raise anything.
        raise ModelFileError(f"the layers do not fit together: {error!r}") from error

    cells = sum(
        node.layer._table_cells(node.shapes[0])
        for node in topology.nodes
        if isinstance(node.layer, Pool | Resize | Spread)
    )
    if cells > MAX_TABLE_CELLS:
        raise ModelFileError(
            f"its connection tables would take {cells:,} cells, "
            f"past the limit of {MAX_TABLE_CELLS:,}"
        )
    return topology
