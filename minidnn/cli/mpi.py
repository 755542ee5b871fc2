"""What `minidnn train --mpi` needs besides `fit(comm=)`."""

from __future__ import annotations

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minidnn.cli import console
from minidnn.errors import MinidnnError, import_extra
from minidnn.training.distributed import LAST_WORDS_SECONDS


def world() -> Any:
    try:
        return import_extra("mpi4py.MPI", "mpi", "--mpi").COMM_WORLD
    except RuntimeError as error:  # mpi4py is there, but no MPI library.
        raise MinidnnError(f"--mpi needs MPI, as from pip install mpich: {error}") from None


@contextmanager
def ending_the_job_on_error(comm: Any) -> Iterator[None]:
    """A rank that only raised would leave the others waiting for it."""
    try:
        yield
    except BaseException as error:
        if comm is None:
            raise
        if isinstance(error, (*console.EXPECTED_ERRORS, KeyboardInterrupt)):
            console.fail(MinidnnError(f"rank {comm.Get_rank()}: {str(error) or 'interrupted'}"))
        else:
            traceback.print_exc()
        time.sleep(LAST_WORDS_SECONDS)
        comm.Abort(1)
