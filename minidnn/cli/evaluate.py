"""`minidnn evaluate`, with which `train` ends too."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np

from minidnn.cli import console, files, report
from minidnn.network import Network
from minidnn.recipes.opening import load_for
from minidnn.recipes.scores import Scores, images_to_score
from minidnn.recipes.wording import count

# A confusion matrix of more classes would not fit a terminal.
WIDEST_MATRIX = 25
LISTED_CONFUSIONS = 20


def run(options: argparse.Namespace) -> int:
    net = files.open_classifier(options.model, options.backend)
    report.check(options.report)
    data = load_for(net, options.data)
    data, part = images_to_score(net, data, options.data, console.VOICE, options.all)
    start = time.perf_counter()
    found = Scores(net, data, part)
    result = {"seconds": time.perf_counter() - start}
    lines = [*confusion_lines(found), "", *class_lines(found)]
    show(options, net, found, result, lines)
    return 0


def show(
    options: argparse.Namespace, net: Network, scores: Scores, own: dict[str, Any], lines: list[str]
) -> None:
    """The end of `train` and of `evaluate`, which add their `own` keys to the JSON."""
    scores.warn_of_false_success(console.VOICE)
    result = {
        "accuracy": scores.accuracy,
        "baseline": scores.baseline,
        "precision": scores.precision,
        "recall": scores.recall,
        "f1": scores.f1,
        "macro_f1": scores.by_class.macro("f1"),
        "samples": len(scores.data),
        "scored": scores.part,
        "class_names": scores.names,
        "confusion": scores.confusion_rows(),
        "backend": net.backend,
    }
    console.show(options, result | own, lines)
    if options.report:
        report.write(options.report, net, scores)


def class_lines(scores: Scores) -> list[str]:
    rows: list[list[Any]] = [["class", f"{scores.noun}s", "recall", "precision", "F1"]]
    for name, size, *shares in scores.class_rows():
        rows.append([name, size, *("-" if share is None else f"{share:.1%}" for share in shares)])
    noun = scores.noun if scores.part == "all" else f"{scores.part} {scores.noun}"
    majority = scores.names[int(np.argmax(scores.sizes))]
    return [
        *console.table(rows, "<>>>>"),
        "",
        f"Accuracy {scores.accuracy:.1%} on {count(len(scores.data), noun)}",
        f"Mean F1 of the classes {scores.by_class.macro('f1'):.1%}",
        f"Majority-class baseline {scores.baseline:.1%} (always answering {majority})",
    ]


def confusion_lines(scores: Scores) -> list[str]:
    names = scores.names
    if len(names) <= WIDEST_MATRIX:
        rows: list[list[Any]] = [["true class", *map(str, range(len(names)))]]
        digits = len(str(len(names) - 1))
        for index, counts in enumerate(scores.confusion_rows()):
            rows.append([f"{index:{digits}} {names[index]}", *counts])
        title = "Confusion matrix, with a column for each predicted class:"
        return [title, *console.table(rows, "<" + ">" * len(names))]
    rows = scores.confusions(LISTED_CONFUSIONS)
    title = "The most frequent confusions (--json gives the whole matrix):"
    return [title, *console.table([["true class", "predicted", f"{scores.noun}s"], *rows], "<<>")]
