"""Classes are matched by name, and held out in proportion."""

import collections

import numpy as np
import pytest

import minidnn as nn
from minidnn.data import Dataset

COLOURS = ["blue", "green", "red"]


def colours(names, known=COLOURS):
    """Two samples of each, which `perfect` gets right."""
    rows = [known.index(name) for name in names] * 2
    return Dataset(np.eye(3)[rows], [*range(len(names))] * 2, names)


def perfect(names=None):
    net = nn.Sequential([nn.Dense(3)], (3,), "numpy")
    net.set_weights([9 * np.eye(3), np.zeros(3)])
    net.compile(nn.SGD(0.0), "softmax_cross_entropy")
    net.class_names = names
    return net


def test_validation_and_evaluation_match_by_name():
    net = perfect()
    history = net.fit(colours(COLOURS), validation_data=colours(["green", "red"]), verbose=False)
    assert history["val_accuracy"] == [1]
    assert net.evaluate(colours(["red", "blue", "green"]))["accuracy"] == 1


@pytest.mark.parametrize("names", [["red"], ["red", "green", "blue"]])
def test_a_second_fit_keeps_the_meaning_of_the_outputs(names):
    net = perfect(COLOURS)
    assert net.fit(colours(names), verbose=False)["accuracy"] == [1]
    assert net.class_names == COLOURS


def test_a_stream_with_names_is_matched_too():
    class Batches(list):
        class_names = ("red", "blue", "green")

    data, net = colours(Batches.class_names), perfect(COLOURS)
    stream = Batches([(data.x, data.y)])
    history = net.fit(stream, validation_data=stream, verbose=False)
    assert (
        history["accuracy"] == history["val_accuracy"] == [net.evaluate(stream)["accuracy"]] == [1]
    )
    assert net.class_names == COLOURS


def test_a_class_that_the_network_lacks_is_named():
    net, data = perfect(COLOURS), Dataset(np.eye(3), [0, 1, 2], ["blue", "pink", "red"])
    for call in (net.evaluate, lambda d: net.fit(colours(COLOURS), validation_data=d)):
        with pytest.raises(nn.DataError, match="no class 'pink': it knows 'blue', 'green', 'red'"):
            call(data)
    assert net.class_names == COLOURS
    assert net.evaluate(Dataset(np.eye(3)[[2]], [2], data.class_names))["accuracy"] == 1


@pytest.mark.parametrize(("animals", "names"), [("abc", ["a", "b", "c"]), ("ab", None)])
def test_a_wholly_new_set_of_names_replaces_the_old(animals, names):
    net, validation = perfect(COLOURS), colours("b", "abc")
    history = net.fit(colours(animals, "abc"), validation_data=validation, verbose=False)
    assert (history["val_accuracy"], net.class_names) == ([1], names)


def test_numbers_are_no_names_and_accents_have_one_spelling():
    assert perfect(COLOURS).evaluate(colours("02", "012"))["accuracy"] == 1
    assert perfect(list("012")).evaluate(colours(COLOURS))["accuracy"] == 1
    data = Dataset(np.eye(3)[[2]], [0], ["ros\u00e9"])
    assert perfect(["a", "b", "rose\u0301"]).evaluate(data)["accuracy"] == 1


@pytest.mark.ci
def test_the_picture_of_mistakes_matches_by_name():
    pytest.importorskip("matplotlib")
    net = nn.Sequential([nn.Flatten()], (1, 1, 3), "numpy")
    net.class_names, data = COLOURS, colours(["green", "red"])
    data.x = data.x.reshape(-1, 1, 1, 3).astype(np.float32)
    assert "No mistakes in 4" in nn.plot.worst_mistakes(net, data).texts[0].get_text()


@pytest.mark.parametrize("form", [np.asarray, lambda labels: np.eye(4)[labels]])
def test_stratify_gives_each_class_its_share(form):
    labels, parts = np.repeat(range(4), [60, 29, 10, 1]), []

    def count(outputs, targets):
        parts.append(collections.Counter(targets.argmax(1) if targets.ndim > 1 else targets))
        return 0

    for seed in range(3):
        net = nn.Sequential([nn.Dense(4)], (1,), "numpy", seed)
        net.compile("sgd", "softmax_cross_entropy", metrics=[count])
        net.fit(labels[:, None], form(labels), validation_split=0.2, stratify=True, verbose=False)
    assert parts == [{0: 48, 1: 23, 2: 8, 3: 1}, {0: 12, 1: 6, 2: 2}] * 3


def test_stratify_needs_classes_and_a_split():
    net = perfect()
    with pytest.raises(nn.MinidnnError, match="stratify needs a validation_split"):
        net.fit(colours(COLOURS), stratify=True)
    net.compile("sgd", "mse")
    with pytest.raises(nn.MinidnnError, match="stratify needs a loss on classes"):
        net.fit(np.eye(3), np.eye(3), validation_split=0.3, stratify=True)


def test_other_names_still_train_and_score_by_position_with_a_warning():
    net = perfect(COLOURS)
    with pytest.warns(UserWarning, match="matched by their order"):
        scores = net.evaluate(Dataset(np.eye(3), [0, 1, 2], ["bleu", "vert", "rouge"]))
    assert scores["accuracy"] == 1
    with pytest.warns(UserWarning, match="no class 'pink', so its outputs now stand for"):
        net.fit(Dataset(np.eye(3), [0, 1, 2], ["blue", "pink", "red"]), verbose=False)
    assert net.class_names == ["blue", "pink", "red"]


@pytest.mark.parametrize("last", [[nn.Dense(1), nn.Sigmoid()], [nn.Dense(4)]])
def test_stratify_with_a_loss_function(last):
    def ones(outputs, targets):
        return targets.sum()

    labels = np.repeat([0, 1], [80, 20])
    net = nn.Sequential(last, (1,))
    net.compile("sgd", lambda y, label: nn.math.mean((y - label) ** 2), metrics=[ones])
    history = net.fit(labels[:, None], labels, validation_split=0.5, stratify=True, verbose=False)
    assert history["ones"] == history["val_ones"] == [10]
