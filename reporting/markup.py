"""Tables as CSV, Markdown and LaTeX, in which users' names stay text."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from common import files
from methods import Array

LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "±": r"$\pm$",
}


def _no_formula(value: object) -> object:
    """A spreadsheet would run =A1 or -x; a leading apostrophe keeps it text.

    Numbers such as -1 are safe.
    """
    if not isinstance(value, str) or re.fullmatch(r"[-+]?[\d.]*( ± [\d.]+)?", value):
        return value
    return f"'{value}" if re.match(r"[=+\-@\t\r]", value) else value


def csv_text(frame: pd.DataFrame, header: bool = True) -> str:
    """Through Arrow, which writes millions of probabilities ten times faster than pandas."""
    frame = frame.rename(columns=_no_formula)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        safe = {value: _no_formula(value) for value in frame[name].dropna().unique()}
        frame[name] = frame[name].map(safe)
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    plain = not any(re.search(r'[",\r\n]', name) for name in table.column_names)
    quoting = "none" if plain else "needed"
    options = pyarrow.csv.WriteOptions(include_header=header, quoting_header=quoting)
    pyarrow.csv.write_csv(table, file := io.BytesIO(), options)
    return file.getvalue().decode()


def markdown(text: object) -> str:
    """An underscore inside a word has no meaning in Markdown, so it stays bare."""
    special = r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )"
    escaped = re.sub(special, r"\\\g<0>", " ".join(str(text).split()))
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # or it would start a list


def latex(text: object) -> str:
    return "".join(LATEX.get(char, char) for char in " ".join(str(text).split()))


def _cells(
    frame: pd.DataFrame, escape: Callable[[object], str], bold: str, best: Array | None
) -> list[list[str]]:
    """The heading, then each row."""
    rows = [
        list(map(escape, row))
        for row in [frame.columns, *frame.astype(object).fillna("").to_numpy()]
    ]
    for row, column in np.argwhere(best) if best is not None else ():
        rows[row + 1][column] = bold.replace("TEXT", rows[row + 1][column])
    return rows


def markdown_table(frame: pd.DataFrame, best: Array | None = None) -> str:
    head, *body = [f"| {' | '.join(row)} |" for row in _cells(frame, markdown, "**TEXT**", best)]
    return "\n".join([head, "|" + "---|" * frame.shape[1], *body])


def latex_table(frame: pd.DataFrame, best: Array | None = None) -> str:
    head, *body = [" & ".join(row) + r" \\" for row in _cells(frame, latex, r"\textbf{TEXT}", best)]
    start = r"\begin{tabular}{" + "l" * frame.shape[1] + "}"
    return "\n".join([start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def _highest(frame: pd.DataFrame, columns: Sequence[str], across: bool) -> Array:
    """A mask of the best score in each of these columns, or in each row. The oracle never wins."""
    pattern = r"(?:^|/ )([\d.]+)(?: ± [\d.]+)?$"  # of "average / worst", the worst decides
    cells = frame[list(columns)].astype(str)
    scores = cells.apply(lambda one: one.str.extract(pattern)[0]).astype(float)
    scores.loc[frame.iloc[:, 0].str.endswith("[oracle]")] = np.nan
    is_best = scores.eq(scores.max(axis=int(across)), axis=int(not across))
    return is_best.reindex(columns=frame.columns, fill_value=False).to_numpy()


def table(
    frame: pd.DataFrame,
    path: Path,
    names: Mapping[str, str] | None = None,
    best: Sequence[str] = (),
    across: bool = False,
) -> str:
    """Saves CSV and LaTeX, and returns Markdown.

    The last two get readable `names`, and the best score of the columns `best` in bold.
    """
    files.write(path.with_name(f"{path.name}.csv"), csv_text(frame))
    highest = _highest(frame, best, across) if len(best) else None
    if names:
        frame = frame.replace({frame.columns[0]: dict(names)}).rename(columns=dict(names))
    files.write(path.with_name(f"{path.name}.tex"), latex_table(frame, highest))
    return markdown_table(frame, highest)


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {markdown(line)}" for line in lines)
