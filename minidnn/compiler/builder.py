"""A tape that can be finished into a program: results get their places, and waste is pruned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from minidnn import ops
from minidnn.buffers import Array, Buffer, Space, Storage
from minidnn.ir.tape import Tape


class Builder(Tape):
    """Gives each temporary one value: one op writes it, or Fill and Copy assemble it, before any
    op reads it. Gradients, passes and backends all rely on that.
    """

    def __init__(self, batch: int, dtype: object, training: bool = False) -> None:
        super().__init__(batch, dtype, training)
        self._destinations: dict[Storage, Buffer] = {}
        # For each temporary, the cells that the copies differentiated so far have written.
        self.overwritten: dict[Storage, Array] = {}
        self._users: dict[Storage, list[ops.Op]] = defaultdict(list)
        self._finished: set[Storage] = set()  # Read, or written by an op that does not assemble.

    def emit(self, op: ops.AnyOp) -> ops.AnyOp:
        self._finished.update(x.storage for x in op.reads)
        for y in (y for y in op.writes if y.storage.space is Space.TEMPORARY):
            continues = isinstance(op, ops.Copy) and y.storage not in self._finished
            if y.storage in self._users and not continues:
                self._retire(y, op)
            if not isinstance(op, ops.Fill | ops.Copy):
                self._finished.add(y.storage)
        for buffer in op.reads + op.writes:
            self._users[buffer.storage].append(op)
        return super().emit(op)

    def _retire(self, y: Buffer, overwriter: ops.Op) -> None:
        """Move the value that `y` has had so far to a temporary of its own."""
        old = y.like()

        def renamed(buffer: Buffer) -> Buffer:
            return old.reshape(*buffer.shape) if buffer.storage is y.storage else buffer

        results = {field: getattr(overwriter, field) for field in overwriter.written}
        for op in (*self._users.pop(y.storage), overwriter):
            vars(op).update(vars(op.with_buffers(renamed)))
        vars(overwriter).update(results)
        self._finished.discard(y.storage)
        if isinstance(overwriter, ops.Copy):
            self.copy(old, y)

    def first_user(self, buffer: Buffer) -> ops.Op:
        """For a temporary, the op that writes it."""
        return self._users[buffer.storage][0]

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
