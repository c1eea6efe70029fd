"""A table's input columns: which are numbers, categories, ids or leaks, and their numeric form."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from common.errors import Refusal, few
from common.names import name_key
from inputs.table_files import as_names, as_numbers, as_text
from methods import Array

MAX_LEVELS = 1_000  # per column; rarer categories share the all-zero code
MAX_CELLS = 2_000_000_000  # rows times encoded columns: 8 GB
ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uuid|key|nbr|index|unnamed \d+)$)|[a-z](Id|ID)$")
SERIAL_NAME = re.compile(r"(?i)(id|no|num|number|code)\.?$")


def numbers(column: pd.Series, name: str) -> pd.Series:
    values, strays = as_numbers(column)
    if len(strays):
        raise Refusal(
            f"the numeric column {name!r} holds {strays.iloc[0]!r} in data row "
            f"{strays.index[0] + 1}; "
            "correct it, or train with the column in --categorical"
        )
    if (too_large := values.abs() > np.finfo(np.float32).max).any():
        raise Refusal(
            f"the column {name!r} is infinite or too large in data row {too_large.idxmax() + 1}"
        )
    return values


def type_columns(
    frame: pd.DataFrame,
    in_training: Array,
    labels: Array,
    keep: Collection[str],
    categorical: Collection[str],
) -> tuple[pd.DataFrame, list[str]]:
    """The usable columns, as floats or text, and notes on the choices.

    Only training rows decide.
    """
    typed: dict[str, pd.Series] = {}
    kinds: dict[str, list[str]] = {}
    for name, column in frame.items():
        kind = _kind(name, column[in_training], name in keep, name in categorical)
        kinds.setdefault(kind, []).append(name)
        if kind in ("Numeric", "Categorical"):
            typed[name] = numbers(column, name) if kind == "Numeric" else as_text(column)
            if name not in keep and _gives_label_away(
                typed[name][in_training], labels[in_training]
            ):
                raise Refusal(
                    f"the column {name!r} alone gives the label away; put it in --drop, or in "
                    f"--keep to use it"
                )
    if not typed:
        raise Refusal(
            f"no input column is left ({few(frame) or 'none'} left out); for free text use --text"
        )
    return pd.DataFrame(typed), [f"{kind}: {few(names, 40)}" for kind, names in kinds.items()]


def _kind(name: str, column: pd.Series, keep: bool, categorical: bool) -> str:
    distinct = column.drop_duplicates()
    if len(distinct) == 1 and not keep:
        return "Left out as constant"
    values, strays = as_numbers(distinct)
    values = values.dropna()
    # A few odd cells among many numbers are mistakes, which `numbers` names, unless they are codes
    # such as V57.
    are_codes = len(strays) > 0 and strays.str.fullmatch(r"[A-Z]+\d[\w.]*").all()
    numeric = len(values) >= max(1, 10 * len(strays)) and not are_codes
    whole = numeric and bool((values % 1 == 0).all())
    unique_share = len(distinct) / len(column)
    if not (keep or categorical):
        counts_rows = (
            whole
            and unique_share == 1
            and (values.is_monotonic_increasing or np.ptp(values) < 2 * len(values))
        )
        named_id = (
            ID_NAME.search(name)
            and unique_share > 0.5
            or SERIAL_NAME.search(name)
            and unique_share == 1
        )
        if (counts_rows and len(column) >= 30) or (named_id and (whole or not numeric)):
            return "Left out as an id (--keep uses it)"
        if not numeric and unique_share > 0.9:
            return "Left out as an id or free text (see --text)"
    return (
        "Numeric"
        if numeric and not categorical and not (whole and ID_NAME.search(name))
        else "Categorical"
    )


def _gives_label_away(column: pd.Series, labels: Array) -> bool:
    """Sorted by a leaking column, neighbouring rows almost never differ in class."""
    sample = np.random.default_rng(0).permutation(len(column))[:20_000]
    values = column.to_numpy()[sample] if column.dtype == float else pd.factorize(column)[0][sample]
    order = np.argsort(values, kind="stable")
    differs = np.diff(labels[sample][order]) != 0
    shares = np.bincount(labels[sample]) / len(sample)
    by_chance = 1 - shares @ shares
    same_value = np.diff(values[order]) == 0
    if same_value.mean() > 0.5 or column.dtype != float:
        changes, pairs = differs[same_value].sum(), same_value.sum()
    else:
        changes, pairs = differs.sum() - (np.count_nonzero(shares) - 1), len(differs)
    return bool(pairs * by_chance >= 8 and changes <= 0.02 * pairs * by_chance)


def fit(training: pd.DataFrame) -> list[dict[str, Any]]:
    """How to encode each column: a median for its gaps, or its categories."""
    plans: list[dict[str, Any]] = []
    for name, column in training.items():
        if column.dtype == float:
            plans.append(
                {
                    "name": name,
                    "fill": float(column.median()),
                    "mark_missing": bool(column.isna().any()),
                }
            )
        else:
            counts = (
                _category_keys(column)
                .value_counts(sort=False)
                .sort_values(ascending=False, kind="stable")
            )
            common = counts[counts >= min(20, len(training) // 1000)]
            plans.append({"name": name, "levels": common.index[:MAX_LEVELS].tolist()})
    return plans


def _category_keys(column: pd.Series) -> pd.Series:
    """Spreadsheets save the category 3 as 3.0 and true as TRUE."""
    return as_names(column, "NFKC").str.replace(r"^(\d+)\.0+$", r"\1", regex=True).str.lower()


def to_matrix(frame: pd.DataFrame, plans: list[dict[str, Any]]) -> Array:
    widths = [
        len(plan["levels"]) if "levels" in plan else 1 + plan["mark_missing"] for plan in plans
    ]
    if len(frame) * sum(widths) > MAX_CELLS:
        raise Refusal(
            f"{len(frame):,} rows x {sum(widths):,} encoded columns is past the limit of "
            f"{MAX_CELLS:,} cells"
        )
    if not sum(widths):
        raise Refusal(
            "no category occurs often enough to learn from; use --codes or --text for such columns"
        )
    matrix, start = np.zeros((len(frame), sum(widths)), np.float32), 0
    for plan, width in zip(plans, widths, strict=True):
        column = frame[plan["name"]]
        if "levels" in plan:
            level = pd.Index(plan["levels"], dtype=str).get_indexer(_category_keys(column))
            matrix[np.flatnonzero(level >= 0), start + level[level >= 0]] = 1
        else:
            values = numbers(column, plan["name"])
            matrix[:, start : start + width] = np.column_stack(
                [values.fillna(plan["fill"]), values.isna()][:width]
            )
        start += width
    return matrix


def as_flags(column: pd.Series, name: str) -> Array:
    """A 0/1 group column. Fractions, such as shares of raters, are true from 0.5."""
    words = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
    text = as_text(column)
    values, strays = as_numbers(
        text.replace({value: words.get(name_key(value), value) for value in text.unique()[:20]})
    )
    if len(strays) or ((values < 0) | (values > 1)).any():
        odd = strays.iloc[0] if len(strays) else text[(values < 0) | (values > 1)].iloc[0]
        raise Refusal(
            f"the group column {name!r} holds {odd!r}, not 0 or 1; use --domain for a column of "
            f"names"
        )
    return (values >= 0.5).to_numpy()
