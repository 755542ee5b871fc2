"""Pooling by plain loops in float64, from the rules in docs/pooling.md. It uses no tables."""

import itertools
import math
from fractions import Fraction

import numpy as np

import minidnn as nn
from minidnn.errors import ShapeError

FUNCTIONS = {
    "MaxPool": nn.functional.max_pool,
    "AvgPool": nn.functional.avg_pool,
    "LPPool": nn.functional.lp_pool,
    "AdaptiveMaxPool": nn.functional.adaptive_max_pool,
    "AdaptiveAvgPool": nn.functional.adaptive_avg_pool,
    "FractionalMaxPool": nn.functional.fractional_max_pool,
}
FAMILIES = [*FUNCTIONS, "GlobalMaxPool", "GlobalAvgPool"]


def sliding_windows(length, kernel, stride, dilation, padding, ceil_mode):
    """For each output along one axis: its real cells, and its taps inside the padded input."""
    extent = dilation * (kernel - 1) + 1
    if padding == "same":
        total = max((math.ceil(length / stride) - 1) * stride + extent - length, 0)
        padding = total // 2, total - total // 2
    before, after = padding
    rounded = math.ceil if ceil_mode else math.floor
    count = rounded(Fraction(length + before + after - extent, stride)) + 1
    if ceil_mode and (count - 1) * stride >= length + before:
        count -= 1
    windows = []
    for output in range(count):
        taps = [output * stride - before + tap * dilation for tap in range(kernel)]
        real = [tap for tap in taps if 0 <= tap < length]
        windows.append((real, sum(tap < length + after for tap in taps)))
    return windows


def adaptive_windows(length, count):
    share = Fraction(length, count)
    return [range(math.floor(i * share), math.ceil((i + 1) * share)) for i in range(count)]


def fractional_windows(length, count, kernel, u):
    f = np.float32
    if kernel and count == 1:
        return [range(kernel)]
    if kernel:
        alpha, shift = f(length - kernel) / f(count - 1), f(u)
    else:
        alpha, q = f(length) / f(count), length // count
        shift = f(u) * min(f(q + 2) / alpha - f(1), f(length + 1 - q) / alpha - f(count - 1))

    def edge(i):
        return int((f(i) + shift) * alpha) - int(shift * alpha)

    windows = []
    for i in range(count):
        start = min(edge(i), length - 1)
        end = edge(i) + kernel if kernel else edge(i + 1)
        windows.append(range(start, min(max(end, start + 1), length)))
    return windows


def _axis_windows(family, args, axis, length):
    def setting(name, default=None):
        value = args.get(name)
        value = default if value is None else value
        return value[axis] if isinstance(value, list | tuple) else value

    if family.startswith("Global"):
        ranges = [range(length)]
    elif family.startswith("Adaptive"):
        ranges = adaptive_windows(length, setting("output_size"))
    elif family.startswith("Fractional"):
        sizes = setting("output_size"), setting("kernel_size")
        ranges = fractional_windows(length, *sizes, setting("random_u", 0.5))
    else:
        kernel, padding = setting("kernel_size"), setting("padding", 0)
        padding = 0 if padding == "valid" else padding
        padding = (padding, padding) if isinstance(padding, int) else padding
        steps = setting("stride", kernel), setting("dilation", 1)
        return sliding_windows(length, kernel, *steps, padding, setting("ceil_mode"))
    return [(list(cells), len(cells)) for cells in ranges]


def windows(family, args, plane):
    """{output position: (its cells row-major, an average's divisor)}, or a ShapeError."""
    axes = [_axis_windows(family, args, axis, length) for axis, length in enumerate(plane)]
    if not all(axis and all(cells for cells, _ in axis) for axis in axes):
        raise ShapeError("no output, or a window with no real cell")
    found = {}
    for position in itertools.product(*(range(len(axis)) for axis in axes)):
        lists, taps = zip(*(axis[at] for axis, at in zip(axes, position, strict=True)), strict=True)
        cells = list(itertools.product(*lists))
        found[position] = cells, math.prod(taps) if args.get("count_include_pad") else len(cells)
    return found


