"""Models as PyTorch's two exporters write them, judged by PyTorch."""

import warnings

import numpy as np
import pytest
from support.onnx_models import assert_same, kinds, normal, operators, run_onnx

import minidnn as nn

pytestmark = pytest.mark.ci
torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
T, F = torch.nn, torch.nn.functional


class Function(T.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, T.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def normed(*args, **kwargs):
    conv = T.Conv2d(*args, **kwargs, bias=False)
    return [conv, T.BatchNorm2d(conv.out_channels)]


def residual(channels, width, stride):
    body = T.Sequential(
        *normed(channels, width, 3, stride, 1), T.ReLU(), *normed(width, width, 3, 1, 1)
    )
    skip = T.Conv2d(channels, width, 1, 2) if stride == 2 else T.Identity()
    return Function(lambda x, skip, body: F.relu(skip(x) + body(x)), skip, body)


def lenet():
    layers = [T.Conv2d(1, 6, 5, padding="same"), T.ReLU(), T.MaxPool2d(2)]
    layers += [T.Conv2d(6, 16, 5), T.ReLU(), T.MaxPool2d(2), T.Flatten()]
    layers += [T.Linear(400, 120), T.ReLU(), T.Linear(120, 84), T.ReLU(), T.Linear(84, 10)]
    return layers, (1, 28, 28)


def convnet():
    layers = [T.Conv2d(1, 32, 3), T.ReLU(), T.MaxPool2d(2), T.Conv2d(32, 64, 3), T.ReLU()]
    return [*layers, T.MaxPool2d(2), T.Flatten(), T.Dropout(0.5), T.Linear(1600, 10)], (1, 28, 28)


def cifar():
    layers = []
    for channels, width in ((3, 32), (32, 32), (32, 64)):
        layers += [T.Conv2d(channels, width, 5, padding="same"), T.MaxPool2d(2), T.ReLU()]
    return [*layers, T.Flatten(), T.Linear(1024, 64), T.ReLU(), T.Linear(64, 10)], (3, 32, 32)


def resnet8():
    layers = [*normed(3, 16, 3, 1, 1), T.ReLU()]
    layers += [residual(16, 16, 1), residual(16, 32, 2), residual(32, 64, 2)]
    return [*layers, T.AdaptiveAvgPool2d(1), T.Flatten(), T.Linear(64, 10)], (3, 32, 32)


def dscnn():
    layers = [*normed(1, 64, (10, 4), 2, (5, 1)), T.ReLU()]
    for _ in range(4):
        layers += [*normed(64, 64, 3, padding=1, groups=64), T.ReLU(), *normed(64, 64, 1), T.ReLU()]
    return [*layers, T.AdaptiveAvgPool2d(1), T.Flatten(), T.Linear(64, 10)], (1, 49, 10)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def trained(model, shape):
    """A few steps, after which the batch norm statistics are far from 0 and 1."""
    for module in model.modules():
        if isinstance(module, T.BatchNorm2d):
            module.momentum = 0.7
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(4, *shape) + 0.5), torch.arange(4)).backward()
        optimizer.step()
    return model


def exported(model, shape, folder, dynamo, batch=None, **options):
    """`batch=None` leaves the batch size free."""
    if batch is None and dynamo:
        options["dynamic_shapes"] = ({0: torch.export.Dim("batch")},)
    elif batch is None:
        options.setdefault("dynamic_axes", {"x": {0: "batch"}})
    path, example = folder / "torch.onnx", (torch.zeros(batch or 2, *shape),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), example, path, input_names=["x"], dynamo=dynamo, verbose=False, **options
        )
    return path


def run_torch(model, x):
    with torch.no_grad():
        y = model(torch.from_numpy(x))
    return [item.numpy() for item in y] if isinstance(y, list) else y.numpy()


NETWORKS = [lenet, convnet, cifar, resnet8, dscnn]
# The dynamo exporter takes seconds for a model, so the quick run gives it only some.
QUICK = [(network, False, True) for network in NETWORKS]
QUICK += [
    (resnet8, False, False),
    (dscnn, False, False),
    (lenet, True, True),
    (resnet8, True, True),
]
SLOW = [(convnet, True, True), (cifar, True, True), (dscnn, True, True)]
SLOW += [(resnet8, True, False), (dscnn, True, False)]


@pytest.fixture(
    scope="module",
    params=QUICK + [pytest.param(case, marks=pytest.mark.slow) for case in SLOW],
    ids=lambda case: f"{case[0].__name__}-dynamo={case[1]}-folded={case[2]}",
)
def workload(request, tmp_path_factory):
    network, dynamo, folded = request.param
    torch.manual_seed(0)
    layers, shape = network()
    model = trained(T.Sequential(*layers), shape)
    options = {"optimize": folded} if dynamo else {"do_constant_folding": folded}
    path = exported(model, shape, tmp_path_factory.mktemp("torch"), dynamo, batch=1, **options)
    return model, shape, path, folded


