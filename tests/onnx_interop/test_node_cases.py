"""ONNX's own node tests, as the installed onnx package generates them."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from support.onnx_models import onnx, run_onnx

import minidnn as nn

pytestmark = pytest.mark.ci

PACKAGE = "onnx.backend.test.case.node"
MODULES = [
    *("maxpool", "averagepool", "lppool", "globalaveragepool", "globalmaxpool", "maxunpool"),
    *("conv", "convtranspose", "batch_normalization", "lrn"),
    *("relu", "leakyrelu", "elu", "selu", "gelu", "swish", "hardswish", "hardsigmoid", "sigmoid"),
    *("tanh", "softplus", "softsign", "asinh", "softmax"),
]
REFUSED = {
    "maxpool_with_argmax_2d_precomputed_pads": "not an array of floats",
    "maxpool_with_argmax_2d_precomputed_strides": "MaxPool with output 1 in use",
    "maxunpool_export_with_output_shape": "output_shape",
    "batchnorm_example_training_mode": "training_mode=1",
    "batchnorm_epsilon_training_mode": "training_mode=1",
    "softmax_axis_0": "batch axis",
}
# Its expected values count the cells beyond the padding, which ONNX Runtime does not either.
COUNTS_OVERHANG = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def generate(module):
    """Importing a module of cases adds them to one list. All of them together take minutes."""
    cases = importlib.import_module(PACKAGE)._NodeTestCases
    importlib.import_module(f"{PACKAGE}.{module}")
    return [
        case
        for case in cases
        if [at.op_type.lower() for at in case.model.graph.node] == [module.replace("_", "")]
        and "expanded" not in case.name
        and case.data_sets[0][0][0].dtype == np.float32
    ]


def with_constant_weights(case, path):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for item, values in zip(model.graph.input[1:], case.data_sets[0][0][1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), item.name))
    del model.graph.input[1:]
    onnx.save(model, path)
    return model


@pytest.mark.parametrize("module", MODULES)
def test_node_cases(module, backend, tmp_path):
    cases, path = generate(module), tmp_path / "case.onnx"
    assert cases
    for case in cases:
        name, model = case.name.removeprefix("test_"), with_constant_weights(case, path)
        (x, *_), (expected, *_) = case.data_sets[0]
        if name in REFUSED:
            with pytest.raises(nn.ModelFileError, match=REFUSED[name]):
                nn.from_onnx(path, backend)
            if "argmax" not in name:
                continue
            del model.graph.output[1:]  # The maxima themselves are right.
            onnx.save(model, path)
        if name == COUNTS_OVERHANG:
            (expected,) = run_onnx(path, x)
        if x.ndim == 1:
            x, expected = x[:, None], expected[:, None]  # A sample has at least one axis.
        found = nn.from_onnx(path, backend).predict(x)
        assert found.shape == expected.shape, name
        np.testing.assert_allclose(found, expected, case.rtol, case.atol, err_msg=name)


def test_the_docs_list_every_exception():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert [name for name in (*REFUSED, COUNTS_OVERHANG) if f"`{name}`" not in page] == []
