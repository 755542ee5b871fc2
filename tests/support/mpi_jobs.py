"""What the ranks of the MPI tests run: python -m support.mpi_jobs JOB BACKEND FOLDER.

Each of `SHARED` also runs without a communicator, which gives the expected values.
"""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import minidnn as nn
from support import runs
from support.runs import AfterBatch, images, plain_network, random_network


def outcome(net, history=None, **more):
    return {"state": runs.state(net), "weights": net.get_weights(), "history": history, **more}


def rank_of(comm):
    return comm.Get_rank() if comm else 0


def fitted(net, *data, **options):
    options = {"epochs": 2, "batch_size": 7, "verbose": False, **options}
    return outcome(net, net.fit(*data, **options))


def uneven_batches(backend, comm):
    """Batches of 7, and a last one of 1, which leaves ranks empty. So does the validation."""
    net = random_network(backend, batch_norm=False)
    return fitted(net, *images(15), validation_data=images(2, seed=1), comm=comm)


def different_starts(backend, comm):
    """Only rank 0 has the network's seed, optimizer state and place in the epoch."""
    x, y = images()
    net = random_network(backend, seed=5 + rank_of(comm), batch_norm=False)
    if rank_of(comm) == 0:
        fitted(net, x, y, validation_split=0.25, callbacks=[AfterBatch(4)])
    return fitted(net, x, y, validation_split=0.25, comm=comm)


def weighted(backend, comm):
    x, y = images(14)
    weights = np.random.default_rng(1).uniform(0, 3, 14) * (np.arange(14) % 7 > 2)
    net = plain_network(backend, optimizer=nn.SGD(0.1, 0.9, clip_norm=0.5))
    options = {"sample_weight": weights, "class_weight": {0: 4.0}, "shuffle": False}
    return fitted(net, x, y, **options, comm=comm)


def stream(backend, comm):
    x, y = images(10)
    batches = [(x[:5], y[:5]), (x[5:6], y[5:6]), (x[6:], y[6:], [1, 2, 0, 4])]
    net = plain_network(backend, optimizer=nn.SGD(0.1))
    return fitted(net, batches, validation_data=batches, comm=comm)


def two_heads(backend, comm):
    """One has ignored pixels, and a layer is frozen."""
    x, y = images(9)
    image = nn.Input((7, 7, 2))
    features = nn.Tanh()(nn.Conv2D(3, 3, name="frozen")(image))
    heads = [nn.Conv2D(2, 1)(features), nn.Dense(1)(nn.Flatten()(features))]
    net = nn.Graph(image, heads, backend)
    net.get_layer("frozen").trainable = False
    losses = [nn.SoftmaxCrossEntropy(ignore_index=2), "mse"]
    net.compile(nn.SGD(0.02), losses, loss_weights=[1, 0.5])
    pixels = np.random.default_rng(0).integers(0, 3, (9, 5, 5))
    return fitted(net, x, [pixels, y], comm=comm)


def mean_score(outputs, targets):
    return outputs[np.arange(len(targets)), targets].mean()


def with_metrics(backend, comm):
    """Stopped within an epoch and continued, while the rate falls. Some ranks are left empty."""
    net = plain_network(backend, optimizer=nn.SGD(0.1))
    net.metrics = ["f1", "auc", "mae", mean_score]
    plateau = nn.ReduceLROnPlateau("lr", patience=1, factor=0.5)
    options = {"validation_data": images(5, seed=1), "epochs": 3, "comm": comm}
    fitted(net, *images(15), callbacks=[AfterBatch(1)], **options)
    return fitted(net, *images(15), callbacks=[plateau], **options)


def stopped_by_last_rank(backend, comm):
    stops = comm is None or comm.Get_rank() == comm.Get_size() - 1
    net = plain_network(backend, optimizer=nn.SGD(0.1))
    result = fitted(net, *images(), callbacks=[AfterBatch(6)] if stops else [], comm=comm)
    return {**result, "stopped": net.stop_training}