def test_the_five_networks_go_in_and_out(workload, backend, tmp_path):
    model, shape, path, folded = workload
    x = normal(5, *shape)
    expected = run_torch(model, x)
    for data_format, samples in ((None, x), ("channels_last", np.moveaxis(x, 1, -1))):
        net = nn.from_onnx(path, backend, data_format=data_format)
        assert not {"Permute", "Reshape"} & set(kinds(net))
        assert folded or "BatchNorm" in kinds(net)
        nn.to_onnx(net, tmp_path / "ours.onnx")
        for found in (net.predict(samples), *run_onnx(tmp_path / "ours.onnx", samples)):
            print("largest difference", np.abs(found - expected).max())
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)

    net.compile("adam", "softmax_cross_entropy")
    before = net.get_weights()
    net.train_step(samples, np.arange(5))
    assert not any(map(np.array_equal, before, net.get_weights()))
    net.save(tmp_path / "model.mdnn")
    assert np.array_equal(
        nn.load(tmp_path / "model.mdnn", backend).predict(samples), net.predict(samples)
    )


def operator_zoo(x, conv, even, norm, dense, wide, prelu, up, signal):
    b, c, h, w = x.shape
    row = x.flatten(2)
    return [
        *(f(x) for f in (F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.relu6, F.softplus, F.mish)),
        *(f(x) for f in (F.softsign, F.selu, F.elu, F.leaky_relu, F.hardtanh, F.normalize, prelu)),
        *(f(x) for f in (even, norm, up)),
        F.gelu(x, approximate="tanh"),
        F.local_response_norm(x, 3, alpha=0.5),
        F.local_response_norm(x, 2, alpha=0.5),
        F.lp_pool2d(x, 2, 2),
        F.lp_pool2d(x, 2, 3, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.adaptive_avg_pool2d(x, 3),
        F.adaptive_max_pool2d(x, 1),
        x * dense(x.mean((2, 3))).sigmoid().view(b, c, 1, 1),
        x * conv(x.mean((2, 3), keepdim=True)).sigmoid().expand_as(x),
        wide(x.view(x.size(0), -1)),
        dense(x.permute(0, 2, 3, 1)),
        F.pad(x, (1, 2, 0, -1)),
        F.pad(x, (0, 0, 0, 0, 2, 1)),
        *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, size=(2 * h, 9)),
        torch.cat(x.chunk(2, 1)[::-1], 1),
        x[:, :, ::2, 1:],
        x[:, 0],
        x.flip(3),
        x.repeat(1, 2, 1, 3),
        torch.min(x[:, :2], x[:, 2:]),
        torch.max(x, x.flip(1)),
        x.view(b, 2, 2, h, w).transpose(1, 2).reshape(b, -1, h, w),
        F.pixel_shuffle(x, 2),
        F.log_softmax(30 * x, 1),
        F.softmax(x, 2),
        x.amax((2, 3)),
        torch.cat([x.max(1, keepdim=True)[0], x.mean(1, keepdim=True)], 1),
        x.sum(2),
        (1 - x) / (2 + x.abs()).sqrt(),
        F.avg_pool1d(F.max_pool1d(signal(row), 2), 2),
        F.adaptive_avg_pool1d(row, 1).squeeze(-1),
    ]


@pytest.mark.parametrize(
    ("dynamo", "batch"),
    [
        (False, None),
        (False, 1),
        *(pytest.param(True, batch, marks=pytest.mark.slow) for batch in (None, 1, 3)),
    ],
)
def test_operator_zoo(dynamo, batch, tmp_path):
    modules = [T.Conv2d(4, 4, 1), T.Conv2d(4, 4, 2, padding="same"), T.BatchNorm2d(4)]
    modules += [T.Linear(4, 4), T.Linear(144, 3, bias=False), T.PReLU(4)]
    modules += [T.ConvTranspose2d(4, 2, 3, 2, 1, 1), T.ConvTranspose1d(4, 2, 3, 2)]
    model = Function(operator_zoo, *modules)
    for values in model.parameters():
        T.init.normal_(values)
    net = nn.from_onnx(exported(model, (4, 6, 6), tmp_path, dynamo, batch), "numpy")
    x = 2 * normal(5, 4, 6, 6)
    assert_same(net.predict(x), run_torch(model, x))
    net.save(tmp_path / "zoo.mdnn")
    assert_same(nn.load(tmp_path / "zoo.mdnn").predict(x), run_torch(model, x))


