"""Monitors, what callbacks log, and what the network remembers for them."""

import csv
import math
import warnings

import numpy as np
import pytest
from support.runs import images, plain_network, state

import minidnn as nn
from minidnn.serialization.text import csv_bytes

X, Y = images(6)


class Logging(nn.Callback):
    """Logs a value for each epoch, unless it is None."""

    def __init__(self, name, values):
        self.name, self.values, self.weights = name, values, []

    def on_epoch_end(self, epoch, logs):
        if self.values[epoch] is not None:
            logs[self.name] = self.values[epoch]
        self.weights.append(state(self.network)["weights"])


def fit(net, epochs, *callbacks, **options):
    return net.fit(X, Y, epochs=epochs, callbacks=callbacks, verbose=False, **options)


def network(optimizer=None):
    return plain_network("numpy", optimizer=optimizer)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [1, -1])
def test_a_logged_key_reaches_history_csv_and_monitors(order, tmp_path):
    net, f1 = network(), Logging("val_f1", [0.2, 0.9, None, 0.5, 0.1, 1.0])
    callbacks = [
        f1,
        nn.EarlyStopping("val_f1", patience=2, restore_best_weights=True),
        nn.ModelCheckpoint(tmp_path / "best.mdnn", monitor="val_f1", save_best_only=True),
        nn.CSVLogger(tmp_path / "log.csv"),
    ]
    history = fit(net, 6, *callbacks[::order])
    np.testing.assert_equal(history["val_f1"], [0.2, 0.9, math.nan, 0.5, 0.1])
    assert [row["val_f1"] for row in table(tmp_path / "log.csv")] == [
        "0.2",
        "0.9",
        "",
        "0.5",
        "0.1",
    ]
    assert state(net)["weights"] == f1.weights[1]
    assert nn.load(tmp_path / "best.mdnn").epoch == 2


def test_a_name_that_nobody_logs_is_refused():
    with pytest.raises(nn.MinidnnError, match=r"'val_f2' is not logged.*val_f1"):
        fit(network(), 2, nn.EarlyStopping("val_f2"), Logging("val_f1", [1, 2]))
    with pytest.raises(nn.MinidnnError, match="mode must be one of"):
        nn.EarlyStopping(mode="highest")


