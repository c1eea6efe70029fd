"""A table's typed columns as a model's inputs.

Each column has a *plan*, fitted on the training rows and saved with the model. It holds a column's
`levels`, or the `fill` for its gaps and the `knots` among which its numbers are placed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from common.errors import Refusal
from common.names import find_values
from inputs import columns, dates, scaling
from inputs.cells import as_text, distinct, same_values
from inputs.tensors import Features
from methods import Array

Plan = dict[str, Any]
MOST_ONE_HOT, MOST_EMBEDDED = 1_000, 30_000  # levels of a column; rarer ones are all zeros
FEWEST_EMBEDDED = 17  # from this many levels on, a lookup is quicker than a product
MOST_BINS, ROWS_PER_BIN, BINS_OF_ALL_COLUMNS = 16, 25, 2_000
PEAK_ROWS, PEAK_SHARE = 10, 1 / 2000  # a number that is this common is also a level
FEWEST_RECOGNISED = 0.1  # times the share of the training rows that had a known level
BY_CHANCE = 2e-4  # below this, a file of only new levels is no accident


def fit(training: pd.DataFrame, binned: bool) -> list[Plan]:
    """If `binned`, all numbers are cut into bins. Otherwise those with outliers become ranks."""
    rows = len(training)
    plans: dict[str, Plan] = {}
    measured: dict[str, Array] = {}
    for name, column in training.items():
        if column.dtype.kind in "fM":
            plans[name] = {"name": name} | ({"date": True} if column.dtype.kind == "M" else {})
            measured[name] = _numbers(column, plans[name])
        else:
            plans[name] = _fit_levels(column, MOST_EMBEDDED if binned else MOST_ONE_HOT)
    if not measured:
        return list(plans.values())

    values = np.stack(list(measured.values()))
    gaps = np.isnan(values)
    fills = np.ma.median(np.ma.array(values, mask=gaps), axis=1).filled(0)
    np.copyto(values, fills[:, None], where=gaps)
    bins = max(1, min(MOST_BINS, max(2, rows // ROWS_PER_BIN), BINS_OF_ALL_COLUMNS // len(values)))
    wild = scaling.wild_columns(values.T)
    for place, name in enumerate(measured):
        plans[name] |= {"fill": float(fills[place]), "mark_missing": bool(gaps[place].any())}
        if binned:
            plans[name] |= _fit_bins(values[place], bins, wild[place])
        elif wild[place]:
            plans[name] |= scaling.fit_ranks(values[place])
    return list(plans.values())


def _fit_bins(values: Array, bins: int, wild: bool) -> Plan:
    """Half of the knots share out the rows, and half the distinct values.

    So a column that is mostly zeros still gets bins for the rest. Amounts that many rows
    share, such as a price or a code, may each mean something of their own: they are its `peaks`.
    """
    ordered = np.sort(values)
    amounts, counts = np.unique(ordered, return_counts=True)
    shares = np.linspace(0, 1, (bins + 1) // 2 + 1)
    knots = np.union1d(_at(ordered, shares), _at(amounts, shares if bins > 2 else shares[:1]))
    if len(knots) == 1:
        knots = np.append(knots, knots[0] + max(1, abs(knots[0])))
    places = np.arange(len(knots), dtype=float)
    if wild:  # within a bin too, or an outlier would flatten the one that it ends
        fine = np.union1d(knots, scaling.fit_ranks(values)["knots"])
        ranks = np.searchsorted(ordered, fine)
        places, knots = np.interp(ranks, np.searchsorted(ordered, knots), places), fine
    plan = {"knots": knots.tolist(), "places": places.tolist(), "bins": int(places[-1])}
    peaks = amounts[counts >= max(PEAK_ROWS, PEAK_SHARE * len(values))]
    if bins == MOST_BINS and len(peaks) and len(amounts) > places[-1] + 1:
        plan["peaks"] = peaks.tolist()
    return plan


def _at(ordered: Array, shares: Array) -> Array:
    return ordered[np.rint(shares * (len(ordered) - 1)).astype(int)]


def _fit_levels(column: pd.Series, most: int) -> Plan:
    codes, keys = same_values(column)
    counts = np.bincount(codes)
    commonest = np.argsort(-counts, kind="stable")[:most]
    kept = commonest[counts[commonest] >= min(20, len(column) // 1000)]
    # The share of a new file's cells that would be known. A level seen once would not have been.
    filled = counts * np.array([key != "" for key in keys])
    known = filled[kept][counts[kept] > 1].sum() / max(1, filled.sum())
    return {"name": column.name, "levels": [keys[code] for code in kept], "known": float(known)}


def _numbers(column: pd.Series, plan: Plan) -> Array:
    """A date is its number of days since 1970."""
    if not plan.get("date"):
        return columns.numbers(column)
    return (columns.times(column) - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def _levels(column: pd.Series, plan: Plan) -> Array:
    """Each row's place among the levels, or -1."""
    codes, spellings = distinct(column)
    places = np.array(find_values(spellings, plan["levels"]))
    if (places < 0).any() and dates.may_hold_dates(plan["levels"][:50]):
        places = np.where(places < 0, _find_dates(pd.Series(spellings), plan), places)
    return places[codes]


