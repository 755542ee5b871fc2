"""Builds exported networks into one program, and runs it."""

import subprocess

import numpy as np

import minidnn as nn

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
GCC = ["gcc", "-std=c99", *STRICT]

# Each array has an allocation of exactly its size, so that ASan sees any overrun.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static float *array(size_t size, int is_input) {
    float *values = (float *)memset(malloc(4 * size), 0xFF, 4 * size);
    if (is_input && fread(values, 4, size, stdin) != size) abort();
    return values;
}
"""


def listed(arrays):
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]


def inputs_for(net, samples=2, seed=0):
    rng = np.random.default_rng(seed)
    shapes = net.input_shape if isinstance(net.input_shape, list) else [net.input_shape]
    return [2 * rng.standard_normal((samples, *shape), np.float32) for shape in shapes]


def _caller(name, inputs, outputs):
    """The arena is full of NaN, and aligned in another way for each sample."""
    arrays = [*inputs, *outputs]
    names = [f"a{index}" for index in range(len(arrays))]
    arena = f"{name.upper()}_ARENA_BYTES"
    return "\n".join(
        [
            f"for (int sample = 0; sample < {len(inputs[0])}; sample++) {{",
            f"size_t skipped = sample % 4 * 16, bytes = skipped + {arena};",
            "char *arena = (char *)memset(malloc(bytes), 0xFF, bytes);",
            *(
                f"float *a{at} = array({array[0].size}, {int(at < len(inputs))});"
                for at, array in enumerate(arrays)
            ),
            f"{name}_run({', '.join(names)}, arena + skipped);",
            *(
                f"fwrite(a{at}, 4, {array[0].size}, stdout);"
                for at, array in enumerate(outputs, len(inputs))
            ),
            *(f"free({array});" for array in (*names, "arena")),
            "}",
        ]
    )


def build(compiler, folder, sources):
    result = subprocess.run(
        [*compiler, *sources, "-o", "program", "-lm"], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[:2000]
    return folder / "program"


def compared(cases, folder, compiler):
    """`cases` maps names to (network, inputs). Gives for each (C's outputs, predict's)."""
    expected = {name: listed(net.predict(x)) for name, (net, x) in cases.items()}
    for name, (net, _) in cases.items():
        nn.to_c(net, folder / f"{name}.c")
    includes = "".join(f'#include "{name}.h"\n' for name in cases)
    calls = "\n".join(_caller(name, x, expected[name]) for name, (_, x) in cases.items())
    (folder / "main.c").write_text(f"{includes}{MAIN}int main(void) {{\n{calls}\n}}\n")
    program = build(compiler, folder, ["main.c", *(f"{name}.c" for name in cases)])
    fed = b"".join(
        array.tobytes() for _, x in cases.values() for row in zip(*x, strict=True) for array in row
    )
    result = subprocess.run([program], input=fed, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[:4000]
    values, pairs = np.frombuffer(result.stdout, np.float32), {}
    for name, outputs in expected.items():
        own, values = np.split(values, [sum(y.size for y in outputs)])
        ends = np.cumsum([y[0].size for y in outputs])[:-1]
        parts = np.split(own.reshape(len(outputs[0]), -1), ends, axis=1)
        pairs[name] = (
            [part.reshape(y.shape) for part, y in zip(parts, outputs, strict=True)],
            outputs,
        )
    return pairs


def assert_close(found, expected, label=""):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6 * scale, err_msg=label)


def check(cases, folder, compiler=GCC):
    for name, (found, expected) in compared(cases, folder, compiler).items():
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"{name}, output {index}")
