"""Checking arguments. `owner` names the layer or call in the error."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from minidnn.buffers import Shape
from minidnn.errors import ArgumentError, ShapeError

# Kernels index one sample, one weight array and one table with 32 bits.
MAX_ELEMENTS = 1 << 28
MAX_RANK = 5
_Init = TypeVar("_Init", bound=Callable[..., None])
Padding = str | tuple[tuple[int, int], ...]


class SizeError(ArgumentError, ShapeError):
    """A bad size is both a bad argument and a bad shape."""


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integer(owner: str, name: str, value: Any, least: int = 1, most: int = MAX_ELEMENTS) -> int:
    if not _is_integer(value) or not least <= value <= most:
        bounds = f"at most {most}" if _is_integer(value) and value > most else f"at least {least}"
        raise SizeError(f"{owner}: {name} must be an integer of {bounds}, got {value!r}")
    return int(value)


def number(
    owner: str,
    name: str,
    value: Any,
    *,
    least: float = -math.inf,
    most: float = math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not (least <= value <= most and above < value < below and abs(value) < 3e38):
        limits = {"at least": least, "above": above, "at most": most, "below": below}
        bounds = " and".join(f" {word} {at:g}" for word, at in limits.items() if math.isfinite(at))
        raise ArgumentError(f"{owner}: {name} must be a finite number{bounds}, got {value!r}")
    return float(value)


def flag(owner: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        hint = ". An activation is a layer of its own, such as nn.ReLU()"
        raise ArgumentError(
            f"{owner}: {name} must be True or False, got {value!r}"
            + (hint if name == "use_bias" and isinstance(value, str) else "")
        )
    return bool(value)


def optional_text(owner: str, name: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise ArgumentError(f"{owner}: {name} must be text, got {value!r}")
    return value


def choice(owner: str, name: str, value: Any, allowed: Any) -> str:
    if not isinstance(value, str) or value not in allowed:
        found = f"the class {value.__name__}: call it" if isinstance(value, type) else repr(value)
        raise ArgumentError(f"{owner}: {name} must be one of {', '.join(allowed)}, got {found}")
    return value


def integers(owner: str, name: str, value: Any, least: int = 1) -> Shape:
    """A shape without the batch axis, or any other short list of integers."""
    values = value if _is_sequence(value) else (value,)
    if not 1 <= len(values) <= MAX_RANK:
        raise SizeError(f"{owner}: {name} must have 1 to {MAX_RANK} axes, got {value!r}")
    if any(item is None for item in values):
        raise SizeError(
            f"{owner}: {name} {value!r} must give every size, and leave the batch axis out"
        )
    return tuple(integer(owner, f"each size in {name} {value!r}", item, least) for item in values)


def _per_axis(owner: str, name: str, value: Any, rank: int) -> Any:
    if not _is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise SizeError(f"{owner}: {name} needs one entry for each of {rank} axes, got {value!r}")
    return value


def sizes(owner: str, name: str, value: Any, rank: int, least: int = 1) -> Shape:
    """An int, or one int per axis."""
    return tuple(integer(owner, name, item, least) for item in _per_axis(owner, name, value, rank))


def padding(owner: str, value: Any, rank: int) -> Padding:
    """One (before, after) pair per axis, or "same"."""
    if isinstance(value, str):
        if value not in ("same", "valid"):
            raise SizeError(f"{owner}: padding must be sizes, 'same' or 'valid', got {value!r}")
        return value if value == "same" else ((0, 0),) * rank
    pairs = [
        sizes(owner, "padding", item, 2, 0) for item in _per_axis(owner, "padding", value, rank)
    ]
    return tuple((before, after) for before, after in pairs)


def check_size(owner: str, what: str, shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS or len(shape) > MAX_RANK:
        raise ShapeError(
            f"{owner}: {what} would have shape {shape}, "
            f"past the limit of {MAX_ELEMENTS:,} elements and {MAX_RANK} axes"
        )


# Arguments of Keras and PyTorch, and ours that may stand for each.
_OUR_SPELLINGS = {
    "alpha": "negative_slope",
    "bias": "use_bias",
    "decay_rate": "gamma",
    "decay_steps": "steps",
    "dilation_rate": "dilation",
    "dim": "axis",
    "epsilon": "eps",
    "hidden_size": "units",
    "initial_learning_rate": "lr",
    "interpolation": "mode",
    "kernel_initializer": "initializer",
    "learning_rate": "lr",
    "num_groups": "groups",
    "out_channels": "filters",
    "out_features": "units",
    "p": "rate",
    "pool_size": "kernel_size",
    "rho": "alpha",
    "scale_factor": "size",
    "stddev": "std",
    "strides": "stride",
    "target_shape": "shape",
    **dict.fromkeys(("beta_1", "beta_2"), "betas"),
    **dict.fromkeys(("clipnorm", "global_clipnorm"), "clip_norm"),
    "clipvalue": "clip_value",
}


def _with_spelling_help(init: _Init) -> _Init:
    """Has a constructor name our spelling of another framework's argument."""
    taken = inspect.signature(init).parameters

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in kwargs:
            if name not in taken and _OUR_SPELLINGS.get(name) in taken:
                owner, ours = type(self).__name__, _OUR_SPELLINGS[name]
                raise ArgumentError(f"{owner} takes no argument {name}: here it is {ours}")
        init(self, *args, **kwargs)

    return cast(_Init, checked)


