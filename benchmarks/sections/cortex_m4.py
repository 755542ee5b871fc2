"""int8 networks as the firmware of examples/firmware, under QEMU."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import minidnn as nn
from benchmarks.results import Table
from benchmarks.sections import Session
from benchmarks.workloads import NETWORKS, SMALL, network, random_data
from minidnn.buffers import Array

FIRMWARE = Path(__file__).parents[2] / "examples" / "firmware"
# Instructions, and bytes of RAM with the input, of CMSIS-NN at commit 99f736a6.
CMSIS_NN = {
    "lenet": (2_114_443, 5_880),
    "convnet": (5_966_025, 27_040),
    "cifar": (24_849_920, 40_960),
    "resnet8": (28_774_483, 49_728),
    "dscnn": (7_412_879, 16_000),
}


def cortex_m4(session: Session) -> Iterator[Table]:
    table = Table(
        "int8 on a Cortex-M4",
        "Instructions of one inference, counted under QEMU with gcc -O3; they are not cycles. The "
        "bytes were checked against `predict_int8`. RAM is the input, the arena and the stack; "
        "code is the whole firmware's. The shares are of CMSIS-NN's figures (commit 99f736a6, gcc "
        "12.2, -O3), which were recorded in the same way and are not rerun. Its RAM has the "
        "input, and whole tensors reused ideally.",
        ["network", "instructions", "of CMSIS-NN", "RAM, bytes", "of CMSIS-NN", "code, bytes"],
    )
    with ThreadPoolExecutor(2) as pool:
        table.rows.extend(pool.map(row, session.chosen(SMALL)))
    yield table


def row(name: str) -> list[str]:
    x, _ = random_data(NETWORKS[name].input_shape, 16)
    net = nn.quantize(network(name, "numpy"), x)
    samples = net.quantize_input(x[:2])
    with tempfile.TemporaryDirectory() as folder:
        nn.to_c(net, Path(folder, "model.c"))
        outputs, figures = emulated(Path(folder), samples)
    if not np.array_equal(outputs, net.predict_int8(samples)):
        raise RuntimeError(f"{name}: the firmware's bytes differ from Python's")
    ours = figures["instructions"], samples[0].size + figures["arena"] + figures["stack"]
    pairs = zip(ours, CMSIS_NN[name], strict=True)
    cells = [cell for own, theirs in pairs for cell in (f"{own:,}", f"{own / theirs:.2f}")]
    return [name, *cells, f"{figures['code']:,}"]


def emulated(folder: Path, samples: Array) -> tuple[Array, dict[str, int]]:
    """The outputs of the folder's model.c, and what was measured."""
    rows = (", ".join(map(str, sample.ravel())) for sample in samples)
    (folder / "samples.h").write_text("".join(f"{{{row}}},\n" for row in rows))
    printed = subprocess.check_output([FIRMWARE / "run.sh", folder], text=True)
    lines = [line.split() for line in printed.splitlines() if not line.startswith("qemu")]
    figures = {label: int(numbers[0]) for label, *numbers in lines[len(samples) :]}
    sizes = subprocess.check_output(["arm-none-eabi-size", "-A", folder / "firmware.elf"]).split()
    figures["code"] = int(sizes[sizes.index(b".text") + 1])
    return np.array([line[1:] for line in lines[: len(samples)]], int), figures