@pytest.mark.parametrize(
    ("name", "mode", "best", "warns"),
    [
        ("val_auc", "auto", 3, False),
        ("val_mae", "auto", 1, False),
        ("val_negated_f1", "auto", 1, True),
        ("balanced_accuracy", "auto", 3, True),
        ("score", "max", 3, False),
        ("accuracy", "min", 1, False),
    ],
)
def test_modes(name, mode, best, warns):
    stopping = nn.EarlyStopping(name, mode=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(network(), 3, Logging(name, [2, 3, 1]), stopping)
    assert (stopping.best, len(caught)) == (best, warns)


def test_a_continued_run_keeps_its_best_file(tmp_path):
    path, net = tmp_path / "best.mdnn", network()

    def best_epoch_after(net, epochs, losses):
        best = nn.ModelCheckpoint(path, monitor="loss", save_best_only=True)
        fit(net, epochs, Logging("loss", losses), best)
        return nn.load(path).epoch

    assert best_epoch_after(net, 1, [5]) == 1
    net.save(tmp_path / "early.mdnn")
    assert best_epoch_after(net, 2, [5, 1, 3]) == 2
    assert best_epoch_after(nn.load(path), 1, [5, 1, 2]) == 2
    # This one was saved before the best was.
    assert best_epoch_after(nn.load(tmp_path / "early.mdnn"), 3, [5, 4, 4, 4]) == 2
    assert best_epoch_after(net, 1, [5, 1, 3, 0.5]) == 4
    assert best_epoch_after(network(), 1, [9]) == 1
    path.unlink()
    assert best_epoch_after(net, 1, [9] * 5) == 5


@pytest.mark.parametrize("name", ["best", "best{epoch}"])
def test_a_checkpoint_that_is_written_before_the_best_one_knows_it_too(name, tmp_path):
    def callbacks():
        best = nn.ModelCheckpoint(tmp_path / name, monitor="loss", save_best_only=True)
        return Logging("loss", [1, 2]), nn.ModelCheckpoint(tmp_path / "last"), best

    fit(network(), 1, *callbacks())
    fit(nn.load(tmp_path / "last"), 1, *callbacks())
    assert [nn.load(path).epoch for path in tmp_path.glob("best*")] == [1]


LOSSES = [3, 2, 2, 2, 2, 1, 1, 1, 1, 1]


def plateau(**options):
    return nn.ReduceLROnPlateau("loss", factor=0.5, patience=2, **options)


def test_a_plateau_lowers_the_rate_of_this_network_alone():
    optimizer = nn.SGD(1.0)
    net, other = network(optimizer), network(optimizer)
    history = fit(net, 10, Logging("loss", LOSSES), plateau(min_lr=0.2))
    assert history["lr"] == [1] * 4 + [0.5] * 4 + [0.25] * 2
    assert (net.optimizer.lr, other.optimizer.lr) == (0.2, 1)


@pytest.mark.parametrize("rate", [nn.CosineDecay(0.1, 10, 0.01), lambda step: 0.1 / (1 + step)])
def test_a_plateau_scales_a_schedule(rate):
    history = fit(network(nn.SGD(rate)), 10, Logging("loss", LOSSES), plateau())
    factors = [1] * 4 + [0.5] * 4 + [0.25] * 2
    assert history["lr"] == pytest.approx([rate(step) * factors[step] for step in range(10)])


def test_a_plateau_resumes_exactly_from_any_checkpoint(tmp_path):
    net, losses = network(nn.Adam(nn.CosineDecay(0.1, 10))), Logging("loss", LOSSES)
    rates = fit(net, 8, losses, nn.ModelCheckpoint(tmp_path / "{epoch}"), plateau())["lr"]
    for epoch in (3, 4):
        resumed = nn.load(tmp_path / str(epoch), "numpy")
        assert fit(resumed, 8 - epoch, losses, plateau())["lr"] == rates[epoch:]
        assert state(resumed) == state(net)


def test_a_log_without_rates_is_continued(tmp_path):
    path, net = tmp_path / "log.csv", network()
    fit(net, 1)
    path.write_text("epoch,loss,accuracy\n1,-2e-05,0.5\n")
    fit(net, 2, nn.CSVLogger(path))
    assert table(path)[0] == {"epoch": "1", "loss": "-2e-05", "accuracy": "0.5", "lr": ""}
    assert [row["lr"] for row in table(path)] == ["", "0.01", "0.01"]


@pytest.mark.parametrize("name", ["=1", " =2", "x;=1+1", 'x; "@a', "\t+1", "a\n-b", "-1;-1"])
def test_no_cell_is_a_formula_whatever_the_separator(name, tmp_path):
    fit(network(), 1, Logging(name, [name]), nn.CSVLogger(tmp_path / "log.csv"))
    for text in ((tmp_path / "log.csv").read_text(), csv_bytes([[name, name]]).decode()):
        for separator in ",;\t":
            cells = [c for row in csv.reader(text.splitlines(), delimiter=separator) for c in row]
            assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    ("schedule", "warns"),
    [
        (nn.CosineDecay(3e-3, 3), True),
        (nn.OneCycle(3e-3, 3), True),
        (nn.StepDecay(3e-3, 1), True),
        (nn.CosineDecay(3e-3, 1, final_lr=1e-3), True),
        (nn.CosineDecay(3e-3, 6, final_lr=1e-3), False),
        (nn.CosineDecay(3e-3, 10), False),
        (nn.StepDecay(3e-3, 1, gamma=0.9), False),
    ],
    ids=repr,
)
def test_a_schedule_that_ends_long_before_the_run_is_reported(schedule, warns):
    class Endless:
        def __iter__(self):
            return iter([(X[:1], Y[:1])] * 6)

    for data in ((X, Y), (Endless(),)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            network(nn.SGD(schedule)).fit(*data, epochs=2, batch_size=1, verbose=False)
        assert [warning.filename for warning in caught] == [__file__] * warns
        assert all("at step 12" in str(warning.message) for warning in caught)


def test_a_best_file_without_a_score_is_scored(tmp_path):
    path, net = tmp_path / "best.mdnn", network()
    fit(net, 1)
    net.save(path)
    score = net.evaluate(X, Y)["loss"]

    def best_epoch_after(name, value):
        best = nn.ModelCheckpoint(path, monitor=name, save_best_only=True)
        fit(net, 1, Logging(name, [value] * 9), best, validation_data=(X, Y))
        return nn.load(path).epoch

    assert best_epoch_after("val_loss", score + 1e-4) == 1
    assert best_epoch_after("val_loss", score - 1e-4) == 3
    nn.load(path).clone().save(path)
    with pytest.warns(UserWarning, match="holds no loss to beat"):
        assert best_epoch_after("loss", 9) == 4
