"""Running a case on a backend and on the reference, and comparing all that they leave behind."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from minidnn.backends.base import Backend, State
from minidnn.backends.conformance.sketch import Case, Sketch
from minidnn.backends.registry import get_backend
from minidnn.buffers import Array, Space
from minidnn.ops import named_buffers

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
    references = _results(get_backend("numpy"), [_widened(case.sketch(run)) for run in range(2)])
    for sketch, found, reference in zip(sketches, results, references, strict=True):
        for name, fault in _faults(sketch, found, reference | sketch.expected):
            if fault:
                raise AssertionError(f"{case.name}: {name} {fault}")
    for name, values in repeated.items():
        if values.tobytes() != results[0][name].tobytes():
            raise AssertionError(f"{case.name}: {name} changed between two runs on the same data")


def _results(backend: Backend, sketches: list[Sketch]) -> list[Results]:
    """The outputs and arenas after each run of one compiled program."""
    program, first = sketches[0].program, sketches[0].arenas
    arenas = {name: backend.zeros(values.size, values.dtype) for name, values in first.items()}
    state = State(arenas)
    runner = backend.compile(program, state)
    results = []
    for sketch in sketches:
        for name, values in sketch.arenas.items():
            backend.write(arenas[name], 0, values)
        state.version += 1
        feeds = {name: values.copy() for name, values in sketch.feeds.items()}
        found: Results = {}
        for phase in range(len(program.phases())):
            found |= runner.run(feeds, phase)
        found |= {name: backend.read(arena) for name, arena in arenas.items()}
        results.append(found | {f"input {name}": values for name, values in feeds.items()})
    return results


def _widened(sketch: Sketch) -> Sketch:
    """Changes it to compute in float64, if it may."""
    if sketch.widen:
        for storage in {buffer.storage for op in sketch.ops for buffer in op.reads + op.writes}:
            storage.dtype = _wide(storage.dtype)
            storage.data = None if storage.data is None else storage.data.astype(storage.dtype)
        for arrays in (sketch.feeds, sketch.arenas):
            arrays.update({name: item.astype(_wide(item.dtype)) for name, item in arrays.items()})
    return sketch


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype == np.float32 else dtype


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
