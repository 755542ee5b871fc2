"""Whether an output holds probabilities or logits: decided here, and nowhere else."""

from __future__ import annotations

from typing import Literal

from minidnn.graph.layer import Layer, Tensor
from minidnn.layers import Dropout, Sigmoid, Softmax
from minidnn.layers.reshaping import View
from minidnn.training.losses import CrossEntropy, Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy

ON_LOGITS = (SoftmaxCrossEntropy, SigmoidCrossEntropy)
ON_PROBABILITIES = (CrossEntropy,)


def last_computed(output: Tensor) -> Tensor:
    """`output`, or what it comes from through layers that change no value at inference."""
    while isinstance(output.layer, View | Dropout):
        (output,) = output.inputs
    return output


def final_squash(output: Tensor) -> Layer | None:
    """The Softmax or Sigmoid layer that the output ends in, if any."""
    layer = last_computed(output).layer
    return layer if isinstance(layer, Softmax | Sigmoid) else None


def logits_of(output: Tensor) -> Tensor:
    """The scores, before any layer that turns them into probabilities."""
    while final_squash(output):
        (output,) = last_computed(output).inputs
    return last_computed(output)


def missing_squash(output: Tensor, loss: Loss | None) -> Literal["softmax", "sigmoid"] | None:
    """The function that turns the output into probabilities, or None if it holds them."""
    if final_squash(output) or isinstance(loss, ON_PROBABILITIES):
        return None
    is_yes_or_no = output.shape[-1] == 1 or isinstance(loss, SigmoidCrossEntropy)
    return "sigmoid" if is_yes_or_no else "softmax"
