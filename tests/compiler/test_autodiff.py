import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.random_programs import BATCH, LENGTH, SHAPE, STEPS, WEIGHTS, RandomProgram

import minidnn as nn
from minidnn import ops
from minidnn.backends import State
from minidnn.backends.numpy import NumpyBackend
from minidnn.buffers import Buffer, Space
from minidnn.compiler.autodiff import RULES, Gradients
from minidnn.compiler.builder import Builder


def check_random_program(backend, seed):
    """The reference against central differences in float64, and the others against that."""
    rng = np.random.default_rng(seed)
    steps = [*rng.choice(STEPS, 3), STEPS[seed % len(STEPS)]]
    weights, (x, dy) = rng.normal(0, 0.5, WEIGHTS), rng.normal(size=(2, BATCH, *SHAPE))
    indices = rng.integers(LENGTH, size=x.shape, dtype=np.int32)
    sample = RandomProgram(seed, "float64", steps)
    run, note = sample.compiled("numpy"), f"seed {seed}\n{sample.program}"
    expected = run(weights, x, dy, indices)
    if backend == "numpy":
        # Any wrong element of the gradient shows in its product with a random direction.
        dx, dw = (1e-6 * rng.normal(size=item.shape) for item in (x, weights))
        above, below = (run(weights + s * dw, x + s * dx, dy, indices)[0] for s in (1, -1))
        terms = expected[1] * np.concatenate([dx.ravel(), dw])
        assert abs((above - below) @ dy.ravel() / 2 - terms.sum()) <= 1e-7 * abs(terms).sum(), note
        return
    run = RandomProgram(seed, "float32", steps).compiled(backend)
    run(-weights, -x, dy, indices)  # Nothing of an earlier run may remain.
    for found, right in zip(run(weights, x, dy, indices), expected, strict=True):
        assert_allclose(found, right, atol=2e-5 * abs(right).max(), err_msg=note)


def test_random_programs(backend):
    for seed in range(2 * len(STEPS)):
        check_random_program(backend, seed)


@pytest.mark.slow
def test_more_random_programs(backend):
    for seed in range(2 * len(STEPS), 400):
        check_random_program(backend, seed)


def test_every_op_is_in_the_table():
    kinds = {kind for kind in vars(ops).values() if isinstance(kind, type)}
    assert set(RULES) == {kind for kind in kinds if issubclass(kind, ops.Op)} - {ops.Op}


class Unknown(ops.Map):
    pass


def twice(x):
    return ops.Copy(x, x.like(), (4,), ops.Strided((1,)), ops.Strided((0,)))


def into_an_arena(x):
    return ops.Reduce(x, Buffer.new(Space.STATE, (1, 4), x.dtype, name="statistics"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: Unknown("relu", x, x.like()), "Unknown: it is missing from autodiff.RULES"),
        (lambda x: ops.SoftmaxGrad(x, x, x.like()), "SoftmaxGrad: it has no gradient"),
        (lambda x: ops.PoolGrad(x, x, x.like(), "power"), "PoolGrad: .* only for sums and maxima"),
        (lambda x: ops.Host(print, (x,), (x.like(),)), "Host: .* no entry in host_gradients"),
        (twice, "a Copy that writes an element twice"),
        (into_an_arena, "Reduce: it writes to an arena"),
    ],
)
def test_a_missing_gradient_is_an_error(make, message):
    tape = Builder(2, "float32")
    tape.layer = "mine"
    (y,) = tape.emit(make(tape.input("x", (4,)))).writes
    forward, gradients = list(tape.ops), Gradients(tape)
    gradients.add(y, tape.zeros(y))
    with pytest.raises(nn.MinidnnError, match=f"^mine: cannot differentiate {message}"):
        gradients.propagate(forward)


def test_an_overwritten_value_is_read_as_it_was_at_the_time():
    tape = Builder(1, "float32")
    y = tape.map("affine", tape.input("x", (4,)), 2.0)
    tape.output("before", tape.map("affine", y, 1.0))
    tape.emit(ops.Copy(y, y, (3,), ops.Strided((1,)), ops.Strided((1,), 1)))
    tape.output("after", y)
    found = NumpyBackend().compile(tape.finish(), State({})).run({"x": np.float32([1, 2, 3, 4])})
    assert_array_equal(found["before"], [2, 4, 6, 8])
    assert_array_equal(found["after"], [2, 2, 4, 6])


def test_joining_and_padding_have_one_copy_a_part_for_their_gradient():
    tape = Builder(2, "float32")
    parts, joined = [tape.input(name, (3, 2)) for name in "ab"], tape.new((3, 4))
    tape.paste(parts[0], joined, (0, 0))
    tape.paste(parts[1], joined, (0, 2))
    y = tape.pad(joined, (1, 0), (5, 4))
    forward, gradients = list(tape.ops), Gradients(tape)
    gradients.add(y, tape.input("dy", (5, 4)))
    gradients.propagate(forward)
    assert [type(op) for op in tape.ops[len(forward) :]] == [ops.Copy] * 3


def test_a_program_prints_one_line_an_op():
    tape = Builder(2, "float32")
    weights = Buffer.new(Space.STATE, (10,), "float32", name="weights").part(6, (4,))
    tape.layer = "scale"
    scaled = tape.binary("multiply", tape.input("x", (4,)), weights)
    tape.layer = ""
    tape.output("y", tape.map("leaky_relu", scaled, 0.1))
    assert str(tape.finish()).splitlines() == [
        "t0[2x4] = Binary(function=multiply, a=x[2x4], b=weights@6[1x4])  # scale",
        "y[2x4] = Map(function=leaky_relu, x=t0[2x4], a=0.1)",
    ]
