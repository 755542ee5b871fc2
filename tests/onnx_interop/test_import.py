"""Hand-made graphs: what PyTorch does not write, judged by ONNX Runtime, and what is refused."""

import itertools
import random

import numpy as np
import pytest
from support.onnx_models import (
    assert_same,
    check_import,
    kinds,
    node,
    normal,
    onnx,
    run_onnx,
    write_model,
)

import minidnn as nn

pytestmark = pytest.mark.ci

IMAGE = (4, 5, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def case(nodes, constants=None, shape=IMAGE, **options):
    first = nodes[0] if isinstance(nodes, list) else nodes
    return pytest.param(nodes, shape, constants, options, id=first.op_type)


POOL = {"kernel_shape": [2, 2], "strides": [2, 2]}
CASES = [
    *(case(node("LRN", size=size, alpha=0.5, beta=0.6, bias=2.0)) for size in (1, 3, 9)),
    *(
        case(node("Clip", "x low high"), {"low": low, "high": high})
        for low, high in [(0.0, 6.0), (-1e9, 1e9), (0.5, 1.0), (-2.0, -1.0), (1.0, 0.0)]
    ),
    case(node("Clip", min=-0.5), opset=10),
    case(node("Softmax", axis=2), opset=11),
    case(node("LogSoftmax"), opset=11),
    case(node("Pad", pads=[0, 0, 1, 0, 0, 1, 0, 2]), opset=10),
    case(node("Pad", "x pads - axes", mode="edge"), {"pads": [2, 1], "axes": [-2]}),
    case(node("Slice", starts=[1], ends=[-1], axes=[3]), opset=9),
    case(node("Slice", "x a b c d"), {"a": [-99, 4], "b": [-99, 0], "c": [1, 2], "d": [-1, -2]}),
    case(node("Gather", "x cells", axis=-1), {"cells": [[0, -1], [2, 2]]}),
    case(node("Split", outputs="y z", axis=2, num_outputs=2), outputs="z y"),
    case(node("Split", outputs="y z", axis=1, split=[1, 3]), outputs="y z", opset=11),
    case(node("DepthToSpace", blocksize=2)),
    case(node("GlobalLpPool", p=3)),
    case(node("MaxPool", auto_pad="VALID", ceil_mode=1, **POOL)),
    case(node("ReduceSum", "x axes", keepdims=0), {"axes": [1, 3]}),
    case(node("ReduceL2", axes=[-1]), opset=9),
    case(node("ReduceMean", noop_with_empty_axes=1)),
    case(node("Mean", "x x x")),
    case([node("CastLike", "two x", "c"), node("Mul", "x c")], {"two": 2}),
    case(node("Expand", "x to"), {"to": [1, 1, 3, 1]}, (4, 1, 6)),
    case(node("Upsample", "x scales"), {"scales": [1, 1, 1.5, 2]}, opset=9),
    case(node("Resize", "x - scales"), {"scales": [1, 1, 3.0]}, (2, 5)),
    *(
        case(node(operator, inputs), {"c": 3 + normal(*shape) / 2})
        for operator, inputs in [("Sub", "c x"), ("Sub", "x c"), ("Div", "x c"), ("PRelu", "x c")]
        for shape in [(4, 1, 1), (6,), (1, 4, 5, 1)]
    ),
    case(
        node("Gemm", "x w b", alpha=0.5, beta=2.0, transB=1),
        {"w": normal(3, 5), "b": [[1.0]]},
        (5,),
    ),
    *(
        case(node("MatMul", inputs), {"w": normal(*shape)})
        for inputs, shapes in [
            ("x w", [(6, 2), (6,), (4, 6, 2)]),
            ("w x", [(2, 5), (5,), (1, 4, 2, 5)]),
        ]
        for shape in shapes
    ),
    case([node("Transpose", "x", "t", perm=[0, 1, 3, 2]), node("MatMul", "x t")]),
    case([node("Exp", "x", "e"), node("Erf", "x", "f"), node("Pow", "e f", "p"), node("Log", "p")]),
    case(node("Pow", "c x"), {"c": 2 + normal(5, 1) / 3}),
    case(node("Max", "c x d"), {"c": normal(4, 1, 1), "d": -0.5}),
    case([node("GlobalAveragePool", "x", "m"), node("Min", "x m c")], {"c": normal(6)}),
    case(node("Add", "x c"), {"c": normal(3, 6)}, (4, 1, 6)),
    case(node("Pad", "x pads fill"), {"pads": [0, 1, 2, -1, 0, 0, 1, 3], "fill": 2.5}),
    case(node("Pad", pads=[0, 0, 1, 0, 0, 1, 0, 2], value=-1.0), opset=10),
    case(
        [node("Pad", "x pads fill", "p"), node("MaxPool", "p", **POOL)],
        {"pads": [0, 0, 1, 1, 0, 0, 0, 1], "fill": -np.inf},
    ),
    case(
        node("InstanceNormalization", "x a b", epsilon=0.1),
        {"a": normal(4), "b": normal(4, seed=1)},
    ),
    case(node("GroupNormalization", "x a a", num_groups=2), {"a": normal(4)}, opset=21),
    case(node("LayerNormalization", "x a b"), {"a": normal(6), "b": normal(6, seed=1)}),
    case(node("LayerNormalization", "x a", axis=2, epsilon=0.1), {"a": normal(5, 6)}),
    case(node("Upsample", "x scales", mode="linear"), {"scales": [1, 1, 1.5, 2]}, opset=9),
    case(node("Resize", "x - scales", mode="linear"), {"scales": [1, 1, 2.5]}, (2, 5)),
    case(node("Resize", "x - scales", mode="linear"), {"scales": [1, 2, 1.5, 1]}),
    case(node("Resize", "x - scales", mode="linear"), {"scales": [1, 1, 1, 1.1]}),
    case(node("Resize", "x - scales", mode="linear"), {"scales": [1, 2, 1.5]}, (2, 6)),
    case(node("Resize", "x - scales", mode="linear", antialias=1), {"scales": [1, 1, 2, 1.5]}),
    case(
        node(
            "Resize",
            "x roi - sizes",
            mode="linear",
            coordinate_transformation_mode="tf_crop_and_resize",
        ),
        {"roi": [0, 0, 0.1, 0.3, 1, 1, 0.8, 1], "sizes": [3, 4, 7, 4]},
        batch=3,
    ),
    case(
        [
            node("MaxPool", "x", "p at", **POOL),
            node("Tanh", "p", "t"),
            node("MaxUnpool", "t at", **POOL),
        ],
        shape=(3, 4, 6),
    ),
    case(
        [node("Flatten", "x", "f"), node("Mul", "f c", "m"), node("MatMul", "m w")],
        {"c": normal(120), "w": normal(120, 2)},
    ),
]


@pytest.mark.parametrize(("nodes", "shape", "constants", "options"), CASES)
def test_operators(nodes, shape, constants, options, backend, path):
    check_import(write_model(path, nodes, shape, constants, **options), backend)


@pytest.mark.parametrize("size", [2, 4])
def test_an_even_lrn_window_reaches_forward(size, path):
    """ONNX Runtime refuses these, so the specification's formula is the judge."""
    write_model(path, node("LRN", size=size, alpha=0.5, beta=0.6, bias=2.0), IMAGE)
    x = normal(2, *IMAGE)
    windows = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(4)]
    sums = np.stack([(window**2).sum(1) for window in windows], 1)
    assert_same(nn.from_onnx(path, "numpy").predict(x), x / (2 + 0.5 / size * sums) ** 0.6)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [3], "output_padding": [2], "pads": [1, 0]},
        {"strides": [2], "dilations": [2], "pads": [5, 1]},
        {"strides": [2], "auto_pad": "SAME_UPPER"},
        {"strides": [2], "auto_pad": "SAME_LOWER"},
        {"strides": [2], "output_shape": [6]},
    ],
)
def test_transposed_convolutions(rank, attributes, path):
    attributes = {
        name: np.repeat(value, rank).tolist() if isinstance(value, list) else value
        for name, value in attributes.items()
    }
    weights = {"w": normal(4, 3, *[3] * rank), "b": normal(6)}
    nodes = node("ConvTranspose", "x w b", group=2, **attributes)
    check_import(write_model(path, nodes, (4, *[3] * rank), weights), "numpy")


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resizing(rounding, path):
    modes = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
    for mode, scales in itertools.product(modes, [(2, 3), (1.5, 0.5), (0.3, 1.7)]):
        nodes = node(
            "Resize", "x - scales", nearest_mode=rounding, coordinate_transformation_mode=mode
        )
        check_import(write_model(path, nodes, IMAGE, {"scales": [1.0, 1, *scales]}), "numpy")


