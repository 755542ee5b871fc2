import pickle
from pathlib import Path

import numpy as np
import pytest

import minidnn as nn


@pytest.mark.parametrize(
    "classes", [["b", "a", "c"], [10, -1, 9], [0.5, 2.0, 1.0], [(1, "x"), (0, "y"), (1, "a")]]
)
def test_any_sortable_labels(stripes, classes):
    x, y = stripes([10, 10, 10])
    labels = [classes[number] for number in y]
    fitted = nn.Classifier(epochs=10).fit(x, labels)
    assert fitted.classes_.tolist() == sorted(classes)
    assert fitted.predict(x).tolist() == labels
    assert fitted.score(x, labels[::-1]) == pytest.approx(1 / 3)
    copy = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(copy.predict_proba(x), fitted.predict_proba(x))


def test_it_is_silent_and_makes_what_the_command_makes(cli, data, capsys):
    options = {"epochs": 2, "seed": np.int64(3), "balance": True, "augment": True}
    nn.Classifier(**options, hold_out=True).fit(nn.data.load(data)).network_.save("python.mdnn")
    assert capsys.readouterr() == ("", "")
    cli.ok("train", data, "--epochs", 2, "--seed", 3, "--balance", "--augment")
    assert Path("python.mdnn").read_bytes() == Path("model.mdnn").read_bytes()


@pytest.mark.parametrize(
    ("augment", "kinds"),
    [(None, {"RandomShift"}), (False, set()), (True, {"RandomAffine"})],
)
def test_augmenting(stripes, augment, kinds):
    net = nn.Classifier(epochs=12, augment=augment).fit(*stripes([2, 2], side=16)).network_
    assert {type(layer).__name__ for layer in net.layers if "random" in layer.name} == kinds


def test_files_folders_and_data_sets(folder):
    root = folder("photos", {"b": 6, "a": 6})
    files = sorted(root.glob("*/*.png"))
    from_folder = nn.Classifier(epochs=15).fit(root)
    from_files = nn.Classifier(epochs=15, size=8).fit(files, [file.parent.name for file in files])
    for fitted in (from_folder, from_files):
        assert fitted.predict(files).tolist() == ["a"] * 6 + ["b"] * 6
        assert fitted.score(nn.data.load(folder("only", {"b": 3}, seed=1))) == 1
        assert fitted.predict([]).shape == (0,)


def test_mistakes(stripes):
    x, y = stripes([2, 2])
    for options, arguments, cause in (
        ({"epochs": 0}, (x, y), "epochs"),
        ({"model": None}, (x, y), "model must be"),
        ({"augment": "yes"}, (x, y), "augment"),
        ({"freeze": True}, (x, y), "for fine-tuning"),
        ({"model": "lenet"}, (x, y), r"^model='lenet' cannot .* another model or size$"),
        ({}, (x.reshape(4, -1), y), "Reshape"),
        ({}, (x,), "expected labels"),
        ({}, (x, y[:3]), "one label for each"),
        ({}, (x, y * 0), "two or more classes"),
        ({}, (x, [0, 1, np.nan, 1]), "missing"),
        ({}, (x, [0, "a", 0, "a"]), "cannot be sorted"),
        ({}, (x * np.nan, y), "NaN"),
    ):
        with pytest.raises(nn.MinidnnError, match=cause):
            nn.Classifier(**options).fit(*arguments)
    with pytest.raises(RuntimeError, match="not fitted"):
        nn.Classifier().predict(x)
    with pytest.raises(ValueError, match="epoch"):
        nn.Classifier().set_params(epoch=1)


@pytest.mark.ci
def test_in_scikit_learn(stripes):
    pytest.importorskip("sklearn")
    from sklearn import base, model_selection, pipeline, preprocessing

    x, y = stripes([12, 12])
    rows, labels = x.reshape(len(x), -1), np.array(["level", "upright"])[y]
    classifier = base.clone(nn.Classifier(epochs=20, seed=2))
    assert (repr(classifier), base.is_classifier(classifier)) == (
        "Classifier(epochs=20, seed=2)",
        True,
    )
    scores = model_selection.cross_val_score(classifier, x, labels, cv=2, scoring="roc_auc")
    assert scores.tolist() == [1, 1]
    steps = pipeline.make_pipeline(
        preprocessing.StandardScaler(),
        preprocessing.FunctionTransformer(lambda flat: flat.reshape(-1, 8, 8)),
        classifier,
    )
    grid = {"classifier__lr": [1e-9, 5e-3]}
    search = model_selection.GridSearchCV(steps, grid, cv=2, n_jobs=2).fit(rows, labels)
    assert (search.best_params_, search.score(rows, labels)) == ({"classifier__lr": 5e-3}, 1)
