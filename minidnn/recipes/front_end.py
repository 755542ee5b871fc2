"""Training a network for sound on spectrograms that are computed once, and not at every epoch."""

from __future__ import annotations

import copy

from minidnn.compiler.layout import OPTIMIZER_ARENAS
from minidnn.data import Dataset, storage
from minidnn.layers import LogMel
from minidnn.model import engine_of
from minidnn.network import Graph, Network


def split(net: Network) -> tuple[Network, Network] | None:
    """If only a LogMel reads the input: that, and the rest with the network's training state."""
    readers = [node for node in engine_of(net).topology.nodes if net.input in node.operands]
    if len(readers) != 1 or not isinstance(readers[0].layer, LogMel):
        return None
    front = Graph(net.input, readers[0], net.backend, dtype=net.dtype)
    rest = Graph(readers[0], net.output, net.backend, dtype=net.dtype)
    rest.compile(net.optimizer, net.loss)
    copy_state(net, rest)
    return front, rest


def copy_state(source: Network, target: Network) -> None:
    """Weights, optimizer state and position. LogMel has no weights, so their arenas are alike."""
    old, new = engine_of(source), engine_of(target)
    target.set_weights(source.get_weights())
    for name in OPTIMIZER_ARENAS:
        new.parameters.write(
            new.parameters.arenas[name], old.parameters.read(old.parameters.arenas[name])
        )
    new.cursor = copy.deepcopy(old.cursor)
    target.stop_training = source.stop_training


def features(front: Network, data: Dataset) -> Dataset:
    x = storage.concatenate(front.predict(chunk) for chunk in storage.chunks(data.x))
    return Dataset(x, data.y, data.class_names)
