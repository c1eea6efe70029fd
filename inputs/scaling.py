"""Puts columns of numbers on one scale, in a way that outliers cannot spoil."""

from __future__ import annotations

import numpy as np

from methods import Array

WILD = 4.0  # deviations per typical distance from the median; a normal column has 1.5
SAMPLE_ROWS, KNOTS = 2048, 129


def moments(values: Array) -> tuple[list[float], list[float]]:
    """Each column's mean and deviation. 0/1 columns keep their scale: rare ones would blow up."""
    mean, deviation = _mean_and_deviation(values)
    binary = np.ones(len(mean), bool)
    for chunk in _chunks(values):
        binary &= ((chunk == 0) | (chunk == 1)).all(axis=0)
    constant = deviation <= 1e-7 * abs(mean)
    return mean.tolist(), np.where(binary | constant, 1, deviation).tolist()


def _mean_and_deviation(values: Array) -> tuple[Array, Array]:
    mean = values.mean(axis=0, dtype=np.float64)
    squares = np.zeros_like(mean)
    for chunk in _chunks(values):
        centred = chunk - mean
        squares += np.einsum("ij,ij->j", centred, centred)
    return mean, np.sqrt(squares / len(values))


def _chunks(values: Array) -> list[Array]:
    return np.array_split(values, 1 + values.size // 2**18)


def wild_columns(values: Array) -> Array:
    """Which columns owe their deviation to a few values, so that scaling would flatten the rest.

    Values at the median do not count as typical, or any column that is mostly zeros would be wild.
    """
    rows = np.random.default_rng(0).permutation(len(values))[:SAMPLE_ROWS]
    sample = np.sort(values[rows].T, axis=1)
    distances = np.sort(abs(sample - sample[:, len(rows) // 2, None]), axis=1)
    at_median = (distances == 0).sum(axis=1)
    typical = distances[np.arange(len(sample)), (at_median + len(rows) - 1) // 2]
    return (typical > 0) & (_mean_and_deviation(values)[1] > WILD * typical)


def fit_ranks(values: Array) -> dict[str, list[float]]:
    """`np.interp(x, knots, places)` is then the share of the values that lie below x."""
    ordered = np.sort(values)
    knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, KNOTS).astype(int)])
    below, up_to = (np.searchsorted(ordered, knots, side) for side in ("left", "right"))
    return {"knots": knots.tolist(), "places": ((below + up_to) / 2 / len(ordered)).tolist()}
