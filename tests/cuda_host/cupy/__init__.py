"""A strict stand-in for the few parts of CuPy that minidnn uses. It is never installed.

Kernels are built by g++ and run on the host. Whatever real CuPy would refuse raises here too, and
what it would silently get wrong raises `Misuse`. See docs/cuda.md.
"""

from cupy import cuda
from cupy._arrays import (
    asarray,
    ascontiguousarray,
    asnumpy,
    concatenate,
    empty,
    empty_like,
    from_dlpack,
    ndarray,
    zeros,
)
from cupy._kernels import RawModule
from cupy._memory import pool as _pool
from cupy._streams import Misuse, counts

__all__ = [
    "Misuse",
    "RawModule",
    "asarray",
    "ascontiguousarray",
    "asnumpy",
    "concatenate",
    "counts",
    "cuda",
    "empty",
    "empty_like",
    "from_dlpack",
    "get_default_memory_pool",
    "ndarray",
    "zeros",
]
__version__ = "stand-in"


def get_default_memory_pool():
    return _pool
