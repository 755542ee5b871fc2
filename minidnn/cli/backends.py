"""`minidnn backends`."""

from __future__ import annotations

import argparse
import statistics
import timeit
from typing import Any

import numpy as np

import minidnn as nn
from minidnn.backends.registry import backend_names, get_backend
from minidnn.buffers import Array
from minidnn.cli import console
from minidnn.recipes.models import Settings, recipe
from minidnn.recipes.wording import size

SHAPE, CLASSES, BATCH = (28, 28, 1), 10, 64
# The median of a few draws, since a near-tie in a max pool can fall either way in float32.
DRAWS, SAMPLES_IN_A_DRAW = 3, 4
TOLERANCE = 1e-3
TIMED_SECONDS, LEAST_TIMED_STEPS = 0.4, 3


def run(options: argparse.Namespace) -> int:
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 255, (BATCH, *SHAPE)), rng.integers(0, CLASSES, BATCH)
    results = [_measure(name, x.astype(np.float32), y) for name in backend_names()]

    rows: list[list[Any]] = [["backend", "difference", "images/s", "runs on"]]
    reasons = []
    for result in results:
        if result["usable"]:
            difference = f"{result['difference']:.1e}" + ("" if result["agrees"] else " WRONG")
            speed = round(result["images_per_second"])
            rows.append([result["name"], difference, speed, result["description"]])
        else:
            reasons.append(f"{result['name']} is not usable: {result['reason']}")
    legend = [
        "difference: of outputs and gradients from numpy in float64, as a relative norm",
        f"images/s: training convnet on {size(SHAPE)} in batches of {BATCH}",
    ]
    console.show(options, results, [*console.table(rows, "<>><"), *reasons, "", *legend])
    return 0 if all(result["agrees"] for result in results if result["usable"]) else 1


def _measure(name: str, x: Array, y: Array) -> dict[str, Any]:
    try:
        net = recipe(Settings("convnet", backend=name), SHAPE, CLASSES, BATCH).network
        draws = np.split(x[: DRAWS * SAMPLES_IN_A_DRAW], DRAWS)
        difference = statistics.median(_difference(net, draw) for draw in draws)
        speed = BATCH / _seconds_per_step(net, x, y)
    except nn.MinidnnError as error:
        return {"name": name, "usable": False, "reason": " ".join(str(error).split())}
    return {
        "name": name,
        "usable": True,
        "description": get_backend(name).describe(),
        "difference": difference,
        "agrees": difference <= TOLERANCE,
        "images_per_second": speed,
    }


def _difference(net: nn.Network, x: Array) -> float:
    reference = nn.Sequential([net], SHAPE, "numpy", dtype="float64")
    dy = np.random.default_rng(1).normal(size=(len(x), CLASSES))
    found, expected = (
        [network.forward(x), network.backward(dy), *network.get_gradients()]
        for network in (net, reference)
    )
    errors = [
        np.linalg.norm(ours - right) / np.linalg.norm(right)
        for ours, right in zip(found, expected, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=1.0))


def _seconds_per_step(net: nn.Network, x: Array, y: Array) -> float:
    net.train_step(x, y)  # The first step compiles.
    first = timeit.timeit(lambda: net.train_step(x, y), number=1)
    steps = max(LEAST_TIMED_STEPS, int(TIMED_SECONDS / first))
    return statistics.median(timeit.repeat(lambda: net.train_step(x, y), number=1, repeat=steps))
