"""What commit b50ae5a stored opens in every release, and does what it did then."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import released

import minidnn as nn

FOLDER = Path(__file__).parent / "released"
# Plain values only: each of minidnn's objects is a pickle of its own inside it.
INDEX = pickle.loads((FOLDER / "index.pickle").read_bytes())
NETWORKS, OBJECTS = INDEX["networks"], INDEX["objects"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_matches(found, recorded):
    """Within float32 rounding, which differs between CPUs. A later release may add keys."""
    if isinstance(recorded, dict):
        for key in recorded:
            compare = assert_same_changes if key == "changes" else assert_matches
            compare(found[key], recorded[key])
    elif isinstance(recorded, list | tuple):
        for pair in zip(found, recorded, strict=True):
            assert_matches(*pair)
    elif isinstance(recorded, np.ndarray):
        assert (found.shape, found.dtype) == (recorded.shape, recorded.dtype)
        assert_allclose(found, recorded, rtol=1e-4, atol=1e-5)
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=1e-4)
    else:
        assert found == recorded


def assert_same_changes(found, recorded):
    """How training moved each weight array. A frozen one must not move at all."""
    for ours, theirs in zip(found, recorded, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_pickled_network_predicts_and_resumes(name):
    net = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert_matches(released.use_network(net), NETWORKS[name])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_model_file_predicts_and_resumes(name):
    _, backend, *_ = NETWORKS[name]["kind"]
    assert_matches(released.use_network(nn.load(FOLDER / f"{name}.mdnn", backend)), NETWORKS[name])


def check(use):
    cases = {name: case for name, case in OBJECTS.items() if case[1] == use}
    for name, (stored, _, arguments, recorded) in cases.items():
        print(name)  # The last one printed is the one that failed.
        assert_matches(getattr(released, use)(pickle.loads(stored), *arguments), recorded)


@pytest.mark.parametrize("use", sorted({use for _, use, *_ in OBJECTS.values()} - {"use_module"}))
def test_other_pickles(use):
    check(use)


@pytest.mark.ci
def test_pickled_torch_modules():
    pytest.importorskip("torch")
    check("use_module")


def test_the_command_line_resumes_a_checkpoint(tmp_path):
    for name in ("data.npz", "run.mdnn"):
        shutil.copy(FOLDER / name, tmp_path)
    assert_matches(released.use_checkpoint(), INDEX["checkpoint"])
