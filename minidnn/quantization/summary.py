"""The table that an int8 network's `summary` prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from minidnn import ops
from minidnn.buffers import Space, Storage
from minidnn.diagnostics.reports import format_table
from minidnn.quantization import steps
from minidnn.quantization.model import Int8Model, calibration_of, program_of


def summary(net: Int8Model) -> str:
    program, errors = program_of(net), calibration_of(net).errors
    everything = [*program.front, *program.steps, *program.back]
    floats = {op.layer for op in (*program.front, *program.back)}
    ram, flash = _ram(program, everything), Counter[str]()
    for op in everything:
        flash[op.layer] += _flash(op)
    rows: list[Sequence[Any]] = [("layer", "type", "output", "runs", "error", "RAM", "flash")]
    for layer in net.layers:
        name = layer.name or ""
        cells: Sequence[Any] = "-", "", "", ""
        if name in ram:
            error = f"{errors[name]:.1%}" if name in errors else ""
            cells = "float" if name in floats else "int8", error, ram[name], flash[name]
        rows.append((name, type(layer).__name__, layer.output.shape, *cells))
    return (
        f"{format_table(rows, '<<<<>>>')}\n"
        f"int8: {flash.total():,} bytes of flash for constants, and at most "
        f"{max(ram.values()):,} of RAM for tensors. A C header states the exact arena.\n"
        "An error is the RMS distance from the float network's values, over their RMS.\n"
        'A layer marked "-" has no work, or is done within the convolution before it.'
    )


def _ram(program: steps.Program, everything: Sequence[ops.Op]) -> dict[str, int]:
    """The bytes of the tensors that are in use while each layer runs."""
    last = {x.storage: op for op in everything for x in op.reads + op.writes}
    live: dict[Storage, int] = {}
    peaks: dict[str, int] = {}
    for op in everything:
        used = [x.storage for x in op.reads + op.writes if x.batched]
        live |= {x: x.size if x in program.grids else x.nbytes for x in used}
        is_free = isinstance(op, steps.Lookup) and op.table is None
        peak = sum(live.values()) - (op.writes[0].size if is_free else 0)
        peaks[op.layer] = max(peaks.get(op.layer, 0), peak)
        live = {x: size for x, size in live.items() if last[x] is not op}
    return peaks


def _flash(op: ops.Op) -> int:
    if isinstance(op, steps.Convolve):
        return op.weights.nbytes + op.bias.nbytes + op.multipliers.nbytes
    if isinstance(op, steps.Lookup):
        return 0 if op.table is None else op.table.nbytes
    return sum(x.nbytes for x in op.reads if x.storage.space is Space.CONSTANT)
