"""Small ONNX models made by hand, and ONNX Runtime as the judge of what they compute."""

import numpy as np
import pytest

import minidnn as nn

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def listed(value):
    return value if isinstance(value, list) else [value]


def random_inputs(net, batch):
    return [normal(batch, *shape, seed=at) for at, shape in enumerate(listed(net.input_shape))]


def run_onnx(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = [item.name for item in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def predict(net, *inputs):
    return listed(net.predict(list(inputs) if len(inputs) > 1 else inputs[0]))


def assert_same(found, expected, tolerance=1e-5):
    """Within `tolerance` of each array's largest value, or of 1."""
    for ours, theirs in zip(listed(found), listed(expected), strict=True):
        assert ours.shape == theirs.shape
        assert np.isfinite(theirs).all()
        scale = np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def shake_weights(net):
    """Move biases, scales and statistics off their initial 0 and 1, which would hide faults."""
    rng = np.random.default_rng(0)
    net.set_weights(
        [
            array + rng.uniform(0.1, 0.5, array.shape) if array.ndim == 1 else array
            for array in net.get_weights()
        ]
    )
    return net


def kinds(net):
    return [type(layer).__name__ for layer in net.layers]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def node(operator, inputs="x", outputs="y", **attributes):
    """Names are separated by spaces, and "-" is an input that is left out."""
    names = ["" if name == "-" else name for name in inputs.split()]
    return onnx.helper.make_node(operator, names, outputs.split(), **attributes)


def write_model(path, nodes, shape, constants=None, *, opset=20, outputs="y", batch="batch"):
    """A model from the input "x", whose samples have `shape`."""

    def tensor(name, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return onnx.numpy_helper.from_array(array, name)

    def declared(name, sizes):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)

    graph = onnx.helper.make_graph(
        listed(nodes),
        "test",
        [declared("x", [batch, *shape])],
        [declared(name, None) for name in outputs.split()],
        [tensor(*item) for item in (constants or {}).items()],
    )
    opsets = [onnx.helper.make_opsetid("", opset)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def check_import(path, backend, batch=3, **options):
    net = nn.from_onnx(path, backend, **options)
    inputs = random_inputs(net, batch)
    assert_same(predict(net, *inputs), run_onnx(path, *inputs))
    return net