def convnext():
    def block(x, depthwise, norm, widen, narrow):
        y = narrow(F.gelu(widen(norm(depthwise(x).permute(0, 2, 3, 1)))))
        return x + torch.linspace(0.1, 1, 8)[:, None, None] * y.permute(0, 3, 1, 2)

    parts = T.Conv2d(8, 8, 7, padding=3, groups=8), T.LayerNorm(8), T.Linear(8, 32), T.Linear(32, 8)
    head = T.AdaptiveAvgPool2d(1), T.Flatten(), T.LayerNorm(8, 1e-6), T.Linear(8, 3)
    model = T.Sequential(T.Conv2d(3, 8, 4, 4), Function(block, *parts), *head)
    return model, (3, 16, 20), {"LayerNorm": 2, "GELU": 1, "Permute": 0}


def deeplab():
    def forward(x, stem, atrous, pooled, head):
        y = stem(x).relu()
        whole = F.interpolate(pooled(F.adaptive_avg_pool2d(y, 1)), y.shape[2:], mode="bilinear")
        y = head(torch.cat([atrous(y), whole], 1))
        corners = F.interpolate(y, scale_factor=1.5, mode="bilinear", align_corners=True)
        return [F.interpolate(y, x.shape[2:], mode="bilinear"), corners]

    parts = T.Conv2d(3, 4, 3, 2), T.Conv2d(4, 4, 3, 1, 6, 6), T.Conv2d(4, 4, 1), T.Conv2d(8, 2, 1)
    return Function(forward, *parts), (3, 17, 14), {"Resize": 3, "Permute": 0}


def norms():
    layers = [T.Conv2d(3, 6, 3), T.GroupNorm(2, 6), T.Tanh(), T.GroupNorm(3, 6, affine=False)]
    model = T.Sequential(*layers, T.Tanh(), T.InstanceNorm2d(6, affine=True))
    return model, (3, 6, 7), {"GroupNorm": 2, "InstanceNorm": 1, "ChannelScale": 0, "Permute": 0}


def lstm():
    def forward(x, cells, head):
        y, (last, _) = cells(x)
        return [y, head(y[:, -1]), torch.cat([last[-2], last[-1]], 1), last[0]]

    parts = T.LSTM(4, 5, 2, batch_first=True, bidirectional=True), T.Linear(10, 3)
    return Function(forward, *parts), (7, 4), {"LSTM": 2, "Permute": 0}


def conv_gru():
    def forward(x, conv, gru, second):
        y, last = gru(conv(x).relu().permute(2, 0, 1))
        return [last.squeeze(0), second(y)[0].mean(0)]

    parts = T.Conv1d(2, 4, 3), T.GRU(4, 5), T.GRU(5, 3, bias=False)
    return Function(forward, *parts), (2, 9), {"GRU": 2, "Permute": 0}


@pytest.mark.parametrize(
    ("dynamo", "batch"),
    [
        (False, None),
        (False, 1),
        *(pytest.param(True, batch, marks=pytest.mark.slow) for batch in (None, 1)),
    ],
)
@pytest.mark.parametrize("family", [convnext, deeplab, norms, lstm, conv_gru])
def test_small_members_of_larger_families(family, dynamo, batch, tmp_path):
    model, shape, counts = family()
    for values in model.parameters():
        T.init.normal_(values, std=0.5)
    net = nn.from_onnx(exported(model, shape, tmp_path, dynamo, batch))
    assert {kind: kinds(net).count(kind) for kind in counts} == counts
    x = normal(3, *shape)
    nn.to_onnx(net, tmp_path / "ours.onnx")
    for found in (net.predict(x), run_onnx(tmp_path / "ours.onnx", x)):
        assert_same(found, run_torch(model, x))


def dynamo_only(x, conv):
    y = conv(x.contiguous(memory_format=torch.channels_last))
    pooled, indices = F.max_pool2d(y, 2, return_indices=True)
    return [
        F.adaptive_avg_pool2d(y, 1).flatten(1),
        F.adaptive_avg_pool2d(y, (4, 5)),
        F.adaptive_avg_pool2d(y[:, :, :5, :5], (3, 2)),
        F.interpolate(y, size=(9, 4), mode="nearest-exact"),
        F.max_unpool2d(pooled.tanh(), indices, 2),
    ]


