"""An int8 network in a model file: kernels as bytes, with their scales, and the values' ranges."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.buffers import Array
from minidnn.model_file import fields
from minidnn.model_file.limits import MAX_CONNECTIONS
from minidnn.training.snapshot import Calibration

LARGEST = float(np.finfo(np.float32).max)


def describe_int8(calibration: Calibration, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Also turns the kernels of the layers' entries into bytes."""
    for entry, scales in zip(entries, calibration.scales, strict=True):
        if scales is not None:
            entry["weights"][0] = np.rint(entry["weights"][0] / scales).astype(np.int8)
    return calibration._asdict()


def read_int8(value: Any, entries: list[dict[str, Any]]) -> Calibration:
    """Also turns the kernels of the layers' entries into floats."""
    record = fields.record("int8", value, Calibration._fields)
    scales = fields.listed("int8.scales", record["scales"], len(entries), len(entries))
    for index, entry in enumerate(entries):
        if scales[index] is not None:
            place = f"layers[{index}].weights"
            kernel, *others = fields.listed(place, entry["weights"], 1, 2)
            entry["weights"] = [_kernel(index, kernel, scales[index]), *others]
    ranges, errors = (
        fields.typed(f"int8.{key}", record[key], dict) for key in Calibration._fields[1:]
    )
    for layer in (*ranges, *errors):
        fields.typed("a layer's name in int8", layer, str)
    for pairs in ranges.values():
        for pair in fields.listed("int8.ranges", pairs, 1, MAX_CONNECTIONS):
            low, high = map(_finite, fields.listed("int8.ranges", pair, 2, 2))
            if low > high:
                raise fields.refusal("int8.ranges", "the lower end first", pair)
    errors = {layer: _finite(error) for layer, error in errors.items()}
    return Calibration([None if own is None else own.copy() for own in scales], ranges, errors)


def _finite(value: Any) -> float:
    if not abs(fields.typed("a range or error in int8", value, float)) <= LARGEST:
        raise fields.refusal("a range or error in int8", "a finite float32", value)
    return float(value)


def _kernel(index: int, kernel: Any, scales: Any) -> Array:
    is_bytes = type(kernel) is np.ndarray and kernel.dtype == np.int8 and kernel.ndim > 0
    if not is_bytes or (kernel == -128).any():
        raise fields.refusal(f"layers[{index}].weights[0]", "int8 from -127 to 127", kernel)
    fits = type(scales) is np.ndarray and scales.shape == kernel.shape[-1:]
    if not (fits and scales.dtype == np.float32 and (scales > 0).all()):
        raise fields.refusal(f"int8.scales[{index}]", "a positive float32 for each filter", scales)
    with np.errstate(all="ignore"):  # The weights are checked like any others.
        return np.asarray(kernel * scales)
