"""A table's column as text, names or numbers. A column holds floats or text."""

from __future__ import annotations

import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa

from common.names import value_key

MISSING = [
    *("", "?", "-", "--", "–", "—", ".", "0000-00-00"),
    *("na", "n/a", "#n/a", "nan", "nat", "null", "none", "nil", "unknown", "missing"),
]
PLAIN_NUMBER = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)"


def is_blank(column: pd.Series) -> pd.Series:
    return column.isna() if column.dtype == float else column == ""


def is_missing(text: pd.Series) -> pd.Series:
    """Among numbers or dates, these words are gaps. Among words they are values."""
    return text.str.lower().isin(MISSING)


def as_text(column: pd.Series) -> pd.Series:
    if column.dtype != float:
        return column
    codes, distinct = pd.factorize(column)
    spelled = [repr(value).removesuffix(".0") for value in distinct.tolist()]
    return pd.Series(pd.array([*spelled, ""], dtype=str).take(codes), column.index)


def as_keys(column: pd.Series) -> pd.Series:
    """Text that is equal wherever the values are the same."""
    codes, distinct = pd.factorize(as_text(column))
    keys = pd.array([value_key(value) for value in distinct.tolist()], dtype=str)
    return pd.Series(keys.take(codes), column.index)


def as_names(column: pd.Series) -> pd.Series:
    """Classes or domains: each value in its commonest spelling."""
    codes, distinct = pd.factorize(as_text(column))
    spellings = distinct.tolist()
    keys = [value_key(spelling) for spelling in spellings]
    name_of: dict[str, str] = {}
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        name_of.setdefault(keys[code], _tidy(spellings[code]))
    names = pd.array([name_of[key] for key in keys], dtype=str)
    return pd.Series(names.take(codes), column.index)


def _tidy(spelling: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", spelling).split())
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", name)


def as_numbers(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The column as floats, and the cells that are neither numbers nor missing."""
    if column.dtype == float:
        return column, column[:0]
    is_number = column.str.fullmatch(PLAIN_NUMBER)
    numbers = pa.array(column.where(is_number)).cast(pa.float64()).to_numpy(zero_copy_only=False)
    others = column[~is_number]
    return pd.Series(numbers, column.index), others[~is_missing(others)]