class Configured:
    """Keeps each constructor argument in an attribute of the same name."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls) and cls.__module__.startswith("minidnn."):
            cls.__init__ = _with_spelling_help(cls.__init__)  # type: ignore[method-assign]

    @classmethod
    @functools.cache
    def _argument_names(cls) -> tuple[str, ...]:
        return tuple(
            parameter.name
            for parameter in inspect.signature(cls).parameters.values()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and parameter.name not in ("name", "backend")
        )

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this object again, but for a layer's `name` and `backend`."""
        return {name: getattr(self, name) for name in self._argument_names()}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


class Recorded(Configured):
    """Remembers its constructor arguments itself, so that users' classes need not."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__eq__ is not object.__eq__:
            raise ArgumentError(
                f"{cls.__name__} must not define __eq__, as networks tell its objects apart by "
                "identity. For a dataclass, write @dataclass(eq=False)"
            )
        instance = super().__new__(cls)
        instance._arguments = args, kwargs
        return instance

    def get_config(self) -> dict[str, Any]:
        args, kwargs = self._arguments
        bound = inspect.signature(type(self).__init__).bind_partial(None, *args)
        return {**dict(list(bound.arguments.items())[1:]), **kwargs}


class Registry(dict[str, type]):
    """The only classes that a model file can name, by that name.

    Format 1's built-in classes and users' classes have their own names. Later built-in ones are
    "nn.Name", since users' programs and files may already have a class called Name.
    """

    def __init__(self, classes: Mapping[str, type] | None = None) -> None:
        super().__init__(classes or {})
        self._replaced: weakref.WeakSet[type] = weakref.WeakSet()

    def add_built_in(self, *classes: type) -> None:
        self.update({f"nn.{cls.__name__}": cls for cls in classes})

    def name_of(self, cls: type) -> str | None:
        """If it is registered, or was until another class took its name."""
        names = (name for name in (cls.__name__, f"nn.{cls.__name__}") if self.get(name) is cls)
        return next(names, cls.__name__ if cls in self._replaced else None)

    def register(self, cls: type, base: type) -> None:
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise ArgumentError(f"expected a subclass of nn.{base.__name__}, got {cls!r}")
        known = self.get(cls.__name__)
        if known is not None and known.__module__.startswith("minidnn."):
            raise ArgumentError(f"{cls.__name__} is a built-in name: rename your class")
        if known is not None:
            self._replaced.add(known)
        self[cls.__name__] = cls
