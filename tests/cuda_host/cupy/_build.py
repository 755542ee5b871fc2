"""Building CUDA source for the host. Libraries are kept by content in a temporary folder."""

import fcntl
import functools
import hashlib
import os
import stat
import subprocess
import tempfile
from pathlib import Path

from cupy._sanitizers import SANITIZING

INCLUDE = Path(__file__).with_name("include")
SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


class CompileException(Exception):
    pass


@functools.cache
def _command():
    cpu = Path("/proc/cpuinfo").read_text().split()
    return (
        *("g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"),
        *("-ffp-contract=fast", "-fno-math-errno", "-fcf-protection=none"),
        *(f"-m{feature}" for feature in ("fma", "f16c") if feature in cpu),
        *(("-O1", "-g1", *SANITIZERS) if SANITIZING else ("-O2",)),
    )


def _cache():
    folder = Path(tempfile.gettempdir(), f"minidnn-cuda-host-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or stat.S_IMODE(found.st_mode) != 0o700:
        raise CompileException(f"{folder} is not private, so its libraries cannot be trusted")
    return folder


def build(code, kernels):
    """The path of a library whose `kernels` is a table of the named kernels."""
    entries = "".join(f"host::entry<{name}>({name}),\n" for name in kernels)
    # Sanitizers guard the __shared__ arrays of a template only if it has internal linkage.
    text = (
        f'#include "cuda_host.h"\nnamespace {{\n#line 1 "kernel.cu"\n{code}\n}}\n'
        f'extern "C" {{\n__attribute__((visibility("default")))\n'
        f"host::Kernel kernels[] = {{\n{entries}}};\n}}\n"
    )
    headers = [header.read_text() for header in sorted(INCLUDE.iterdir())]
    key = hashlib.sha256(repr((text, headers, _command())).encode()).hexdigest()[:32]
    library = _cache() / f"{key}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".part")
            _run(*_command(), "-I", INCLUDE, "-x", "c++", "-", "-o", unfinished, text=text)
            unfinished.rename(library)
    return library


def shared_arrays(library):
    """(offset from `kernels`, size) of the kernels' static variables: their __shared__ arrays."""
    symbols = [line.split() for line in _run("nm", "--print-size", library).splitlines()]
    sized = [(int(row[0], 16), int(row[1], 16), *row[2:]) for row in symbols if len(row) == 4]
    (origin,) = (address for address, _, _, name in sized if name == "kernels")
    return [
        (address - origin, size)
        for address, size, section, name in sized
        if section == "b" and name.startswith("_ZZN12_GLOBAL__N_")
    ]


def _run(*command, text=None):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise CompileException(done.stderr)
    return done.stdout
