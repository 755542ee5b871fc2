"""Running a case on a backend and on the reference, and comparing all that they leave behind."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidnn.backends.base import Backend, State
from minidnn.backends.conformance.sketch import Case, Sketch
from minidnn.backends.registry import get_backend
from minidnn.buffers import Array, Buffer, Space, Storage
from minidnn.ops import Program, named_buffers

# By item size: a few roundings of float16, and room for long sums in the wider types.
TOLERANCES = {2: 2e-3, 4: 2e-5, 8: 1e-12}
Results = dict[str, Array]


def check(backend: str | Backend, case: Case) -> None:
    """Raise AssertionError, naming the case and the output, unless `backend` computes `case`.

    The program is compiled once and run three times: on two sets of inputs and weights, which
    must match the reference, and then on the first again, which must give the same bits.
    """
    sketches = [case.sketch(run) for run in range(2)]
    *results, repeated = _results(get_backend(backend), [*sketches, sketches[0]])
    references = _results(get_backend("numpy"), sketches, widen=sketches[0].widen)
    for sketch, found, reference in zip(sketches, results, references, strict=True):
        for name, fault in _faults(sketch, found, reference | sketch.expected):
            if fault:
                raise AssertionError(f"{case.name}: {name} {fault}")
    for name, values in repeated.items():
        if values.tobytes() != results[0][name].tobytes():
            raise AssertionError(f"{case.name}: {name} changed between two runs on the same data")


def _results(backend: Backend, sketches: list[Sketch], widen: bool = False) -> list[Results]:
    """The outputs and arenas after each run of one compiled program."""

    def typed(values: Array) -> Array:
        return _wide(values) if widen else values.copy()

    program = _widened(sketches[0].program) if widen else sketches[0].program
    arenas = {
        name: backend.zeros(values.size, typed(values).dtype)
        for name, values in sketches[0].arenas.items()
    }
    state = State(arenas)
    runner = backend.compile(program, state)
    results = []
    for sketch in sketches:
        for name, values in sketch.arenas.items():
            backend.write(arenas[name], 0, typed(values))
        state.version += 1
        feeds = {name: typed(values) for name, values in sketch.feeds.items()}
        found: Results = {}
        for phase in range(len(program.phases())):
            found |= runner.run(feeds, phase)
        found |= {name: backend.read(arena) for name, arena in arenas.items()}
        results.append(found | {f"input {name}": values for name, values in feeds.items()})
    return results


def _wide(values: Array) -> Array:
    return values.astype(np.float64 if values.dtype == np.float32 else values.dtype)


def _widened(program: Program) -> Program:
    @functools.cache
    def widened(storage: Storage) -> Storage:
        if storage.dtype != np.float32:
            return storage
        data = None if storage.data is None else _wide(storage.data)
        return dataclasses.replace(storage, dtype=np.dtype(np.float64), data=data)

    def replace(buffer: Buffer) -> Buffer:
        return dataclasses.replace(buffer, storage=widened(buffer.storage))

    return program._replace(ops=[op.with_buffers(replace) for op in program.ops])


def _faults(sketch: Sketch, found: Results, right: Results) -> Iterator[tuple[str, str | None]]:
    """Each thing that is compared, and what is wrong with it."""
    for name, buffer in named_buffers(sketch.ops, Space.OUTPUT).items():
        values = found.get(name)
        if values is None or (values.size, values.dtype) != (buffer.size, buffer.dtype):
            yield f"output {name}", f"is not {buffer.size} values of {buffer.dtype}"
        else:
            values, expected = values.reshape(buffer.shape), right[name].reshape(buffer.shape)
            yield f"output {name}", _difference(sketch, values, expected)

    written = [view for op in sketch.ops for view in op.writes if view.storage.space is Space.STATE]
    for name, before in sketch.arenas.items():
        untouched = np.ones(before.size, bool)
        for view in (view for view in written if view.storage.name == name):
            view.view(untouched)[...] = False
            fault = _difference(sketch, view.view(found[name]), view.view(right[name]))
            yield f"arena {name} from {view.offset}", fault
        if found[name][untouched].tobytes() != before[untouched].tobytes():
            yield f"arena {name}", "was written outside the views that the ops write"

    for name, before in sketch.feeds.items():
        if found[f"input {name}"].tobytes() != before.tobytes():
            yield f"input {name}", "was written"


def _difference(sketch: Sketch, found: Array, right: Array) -> str | None:
    exact = sketch.exact or found.dtype.kind != "f"
    tolerance = 0 if exact else TOLERANCES[found.dtype.itemsize]
    found, right = found.astype(np.float64), right.astype(np.float64)
    finite = np.isfinite(right)
    if not (sketch.nonfinite or finite.all()):
        return "is not finite in the reference, so the case proves nothing"

    magnitude = np.where(finite, np.abs(right), 0)
    floor: Any = np.sqrt(np.mean(magnitude**2)) if sketch.floor is None else sketch.floor
    with np.errstate(invalid="ignore"):
        close = np.abs(found - right) <= tolerance * np.maximum(magnitude, floor)
    wrong = ~(close | (found == right) | (np.isnan(found) & np.isnan(right)))
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"is wrong in {wrong.sum()} of {wrong.size} places: "
        f"at {first} it is {found[first]}, and should be {right[first]}"
    )
