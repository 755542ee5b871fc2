"""Per-pixel targets follow their images. The reference moves them cell by cell, in plain loops."""

import copy
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.motions import drawn_motions

import minidnn as nn

PLANE, SAMPLES, IGNORED = (12, 16), 4, 255
RNG = np.random.default_rng(0)
X = RNG.standard_normal((SAMPLES, *PLANE, 2), np.float32)


def affine():
    return nn.RandomAffine(40, 0.2, (0.7, 1.3))


def several():
    return [nn.RandomFlip(), nn.RandomShift(2), nn.RandomFlip(vertical=True), affine()]


def moved(values, matrix, step, offset, blend):
    """One sample's (rows, columns, channels), with NaN for what comes from outside."""
    result, centre = np.full(values.shape, np.nan), (np.array(values.shape[:2]) - 1) / 2
    for cell in np.ndindex(values.shape[:2]):
        pixel = matrix @ [*((cell - centre) * step + offset), 1]
        at = np.round((pixel - offset) / step + centre, 6)
        if not blend:
            at = np.floor(at + 0.501)
        corners = set(itertools.product(*zip(np.floor(at), np.ceil(at), strict=True)))
        if all(0 <= i < values.shape[0] and 0 <= j < values.shape[1] for i, j in corners):
            result[cell] = sum(
                np.prod(1 - abs(at - c)) * values[int(c[0]), int(c[1])] for c in corners
            )
    return result


def followed(values, movers, step=1, offset=0, blend=False):
    for index in range(len(movers)):
        matrices = drawn_motions(movers, PLANE, SAMPLES, index)
        values = [moved(*pair, step, offset, blend) for pair in zip(values, matrices, strict=True)]
    return np.array(values)


def one_step(net, y, **options):
    """The logs of a step, and the outputs and a twin as they were in it."""
    twin = copy.deepcopy(net)
    outputs = twin.forward(X, training=True).astype(float)
    history = net.fit(X, y, epochs=1, batch_size=SAMPLES, shuffle=False, verbose=False, **options)
    return {name: values[0] for name, values in history.items()}, outputs, twin


def assert_same_gradients(net, twin, dy):
    twin.backward(dy)
    for found, expected in zip(net.get_gradients(), twin.get_gradients(), strict=True):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


# The layers after the augmentation, and their cells' size and offset in pixels.
BODIES = {
    "same": (lambda: [nn.Conv2D(2, 3, padding="same")], 1, 0),
    "smaller": (lambda: [nn.Conv2D(2, 3, 2, 1), nn.MaxPool2D((1, 2))], (2, 4), 0),
    "larger": (lambda: [nn.ConvTranspose2D(2, 2, (2, 1), "same")], (0.5, 1), 0),
    "valid": (lambda: [nn.Conv2D(2, 5)], 1, 0),
    "cropped": (lambda: [nn.Slice(5, None, 2), nn.ZeroPad2D(((2, 0), (0, 0)))], 1, (-1, 2.5)),
    "resized": (lambda: [nn.Resize((8, 5))], (1.5, 3.2), 0),
    "resized back": (lambda: [nn.Conv2D(2, 4, 3), nn.Resize(PLANE)], 1, 0),
    "reshaped": (lambda: [nn.Flatten(), nn.Dense(192), nn.Reshape((*PLANE, 1))], 1, 0),
}


@pytest.mark.parametrize("name", BODIES)
def test_labels_and_weights(name, backend):
    body, step, offset = BODIES[name]
    movers = several() if name in ("same", "cropped") else [nn.RandomFlip(), affine()]
    net = nn.Sequential([*movers, *body(), nn.Conv2D(3, 1)], X.shape[1:], backend)
    net.compile("sgd", nn.SoftmaxCrossEntropy(ignore_index=IGNORED), metrics=["recall"])
    rng, shape = np.random.default_rng(1), (SAMPLES, *net.output_shape[:-1])
    y, weights = rng.choice([0, 1, 2, IGNORED], shape), rng.uniform(0, 2, shape)
    if name == "valid":
        weights, options = np.ones(shape), {}
    else:
        options = {"sample_weight": weights}
    logs, logits, twin = one_step(net, y, **options)

    y, weights = np.moveaxis(followed(np.stack([y, weights], -1), movers, step, offset), -1, 0)
    counts, truth = y < IGNORED, y[..., None] == range(3)
    shares = np.where(counts, weights, 0) / weights[counts].sum()
    odds = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    assert 0.1 < counts.mean() < 0.75
    assert_allclose(logs["loss"], -(shares[..., None] * truth * np.log(odds)).sum(), rtol=1e-5)
    right = logits.argmax(-1) == y
    assert_allclose(logs["accuracy"], right[counts].mean(), rtol=1e-5)
    assert_allclose(logs["recall"], np.mean([right[y == label].mean() for label in range(3)]))
    assert_same_gradients(net, twin, shares[..., None] * (odds - truth))


