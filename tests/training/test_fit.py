"""What fit logs, and its streams, callbacks and progress bar."""

import csv
import re

import numpy as np
import pytest
from support.runs import AfterBatch, images, plain_network, random_network, state, steps

import minidnn as nn
from minidnn.data import Dataset

X, Y = images(10)
BATCHES = [(X[start : start + 4], Y[start : start + 4]) for start in (0, 4, 8)]


def cross_entropies(logits, labels):
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels]


def test_fit_learns(backend):
    net = plain_network(backend)
    history = net.fit(*images(200), epochs=5, validation_data=images(90, seed=1), verbose=False)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy", "lr"]
    assert all([type(value) for value in values] == [float] * 5 for values in history.values())
    assert history["loss"] == sorted(history["loss"], reverse=True)
    assert history["val_accuracy"][-1] > 0.6


@pytest.mark.parametrize("weights", [None, np.arange(10.0)])
def test_logs_are_means_over_samples_whatever_the_batches(backend, weights):
    net = plain_network(backend, optimizer=nn.SGD(0.0))
    logits = net.predict(X)
    loss = np.average(cross_entropies(logits, Y), weights=weights)
    expected = pytest.approx([loss, np.mean(logits.argmax(1) == Y)], rel=1e-5)
    history = net.fit(X, Y, batch_size=4, sample_weight=weights, verbose=False)
    assert [*history["loss"], *history["accuracy"]] == expected
    many = np.tile(X, (30, 1, 1, 1)), np.tile(Y, 30)
    tiled = None if weights is None else np.tile(weights, 30)
    assert list(net.evaluate(*many, sample_weight=tiled).values()) == expected


def test_validation_is_evaluate_at_the_end_of_the_epoch(backend):
    net = random_network(backend)
    history = net.fit(X, Y, validation_data=BATCHES[0], verbose=False)
    scores = net.evaluate(*BATCHES[0])
    assert {name: history[f"val_{name}"][0] for name in scores} == scores


def test_regression_logs_mae(backend):
    net = plain_network(backend)
    net.compile("sgd", "mse")
    history = net.fit(X, X[:, 0, :3, 0], validation_split=0.2, verbose=False)
    assert list(history) == ["loss", "mae", "val_loss", "val_mae", "lr"]


def test_no_epochs_change_nothing(backend):
    net = plain_network(backend)
    before = state(net)
    assert net.fit(Dataset(X, Y, "abc"), epochs=0) == {"loss": [], "accuracy": [], "lr": []}
    assert state(net) == before


def test_a_data_set_stands_for_x_and_y_and_names_the_classes(backend):
    net, expected, data = plain_network(backend), plain_network(backend), Dataset(X, Y, "abc")
    history = expected.fit(X, Y, validation_data=(X, Y), verbose=False)
    assert net.fit(data, validation_data=data, verbose=False) == history
    assert net.evaluate(data) == expected.evaluate(X, Y)
    assert net.class_names == ["a", "b", "c"]


class Repeating:
    """Has no length, and hands out one buffer again and again."""

    def __iter__(self):
        buffer = np.empty_like(X[:4])
        for x, y in BATCHES:
            buffer[: len(x)] = x
            yield buffer[: len(x)], y


@pytest.mark.parametrize("stream", [BATCHES, Repeating()])
def test_a_stream_equals_arrays_and_single_steps(backend, stream):
    net, on_arrays, by_steps = (random_network(backend) for _ in range(3))
    expected = on_arrays.fit(X, Y, epochs=2, batch_size=4, shuffle=False, verbose=False)
    history = net.fit(stream, epochs=2, validation_data=stream, verbose=False)
    for x, y in BATCHES * 2:
        by_steps.train_step(x, y)
    assert state(net) == state(on_arrays)
    assert state(net)["weights"] == state(by_steps)["weights"]
    assert history["loss"] == expected["loss"]
    assert history["val_loss"][1] == net.evaluate(stream)["loss"]
    assert net.evaluate(stream) == pytest.approx(net.evaluate(X, Y), rel=1e-5)


def test_a_generator_lasts_one_epoch(backend):
    net, generator = plain_network(backend), iter(BATCHES)
    with pytest.raises(nn.DataError, match="exhausted"):
        net.fit(generator, epochs=2, verbose=False)
    with pytest.raises(nn.DataError, match=r"validation_data.*exhausted"):
        net.fit(X, Y, epochs=2, validation_data=generator, verbose=False)
    assert steps(net) == 0
    net.fit(generator, verbose=False)
    with pytest.raises(nn.DataError, match="exhausted"):
        net.fit(generator, verbose=False)
    assert (net.epoch, steps(net)) == (1, 3)


@pytest.mark.parametrize("bad", [(X, Y + 1), (X[:, 1:], Y), X, (X, Y, -np.ones(10))])
def test_a_stream_keeps_its_completed_steps(backend, bad):
    net, expected = plain_network(backend), plain_network(backend)
    with pytest.raises(nn.MinidnnError, match="batch 3"):
        net.fit([*BATCHES, bad], verbose=False)
    expected.fit(BATCHES, verbose=False)
    assert state(net)["weights"] == state(expected)["weights"]


def test_stopping_takes_no_further_batch_from_a_stream(backend):
    generator = iter(BATCHES)
    plain_network(backend).fit(generator, callbacks=[AfterBatch(1)], verbose=False)
    assert len(list(generator)) == 2


