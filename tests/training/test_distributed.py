"""Real MPI ranks on this machine, against one process."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import mpi_jobs, runs

import minidnn as nn

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
pytestmark = [pytest.mark.ci, pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")]
RANKS = 3
TIMEOUT = 300


def launch(job, backend, folder, ranks):
    """The exit status and the error output."""
    command = [MPIEXEC, "-n", str(ranks), sys.executable, "-m", "support.mpi_jobs"]
    with subprocess.Popen(
        [*command, job, backend, folder],
        env=runs.child_environment(),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            _, errors = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()  # The launcher takes its ranks with it.
    return process.returncode, errors


@pytest.fixture(scope="module")
def finished_jobs():
    return {}


@pytest.fixture
def job(backend, finished_jobs, tmp_path):
    """(folder, error output, each rank's results) of the one launch that these tests share."""
    if backend not in finished_jobs:
        finished_jobs[backend] = tmp_path, *launch("everything", backend, tmp_path, RANKS)
    folder, status, errors = finished_jobs[backend]
    assert status == 0, errors
    files = [folder / f"{rank}.pickle" for rank in range(RANKS)]
    return folder, errors, [pickle.loads(file.read_bytes()) for file in files]


def agreed(job, name):
    """Rank 0's result, after checking that the others have the same bits."""
    first, *others = (results[name] for results in job[2])
    for other in others:
        for key in first.keys() - {"weights", "whole"}:
            assert other[key] == first[key], key
    return first


@pytest.mark.parametrize("case", mpi_jobs.SHARED)
def test_ranks_agree_exactly_and_match_one_process(job, backend, case):
    found, expected = agreed(job, case.__name__), case(backend, None)
    for ours, theirs in zip(found["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-6)
    assert found["history"].keys() == expected["history"].keys()
    for name, values in expected["history"].items():
        assert found["history"][name] == pytest.approx(values, rel=1e-5, abs=1e-7)
    for field in ("seed", "draws", "step", "epoch", "batch"):
        assert getattr(found["state"]["cursor"], field) == getattr(
            expected["state"]["cursor"], field
        )
    for key in ("stopped", "step"):
        assert found.get(key) == expected.get(key)


def test_statistics_are_averaged_over_the_ranks_that_could_measure(job):
    parts = mpi_jobs.NORM_SAMPLES[1:5].reshape(2, 2)
    _, _, mean, variance = agreed(job, "batch_norm")["weights"]
    assert mean == pytest.approx(0.25 * parts.mean())
    assert variance == pytest.approx(0.75 + 0.25 * parts.var(axis=1, ddof=1).mean())


def test_a_job_resumes_bit_for_bit(job):
    result = agreed(job, "resumed")
    assert result["state"] == result["whole"]["state"]
    assert result["history"] == result["whole"]["history"]


def test_only_rank_0_prints_and_saves(job):
    folder, errors, _ = job
    assert sorted(path.name for path in folder.glob("from-*")) == ["from-0.csv", "from-0.mdnn"]
    assert errors.count("epoch 1/1   0%") == 1


def test_a_step_takes_one_all_reduce(job):
    for results in job[2]:
        one_step, three_steps = results["all_reduces"]
        assert three_steps - one_step == 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("count", "[23, 7, 1] on rank 0, [22, 7, 1] on rank 1"),
        ("content", "differ in the samples"),
        ("batch_size", "[23, 7, 1] on rank 0, [23, 5, 1] on rank 1"),
        ("epochs", "differ in epochs"),
        ("validation", "differ in the validation data"),
        ("label", "labels from 0 to 2"),
        ("folder", "missing"),
    ],
)
def test_what_one_rank_gets_wrong_is_refused_on_all(job, case, message):
    for results in job[2]:
        error, unchanged = results["refusals"][case]
        assert message in error
        assert unchanged


@pytest.mark.parametrize(("failure", "message"), [("exception", "ZeroDivisionError"), ("kill", "")])
def test_a_failed_rank_ends_the_job_and_leaves_a_checkpoint(tmp_path, failure, message):
    status, errors = launch(failure, "numpy", tmp_path, 2)
    assert status != 0
    assert message in errors
    assert nn.load(tmp_path / "checkpoint.mdnn", "numpy").epoch == 1


def test_streams_of_different_lengths_end_the_job(tmp_path):
    status, errors = launch("short_stream", "numpy", tmp_path, 2)
    assert status != 0
    assert "every rank needs the same stream" in errors
