"""The columns that are no inputs: labels, domains and groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from common.dataset import MAX_CLASSES, NO_DOMAIN, rarest_set
from common.errors import Refusal, few
from common.names import find_values, match_value, value_key
from common.options import Columns
from inputs import dates
from inputs.cells import as_keys, as_names, as_numbers, as_text, distinct, is_missing
from methods import Array

FEW_CLASSES = 20  # so many numbers are classes, whatever they look like
MOST_PERIODS = 36  # that --test-from makes by itself
WITHOUT_DAY = {"year": r"\d{4}", "quarter": r".*[Qq]\d.*", "month": r"\w+\W+\w+|\d{6}"}
ANSWERS = {"yes": "1", "y": "1", "t": "1", "no": "0", "n": "0", "f": "0"}


def labels(column: pd.Series, positive: Sequence[str], categorical: bool) -> pd.Series:
    """Each row's class. A `categorical` column is never taken for a measurement."""
    name, classes = column.name, as_names(column)
    counts = classes.value_counts(sort=False)
    known = pd.Series(counts.index)
    values, strays = as_numbers(as_keys(known))
    numeric = strays.empty and values.count() > 1  # among words, None or NA is a class

    def refuse_any(bad: Sequence[str], fault: str) -> None:
        if (rows := classes.isin(bad)).any():
            first = rows.idxmax() + 1
            raise Refusal(
                f"{rows.sum():,} of the rows have {fault} in {name!r}; the first is data row "
                f"{first}"
            )

    refuse_any(["", "?", *(known[values.isna()] if numeric else [])], "no label")
    refuse_any(known[np.isinf(values) & numeric], "an infinite label")
    if len(known) == 1:
        raise Refusal(
            f"every row has the class {known[0]!r} in {name!r}; at least two classes are needed"
        )
    if positive:
        chosen = [match_value(value, known.tolist(), "class") for value in positive]
        joined = " or ".join(dict.fromkeys(chosen))
        return pd.Series(np.where(classes.isin(chosen), joined, f"not {joined}"), column.index)
    if not categorical and _is_measurement(counts):
        raise Refusal(
            f"the label {name!r} looks continuous, with {len(known):,} different numbers, and "
            f"only classes can be learned; cut it into classes, or say --categorical {name}"
        )
    if len(known) > MAX_CLASSES:
        raise Refusal(
            f"the label {name!r} has {len(known):,} classes; the limit is {MAX_CLASSES:,}"
        )
    return classes


def _is_measurement(counts: pd.Series) -> bool:
    """Many numbers, which have fractions or thin out into rare values. 0 to k are class numbers."""
    bare = pd.Series(counts.index).str.replace(r"[$€£¥%\s]", "", regex=True)
    if len(counts) <= FEW_CLASSES or not bare.str.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?").all():
        return False
    if not bare.str.fullmatch(r"-?\d+").all():
        return True
    values = bare.astype(float)
    numbered = values.min() in (0, 1) and values.max() <= len(values) and counts.median() > 1
    return not numbered and (counts < 3).mean() > 0.1


def merged_spellings(column: pd.Series) -> list[str]:
    """A note on the values that are written in several ways."""
    by_key: dict[str, list[str]] = {}
    for spelling in distinct(column)[1]:
        by_key.setdefault(value_key(spelling), []).append(spelling)
    merged = [" = ".join(spellings[:4]) for spellings in by_key.values() if len(spellings) > 1]
    return [f"Read as one value in {column.name}: {few(merged, 5)}"] if merged else []


def are_unknown(domains: pd.Series) -> pd.Series:
    return is_missing(domains) | domains.isin([NO_DOMAIN, "-1"])


def groups(
    frame: pd.DataFrame, columns: Sequence[str], in_training: Array
) -> tuple[pd.Series, pd.DataFrame]:
    """Each row's domain, and the group columns as true or false."""
    shares = pd.DataFrame({name: _shares(frame[name]) for name in columns})
    sets = shares >= 0.5
    names = pd.Series(rarest_set(sets, in_training), frame.index)
    unknown = shares.isna().all(axis=1)
    return names.mask(unknown, NO_DOMAIN) if unknown[in_training].all() else names, sets


