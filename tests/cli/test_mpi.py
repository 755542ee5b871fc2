import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidnn as nn

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
pytestmark = [pytest.mark.ci, pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")]

RUN = ("train", "data.npz", "--epochs", "3", "--batch-size", "13", "--mpi")
# The command, after a statement that only one rank runs.
SCRIPT = """
import os, signal, sys
from unittest import mock
from mpi4py import MPI
from minidnn.cli import main
from minidnn.training.trainer import Trainer

def signal_at(at, number, step=Trainer.step):
    def signalling(self, *arguments):
        if self.engine.cursor.step == at:
            os.kill(os.getpid(), number)
        return step(self, *arguments)
    Trainer.step = signalling

def fail_in(target):
    mock.patch(target, side_effect=MemoryError("no room")).start()

if MPI.COMM_WORLD.Get_rank() == 0:
    {}
else:
    {}
sys.exit(main(sys.argv[1:]))
"""


def job(*words, rank_0="pass", rank_1="pass"):
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", SCRIPT.format(rank_0, rank_1), *words]
    environment = {**os.environ, "MPIEXEC_TIMEOUT": "100", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert "TIMED OUT" not in done.stdout + done.stderr  # A hang is no way to fail.
    return done


def test_two_ranks_equal_one_process_and_rank_0_alone_speaks(cli, data):
    words = (*RUN[:-1], "--model", "lenet", "--size", "12", "--lr", "1e-3")
    alone = cli.json(*words, "--out", "alone")
    done = job(*words, "--mpi", "--json")
    assert done.returncode == 0, done.stderr
    losses = json.loads(done.stdout)["history"]["loss"]
    np.testing.assert_allclose(losses, alone["history"]["loss"], rtol=1e-4)
    assert done.stderr.count("Training lenet") == done.stderr.count("2 MPI ranks") == 1
    assert "launcher" not in done.stderr
    assert sorted(os.listdir()) == ["alone", "data.npz", "model.mdnn"]


def test_another_mpis_launcher_is_noticed(cli, data):
    command = [sys.executable, "-m", "minidnn", *RUN]
    # Each MPI ignores the other's variable.
    is_mpich = "HYDRA" in subprocess.check_output([MPIEXEC, "--version"], text=True)
    environment = {**os.environ, "OMPI_COMM_WORLD_SIZE" if is_mpich else "PMI_SIZE": "4"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert "the launcher started 4 processes" in done.stderr
    assert "1 MPI rank\n" in done.stderr


def test_a_job_resumes_after_a_stopped_rank_and_a_killed_one(cli, data):
    assert job(*RUN, "--out", "whole").returncode == 0

    stopped = job(*RUN, "--out", "parts", rank_1="signal_at(1, signal.SIGTERM)")
    assert stopped.returncode != 0
    assert stopped.stderr.count("of epoch 1/3. The unfinished run is saved in parts") == 1

    killed = job(*RUN, "--out", "parts", "--resume", rank_1="signal_at(10, signal.SIGKILL)")
    assert killed.returncode != 0
    assert nn.load("parts").epoch == 2

    assert job(*RUN, "--out", "parts", "--resume").returncode == 0
    assert Path("parts").read_bytes() == Path("whole").read_bytes()


def test_a_mistake_is_one_line_for_the_whole_job(cli, data):
    refused = job(*RUN, "--out", "missing/model.mdnn")
    assert refused.returncode != 0
    assert refused.stderr.count("minidnn: error") == 1
    assert "Traceback" not in refused.stderr


def test_a_rank_without_the_data_ends_the_job(cli, data):
    failed = job(*RUN, rank_1="os.mkdir('empty'); os.chdir('empty')")
    assert failed.returncode != 0
    assert "rank 1: data.npz: no such file" in failed.stderr


@pytest.mark.parametrize(
    ("rank", "target"),
    [
        (0, "recipes.heads.features"),
        (1, "recipes.heads.train"),
        (1, "recipes.record.Record.__new__"),
    ],
    ids=["features", "first phase", "receiving the run"],
)
def test_a_failure_outside_fit_ends_the_job(cli, data, rank, target):
    nn.Sequential([nn.Flatten(), nn.Dense(4), nn.Dense(3)], (8, 8, 1)).save("base.mdnn")
    failed = job(*RUN, "--model", "base.mdnn", **{f"rank_{rank}": f"fail_in('minidnn.{target}')"})
    assert failed.returncode != 0
    assert f"rank {rank}: no room" in failed.stderr


def test_fine_tuning_resumes_after_a_rank_stops_in_the_first_phase(cli, data):
    cli.ok("train", data, "--epochs", 1, "--out", "base.mdnn")
    words = (*RUN, "--model", "base.mdnn", "--out")
    assert job(*words, "whole").returncode == 0
    stopped = job(*words, "parts", rank_1="signal_at(1, signal.SIGTERM)")
    assert stopped.stderr.count("Stopped after epoch 0/3") == 1
    assert job(*words, "parts", "--resume").returncode == 0
    assert Path("parts").read_bytes() == Path("whole").read_bytes()
