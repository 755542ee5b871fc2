"""A run that was cut in two equals the uninterrupted one, bit for bit."""

import copy
import pickle

import numpy as np
import pytest
from support.runs import AfterBatch, images, plain_network, random_network, state, steps

import minidnn as nn
from minidnn.backends.numpy import NumpyBackend

X, Y = images(25)
# 20 samples train, in 4 batches an epoch. The last has 2.
OPTIONS = {"batch_size": 6, "validation_split": 0.2, "verbose": False}


def through_file(net, folder):
    net.save(folder / "run.mdnn")
    return nn.load(folder / "run.mdnn", net.backend)


CARRIERS = {
    "itself": lambda net, _: net,
    "file": through_file,
    "pickle": lambda net, _: pickle.loads(pickle.dumps(net)),
    "copy": lambda net, _: copy.copy(net),
    "deepcopy": lambda net, _: copy.deepcopy(net),
}


def joined(first, second):
    return {name: first[name] + second[name] for name in first}


@pytest.mark.parametrize(
    ("carrier", "step"), [*(("file", step) for step in (1, 3, 4, 5)), *((c, 6) for c in CARRIERS)]
)
def test_a_stopped_run_continues_exactly(backend, tmp_path, carrier, step):
    whole = random_network(backend)
    expected = whole.fit(X, Y, epochs=3, **OPTIONS)

    net = random_network(backend)
    first = net.fit(X, Y, epochs=3, callbacks=[AfterBatch(step)], **OPTIONS)
    assert (steps(net), net.epoch) == (step, step // 4)
    net = CARRIERS[carrier](net, tmp_path)
    second = net.fit(X, Y, epochs=3 - net.epoch, **OPTIONS)
    assert state(net) == state(whole)
    assert joined(first, second) == expected


@pytest.mark.parametrize("step", [2, 4])
def test_a_file_saved_by_a_batch_callback_continues_exactly(backend, tmp_path, step):
    whole, path = random_network(backend), tmp_path / "run.mdnn"
    saver = AfterBatch(step, lambda net: net.save(path))
    expected = whole.fit(X, Y, epochs=2, callbacks=[saver], **OPTIONS)
    net = nn.load(path, backend)
    assert net.fit(X, Y, epochs=2, **OPTIONS) == expected
    assert state(net) == state(whole)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "adamax", "adagrad", "rmsprop"])
def test_two_calls_of_one_epoch_equal_one_of_two(backend, tmp_path, name):
    optimizer = nn.SGD(0.1, 0.9) if name == "sgd" else name
    whole, net = (plain_network(backend, optimizer=optimizer) for _ in range(2))
    expected = whole.fit(X, Y, epochs=2, **OPTIONS)
    first = net.fit(X, Y, **OPTIONS)
    net = through_file(net, tmp_path)
    assert joined(first, net.fit(X, Y, **OPTIONS)) == expected
    assert state(net) == state(whole)


def test_looking_at_a_network_does_not_change_its_run(backend, tmp_path, capsys):
    def look(net):
        net.predict(X), net.evaluate(X, Y), net.backward(net.forward(X))
        net.summary(), net.profile(X[:2], Y[:2]), net.clone()

    whole, net = random_network(backend), random_network(backend)
    expected = whole.fit(X, Y, epochs=2, **OPTIONS)
    assert net.fit(X, Y, epochs=2, callbacks=[AfterBatch(2, look)], **OPTIONS) == expected
    assert state(net) == state(whole)


def test_to_moves_the_optimizer_state(backend):
    whole, net = random_network(backend), random_network(backend)
    whole.fit(X, Y, epochs=2, **OPTIONS)
    net.fit(X, Y, callbacks=[AfterBatch(3)], **OPTIONS)
    before = state(net)
    assert net.to("numpy") is net
    assert (net.backend, state(net)) == ("numpy", before)
    net.to(backend).fit(X, Y, epochs=2, **OPTIONS)
    assert state(net) == state(whole)


def test_another_batch_size_starts_the_epoch_again(backend):
    net = plain_network(backend)
    net.fit(X, Y, batch_size=5, callbacks=[AfterBatch(2)], verbose=False)
    net.fit(X, Y, batch_size=10, verbose=False)
    assert (net.epoch, steps(net)) == (1, 2 + 3)


def test_compile_restarts_the_optimizer_and_the_schedule(backend):
    def optimizer():
        return nn.Adam(nn.StepDecay(0.1, 2))

    net, fresh = plain_network(backend, optimizer=optimizer()), plain_network(backend)
    net.fit(X, Y, **OPTIONS)
    fresh.set_weights(net.get_weights())
    for each in (net, fresh):
        each.compile(optimizer(), "softmax_cross_entropy")
        each.train_step(X, Y)
    assert state(net)["weights"] == state(fresh)["weights"]


def test_every_epoch_sees_each_training_sample_once_in_a_new_order():
    seen = []

    class Recorder(nn.CustomLayer):
        def output_shape(self, shape):
            return shape

        def forward(self, x):
            seen.extend(x[:, 0].astype(int))
            return x, None

    net = nn.Sequential([Recorder(), nn.Dense(1)], (1,), "numpy")
    net.compile(nn.SGD(0.0), "mse")
    for _ in range(2):
        net.fit(np.arange(25)[:, None], np.zeros(25), **OPTIONS)
    first, first_held, second, second_held = np.split(np.array(seen), [20, 25, 45])
    assert sorted([*first, *first_held]) == list(range(25))
    assert list(first_held) == list(second_held)
    assert sorted(first) == sorted(second)
    assert list(first) != list(second)


class Deferred(NumpyBackend):
    """Says that it is asynchronous, so that training reads its sums seldom."""

    asynchronous = True


def test_a_backend_that_is_seldom_waited_for_gives_the_same_run():
    whole, net = random_network("numpy"), random_network(Deferred())
    assert net.fit(X, Y, epochs=2, **OPTIONS) == whole.fit(X, Y, epochs=2, **OPTIONS)
    assert state(net) == state(whole)


def test_a_backend_that_is_seldom_waited_for_reports_the_step_that_diverged():
    x = np.ones((9, 1))
    x[4] = 1e30
    net = nn.Sequential([nn.Dense(1)], (1,), Deferred())
    net.compile(nn.SGD(0.1), "mse")
    with pytest.raises(nn.DivergenceError) as caught:
        net.fit(x, np.ones(9), batch_size=1, shuffle=False, verbose=False)
    assert (caught.value.step, steps(net)) == (5, 4)
