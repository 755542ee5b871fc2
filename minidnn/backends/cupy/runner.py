"""Running a program: each stretch of kernels between Host ops is one CUDA graph."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends import memory
from minidnn.backends.base import Runner, State, Timing
from minidnn.backends.cupy.device import Device
from minidnn.backends.cupy.feeds import Inputs
from minidnn.backends.cupy.launches import Launch
from minidnn.backends.cupy.lowering import Step, lower
from minidnn.buffers import Buffer, Space, Storage

ArrayOf = Callable[[Buffer], Any]


class Kernels:
    """Launches that are captured once, without running them, and then replayed."""

    def __init__(self, device: Device, steps: list[Step], array_of: ArrayOf) -> None:
        self.device = device
        launches = [(layer, work) for layer, work in steps if isinstance(work, Launch)]
        self.labels = [(layer, launch.kernel) for layer, launch in launches]
        self.calls = [device.bind(launch, array_of) for _, launch in launches]
        self.graph = device.capture(self.calls)

    def run(self) -> None:
        with self.device.in_use():
            self.graph.launch(self.device.stream)

    def profile(self) -> list[Timing]:
        stream = self.device.stream
        with self.device.in_use():
            marks = [stream.record()]
            for call in self.calls:
                call()
                marks.append(stream.record())
            stream.synchronize()
            milliseconds = map(self.device.cupy.cuda.get_elapsed_time, marks, marks[1:])
            timed = zip(self.labels, milliseconds, strict=True)
            return [Timing(layer, kernel, taken / 1000) for (layer, kernel), taken in timed]


class HostCall:
    """Python between two graphs. It waits for the GPU, and holds no lock while it runs."""

    def __init__(self, device: Device, op: ops.Host, array_of: ArrayOf, memo: Any) -> None:
        self.device, self.op, self.memo = device, op, memo
        self.inputs = [(array_of(buffer), buffer.shape) for buffer in op.inputs]
        self.outputs = [(array_of(buffer), buffer.shape) for buffer in op.outputs]

    def run(self) -> None:
        with self.device.in_use():
            inputs = [array.get().reshape(shape) for array, shape in self.inputs]
        with np.errstate(all="ignore"):
            results = self.op.function(self.memo, *inputs)
        with self.device.in_use():
            for (array, shape), values in zip(self.outputs, results, strict=True):
                self.device.write(array, np.broadcast_to(values, shape))

    def profile(self) -> list[Timing]:
        start = time.perf_counter()
        self.run()
        return [Timing(self.op.layer, "Host", time.perf_counter() - start)]


class Phase(NamedTuple):
    inputs: Inputs
    stretches: list[Kernels | HostCall]
    outputs: dict[str, Any]


class CupyRunner(Runner):
    def __init__(self, device: Device, program: ops.Program, state: State) -> None:
        self.device = device
        self.state = state
        self.memo: dict[Any, Any] = {}
        lowered = lower(program)
        with device.in_use():
            self.arrays = self._allocate([step for steps in lowered for step in steps])
            self.phases = list(map(self._phase, program.phases(), lowered))

    def run(self, feeds: Mapping[str, Any], phase: int = 0) -> dict[str, Any]:
        device, chosen = self.device, self.phases[phase]
        borrowed = chosen.inputs.borrowed(feeds)
        if not borrowed:
            self._execute(chosen, feeds)
            if not chosen.outputs:
                return {}
            with device.in_use():
                return {name: array.get() for name, array in chosen.outputs.items()}

        # Allocated on the caller's stream, which is where CuPy will reuse them once they are freed.
        with device.selected():
            results = {name: device.cupy.empty_like(item) for name, item in chosen.outputs.items()}
        with device.in_callers_order(borrowed):
            self._execute(chosen, feeds)
            with device.in_use():
                for name, array in chosen.outputs.items():
                    results[name].data.copy_from_device_async(array.data, array.nbytes)
        return results

    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        first = self.phases[0]
        with self.device.in_callers_order(first.inputs.borrowed(feeds)):
            with self.device.in_use():
                first.inputs.fill(feeds)
            return [timing for stretch in first.stretches for timing in stretch.profile()]

    def _execute(self, phase: Phase, feeds: Mapping[str, Any]) -> None:
        with self.device.in_use():
            phase.inputs.fill(feeds)
        for stretch in phase.stretches:
            stretch.run()

    def _allocate(self, steps: list[Step]) -> dict[Storage, Any]:
        """Flat arrays for the temporaries, which share a workspace, and for the constants."""
        device = self.device
        used = [[buffer.storage for buffer in step.buffers] for step in steps]
        live = [[item for item in step if item.space is Space.TEMPORARY] for step in used]
        offsets, total = memory.place(live, lambda storage: storage.nbytes)
        workspace = device.cupy.empty(total, np.uint8)
        arrays = {
            storage: device.view(workspace, offset, storage.size, storage.dtype)
            for storage, offset in offsets.items()
        }
        for storage in itertools.chain(*used):
            if storage.data is not None and storage not in arrays:
                arrays[storage] = device.cupy.empty(storage.size, storage.dtype)
                device.write(arrays[storage], storage.data)
        return arrays

    def _phase(self, its_ops: list[ops.Op], steps: list[Step]) -> Phase:
        device = self.device
        inputs = Inputs(device, ops.named_buffers(its_ops, Space.INPUT))
        outputs = {
            name: device.cupy.empty(buffer.size, buffer.dtype)
            for name, buffer in ops.named_buffers(its_ops, Space.OUTPUT).items()
        }
        named = {Space.INPUT: inputs.arrays, Space.OUTPUT: outputs, Space.STATE: self.state.arenas}

        def array_of(buffer: Buffer) -> Any:
            space, name = buffer.storage.space, buffer.storage.name
            flat = named[space][name] if space in named else self.arrays[buffer.storage]
            return flat[buffer.offset : buffer.stop]

        stretches: list[Kernels | HostCall] = []
        for on_host, run in itertools.groupby(steps, lambda step: isinstance(step.work, ops.Host)):
            if on_host:
                calls = (work for _, work in run if isinstance(work, ops.Host))
                stretches += [HostCall(device, op, array_of, self.memo) for op in calls]
            else:
                stretches.append(Kernels(device, list(run), array_of))
        return Phase(inputs, stretches, outputs)
