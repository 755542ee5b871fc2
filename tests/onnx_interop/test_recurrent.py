"""RNN, GRU and LSTM nodes, and values whose batch is not first, judged by ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import (
    assert_same,
    check_import,
    kinds,
    node,
    normal,
    run_onnx,
    write_model,
)

import minidnn as nn

pytestmark = pytest.mark.ci

SIGNAL, UNITS = (6, 4), 3
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
TIME_FIRST = node("Transpose", "x", "t", perm=[1, 0, 2])
STATES = node("Transpose", "states", perm=[2, 0, 1, 3])
LAST = node("Transpose", "last", "z", perm=[1, 0, 2])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def recurrent(path, operator, inputs="t w r b", *, outputs="y z", more=None, **attributes):
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * UNITS
    constants = {"w": normal(count, rows, 4), "r": normal(count, rows, UNITS)}
    constants |= {"b": normal(count, 2 * rows), **(more or {})}
    attributes = ({"linear_before_reset": 1} if operator == "GRU" else {}) | attributes
    results = "states last cell" if operator == "LSTM" else "states last"
    nodes = [
        TIME_FIRST,
        node(operator, inputs, results, hidden_size=UNITS, **attributes),
        STATES,
        LAST,
    ]
    return write_model(path, nodes, SIGNAL, constants, outputs=outputs)


@pytest.mark.parametrize("outputs", ["y", "z", "y z"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator", GATES)
def test_directions_and_outputs(operator, direction, outputs, backend, path):
    net = check_import(recurrent(path, operator, direction=direction, outputs=outputs), backend)
    assert kinds(net).count(operator) == 1
    assert "Permute" not in kinds(net)


def test_no_bias_and_peepholes_of_zero(path):
    check_import(recurrent(path, "LSTM", "t w r - - - - p", more={"p": np.zeros((1, 9))}), "numpy")


def test_a_relu_cell(path):
    check_import(recurrent(path, "RNN", activations=["Relu"]), "numpy")


def test_batch_first_equals_time_first(path):
    """ONNX Runtime does not take layout=1."""
    x = normal(2, *SIGNAL)
    expected = run_onnx(recurrent(path, "GRU", direction="bidirectional"), x)
    recurrent(path, "GRU", "x w r b", outputs="states last", direction="bidirectional", layout=1)
    assert_same(nn.from_onnx(path, "numpy").predict(x), expected)


@pytest.mark.parametrize(
    ("operator", "options", "message"),
    [
        ("GRU", {"linear_before_reset": 0}, "GRU with linear_before_reset=0"),
        ("GRU", {"clip": 3.0}, "GRU with the attribute clip"),
        ("GRU", {"activations": ["HardSigmoid", "Tanh"]}, "GRU with activations="),
        ("LSTM", {"input_forget": 1}, "LSTM with input_forget=1"),
        ("LSTM", {"outputs": "cell"}, "LSTM with output 2 in use"),
        ("RNN", {"outputs": "last"}, "RNN with the batch on axis 1 of an output"),
        ("RNN", {"inputs": "x w r"}, "batch_first=True"),
        ("RNN", {"inputs": "t w r b n", "more": {"n": [6, 5]}}, "sequences of different lengths"),
        ("RNN", {"inputs": "t w r b - h", "more": {"h": normal(1, 1, 3)}}, "an initial state"),
        ("LSTM", {"inputs": "t w r b - - - p", "more": {"p": normal(1, 9)}}, "peepholes"),
    ],
)
def test_other_formulas_are_refused(operator, options, message, path):
    with pytest.raises(nn.ModelFileError, match=f"unsupported operators: .*{message}"):
        nn.from_onnx(recurrent(path, operator, **options), "numpy")


BACK = node("Transpose", "u", perm=[1, 0, 2])


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Gather", "t at", axis=0)], {"at": -2}),
        ([node("ReduceMean", "t axes", keepdims=0)], {"axes": [0]}),
        ([node("Slice", "t a b", "s"), node("Squeeze", "s a")], {"a": [0], "b": [1]}),
        ([node("Concat", "t t", "u", axis=0), BACK], {}),
        (
            [node("MatMul", "t w", "m"), node("Add", "m b", "u"), BACK],
            {"w": normal(4, 2), "b": normal(2)},
        ),
        (
            [node("Reshape", "t to", "r"), node("Transpose", "r", perm=[2, 3, 1, 0])],
            {"to": [2, 3, -1, 4]},
        ),
        (
            [node("Unsqueeze", "t axes", "r"), node("Transpose", "r", perm=[2, 1, 0, 3, 4])],
            {"axes": [0, -2]},
        ),
    ],
)
def test_work_while_time_is_first(nodes, constants, path):
    check_import(write_model(path, [TIME_FIRST, *nodes], SIGNAL, constants), "numpy")


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Reshape", "t to")], {"to": [-1, 6, 4]}),
        ([node("Gather", "t at", axis=1)], {"at": 0}),
        ([node("Add", "t c", "u"), BACK], {"c": normal(2, 4)}),
        ([node("Add", "t x")], {}),
        ([node("MaxPool", "t", "u", kernel_shape=[2]), BACK], {}),
    ],
)
def test_work_across_a_displaced_batch_is_refused(nodes, constants, path):
    with pytest.raises(nn.ModelFileError, match=r"unsupported operators: .*batch"):
        nn.from_onnx(write_model(path, [TIME_FIRST, *nodes], SIGNAL, constants), "numpy")