@pytest.mark.parametrize(
    "mode",
    [
        *("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"),
        *("half_pixel_symmetric", "tf_half_pixel_for_nn"),
    ],
)
def test_bilinear_resizing(mode, backend, path):
    opset = 11 if mode.startswith("tf") else 19
    for scales in [(2, 3), (1.5, 0.5), (0.3, 1.7), (2, 1.1)]:
        nodes = node("Resize", "x roi scales", mode="linear", coordinate_transformation_mode=mode)
        constants = {"roi": np.zeros(0), "scales": [1.0, 1, *scales]}
        net = check_import(write_model(path, nodes, IMAGE, constants, opset=opset), backend)
        assert kinds(net) == ["Resize"]


def random_move(rng, shape, source, target):
    """A node, its constant if any, and the shape of its result."""
    axis, size = rng.randrange(len(shape)), int(np.prod(shape))
    operator = rng.choice(["Transpose", "Reshape", "Reshape", "Softmax", "Mul", "ReduceMax", "Add"])
    with_constant = f"{source} {target}_constant"
    if operator == "Transpose":
        order = rng.sample(range(len(shape)), len(shape))
        made = node(operator, source, target, perm=[0, *(at + 1 for at in order)])
        return made, None, [shape[at] for at in order]
    if operator == "Reshape":
        sizes = []
        for _ in range(rng.randrange(4)):
            sizes.append(rng.choice([at for at in range(1, size + 1) if size % at == 0]))
            size //= sizes[-1]
        return node(operator, with_constant, target), [0, *sizes, -1], [*sizes, size]
    if operator == "Softmax":
        return node(operator, source, target, axis=axis + 1), None, shape
    if operator == "ReduceMax":
        return (
            node(operator, with_constant, target),
            [axis + 1],
            [*shape[:axis], 1, *shape[axis + 1 :]],
        )
    constant = normal(*(rng.choice([1, length]) for length in shape))
    return node(operator, with_constant, target), constant, shape


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_views_keep_every_cell_in_its_place(seed, path):
    rng, shape, nodes, constants = random.Random(seed), IMAGE, [], {}
    for source, target in itertools.pairwise("xabcdey"):
        made, constant, shape = random_move(rng, shape, source, target)
        nodes.append(made)
        constants.update({} if constant is None else {made.input[1]: constant})
    check_import(write_model(path, nodes, IMAGE, constants), "numpy")


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_a_channels_last_model_is_recognised(channels, path):
    nodes = [
        node("Transpose", "x", "a", perm=[0, 3, 1, 2]),
        node("Conv", "a w", "b"),
        node("Transpose", "b", perm=[0, 2, 3, 1]),
    ]
    write_model(path, nodes, (6, 7, channels), {"w": normal(2, channels, 3, 3)})
    net = check_import(path, "numpy")
    assert (net.data_format, kinds(net)) == ("channels_last", ["Conv2D"])
    x, other = normal(2, 6, 7, channels), nn.from_onnx(path, "numpy", data_format="channels_first")
    assert_same(other.predict(np.moveaxis(x, -1, 1)), np.moveaxis(net.predict(x), -1, 1))


