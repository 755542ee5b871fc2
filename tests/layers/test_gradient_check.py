import copy

import numpy as np
import pytest
from support.random_networks import random_graph

import minidnn as nn
from minidnn import ops
from minidnn.backends.numpy import NumpyBackend

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X, LABELS = RNG.standard_normal((4, 8, 8, 2), np.float32), RNG.integers(3, size=4)


class Scale(nn.CustomLayer):
    """Right if both factors are 1."""

    def __init__(self, for_input=1.0, for_weight=1.0):
        super().__init__()
        self.for_input, self.for_weight = for_input, for_weight

    def initial_weights(self, rng, shape):
        return [rng.uniform(0.5, 1, shape[-1])]

    def forward(self, x, scale):
        return x * scale, (x, scale)

    def backward(self, saved, dy):
        x, scale = saved
        return dy * scale * self.for_input, (dy * x).sum((0, 1, 2)) * self.for_weight


def convnet(backend, *front, loss="softmax_cross_entropy", **options):
    layers = [nn.Conv2D(4, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2D(2), nn.Dropout(0.3)]
    net = nn.Sequential(
        [*front, *layers, nn.Flatten(), nn.Dense(3)], X.shape[1:], backend, **options
    )
    if loss:
        net.compile("adam", loss)
    return net


def check(net, x=X, y=LABELS):
    return nn.gradient_check(net, x, y, coordinates=6)


def test_right_gradients_give_a_small_float(backend):
    error = nn.gradient_check(convnet(backend, Scale()), X, LABELS)
    assert type(error) is float
    assert 0 < error < 1e-4


def test_float64_is_far_more_exact():
    assert check(convnet("numpy", Scale(), dtype="float64")) < 1e-7


@pytest.mark.parametrize("factors", [(1.01, 1), (1, 1.01), (0, 1), (1, 0), (-1, 1)])
def test_a_wrong_backward_is_measured(factors, backend):
    """As the first layer, its input gradient reaches no weight, and for raw pixels is tiny."""
    error = check(convnet(backend, Scale(*factors), nn.Rescale(1 / 255)), X * 255)
    (factor,) = set(factors) - {1}
    assert error == pytest.approx(abs(factor - 1) / max(factor, 1), rel=0.3)


def test_a_loss_of_exactly_zero():
    assert check(nn.Sequential([], X.shape[1:], "numpy"), X, X) == 0


def test_a_gradient_that_is_not_finite_fails():
    assert check(convnet("numpy", Scale(1, np.nan))) == np.inf


def test_a_wrong_loss_gradient_is_found():
    class Halved(nn.CustomLoss):
        def forward(self, y, target):
            return (y - target) ** 2

        def backward(self, y, target):
            return y - target

    assert check(convnet("numpy", loss=Halved()), y=np.eye(3)[LABELS]) > 0.4


@pytest.mark.parametrize("pinned", [False, True])
def test_gradients_come_from_the_backend_that_would_train(pinned):
    class Leaky(NumpyBackend):
        def compile(self, program, state):
            for op in program.ops:
                if isinstance(op, ops.MapGrad):
                    op.function = "relu"
            return super().compile(program, state)

    nn.register_backend("leaky", Leaky)
    tanh = nn.Tanh(backend="leaky" if pinned else None)
    assert check(convnet("numpy" if pinned else "leaky", tanh)) > 0.1


def test_the_network_and_the_arrays_are_untouched(backend):
    net, x = convnet(backend), X.astype(np.float64)
    net.train_step(X, LABELS)
    twin, gradients = copy.deepcopy(net), net.get_gradients()
    x.flags.writeable = False
    net.forward(X)
    check(net, x)
    assert all(map(np.array_equal, net.get_gradients(), gradients))
    net.backward(np.ones((4, 3)))
    assert [net.train_step(X, LABELS) for _ in "ab"] == [twin.train_step(X, LABELS) for _ in "ab"]
    assert all(map(np.array_equal, net.get_weights(), twin.get_weights()))


@pytest.mark.ci
def test_blank_backgrounds_sit_on_kinks_and_ties(backend):
    layers = [nn.Rescale(1 / 255), nn.Conv2D(4, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten()]
    net = nn.Sequential([*layers, nn.Dense(3)], X.shape[1:], backend)
    x = np.zeros(X.shape, np.uint8)
    x[:, 5:, 5:] = RNG.integers(256, size=(4, 3, 3, 2))
    assert nn.gradient_check(net, x, LABELS) < 1e-4


def test_a_network_that_is_not_compiled_gets_a_loss_to_suit_the_targets():
    assert check(convnet("numpy", loss=None), y=RNG.standard_normal((4, 3))) < 1e-4
    net = nn.Sequential([convnet("numpy"), nn.Softmax()], X.shape[1:], "numpy")
    assert check(net) < 1e-4
    assert net.optimizer is None


def test_what_could_not_be_checked_is_reported():
    class Single(Scale):
        def forward(self, x, scale):
            return super().forward(np.float32(x), np.float32(scale))

    with pytest.warns(RuntimeWarning, match="skipped") as caught:
        check(convnet("numpy", Single()))
    assert "Single 'single'" in str(caught[-1].message)


def test_bad_arguments():
    with pytest.raises(nn.ShapeError):
        check(convnet("numpy"), X[..., :1])
    with pytest.raises(nn.DataError, match="labels from 0 to 2"):
        check(convnet("numpy"), y=LABELS + 3)
    with pytest.raises(nn.MinidnnError, match="expected a Sequential or Graph"):
        check(nn.ReLU())


@pytest.mark.ci
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 60))]
)
def test_no_false_alarm_on_random_graphs(seed, backend):
    plan = random_graph(seed)
    net = plan.build(backend)
    net.compile("sgd", plan.loss_objects(), loss_weights=plan.loss_weights)
    assert nn.gradient_check(net, *plan.batch(np.random.default_rng(seed)), coordinates=3) < 1e-3
