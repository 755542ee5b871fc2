"""The weights that a new network starts with."""

from __future__ import annotations

import numpy as np

from minidnn.buffers import Array
from minidnn.graph.layer import Layer, Tensor
from minidnn.graph.topology import Topology
from minidnn.layers.activation import Activation
from minidnn.layers.conv import Linear
from minidnn.layers.recurrent import Recurrent


def initial_weights(topology: Topology, rng: np.random.Generator) -> list[Array]:
    """Drawn at random, but copied for a layer that is a copy."""
    defaults, arrays = _default_initializers(topology), []
    for layer, weights in topology.weights.items():
        source = topology.sources.get(layer)
        if source is not None and weights:
            arrays += source.get_weights()
            continue
        for weight in weights:
            if callable(weight.initial):
                arrays.append(weight.initial(rng, defaults[layer]))
            else:
                arrays.append(np.full(weight.shape, weight.initial))
    return arrays


def _default_initializers(topology: Topology) -> dict[Layer, str]:
    """Each suits the first activation that the layer's output reaches before another kernel."""
    # An activation is (its place in the order, what it asks for), so the least is the first.
    none = len(topology.nodes), Activation.suited_initializer
    reached: dict[Tensor, tuple[int, str]] = {}
    by_layer = dict.fromkeys(topology.layers, none)
    for place, node in reversed(list(enumerate(topology.nodes))):
        first = reached.get(node, none)
        by_layer[node.layer] = min(by_layer[node.layer], first)
        if isinstance(node.layer, Activation):
            first = place, node.layer.suited_initializer
        if not isinstance(node.layer, Linear | Recurrent):
            reached.update({read: min(reached.get(read, none), first) for read in node.inputs})
    return {layer: name for layer, (_, name) in by_layer.items()}
