"""How a table writes numbers and dates, and whether a row of totals follows its data."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import Refusal
from common.options import Spelling
from inputs import dates
from inputs.cells import as_numbers, is_missing
from inputs.table_files import Cells
from methods import Array

# T groups thousands, and D is the decimal mark.
_WRITTEN = r"[-+]?(([1-9]\d{0,2}(T\d{2,3})*T\d{3}|\d+)(D\d*)?|D\d+)([eE][-+]?\d+)?"
NUMBERS = {
    ".": _WRITTEN.replace("T", ",").replace("D", r"\."),
    ",": _WRITTEN.replace("T", r"\.").replace("D", ","),
}
POINT_IS_DECIMAL = re.compile(r"\.(?!\d{3}$)|^[-+]?(0|\d{4,})?\.")  # of a plain number
SUMMARY = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|average|mean)\b.{0,20}")
MOST_SUMMARY_ROWS, MOST_SUMMED_COLUMNS = 3, 50


def interpret(
    cells: Cells,
    names: Sequence[str],
    categorical: Collection[str],
    asked: Spelling,
    remembered: Mapping[str, str] | None = None,
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The named columns, with numbers as floats and dates in ISO, and the style of each.

    A style is a decimal mark or an order of day and month. A flag settles it, or else the column's
    own cells, or the file's other columns, or the style `remembered` from training. A column with
    stray cells stays text.
    """
    remembered = remembered or {}
    columns: dict[str, Any] = {}
    marks: dict[str, set[str]] = {}
    orders: dict[str, set[str]] = {}
    for name in names:
        column = cells.columns[name]
        if name in categorical:
            columns[name] = cells.series(name)
        elif (plain := _plain_numbers(column)) is not None:
            columns[name] = plain
            if column.type != pa.float64():
                marks[name] = {"."} if _shows_a_point(column) else set()
        else:
            columns[name] = text = cells.series(name)
            if (found := _possible_marks(text)) is not None:
                marks[name] = found
            elif (found := _possible_orders(text)) is not None:
                orders[name] = found

    styles = _settle(marks, asked.decimal, remembered)
    for name in marks:
        if isinstance(columns[name], pd.Series) or styles.get(name) == ",":
            columns[name] = _respell_numbers(cells.series(name), styles.get(name))
    styles |= _settle(orders, asked.date_order, remembered)
    for name, possible in orders.items():
        if possible and name not in styles:
            raise dates.ambiguous(name, columns[name])
        columns[name] = dates.in_iso(columns[name], styles.get(name, "dmy"))
    return pd.DataFrame(columns, cells.index), styles


def _settle(
    evidence: dict[str, set[str]], flagged: str | None, remembered: Mapping[str, str]
) -> dict[str, str]:
    sure = {name: min(styles) for name, styles in evidence.items() if len(styles) == 1}
    news = {style for name, style in sure.items() if style != remembered.get(name)}
    of_file = min(news) if len(news) == 1 else None
    settled = {
        name: flagged or sure.get(name) or of_file or remembered.get(name) for name in evidence
    }
    return {name: style for name, style in settled.items() if style}


def _plain_numbers(column: pa.Array) -> Array | None:
    """The quick way, for a column of nothing but numbers as Python writes them."""
    with contextlib.suppress(pa.ArrowInvalid):
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    with contextlib.suppress(pa.ArrowInvalid):
        filled = pc.if_else(pc.equal(column, ""), None, column)
        return filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def _shows_a_point(column: pa.Array) -> bool:
    """1.25 does, but 1.250 may group thousands."""
    if any(POINT_IS_DECIMAL.search(cell) for cell in column[:5].to_pylist()):
        return True
    dotted = column.filter(pc.match_substring(column, ".")).unique()
    return any(POINT_IS_DECIMAL.search(cell) for cell in dotted[:20_000].to_pylist())


