"""`minidnn export`. The ending of the name chooses the format."""

from __future__ import annotations

import argparse
import os

import minidnn as nn
from minidnn.classify import sample_rate_of
from minidnn.cli import console
from minidnn.errors import ArgumentError
from minidnn.interop.c import header
from minidnn.interop.preprocessing import image_rule
from minidnn.recipes.opening import is_onnx, open_model


def run(options: argparse.Namespace) -> int:
    net = open_model(options.model, "numpy", console.VOICE)
    is_model = os.path.exists(options.out) and os.path.samefile(options.out, options.model)
    if is_model or options.out.lower().endswith(".mdnn"):
        raise ArgumentError(
            f"{options.out} names a model, not an export: end the name in .onnx or .c"
        )
    is_c = options.out.lower().endswith((*header.SOURCE_ENDINGS, ".h"))
    files, wrote = (_as_c if is_c else _as_onnx)(net, options.out)
    rule = image_rule(net)
    result = {
        **files,
        "input_shape": net.input_shape,
        "data_format": net.data_format,
        "sample_rate": sample_rate_of(net),
        "class_names": net.class_names,
        "preprocessing": rule,
    }
    console.show(options, result, [wrote, rule["description"]] if rule else [wrote])
    return 0


def _as_onnx(net: nn.Network, out: str) -> tuple[dict[str, str], str]:
    if os.path.isfile(out) and not is_onnx(out):
        raise ArgumentError(f"{out} exists, and export replaces only .onnx files and its own C")
    nn.to_onnx(net, out, probabilities=True)
    return {
        "path": out
    }, f"Wrote {out}: it takes float32 batches of {_input(net)}, and gives probabilities"


def _as_c(net: nn.Network, out: str) -> tuple[dict[str, str], str]:
    names = header.Names.of(out)
    for path in (names.source_path, names.header_path):
        if os.path.isfile(path) and not header.is_ours(path):
            raise ArgumentError(f"{path} exists, and export replaces only C that it wrote")
    nn.to_c(net, out)
    wrote = (
        f"Wrote {out} and {names.header_path}: {names.prefix}_run takes one float32 sample of "
        f"{_input(net)}, and gives the network's outputs, with no softmax added"
    )
    return {"path": out, "header": names.header_path}, wrote


def _input(net: nn.Network) -> str:
    rate = sample_rate_of(net)
    sound = f", of sound from -1 to 1 at {rate} Hz" if rate else ""
    return f"{net.input_shape}, {net.data_format.replace('_', ' ')}{sound}"
