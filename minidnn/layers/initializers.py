"""Initial values for kernels."""

from __future__ import annotations

import math

import numpy as np

from minidnn.buffers import Array, Shape

NAMES = (
    *(f"{rule}_{law}" for rule in ("he", "glorot", "lecun") for law in ("uniform", "normal")),
    "zeros",
)


def draw(name: str, shape: Shape, fan_in: float, fan_out: float, rng: np.random.Generator) -> Array:
    if name == "zeros":
        return np.zeros(shape)
    rule, law = name.split("_")
    variance = {"he": 2 / fan_in, "glorot": 2 / (fan_in + fan_out), "lecun": 1 / fan_in}[rule]
    if law == "normal":
        return rng.normal(0, math.sqrt(variance), shape)
    return rng.uniform(-math.sqrt(3 * variance), math.sqrt(3 * variance), shape)
