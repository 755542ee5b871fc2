"""`nn.to_c` beside ONNX Runtime: built for this CPU, and as WebAssembly under node."""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import minidnn as nn
from benchmarks import workloads
from benchmarks.results import Table, figure
from benchmarks.sections import Session
from benchmarks.workers import BenchmarkError, Entry, check_agreement

NATIVE_FLAGS = "-O3 -march=native"
WASM_FLAGS = "--target=wasm32-freestanding -O3 -msimd128 -nostdlib -s -Wl,--no-entry"
PEER = "onnxruntime-web@1.31.1"
# The least that a page must download of it.
PEER_FILES = ("ort.wasm.min.js", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
NODE_JOB = Path(__file__).parent.parent / "jobs" / "webassembly.cjs"


def c(session: Session) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as temporary:
        root, nets = Path(temporary), {}
        for name in session.chosen(workloads.NETWORKS if session.only else workloads.SMALL):
            (root / name).mkdir()
            nets[name] = workloads.network(name, "numpy")
            nn.to_c(nets[name], root / name / "model.c")
        yield _native(session, root, nets)
        yield _webassembly(session, root, nets)


def _native(session: Session, root: Path, nets: dict[str, nn.Network]) -> Table:
    compiler = os.environ.get("CC", "cc").split()
    table = Table(
        "Exported C against ONNX Runtime",
        f"One image on one thread, with `{' '.join(compiler)} {NATIVE_FLAGS}`. Both are called "
        "from Python. ONNX Runtime has a channels-first model with batch norm folded.",
        ["network", "arena, kB", "C, µs", "ONNX Runtime, µs", "speed-up"],
    )
    for name, net in nets.items():
        library = root / name / "model.so"
        flags = [*NATIVE_FLAGS.split(), "-shared", "-fPIC"]
        _run(*compiler, *flags, root / name / "model.c", "-lm", "-o", library)
        job = name, str(library), net.output_shape
        sides = {
            "C": [Entry(session.ours, "exported_c.predict", job)],
            "ONNX Runtime": [Entry(session.peer, "onnx_runtime.predict", (name, 1, 1))],
        }
        ours, theirs = session.method.shortened(4).race(sides).values()
        table.rows.append([name, figure(_arena_bytes(root / name) / 1e3), *_times(ours, theirs)])
    return table


def _webassembly(session: Session, root: Path, nets: dict[str, nn.Network]) -> Table:
    _run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", root, PEER)
    peer = root / "node_modules" / "onnxruntime-web"
    runtime = sum((peer / "dist" / file).stat().st_size for file in PEER_FILES)
    table = Table(
        "Exported C as WebAssembly against onnxruntime-web",
        f"One image on one thread under node {_run('node', '--version').strip()}, with `zig cc "
        f"{WASM_FLAGS}`. Our size is that of the module, weights included. It is compared with "
        f"the {runtime / 1e6:.1f} MB of {PEER}'s smallest build, without a model. Neither is "
        "compressed.",
        ["network", "kB", "times smaller", "C, µs", "onnxruntime-web, µs", "speed-up"],
    )
    for name, net in nets.items():
        folder, module = root / name, root / name / "model.wasm"
        zig = [sys.executable, "-m", "ziglang", "cc", *WASM_FLAGS.split()]
        _run(*zig, "-Wl,--export=model_run", folder / "model.c", "-o", module)
        nn.to_onnx(net, folder / "model.onnx")
        x, _ = workloads.random_data(net.input_shape, 1)
        job = {"shape": x.shape, "x": x.ravel().tolist(), "outputs": math.prod(net.output_shape)}
        (folder / "job.json").write_text(json.dumps({**job, "arenaBytes": _arena_bytes(folder)}))
        method = session.method.shortened(2)
        results = json.loads(_run("node", NODE_JOB, peer, folder, *method))
        answers, seconds = zip(*results, strict=True)
        given = dict(zip(("C", "onnxruntime-web"), map(np.array, answers), strict=True))
        check_agreement({"predict": net.predict(x).ravel(), **given})
        size = module.stat().st_size
        table.rows.append([name, figure(size / 1e3), figure(runtime / size), *_times(*seconds)])
    return table


def _times(ours: float, theirs: float) -> list[str]:
    return [figure(ours * 1e6), figure(theirs * 1e6), f"{theirs / ours:.2f}"]


def _arena_bytes(folder: Path) -> int:
    return int(re.findall(r"MODEL_ARENA_BYTES (\d+)", (folder / "model.h").read_text())[0])


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise BenchmarkError(f"{command[0]} failed: {result.stderr.strip()[-2000:]}")
    return result.stdout
