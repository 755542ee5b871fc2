"""Random programs of ops, of kinds that no layer emits, with their gradients."""

import math

import numpy as np

from minidnn import ops
from minidnn.backends import State
from minidnn.backends.registry import get_backend
from minidnn.buffers import Buffer, Space
from minidnn.compiler.autodiff import Gradients
from minidnn.compiler.builder import Builder
from minidnn.ir.tables import Connections, Sliding
from minidnn.ir.tape import volume

BATCH, LENGTH, CHANNELS = 3, 6, 4
SHAPE, SIZE = (LENGTH, CHANNELS), LENGTH * CHANNELS
WEIGHTS = 40


class RandomProgram:
    """Each step reads earlier values and adds one of the same shape. The output is their sum."""

    def __init__(self, seed, dtype, steps):
        self.rng, self.tape = np.random.default_rng(seed), Builder(BATCH, dtype, training=True)
        tape = self.tape
        self.arena = Buffer.new(Space.STATE, (WEIGHTS,), dtype, name="weights")
        self.indices = tape.input("indices", SHAPE, np.int32)
        x = tape.input("x", SHAPE)
        self.values = [tape.map("affine", x, 1.0)]
        for step in steps:
            self.values.append(step(self, self.pick()).reshape(*x.shape))
        y = self.values[-1]
        for value in self.values[:-1]:
            y = tape.binary("add", y, value) if self.rng.random() < 0.5 else y

        forward, gradients = list(tape.ops), Gradients(tape)
        tape.output("y", y)
        gradients.add(y, tape.input("dy", SHAPE))
        gradients.propagate(forward)
        halves = self.arena.part(0, (17,)), self.arena.part(17, (WEIGHTS - 17,))
        for name, value in zip(("dx", "dw0", "dw1"), (x, *halves), strict=True):
            tape.output(name, gradients.of(value) or tape.zeros(value))
        self.program = tape.finish()

    def compiled(self, backend):
        """A function of the weights and the feeds."""
        backend = get_backend(backend)
        state = State({"weights": backend.zeros(WEIGHTS, self.tape.dtype)})
        runner = backend.compile(self.program, state)

        def run(weights, x, dy, indices):
            backend.write(state.arenas["weights"], 0, weights.astype(self.tape.dtype))
            state.version += 1
            feeds = {"x": x.astype(self.tape.dtype), "dy": dy.astype(self.tape.dtype)}
            found = runner.run({**feeds, "indices": indices, "random": np.uint32([5, 0])})
            return found["y"].ravel(), np.concatenate([found[n].ravel() for n in GRADIENTS])

        return run

    def pick(self):
        return self.values[-1 if self.rng.random() < 0.6 else self.rng.integers(len(self.values))]

    def weights(self, *shape):
        """Views lie anywhere in the arena, so they overlap."""
        return self.arena.part(int(self.rng.integers(WEIGHTS - math.prod(shape) + 1)), shape)

    def strided(self, block, choices):
        while True:
            strides = self.rng.choice(choices, len(block))
            reach = strides * (np.array(block) - 1)
            low, high = -reach[reach < 0].sum(), SIZE - reach[reach > 0].sum()
            if low < high:
                return ops.Strided(tuple(strides.tolist()), int(self.rng.integers(low, high)))

    def copy_into(self, x, y):
        block = tuple(int(self.rng.integers(1, length + 1)) for length in SHAPE)
        source = self.strided(block, [-4, 0, 1, 1, 2, 4])
        self.tape.emit(ops.Copy(x, y, block, source, self.target(block)))
        return y

    def target(self, block):
        row, column = (self.rng.integers(a - b + 1) for a, b in zip(SHAPE, block, strict=True))
        return ops.Strided((CHANNELS, 1), int(row * CHANNELS + column))


GRADIENTS = "dx", "dw0", "dw1"


def strided_read(p, x):
    return p.tape.select(x, SHAPE, p.strided(SHAPE, [-4, 0, 1, 2, 4]))


def shift(p, x):
    y, block = p.tape.zeros(x), (LENGTH - 2, CHANNELS)
    return p.tape.emit(ops.Copy(x, y, block, p.target(block), p.target(block))).y


def overlapping_pastes(p, x):
    return p.copy_into(p.pick(), p.copy_into(x, p.tape.zeros(x)))


def overwrite_a_part(p, x):
    """Of a value that earlier gradients need, perhaps from that value itself."""
    y = p.tape.emit(ops.Softmax(x, x.like())).y
    product = p.tape.binary("multiply", y, x)
    p.copy_into(y if p.rng.random() < 0.3 else p.pick(), y)
    return p.tape.binary("add", product, y)


def overwrite_any(p, x):
    return p.copy_into(x, p.pick())


def in_place(p, x):
    return p.tape.emit(ops.Map("softplus", x, x)).y


def activation(p, x):
    return p.tape.map(str(p.rng.choice(["tanh", "sigmoid", "silu", "asinh"])), x)


def product(p, x):
    return p.tape.binary("multiply", p.tape.map("tanh", x), p.pick())