def test_constants_are_fixed_before_the_first_weights_and_trainable_after(path):
    nodes = [node("Sub", "x c", "a"), node("Conv", "a w", "b"), node("Mul", "b c", "m")]
    constants = {"c": normal(4, 1, 1), "w": normal(4, 4, 1, 1)}
    write_model(path, [*nodes, node("Add", "m c")], IMAGE, constants)
    assert kinds(check_import(path, "numpy")) == ["Rescale", "Conv2D", "ChannelScale"]


def test_one_number_per_sample_gets_an_axis(path):
    write_model(path, node("ReduceMean", "x axes", keepdims=0), (5,), {"axes": [1]})
    x = normal(3, 5)
    assert_same(nn.from_onnx(path, "numpy").predict(x), x.mean(1, keepdims=True))


def test_pixels_that_are_cast_at_once(path):
    write_model(path, node("Cast", to=onnx.TensorProto.FLOAT), (3,))
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    onnx.save(model, path)
    x = np.uint8([[0, 7, 255]])
    assert_same(nn.from_onnx(path, "numpy").predict(x), run_onnx(path, x))


def test_everything_unsupported_is_listed_in_one_error(path):
    nodes = [
        node("Sin", "x", "a"),
        node("Sin", "a", "b"),
        node("Resize", "b - scales", "c", mode="cubic"),
        node("Mystery", "c", "d", domain="com.example"),
        node("Pad", "d pads", "e", mode="novel"),
        node("Relu", "e", "f", novel=1),
        node("Softmax", "f", "g", axis=0),
        node("Conv", "g g", "h"),
        node("Tan", "h"),
        node("Cos", "x", "unused"),
    ]
    write_model(path, nodes, IMAGE, {"scales": [1, 1, 2.0, 2], "pads": [0, 0, 1, 1] * 2})
    with pytest.raises(nn.ModelFileError) as caught:
        nn.from_onnx(path, "numpy")
    assert str(caught.value).split(": unsupported operators: ")[1].split("; ") == [
        "Sin (node 'a' and 1 more)",
        "Resize with mode='cubic' (node 'c')",
        "com.example.Mystery (node 'd')",
        "Pad with mode='novel' (node 'e')",
        "Relu with the attribute novel (node 'f')",
        "Softmax with work along the batch axis (node 'g')",
        "Conv with input 1 not a constant (node 'h')",
        "Tan (node 'y')",
    ]


