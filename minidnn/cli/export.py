"""`minidnn export`."""

from __future__ import annotations

import argparse
import os

import minidnn as nn
from minidnn.cli import console
from minidnn.errors import ArgumentError
from minidnn.interop.preprocessing import image_rule
from minidnn.recipes.opening import is_onnx, open_model


def run(options: argparse.Namespace) -> int:
    net = open_model(options.model, "numpy", console.VOICE)
    is_model = os.path.exists(options.out) and os.path.samefile(options.out, options.model)
    if is_model or options.out.lower().endswith(".mdnn"):
        raise ArgumentError(f"{options.out} names a model, not an export: end the name in .onnx")
    if os.path.isfile(options.out) and not is_onnx(options.out):
        raise ArgumentError(f"{options.out} exists, and export replaces only .onnx files")
    nn.to_onnx(net, options.out, probabilities=True)
    rule = image_rule(net)
    result = {
        "path": options.out,
        "input_shape": net.input_shape,
        "data_format": net.data_format,
        "class_names": net.class_names,
        "preprocessing": rule,
    }
    wrote = (
        f"Wrote {options.out}: it takes float32 batches of {net.input_shape}, "
        f"{net.data_format.replace('_', ' ')}, and gives probabilities"
    )
    console.show(options, result, [wrote, rule["description"]] if rule else [wrote])
    return 0
