"""`minidnn evaluate`."""

from __future__ import annotations

import argparse
import time

from minidnn.cli import console, files, report, scores
from minidnn.recipes.opening import load_for
from minidnn.recipes.scores import Scores, images_to_score


def run(options: argparse.Namespace) -> int:
    net = files.open_classifier(options.model, options.backend)
    report.check(options.report)
    data = load_for(net, options.data)
    data, part = images_to_score(net, data, options.data, console.VOICE, options.all)
    start = time.perf_counter()
    found = Scores(net, data, part)
    result = {"seconds": time.perf_counter() - start}
    lines = [*scores.confusion_lines(found), "", *scores.recall_lines(found)]
    scores.show(options, net, found, result, lines)
    return 0
