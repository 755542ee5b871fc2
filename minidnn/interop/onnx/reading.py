"""Reads an ONNX file: the model, its constants wherever they lie, and attributes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from minidnn.buffers import Array
from minidnn.errors import ModelFileError

DEFAULT_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 6


class Source:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            content = Path(path).read_bytes()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ModelFileError(f"{path}: cannot be read: {reason}") from None
        try:
            model = onnx.load_model_from_string(content)
            self.model = onnx.inliner.inline_local_functions(model) if model.functions else model
        except Exception as error:  # The parser's and the inliner's errors share no other base.
            raise self.error(f"not an ONNX model, or a damaged one ({error})") from None
        versions = [at.version for at in model.opset_import if at.domain in DEFAULT_DOMAINS]
        if not versions or not model.graph.output:
            raise self.error("not an ONNX model, or one that is cut short: no graph or no opset")
        self.opset: int = versions[0]
        if self.opset < OLDEST_OPSET:
            raise self.error(f"expected opset {OLDEST_OPSET} or later, found {self.opset}")
        self.notes = {note.key: note.value for note in model.metadata_props}

    def error(self, problem: str) -> ModelFileError:
        return ModelFileError(f"{self.path}: {problem}")

    def array(self, tensor: onnx.TensorProto) -> Array:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {tuple(tensor.dims)}")
            if onnx.external_data_helper.uses_external_data(tensor):
                return self._external_array(tensor)
            return onnx.numpy_helper.to_array(tensor)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise self.error(f"cannot read the constant {tensor.name!r}: {error}") from None

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, float):
            return float(str(np.float32(value)))  # 0.1 again, not 0.10000000149.
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return self.array(value) if isinstance(value, onnx.TensorProto) else value

    def _external_array(self, tensor: onnx.TensorProto) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        folder, location = Path(self.path).parent.resolve(), fields.get("location", "")
        file = (folder / location).resolve()
        if not file.is_relative_to(folder):
            raise ValueError(f"its file {location!r} lies outside the model's folder")
        if not file.is_file():
            raise ValueError(f"its file {location!r} is missing from the model's folder")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).newbyteorder("<")
        count, offset = math.prod(tensor.dims), int(fields.get("offset", 0))
        needed = count * dtype.itemsize
        found = min(int(fields.get("length", needed)), file.stat().st_size - offset)
        if offset < 0 or found != needed:
            raise ValueError(f"expected {needed} bytes at {offset} of {location!r}, found {found}")
        return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)
