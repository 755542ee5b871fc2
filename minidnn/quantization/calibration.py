"""Rounds a network's kernels, and measures on some samples what its values need."""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.buffers import Array, Buffer, Space, Storage
from minidnn.errors import ArgumentError, DataError
from minidnn.layers.conv import ConvND, Dense
from minidnn.model import Model, engine_of, restored, snapshot_of
from minidnn.quantization import reference, steps
from minidnn.quantization.lowering import lowered, split
from minidnn.runtime.arrays import as_batches, check_finite
from minidnn.runtime.inference import inference_program
from minidnn.training.samples import is_dataset
from minidnn.training.snapshot import Calibration, Snapshot

MOST_SAMPLES = 1000  # More would only stretch the ranges over rarer outliers.
COMPARED_SAMPLES = 64
BATCH_ELEMENTS = 1 << 21


def calibrated(net: Model, x: Any) -> Snapshot:
    """The snapshot of the int8 network. It has no optimizer state."""
    snapshot = snapshot_of(net)._replace(dtype="float32", moments=[])
    snapshot.cursor.restart_optimizer()
    for layer in snapshot.blueprint.layers:
        layer.backend = None
    original = restored(Model, copy.deepcopy(snapshot), "numpy")
    weights, scales = _rounded(original)
    snapshot = snapshot._replace(weights=weights, metadata=copy.deepcopy(snapshot.metadata))
    twin = restored(Model, copy.deepcopy(snapshot), "numpy")
    floats = inference_program(engine_of(twin))
    split(twin, floats)  # A refusal comes before the work.
    arrays = _samples(original, x.x if is_dataset(x) else x)
    extremes, ranges = _extremes(floats, arrays), defaultdict(list)

    def noted(layer: str, value: Buffer) -> tuple[float, float]:
        low, high = extremes.get(value.storage, (0.0, 0.0))
        if not math.isfinite(high - low):
            raise DataError(f"x: on these samples, layer {layer!r} gives NaN or infinity")
        ranges[layer].append([low, high])
        return low, high

    program = lowered(twin, floats, noted)
    compared = [array[:: -(-len(array) // COMPARED_SAMPLES)] for array in arrays]
    errors = _errors(program, floats, inference_program(engine_of(original)), compared)
    return snapshot._replace(int8=Calibration(scales, dict(ranges), errors))


def _rounded(net: Model) -> tuple[list[Array], list[Array | None]]:
    """All weights, and for each layer the scales of its kernel."""
    weights, all_scales = [], []
    for layer in net.layers:
        arrays, scales = layer.get_weights(), None
        if not all(np.isfinite(array).all() for array in arrays):
            raise ArgumentError(f"layer {layer.name!r} has weights that are NaN or infinite")
        if isinstance(layer, Dense | ConvND):
            scales = steps.weight_scales(arrays[0])
            arrays[0] = np.rint(arrays[0] / scales).astype(np.int8) * scales
        weights += arrays
        all_scales.append(scales)
    return weights, all_scales


def drawn_rows(count: int) -> Array:
    """The samples to calibrate on. They lie all over, since data often comes sorted by class."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, MOST_SAMPLES), replace=False))


def _samples(net: Model, x: Any) -> list[Array]:
    arrays = as_batches("x", x, engine_of(net).input_shapes)
    count = arrays[0].shape[0]
    if count == 0:
        raise DataError("x: there are no samples to calibrate on")
    chosen = [np.asarray(array[drawn_rows(count)]) for array in arrays]
    for whole, drawn in zip(arrays, chosen, strict=True):
        # Samples that are read on demand stay unread.
        check_finite("x", whole if isinstance(whole, np.ndarray) else drawn, np.dtype(np.float32))
    if all(array.min() == array.max() for array in chosen):
        warnings.warn(
            f"x: every value is {chosen[0].flat[0]}, so other inputs will be clipped or coarsely "
            "rounded. Calibrate on typical data",
            RuntimeWarning,
            stacklevel=4,
        )
    return [array.astype(np.float32) for array in chosen]


def _batches(floats: ops.Program, arrays: Sequence[Array]) -> Iterator[list[Array]]:
    size = max(BATCH_ELEMENTS // max(y.size for op in floats.ops for y in op.writes), 1)
    for start in range(0, len(arrays[0]), size):
        yield [array[start : start + size] for array in arrays]


def _results(floats: ops.Program, batch: Sequence[Array]) -> Iterator[tuple[Storage, Array]]:
    """The inputs that are used, and then what each op has written."""
    inputs = ops.named_buffers(floats.ops, Space.INPUT)
    values = reference.Values(list(inputs.values()), [batch[int(name[1:])] for name in inputs])
    yield from list(values.arrays.items())
    for op in values.following(floats.ops):
        yield op.writes[0].storage, values.compute(op)


def _extremes(floats: ops.Program, arrays: Sequence[Array]) -> dict[Storage, tuple[float, float]]:
    seen: dict[Storage, list[float]] = defaultdict(list)
    for batch in _batches(floats, arrays):
        for storage, array in _results(floats, batch):
            seen[storage] += array.min(), array.max()
    return {storage: (float(np.min(ends)), float(np.max(ends))) for storage, ends in seen.items()}


def _errors(
    program: steps.Program, floats: ops.Program, originals: ops.Program, arrays: Sequence[Array]
) -> dict[str, float]:
    """For each layer, how far its last step is from the original's value, as a ratio of norms."""
    pairs = zip(floats.ops, originals.ops, strict=True)
    places = {op.writes[0].storage: other.writes[0].storage for op, other in pairs}
    finals = {step.layer: step for step in program.steps}
    squares = {layer: np.zeros(2) for layer in finals}
    for batch in _batches(floats, arrays):
        expected = dict(_results(originals, batch))
        values = reference.Values(program.int8_inputs, reference.quantize_inputs(program, batch))
        for step in values.following(program.steps):
            reference.take_step(step, values, program.grids)
            if finals[step.layer] is step:
                (y,) = step.writes
                found = program.grids[y.storage].real(values[y]).ravel()
                truth = expected[places[y.storage]].ravel().astype(np.float64)
                squares[step.layer] += np.square(found - truth).sum(), np.square(truth).sum()
    return {layer: math.sqrt(error / (total or 1)) for layer, (error, total) in squares.items()}
