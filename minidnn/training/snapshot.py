"""What copies, pickles and model files hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from minidnn.buffers import Array
from minidnn.graph.topology import Blueprint
from minidnn.runtime.engine import Cursor
from minidnn.training.losses import Loss
from minidnn.training.metrics import Metric
from minidnn.training.optimizers import Optimizer


class Snapshot(NamedTuple):
    """All of a network, on the host and apart from any backend."""

    sequential: bool
    blueprint: Blueprint
    data_format: str
    dtype: str
    cursor: Cursor
    weights: list[Array] | None  # As `get_weights` gives them; None for fresh ones.
    optimizer: Optimizer | None
    losses: list[Loss]
    loss_weights: list[float]
    moments: list[Array]  # The optimizer's two flat arenas, or nothing for fresh ones.
    class_names: list[str] | None
    metadata: dict[str, Any]
    metrics: Sequence[Sequence[Metric]] = ()  # For each output, or empty.
    name: str | None = None
