"""Finding backends by name."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable

from minidnn.backends.base import Backend
from minidnn.errors import ArgumentError, BackendError

ENTRY_POINT_GROUP = "minidnn.backends"
BUILT_IN = ("numpy", "avx", "cupy")
Factory = Callable[..., Backend]


def _built_in(name: str) -> Factory:
    def create(*option: str) -> Backend:
        backend: Backend = importlib.import_module(f"minidnn.backends.{name}").create(*option)
        return backend

    return create


_factories: dict[str, Factory] = {name: _built_in(name) for name in BUILT_IN}
_instances: dict[str, Backend] = {}


def register_backend(name: str, factory: Factory) -> None:
    """Make `backend=name` call `factory()`, and `"name:option"` call `factory("option")`.

    The factory returns a `minidnn.backends.Backend`, or raises `BackendError` with the remedy.
    """
    if not isinstance(name, str) or not name or ":" in name or name in (*BUILT_IN, "auto"):
        raise ArgumentError(f"register_backend: {name!r} is reserved or is not a plain name")
    if not callable(factory):
        raise ArgumentError(f"register_backend: factory must be callable, got {factory!r}")
    _factories[name] = factory
    for known in [known for known in _instances if known.partition(":")[0] == name]:
        del _instances[known]


def backend_names() -> list[str]:
    """Every known backend, usable here or not."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        _factories.setdefault(entry.name, lambda *option, entry=entry: entry.load()(*option))
    return list(_factories)


def available_backends() -> list[str]:
    """The names of the backends that can run here."""
    return [name for name in backend_names() if why_unusable(name) is None]


def why_unusable(name: str) -> str | None:
    try:
        get_backend(name)
    except BackendError as error:
        return str(error)
    return None


def get_backend(name: str | Backend, dtype: str | None = None) -> Backend:
    """The named backend, which must be able to run networks of `dtype` if that is given."""
    if isinstance(name, Backend):
        backend = name
    elif not isinstance(name, str):
        raise ArgumentError(f"backend must be a name such as 'avx', got {name!r}")
    elif name == "auto" and dtype == "float64":
        backend = get_backend("numpy")
    else:
        if name not in _instances:
            _instances[name] = _choose() if name == "auto" else _create(name)
        backend = _instances[name]
    if dtype is not None and dtype not in backend.network_dtypes:
        raise BackendError(f"the {backend.name} backend cannot run {dtype} networks: use 'numpy'")
    return backend


def _choose() -> Backend:
    reason = why_unusable("avx")
    if reason is None:
        return get_backend("avx")
    warnings.warn(f"minidnn is using the slower numpy backend: {reason}", RuntimeWarning, 2)
    return get_backend("numpy")


def _create(name: str) -> Backend:
    family, *option = name.split(":", 1)
    if family not in _factories and family not in backend_names():
        raise BackendError(f"unknown backend {name!r}: choose from auto, {', '.join(_factories)}")
    try:
        backend = _factories[family](*option)
    except BackendError:
        raise
    except Exception as error:  # One broken plug-in must not break available_backends().
        raise BackendError(f"backend {name!r} failed to start: {error!r}") from error
    if not isinstance(backend, Backend):
        raise BackendError(f"the factory of {name!r} returned {backend!r}, which is no Backend")
    backend.name = name
    return backend
