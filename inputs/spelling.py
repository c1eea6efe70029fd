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

# N is a digit, T groups thousands, and D is the decimal mark.
_WRITTEN = r"[-+]?((([1-9]N{0,2}(TN{2,3})*TN{3}|N+)(DN*)?|DN+)(e[-+]?N+)?|inf|infinity)"
_WRITTEN = _WRITTEN.replace("N", "[0-9]")  # \d would take digits that Arrow cannot parse
NUMBERS = {
    ".": _WRITTEN.replace("T", ",").replace("D", r"\."),
    ",": _WRITTEN.replace("T", r"\.").replace("D", ","),
}
FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # to ASCII
POINT_IS_DECIMAL = re.compile(r"\.(?!\d{3}$)|^[-+]?(0|\d{4,})?\.")  # of a plain number
SUMMARY = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|average|mean)\W*")
EMPTY, NOTHING = pa.scalar("", pa.large_string()), pa.scalar(None, pa.large_string())
MOST_SUMMARY_ROWS, MOST_SUMMED_COLUMNS, FEWEST_SUMMED = 3, 50, 5


def interpret(
    cells: Cells,
    names: Sequence[str],
    categorical: Collection[str],
    asked: Spelling,
    remembered: Mapping[str, str] | None = None,
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The named columns, with numbers as floats and dates in ISO, and the style of each.

    A style is a decimal mark or an order of day and month. A column's own cells settle it, or else
    a flag, or the file's other columns, or the style `remembered` from training. A column with
    stray cells stays text.
    """
    categorical, remembered = set(categorical), remembered or {}
    numbers = Numbers(cells, [name for name in names if name not in categorical])
    styles = _settle(numbers.marks, asked.decimal, remembered)
    columns: dict[str, Any] = {}
    orders = {}
    for name in names:
        if name in numbers.marks:
            columns[name] = numbers.read(name, styles.get(name))
            continue
        columns[name] = cells.series(name)
        sample = cells.columns[name].unique()[:50].to_pylist()
        respells = name not in categorical or asked.date_order
        if respells and dates.may_hold_dates(sample):
            orders[name] = dates.possible_orders(columns[name])

    of_dates = {name: found for name, found in orders.items() if found is not None}
    styles |= _settle(of_dates, asked.date_order, remembered)
    for name, possible in of_dates.items():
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
        name: sure.get(name) or flagged or of_file or remembered.get(name) for name in evidence
    }
    return {name: style for name, style in settled.items() if style}


class Numbers:
    """Those of the named columns that are mostly numbers.

    `marks` has the decimal marks that each one's cells call for.
    """

    def __init__(self, cells: Cells, names: Sequence[str]) -> None:
        self.cells, self.marks = cells, dict[str, set[str]]()
        self.plain, others = dict[str, Array](), list[str]()
        for name in names:
            column = cells.columns[name]
            values = _plain_numbers(column)
            if values is None:
                others.append(name)
                continue
            self.plain[name] = values
            self.marks[name] = {"."} if _shows_a_point(column) else set()
        self.codes: dict[str, Array] = {}
        if others:
            self._read_distinct_cells(others)

    def _read_distinct_cells(self, names: list[str]) -> None:
        """Of all columns at once, so that a wide table costs no more than a long one."""
        joined = pa.concat_arrays([self.cells.columns[name] for name in names]).dictionary_encode()
        self.text = joined.dictionary.to_pandas()
        self.missing = is_missing(self.text).to_numpy()
        bare = _bare(self.text)
        self.values = {mark: _parse(bare, mark) for mark in NUMBERS}
        point, comma = (~np.isnan(values) for values in self.values.values())
        self.unclear = point & comma & bare.str.contains(",", regex=False).to_numpy()
        for name, codes in zip(
            names, joined.indices.to_numpy().reshape(len(names), -1), strict=True
        ):
            used = np.unique(codes[~self.missing[codes]])
            if 2 * np.count_nonzero(point[used] | comma[used]) > len(used):
                needs = {".": point[used] & ~comma[used], ",": comma[used] & ~point[used]}
                self.marks[name] = {mark for mark, cells in needs.items() if cells.any()}
                self.codes[name] = codes

    def values_of(self, name: str, mark: str | None) -> Array:
        """NaN where a cell is no number. The mark decides only where a cell fits both."""
        if name in self.codes:
            point, comma = (values[self.codes[name]] for values in self.values.values())
        elif mark == "," and self._has_points(name):
            point, comma = self.plain[name], _parse(self.cells.series(name), mark)
        else:
            return self.plain[name]
        first, second = (comma, point) if mark == "," else (point, comma)
        return np.where(np.isnan(first), second, first)

    def _has_points(self, name: str) -> bool:
        column = self.cells.columns[name]
        return column.type != pa.float64() and pc.any(pc.match_substring(column, ".")).as_py()

    def read(self, name: str, mark: str | None) -> Array | pd.Series:
        """Floats, or where some cells are strays, text in which the numbers are plain."""
        values = self.values_of(name, mark)
        if name in self.plain:
            return values
        codes = self.codes[name]
        if not mark and (unclear := self.unclear[codes]).any():
            raise Refusal(
                f"in the column {name!r}, is the comma of {self.text[codes[unclear.argmax()]]!r} "
                f"a decimal mark? Say --decimal , or --decimal ."
            )
        if (self.missing[codes] | ~np.isnan(values)).all():
            return values
        text = self.cells.series(name)
        is_changed = ~np.isnan(values) & (values != as_numbers(text)[0])
        return text.mask(is_changed, pd.Series(values, text.index).astype(str))


def _plain_numbers(column: pa.Array) -> Array | None:
    """The quick way, for a column of nothing but numbers as Python writes them."""
    with contextlib.suppress(pa.ArrowInvalid):
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    with contextlib.suppress(pa.ArrowInvalid):
        filled = pc.if_else(pc.equal(column, EMPTY), NOTHING, column)
        return filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def _shows_a_point(column: pa.Array) -> bool:
    """1.25 does, but 1.250 may group thousands."""
    if column.type == pa.float64():
        return False
    if any(POINT_IS_DECIMAL.search(cell) for cell in column[:5].to_pylist()):
        return True
    dotted = column.filter(pc.match_substring(column, ".")).unique()
    return any(POINT_IS_DECIMAL.search(cell) for cell in dotted[:20_000].to_pylist())


def _bare(text: pd.Series) -> pd.Series:
    """Without currency and percent signs, digit spacing, or an accountant's ways with a minus."""
    text = text.str.translate(FULL_WIDTH)  # not NFKC, which would make 102 of 10²
    text = text.str.replace("[$€£¥₹%'’\\s\u00a0\u202f]", "", regex=True).str.replace("−", "-")
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return text.str.replace(r"^(.*\d)-$", r"-\1", regex=True).str.lower()


def _parse(bare: pd.Series, mark: str) -> Array:
    """1.234,5 or 1,234.5 as 1234.5, and any other cell as NaN."""
    fitting = bare.where(bare.str.fullmatch(NUMBERS[mark]))
    plain = fitting.str.replace("." if mark == "," else ",", "").str.replace(",", ".")
    return pa.array(plain).cast(pa.float64()).to_numpy(zero_copy_only=False)


def without_totals(cells: Cells, texts: Collection[str]) -> tuple[Cells, list[str]]:
    """Leaves out the last rows where they sum up the others, with a note. `texts` are free text."""
    names = [name for name in cells.columns if name not in texts][:MOST_SUMMED_COLUMNS]
    numbers = Numbers(cells, names)
    marks = _settle(numbers.marks, None, {})
    values = [numbers.values_of(name, marks.get(name)) for name in numbers.marks]
    columns, rows = [cells.columns[name] for name in names], len(cells.index)
    for start in range(max(2, rows - MOST_SUMMARY_ROWS), rows):
        if all(_sums_up(columns, values, row, start) for row in range(start, rows)):
            places = ", ".join(str(place + 1) for place in cells.index[start:])
            return cells.head(start), [f"Left out as a total: data row {places}"]
    return cells, []


def _sums_up(columns: list[pa.Array], numbers: list[Array], row: int, data_rows: int) -> bool:
    """Half of a total row's numbers are sums. Any two of a sum, a gap and the word also tell."""
    has_gap = says_so = False
    for column in columns:
        cell = column[row].as_py()
        has_gap |= cell in (None, "")
        if isinstance(cell, str) and SUMMARY.fullmatch(cell):
            says_so |= not pc.any(pc.equal(column[:data_rows], cell)).as_py()
    sums = [
        _is_sum(values[row], values[:data_rows], or_mean=says_so)
        for values in numbers
        if not np.isnan(values[row])
    ]
    return 2 * sum(sums) >= max(1, len(sums)) or any(sums) + has_gap + says_so >= 2


def _is_sum(value: float, above: Array, or_mean: bool) -> bool:
    above = above[np.isfinite(above)]
    if np.count_nonzero(above) < FEWEST_SUMMED:
        return False
    if or_mean and np.isclose(value, above.mean(), rtol=0.01):
        return True
    return bool(np.isclose(value, above.sum(), rtol=1e-3) and abs(value) > abs(above).max())
