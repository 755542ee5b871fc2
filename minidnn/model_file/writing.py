"""A snapshot as a model file's document."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from minidnn.buffers import Array
from minidnn.errors import ModelFileError, warn
from minidnn.graph.layer import Layer, label
from minidnn.layers.conv import ConvND
from minidnn.model_file.classes import LAYER, OPTIMIZER, SCHEDULE
from minidnn.model_file.int8 import describe_int8
from minidnn.model_file.limits import bounded_topology
from minidnn.model_file.losses import describe_loss
from minidnn.runtime.engine import Cursor
from minidnn.training.metrics import joined, name_of
from minidnn.training.snapshot import Snapshot

# How `classify` fits an image to the input shape. Another rule would get another name.
PREPROCESSING = "bilinear"
COUNTERS = ("seed", "draws", "step", "epoch", "batch")


def to_document(snapshot: Snapshot) -> dict[str, Any]:
    blueprint = snapshot.blueprint
    numbers = {layer: number for number, layer in enumerate(blueprint.layers)}
    entries = [_layer(layer, numbers) for layer in blueprint.layers]
    entries = [entry | state for entry, state in zip(entries, _states(snapshot), strict=True)]
    optional = {
        "int8": snapshot.int8 and describe_int8(snapshot.int8, entries),
        "name": snapshot.name and str(snapshot.name),
        "parts": [[str(name), *map(list, ends)] for name, *ends in blueprint.parts],
    }
    return {key: value for key, value in optional.items() if value} | {
        "kind": "Sequential" if snapshot.sequential else "Graph",
        "dtype": snapshot.dtype,
        "data_format": snapshot.data_format,
        "inputs": [[int(size) for size in shape] for shape in blueprint.input_shapes],
        "layers": entries,
        "uses": [[layer, list(reads)] for layer, reads in blueprint.uses],
        "outputs": list(blueprint.outputs),
        "training": None if snapshot.optimizer is None else _training(snapshot),
        "cursor": _cursor(snapshot.cursor),
        "class_names": snapshot.class_names,
        "preprocessing": PREPROCESSING,
        "metadata": snapshot.metadata,
    }


def _layer(layer: Layer, numbers: dict[Layer, int]) -> dict[str, Any]:
    entry, links = LAYER.describe(layer), {}
    for argument, value in list(entry["config"].items()):
        if isinstance(value, Layer):
            if value not in numbers:
                raise ModelFileError(f"{label(layer)}: {argument} is a layer outside the network")
            links[argument] = numbers[entry["config"].pop(argument)]
    if isinstance(layer, ConvND):  # As an array, whose size is not limited as a list's is.
        entry["config"]["connection_table"] = layer.connection_table
    return entry | {
        "links": links,
        "name": layer.name and str(layer.name),
        "trainable": layer.trainable,
        "backend": layer.backend and str(layer.backend),
    }


def _states(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    """Each layer's weights and moments. A file does not depend on how arenas are laid out."""
    assert snapshot.weights is not None
    specs = bounded_topology(snapshot.blueprint, snapshot.data_format).weights
    remaining, start = iter(snapshot.weights), 0
    for layer, missed in zip_longest(snapshot.blueprint.layers, snapshot.cursor.missed):
        weights = [next(remaining) for _ in specs[layer]]
        moments: list[list[Array | None]] = [[None, None] for _ in weights]
        for spec, weight, pair in zip(specs[layer], weights, moments, strict=True):
            if not spec.is_statistic:
                for index, arena in enumerate(snapshot.moments):
                    part = arena[start : start + weight.size]
                    # By bits, so that a negative zero survives.
                    pair[index] = part.reshape(weight.shape) if part.view(np.uint8).any() else None
                start += weight.size
        yield {"weights": weights, "moments": moments} | _present(missed=missed)


def _training(snapshot: Snapshot) -> dict[str, Any]:
    optimizer, schedule = OPTIMIZER.describe(snapshot.optimizer), None
    if callable(optimizer["config"]["lr"]):
        schedule = SCHEDULE.describe(optimizer["config"].pop("lr"))
    names = [[item for item in own if isinstance(item, str)] for own in snapshot.metrics]
    functions = {name_of(item): None for own in snapshot.metrics for item in own if callable(item)}
    if functions:
        warn(
            f"a model file holds no code, so the metric {', '.join(functions)} is left out. "
            "After loading, assign net.metrics to have it again"
        )
    return {
        "optimizer": optimizer,
        "schedule": schedule,
        "losses": list(map(describe_loss, snapshot.losses)),
        "loss_weights": snapshot.loss_weights,
    } | _present(metrics=any(names) and names)


def _cursor(cursor: Cursor) -> dict[str, Any]:
    entry = {key: getattr(cursor, key) for key in (*COUNTERS, "layout", "sums")}
    seen = [{part: joined(arrays) for part, arrays in own.items()} for own in cursor.seen]
    return entry | _present(seen=seen, checkpoints=cursor.checkpoints, plateaus=cursor.plateaus)


def _present(**optional: Any) -> dict[str, Any]:
    """Optional keys are left out where they would say nothing."""
    return {key: value for key, value in optional.items() if value}
