"""Memory stays bounded, is given back, and running out of it is an ordinary error."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from support.runs import images, plain_network, run_python

import minidnn as nn
from minidnn.runtime.engine import Engine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRELUDE = """
    import gc, resource, sys
    import numpy as np
    import minidnn as nn
    from support.runs import *

    backend = sys.argv[1]

    def megabytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024
"""


@linux_only
def test_requests_too_large_for_memory_raise_and_change_nothing(backend):
    code = """
    x, y = images(2)
    small = plain_network(backend)
    loss = small.evaluate(x, y)
    layers = [nn.Upsample2D(1024), nn.Conv2D(3, 1), nn.Tanh(), nn.GlobalAvgPool2D()]
    wide = nn.Sequential(layers, (7, 7, 2), backend)
    wide.compile("adam", "softmax_cross_entropy")
    before = state(wide)
    endless = np.broadcast_to(x[0], (10**13, 7, 7, 2))
    large = nn.Sequential([nn.Dense(1 << 13)], (1 << 10,), backend)

    limit = int(megabytes("VmSize") + 24) << 20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    requests = {
        "build": lambda: nn.Sequential([nn.Dense(1 << 14)], (1 << 14,), backend),
        "result": lambda: wide.predict(endless),
        "workspace": lambda: wide.predict(x),
        "input": lambda: wide.forward(endless),
        "forward": lambda: wide.forward(x, training=True),
        "evaluate": lambda: wide.evaluate(x, y),
        "train_step": lambda: wide.train_step(x, y),
        "fit": lambda: wide.fit(x, y, verbose=False),
        "to": lambda: large.to("numpy"),
        "clone": large.clone,
        "get_weights": large.get_weights,
    }
    for name, request in requests.items():
        try:
            request()
        except nn.MinidnnError as error:
            assert isinstance(error, MemoryError) and "memory" in str(error), (name, error)
        else:
            raise AssertionError(name)
        assert state(wide) == before, name
    assert small.evaluate(x, y) == loss
    """
    run_python(PRELUDE + code, backend)


@linux_only
@pytest.mark.parametrize("sizes", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_is_flat_over_many_batch_sizes(backend, sizes):
    code = """
    sizes = int(sys.argv[2])
    x, y = np.ones((sizes + 20, 64), np.float32), np.ones((sizes + 20, 256), np.float32)
    net = nn.Sequential([nn.Dense(256), nn.Tanh()], (64,), backend)
    net.compile("sgd", "mse")

    def use(size):
        net.predict(x[:size]), net.train_step(x[:size], y[:size])
        net.backward(net.forward(x[:size]))

    for size in range(sizes + 20, sizes, -1):
        use(size)
    start, objects = megabytes("VmRSS"), sys.getallocatedblocks()
    for size in range(sizes, 0, -1):
        use(size)
    gc.collect()
    assert megabytes("VmRSS") - start < 5, megabytes("VmRSS") - start
    assert sys.getallocatedblocks() - objects < 20 * sizes, sys.getallocatedblocks() - objects
    """
    run_python(PRELUDE + code, backend, sizes, timeout=1800)


@linux_only
@pytest.mark.slow
def test_memory_is_flat_over_100_000_steps(backend):
    code = """
    x, y = np.ones((1000, 2)), np.ones(1000)
    net = nn.Sequential([nn.Dense(1)], (2,), backend)
    net.compile("sgd", "mse")

    def train(thousands):
        net.fit(x, y, epochs=thousands, batch_size=1, verbose=False)
        for _ in range(1000 * thousands):
            net.train_step(x[:1], y[:1])

    train(2)
    start = megabytes("VmRSS")
    train(50)
    assert megabytes("VmRSS") - start < 1, megabytes("VmRSS") - start
    """
    run_python(PRELUDE + code, backend, timeout=1800)


def test_a_dropped_network_frees_its_workspaces_at_once(backend, monkeypatch):
    runners, compile_program = [], Engine.compile

    def remember(engine, program):
        runner = compile_program(engine, program)
        runners.append(weakref.ref(runner))
        return runner

    monkeypatch.setattr(Engine, "compile", remember)
    x, y = images()
    gc.disable()
    try:
        net = plain_network(backend)
        layer, stopping = net.layers[0], nn.EarlyStopping()
        net.fit(x, y, validation_split=0.2, callbacks=[stopping], verbose=False)
        net.train_step(x, y), net.predict(x), net.forward(x)
        del net, stopping
        assert [runner() for runner in runners] == [None] * 5
    finally:
        gc.enable()
    assert len(layer.get_weights()) == 2


@pytest.mark.parametrize("dtype", ["uint8", ">f8"])
def test_a_data_set_is_never_copied_whole(backend, tmp_path, dtype):
    shape = (8000, 1000)
    np.memmap(tmp_path / "x", dtype, "w+", shape=shape).flush()
    x, y = np.memmap(tmp_path / "x", dtype, "r", shape=shape)[::-1], np.zeros(8000, np.uint8)
    net = nn.Sequential([nn.Dense(2)], (1000,), backend)
    net.compile("sgd", "softmax_cross_entropy")
    tracemalloc.start()
    try:
        net.fit(x, y, batch_size=200, validation_split=0.5, verbose=False)
        net.evaluate(x, y), net.predict(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.75 * x.size  # Less than a copy at one byte a value.
