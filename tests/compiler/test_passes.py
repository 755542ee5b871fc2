import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidnn as nn
from minidnn import ops
from minidnn.backends import State
from minidnn.backends.numpy import NumpyBackend
from minidnn.buffers import Space
from minidnn.compiler.lowering import Lowering
from minidnn.compiler.passes import fold_norms, relu_after_pool
from minidnn.model import engine_of


def lowered(*steps, training=False):
    start = end = nn.Input((6, 6, 4))
    for step in steps:
        end = step(end)
    return engine_of(nn.Graph(start, end, "numpy", dtype="float64")).lowering(3, training)


def results(program):
    def values(space):
        rng, named = np.random.default_rng(0), sorted(used[space].items())
        arrays = {name: rng.normal(size=x.storage.size).astype(x.dtype) for name, x in named}
        return {name: abs(x) if name == "statistics" else x for name, x in arrays.items()}

    used = {space: ops.named_buffers(program.ops, space) for space in Space}
    state, feeds, found = State(values(Space.STATE)), values(Space.INPUT), {}
    runner = NumpyBackend().compile(program, state)
    for phase in range(len(program.phases())):
        found |= runner.run(feeds, phase)
    return found | state.arenas


def assert_same_results(program, other):
    for name, values in results(other).items():
        assert_allclose(values, results(program)[name], atol=1e-12, err_msg=name)


def kinds(program):
    """Of the ops that work on samples."""
    return [type(op).__name__ for op in program.ops if any(y.batched for y in op.writes)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2D(5, 3),
        lambda: nn.Conv2D(6, 3, groups=2, use_bias=False),
        lambda: nn.Dense(5),
    ],
)
def test_a_norm_folds_into_the_weights(make):
    program = lowered(make(), nn.BatchNorm()).predict()
    folded = fold_norms(program)
    assert kinds(folded) == ["Conv"]
    assert_same_results(program, folded)


@pytest.mark.parametrize(
    ("make", "training"),
    [
        (lambda: [nn.BatchNorm()], True),
        (lambda: [nn.Flatten(), nn.BatchNorm()], False),
        (lambda: [lambda x: nn.Add()([nn.BatchNorm()(x), x])], False),
    ],
    ids=["batch statistics", "other channels", "another reader"],
)
def test_other_norms_stay(make, training):
    program = lowered(nn.Conv2D(5, 3), *make(), training=training).predict()
    assert fold_norms(program) == program


def test_relu_moves_after_max_pooling():
    program = lowered(nn.ReLU(), nn.MaxPool2D(2)).predict()
    assert kinds(relu_after_pool(program)) == ["Pool", "Map"]
    assert_same_results(program, relu_after_pool(program))


def test_their_gradients_swap_too():
    program = lowered(nn.Conv2D(5, 1), nn.ReLU(), nn.MaxPool2D(3, 1), nn.Tanh()).forward_backward()
    swapped = relu_after_pool(program)
    assert kinds(swapped)[1:3] == ["Pool", "Map"]
    assert kinds(swapped)[-3:] == ["MapGrad", "PoolGrad", "ConvGradData"]
    assert_same_results(program, swapped)


def unpooled(x):
    pool = nn.MaxPool2D(2)
    return nn.MaxUnpool2D(pool)(nn.Rescale(1, 1)(pool(x)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [nn.SiLU(), nn.MaxPool2D(2)],
        lambda: [nn.ReLU(), nn.AvgPool2D(2)],
        lambda: [nn.ReLU(), lambda x: nn.Add()([nn.MaxPool2D(1)(x), x])],
        lambda: [nn.ReLU(), unpooled],
    ],
    ids=["not monotonic", "not a maximum", "another reader", "winners are used"],
)
def test_other_activations_stay(make):
    for build in (Lowering.predict, Lowering.forward_backward):
        program = build(lowered(*make(), nn.Tanh()))
        assert relu_after_pool(program) == program
