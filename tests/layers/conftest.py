import pytest

import minidnn as nn
from minidnn.backends import registry
from minidnn.backends.numpy import NumpyBackend
from minidnn.graph.layer import LAYERS
from minidnn.training.losses import LOSSES


@pytest.fixture(autouse=True)
def forget_registrations():
    tables = (registry._factories, registry._instances, LAYERS, LOSSES)
    known = [set(table) for table in tables]
    yield
    for table, names in zip(tables, known, strict=True):
        for name in set(table) - names - set(registry.BUILT_IN):
            del table[name]


@pytest.fixture
def other_backend(backend, request):
    """A backend to pin layers to: numpy, or for a numpy network another of those under test."""
    if backend != "numpy":
        return "numpy"
    if "avx" in (request.config.getoption("backends") or "avx"):
        return "avx"
    nn.register_backend("second", NumpyBackend)
    return "second"