def _maximum(values):
    """`values` is (cells, batch, channels). Returns the output, and its slope for each value."""
    best, winner = values[0], np.zeros(values[0].shape, int)
    for tap, value in enumerate(values):
        replace = (value > best) | np.isnan(value)
        best, winner = np.where(replace, value, best), np.where(replace, tap, winner)
    return best, np.arange(len(values))[:, None, None] == winner


def _norm(values, p, signed):
    """Unsigned sums are taken in logarithms, so that no power overflows."""
    if signed:
        y = (values**p).sum(axis=0) ** (1 / p)
        return y, np.where((values == 0) & (p != 1), 0, (values / y) ** (p - 1))
    y = np.exp(np.logaddexp.reduce(p * np.log(np.abs(values)), axis=0) / p)
    return y, np.where(values == 0, 0, np.sign(values) * (np.abs(values) / y) ** (p - 1))


@np.errstate(all="ignore")
def pool(family, args, x, dy=None):
    """(y, indices, dx). Indices mean something for the max kinds only, and dx given `dy`."""
    x, plane = np.asarray(x, np.float64), x.shape[1:-1]
    found = windows(family, args, plane)
    shape = (len(x), *(last + 1 for last in max(found)), x.shape[-1])
    dy = np.zeros(shape) if dy is None else np.reshape(dy, shape)
    y, indices, dx = np.zeros(shape), np.zeros(shape, int), np.zeros(x.shape)
    for position, (cells, divisor) in found.items():
        at = (slice(None), *position)
        values = np.array([x[(slice(None), *cell)] for cell in cells])
        if "Max" in family:
            y[at], slopes = _maximum(values)
            indices[at] = np.ravel_multi_index(np.transpose(cells), plane)[slopes.argmax(axis=0)]
        elif "Avg" in family:
            y[at], slopes = values.sum(axis=0) / divisor, np.full(values.shape, 1 / divisor)
        else:
            y[at], slopes = _norm(values, args["p"], args.get("signed"))
        for cell, slope in zip(cells, slopes, strict=True):
            dx[(slice(None), *cell)] += np.where(slope == 0, 0, slope * dy[at])
    if family.startswith("Global"):
        y, indices = y.reshape(len(x), -1), indices.reshape(len(x), -1)
    return y, indices, dx


def random_arguments(family, rng, plane):
    """Arguments of every form. Those of a sliding window may leave it empty."""

    def per_axis(low, high):
        return rng.integers(low, np.add(high, 1), len(plane)).tolist()

    if family.startswith("Global"):
        return {}
    if family.startswith("Adaptive"):
        return {"output_size": per_axis(1, np.add(plane, 2))}
    if family.startswith("Fractional"):
        output_size = per_axis(1, plane)
        kernel = per_axis(1, np.subtract(plane, output_size) + 1) if rng.random() < 0.5 else None
        return {"output_size": output_size, "kernel_size": kernel, "random_u": rng.uniform(0.01, 1)}
    pairs = list(zip(per_axis(0, 3), per_axis(0, 3), strict=True))
    args = {
        "kernel_size": [per_axis(1, 4), 2, 3][rng.integers(3)],
        "stride": [per_axis(1, 4), None, 1, 2][rng.integers(4)],
        "padding": [pairs, per_axis(0, 2), 1, 0, "same", "valid"][rng.integers(6)],
        "dilation": [per_axis(1, 3), 1][rng.integers(2)],
        "ceil_mode": bool(rng.integers(2)),
    }
    if family == "AvgPool":
        args["count_include_pad"] = bool(rng.integers(2))
    if family == "LPPool":
        args["p"] = [0.5, 1, 1.5, 2, 2, 3, 4.7][rng.integers(7)]
    return args


def random_pools(family, seed, count):
    """`count` seeded (generator, arguments, spatial shape) that make a valid layer."""
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    while count:
        rank = int(rng.integers(2 if family.startswith("Fractional") else 1, 4))
        plane = tuple(rng.integers(1, (24, 11, 6)[rank - 1], rank).tolist())
        args = random_arguments(family, rng, plane)
        try:
            windows(family, args, plane)
        except ShapeError:
            continue
        count -= 1
        yield rng, args, plane


def make_layer(family, args, plane):
    return getattr(nn, f"{family}{len(plane)}D")(**args)
