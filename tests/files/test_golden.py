"""Files of each format must open, whole, in every release. Never remake one to make a test pass."""

import hashlib
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.model_files import GOLDEN

import minidnn as nn
from minidnn import arguments, serialization
from minidnn.model_file import classes, limits
from minidnn.serialization import container, values

PAGE = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text(encoding="utf-8")
# The start of each file's SHA-256, so that none can be replaced or dropped unnoticed.
DIGESTS = {
    "activations": "e3059ba54f4cf2c9",
    "classifier": "4429f200c218680b",
    "images": "442b3959ab13f705",
    "signals": "9cb5f32fa98300d5",
    "towers": "0d777f458fe26d76",
    "towers64": "2437ed9d0fde3c2b",
    "volumes": "40f5b7e6fe4b7505",
    # Format 2.
    "augmented": "f02389910713c153",
    "formulas": "41d3061ae2bd76b4",
    "sequences": "4f6f6d139d354d42",
}


def expected(name, group):
    with np.load(GOLDEN / f"{name}.npz") as arrays:
        return [arrays[key] for key in arrays if key.rstrip("0123456789") == group]


def bare(items):
    return items if len(items) > 1 else items[0]


def test_the_files_are_unchanged():
    paths = GOLDEN.glob("*.mdnn")
    assert {
        path.stem: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in paths
    } == DIGESTS | {"int8": "68993659250ec9e1"}


def test_an_int8_file_gives_the_same_bytes():
    net, (x,), (q,) = nn.load(GOLDEN / "int8.mdnn"), expected("int8", "x"), expected("int8", "q")
    assert_array_equal(net.quantize_input(x), q)
    assert_array_equal(net.predict_int8(q), *expected("int8", "output"))


@pytest.mark.parametrize("name", DIGESTS)
def test_outputs_and_the_next_step(name, backend):
    net = nn.load(GOLDEN / f"{name}.mdnn", "auto" if name.endswith("64") else backend)
    x, y = bare(expected(name, "x")), bare(expected(name, "y"))
    outputs = net.predict(x)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    for found, output in zip(outputs, expected(name, "output"), strict=True):
        assert found.dtype == output.dtype
        assert_allclose(found, output, rtol=1e-4, atol=1e-5)

    start = net.get_weights()
    history = net.fit(x, y, batch_size=int(*expected(name, "batch_size")), verbose=False)
    assert net.epoch == 2
    assert_allclose(history["loss"], *expected(name, "loss"), rtol=1e-4)
    arrays = start, expected(name, "before"), net.get_weights(), expected(name, "after")
    for loaded, before, found, after in zip(*arrays, strict=True):
        assert_array_equal(loaded, before)
        assert np.linalg.norm(found - after) <= 1e-3 * np.linalg.norm(after - before)


def assert_holds(found, stored):
    """A later release may add keys, but loses and changes nothing."""
    assert type(found) is type(stored)
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(found[key], stored[key])
    elif isinstance(stored, list | tuple):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert_array_equal(found, stored, strict=True)


@pytest.mark.parametrize("name", DIGESTS)
def test_nothing_is_lost_by_loading_and_saving(name, tmp_path):
    nn.load(GOLDEN / f"{name}.mdnn", "numpy").save(tmp_path / "again")
    assert_holds(*map(serialization.read, (tmp_path / "again", GOLDEN / f"{name}.mdnn")))


def types_in(value):
    if isinstance(value, dict):
        return {*([value["type"]] if "config" in value else []), *types_in(list(value.values()))}
    return set().union(*map(types_in, value)) if isinstance(value, list | tuple) else set()


@pytest.mark.slow  # So it is due before a release, and not with each new layer.
def test_every_built_in_class_is_in_a_file():
    stored = types_in([serialization.read(GOLDEN / f"{name}.mdnn") for name in DIGESTS])
    needed = set()
    for family in (classes.LAYER, classes.LOSS, classes.OPTIMIZER, classes.SCHEDULE):
        registered = family.registry.items()
        needed |= {name for name, cls in registered if cls.__module__.startswith("minidnn.")}
    assert needed == stored


@pytest.fixture(scope="module")
def read_as_documented():
    code = next(
        code for code in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "def read" in code
    )
    assert "minidnn" not in code
    namespace = {}
    exec(code, namespace)
    return namespace["read"]


@pytest.mark.parametrize("name", DIGESTS)
def test_the_documented_reader_reads_each_file(name, read_as_documented):
    path = GOLDEN / f"{name}.mdnn"
    document = read_as_documented(path)
    assert_holds(document, serialization.read(path))
    weights = [array for layer in document["layers"] for array in layer["weights"]]
    assert_holds(weights, expected(name, "before"))
    for record in (document, document["layers"][0], document["training"], document["cursor"]):
        assert [key for key in record if f"`{key}`" not in PAGE] == []


def test_the_page_states_each_limit():
    for module in (container, values, limits):
        for name, limit in vars(module).items():
            if name.startswith("MAX_"):
                assert f"| {limit:,} |" in PAGE, name
    assert f"| {arguments.MAX_ELEMENTS:,} |" in PAGE
