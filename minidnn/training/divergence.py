"""Finding the layer in which a training step first made a value that is not finite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn.compiler.lowering import Head
from minidnn.graph.layer import Tensor
from minidnn.runtime.engine import Engine

STEADY_IT = "lower the learning rate, scale the inputs, or set clip_norm"
# A layer that fails on smaller values than this has met the edge of its domain, not an explosion.
EXPLODED = 1e4


def explain(
    engine: Engine, size: int, heads: Sequence[Head], feeds: dict[str, Any], is_own_loss: bool
) -> tuple[str, str]:
    """(where, or nothing if no layer is to blame; what to do), from running the step again."""
    topology = engine.topology
    runner = engine.compile(engine.lowering(size, training=True).autopsy(heads))
    results = runner.run(feeds)
    # A device's arrays come to the host with `get`.
    results = {name: item.get() if hasattr(item, "get") else item for name, item in results.items()}
    numbers: dict[Tensor, int] = {node: index for index, node in enumerate(topology.nodes)}

    def advice(operands: Sequence[Tensor], may_explode: bool, what: str = "that layer") -> str:
        inner = [results[f"value{numbers[read]}"] for read in operands if read in numbers]
        if may_explode or any(np.abs(values).max() > EXPLODED for values in inner):
            return STEADY_IT
        return f"keep {what}'s input where it is defined and smooth, as with nn.math.clip"

    for node in topology.nodes:
        values = results[f"value{numbers[node]}"]
        if not np.isfinite(values).all():
            kind = "NaN" if np.isnan(values).any() else "infinity"
            where = f"{topology.label(node.layer)} is the first layer to make {kind}"
            return where, advice(node.operands, bool(node.weights))
    for_the_loss = advice(topology.outputs, not is_own_loss, "the loss function")
    for node in reversed(topology.nodes):
        if not np.isfinite(results.get(f"gradient{numbers[node]}", 0)).all():
            readers = topology.readers[node]
            names = [topology.label(reader.layer) for reader in readers]
            if not readers:
                return "the loss itself is the first to fail", for_the_loss
            where = f"the gradient of {' or '.join(names)} is the first to fail"
            return where, advice([node], any(reader.weights for reader in readers))
    return "", for_the_loss
