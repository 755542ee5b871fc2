"""The C of int8 networks gives Python's bytes, here and on microcontrollers."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import c_programs, random_networks
from support.int8_cases import CASES, hard_bytes, quantized

import minidnn as nn
from minidnn.errors import ArgumentError

pytestmark = pytest.mark.ci
FIRMWARE = Path(__file__).parents[2] / "examples" / "firmware"
SANITIZED = [*c_programs.GCC, *c_programs.SANITIZED]
HOST_BOARD = """
#include <stdio.h>
#include "board.h"
void print(const char *text) { fputs(text, stdout); }
void print_number(int32_t value) { printf("%d", value); }
uint32_t count_instructions(void (*function)(void)) { return !function; }
uint32_t measure_stack(void (*function)(void)) { return !function; }
"""
WASI_RUNNER = """
const wasi = new (require("wasi").WASI)({ version: "preview1" });
const code = new WebAssembly.Module(require("fs").readFileSync(process.argv[1]));
wasi.start(new WebAssembly.Instance(code, { wasi_snapshot_preview1: wasi.wasiImport }));
"""


def prepared(name, folder):
    """Gives the lines that the firmware should print."""
    _, small, x = quantized(name)
    samples = hard_bytes(small, x)
    nn.to_c(small, folder / "model.c")
    rows = (", ".join(map(str, sample.ravel())) for sample in samples)
    (folder / "samples.h").write_text("".join(f"{{{row}}},\n" for row in rows))
    return [" ".join(["output", *map(str, y.ravel())]) for y in small.predict_int8(samples)]


def outputs(*command):
    printed = subprocess.check_output(command, text=True)
    return [line for line in printed.splitlines() if line.startswith("output")]


@pytest.mark.parametrize("name", CASES)
def test_the_same_bytes_under_sanitizers(name, tmp_path):
    expected = prepared(name, tmp_path)
    (tmp_path / "host.c").write_text(HOST_BOARD)
    compiler = [*SANITIZED, "-std=c11", "-I.", f"-I{FIRMWARE}"]
    program = c_programs.build(compiler, tmp_path, ["host.c", "model.c", FIRMWARE / "main.c"])
    assert outputs(program) == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "-O3") for name in CASES),
        ("lenet", "-O0"),
        ("groups", "-Os"),
        ("branches", "-mcpu=cortex-m3 -mfloat-abi=soft"),
    ],
)
def test_the_same_bytes_on_a_microcontroller(name, options, tmp_path):
    expected = prepared(name, tmp_path)
    assert outputs(FIRMWARE / "run.sh", tmp_path, *options.split()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lenet", "groups", "branches"])
def test_the_same_bytes_in_webassembly(name, tmp_path):
    pytest.importorskip("ziglang")
    if not shutil.which("node"):
        pytest.skip("needs node")
    expected = prepared(name, tmp_path)
    (tmp_path / "host.c").write_text(HOST_BOARD)
    zig = [sys.executable, "-m", "ziglang", "cc", "--target=wasm32-wasi", "-O2", "-msimd128", "-s"]
    # Whole paths, or zig's cache takes another folder's model for this one.
    compiler = [*zig, *c_programs.STRICT, f"-I{tmp_path}", f"-I{FIRMWARE}"]
    sources = [tmp_path / "host.c", tmp_path / "model.c", FIRMWARE / "main.c"]
    program = c_programs.build(compiler, tmp_path, sources)
    assert outputs("node", "--no-warnings", "-e", WASI_RUNNER, program) == expected


@pytest.mark.parametrize("compiler", [c_programs.GCC, ["g++", "-xc++", *c_programs.STRICT]])
def test_the_float_entry_gives_what_predict_does(compiler, tmp_path):
    names = "lenet", "sound", "channels_first"
    cases = {
        name: (quantized(name)[1], [np.float32(1.5) * quantized(name)[2][:2]]) for name in names
    }
    c_programs.check(cases, tmp_path, compiler)


def test_random_graphs_with_several_inputs_and_outputs(tmp_path):
    cases = {}
    for seed in range(10):
        net = random_networks.random_graph(seed).build("numpy")
        x = c_programs.inputs_for(net, 4)
        with contextlib.suppress(ArgumentError):  # Some have a layer with no int8 form.
            cases[f"graph{seed}"] = nn.quantize(net, x), x
    assert len(cases) >= 6
    c_programs.check(cases, tmp_path, SANITIZED)


def test_the_firmware_example(tmp_path):
    expected = outputs(sys.executable, FIRMWARE / "prepare.py", tmp_path)
    assert len(expected) == 4
    assert outputs(FIRMWARE / "run.sh", tmp_path) == expected
