"""Setting up pools and their gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.avx.calls import Emitter, table
from minidnn.backends.avx.geometry import small_windows
from minidnn.ir.tables import Connections


def pool(emitter: Emitter, op: ops.Pool | ops.PoolGrad, fast: bool) -> None:
    """`fast` allows the kernels for small disjoint windows."""
    if isinstance(op, ops.Pool):
        kernel, writes, source, target = "pool", "target indices", op.x, op.y
    else:
        kernel, writes, source, target = "pool_grad", "target", op.dy, op.dx
    fields: dict[str, Any] = {"source": source, "target": target, "indices": op.indices}
    fields["channels"] = target.shape[-1]
    cycles = emitter.cycles.pool * (emitter.vectors(source) + emitter.vectors(target))
    how: dict[str, Any] = {"cycles": cycles, "parts": target.shape[1] * target.shape[2]}

    if fast and source.dtype == np.float32 and (windows := _disjoint(op)):
        if isinstance(op, ops.PoolGrad):
            how.update(parts=1, cheap=True)
        emitter.call(f"disjoint_{kernel}", "DisjointPool", writes, fields | windows, **how)
        return
    reducer = "squares" if op.reducer == "power" and op.p == 2 else op.reducer
    fields.update(tables=op.tables, p=op.p, reducer=f"REDUCE_{reducer.upper()}")
    fields.update({"x": op.x, "y": op.y} if isinstance(op, ops.PoolGrad) else {})
    emitter.call(kernel, "Pool", writes, {**fields, "is_signed": op.signed}, **how)


def _disjoint(op: ops.Pool | ops.PoolGrad) -> dict[str, Any] | None:
    """The fields that describe the windows, if they suit."""
    packed = op.tables.storage.data
    if op.reducer == "power" or packed is None or (cells := small_windows(op.tables)) is None:
        return None
    connections = Connections.unpack(packed)
    if any(np.ptp(axis.divisors) for axis in connections.axes):
        return None
    divisor = math.prod(float(axis.divisors[0]) for axis in connections.axes)
    return {
        "cells": table(cells),
        "windows": len(cells),
        "size": cells.shape[1],
        "positions": math.prod(connections.input_shape),
        "divisor": divisor if op.reducer == "sum" else 0,
    }
