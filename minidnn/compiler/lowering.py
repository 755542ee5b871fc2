"""The programs of a network: chiefly predict, forward then backward, evaluate, and train.

Feeds are named x0, x1, ... for inputs, dy0, ... for output gradients, and target0, weights0 and
scale0, ... for losses; `random`, and rates0, ... for each cohort, are described in ops.py.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from minidnn import ops
from minidnn.buffers import Array, Buffer, Shape, Space
from minidnn.compiler.autodiff import Gradients
from minidnn.compiler.builder import Builder
from minidnn.compiler.layout import OPTIMIZER_ARENAS, Layout
from minidnn.compiler.moved_targets import MovedTargets
from minidnn.compiler.moves import Moves, moves_of_outputs, refusal
from minidnn.ir.tape import by_channel


class Scorer(Protocol):
    def emit(self, tape: Builder, op: ops.Loss) -> None: ...


class Exchange(Protocol):
    def exchange(
        self, gradients: Array, scores: Sequence[Array], shifts: Array, measured: Array
    ) -> tuple[Array, Array, Array]:
        """Combine the ranks' parts of a batch, from which each has its own gradients and scores.

        `shifts` is how this part would move the running statistics, where `measured`. Returns
        the sum of the gradients, two sums for each output's scores, and the mean shifts.
        """


class Head(NamedTuple):
    """How one output is scored."""

    loss: Scorer
    target: tuple[Shape, np.dtype[Any]]  # Of one sample.
    weighted: bool
    classifies: bool  # Its metric is the accuracy.
    opaque: bool = False  # Whether the targets are neither labels nor shaped like the output.


class Lowering:
    """Builds one program."""

    def __init__(self, layout: Layout, batch: int, training: bool = False) -> None:
        self.layout = layout
        self.topology = topology = layout.topology
        self.tape = tape = Builder(batch, layout.dtype, training)
        self.gradients = Gradients(tape)
        self.health = layout.arenas["health"]
        self.inputs = [
            tape.input(f"x{index}", topology.outer_shape(tensor))
            for index, tensor in enumerate(topology.inputs)
        ]
        starts = [self._channels_moved(x, -1) for x in self.inputs]
        self.values = values = dict(zip(topology.inputs, starts, strict=True))
        for node in topology.nodes:
            tape.layer = topology.names[node.layer]
            reads = [values[read] for read in node.operands]
            weights = [slot.buffer for slot in layout.slots[node.layer]]
            values[node] = node.emit(tape, reads, weights)
        tape.layer = ""
        self.outputs = [values[tensor] for tensor in topology.outputs]
        self._revealed: Sequence[int] = ()

    def predict(self) -> ops.Program:
        self._return_outputs()
        return self.tape.finish()

    def forward_backward(self) -> ops.Program:
        tape = self.tape
        outputs = self._return_outputs()
        forward = list(tape.ops)
        self._blend_statistics()
        tape.emit(ops.Pause())
        for index, y in enumerate(outputs):
            self.gradients.add(y, tape.input(f"dy{index}", y.shape[1:]))
        self._backward(forward)
        return self._with_input_gradients()

    def gradients_only(self, heads: Sequence[Head]) -> ops.Program:
        """A training step with no update, which also returns the gradients for its inputs."""
        forward = list(self.tape.ops)
        self._score(heads)
        self._backward(forward)
        return self._with_input_gradients()

    def evaluate(self, heads: Sequence[Head]) -> ops.Program:
        for index, scores in enumerate(self._score(heads)):
            self.tape.output(f"scores{index}", scores)
        return self.tape.finish()

    def train(
        self,
        heads: Sequence[Head],
        rule: ops.Rule,
        clip_norm: float | None,
        ranks: Exchange | None,
        cohorts: Sequence[int | None],
    ) -> ops.Program:
        """`cohorts` numbers the trained layers: equally, if they have had equally many updates."""
        tape, arenas = self.tape, self.layout.arenas
        forward = list(tape.ops)
        scores = self._score(heads)
        self._backward(forward)
        self._clear_frozen_gradients()
        if ranks is not None:
            scores = self._exchange(ranks, scores)
        self._update(rule, clip_norm, cohorts, scores)
        self._blend_statistics()
        for index, head_scores in enumerate(scores):
            tape.emit(ops.Tally(head_scores, self.health, arenas["totals"].part(2 * index, (2,))))
        return tape.finish()

    def update_only(
        self, rule: ops.Rule, clip_norm: float | None, cohorts: Sequence[int | None]
    ) -> ops.Program:
        """An optimizer step from the gradients that the arena holds."""
        self._clear_frozen_gradients()
        self._update(rule, clip_norm, cohorts, ())
        return self.tape.finish()

    def autopsy(self, heads: Sequence[Head]) -> ops.Program:
        """Returns each node's values as value0, ..., and any gradient for them as gradient0, ..."""
        forward = list(self.tape.ops)
        scores = self._score(heads)
        self.gradients.propagate(forward)
        # With a guard it is a training step to a backend, and takes the same feeds as one.
        self.tape.emit(ops.Guard(self.layout.arenas["gradients"], scores, self.health))
        for index, node in enumerate(self.topology.nodes):
            self.tape.output(f"value{index}", self.values[node])
            if gradient := self.gradients.of(self.values[node]):
                self.tape.output(f"gradient{index}", gradient)
        return self.tape.finish()

    def reveal(self, outputs: Sequence[int]) -> None:
        """Have the program also return these outputs, channels last, as y0, ...

        Where augmentation moves their targets, those come as moved0, ..., and visible0, ... is 0
        for the rows that do not count.
        """
        self._revealed = outputs
        for index in outputs:
            self.tape.output(f"y{index}", self.outputs[index])

    def _clear_frozen_gradients(self) -> None:
        frozen = [layer for layer in self.topology.layers if not layer.trainable]
        for weights in self.layout.runs(frozen):  # The guard reads the whole arena.
            self.tape.emit(ops.Fill(self.layout.beside("gradients", weights)))

    def _update(
        self,
        rule: ops.Rule,
        clip_norm: float | None,
        cohorts: Sequence[int | None],
        scores: tuple[Buffer, ...],
    ) -> None:
        tape, arenas = self.tape, self.layout.arenas
        factor = None if clip_norm is None else Buffer.new(Space.TEMPORARY, (1,), tape.dtype)
        tape.emit(ops.Guard(arenas["gradients"], scores, self.health, factor, clip_norm or 0.0))
        layout, members = self.layout, defaultdict(list)
        for cohort, layer in zip(cohorts, self.topology.layers, strict=True):
            if cohort is not None:
                members[cohort].append(layer)
        for cohort, layers in members.items():
            rates = Buffer.new(Space.INPUT, (3,), self.tape.dtype, name=f"rates{cohort}")
            for weights in layout.runs(layers):
                gradients, first, second = (
                    layout.beside(arena, weights) for arena in ("gradients", *OPTIMIZER_ARENAS)
                )
                self.tape.emit(
                    ops.Update(rule, gradients, factor, rates, weights, first, second, self.health)
                )

    def _channels_moved(self, x: Buffer, shift: int) -> Buffer:
        """For a channels-first network: -1 moves them to the end, and 1 back to the front."""
        axes = np.roll(range(len(x.shape) - 1), shift).tolist()
        moves = self.topology.data_format == "channels_first" and len(axes) > 1
        return self.tape.permute(x, axes) if moves else x

    def _return_outputs(self) -> list[Buffer]:
        outputs = [self._channels_moved(y, 1) for y in self.outputs]
        for index, y in enumerate(outputs):
            self.tape.output(f"y{index}", y)
        return outputs

    def _with_input_gradients(self) -> ops.Program:
        tape = self.tape
        for index, x in enumerate(self.inputs):
            tape.output(f"dx{index}", self.gradients.of(x) or tape.zeros(x))
        return tape.finish()

    def _score(self, heads: Sequence[Head]) -> tuple[Buffer, ...]:
        tape, all_scores = self.tape, []
        moves = moves_of_outputs(self.topology) if tape.training else [{}] * len(heads)
        for index, (head, y) in enumerate(zip(heads, map(by_channel, self.outputs), strict=True)):
            rows = y.shape[1:2]
            target = tape.input(f"target{index}", *head.target)
            weights = tape.input(f"weights{index}", rows) if head.weighted else None
            op = ops.Loss("", y, target, weights, None, tape.new((2,)), None)
            if tape.training:
                op.scale = Buffer.new(Space.INPUT, (1,), tape.dtype, name=f"scale{index}")
                op.dy = tape.like(y)
            if moves[index]:
                all_scores.append(self._score_moved(index, head, op, moves[index]))
            else:
                head.loss.emit(tape, op)
                all_scores.append(op.scores)
            if op.dy:
                self.gradients.add(y, op.dy)
        return tuple(all_scores)

    def _score_moved(self, index: int, head: Head, op: ops.Loss, moves: Moves) -> Buffer:
        tape = self.tape
        if head.opaque:
            reason = "they have a shape that only the loss understands"
            raise refusal(next(iter(moves)), self.topology.outputs[index], reason)
        targets = MovedTargets(tape, self.topology, self.topology.outputs[index].shape, moves)
        scored = targets.score(op, functools.partial(head.loss.emit, tape), head.classifies)
        if index in self._revealed:
            tape.output(f"moved{index}", scored.target)
            tape.output(f"visible{index}", scored.visible)
        return scored.scores

    def _backward(self, forward: Sequence[ops.Op]) -> None:
        self.gradients.propagate(forward)
        self.tape.layer = ""
        for _, weights in self.layout.trainable():
            gradient = self.gradients.of(weights) or self.tape.zeros(weights)
            self.tape.deliver(gradient, self.layout.beside("gradients", weights))

    def _exchange(self, ranks: Exchange, scores: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        """Make the gradients, the blends and the returned scores those of all ranks together."""
        tape, arenas = self.tape, self.layout.arenas
        gradients, statistics, blends = arenas["gradients"], arenas["statistics"], tape.blends
        heads = len(scores)

        def exchange(memo: Any, own: Array, old: Array, *rest: Array) -> list[Array]:
            new, measured = old.astype(np.float64), np.zeros(old.size, bool)
            for (running, _, keep, take), value in zip(blends, rest[heads:], strict=True):
                running.view(new)[...] = keep * running.view(new) + take * value
                running.view(measured)[...] = True
            summed, totals, shifts = ranks.exchange(own, rest[:heads], new - old, measured)
            return [summed, shifts, *totals.reshape(heads, 1, 2)]

        sums = tuple(Buffer.new(Space.TEMPORARY, (1, 2), tape.dtype) for _ in scores)
        shift = tape.like(statistics)
        inputs = (gradients, statistics, *scores, *(value for _, value, _, _ in blends))
        tape.emit(ops.Host(exchange, inputs, (gradients, shift, *sums)))
        # A rank that measured nothing still follows the others.
        tape.blends = [(statistics, shift, 1.0, 1.0)] if statistics.size else []
        return sums

    def _blend_statistics(self) -> None:
        for running, value, keep, take in self.tape.blends:
            self.tape.emit(ops.Blend(value, self.health, running, keep, take))
