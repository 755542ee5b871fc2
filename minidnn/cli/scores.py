"""How well a network does on labelled images."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.classify import class_labels, probabilities
from minidnn.cli import console
from minidnn.data import Dataset
from minidnn.data.parts import listing
from minidnn.network import Network

# A confusion matrix of more classes would not fit a terminal.
WIDEST_MATRIX = 25
LISTED_CONFUSIONS = 20


class Scores:
    """`data` numbers its classes as the network does. `part` says which images these are."""

    def __init__(self, net: Network, data: Dataset, part: str) -> None:
        self.data, self.part, self.names = data, part, class_labels(net)
        best = [(rows.argmax(axis=1), rows.max(axis=1)) for rows in probabilities(net, data.x)]
        self.predicted, self.probability = map(np.concatenate, zip(*best, strict=True))
        # A row for each true class, and a column for each predicted one.
        self.confusion = np.zeros((len(self.names),) * 2, np.int32)
        np.add.at(self.confusion, (data.y, self.predicted), 1)
        self.sizes = self.confusion.sum(axis=1).tolist()
        self.accuracy = int(self.confusion.trace()) / len(data)
        self.baseline = max(self.sizes) / len(data)
        self.recall = {
            name: right / size if size else None
            for name, right, size in zip(
                self.names, self.confusion.diagonal().tolist(), self.sizes, strict=True
            )
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "baseline": self.baseline,
            "recall": self.recall,
            "samples": len(self.data),
            "scored": self.part,
            "class_names": self.names,
            "confusion": self.confusion.tolist(),
        }

    def lines(self, with_confusion: bool = False) -> list[str]:
        rows: list[list[Any]] = [["class", "images", "recall"]]
        for name, size in zip(self.names, self.sizes, strict=True):
            rows.append([name, size, f"{self.recall[name]:.1%}" if size else "-"])
        images = console.count(
            len(self.data), "image" if self.part == "all" else f"{self.part} image"
        )
        majority = self.names[int(np.argmax(self.sizes))]
        return [
            *([*self._confusion_lines(), ""] if with_confusion else []),
            *console.table(rows, "<>>"),
            "",
            f"Accuracy {self.accuracy:.1%} on {images}",
            f"Majority-class baseline {self.baseline:.1%} (always answering {majority})",
        ]

    def warn_of_false_success(self) -> None:
        missed = [name for name, recall in self.recall.items() if recall == 0]
        if self.accuracy <= self.baseline < 1:
            console.warn("the model does no better than always answering the largest class")
        elif missed:
            console.warn(f"the model recognises no image of {listing(missed)}")

    def _confusion_lines(self) -> list[str]:
        rows: list[list[Any]]
        if len(self.names) <= WIDEST_MATRIX:
            rows = [["true class", *map(str, range(len(self.names)))]]
            digits = len(str(len(self.names) - 1))
            for index, counts in enumerate(self.confusion.tolist()):
                rows.append([f"{index:{digits}} {self.names[index]}", *counts])
            title = "Confusion matrix, with a column for each predicted class:"
            return [title, *console.table(rows, "<" + ">" * len(self.names))]
        wrong = [
            [self.names[true], self.names[predicted], int(self.confusion[true, predicted])]
            for true, predicted in np.argwhere(self.confusion)
            if true != predicted
        ]
        rows = sorted(wrong, key=lambda row: row[2], reverse=True)[:LISTED_CONFUSIONS]
        title = "The most frequent confusions (--json and --report give the whole matrix):"
        return [title, *console.table([["true class", "predicted", "images"], *rows], "<<>")]