@pytest.mark.parametrize(
    "batch", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (None, 3))]
)
def test_what_dynamo_writes_as_indexing(batch, tmp_path):
    model = Function(dynamo_only, T.Conv2d(4, 3, 1))
    net = nn.from_onnx(exported(model, (4, 6, 8), tmp_path, True, batch), "numpy")
    assert "MaxUnpool2D" in kinds(net)
    assert len(net.get_weights()) == 2, "masks and divisors must not become trainable"
    x = normal(5, 4, 6, 8)
    assert_same(net.predict(x), run_torch(model, x))


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 17), (True, 18)])
def test_groups_of_nodes_become_single_layers(dynamo, opset, tmp_path):
    def forward(x, conv, gate, dense, head):
        x = F.hardswish(F.silu(F.gelu(conv(x))))
        x = x * F.hardsigmoid(gate(F.adaptive_avg_pool2d(x, 1))).expand_as(x)
        x = F.lp_pool2d(F.interpolate(F.relu6(x), scale_factor=2), 2, 2)
        x = F.softplus(F.softsign(dense(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)
        return F.normalize(head(x.reshape(x.size(0), -1)))

    parts = T.Conv2d(3, 4, 3, 1, 1), T.Conv2d(4, 4, 1), T.Linear(4, 2), T.Linear(60, 5)
    model = Function(forward, *parts)
    net = nn.from_onnx(exported(model, (3, 5, 6), tmp_path, dynamo, opset_version=opset), "numpy")
    assert kinds(net) == [
        *("Conv2D", "GELU", "SiLU", "HardSwish"),
        *("GlobalAvgPool2D", "Reshape", "Conv2D", "HardSigmoid", "Multiply"),
        *("ReLU6", "Upsample2D", "LPPool2D", "Dense", "Softsign", "Softplus"),
        *("Flatten", "Dense", "L2Normalize"),
    ]
    x = normal(4, 3, 5, 6)
    assert_same(net.predict(x), run_torch(model, x))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shared_weights_are_shared_and_get_pytorchs_gradients(dynamo, tmp_path):
    def forward(x, conv, norm, other_norm):
        return other_norm(conv(norm(x)).tanh()) + conv(x.relu())

    model = Function(forward, T.Conv2d(3, 3, 3), T.BatchNorm2d(3), T.BatchNorm2d(3))
    net = nn.from_onnx(exported(model, (3, 5, 6), tmp_path, dynamo), "numpy")
    # The two fresh batch norms have equal weights, which both exporters store once.
    assert (kinds(net).count("Conv2D"), kinds(net).count("BatchNorm")) == (1, 2)
    x, dy = normal(2, 3, 5, 6), normal(2, 3, 3, 4)
    net.forward(x)
    net.backward(dy)
    model(torch.from_numpy(x)).backward(torch.from_numpy(dy))
    kernel, bias = (values.grad.numpy() for values in model.parts[0].parameters())
    assert_same(net.get_layer("parts.0").get_gradients(), [kernel.transpose(2, 3, 1, 0), bias])


def test_free_image_sizes_need_input_shape(tmp_path):
    model = T.Sequential(T.Conv2d(3, 4, 3), T.AdaptiveAvgPool2d(1), T.Flatten(), T.Linear(4, 2))
    free = {"x": {0: "batch", 2: "height", 3: "width"}}
    path = exported(model, (3, 8, 8), tmp_path, dynamo=False, dynamic_axes=free)
    with pytest.raises(nn.ModelFileError, match=r"\(3, \?, \?\): give input_shape"):
        nn.from_onnx(path, "numpy")
    x = normal(2, 3, 9, 7)
    net = nn.from_onnx(path, "numpy", input_shape=(3, 9, 7))
    assert_same(net.predict(x), run_torch(model, x))
    net = nn.from_onnx(path, "numpy", data_format="channels_last", input_shape=(9, 7, 3))
    assert_same(net.predict(np.moveaxis(x, 1, -1)), run_torch(model, x))
    with pytest.raises(nn.ShapeError, match="3 axes after the batch"):
        nn.from_onnx(path, "numpy", input_shape=(1, 3, 9, 7))
    with pytest.raises(nn.ModelFileError, match=r"\(4, 3, 3, 3\).* do not fit .* \(9, 7, 3\)"):
        nn.from_onnx(path, "numpy", input_shape=(9, 7, 3))


def test_a_batch_size_baked_into_a_view_of_a_free_batch(tmp_path):
    model = Function(lambda x, dense: dense(x.view(2, 12)), T.Linear(12, 3))
    path = exported(model, (3, 2, 2), tmp_path, dynamo=False)
    assert "Reshape" in operators(path)
    x = normal(5, 3, 2, 2)
    assert_same(nn.from_onnx(path, "numpy").predict(x), run_torch(model.parts[0], x.reshape(5, 12)))
