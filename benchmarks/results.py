"""Tables of results: as Markdown, and kept in a folder so that separate runs add up."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path


@dataclasses.dataclass
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]] = dataclasses.field(default_factory=list)
    # For the chart: each row's speed-up.
    bars: dict[str, float] = dataclasses.field(default_factory=dict)
    machine: str = ""

    def markdown(self) -> str:
        widths = [max(3, *map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
        lines = []
        for first, *rest in (self.header, rule, *self.rows):
            cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
            lines.append(f"| {' | '.join(cells)} |")
        return "\n".join([f"### {self.title}", "", self.note, "", *lines, ""])


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(digits, 0)}f}"


def store(folder: Path, section: str, tables: Sequence[Table], order: Sequence[str]) -> list[Table]:
    """Replace one section's results, rewrite results.md, and return every table in the folder."""
    path = folder / "results.json"
    sections = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    sections[section] = list(map(dataclasses.asdict, tables))
    path.write_text(json.dumps(sections, indent=1) + "\n", encoding="utf-8")

    known = [Table(**fields) for name in order for fields in sections.get(name, [])]
    parts, machine = [], None
    for table in known:
        if table.machine != machine:
            machine = table.machine
            parts.append(f"Measured on {machine}\n")
        parts.append(table.markdown())
    (folder / "results.md").write_text("\n".join(parts), encoding="utf-8")
    return known