BATCH_SIZE = [node("Shape", "x", "s", end=1), node("Cast", "s", "n", to=onnx.TensorProto.FLOAT)]


@pytest.mark.parametrize(
    ("nodes", "shape", "constants", "options"),
    [
        case(node("Reshape", "x to"), {"to": [-1, 30]}),
        case(node("Reshape", "x to"), {"to": [1, -1]}),
        case(node("Flatten", axis=2)),
        case(node("MatMul", "x x"), None, (2,), batch=2),
        case(node("MatMul", "w x"), {"w": normal(2, 2)}, (2,), batch=2),
        case(node("Max", "x c"), {"c": normal(2, 1, 1, 1)}, batch=2),
        case(node("LayerNormalization", "x one", axis=0), {"one": [1.0]}),
        case(node("Resize", "x - scales", mode="linear", antialias=1), {"scales": [1, 1, 0.5, 1]}),
        case(node("Transpose", perm=[1, 0, 2, 3])),
        case(node("ReduceMean")),
        case(node("Concat", "x x", axis=0)),
        case(node("Gather", "x first"), {"first": [0]}),
        case(node("Add", "x c"), {"c": normal(2, 1, 1, 1)}, batch=2),
        case(node("Gemm", "x w", transA=1), {"w": normal(2, 2)}, (2,), batch=2),
        case([*BATCH_SIZE, node("Div", "x n")]),
        case(node("Cast", to=onnx.TensorProto.INT64)),
        case(node("Dropout", "x rate on"), {"rate": 0.5, "on": True}),
        case(
            [
                node("MaxPool", "x", "p at", kernel_shape=[2, 2]),
                node("MaxUnpool", "p at", kernel_shape=[2, 2]),
            ]
        ),
        case([node("ConstantOfShape", "size", "c"), node("Add", "x c")], {"size": [1 << 20] * 2}),
    ],
)
def test_what_would_be_wrong_is_refused(nodes, shape, constants, options, path):
    with pytest.raises(nn.ModelFileError, match="unsupported operators"):
        nn.from_onnx(write_model(path, nodes, shape, constants, **options), "numpy")
