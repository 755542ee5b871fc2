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


class Calibration(NamedTuple):
    """What an int8 network has beside its weights. Keys are layers' names, or "" for the inputs."""

    scales: list[Array | None]  # For each layer: the steps of its kernel's filters.
    ranges: dict[str, list[list[float]]]  # [least, greatest] of each value that gets a new grid.
    errors: dict[str, float]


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
    int8: Calibration | None = None
