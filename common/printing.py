"""Scores and tables as plain text."""

from __future__ import annotations

from typing import Any


def mean_and_spread(scores: Any) -> str:
    """A pandas column of scores in percent, with its standard deviation if there are several."""
    if not scores.count():
        return "-"
    spread = f" ± {100 * scores.std():.1f}" if scores.count() > 1 else ""
    return f"{100 * scores.mean():.1f}{spread}"


def plain_table(rows: list[dict[str, Any]]) -> str:
    """Columns aligned for a terminal. Empty ones are left out."""
    columns = []
    for name in rows[0]:
        cells = [str(row[name]) for row in rows]
        if any(cells):
            width = max(map(len, [name, *cells]))
            columns.append([cell.ljust(width) for cell in [name, *cells]])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
