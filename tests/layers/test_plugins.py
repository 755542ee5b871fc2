"""Layers pinned to a backend, and backends from other packages."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidnn as nn
from minidnn import ops
from minidnn.backends.numpy import NumpyBackend

RNG = np.random.default_rng(0)
X, LABELS = RNG.standard_normal((10, 6, 6, 3), np.float32), RNG.integers(3, size=10)


class Recording(NumpyBackend):
    def __init__(self, option=None):
        self.option, self.seen = option, set()

    def compile(self, program, state):
        self.seen.update((op.layer, type(op)) for op in program.ops)
        return super().compile(program, state)


def network(backend, pinned=(), to=None):
    def options(name):
        return {"name": name, "backend": to if name in pinned else None}

    shared = nn.Conv2D(4, 3, padding="same", **options("shared"))
    pool = nn.FractionalMaxPool2D(4, **options("pool"))
    layers = [
        *(nn.Conv2D(4, 1, use_bias=False, **options("conv")), nn.BatchNorm(**options("norm"))),
        *(shared, shared, pool, nn.Tanh(), nn.MaxUnpool2D(pool, **options("unpool"))),
        *(nn.Dropout(0.3, **options("dropout")), nn.Flatten(), nn.Dense(3, **options("head"))),
    ]
    net = nn.Sequential(layers, X.shape[1:], backend)
    net.compile(nn.SGD(0.02, 0.9, clip_norm=1.0), "softmax_cross_entropy")
    return net


def train(net):
    return net.fit(X, LABELS, epochs=2, batch_size=4, verbose=False)["loss"]


PINNABLE = ["conv", "norm", "shared", "pool", "unpool", "dropout", "head"]


@pytest.mark.parametrize("pinned", [*([name] for name in PINNABLE), PINNABLE], ids="+".join)
def test_pinned_layers_train_as_the_others(pinned, backend, other_backend):
    net, reference = network(backend, pinned, other_backend), network("numpy")
    assert train(net) == pytest.approx(train(reference), rel=1e-4)
    for found, expected in zip(net.get_weights(), reference.get_weights(), strict=True):
        assert_allclose(found, expected, atol=1e-5)
    assert_allclose(net.predict(X), reference.predict(X), atol=1e-4)


def test_only_the_pinned_layer_runs_there_even_after_moving_and_loading(backend, tmp_path):
    recording = Recording()
    nn.register_backend("recording", lambda: recording)
    network("numpy", ["shared"], "recording").to(backend).save(tmp_path / "net.mdnn")
    train(nn.load(tmp_path / "net.mdnn", backend))
    kinds = ops.Conv, ops.ConvGradData, ops.ConvGradWeights, ops.Binary
    assert recording.seen == {("shared", kind) for kind in kinds}


def test_a_pin_to_an_unusable_backend_is_refused_at_once():
    with pytest.raises(nn.BackendError, match="unknown backend 'absent'"):
        network("numpy", ["conv"], "absent")


def test_register_backend():
    nn.register_backend("mine", Recording)
    assert "mine" in nn.available_backends()
    net = network("mine:fast")
    assert (net.backend, net._engine.parameters.backend.option) == ("mine:fast", "fast")
    assert_array_equal(train(net), train(network("numpy")))
    for reserved in ("numpy", "auto", "a:b", ""):
        with pytest.raises(nn.MinidnnError, match="reserved"):
            nn.register_backend(reserved, Recording)


@pytest.mark.parametrize(
    ("factory", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (object, "no Backend")]
)
def test_a_broken_factory_is_unusable_and_says_why(factory, message):
    nn.register_backend("broken", factory)
    assert "broken" not in nn.available_backends()
    with pytest.raises(nn.BackendError, match=message):
        network("broken")


def test_entry_points(tmp_path, monkeypatch):
    (tmp_path / "acme_backend.py").write_text(
        "from minidnn.backends.numpy import NumpyBackend\nclass Acme(NumpyBackend): pass\n"
    )
    metadata = tmp_path / "acme_backend-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-backend\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[minidnn.backends]\nacme = acme_backend:Acme\nstale = acme_backend:Gone\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    net = network("acme")
    assert type(net._engine.parameters.backend).__name__ == "Acme"
    assert_array_equal(train(net), train(network("numpy")))
    assert {"acme", "stale"} & set(nn.available_backends()) == {"acme"}
    with pytest.raises(nn.BackendError, match="Gone"):
        network("stale")
