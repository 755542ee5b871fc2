"""Seeded fuzzing: a changed file either loads and works, or raises ModelFileError.

The golden files are changed in their values, their graphs or their bytes, and get a right
checksum again so that the change reaches the loader.
"""

import contextlib
import copy
import math
import random
from collections import Counter

import numpy as np
import pytest
from support.model_files import GOLDEN, forged, sealed

import minidnn as nn
from minidnn import serialization
from minidnn.serialization import values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [-(2**63), -1, 0, 1, 2, 3, 4, 5, 7, 255, 2**16, 2**28, 2**31, 2**63 - 1, 2**64 - 1]
FLOATS = [0.0, -0.5, 0.5, 1.0, 5e-324, 1e-30, 1e38, 1e308, math.inf, math.nan]
OTHERS = [
    *(None, True, False, "", "same", "valid", "numpy", "auto", "\udcff", b"", [], (), {}, [[]]),
    *(np.zeros(0), np.zeros((3, 0)), np.ones((2, 3), bool), np.array(2), np.arange(2), np.int8(2)),
]
# Larger networks are loaded but not run.
RUNNABLE_ELEMENTS = 1 << 16


def slots(value):
    """Every (container, key) below `value`. Tuples become lists, so that they can be changed."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], tuple):
            value[key] = list(value[key])
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def similar(rng, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([max(value - 1, -1), min(value, 2**62) + 1, rng.choice(INTEGERS)])
    if isinstance(value, float):
        return rng.choice(FLOATS)
    if isinstance(value, np.ndarray):
        filled = np.full_like(value, rng.choice(FLOATS))
        return rng.choice([filled, value.T, value[None], value.astype(np.float16)])
    return copy.deepcopy(rng.choice(OTHERS))


def change_a_value(rng, root):
    found = list(slots(root))
    if not found:
        return
    parent, key = rng.choice(found)
    action = rng.random()
    if action < 0.6:
        parent[key] = similar(rng, parent[key])
    elif action < 0.75:
        parent[key] = copy.deepcopy(rng.choice(INTEGERS + FLOATS + OTHERS))
    elif action < 0.85:
        other, other_key = rng.choice(found)
        parent[key] = copy.deepcopy(other[other_key])
    elif action < 0.95 or isinstance(parent, dict):
        del parent[key]
    else:
        parent.insert(key, copy.deepcopy(parent[key]))


def change_the_graph(rng, document, documents):
    layer, use = rng.choice(document["layers"]), rng.choice(document["uses"])
    donor = copy.deepcopy(rng.choice(rng.choice(documents)["layers"]))
    action = rng.randrange(4)
    if action == 0:
        layer["type"] = donor["type"]
    elif action == 1:
        layer.update(donor, name=layer["name"])
    elif action == 2:
        use[0] = rng.choice(document["uses"])[0]
    else:
        use[1] = [*rng.choice([[], use[1]]), rng.randrange(len(document["uses"]))]


def changed_bytes(rng, document):
    structure, arrays = values.encode(document)
    structure, start = bytearray(structure), rng.randrange(len(structure))
    structure[start : start + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return sealed(bytes(structure), b"".join(arrays))


def changed_file(rng, documents):
    document, kind = copy.deepcopy(rng.choice(documents)), rng.random()
    if kind < 0.15:
        return changed_bytes(rng, document)
    configs = [layer["config"] for layer in document["layers"] if layer["config"]]
    parts = [document, document["training"], document["cursor"], document["inputs"]]
    parts = [part for part in parts if part is not None]  # An int8 network is not compiled.
    for _ in range(rng.choice([1, 1, 2, 3])):
        if kind < 0.35:
            change_the_graph(rng, document, documents)
        else:
            change_a_value(rng, rng.choice(configs if kind < 0.65 else parts))
    return forged(document)


def listed(value):
    return value if isinstance(value, list) else [value]


def use(net, path):
    """Predict, train and save, as far as the network's size allows."""
    net.save(path)
    tensors = [*listed(net.input), *(layer.output for layer in net.layers)]
    if max(math.prod(tensor.shape) for tensor in tensors) > RUNNABLE_ELEMENTS:
        return "loaded"
    x = [np.ones((2, *shape)) for shape in listed(net.input_shape)]
    outputs = listed(net.predict(x))
    assert [output.shape[1:] for output in outputs] == listed(net.output_shape)
    if net.optimizer:
        y = [np.full(output.shape, 1 / output.shape[-1]) for output in outputs]
        with contextlib.suppress(nn.MinidnnError):  # Such as divergence, from huge weights.
            net.train_step(x, y)
    return "ran"


@pytest.mark.ci
@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 5200), marks=pytest.mark.slow)], ids=len
)
def test_a_changed_file_works_or_is_refused(seeds, backend, tmp_path):
    documents = [serialization.read(path) for path in sorted(GOLDEN.glob("*.mdnn"))]
    documents = [document for document in documents if document["dtype"] == "float32"]
    path, outcomes = tmp_path / "model.mdnn", Counter()
    for seed in seeds:
        with np.errstate(all="ignore"):
            path.write_bytes(changed_file(random.Random(f"{backend} {seed}"), documents))
        try:
            try:
                net = nn.load(path, backend)
            except nn.ModelFileError:
                outcomes["refused"] += 1
            else:
                outcomes[use(net, path)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    print(outcomes)
    assert min(outcomes["ran"], outcomes["refused"]) > len(seeds) / 20
