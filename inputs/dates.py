"""Dates in their usual spellings."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import Refusal
from inputs.cells import as_text, is_missing, spread

# Formats of a date whose separators have become spaces, and whose year has four digits.
FORMATS = ["%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%Y%m%d"]
MONTH_FORMATS = ["%Y %m", "%m %Y", "%b %Y", "%Y %b"]
ORDERS = {"dmy": "%d %m %Y", "mdy": "%m %d %Y"}
PERIODS = {"month": "M", "quarter": "Q", "year": "Y"}
MONTH_NAME = (
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"
)
CLOCK = (
    r"(?i)^(?P<day>.*?)(?:[t, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r"\s*(?P<half>[ap]m)?\s*(?:[a-z]{1,4})?\s*(?:[-+]\d\d:?\d*)?)?$"
)
# Decimals, versions such as 1.2.10, sizes such as 3/4, and anything long or without a digit.
NO_DATE = r"(?s)\d{1,7}|\d*[.,]\d{0,3}|\d\.\d+\.\d\d|\d+\.\d\.\d\d|\d\d?\W+\d\d?|\D*|.{50,}"
SHAPE = re.compile(
    r"(?i)\d[-/. ]+\w+[-/., ]+\d|[a-z]{3}\W+\d\d?\w*\W+\d\d"  # a day
    r"|^[a-z]+\W+\d\d|^\d+[-/. ]+\w+$|q[1-4]"  # a month or a quarter
)


def may_hold_dates(cells: list[str]) -> bool:
    """A quick look, which spares most columns the real attempt."""
    return any(SHAPE.search(cell) for cell in cells if len(cell) < 50)


def read(text: pd.Series, order: str = "dmy") -> pd.Series:
    """Each cell's time as its clock shows it, or NaT. A month or quarter is its first day."""
    written = pa.array(text.mask(text.str.fullmatch(NO_DATE), "").str.replace("\n", " "))
    parts = pc.extract_regex(written, CLOCK)

    def number(part: str) -> np.ndarray:
        digits = pc.utf8_lpad(pc.struct_field(parts, part), 1, "0")
        return np.asarray(digits.cast(pa.int64()))

    half = pc.utf8_lower(pc.struct_field(parts, "half")).to_pandas()
    hour = np.where(half == "", number("hour"), number("hour") % 12 + 12 * (half == "pm"))
    seconds = 3600 * hour + 60 * number("minute") + number("second")
    codes, days = pd.factorize(pc.struct_field(parts, "day").to_pandas())
    midnights = _midnights(pd.Series(days), order)[codes]
    return pd.Series(midnights + seconds.astype("timedelta64[s]"), text.index)


def _midnights(days: pd.Series, order: str) -> np.ndarray:
    plain = days.str.lower().str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+", "", regex=True)
    for pattern, replacement in (
        (r"[-/.,\s]+", " "),
        (r"(\d)(st|nd|rd|th)\b", r"\1"),
        (MONTH_NAME, r"\1"),
        (r"^(\w{1,3}( \w{1,3})?) ([0-4]\d)$", r"\1 20\3"),  # two-digit years are 1950 to 2049
        (r"^(\w{1,3}( \w{1,3})?) ([5-9]\d)$", r"\1 19\3"),
        (r"^q(\d) ?(\d{4})$", r"\2q\1"),
    ):
        plain = plain.str.replace(pattern, replacement, regex=True)
    for quarter in range(4):
        plain = plain.str.replace(f" ?q{quarter + 1}$", f" {3 * quarter + 1}", regex=True)
    found = np.full(len(days), "NaT", "datetime64[s]")
    for form in (*FORMATS, ORDERS[order], *MONTH_FORMATS):
        left = np.isnat(found) & (plain.str.count(" ") == form.count(" ")).to_numpy()
        if left.any():
            found[left] = pd.to_datetime(plain[left], format=form, errors="coerce")
    return found


def possible_orders(text: pd.Series) -> set[str] | None:
    """None unless most cells are dates. Else the orders of day and month that fit them best.

    The set is empty where the order makes no difference.
    """
    distinct = text.drop_duplicates()
    distinct = distinct[~is_missing(distinct)]
    sample = distinct.head(200)
    if max(read(sample, order).count() for order in ORDERS) <= len(sample) / 2:
        return None
    readings = {order: read(distinct, order) for order in ORDERS}
    if readings["dmy"].equals(readings["mdy"]):
        return set()
    most = max(times.count() for times in readings.values())
    fitting = {order for order, times in readings.items() if times.count() == most}
    # Read the other way, these would be the first days of January, year after year.
    monthly = {order for order in fitting if _are_months_of_years(readings[order].dropna())}
    return monthly or fitting


def _are_months_of_years(times: pd.Series) -> bool:
    return bool((times.dt.day == 1).all()) and times.dt.year.nunique() > 1


def ambiguous(name: str, text: pd.Series) -> Refusal:
    readings = [read(text, order) for order in ORDERS]
    example = text[readings[0].notna() & (readings[0] != readings[1])].iloc[0]
    return Refusal(
        f"in {name!r}, does {example!r} start with the day or the month? Say --date-order dmy or "
        f"--date-order mdy"
    )


def in_iso(text: pd.Series, order: str) -> pd.Series:
    """Dates respelled as 2024-01-31 or 2024-01-31 09:30:00. Other cells stay as they are."""
    codes, distinct = pd.factorize(text)
    cells = pd.Series(distinct)
    times = read(cells, order)
    spelled = pa.array(times).cast(pa.string()).to_pandas().str.removesuffix(" 00:00:00")
    return pd.Series(spelled.where(times.notna(), cells).array.take(codes), text.index)


def from_iso(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The times of a respelled column, and the cells that are neither dates nor missing."""
    text = as_text(column)
    iso = text.where(text.str.fullmatch(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?"))
    times = pd.to_datetime(iso, format="ISO8601", errors="coerce").astype("datetime64[s]")
    others = text[times.isna()]
    return times, others[~is_missing(others)]


def period_names(times: pd.Series, period: str) -> pd.Series:
    """Such as 2024, 2024Q1 or 2024-01. They sort in the order of time."""
    codes, periods = pd.factorize(times.dt.to_period(PERIODS[period]))
    return spread([str(one) for one in periods], codes, times.index)
