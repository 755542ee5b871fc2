"""Time minidnn beside PyTorch, ONNX Runtime and OpenVINO, and print the results as Markdown.

The sides take turns in separate processes on the same two cores, so keep the machine quiet.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import minidnn as nn
from benchmarks import chart, machine, results
from benchmarks.sections import (
    Session,
    cores,
    cortex_m4,
    exported_c,
    gpu,
    memory,
    photos,
    recipe,
    speed,
)
from benchmarks.workers import BenchmarkError, Method, Worker
from benchmarks.workloads import NETWORKS, POOLINGS

SECTIONS = {
    "train": speed.train,
    "predict": speed.predict,
    "pooling": speed.pooling,
    "augmentation": speed.augmentation,
    "numpy": speed.numpy,
    "contention": speed.contention,
    "cores": cores.cores,
    "cortex-m4": cortex_m4.cortex_m4,
    "memory": memory.memory,
    "c": exported_c.c,
    "recipe": recipe.recipe,
    "photos": photos.photos,
    "gpu": gpu.gpu,
}
ON_REQUEST = ("c", "cortex-m4", "recipe", "photos", "gpu")


def parse_options() -> argparse.Namespace:
    usual = [name for name in SECTIONS if name not in ON_REQUEST]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"default: {' '.join(usual)}; or c, recipe, photos",
    )
    add("--only", metavar="NAME,...", help=f"from {', '.join(NETWORKS | POOLINGS)}")
    add("--photos", metavar="DIR", help="for that section: train/CLASS/*.jpg and val/CLASS/*.jpg")
    add("--baseline", type=Path, metavar="PATH", help="also measure this built checkout of minidnn")
    add("--no-peers", action="store_true", help="in train and predict, time minidnn's sides alone")
    add("--rounds", type=int, metavar="N", help=f"turns of each side (default {Method().rounds})")
    add("--quick", action="store_true", help="only show that it runs: the figures mean nothing")
    add("--gpu", action="store_true", help="train on the cupy backend against PyTorch with cuDNN")
    add("--backend", default="avx", help="of the other sections (default avx)")
    add("--out", type=Path, metavar="DIR", help="add to results.md and speed.png in this folder")
    options = parser.parse_args()

    options.sections = options.sections + (["gpu"] if options.gpu else []) or usual
    options.only = options.only.split(",") if options.only else []
    for given, known in ((options.sections, SECTIONS), (options.only, NETWORKS | POOLINGS)):
        for name in given:
            if name not in known:
                parser.error(f"unknown name {name!r}: choose from {', '.join(known)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.baseline:
        options.baseline = options.baseline.resolve()
        if not (options.baseline / "minidnn" / "__init__.py").is_file():
            parser.error(f"--baseline: {options.baseline} is not a checkout of minidnn")
    return options


def check_packages(options: argparse.Namespace) -> None:
    with_peers = set(options.sections) - ({"train", "predict"} if options.no_peers else set())
    needed = ["torch"] if with_peers else []
    needed += ["onnx", "onnxruntime"] if {"predict", "memory", "c"} & with_peers else []
    needed += ["ziglang"] if "c" in with_peers else []
    needed += ["openvino"] if "predict" in with_peers else []
    needed += ["matplotlib"] if options.out else []
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise BenchmarkError(f"this needs more packages: pip install {' '.join(missing)}")


def run(options: argparse.Namespace) -> None:
    check_packages(options)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    if hasattr(os, "sched_setaffinity") and options.sections != ["gpu"]:
        os.sched_setaffinity(0, machine.separate_cores())
    method = Method(1, 0.0, 0.0) if options.quick else Method()
    method = method._replace(rounds=options.rounds or method.rounds)

    older = Worker(checkout=options.baseline) if options.baseline else contextlib.nullcontext()
    with Worker() as ours, Worker() as peer, older as baseline:
        sides = ours, peer, baseline, options.baseline, not options.no_peers
        for section in options.sections:
            backend = "cupy" if section == "gpu" else options.backend
            description = machine.describe(backend)
            if options.quick:
                description += " With --quick: these figures mean nothing."
            print(section, file=sys.stderr)
            session = Session(method, *sides, backend, options.only, options.quick, options.photos)
            tables = []
            for table in SECTIONS[section](session):
                if table.rows:
                    table.machine = description
                    tables.append(table)
                    print(table.markdown(), flush=True)
            if options.out and tables:
                known = results.store(options.out, section, tables, list(SECTIONS))
                chart.draw(known, options.out / "speed.png")
    print(f"Measured on {description}")


if __name__ == "__main__":
    try:
        run(parse_options())
    except (BenchmarkError, nn.MinidnnError, OSError) as error:
        sys.exit(f"benchmarks: {error}")
