"""Turns a network into an ONNX model."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

import numpy as np
import onnx

import minidnn.interop.onnx.recurrent
import minidnn.interop.onnx.resizing  # Both register their exporters.
from minidnn.classify import PIXEL_RANGE, SAMPLE_RATE, reading_of, sample_rate_of
from minidnn.errors import ModelFileError
from minidnn.graph.layer import Layer, Tensor, label
from minidnn.graph.node import Node
from minidnn.graph.topology import Topology
from minidnn.interop.onnx import orders, qdq, records
from minidnn.interop.onnx.export_layers import flatten_in_place
from minidnn.interop.onnx.export_ops import InexpressibleError, Trace, from_ops
from minidnn.interop.onnx.reading import MAX_BYTES
from minidnn.interop.onnx.writer import EXPORTERS, Value
from minidnn.interop.preprocessing import image_rule
from minidnn.model import IMAGE_READING, engine_of, warn_if_outdated
from minidnn.network import Network
from minidnn.quantization.model import Int8Model, program_of
from minidnn.serialization import atomic_write
from minidnn.training.probabilities import missing_squash


def export(net: Network, path: str, probabilities: bool) -> None:
    if 4 * sum(array.size for array in net.get_weights()) > MAX_BYTES:
        raise ModelFileError(f"{path}: the weights exceed the 2 GB that one ONNX file can hold")
    try:
        model = _Export(net).model(probabilities)
    except InexpressibleError as error:
        raise ModelFileError(f"{path}: ONNX cannot express these layers: {error}") from None
    atomic_write(path, model.SerializeToString())


def kind(layer: Layer) -> str:
    """The built-in class that computes the layer, without its rank; empty for none."""
    for cls in type(layer).__mro__:
        if records.built_in(cls.__name__) is cls:
            return re.sub(r"\dD$", "", cls.__name__)
        if "_emit" in vars(cls):
            break
    return ""


class _Export:
    def __init__(self, net: Network) -> None:
        self.net = net
        warn_if_outdated(net)
        self.topology: Topology = engine_of(net).topology
        self.input_names = _numbered("input", len(self.topology.inputs))
        self.output_names = _numbered("output", len(self.topology.outputs))
        self.writer = qdq.QdqWriter([*self.input_names, *self.output_names])
        self.records: list[records.Record] = []
        self.values = {
            tensor: Value(name, tensor.shape, self._outer_order(tensor))
            for name, tensor in zip(self.input_names, self.topology.inputs, strict=True)
        }

    def model(self, probabilities: bool) -> onnx.ModelProto:
        if isinstance(self.net, Int8Model):
            names = qdq.written(self.writer, program_of(self.net), self.input_names)
            for name, tensor in zip(names, self.topology.outputs, strict=True):
                self.values[tensor] = Value(name, tensor.shape, self._outer_order(tensor))
        else:
            self._write_layers()
        results = [self._result(at, probabilities) for at in range(len(self.output_names))]
        self._name_outputs(results)
        opsets = [onnx.helper.make_opsetid("", self.writer.finish())]
        graph = onnx.helper.make_graph(
            self.writer.nodes,
            type(self.net).__name__,
            list(map(self._declared, self.input_names, self.topology.inputs)),
            list(map(self._declared, self.output_names, self.topology.outputs)),
            list(self.writer.constants.values()),
        )
        model = onnx.helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=onnx.helper.find_min_ir_version_for(opsets),
            producer_name="minidnn",
            producer_version=minidnn.__version__,
        )
        onnx.helper.set_model_props(model, self._notes())
        return model

    def _write_layers(self) -> None:
        refused: dict[str, None] = {}
        for node in self.topology.nodes:
            try:
                self._write_layer(node)
            except InexpressibleError:
                refused[label(node.layer)] = None
                self.values[node] = Value("", node.shape, orders.last(len(node.shape)))
        if refused:
            raise InexpressibleError(", ".join(refused))

    def _write_layer(self, tensor: Node) -> None:
        layer, writer = tensor.layer, self.writer
        inputs = [self.values[read] for read in tensor.operands]
        writer.scope, writer.output_shape = str(layer.name), tensor.shape
        start = len(writer.nodes)
        if kind(layer) == "Flatten" and len(inputs[0].shape) > 1 and self._feeds_only_dense(tensor):
            y = flatten_in_place(writer, inputs[0])
        else:
            exporter = EXPORTERS.get(kind(layer))
            native = exporter(writer, layer, *inputs) if exporter else None
            y = native or from_ops(writer, Trace.of(tensor), *inputs)
        self.values[tensor] = y

        built_in = records.built_in(type(layer).__name__) is type(layer)
        is_plain = len(tensor.inputs) == 1 and not tensor.weights and y.features is None
        is_small = np.size(getattr(layer, "constant", 0)) <= records.MAX_CONSTANT_SIZE
        ends_run = len(writer.nodes) > start and y.name in writer.nodes[-1].output
        if ends_run and built_in and is_plain and is_small:
            config = {key: value for key, value in layer.get_config().items() if key != "pool"}
            record = records.Record(
                layer=type(layer).__name__,
                name=writer.scope,
                config=config,
                inputs=[x.name for x in inputs[::2]],
                input_order=inputs[0].order,
                output_order=y.order,
                start=start,
                stop=len(writer.nodes),
                checksum=0,  # Known once the outputs have their names.
            )
            self.records.append(record)

    def _feeds_only_dense(self, tensor: Tensor) -> bool:
        def passes_it_on(reader: Node) -> bool:
            name = kind(reader.layer)
            return name == "Dropout" or (name not in EXPORTERS and Trace.of(reader).is_uniform)

        return tensor not in self.topology.outputs and all(
            kind(reader.layer) == "Dense"
            or (passes_it_on(reader) and self._feeds_only_dense(reader))
            for reader in self.topology.readers[tensor]
        )

    def _result(self, index: int, probabilities: bool) -> str:
        writer, tensor = self.writer, self.topology.outputs[index]
        writer.scope, writer.output_shape = self.output_names[index], tensor.shape
        y = writer.arrange(self.values[tensor], self._outer_order(tensor))
        loss = self.net.loss[index] if isinstance(self.net.loss, list) else self.net.loss
        squash = missing_squash(tensor, loss) if probabilities else None
        if squash is None:
            return y.name
        if squash == "sigmoid":
            return writer.node("Sigmoid", y.name)
        return writer.node("Softmax", y.name, axis=y.axis())

    def _name_outputs(self, results: Sequence[str]) -> None:
        """Rename each result, or copy it if its present name is needed."""
        nodes = self.writer.nodes
        needed = {name for node in nodes for name in node.input}
        needed.update(name for record in self.records for name in record.inputs)
        producers = {node.output[0]: node for node in nodes}
        for result, name in zip(results, self.output_names, strict=True):
            if result in producers and result not in needed and results.count(result) == 1:
                producers[result].output[0] = name
            else:
                nodes.append(onnx.helper.make_node("Identity", [result], [name], name))

    def _notes(self) -> dict[str, str]:
        def sealed(record: records.Record) -> records.Record:
            run = self.writer.nodes[record.start : record.stop]
            return record._replace(checksum=records.checksum(run, self.writer.constants))

        notes = {
            records.CLASS_NAMES: self.net.class_names,
            records.LAYER_RECORDS: [sealed(record)._asdict() for record in self.records],
        }
        written = {
            key: json.dumps(value, default=np.ndarray.tolist)
            for key, value in notes.items()
            if value
        }
        if credit := self.net.metadata.get(records.CREDIT):
            written[records.CREDIT] = str(credit)
        if rule := image_rule(self.net):
            written[records.PREPROCESSING] = json.dumps(rule)
        if rate := sample_rate_of(self.net):
            written[SAMPLE_RATE] = str(rate)
        if IMAGE_READING in self.net.metadata:
            written[IMAGE_READING] = json.dumps(reading_of(self.net))
        if PIXEL_RANGE in self.net.metadata:
            written[PIXEL_RANGE] = json.dumps(np.asarray(self.net.metadata[PIXEL_RANGE]).tolist())
        return {records.DATA_FORMAT: self.net.data_format, **written}

    def _outer_order(self, tensor: Tensor) -> orders.Order:
        return orders.of_format(self.topology.data_format, len(tensor.shape))

    def _declared(self, name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        shape: list[str | int] = ["batch", *self.topology.outer_shape(tensor)]
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
