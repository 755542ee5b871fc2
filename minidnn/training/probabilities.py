"""Whether an output holds probabilities or logits: decided here, and nowhere else."""

from __future__ import annotations

from typing import Literal

from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import Layer, Tensor, label
from minidnn.layers import Dropout, Sigmoid, Softmax
from minidnn.layers.conv import Linear
from minidnn.layers.reshaping import View
from minidnn.training.composed_losses import BinaryCrossEntropy, OnLogits, terms_of
from minidnn.training.losses import (
    CrossEntropy,
    Loss,
    Objective,
    SigmoidCrossEntropy,
    SoftmaxCrossEntropy,
)

ON_LOGITS = (SoftmaxCrossEntropy, SigmoidCrossEntropy, OnLogits)
ON_PROBABILITIES = (CrossEntropy, BinaryCrossEntropy)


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
    terms = terms_of(loss) if loss else []
    if final_squash(output) or any(isinstance(term, ON_PROBABILITIES) for term in terms):
        return None
    has_flags = loss is not None and Objective(loss, output.shape).targets == "flags"
    return "sigmoid" if output.shape[-1] == 1 or has_flags else "softmax"


def check_suits(output: Tensor, loss: Loss) -> None:
    """Refuses a loss that would misread the output. Whatever a message suggests is accepted."""
    squash, is_single = final_squash(output), output.shape[-1] == 1
    on_probabilities = "BinaryCrossEntropy" if isinstance(squash, Sigmoid) else "CrossEntropy"
    terms = terms_of(loss)
    for term in terms:
        name = type(term).__name__
        if is_single and Objective(term, output.shape).targets == "classes":
            remedy = "BinaryCrossEntropy" if isinstance(squash, Sigmoid) else "SigmoidCrossEntropy"
            if isinstance(squash, Softmax):
                remedy += f", and remove {label(squash)}"
            raise ShapeError(
                f"compile: {name} needs one output per class, but the output has shape "
                f"{output.shape}. For a single yes or no, use {remedy}"
            )
        if squash and isinstance(term, ON_LOGITS):
            is_constant = is_single and isinstance(squash, Softmax)
            other = f", or use {on_probabilities}, which takes probabilities"
            raise ArgumentError(
                f"compile: {name} takes logits, but the network ends in {label(squash)}. Remove "
                "that layer" + ("" if is_constant or isinstance(term, OnLogits) else other)
            )
        last = last_computed(output).layer
        if isinstance(term, BinaryCrossEntropy) and isinstance(last, Linear):
            raise ArgumentError(
                f"compile: {name} takes probabilities, but the network ends in {label(last)}. "
                "Use SigmoidCrossEntropy, which takes logits, or add a Sigmoid layer"
            )
    if all(any(isinstance(term, kind) for term in terms) for kind in (ON_LOGITS, ON_PROBABILITIES)):
        raise ArgumentError(f"compile: {loss!r} mixes losses on logits and on probabilities")
