"""One run at a time for each model file, by a lock that the system drops when its holder dies."""

from __future__ import annotations

import contextlib
import os
import sys

from minidnn.cli import console

# So that the lock's name fits wherever the model's does.
NAME_BYTES = 240

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def claim(path: str, held: contextlib.ExitStack) -> bool:
    """Reserve `path`, by whatever name, until `held` closes. False if another run has it."""
    folder, name = os.path.split(os.path.realpath(path))
    name = os.fsencode(name)[:NAME_BYTES].decode(errors="ignore")
    lock = os.path.join(folder, f".{name}.lock")
    while True:
        descriptor = _open(lock)
        try:
            _lock(descriptor)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return False
        except OSError as error:  # Some network file systems have no locks.
            console.warn(f"cannot lock {path} ({error.strerror}): let no other run save to it")
        if os.path.exists(lock) and os.path.samestat(os.fstat(descriptor), os.stat(lock)):
            held.callback(_release, lock, descriptor)
            return True
        os.close(descriptor)  # Its last holder removed the file after it was opened here.


def _open(lock: str) -> int:
    try:
        return os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:  # Another user's.
        return os.open(lock, os.O_RDONLY | os.O_CREAT, 0o666)


def _release(lock: str, descriptor: int) -> None:
    """The file goes before the lock does, except on Windows, which removes no open file."""
    with contextlib.ExitStack() as last, contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.close(descriptor)
        else:
            last.callback(os.close, descriptor)
        os.unlink(lock)
