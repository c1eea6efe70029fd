"""Tables as CSV, Markdown and LaTeX, in which users' names stay text."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from common import files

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
    risky = (
        isinstance(value, str)
        and re.match(r"[=+\-@\t\r]", value)
        and not re.fullmatch(r"[-+]?[\d.]*( ± [\d.]+)?", value)
    )
    return f"'{value}" if risky else value


def csv_text(frame: pd.DataFrame, header: bool = True) -> str:
    """Through Arrow, which writes millions of probabilities ten times faster than pandas."""
    frame = frame.rename(columns=_no_formula)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(
            {value: _no_formula(value) for value in frame[name].dropna().unique()}
        )
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    plain = not any(re.search(r'[",\r\n]', name) for name in table.column_names)
    pyarrow.csv.write_csv(
        table,
        file := io.BytesIO(),
        pyarrow.csv.WriteOptions(
            include_header=header, quoting_header="none" if plain else "needed"
        ),
    )
    return file.getvalue().decode()


def markdown(text: object) -> str:
    """An underscore inside a word has no meaning in Markdown, so it stays bare."""
    return re.sub(
        r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split())
    )


def markdown_table(frame: pd.DataFrame) -> str:
    head, *body = [
        "| " + " | ".join(map(markdown, row)) + " |"
        for row in [frame.columns, *frame.fillna("").to_numpy()]
    ]
    return "\n".join([head, "|" + "---|" * frame.shape[1], *body])


def latex_table(frame: pd.DataFrame) -> str:
    def line(row: Iterable[object]) -> str:
        return (
            " & ".join(
                "".join(LATEX.get(char, char) for char in " ".join(str(cell).split()))
                for cell in row
            )
            + r" \\"
        )

    start = [
        r"\begin{tabular}{" + "l" * frame.shape[1] + "}",
        r"\hline",
        line(frame.columns),
        r"\hline",
    ]
    return "\n".join(
        [*start, *map(line, frame.fillna("").to_numpy()), r"\hline", r"\end{tabular}", ""]
    )


def table(frame: pd.DataFrame, path: Path) -> str:
    """Saves CSV and LaTeX, and returns Markdown."""
    files.write(path.with_name(f"{path.name}.csv"), csv_text(frame))
    files.write(path.with_name(f"{path.name}.tex"), latex_table(frame))
    return markdown_table(frame)


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {markdown(line)}" for line in lines)
