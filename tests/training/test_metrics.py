"""`compile(metrics=)` against plain loops and scikit-learn."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from support.runs import AfterBatch, images, plain_network, random_network, state

import minidnn as nn
from minidnn.training.metrics import ClassScores

RNG = np.random.default_rng(0)
# Rounded, so that there are ties. No sample has class 7, and none is given class 6.
LOGITS = RNG.normal(size=(60, 8)).round(1).astype(np.float32) - np.float32([0] * 6 + [9, 9])
LABELS = np.where(RNG.random(60) < 0.5, LOGITS.argmax(1), RNG.integers(0, 7, 60))
FLAGS = (LOGITS + RNG.normal(size=(60, 8)) > 0).astype(int)
SCORES = ["precision", "recall", "f1", "iou", "auc", "mae", "accuracy"]


def softmax(logits):
    powers = np.exp(logits.astype(float))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits.astype(float)))


def by_loops(probabilities, said, truth, classes):
    """`said` and `truth` have a column of yes or no for each class."""
    scores = {name: [] for name in ("precision", "recall", "f1", "iou", "auc")}
    for c in classes:
        pairs = list(zip(said[:, c].tolist(), truth[:, c].tolist(), strict=True))
        hits, false, missed = (pairs.count(pair) for pair in [(1, 1), (1, 0), (0, 1)])
        scores["precision"].append(hits / (hits + false) if hits else 0)
        scores["recall"].append(hits / (hits + missed) if hits else 0)
        scores["f1"].append(2 * hits / (2 * hits + false + missed) if hits else 0)
        scores["iou"].append(hits / (hits + false + missed) if hits else 0)
        yes, no = (probabilities[truth[:, c] == side, c].tolist() for side in (1, 0))
        if yes and no:
            wins = [(a > b) + (a == b) / 2 for a, b in itertools.product(yes, no)]
            scores["auc"].append(np.mean(wins))
    means = {name: np.mean(values) for name, values in scores.items()}
    return {**means, "mae": np.abs(probabilities - truth).mean()}


def of_classes(logits, labels):
    one_hot, said = np.eye(logits.shape[1], dtype=int), logits.argmax(1)
    scores = by_loops(softmax(logits), one_hot[said], one_hot[labels], {*said, *labels})
    ranked = [sorted(range(len(row)), key=lambda c, row=row: (row[c], c)) for row in logits]
    top5 = np.mean([label in order[-5:] for label, order in zip(labels, ranked, strict=True)])
    return {**scores, "accuracy": np.mean(said == labels), "top5": top5}


def of_flags(logits, flags):
    scores = by_loops(sigmoid(logits), logits > 0, flags, range(logits.shape[1]))
    return {**scores, "accuracy": np.mean((logits > 0) == flags)}


def passing_on(shape, loss, metrics, backend="numpy", last=(), **options):
    """A network whose output is its input."""
    net = nn.Sequential([nn.Rescale(1.0), *last], shape, backend, **options)
    net.compile("sgd", loss, metrics=metrics)
    return net


def assert_logged(net, x, y, expected, **options):
    history = net.fit(x, y, batch_size=7, validation_data=(x, y), verbose=False, **options)
    for found in (
        net.evaluate(x, y, **options),
        net.evaluate([(x[:9], y[:9]), (x[9:], y[9:])]),
        {name: values[0] for name, values in history.items()},
        {name[4:]: values[0] for name, values in history.items() if name.startswith("val_")},
    ):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_classes_whatever_the_batches_and_weights(backend):
    net = passing_on((8,), "softmax_cross_entropy", [*SCORES, "top5"], backend)
    assert_logged(net, LOGITS, LABELS, of_classes(LOGITS, LABELS), sample_weight=np.arange(60))


def test_soft_targets_stand_for_their_likeliest_class():
    expected = of_classes(LOGITS, LABELS)
    targets = 0.6 * np.eye(8)[LABELS] + 0.05
    expected["mae"] = np.abs(softmax(LOGITS) - targets).mean()
    for loss in ("cross_entropy", "mse"):
        net = passing_on((8,), loss, [*SCORES, "top5"], last=[nn.Softmax()], dtype="float64")
        assert_logged(net, LOGITS, targets, expected)


def test_pixels_leave_out_the_ignored(backend):
    masks, kept = np.where(np.arange(60) % 4, LABELS, 255), np.arange(60) % 4 > 0
    x = np.moveaxis(LOGITS.reshape(10, 2, 3, 8), -1, 1)
    loss, options = nn.SoftmaxCrossEntropy(ignore_index=255), {"data_format": "channels_first"}
    net = passing_on((8, 2, 3), loss, [*SCORES, "top5"], backend, **options)
    assert_logged(net, x, masks.reshape(10, 2, 3), of_classes(LOGITS[kept], LABELS[kept]))


def test_yes_or_no():
    many, one = (passing_on((size,), "sigmoid_cross_entropy", SCORES) for size in (8, 1))
    assert_logged(many, LOGITS, FLAGS, of_flags(LOGITS, FLAGS))
    assert_logged(one, LOGITS[:, :1], FLAGS[:, 0], of_flags(LOGITS[:, :1], FLAGS[:, :1]))


@pytest.mark.ci
def test_against_scikit_learn(backend):
    from sklearn import metrics

    def theirs(truth, said, probabilities, average, **options):
        functions = metrics.precision_score, metrics.recall_score, metrics.f1_score
        scores = [
            function(truth, said, average=average, zero_division=0)
            for function in (*functions, metrics.jaccard_score)
        ]
        scores.append(metrics.roc_auc_score(truth, probabilities, **options))
        return dict(zip(SCORES, scores, strict=False))

    logits = LOGITS[:, :7]
    expected = theirs(LABELS, logits.argmax(1), softmax(logits), "macro", multi_class="ovr")
    expected["top5"] = metrics.top_k_accuracy_score(LABELS, logits, k=5)
    net = passing_on((7,), "softmax_cross_entropy", list(expected), backend)
    assert_logged(net, logits, LABELS, expected)
    for x, y, average in (
        (LOGITS[:, :6], FLAGS[:, :6], "macro"),
        (LOGITS[:, 0], FLAGS[:, 0], "binary"),
    ):
        net = passing_on(x.shape[1:] or (1,), "sigmoid_cross_entropy", SCORES, backend)
        assert_logged(net, x.reshape(60, -1), y, theirs(y, x > 0, sigmoid(x), average))


def test_scores_of_a_confusion_matrix():
    scores = ClassScores.of_counts(*np.array([[3, 4, 0], [5, 5, 0], [4, 6, 0]]))
    assert scores.precision.tolist() == [3 / 5, 4 / 5, 0]
    assert scores.recall.tolist() == [3 / 4, 4 / 6, 0]
    assert scores.macro("f1") == pytest.approx((6 / 9 + 8 / 11) / 2)


def test_a_function_gets_all_outputs_and_targets_in_the_users_form():
    calls = []

    def spy(outputs, targets):
        calls.append((outputs, targets))
        return len(targets)

    x, y = LOGITS.reshape(12, 8, 5), LABELS.reshape(12, 5)
    metrics = [spy, lambda *_: 1, lambda *_: np.float32(2)]
    net = passing_on((8, 5), "softmax_cross_entropy", metrics, data_format="channels_first")
    history = net.fit(x, y, batch_size=5, shuffle=False, verbose=False)
    assert [history[name] for name in ("spy", "<lambda>", "<lambda>_2")] == [[12], [1], [2]]
    ((outputs, targets),) = calls
    assert np.array_equal(outputs, x) and np.array_equal(targets, y)
    net.metrics = [lambda outputs, _: outputs]
    with pytest.raises(nn.MinidnnError, match="must return one number"):
        net.evaluate(x, y)


def test_several_outputs_get_the_metrics_that_suit_them():
    x = nn.Input((8,))
    net = nn.Graph(x, [nn.Rescale(1.0, name="kind")(x), nn.Dense(1, name="size")(x)], "numpy")
    net.compile("sgd", ["softmax_cross_entropy", "mse"], metrics=["f1"])
    logs = net.evaluate(LOGITS, [LABELS, LABELS])
    assert list(logs) == ["loss", "kind_loss", "kind_accuracy", "kind_f1", "size_loss", "size_mae"]
    assert logs["kind_f1"] == pytest.approx(of_classes(LOGITS, LABELS)["f1"])
    net.metrics = [[], [lambda outputs, targets: targets.max()]]
    assert net.evaluate(LOGITS, [LABELS, LABELS + 5])["size_<lambda>"] == 11


@pytest.mark.parametrize(
    ("loss", "metrics", "cause"),
    [
        ("mse", ["f1"], "f1 needs classes"),
        ("sigmoid_cross_entropy", ["top5"], "one class a sample"),
        ("mse", ["r2"], "one of accuracy, mae"),
        ("mse", [["mae"], []], "2 lists for 1 output"),
        ("mse", 3, "must be a list"),
    ],
)
def test_unfit_metrics_are_refused(loss, metrics, cause):
    with pytest.raises(nn.MinidnnError, match=cause):
        passing_on((8,), loss, metrics)


def first_output(outputs, targets):
    return outputs[0, targets[0]]


def test_an_interrupted_epoch_has_the_same_metrics_and_they_change_no_weight(backend, tmp_path):
    (x, y), options = images(), {"batch_size": 8, "verbose": False}
    net, without = random_network(backend), random_network(backend)
    net.metrics = metrics = ["f1", "auc", "mae", "top5", first_output]
    expected = copy.deepcopy(net).fit(x, y, **options)
    without.fit(x, y, **options)

    net.fit(x, y, callbacks=[AfterBatch(2)], **options)
    with pytest.warns(UserWarning, match="metric first_output is left out") as caught:
        net.save(tmp_path / "run.mdnn")
    assert caught[0].filename == __file__
    loaded = nn.load(tmp_path / "run.mdnn", backend)
    assert loaded.metrics == metrics[:4]
    loaded.metrics = metrics
    for resumed in (loaded, pickle.loads(pickle.dumps(net))):
        assert resumed.fit(x, y, **options) == expected
        assert state(resumed) == state(without)


def test_a_metric_added_within_an_epoch_starts_it_again():
    net, options = plain_network("numpy"), {"batch_size": 8, "verbose": False}
    net.fit(*images(), callbacks=[AfterBatch(2)], **options)
    net.metrics = [lambda outputs, _: len(outputs)]
    assert net.fit(*images(), **options)["<lambda>"] == [23]


def test_counted_metrics_keep_no_outputs():
    net, sizes = plain_network("numpy"), set()
    net.metrics = ["f1", "iou", "mae", "top5"]

    class Measuring(nn.Callback):
        def on_batch_end(self, batch, logs):
            sizes.add(len(pickle.dumps(self.network._engine.cursor.seen)))
            assert logs["top5"] == 1

    net.fit(*images(), batch_size=4, callbacks=[Measuring()], verbose=False)
    assert len(sizes) == 1


def test_a_loss_functions_mask_may_leave_out_its_channel():
    net = nn.Sequential([nn.Sigmoid()], (2, 2, 1))
    net.compile("sgd", lambda y, mask: nn.math.mean(y[..., 0] * mask), metrics=["iou"])
    logits = np.reshape([1, 1, -1, -1], (1, 2, 2, 1))
    assert net.evaluate(logits, [[[1, 0], [1, 0]]])["iou"] == pytest.approx(1 / 3)
