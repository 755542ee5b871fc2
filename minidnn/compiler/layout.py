"""Where a network's weights, gradients and optimizer state lie in its flat arenas."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minidnn.buffers import Buffer, Space
from minidnn.graph.layer import Layer, Slot
from minidnn.graph.topology import Topology

# "gradients", "first" and "second" (the optimizer's moments) are laid out like "weights".
OPTIMIZER_ARENAS = ("first", "second")


class Layout:
    """With its topology, all that lowering needs. It holds no memory."""

    def __init__(self, topology: Topology, dtype: Any) -> None:
        self.topology, self.dtype = topology, np.dtype(dtype)
        sizes = {"weights": 0, "statistics": 0}
        places = []
        for layer, weights in topology.weights.items():
            for weight in weights:
                arena = "statistics" if weight.is_statistic else "weights"
                places.append((layer, weight, arena, sizes[arena]))
                sizes[arena] += math.prod(weight.shape)

        sizes.update(dict.fromkeys(("gradients", *OPTIMIZER_ARENAS), sizes["weights"]))
        kinds = {name: (size, dtype) for name, size in sizes.items()}
        kinds.update(health=(3, np.int32), totals=(2 * len(topology.outputs), np.float64))
        self.arenas = {
            name: Buffer.new(Space.STATE, (size,), kind, name=name)
            for name, (size, kind) in kinds.items()
        }
        self.slots: dict[Layer, list[Slot]] = {layer: [] for layer in topology.layers}
        for layer, weight, arena, start in places:
            buffer = self.arenas[arena].part(start, weight.shape)
            self.slots[layer].append(Slot(f"{topology.label(layer)} {weight.name}", buffer))

    def all_slots(self) -> list[Slot]:
        return [slot for slots in self.slots.values() for slot in slots]

    def trainable(self) -> list[Slot]:
        return self._weights(layer for layer in self.slots if layer.trainable)

    def _weights(self, layers: Iterable[Layer]) -> list[Slot]:
        """Without statistics."""
        slots = (slot for layer in layers for slot in self.slots[layer])
        return [slot for slot in slots if slot.buffer.storage.name == "weights"]

    def runs(self, layers: Iterable[Layer]) -> list[Buffer]:
        """The weights of these layers, with neighbours joined."""
        runs: list[Buffer] = []
        for _, part in self._weights(layers):
            start = runs.pop().offset if runs and runs[-1].stop == part.offset else part.offset
            runs.append(self.arenas["weights"].part(start, (part.stop - start,)))
        return runs

    def beside(self, arena: str, weights: Buffer) -> Buffer:
        """The part of another arena that belongs to these weights."""
        return self.arenas[arena].part(weights.offset, weights.shape)