@pytest.mark.parametrize("name", ["same", "smaller"])
@pytest.mark.parametrize("loss", ["mse", "sigmoid_cross_entropy"])
def test_dense_targets(loss, name, backend):
    (body, step, offset), movers = BODIES[name], [nn.RandomFlip(), affine()]
    net = nn.Sequential([*movers, *body()], X.shape[1:], backend)
    net.compile("sgd", loss, metrics=["mae", "auc"] if loss != "mse" else [])
    y, weights = np.random.default_rng(1).random((SAMPLES, *net.output_shape)), np.arange(1.0, 5)
    logs, outputs, twin = one_step(net, y, sample_weight=weights)

    y = followed(y, movers, step, offset, blend=True)
    counts = ~np.isnan(y)
    shares = counts * weights[:, None, None, None]
    shares, y = shares / shares.sum(), np.nan_to_num(y)
    if loss == "mse":
        losses, slopes, found = (outputs - y) ** 2, 2 * (outputs - y), outputs
    else:
        found = 1 / (1 + np.exp(-outputs))
        losses, slopes = np.logaddexp(0, outputs) - outputs * y, found - y
        assert_allclose(logs["accuracy"], ((found > 0.5) == (y > 0.5))[counts].mean(), rtol=1e-5)
        pairs = zip(found[counts[..., 0]].T, y[counts[..., 0]].T > 0.5, strict=True)
        areas = [(odds[yes][:, None] > odds[~yes]).mean() for odds, yes in pairs]
        assert_allclose(logs["auc"], np.mean(areas), rtol=1e-4)
    assert_allclose(logs["loss"], (shares * losses).sum(), rtol=1e-4)
    assert_allclose(logs["mae"], abs(found - y)[counts].mean(), rtol=1e-4)
    assert_same_gradients(net, twin, shares * slopes)


@pytest.mark.parametrize("channels", [1, 3])
def test_composed_losses_see_only_the_pixels_that_remain(channels, backend):
    """They score as they do without augmentation, where the other pixels have no weight."""
    loss, mover = nn.Dice() + 0.5 * nn.Focal(), nn.RandomShift(4)
    net = nn.Sequential([mover, nn.Conv2D(channels, 1)], X.shape[1:], backend)
    net.compile("sgd", loss)
    y = np.random.default_rng(1).integers(max(channels, 2), size=(SAMPLES, *PLANE, 1))
    logs, logits, twin = one_step(net, y)

    y, plain = followed(y, [mover]), nn.Sequential([nn.Rescale(1)], net.output_shape, "numpy")
    plain.compile("sgd", loss)
    expected = plain.evaluate(logits, np.nan_to_num(y), sample_weight=~np.isnan(y[..., 0]))
    assert_allclose(logs["loss"], expected["loss"], rtol=1e-5)
    assert nn.gradient_check(twin, X, np.nan_to_num(y), coordinates=2) < 1e-3


