"""int8 networks, as ONNX Runtime computes them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.int8_cases import CASES, quantized

import minidnn as nn

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_agrees_but_for_rare_steps(name, tmp_path):
    _, small, x = quantized(name)
    path = str(tmp_path / "small.onnx")
    nn.to_onnx(small, path)
    onnx.checker.check_model(path, full_check=True)
    kernels = [item for item in onnx.load(path).graph.initializer if item.name.endswith(".weight")]
    assert kernels[-1].data_type == onnx.TensorProto.INT8
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # AVX2 would saturate.
    # By default it merges two roundings in a row, as of a join's parts, into one.
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    (found,) = onnxruntime.InferenceSession(path, options).run(None, {"input": x})
    expected = small.predict(x)
    steps = np.abs(found - expected) / (np.ptp(np.append(expected, 0)) / 255)
    assert steps.max() < 3.5
    assert steps.mean() < 0.1
