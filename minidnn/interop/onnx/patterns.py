"""Groups of nodes that exporters write for what is one layer here."""

from __future__ import annotations

import math
from typing import Any

from minidnn import layers
from minidnn.graph.layer import Layer
from minidnn.interop.onnx.flows import Flow, merged
from minidnn.interop.onnx.import_elementwise import affine, is_close
from minidnn.interop.onnx.import_spatial import dense, pooled
from minidnn.interop.onnx.matching import ANY, Match, Pattern, Rule
from minidnn.interop.onnx.nodes import Node
from minidnn.layers.windows import slidings


def _activation(*kinds: type[Layer]) -> Rule:
    return lambda node, match: node.flow().map(*(kind() for kind in kinds))


def _hard_swish(node: Node, match: Match) -> Flow | None:
    gate = node.context.producers[match["HardSigmoid"]]
    is_ours = is_close(gate.attribute("alpha", 0.2), 1 / 6) and gate.attribute("beta", 0.5) == 0.5
    return node.flow().map(layers.HardSwish()) if is_ours else None


def _dense_with_bias(node: Node, match: Match) -> Flow | None:
    bias, kernel, x = node.constant(0), node.constant(1), node.flow(2)
    fits = kernel.ndim == 2 and bias.size == kernel.shape[1] and bias.ndim <= x.rank + 1
    is_private = len(node.context.readers[match["MatMul"]]) == 1
    is_row = bias.shape[-1:] == (bias.size,)
    return dense(node, x, kernel, bias) if fits and is_private and is_row else None


def _scale_and_shift(node: Node, match: Match) -> Flow | None:
    is_private = len(node.context.readers[match["Mul"]]) == 1
    return affine(node, node.flow(2), node.constant(0), node.constant(1)) if is_private else None


def _gate(node: Node, match: Match) -> Flow | None:
    """Multiply broadcasts by itself, so it needs no Expand."""
    x, gate = node.flows()
    return merged(layers.Multiply(), x, gate) if _expands_to(node, match, x) else None


def _expands_to(node: Node, match: Match, x: Flow) -> bool:
    trials = node.context.producers[match["Expand"]].trials(1)
    return all(sizes == [batch, *x.shape] for batch, sizes in trials)


def _l2_normalize(node: Node, match: Match) -> Flow | None:
    x, norm = node.flow(-1), node.context.producers[match["ReduceL2"]]
    axes = norm.setting("axes", 1)
    if not axes or len(axes) > 1 or not norm.attribute("keepdims", 1):
        return None
    if "Expand" in match and not _expands_to(node, match, x):
        return None
    return x.along(node.axis(axes[0], x.rank), layers.L2Normalize())


def _lp_pool(node: Node, match: Match) -> Flow | None:
    """PyTorch's, which averages signed powers and multiplies by the size of the window."""
    pool = node.context.producers[match["AveragePool"]]
    numbers = [node.constant(index) for index in range(3)]
    if any(number.size != 1 for number in numbers) or any(pool.attribute("pads", [])):
        return None
    size, p, root = (number.item() for number in numbers)
    if size != math.prod(pool.attribute("kernel_shape")) or not is_close(p * root, 1):
        return None
    y = pooled(pool, node.flow(3), "LPPool", p=p, signed=True)
    layer: Any = y.tensor.layer
    # PyTorch rescales a window that ceil mode cuts short, and our layer does not.
    axes = slidings(layer, y.tensor.inputs[0].shape)
    is_whole = all((at.outputs - 1) * at.stride + at.extent <= at.length for at in axes)
    return y if is_whole else None


def _sign_times_size(x: Pattern) -> Pattern:
    return ("Mul", ("Sign", x), ("Relu", ("Abs", x)))


_ERFS = [("Erf", ("Div", "x", math.sqrt(2))), ("Erf", ("Mul", "x", math.sqrt(0.5)))]
_GELUS = [
    ("Mul", ("Mul", one, other), third)
    for erf in _ERFS
    for one, other, third in (
        ("x", ("Add", erf, 1), 0.5),
        ("x", 0.5, ("Add", erf, 1)),
        (0.5, ("Add", erf, 1), "x"),
    )
]
_RAMP = ("Clip", ("Add", "x", 3), 0, 6)
_NORMS = [("Clip", norm, 1e-12) for norm in (("ReduceL2", "x", "a"), ("ReduceL2", "x"))]
_MEAN_POWER = ("AveragePool", ("Pow", "x", "p"))

RULES: list[tuple[Pattern, Rule]] = [
    (("Mul", "x", ("Sigmoid", "x")), _activation(layers.SiLU)),
    (("Mul", "x", ("HardSigmoid", "x")), _hard_swish),
    (("Div", ("Mul", "x", _RAMP), 6), _activation(layers.HardSwish)),
    (("Mul", "x", ("Div", _RAMP, 6)), _activation(layers.HardSwish)),
    (("Div", _RAMP, 6), _activation(layers.HardSigmoid)),
    (("Div", "x", ("Add", ("Abs", "x"), 1)), _activation(layers.Softsign)),
    # Above 20, softplus(x) is x in float32.
    (("Where", ("Greater", "x", 20), "x", ("Softplus", "x")), _activation(layers.Softplus)),
    *((gelu, _activation(layers.GELU)) for gelu in _GELUS),
    *((("Div", "x", norm), _l2_normalize) for norm in _NORMS),
    *((("Div", "x", ("Expand", norm, ANY)), _l2_normalize) for norm in _NORMS),
    (("Mul", "x", ("Expand", "y", ANY)), _gate),
    (("Pow", ("Mul", _sign_times_size(_MEAN_POWER), "k"), "r"), _lp_pool),
    (_sign_times_size("x"), _activation()),
    (("Add", ("MatMul", "x", "w"), "b"), _dense_with_bias),
    (("Add", ("Mul", "x", "a"), "b"), _scale_and_shift),
]