def arithmetic(p, x):
    """Between values or with weights, away from poles and ties."""
    function = str(p.rng.choice(["subtract", "divide", "power", "maximum", "minimum"]))
    other = p.weights(CHANNELS) if p.rng.random() < 0.5 else p.pick()
    pair = [
        p.tape.map("affine", p.tape.map("tanh", v), p.rng.uniform(0.2, 0.5), 1 + p.rng.random())
        for v in (x, other)
    ]
    y = p.tape.binary(function, *pair[:: p.rng.choice([1, -1])])
    return p.tape.map(str(p.rng.choice(["exp", "erf"])), p.tape.map("tanh", y))


def largest(p, x):
    x = p.tape.binary("add", x, p.tape.constant(p.rng.normal(size=SHAPE)))
    peak = p.tape.emit(ops.ReduceMax(x, p.tape.reduced(x, [p.rng.integers(2)]))).y
    return p.tape.binary("subtract", p.pick(), peak)


def matmul(p, x):
    square = p.tape.matmul(x.reshape(BATCH, 2, 3, 4), p.pick().reshape(BATCH, 2, 4, 3))
    return p.tape.matmul(p.tape.map("asinh", square), x.reshape(BATCH, 2, 3, 4))


def weighted(p, x):
    shape = [SHAPE, (CHANNELS,), (LENGTH, 1), (1,)][p.rng.integers(4)]
    return p.tape.binary(str(p.rng.choice(["add", "multiply"])), x, p.weights(*shape))


def copied_weights(p, x):
    y = Buffer.new(Space.TEMPORARY, SHAPE, x.dtype)
    p.tape.emit(ops.Copy(p.weights(SIZE), y, SHAPE, p.strided(SHAPE, [0, 1, 4]), p.target(SHAPE)))
    return p.tape.binary("multiply", x, y)


def reduce(p, x):
    shape = tuple(length if p.rng.random() < 0.5 else 1 for length in SHAPE)
    over_batch = p.rng.random() < 0.5
    total = Buffer.new(Space.TEMPORARY, (1, *shape), x.dtype) if over_batch else p.tape.new(shape)
    p.tape.emit(ops.Reduce(x, total))
    return p.tape.binary("multiply", p.tape.map("affine", total, total.size / x.size), p.pick())


def reduced_weights(p, x):
    total = Buffer.new(Space.TEMPORARY, (1, CHANNELS), x.dtype)
    return p.tape.binary("add", x, p.tape.emit(ops.Reduce(p.weights(2, CHANNELS), total)).y)


def conv(p, x):
    kernel, y = p.weights(1, 1, 2, CHANNELS, CHANNELS), volume(x.like())
    window = ops.Window(before=(0, 0, 1))
    if p.rng.random() < 0.5:
        return p.tape.emit(ops.ConvGradData(volume(x), kernel, y, window)).dx
    return p.tape.emit(ops.Conv(volume(x), kernel, p.weights(CHANNELS), y, window)).y


def pool(p, x):
    tables = Buffer.constant(Connections((Sliding(LENGTH, 3, before=1, after=1).table(),)).pack())
    reducer, y = str(p.rng.choice(["max", "sum", "power"])), volume(x.like())
    # Copies repeat values, and a maximum has no derivative at a tie.
    x = p.tape.binary("add", x, p.tape.constant(p.rng.normal(size=SHAPE)))
    indices = y.like(np.int32) if reducer == "max" and p.rng.random() < 0.5 else None
    p.tape.emit(ops.Pool(volume(x), tables, y, reducer, indices, p=2.0))
    if reducer == "sum" or indices:
        return p.tape.emit(ops.PoolGrad(y, tables, y.like(), reducer, indices)).dx
    return y


def gather_or_scatter(p, x):
    return p.tape.emit([ops.Gather, ops.Scatter][p.rng.integers(2)](x, p.indices, x.like())).y


def norm(p, x):
    """By its own moments or another value's, which are also read directly."""
    mean, variance = (Buffer.new(Space.TEMPORARY, (CHANNELS,), x.dtype) for _ in range(2))
    p.tape.emit(ops.Moments(x if p.rng.random() < 0.5 else p.values[0], mean, variance))
    used = mean if p.rng.random() < 0.7 else p.weights(CHANNELS)
    scale, offset = p.weights(CHANNELS), p.weights(CHANNELS)
    y = p.tape.emit(ops.Norm(x, used, variance, scale, offset, x.like(), 0.1)).y
    return p.tape.binary("add", y, [mean, variance, offset][p.rng.integers(3)])


def dropout(p, x):
    return p.tape.emit(ops.Dropout(x, p.tape.random, x.like(), p.tape.stream(), 0.3)).y


def jitter(p, x):
    x, inverse = x.reshape(BATCH, 2, 3, CHANNELS), bool(p.rng.integers(2))
    op = ops.Jitter(x, p.tape.random, x.like(), p.tape.stream(), False, (1, 1), inverse)
    return p.tape.emit(op).y


def host_with_two_results(p, x):
    op = p.tape.emit(ops.Host(lambda memo, x: (2 * x, x[::-1]), (x,), (x.like(), x.like())))
    p.tape.host_gradients[op] = lambda memo, first, second: [2 * first + second[::-1]]
    return op.outputs[1] if p.rng.random() < 0.5 else p.tape.binary("add", *op.outputs)


STEPS = [
    *(strided_read, shift, overlapping_pastes, overwrite_a_part, overwrite_any, in_place),
    *(activation, product, weighted, copied_weights, reduce, reduced_weights, conv, pool),
    *(arithmetic, largest, matmul),
    *(gather_or_scatter, norm, dropout, jitter, host_with_two_results),
]
