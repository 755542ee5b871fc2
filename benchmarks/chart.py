"""The speed-ups as one picture: a panel of bars for each table that has them."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import Table

FASTER, SLOWER, FAINT = "#2f6fb0", "#d9822b", "#777777"
PANEL_WIDTH, BAR_HEIGHT, PANEL_MARGIN, CAPTION_HEIGHT = 6.0, 0.24, 0.8, 0.7  # Inches.
CAPTION_LETTERS_PER_INCH = 16


def draw(tables: Sequence[Table], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    panels = [table for table in tables if table.bars]
    if not panels:
        return
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    bars = max(len(table.bars) for table in panels)
    width, height = columns * PANEL_WIDTH, rows * (bars * BAR_HEIGHT + PANEL_MARGIN)
    layout = ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.08)
    figure = Figure((width, height + CAPTION_HEIGHT), layout=layout)
    for number, table in enumerate(panels, 1):
        _panel(figure.add_subplot(rows, columns, number), table)

    paragraphs = [
        "The peer's time over minidnn's: longer is better. The dashed line marks equal speed.",
        *dict.fromkeys(table.machine for table in panels),
    ]
    letters = round(width * CAPTION_LETTERS_PER_INCH)
    caption = "\n".join(textwrap.fill(paragraph, letters) for paragraph in paragraphs)
    figure.supxlabel(caption, fontsize=8, color=FAINT)
    figure.savefig(path, dpi=120)


def _panel(axes: Any, table: Table) -> None:
    ratios = list(table.bars.values())
    places = range(len(ratios))
    axes.barh(places, ratios, 0.7, color=[FASTER if ratio >= 1 else SLOWER for ratio in ratios])
    axes.axvline(1, color=FAINT, linewidth=0.8, linestyle="--")
    for place, ratio in enumerate(ratios):
        axes.text(1, place, f"{ratio:.2f}×", transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(places, list(table.bars))
    axes.set(xlim=(0, 1.03 * max(*ratios, 1)), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_title(textwrap.fill(table.title, 50), loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
