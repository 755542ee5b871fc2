"""Finding a network's features, and the classifier that reads them."""

from __future__ import annotations

import math

from minidnn import layers
from minidnn.buffers import Array
from minidnn.errors import ShapeError
from minidnn.graph.layer import Tensor, upstream
from minidnn.network import Network
from minidnn.training.probabilities import last_computed, logits_of


def cut(base: Network) -> tuple[Tensor, list[Array]]:
    """What the base's classifier reads, and a Dense layer's weights that do its job, if any do."""
    if isinstance(base.output, list):
        raise ShapeError(f"expected a model with one output, got {base.output_shape}")
    logits = logits_of(base.output)
    linear = (item for item in base.layers[::-1] if isinstance(item, layers.Dense | layers.Conv2D))
    last = next(linear, None)
    if last is None:
        return logits, []
    if len(last.output.shape) == 1:
        return last.input, last.get_weights()

    kernel, *bias = last.get_weights()
    after = upstream([logits], until=lambda tensor: tensor is last.output)
    gives_scores = math.prod(logits.shape) == last.output.shape[-1]
    if not gives_scores or any(len(tensor.inputs) > 1 for tensor in after):
        return logits, []
    # A network that was saved without a classifier ends in an activation, and then a pool.
    is_pooled_as_it_is = last_computed(logits.inputs[0]) is last.output or logits is last.output
    if math.prod(kernel.shape[:-2]) > 1:
        return last.input if is_pooled_as_it_is else logits, []
    is_mean = logits is last.output or isinstance(logits.layer, layers.GlobalAvgPool2D)
    dense = [kernel.reshape(kernel.shape[-2:]), *bias]
    return last.input, dense if is_pooled_as_it_is and is_mean else []


def is_map(tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and tensor.shape[:2] != (1, 1)


def as_vector(tensor: Tensor) -> Tensor:
    if is_map(tensor):
        return layers.GlobalAvgPool2D()(tensor)
    return layers.Flatten()(tensor) if len(tensor.shape) > 1 else tensor


def earlier_stage(features: Tensor) -> Tensor | None:
    """If the features are pooled from maps: the last of twice the size that all else comes from."""
    tail = upstream([features], until=is_map)
    maps = [tensor for tensor in tail if is_map(tensor)]
    readers = [tensor for tensor in tail if not is_map(tensor) and set(tensor.inputs) & set(maps)]
    if len(maps) != 1 or any(math.prod(item.shape) != maps[0].shape[2] for item in readers):
        return None
    pending = set(maps)
    for tensor in reversed(upstream(maps)):
        if pending == {tensor} and is_map(tensor) and tensor.shape[0] >= 2 * maps[0].shape[0] - 1:
            is_learnt = any(item.layer and item.layer.get_weights() for item in upstream([tensor]))
            return tensor if is_learnt else None
        pending = pending - {tensor} | set(tensor.inputs)
    return None
