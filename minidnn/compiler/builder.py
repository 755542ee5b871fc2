"""A tape that can be finished into a program: results get their places, and waste is pruned."""

from __future__ import annotations

from collections.abc import Sequence

from minidnn import ops
from minidnn.buffers import Buffer, Space, Storage
from minidnn.ir.tape import Tape


class Builder(Tape):
    def __init__(self, batch: int, dtype: object, training: bool = False) -> None:
        super().__init__(batch, dtype, training)
        self._destinations: dict[Storage, Buffer] = {}

    def deliver(self, value: Buffer, destination: Buffer) -> None:
        """Have `value` end up in an output or arena: written there directly, if it can be."""
        if value.storage.space is Space.TEMPORARY and value.storage not in self._destinations:
            self._destinations[value.storage] = destination
        else:
            self.copy(value, destination)

    def output(self, name: str, value: Buffer) -> None:
        place = Buffer.new(Space.OUTPUT, value.shape, value.dtype, batched=value.batched, name=name)
        self.deliver(value, place)

    def finish(self) -> ops.Program:
        def placed(buffer: Buffer) -> Buffer:
            destination = self._destinations.get(buffer.storage)
            return destination.reshape(*buffer.shape) if destination else buffer

        self.ops = _pruned([op.with_buffers(placed) for op in self.ops])
        self._keep_for_backward()
        return ops.Program(self.ops, self.batch)

    def _keep_for_backward(self) -> None:
        """Inputs and outputs are the caller's to change, so the backward phase reads copies."""
        phases = ops.Program(self.ops, self.batch).phases()
        if len(phases) == 1:
            return
        self.ops, backward = phases
        theirs = {
            buffer.storage
            for space in (Space.INPUT, Space.OUTPUT)
            for buffer in ops.named_buffers(self.ops, space).values()
        }
        copies: dict[Storage, Buffer] = {}

        def kept(buffer: Buffer) -> Buffer:
            if buffer.storage not in theirs:
                return buffer
            if buffer.storage not in copies:
                copies[buffer.storage] = self.copy(buffer, self.like(buffer))
            return copies[buffer.storage].reshape(*buffer.shape)

        self.layer = ""
        backward = [op.with_buffers(kept) for op in backward]
        self.ops += [ops.Pause(), *backward]


def _pruned(program: Sequence[ops.Op]) -> list[ops.Op]:
    needed: set[Storage] = set()

    def is_needed(buffer: Buffer) -> bool:
        return buffer.storage.space is not Space.TEMPORARY or buffer.storage in needed

    kept = []
    for op in reversed(program):
        if isinstance(op, ops.Pool) and op.indices and not is_needed(op.indices):
            op.indices = None
        if isinstance(op, ops.Pause) or any(map(is_needed, op.writes)):
            needed.update(buffer.storage for buffer in op.reads)
            kept.append(op)
    return kept[::-1]
