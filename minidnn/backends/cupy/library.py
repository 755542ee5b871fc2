"""The CUDA sources, and every kernel variant that is compiled from them."""

from __future__ import annotations

import functools
import itertools
import re
from pathlib import Path

from minidnn.errors import BackendError

FOLDER = Path(__file__).with_name("kernels")
OPTIONS = ("--std=c++17",)
C_TYPES = {
    "float16": "Half",
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "uint32": "unsigned",
}
TILE_COLUMNS = (16, 32, 64)


def variant(template: str, *arguments: object) -> str:
    return f"{template}<{', '.join(map(str, arguments))}>"


def _variants(templates: str, *choices: tuple[object, ...]) -> tuple[str, ...]:
    combinations = list(itertools.product(*choices))
    return tuple(variant(name, *chosen) for name in templates.split() for chosen in combinations)


_PASSES = ("FORWARD", "GRAD_DATA", "GRAD_WEIGHTS")
_REALS = ("Half", "float", "double")
# Each file is compiled when one of its kernels is first needed.
KERNELS: dict[str, tuple[str, ...]] = {
    "arrays.cu": _variants("fill copy take", tuple(C_TYPES.values())),
    "conv.cu": (
        *_variants("conv_tiled", _PASSES, TILE_COLUMNS),
        *_variants("conv_direct", _PASSES),
        "conv_join",
    ),
    "losses.cu": ("softmax", "softmax_grad", "loss"),
    "maps.cu": ("map", "map_grad", "binary"),
    "pooling.cu": (
        *_variants("pool pool_grad", _REALS, ("MAX", "SUM", "POWER")),
        *_variants("scatter", _REALS),
        "gather",
    ),
    "random.cu": ("dropout", "jitter", "draws", "motion", "fractional_tables"),
    "recurrent.cu": ("recurrent", "recurrent_grad"),
    "resampling.cu": (
        *("resample", "warp_bilinear", "warp_transposed"),
        *_variants("warp_nearest", ("float", "int")),
    ),
    "sums.cu": (
        *("sum_parts", "sum_join", "max_parts", "matmul", "moments_parts", "moments_join"),
        *("normalise", "norm_grad_parts", "norm_grad_data"),
    ),
    "updates.cu": ("guard_squares", "guard_scores", "guard_decide", "update", "blend", "tally"),
}
# CuPy has everything else flush float32 denormals to zero, which would change a window's winner.
KEEP_DENORMALS = ("pooling.cu",)


def file_of(kernel: str) -> str:
    for file, kernels in KERNELS.items():
        if kernel in kernels:
            return file
    raise BackendError(f"the cupy backend has no kernel {kernel}")


@functools.cache
def source(file: str) -> str:
    """A file with our headers pasted in, since CuPy's disk cache would not notice them change."""
    text = (FOLDER / file).read_text(encoding="ascii")
    return re.sub(r'#include "(.+)"', lambda include: source(include[1]), text)


@functools.cache
def enumerators(file: str, enum: str) -> dict[str, int]:
    """The values of a C++ enum by their names in lower case, so that only one list is kept."""
    (names,) = re.findall(rf"enum {enum} {{(.*?)}}", source(file), re.DOTALL)
    return {name.strip().lower(): value for value, name in enumerate(names.split(","))}


def enumerator(file: str, enum: str, name: str) -> int:
    if name not in enumerators(file, enum):
        raise BackendError(f"the cupy backend has no {enum.lower()} {name!r}")
    return enumerators(file, enum)[name]