def _bare(values: pd.Series) -> pd.Series:
    """Without currency and percent signs, digit spacing, or an accountant's ways with a minus."""
    values = values.str.replace("[$€£¥₹%'’\\s\u00a0\u202f]", "", regex=True).str.replace("−", "-")
    values = values.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return values.str.replace(r"^(.*\d)-$", r"-\1", regex=True)


def _possible_marks(text: pd.Series) -> set[str] | None:
    """None unless most cells are numbers. Else the decimal marks that some of them need."""
    values = text.drop_duplicates().head(20_000)
    values = _bare(values[~is_missing(values)])
    point, comma = (values.str.fullmatch(pattern) for pattern in NUMBERS.values())
    if (point | comma).sum() <= len(values) / 2:
        return None
    needs = {".": point & ~comma, ",": comma & ~point}
    return {mark for mark, cells in needs.items() if cells.any()}


def _possible_orders(text: pd.Series) -> set[str] | None:
    sample = text.drop_duplicates().head(50).tolist()
    return dates.possible_orders(text) if dates.may_hold_dates(sample) else None


def _respell_numbers(text: pd.Series, mark: str | None) -> pd.Series:
    """1.234,5 and $1,234.5 as 1234.5."""
    bare = _bare(text)
    commas = text[bare.str.fullmatch(r"[-+]?[\d.]*,[\d.,]+")]
    if not mark and len(commas):
        raise Refusal(
            f"in the column {text.name!r}, is the comma of {commas.iloc[0]!r} a decimal mark? Say "
            f"--decimal , or --decimal ."
        )
    plain = bare.str.replace("." if mark == "," else ",", "").str.replace(",", ".")
    respelled = plain.where(bare.str.fullmatch(NUMBERS[mark or "."]), text)
    numbers, strays = as_numbers(respelled)
    return numbers if strays.empty else respelled


def without_totals(cells: Cells, texts: Collection[str]) -> tuple[Cells, list[str]]:
    """Leaves out the last rows where they sum up the others, with a note. `texts` are free text."""
    names = [name for name in cells.columns if name not in texts]
    rows = len(cells.index)
    for start in range(max(2, rows - MOST_SUMMARY_ROWS), rows):
        if all(_sums_up(cells, names, row, start) for row in range(start, rows)):
            numbers = ", ".join(str(place + 1) for place in cells.index[start:])
            return cells.head(start), [f"Left out as a total: data row {numbers}"]
    return cells, []


def _sums_up(cells: Cells, names: list[str], row: int, data_rows: int) -> bool:
    """Most of a total row's numbers are sums. One that says so needs only a sum or a gap."""
    says_so, has_gap, sums = False, False, list[bool]()
    for name in names[:MOST_SUMMED_COLUMNS]:
        column = cells.columns[name]
        cell, above = column[row].as_py(), column[:data_rows]
        if cell in (None, ""):
            has_gap = True
        elif isinstance(cell, str) and SUMMARY.fullmatch(cell):
            says_so |= not pc.any(pc.equal(above, cell)).as_py()
        elif re.search(r"\d", str(cell)) and not re.search(r"[A-Za-z]{2}", str(cell)):
            sums.append(_is_sum(cells.series(name), row, data_rows, or_mean=says_so))
    if says_so:
        return has_gap or any(sums)
    return any(sums) and (has_gap or 2 * sum(sums) >= len(sums))


def _is_sum(column: pd.Series, row: int, data_rows: int, or_mean: bool) -> bool:
    if column.dtype != float:
        plain = _plain_numbers(pa.array(column))
        marks = _possible_marks(column) if plain is None else set()
        if marks is None:
            return False
        if plain is None or column.iloc[row].count(".") > 1:
            column = as_numbers(_respell_numbers(column, min(marks, default=".")))[0]
        else:
            column = pd.Series(plain)
    value, above = column.iloc[row], column.iloc[:data_rows].dropna().to_numpy()
    if np.count_nonzero(above) < 5 or not np.isfinite(above).all():
        return False
    if or_mean and np.isclose(value, above.mean(), rtol=0.01):
        return True
    return bool(np.isclose(value, above.sum(), rtol=1e-3) and abs(value) > abs(above).max())