def _shares(column: pd.Series) -> pd.Series:
    """A 0/1 group column as floats. Fractions, such as shares of raters, lie between."""
    values, strays = as_numbers(
        column if column.dtype == float else as_keys(column).replace(ANSWERS)
    )
    odd = [*strays.index, *values.index[(values < 0) | (values > 1)]]
    if odd:
        raise Refusal(
            f"the group column {column.name!r} holds {as_text(column)[odd[0]]!r}, not 0 or 1; use "
            f"--domain for a column of names"
        )
    return values


class Domains(NamedTuple):
    names: pd.Series
    written: pd.Series  # as the file spells them
    times: pd.Series | None = None  # of the first column of dates
    order: str | None = None  # of day and month there, if known

    def match(self, value: str) -> str:
        """The domain that a flag names, in the file's spelling or the report's."""
        known = self.names.unique().tolist()
        if self.times is not None and find_values([value], known) == [-1]:
            meant = self.names[(self.written == value) | (self.times == self.moment(value))]
            if len(meant):
                return meant.iloc[0]
        return match_value(value, known, "domain")

    def moment(self, value: str) -> pd.Timestamp:
        """The time that a flag names, or NaT."""
        return _times(pd.Series([value], name="the command"), self.order, True)[0][0]


def domains(frame: pd.DataFrame, asked: Columns, date_order: str | None) -> Domains:
    """The values of the domain columns, crossed. Dates get names that sort in order of time."""
    if not asked.domain:
        names = pd.Series("all", frame.index)
        if asked.groups:  # until the split is known, which these only stratify
            names, _ = groups(frame, asked.groups, np.ones(len(frame), bool))
        return Domains(names, names)
    parts, first_times = [], None
    needs_time = bool(asked.period or asked.test_from)
    for name in asked.domain:
        names = as_names(frame[name])
        times, order = _times(names.rename(name), date_order, needs_time)
        strays = names[times.isna() & ~is_missing(names)]
        if times.count() and strays.empty:
            names = _name_times(times, names, asked)
            if first_times is None:
                first_times, date_order = times, order
        elif needs_time and times.count() > len(strays):
            raise Refusal(
                f"the date column {name!r} holds {strays.iloc[0]!r} in data row "
                f"{strays.index[0] + 1}"
            )
        parts.append(names.replace("", NO_DOMAIN))
    if needs_time and first_times is None:
        raise Refusal(f"--period and --test-from need dates, and {asked.domain[0]!r} holds none")
    crossed = parts[0]
    for part in parts[1:]:
        crossed = crossed + " / " + part
    crossed = crossed.replace(" / ".join([NO_DOMAIN] * len(parts)), NO_DOMAIN)
    return Domains(crossed, as_text(frame[asked.domain[0]]), first_times, date_order)


def _times(text: pd.Series, order: str | None, numbers_too: bool) -> tuple[pd.Series, str | None]:
    """NaT where there is no date. With `numbers_too`, 2024, 202401 and 20240131 are dates."""
    if numbers_too:
        text = text.str.replace(r"^([12]\d{3})$", r"\1-01", regex=True)
        text = text.str.replace(r"^([12]\d{3})(\d\d)$", r"\1-\2", regex=True)
    else:
        text = text.mask(text.str.isdigit(), "")
    orders = dates.possible_orders(text)
    if orders is None:
        return pd.Series(pd.NaT, text.index, "datetime64[s]"), order
    if len(orders) == 1:
        (order,) = orders
    elif orders and not order:
        raise dates.ambiguous(str(text.name), text)
    return dates.from_iso(dates.in_iso(text, order or "dmy"))[0], order


def _name_times(times: pd.Series, written: pd.Series, asked: Columns) -> pd.Series:
    if asked.period:
        return dates.period_names(times, asked.period)
    if asked.test_from and times.nunique() > MOST_PERIODS:
        for period in dates.PERIODS:
            names = dates.period_names(times, period)
            if names.nunique() <= MOST_PERIODS:
                break
        return names
    for period, form in WITHOUT_DAY.items():
        if written[times.notna()].str.fullmatch(form).all():
            return dates.period_names(times, period)
    return times.astype(str).fillna("").str.removesuffix(" 00:00:00")
