from minidnn.backends.base import Backend
from minidnn.errors import BackendError


def create() -> Backend:
    raise BackendError("the avx backend is not compiled")