def _find_dates(cells: pd.Series, plan: Plan) -> Array:
    """Levels that are dates, in another spelling. The reading that finds the most is right."""
    levels, readings = pd.Series(plan["levels"], dtype=str), []
    for level_order in dates.ORDERS:
        known = dates.in_iso(levels, level_order).tolist()
        for order in dates.ORDERS:
            readings.append(np.array(find_values(dates.in_iso(cells, order).tolist(), known)))
    found = [np.count_nonzero(places >= 0) for places in readings]
    best, *others = (one for one, count in zip(readings, found, strict=True) if count == max(found))
    if any((places != best).any() for places in others):
        raise Refusal(
            f"the dates in {plan['name']!r} fit the model's with the day first and with the month "
            f"first; say --date-order, or write them as in training: {plan['levels'][0]!r}"
        )
    return best


def refuse_strangers(frame: pd.DataFrame, plans: list[Plan]) -> None:
    """Refuses new rows in which next to none of a column's values are known.

    A few rows may all hold new values by chance, so they are refused only where that is unlikely.
    """
    for plan in plans:
        if not plan.get("levels"):
            continue
        cells = as_text(frame[plan["name"]])
        cells = cells[cells != ""]
        usual = min(plan.get("known", 0.9), 0.9)
        if (1 - usual) ** len(cells) > BY_CHANCE:
            continue
        unknown = cells[_levels(cells, plan) < 0]
        if 1 - len(unknown) / len(cells) < FEWEST_RECOGNISED * usual:
            raise Refusal(
                f"the model knows next to none of the values in the column {plan['name']!r}: it "
                f"holds {unknown.iloc[0]!r}, where training had such as {plan['levels'][0]!r}. "
                f"Respell them, or empty the column to predict without it"
            )


class Encoded(NamedTuple):
    numbers: Array
    codes: Array  # of small categories: the position of each one's 1 in the vector, or -1
    features: Features
    looked_up: Array  # of large categories: each one's number among all their levels, or -1
    levels: int


def encode(frame: pd.DataFrame, plans: list[Plan], embeds: bool) -> Encoded:
    """A model that `embeds` looks large categories up. For any other, all are in the vector."""
    numbers, codes, looked_up = list[Array](), list[Array](), list[Array]()
    features: list[tuple[int, int, int]] = []
    width = levels = 0
    by_name = dict(frame.items())
    for plan in plans:
        column = by_name[plan["name"]]
        if "levels" in plan:
            places, count = _levels(column, plan), len(plan["levels"])
        else:
            values = _numbers(column, plan)
            for part, bins in _number_features(values, plan):
                features += [(width + step, len(numbers), step) for step in range(bins)]
                numbers.append(part.astype(np.float32))
                width += bins
            if "peaks" not in plan:
                continue
            places, count = _peaks(values, plan), len(plan["peaks"])
        if embeds and count >= FEWEST_EMBEDDED:
            looked_up.append(np.where(places < 0, -1, levels + places).astype(np.int32))
            levels += count
        else:
            codes.append(np.where(places < 0, -1, width + places).astype(np.int32))
            width += count
    if not width + levels:
        raise Refusal(
            "no category occurs often enough to learn from; use --codes or --text for such columns"
        )

    def side_by_side(parts: list[Array], kind: type) -> Array:
        return np.stack(parts, axis=1) if parts else np.empty((len(frame), 0), kind)

    return Encoded(
        side_by_side(numbers, np.float32),
        side_by_side(codes, np.int32),
        Features(width, *np.array(features, np.int64).reshape(-1, 3).T),
        side_by_side(looked_up, np.int32),
        levels,
    )


def _peaks(values: Array, plan: Plan) -> Array:
    """In single precision, since a spreadsheet rounds the last digits."""
    peaks, values = np.array(plan["peaks"], np.float32), values.astype(np.float32)
    places = np.searchsorted(peaks, values).clip(max=len(peaks) - 1)
    return np.where(peaks[places] == values, places, -1)


def _number_features(values: Array, plan: Plan) -> list[tuple[Array, int]]:
    """A column's values and perhaps its gaps, each with the number of features that it gives."""
    gaps = np.isnan(values)
    values = np.where(gaps, plan["fill"], values)
    if "knots" in plan:
        values = np.interp(values, plan["knots"], plan["places"])
    parts = [(values, plan.get("bins", 1))]
    return [*parts, (gaps, 1)] if plan["mark_missing"] else parts


def moments(encoded: Encoded, rows: int) -> tuple[list[float], list[float]]:
    """Each feature's mean and deviation, where no number is binned. Levels are only centred."""
    numbers, codes, features = encoded.numbers[:rows], encoded.codes[:rows], encoded.features
    mean = np.bincount(codes[codes >= 0], minlength=features.width) / len(codes)
    deviation = np.ones(features.width)
    if numbers.size:
        mean[features.position], deviation[features.position] = scaling.moments(numbers)
    return mean.tolist(), deviation.tolist()
