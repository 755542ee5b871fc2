"""Losses in a model file. A sum holds its terms, and a function its traces: graphs, not code."""

from __future__ import annotations

from typing import Any

from minidnn.arguments import MAX_ELEMENTS, MAX_RANK
from minidnn.buffers import Shape
from minidnn.errors import MinidnnError, ModelFileError
from minidnn.graph.topology import Blueprint
from minidnn.model_file import fields
from minidnn.model_file.classes import LAYER, LOSS
from minidnn.model_file.limits import MAX_USES
from minidnn.training.composed_losses import WeightedSum
from minidnn.training.formulas import Formula, Trace
from minidnn.training.losses import Loss

_OBJECT_KEYS = ("type", "config")
_ARGUMENTS = 2  # The output and the target are values 0 and 1.


def describe_loss(loss: Loss) -> dict[str, Any]:
    if isinstance(loss, WeightedSum):
        config = {"terms": list(map(describe_loss, loss.terms)), "weights": loss.weights}
        return {"type": "nn.WeightedSum", "config": config}
    if isinstance(loss, Formula):
        return {"type": "nn.Formula", "config": {"traces": list(map(_described, loss.traces))}}
    return LOSS.describe(loss)


def _described(trace: Trace) -> dict[str, Any]:
    return {
        "shapes": [shape and [int(size) for size in shape] for shape in trace.shapes],
        "uses": [[LAYER.describe(trace.graph.layers[at]), reads] for at, reads in trace.graph.uses],
    }


def make_loss(value: Any) -> Loss:
    entry = fields.record("loss", value, _OBJECT_KEYS)
    kind = fields.typed("loss.type", entry["type"], str)
    if kind == "nn.WeightedSum":
        config = fields.record("a sum of losses", entry["config"], ("terms", "weights"))
        terms = fields.listed("a sum's terms", config["terms"], 1, MAX_USES)
        weights = fields.listed("a sum's weights", config["weights"], len(terms), len(terms))
        try:
            return WeightedSum(list(map(make_loss, terms)), weights)
        except MinidnnError as error:
            raise ModelFileError(f"a sum of losses: {error}") from None
    if kind == "nn.Formula":
        traces = fields.record("a loss function", entry["config"], ["traces"])["traces"]
        return Formula(None, list(map(_trace, fields.listed("its traces", traces, 0, MAX_USES))))
    loss: Loss = LOSS.make("loss", entry)
    return loss


def _trace(value: Any) -> Trace:
    place = "a loss function"
    entry = fields.record(place, value, ("shapes", "uses"))
    shapes = fields.listed(f"{place}'s shapes", entry["shapes"], _ARGUMENTS, _ARGUMENTS)
    graph = Blueprint([], [], [], [])
    for index, use in enumerate(fields.listed(f"{place}'s uses", entry["uses"], 0, MAX_USES)):
        where = f"{place}'s uses[{index}]"
        layer, reads = fields.listed(where, use, 2, 2)
        graph.layers.append(LAYER.make(where, fields.record(where, layer, _OBJECT_KEYS)))
        reads, latest = fields.listed(where, reads, 1, MAX_USES), _ARGUMENTS + index - 1
        graph.uses.append((index, [fields.integer(where, read, 0, latest) for read in reads]))
    graph.outputs.append(_ARGUMENTS + len(graph.uses) - 1 if graph.uses else 0)
    return Trace([None if shape is None else _shape(shape) for shape in shapes], graph)


def _shape(value: Any) -> Shape:
    place = "a loss function's shapes"
    sizes = fields.listed(place, value, 1, MAX_RANK)
    return tuple(fields.integer(place, size, 1, MAX_ELEMENTS) for size in sizes)