def test_targets_follow_an_index_that_mirrors_and_crops(backend):
    image = nn.Input(X.shape[1:])
    shifted = nn.RandomShift(3)(nn.RandomFlip()(image))
    net = nn.Graph(image, nn.ChannelScale()(shifted[:, 4:, ::-1]), backend)
    net.compile("sgd", "mse")
    assert net.train_step(X, X[:, 4:, ::-1]) == 0 < net.train_step(X, X[:, 4:])


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("x", [X, X[:, 0]], ids=["images", "signals"])
def test_a_network_that_copies_its_input_has_no_loss(x, layout, backend):
    def error(outputs, targets):
        return abs(outputs - targets).max()

    x = np.moveaxis(x, -1, 1) if layout == "channels_first" else x
    zoom = nn.RandomAffine(0, 0.2, (0.5, 2))
    layers = [nn.RandomShift(2), zoom, nn.RandomFlip(), zoom, nn.ChannelScale()]
    net = nn.Sequential(layers, x.shape[1:], backend, data_format=layout)
    net.compile(nn.SGD(1e-9), "mse", metrics=[error])
    history = net.fit(x, x, epochs=2, verbose=False)
    assert max(history["loss"] + history["error"]) < 1e-5


def test_a_batch_with_nothing_left_changes_nothing(backend):
    net = nn.Sequential([nn.RandomShift(10**6), nn.Conv2D(2, 1)], X.shape[1:], backend)
    net.compile("sgd", "softmax_cross_entropy")
    before = net.get_weights()
    assert net.train_step(X, np.ones(X.shape[:-1], int)) == 0
    for pair in zip(before, net.get_weights(), strict=True):
        assert_array_equal(*pair)


def test_the_same_bits_at_any_thread_count_and_after_resuming(backend, tmp_path):
    x, results, threads = np.tile(X[..., :1], (5, 2, 2, 3)), [], nn.get_num_threads()
    for count, resumes in ((1, False), (3, True)):
        noise = [nn.RandomColor(0.3, 0.3, 0.3), nn.RandomErase(), nn.GaussianNoise(0.1)]
        net = nn.Sequential(
            [nn.Conv2D(3, 1), *several(), *noise, nn.Conv2D(2, 1)], x.shape[1:], backend
        )
        net.compile("adam", "softmax_cross_entropy")
        nn.set_num_threads(count)
        try:
            net.train_step(x, x[..., 0] > 0)
            if resumes:
                net.save(tmp_path / "run.mdnn")
                net = nn.load(tmp_path / "run.mdnn", backend)
            results.append([net.train_step(x, x[..., 0] > 0), *net.get_weights()])
        finally:
            nn.set_num_threads(threads)
    for pair in zip(*results, strict=True):
        assert_array_equal(*pair)


class Squares(nn.CustomLoss):
    def forward(self, y, target):
        return (y - target) ** 2

    def backward(self, y, target):
        return 2 * (y - target)


def test_each_output_follows_its_own_moves(backend):
    image = nn.Input(X.shape[1:])
    flipped, shifted = nn.RandomFlip()(image), nn.RandomShift(3)(image)
    gate = nn.Rescale(0, 1)(nn.GlobalAvgPool2D()(shifted))
    gated = nn.Multiply()([gate, flipped])
    net = nn.Graph(image, [gated, shifted, nn.ChannelScale()(image), gate], backend)
    net.compile("sgd", [Squares(), "mae", "mse", "mse"])
    assert net.train_step(X, [X, X, X, np.ones((SAMPLES, 2))]) == 0


@pytest.mark.parametrize(
    ("rest", "loss", "reason"),
    [
        (lambda x, y: nn.Permute((2, 1, 3))(y), "mse", "Permute 'permute' rearranges"),
        (lambda x, y: nn.Reshape((-1, 2))(y), "mse", "after a reshaping"),
        (lambda x, y: nn.Add()([x, y]), "mse", "Add 'add' joins images that have not moved alike"),
        (lambda x, y: y, Squares(), "Squares cannot leave out"),
    ],
)
def test_targets_that_cannot_follow_are_refused(rest, loss, reason):
    image = nn.Input(X.shape[1:])
    net = nn.Graph(image, rest(image, nn.RandomShift(1)(image)), "numpy")
    net.compile("sgd", loss)
    y = np.ones((SAMPLES, *net.output_shape))
    for call in (net.fit, net.train_step):
        with pytest.raises(nn.ShapeError, match=f"RandomShift .* cannot follow: {reason}"):
            call(X, y)
    assert net.evaluate(X, y)["loss"] > 0