class Diary(nn.Callback):
    def __init__(self):
        self.events = []

    def on_train_begin(self, logs):
        self.events.append("begin")

    def on_epoch_begin(self, epoch, logs):
        self.events.append(("epoch", epoch))

    def on_batch_end(self, batch, logs):
        self.events.append((batch, logs["loss"]))

    def on_epoch_end(self, epoch, logs):
        self.events.append(("end", epoch, logs["loss"]))

    def on_train_end(self, logs):
        self.events.append("end")


def test_callbacks_hear_of_each_batch_and_epoch(backend):
    net, twin, diary = plain_network(backend), plain_network(backend), Diary()
    expected = []
    for epoch in range(2):
        net.fit(BATCHES, callbacks=[diary], verbose=False)
        losses = [twin.train_step(x, y) for x, y in BATCHES]
        means = np.cumsum(np.multiply(losses, [4, 4, 2])) / [4, 8, 10]
        means = [pytest.approx(mean) for mean in means]
        expected += ["begin", ("epoch", epoch), *enumerate(means), ("end", epoch, means[2]), "end"]
    assert diary.events == expected


def test_a_callback_may_change_the_rate_and_freeze_layers(backend):
    net, kept = plain_network(backend), []

    def freeze(net):
        net.layers[0].trainable = False
        kept.append(state(net)["weights"])

    def halt(net):
        net.optimizer.lr = 0.0
        kept.append(state(net)["weights"])

    net.fit(BATCHES, callbacks=[AfterBatch(1, freeze), AfterBatch(2, halt)], verbose=False)
    assert kept[0][:2] == kept[1][:2]
    assert kept[0][2:] != kept[1][2:]
    assert state(net)["weights"] == kept[1]


class Scripted(nn.Callback):
    """Replaces the logged values, for the callbacks after it."""

    def __init__(self, name, values):
        self.name, self.values, self.weights = name, values, []

    def on_epoch_end(self, epoch, logs):
        logs[self.name] = self.values[epoch]
        self.weights.append(state(self.network)["weights"])


@pytest.mark.parametrize(
    ("monitor", "values"),
    [("loss", [5, 6, 3, 2.95, 4, 0, 0]), ("accuracy", [0.2, 0.1, 0.5, 0.55, np.nan, 1, 1])],
)
def test_early_stopping_restores_the_best_weights(backend, monitor, values):
    net, script = plain_network(backend), Scripted(monitor, values)
    stopping = nn.EarlyStopping(monitor, patience=2, min_delta=0.1, restore_best_weights=True)
    history = net.fit(X, Y, epochs=7, callbacks=[script, stopping], verbose=False)
    assert len(history["loss"]) == 5
    assert state(net)["weights"] == script.weights[2]
    assert len(net.fit(X, Y, epochs=2, verbose=False)["loss"]) == 2


def test_checkpoints(backend, tmp_path):
    script = Scripted("loss", [3, 1, 2])
    each = nn.ModelCheckpoint(tmp_path / "{epoch}.mdnn")
    best = nn.ModelCheckpoint(tmp_path / "best.mdnn", monitor="loss", save_best_only=True)
    plain_network(backend).fit(X, Y, epochs=3, callbacks=[script, each, best], verbose=False)
    saved = {path.stem: nn.load(path, backend) for path in tmp_path.iterdir()}
    assert {name: net.epoch for name, net in saved.items()} == {"1": 1, "2": 2, "3": 3, "best": 2}
    assert state(saved["best"])["weights"] == script.weights[1]


def test_the_csv_log_has_each_epoch_once(backend, tmp_path):
    path, net = tmp_path / "log.csv", plain_network(backend)
    path.write_text("from another run\n")

    def fit(net, epochs, **options):
        return net.fit(
            X, Y, epochs=epochs, callbacks=[nn.CSVLogger(path)], verbose=False, **options
        )

    losses = fit(net, 1)["loss"]
    net.save(tmp_path / "run.mdnn")
    fit(net, 2)
    losses += fit(nn.load(tmp_path / "run.mdnn", backend), 1)["loss"]
    with pytest.raises(nn.DataError, match="expected the columns"):
        fit(net, 1, validation_split=0.5)
    with path.open(newline="") as file:
        rows = [(row["epoch"], float(row["loss"])) for row in csv.DictReader(file)]
    assert rows == [("1", losses[0]), ("2", losses[1])]


def test_a_refused_fit_keeps_the_old_csv_log(backend, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("from another run\n")
    with pytest.raises(nn.MinidnnError, match="not logged"):
        plain_network(backend).fit(X, Y, callbacks=[nn.CSVLogger(path), nn.EarlyStopping()])
    assert path.read_text() == "from another run\n"


def test_the_progress_bar_shows_loss_accuracy_and_time_left(backend, capsys):
    net = plain_network(backend)
    history = net.fit(X, Y, epochs=2, batch_size=4, validation_split=0.2)
    printed = capsys.readouterr()
    del history["lr"]
    values = ", ".join(f"{name} {values[1]:.4g}" for name, values in history.items())
    assert re.search(rf"epoch 2/2 100%.* \d\d:\d\d left, {values}\s*$", printed.err)
    assert printed.out == ""
    net.fit(Repeating())
    assert re.search(r"epoch 3/3 batch 3, .*loss .*accuracy", capsys.readouterr().err)
    net.fit(X, Y, verbose=False)
    assert capsys.readouterr() == ("", "")
