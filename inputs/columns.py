"""A table's input columns: which are numbers, dates, categories, ids or leaks."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from common.errors import Refusal, few
from common.names import TRUTH
from inputs import copies, dates
from inputs.cells import as_numbers, as_text, distinct, same_values
from methods import Array

ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uuid|key|nbr|index|unnamed \d+)$)|[a-z](Id|ID)$")
SERIAL_NAME = re.compile(r"(?i)(id|no|num|number|code)\.?$")
STARTS_AS_NUMBER = re.compile(r"[-+.]*\d")
NUMERIC, DATES, CATEGORICAL = "Numeric", "Dates", "Categorical"
CONSTANT, ID = "Left out as constant", "Left out as an id (--keep uses it)"
FREE_TEXT = "Left out as an id or free text (see --text)"
LARGEST = float(np.finfo(np.float32).max)


def numbers(column: pd.Series) -> Array:
    """Floats, with NaN for a gap. Any other cell is refused."""
    if column.dtype != float:
        values, strays = as_numbers(column.str.lower().map(TRUTH).fillna(column))
        _refuse_strays(strays.rename(column.name), "numeric")
        column = values.rename(column.name)
    values = column.to_numpy()
    if (too_large := abs(values) > LARGEST).any():
        row = column.index[too_large.argmax()] + 1
        raise Refusal(f"the column {column.name!r} is infinite or too large in data row {row}")
    return values


def times(column: pd.Series) -> Array:
    """Times, with NaT for a gap. Any other cell is refused."""
    if column.dtype.kind == "M":
        return column.to_numpy()
    values, strays = dates.from_iso(column)
    _refuse_strays(strays.rename(column.name), "date")
    return values.to_numpy()


def _refuse_strays(strays: pd.Series, kind: str) -> None:
    if len(strays):
        raise Refusal(
            f"the {kind} column {strays.name!r} holds {strays.iloc[0]!r} in data row "
            f"{strays.index[0] + 1}; correct it, or train with the column in --categorical"
        )


def choose(
    frame: pd.DataFrame, in_training: Array, keep: Collection[str], categorical: Collection[str]
) -> tuple[pd.DataFrame, list[str]]:
    """The usable columns, as floats, times or text, and notes on the choices.

    Only training rows decide, and a row that is there twice counts once.
    """
    rows = copies.once_each(in_training, copies.originals(frame, "table"))
    typed: dict[str, Any] = {}
    kinds: dict[str, list[str]] = {}
    for name, column in frame.items():
        kind = CATEGORICAL if name in categorical else _kind(name, column, rows, name in keep)
        kinds.setdefault(kind, []).append(name)
        if kind == NUMERIC:
            typed[name] = numbers(column)
        elif kind == DATES:
            typed[name] = times(column)
        elif kind == CATEGORICAL:
            typed[name] = as_text(column)
    if not typed:
        raise Refusal(
            f"no input column is left ({few(frame) or 'none'} left out); for free text use --text"
        )
    notes = [f"{kind}: {few(names, 40)}" for kind, names in kinds.items()]
    return pd.DataFrame(typed, frame.index), notes


def _kind(name: str, column: pd.Series, rows: Array, keep: bool) -> str:
    if column.dtype == float:
        values = pd.unique(column.to_numpy()[rows])
        count = len(values)
    else:
        codes, spellings = distinct(column)
        cells = [spellings[code] for code in np.unique(codes[rows])]
        values, count = np.empty(0), len(cells)
        if count > 1 and any(STARTS_AS_NUMBER.match(cell) for cell in cells):
            found, strays = dates.from_iso(pd.Series(cells))
            if found.count() > len(strays):
                return DATES
            values = _numbers_among(pd.Series(cells))
    if count == 1 and not keep:
        return CONSTANT
    values = values[~np.isnan(values)]
    numeric = len(values) > 0
    whole = numeric and bool((values == values.round()).all())

    unique_share = count / len(rows)
    if not keep and (whole or not numeric):
        named = ID_NAME.search(name) and unique_share > 0.5
        serial = unique_share == 1 and (SERIAL_NAME.search(name) or _counts_rows(values))
        if named or serial:
            return ID
        if not numeric and unique_share > 0.9:
            return FREE_TEXT
    return NUMERIC if numeric and not (whole and ID_NAME.search(name)) else CATEGORICAL


def _numbers_among(cells: pd.Series) -> Array:
    """None of them where the column is one of words, or of codes such as 250 and V57."""
    values, strays = as_numbers(cells)
    are_codes = len(strays) > 0 and strays.str.fullmatch(r"[A-Z]+\d[\w.]*").all()
    # A few odd cells among many numbers are mistakes, which are then refused by name.
    mostly_numbers = values.count() >= 10 * len(strays)
    return values.to_numpy() if mostly_numbers and not are_codes else np.empty(0)


def _counts_rows(values: Array) -> bool:
    if len(values) < 30:
        return False
    return bool((np.diff(values) > 0).all() or np.ptp(values) < 2 * len(values))


def refuse_leaks(frame: pd.DataFrame, labels: Array, rows: Array, keep: Collection[str]) -> None:
    """Refuses a column that predicts the labels of these rows all by itself."""
    sample = np.random.default_rng(0).permutation(rows)[:20_000]
    labels = labels[sample]
    shares = np.bincount(labels) / len(labels)
    for name, column in frame.items():
        ordered = column.dtype.kind in "fM"
        values = column.to_numpy()[sample] if ordered else same_values(column)[0][sample]
        if name not in keep and _gives_label_away(values, ordered, labels, shares):
            raise Refusal(
                f"the column {name!r} alone gives the label away; put it in --drop, or in --keep "
                f"to use it"
            )


def _gives_label_away(values: Array, ordered: bool, labels: Array, shares: Array) -> bool:
    """Sorted by a leaking column, neighbouring rows almost never differ in class."""
    order = values.argsort(kind="stable")
    values, labels = values[order], labels[order]
    differs, same_value = labels[1:] != labels[:-1], values[1:] == values[:-1]
    if ordered and 2 * same_value.sum() <= len(same_value):
        changes, pairs = differs.sum() - (np.count_nonzero(shares) - 1), len(differs)
    else:
        changes, pairs = differs[same_value].sum(), same_value.sum()
    by_chance = pairs * (1 - shares @ shares)
    return bool(by_chance >= 8 and changes <= 0.02 * by_chance)
