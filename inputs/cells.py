"""A table's column as text, names or numbers. A column holds floats or text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from common.names import value_key
from methods import Array

TEXT = pd.StringDtype("pyarrow", np.nan)
MISSING = [
    *("", "?", "-", "--", "–", "—", ".", "0000-00-00"),
    *("na", "n/a", "#n/a", "nan", "nat", "null", "none", "nil", "unknown", "missing"),
]
PLAIN_NUMBER = r"(?i)[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)"


def is_missing(text: pd.Series) -> pd.Series:
    """Among numbers or dates, these words are gaps. Among words they are values."""
    return text.str.lower().isin(MISSING)


def as_text(column: pd.Series) -> pd.Series:
    if column.dtype != float:
        return column
    codes, values = pd.factorize(column)
    spellings = [repr(value).removesuffix(".0") for value in values.tolist()]
    return spread(spellings, codes, column.index)


def distinct(column: pd.Series) -> tuple[Array, list[str]]:
    """Each row's code, and the spelling that each code stands for."""
    encoded = pa.array(as_text(column).array, pa.large_string())
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    encoded = encoded.dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def same_values(column: pd.Series) -> tuple[Array, list[str]]:
    """Each row's code, equal wherever the values are the same, and each code's key."""
    codes, spellings = distinct(column)
    code_of: dict[str, int] = {}
    merged = [code_of.setdefault(value_key(spelling), len(code_of)) for spelling in spellings]
    return np.array(merged, np.int64)[codes], list(code_of)


def spread(names: Sequence[str], codes: Array, index: pd.Index) -> pd.Series:
    """The column in which each code has its name, and -1 is empty."""
    return pd.Series(pd.array([*names, ""], TEXT).take(codes), index)


def as_keys(column: pd.Series) -> pd.Series:
    codes, keys = same_values(column)
    return spread(keys, codes, column.index)


def as_names(column: pd.Series) -> pd.Series:
    """Classes or domains: each value in its commonest spelling."""
    codes, spellings = distinct(column)
    keys = [value_key(spelling) for spelling in spellings]
    name_of: dict[str, str] = {}
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        name_of.setdefault(keys[code], _tidy(spellings[code]))
    return spread([name_of[key] for key in keys], codes, column.index)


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
