"""Kernels are built with sanitizers whenever the process has AddressSanitizer preloaded."""

import contextlib
import ctypes

_process = ctypes.CDLL(None)
SANITIZING = hasattr(_process, "__asan_init")


@contextlib.contextmanager
def only_reachable(blocks, spans):
    """Forbid all of `blocks` but the (address, size) spans, so one view cannot reach the next."""
    if not SANITIZING:
        yield
        return
    whole = [(block.bytes.ctypes.data, block.bytes.size) for block in blocks]
    _mark("poison", whole)
    _mark("unpoison", spans)
    try:
        yield
    finally:
        _mark("unpoison", whole)


def _mark(how, spans):
    for address, size in spans:
        _process[f"__asan_{how}_memory_region"](ctypes.c_void_p(address), ctypes.c_size_t(size))
