"""Losses and their gradients, against PyTorch or a plain formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.recordings import Draws

import minidnn as nn

RNG = Draws(0)
LOGITS = RNG.standard_normal((7, 4), np.float32) * 3
LABELS = np.array([0, 3, 1, 1, 2, 0, 1])
MAPS = RNG.standard_normal((3, 2, 5, 4), np.float32)
MASKS = RNG.integers(4, size=(3, 2, 5))
SOFT = RNG.dirichlet(np.ones(4), 7)
WEIGHTS = np.array([1, 0, 2.5, 1, 0.5, 3, 1])


class Spy(nn.CustomLayer):
    """The identity, which keeps the gradient that reaches it. Its weight makes that happen."""

    def initial_weights(self, rng, shape):
        return [np.zeros(1)]

    def forward(self, x, weight):
        return x, None

    def backward(self, saved, dy):
        self.dy = dy
        return dy, np.zeros(1)


def measure(loss, output, y, backend, data_format="channels_last", **weights):
    """(logs, gradient with channels last) of one training step on this very output."""
    spy = Spy()
    net = nn.Sequential([spy], output.shape[1:], backend, data_format=data_format)
    net.compile("sgd", loss)
    history = net.fit(output, y, batch_size=len(output), shuffle=False, verbose=False, **weights)
    logs = {name: values[0] for name, values in history.items() if name != "lr"}
    if "class_weight" not in weights:
        assert net.evaluate(output, y, **weights) == pytest.approx(logs, rel=1e-5)
    return logs, spy.dy


@pytest.fixture
def check(backend, pytorch):
    def check(loss, output, y, reference, **weights):
        """`reference(functional, output, target)` gets float64 tensors with channels second."""

        def question(torch):
            leaf = torch.tensor(output, dtype=torch.float64, requires_grad=True)
            target = torch.tensor(y)
            if target.is_floating_point():
                target = target.double().movedim(-1, 1)
            value = reference(torch.nn.functional, leaf.movedim(-1, 1), target)
            value.backward()
            return value.item(), leaf.grad

        expected_loss, expected_gradient = pytorch(question)
        logs, gradient = measure(loss, output, y, backend, **weights)
        assert logs["loss"] == pytest.approx(expected_loss, rel=1e-5)
        assert_allclose(gradient, expected_gradient, rtol=1e-4, atol=1e-7)

    return check


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize(
    ("output", "y"),
    [(LOGITS, LABELS), (LOGITS, SOFT), (MAPS, MASKS), (LOGITS * 1e4, LABELS), (LOGITS + 1e3, SOFT)],
    ids=["labels", "soft", "per-pixel", "extreme", "far from zero"],
)
def test_softmax_cross_entropy(output, y, smoothing, check):
    def reference(functional, logits, target):
        return functional.cross_entropy(logits, target, label_smoothing=smoothing)

    check(nn.SoftmaxCrossEntropy(smoothing), output, y, reference)


@pytest.mark.parametrize("ignored", [255, -100, 2])
def test_ignore_index(ignored, check):
    def reference(functional, logits, target):
        return functional.cross_entropy(logits, target, ignore_index=ignored, label_smoothing=0.1)

    check(
        nn.SoftmaxCrossEntropy(0.1, ignored), MAPS, np.where(MASKS == 2, ignored, MASKS), reference
    )


def test_ignored_pixels_do_not_count_towards_accuracy(backend):
    masks = np.where(MASKS == 2, 255, MASKS).astype(np.uint8)
    logs, _ = measure(nn.SoftmaxCrossEntropy(ignore_index=255), MAPS, masks, backend)
    assert logs["accuracy"] == pytest.approx((MAPS.argmax(-1) == MASKS)[MASKS != 2].mean())


def test_a_batch_that_is_all_ignored_teaches_nothing(backend):
    logs, gradient = measure(nn.SoftmaxCrossEntropy(ignore_index=-1), LOGITS, [-1] * 7, backend)
    assert logs["loss"] == 0
    assert not gradient.any()


@pytest.mark.parametrize(
    ("output", "y", "class_weight", "weights"),
    [
        (LOGITS, LABELS, {1: 3.0, 2: 0}, [1, 3, 0, 1]),
        (LOGITS, LABELS, "balanced", [7 / 8, 7 / 12, 7 / 4, 7 / 4]),
        (MAPS, np.where(MASKS == 2, -100, MASKS), {0: 0.2, 3: 4}, [0.2, 1, 1, 4]),
    ],
)
def test_class_weights(output, y, class_weight, weights, check):
    def reference(functional, logits, target):
        return functional.cross_entropy(logits, target, logits.new_tensor(weights))

    check(
        nn.SoftmaxCrossEntropy(ignore_index=-100), output, y, reference, class_weight=class_weight
    )


def test_sample_and_class_weights_multiply(check):
    def reference(functional, logits, target):
        weights = logits.new_tensor(WEIGHTS * np.where(LABELS == 1, 2, 1))
        return functional.cross_entropy(logits, target, reduction="none") @ weights / weights.sum()

    weights = {"sample_weight": WEIGHTS, "class_weight": {1: 2}}
    check("softmax_cross_entropy", LOGITS, LABELS, reference, **weights)


@pytest.mark.parametrize("weights", [WEIGHTS[:3], RNG.random((3, 2, 5))], ids=["samples", "pixels"])
def test_weighted_regression(weights, check):
    def reference(functional, output, target):
        full = output.new_tensor(weights).reshape(3, *(weights.shape[1:] or (1, 1))).expand(3, 2, 5)
        return ((output - target).square().mean(1) * full).sum() / full.sum()

    check("mse", MAPS, MAPS[::-1] * 0.5, reference, sample_weight=weights)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_sigmoid_cross_entropy(scale, check):
    def reference(functional, logits, target):
        return functional.binary_cross_entropy_with_logits(logits, target)

    check("sigmoid_cross_entropy", LOGITS * scale, SOFT, reference)


def test_class_weights_for_a_single_logit(backend):
    logits, y = LOGITS[:, :1], LABELS == 1
    logs, _ = measure("sigmoid_cross_entropy", logits, y, backend, class_weight={1: 4})
    losses = np.logaddexp(0, np.where(y, -1, 1) * logits[:, 0])
    assert logs["loss"] == pytest.approx(np.average(losses, weights=1 + 3 * y), rel=1e-5)
    assert logs["accuracy"] == pytest.approx(np.mean((logits[:, 0] > 0) == y))


def test_cross_entropy_on_probabilities(check):
    check("cross_entropy", SOFT, LABELS, lambda functional, p, y: functional.nll_loss(p.log(), y))


def test_cross_entropy_of_a_zero_probability_is_finite(backend):
    logs, _ = measure("cross_entropy", np.float32([[1, 0]]), [1], backend)
    assert logs["loss"] == pytest.approx(-np.log(1e-12))


def test_mse_and_mae(check):
    check("mse", LOGITS, SOFT, lambda functional, *pair: functional.mse_loss(*pair))
    check("mae", LOGITS, SOFT, lambda functional, *pair: functional.l1_loss(*pair))


def test_mae_counts_small_errors_as_zero(backend):
    logs, gradient = measure(nn.MAE(0.5), np.float32([[0.25], [-0.5], [2], [-1]]), [0] * 4, backend)
    assert logs == pytest.approx({"loss": 3 / 4, "mae": 3.75 / 4})
    assert_allclose(gradient.ravel(), [0, 0, 0.25, -0.25])


@pytest.mark.parametrize("form", ["labels", "with an axis", "one-hot"])
def test_channels_first_targets(form, backend):
    expected_logs, expected = measure("softmax_cross_entropy", MAPS, MASKS, backend)
    forms = {"labels": MASKS, "with an axis": MASKS[:, None]}
    y = forms.get(form, np.moveaxis(np.eye(4)[MASKS], -1, 1))
    maps = np.moveaxis(MAPS, -1, 1)
    logs, gradient = measure("softmax_cross_entropy", maps, y, backend, "channels_first")
    assert logs == pytest.approx(expected_logs)
    assert_allclose(gradient, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("loss", "y", "error", "message"),
    [
        ("softmax_cross_entropy", [0, 4], nn.DataError, "from 0 to 3, but sample 1 has 4"),
        ("softmax_cross_entropy", [-1, 0], nn.DataError, "sample 0 has -1"),
        ("softmax_cross_entropy", [0, 1.5], nn.DataError, "whole-number"),
        ("softmax_cross_entropy", [0, 2**32], nn.DataError, "4294967296"),
        ("softmax_cross_entropy", [0, np.nan], nn.DataError, "NaN"),
        ("softmax_cross_entropy", np.ones((2, 4)), nn.DataError, "sum to 1"),
        ("softmax_cross_entropy", np.eye(2, 3), nn.ShapeError, r"\(batch, 4\), or labels"),
        ("sigmoid_cross_entropy", np.full((2, 4), -1), nn.DataError, "from 0 to 1"),
        ("mse", [0, 1], nn.ShapeError, r"expected shape \(batch, 4\), got \(2,\)"),
        ("mse", [[0], [1]], nn.ShapeError, r"got \(2, 1\)"),
        ("mse", 1.0, nn.ShapeError, r"got \(\)"),
    ],
)
def test_bad_targets_are_refused(loss, y, error, message):
    with pytest.raises(error, match=message):
        measure(loss, LOGITS[:2], y, "numpy")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"sample_weight": -WEIGHTS}, "negative"),
        ({"sample_weight": 0 * WEIGHTS}, "every weight is 0"),
        ({"sample_weight": WEIGHTS[1:]}, r"expected shape \(7,\)"),
        ({"class_weight": {4: 1}}, "at most 3"),
        ({"class_weight": {0: -1}}, "at least 0"),
        ({"class_weight": dict.fromkeys(range(4), 0)}, "every weight is 0"),
        ({"class_weight": [1, 2, 3, 4]}, "mapping"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(nn.MinidnnError, match=message):
        measure("softmax_cross_entropy", LOGITS, LABELS, "numpy", **weights)


def test_a_loss_cannot_change_behind_its_compiled_programs():
    with pytest.raises(nn.MinidnnError, match="Compile a new loss"):
        nn.SoftmaxCrossEntropy().label_smoothing = 0.1
