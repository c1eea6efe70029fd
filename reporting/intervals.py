"""Intervals that cover both the seed's randomness and that of the scored rows.

Seeds and rows are resampled together, with the same draws for every method (the Multi-Bootstrap
of Sellam et al. 2022). A *sample* is a table with a row per seed: its column 0 is the score as
measured, and each other column is the score on one resampling of the rows.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from common.metrics import Sets
from common.results import Record
from methods import Array, starts

RESAMPLINGS = 500
ROWS_PER_PRODUCT, MOST_MEANS = 20_000, 50_000_000  # these bound the memory


def row_counts(sets: Sets, seed: int) -> Array:
    """How often each resampling draws each row. Whole units are drawn, within their group."""
    _, first_row, unit_of_row = np.unique(sets.units, return_index=True, return_inverse=True)
    _, stratum, sizes = np.unique(sets.strata[first_row], return_inverse=True, return_counts=True)
    order = np.argsort(stratum, kind="stable")
    start, size = np.repeat(starts(sizes), sizes), np.repeat(sizes, sizes)
    place_of_row = np.argsort(order)[unit_of_row]
    rng, counts = np.random.default_rng(seed), np.empty((RESAMPLINGS, len(sets.units)), np.uint8)
    for resampling in counts:
        drawn = start + (rng.random(len(order)) * size).astype(np.intp)
        resampling[:] = np.bincount(drawn, minlength=len(order))[place_of_row]
    return counts


def deviations(sets: Sets, score: str, outcomes: Array, by_member: bool, seed: int) -> Array:
    """(runs, resamplings): how far each resampling of the rows moves each run's score.

    `outcomes` has a value per row, or if `by_member`, one per member of each set.
    """
    counts = np.vstack([np.ones(len(sets.units), np.uint8), row_counts(sets, seed)])
    needed, scores = sets.needed_for(score), []
    parts = 1 + len(outcomes) * len(needed) * len(counts) // MOST_MEANS
    for runs in np.array_split(outcomes, parts):
        means = np.empty((len(needed), len(runs), len(counts)), np.float32)
        for mean, one in zip(means, needed, strict=True):
            places = np.arange(sets.bounds[one], sets.bounds[one + 1])
            sums, sizes = np.zeros_like(mean), np.zeros(len(counts), np.float32)
            for chunk in np.array_split(places, 1 + len(places) // ROWS_PER_PRODUCT):
                drawn = counts.take(sets.members[chunk], axis=1).astype(np.float32)
                values = runs.take(chunk if by_member else sets.members[chunk], axis=1)
                sums += values.astype(np.float32) @ drawn.T
                sizes += drawn.sum(axis=1)
            # A resampling of units can miss a set altogether, which then keeps its measured mean.
            mean[:] = np.where(sizes > 0, sums / np.maximum(sizes, 1), sums[:, :1] / sizes[0])
        scores.append(sets.combine(score, np.moveaxis(means, 0, 2)))
    found = np.concatenate(scores)
    return found[:, 1:] - found[:, :1]


def training_noise(record: Record, split: str, score: str) -> Array:
    """For each resampling, how far one of the run's later checkpoints lies from their mean.

    With a single seed, this stands in for the differences between seeds.
    """
    later = record["history"][len(record["history"]) // 3 :]
    scores = np.array([at[split][score] for at in later if at[split]] or [0.0])
    drawn = np.random.default_rng(1).random(RESAMPLINGS) * len(scores)
    return (scores - scores.mean())[drawn.astype(int)]


@functools.cache
def _seed_counts(seeds: int) -> Array:
    """(seeds, resamplings): each seed's weight in each resampling."""
    counts = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLINGS)
    return counts.T / seeds


class Effect(NamedTuple):
    """A mean paired difference, with its standard error and its 95% interval."""

    mean: float
    low: float
    high: float
    error: float

    @classmethod
    def of(cls, differences: pd.DataFrame) -> Effect:
        """From a sample. One that has only its column 0 gets the t interval over seeds."""
        values = differences.to_numpy()
        values = values[~np.isnan(values[:, 0])]
        seeds = len(values)
        if not seeds:
            return cls(np.nan, np.nan, np.nan, np.nan)
        measured, mean = values[:, 0], values[:, 0].mean()
        seed_variance = measured.var(ddof=1) / seeds if seeds > 1 else np.nan
        seed_margin = stdtrit(seeds - 1, 0.975) * seed_variance**0.5
        if values.shape[1] == 1 or np.isnan(values).any():
            return cls(mean, mean - seed_margin, mean + seed_margin, seed_variance**0.5)
        resampled = (values[:, 1:] * _seed_counts(seeds)).sum(axis=0)
        # Around the measured value, not the resamplings' mean, as a worst score is biased.
        error = np.sqrt(np.mean((resampled - mean) ** 2))
        margin = np.fmax(1.96 * error, seed_margin)  # resampling a few seeds understates them
        return cls(mean, mean - margin, mean + margin, margin / 1.96)

    @property
    def verdict(self) -> str:
        return "helps" if self.low > 0 else "hurts" if self.high < 0 else "inconclusive"

    def __str__(self) -> str:
        if np.isnan(self.mean):
            return "not run"
        if np.isnan(self.low):
            return f"{100 * self.mean:+z.1f} (one seed, no interval)"
        doubt = ", inconclusive" if self.verdict == "inconclusive" else ""
        return f"{100 * self.mean:+z.1f} ({100 * self.low:+.1f} to {100 * self.high:+.1f}{doubt})"


def gain(sample: pd.DataFrame, baseline: pd.DataFrame) -> Effect:
    """On the seeds that both have."""
    return Effect.of(sample - baseline)
