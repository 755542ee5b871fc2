"""`minidnn info`."""

from __future__ import annotations

import argparse
from typing import Any

from minidnn.classify import PIXEL_RANGE, noun_of, sample_rate_of
from minidnn.cli import console
from minidnn.diagnostics.reports import parameter_count, summary
from minidnn.quantization.model import Int8Model
from minidnn.quantization.summary import summary as int8_summary
from minidnn.recipes import imagenet, phases
from minidnn.recipes.opening import open_model
from minidnn.recipes.record import Record, is_unfinished, position


def run(options: argparse.Namespace) -> int:
    net = open_model(options.model, options.backend or "auto", console.VOICE)
    record = Record.of(net)
    layers: list[dict[str, Any]] = [
        {
            "name": layer.name,
            "type": type(layer).__name__,
            "output_shape": layer.output.shape,
            "parameters": parameter_count(net, layer),
        }
        for layer in net.layers
    ]
    result = {
        "input_shape": net.input_shape,
        "output_shape": net.output_shape,
        "data_format": net.data_format,
        "sample_rate": sample_rate_of(net),
        "class_names": net.class_names,
        "parameters": sum(layer["parameters"] for layer in layers),
        "layers": layers,
        "int8": isinstance(net, Int8Model),
        "backend": net.backend,
        "epochs": net.epoch,
        "finished": not is_unfinished(net),
        "options": record and record.options,
        "history": record and record.history,
    }

    lines = (int8_summary(net) if isinstance(net, Int8Model) else summary(net)).split("\n")
    if net.class_names:
        lines.append(f"Classes: {', '.join(net.class_names)}")
    if pixel_range := net.metadata.get(PIXEL_RANGE):
        lines.append("Takes pixels from {} to {}".format(*pixel_range))
    if noun_of(net) == "sound" and (rate := sample_rate_of(net)):
        lines.append(f"Takes {net.input.shape[0] / rate:.3g} seconds of sound at {rate} Hz")
    if credit := net.metadata.get(imagenet.CREDIT):
        lines.append(f"Began as {credit}")
    if net.optimizer:
        lines += [f"Optimizer: {net.optimizer!r}", f"Loss: {net.loss!r}"]
    if record:
        is_discarded = record.phase == phases.KEPT_HEAD and record.options.get("unfreeze")
        accuracies = None if is_discarded else record.history.get("val_accuracy")
        lines.append(
            f"Trained to {position(net)} with batch size {record.options['batch_size']} "
            f"and seed {record.options['seed']}"
            + (f": {accuracies[-1]:.1%} on unseen {noun_of(net)}s" if accuracies else "")
            + (": only the first phase was kept" if is_discarded else "")
        )
    console.show(options, result, lines)
    return 0
