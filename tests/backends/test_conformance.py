import numpy as np
import pytest

from minidnn import ops
from minidnn.backends import numpy as reference
from minidnn.backends.conformance import CASES, check
from minidnn.backends.numpy import losses, maps

BY_NAME = {case.name: case for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_backend_conforms(backend, case):
    check(backend, case)


def test_cases_cover_every_op_and_variant():
    used = [op for case in CASES for op in case.sketch().ops]

    def values(kind, field):
        return {getattr(op, field) for op in used if isinstance(op, kind)}

    assert len(BY_NAME) == len(CASES)
    assert {type(op) for op in used} == {*reference.KERNELS, ops.Pause}
    assert values(ops.Map, "function") == values(ops.MapGrad, "function") == set(maps.FUNCTIONS)
    assert values(ops.Loss, "function") == set(losses.FUNCTIONS)
    assert values(ops.PoolGrad, "reducer") == {"max", "sum", "power"}
    rules = {rule.name for rule in values(ops.Update, "rule")}
    assert rules == {"sgd", "nesterov", "adam", "adamw", "adamax", "adagrad", "rmsprop"}


class Spoiled(reference.NumpyBackend):
    """The reference, with `spoil(outputs, arenas, feeds)` called after each run."""

    def __init__(self, spoil):
        self.spoil = spoil

    def compile(self, program, state):
        runner = super().compile(program, state)
        run = runner.run

        def spoiled(feeds, phase=0):
            outputs = run(feeds, phase)
            self.spoil(outputs, state.arenas, feeds)
            return outputs

        runner.run = spoiled
        return runner


def slightly_off(outputs, arenas, feeds):
    outputs["dx"] *= 1.0001


def one_nan(outputs, arenas, feeds):
    outputs["y"][-1] = np.nan


def swallows_nan(outputs, arenas, feeds):
    outputs["y"][np.isnan(outputs["y"])] = np.inf


def wrong_index(outputs, arenas, feeds):
    outputs["indices"][0] += 1


def overruns(outputs, arenas, feeds):
    arenas["gradients"][-1] = 0


def wrong_gradient(outputs, arenas, feeds):
    arenas["gradients"][30] += 1


def writes_its_input(outputs, arenas, feeds):
    feeds["x"].flat[0] = 0


def forgets_an_output(outputs, arenas, feeds):
    del outputs["y"]


def unrepeatable(outputs, arenas, feeds, noise=np.random.default_rng(0)):  # noqa: B008
    outputs["y"] *= 1 + 1e-6 * noise.random(outputs["y"].shape)


@pytest.mark.parametrize(
    ("spoil", "name", "message"),
    [
        (slightly_off, "conv1d", "output dx is wrong"),
        (one_nan, "conv1d", "output y is wrong in 1 of"),
        (swallows_nan, "pool-max-nan-float32", "output y is wrong"),
        (wrong_index, "pool-max-irregular", "output indices is wrong in 1 of"),
        (overruns, "conv1d", "arena gradients was written outside"),
        (wrong_gradient, "conv1d", "arena gradients from 19 is wrong"),
        (writes_its_input, "conv1d", "input x was written"),
        (forgets_an_output, "conv1d", "output y is not 480 values"),
        (unrepeatable, "conv1d", "y changed between two runs"),
    ],
)
def test_a_wrong_backend_is_caught(spoil, name, message):
    with pytest.raises(AssertionError, match=f"^{name}: {message}"):
        check(Spoiled(spoil), BY_NAME[name])