def stopped_by_signal_on_last_batch(backend, comm):
    net = plain_network(backend, optimizer=nn.SGD(0.1))
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(net, "stop_training", True))
    send = AfterBatch(4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    stops = comm is None or comm.Get_rank() == 1
    try:
        result = fitted(net, *images(), callbacks=[send] if stops else [], comm=comm)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return {**result, "stopped": net.stop_training}


def divergence(backend, comm):
    """Only one sample, on one rank, overflows. Training goes on afterwards."""
    x, y = np.ones((9, 2)), np.ones(9)
    x[5] = 1e30
    net = nn.Sequential([nn.Dense(1)], (2,), backend)
    net.compile(nn.SGD(0.1), "mse")
    try:
        fitted(net, x, y, batch_size=3, shuffle=False, comm=comm)
    except nn.DivergenceError as error:
        return {**fitted(net, x[:3], y[:3], epochs=1, comm=comm), "step": error.step}


SHARED = [
    uneven_batches,
    different_starts,
    weighted,
    stream,
    two_heads,
    with_metrics,
    stopped_by_last_rank,
    stopped_by_signal_on_last_batch,
    divergence,
]
NORM_SAMPLES = np.array([[1.0], [2.0], [4.0], [8.0], [14.0], [3.0]])


def batch_norm(backend, comm, folder):
    """Three ranks get 1, 2 and 2 samples, and then 0, 0 and 1."""
    net = nn.Sequential([nn.BatchNorm(momentum=0.25)], (1,), backend)
    net.compile(nn.SGD(0.1), "mse")
    options = {"epochs": 1, "batch_size": 5, "shuffle": False}
    return fitted(net, NORM_SAMPLES, NORM_SAMPLES, **options, comm=comm)


def resumed(backend, comm, folder):
    x, y = images(16)
    whole = fitted(random_network(backend), x, y, comm=comm)
    net, path = random_network(backend, seed=comm.Get_rank()), folder / "resumed.mdnn"
    fitted(net, x, y, callbacks=[AfterBatch(2)], comm=comm)
    net.save(path.with_suffix(f".{comm.Get_rank()}"))
    loaded = nn.load(path.with_suffix(f".{comm.Get_rank()}"), backend)
    return {**fitted(loaded, x, y, comm=comm), "whole": whole}


def printed_and_saved(backend, comm, folder):
    name = folder / f"from-{comm.Get_rank()}"
    callbacks = [nn.ModelCheckpoint(f"{name}.mdnn"), nn.CSVLogger(f"{name}.csv")]
    net = plain_network(backend)
    return fitted(net, *images(7), epochs=1, callbacks=callbacks, verbose=True, comm=comm)


def all_reduces(backend, comm, folder):
    class Counting(type(comm)):
        calls = 0

        def Allreduce(self, *arguments):
            self.calls += 1
            super().Allreduce(*arguments)

    counts = []
    for count in (4, 12):
        counting = Counting(comm)
        fitted(random_network(backend), *images(count), epochs=1, batch_size=4, comm=counting)
        counts.append(counting.calls)
    return counts


def refusals(backend, comm, folder):
    """In each case rank 1 alone differs."""
    (x, y), odd = images(), comm.Get_rank() == 1
    differences = {
        "count": {"x": x[1:], "y": y[1:]},
        "content": {"x": x + 1},
        "batch_size": {"batch_size": 5},
        "epochs": {"epochs": 3},
        "validation": {"validation_data": (x, y)},
        "label": {"y": y + 1},
    }
    errors = {}
    for name, difference in differences.items():
        net = plain_network(backend, seed=comm.Get_rank())
        before = runs.state(net)
        try:
            fitted(net, **{"x": x, "y": y, **(difference if odd else {})}, comm=comm)
        except nn.DataError as error:
            errors[name] = str(error), runs.state(net) == before
    try:
        checkpoint = nn.ModelCheckpoint(folder / "missing" / "model.mdnn")
        fitted(net, x, y, callbacks=[checkpoint], comm=comm)
    except nn.MinidnnError as error:
        errors["folder"] = str(error), runs.steps(net) == 0
    return errors


def everything(backend, comm, folder):
    results = {job.__name__: job(backend, comm) for job in SHARED}
    for job in (batch_norm, resumed, printed_and_saved, all_reduces, refusals):
        results[job.__name__] = job(backend, comm, folder)
    (folder / f"{comm.Get_rank()}.pickle").write_bytes(pickle.dumps(results))


def _fail_in_second_epoch(backend, comm, folder, failure):
    callbacks = [nn.ModelCheckpoint(folder / "checkpoint.mdnn")]
    callbacks += [AfterBatch(6, failure)] if comm.Get_rank() == 1 else []
    fitted(plain_network(backend), *images(), callbacks=callbacks, comm=comm)


def exception(backend, comm, folder):
    _fail_in_second_epoch(backend, comm, folder, lambda _: 1 / 0)


def kill(backend, comm, folder):
    _fail_in_second_epoch(backend, comm, folder, lambda _: os.kill(os.getpid(), signal.SIGKILL))


def short_stream(backend, comm, folder):
    batches = (images(4) for _ in range(3 - comm.Get_rank()))
    fitted(plain_network(backend), batches, epochs=1, comm=comm)


if __name__ == "__main__":
    from mpi4py import MPI

    globals()[sys.argv[1]](sys.argv[2], MPI.COMM_WORLD, Path(sys.argv[3]))
