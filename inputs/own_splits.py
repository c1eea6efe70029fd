"""The split of a user's data, in which no owner and no copy leaks from one side to the other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from common.errors import Refusal
from common.names import value_key
from common.splits import SPLIT_WORDS, TEST, TRAIN, UNUSED, VAL, random_split
from inputs.cells import as_text, same_values
from methods import Array


class Outline(NamedTuple):
    """What the user has settled. The `shares` are then dealt out of the training rows."""

    split: Array
    shares: dict[int, float]
    note: str
    given: bool = False  # row by row, so that copies are counted and not moved


class Split(NamedTuple):
    split: Array
    units: Array | None
    notes: list[str]


def at_random(rows: int, data_seed: int) -> Outline:
    note = f"Split: at random, 65/15/20 (--data-seed {data_seed})"
    return Outline(np.full(rows, TRAIN), {VAL: 0.15, TEST: 0.2}, note)


def holding_out(tested: pd.Series, in_words: str) -> Outline:
    note = f"Split: testing {in_words}; 15% of the other rows for validation"
    return Outline(np.where(tested, TEST, TRAIN), {VAL: 0.15}, note)


def by_column(column: pd.Series) -> Outline:
    codes, words = pd.factorize(as_text(column))
    for word in words:
        if value_key(word) not in SPLIT_WORDS:
            raise Refusal(
                f"the split column {column.name!r} holds {word!r}; use train, val and test, or "
                f"0, 1 and 2"
            )
    split = np.array([SPLIT_WORDS[value_key(word)] for word in words])[codes]
    note = f"Split: by {column.name}"
    if (split == VAL).any():
        return Outline(split, {}, note, given=True)
    note += ", with 15% of the training rows for validation"
    return Outline(split, {VAL: 0.15}, note, given=True)


def complete(
    outline: Outline, strata: Array, owners: pd.Series | None, originals: Array, data_seed: int
) -> Split:
    """Rows that share an owner or an original form a unit, and units are dealt out whole."""
    split, notes = outline.split.copy(), [outline.note]
    links = []
    if owners is not None:
        links.append(_first_of_owner(owners))
        early = _occur_later(split, links[0])
        split[early] = UNUSED
        if early.any():
            notes.append(
                f"Left out: {early.sum():,} rows whose {owners.name} also occurs in a later split"
            )
    if copies := np.count_nonzero(originals != np.arange(len(split))):
        links.append(originals)
        early = _occur_later(split, originals)
        if outline.shares:
            notes.append(f"Copies: {copies:,} rows repeat another's input, and are dealt with it")
        if early.any() and outline.given:
            notes.append(_count_crossing(split, originals))
        elif early.any():
            split[early] = UNUSED
            notes.append(f"Left out: {early.sum():,} rows whose input is also a test row's")

    pool = np.flatnonzero(split == TRAIN)
    if not len(pool):
        raise Refusal("; ".join(["the training split is empty", *notes[1:]]))
    units = _connected(links) if links else None
    if outline.shares:
        dealt = pool if units is None else units[pool]
        _, first, member = np.unique(dealt, return_index=True, return_inverse=True)
        split[pool] = random_split(strata[pool][first], outline.shares, data_seed)[member]
    return Split(split, units, notes)


def _first_of_owner(owners: pd.Series) -> Array:
    """For each row, its owner's first row. A row with no owner stands alone."""
    codes, keys = same_values(owners)
    first = np.unique(codes, return_index=True)[1]
    nobody = keys.index("") if "" in keys else -1
    return np.where(codes == nobody, np.arange(len(codes)), first[codes])


def _occur_later(split: Array, link: Array) -> Array:
    latest = pd.Series(split).groupby(link).transform("max").to_numpy()
    return (split != UNUSED) & (split < latest)


def _count_crossing(split: Array, originals: Array) -> str:
    def copied_into(later: int) -> int:
        earlier = (split != UNUSED) & (split < later)
        return np.isin(originals[split == later], originals[earlier]).sum()

    return (
        f"Copies across your split, which flatter its scores: {copied_into(TEST):,} test rows and "
        f"{copied_into(VAL):,} validation rows repeat an input of an earlier split"
    )


def _connected(links: list[Array]) -> Array:
    rows = len(links[0])
    ends = np.tile(np.arange(rows), len(links)), np.concatenate(links)
    graph = coo_array((np.ones(len(ends[0])), ends), shape=(rows, rows))
    return connected_components(graph, directed=False)[1].astype(np.int64)
