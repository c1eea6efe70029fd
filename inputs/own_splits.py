"""The split of a user's data, in which no owner and no copy leaks from one side to the other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from common.errors import Refusal
from common.names import value_key
from common.splits import SPLIT_WORDS, SPLITS, TEST, TRAIN, UNUSED, VAL, random_split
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
    """A unit is an owner's rows, or else a row and its copies. Units are dealt out whole."""
    split, notes, units = outline.split.copy(), [outline.note], originals
    copies = np.count_nonzero(originals != np.arange(len(split)))

    def leave_out_earlier(link: Array, what: object) -> None:
        if (early := _occur_later(split, link)).any():
            split[early] = UNUSED
            notes.append(
                f"Left out: {early.sum():,} rows whose {what} also occurs in a later split"
            )

    if owners is not None:
        units = _first_of_owner(owners, otherwise=originals)
        leave_out_earlier(_first_of_owner(owners, otherwise=np.arange(len(split))), owners.name)
    if copies and outline.given:
        notes.append(_count_crossing(split, originals))
    elif copies:
        notes.append(f"Copies: {copies:,} rows repeat another's input, and none crosses the split")

    pool = np.flatnonzero(split == TRAIN)
    if outline.shares and len(pool):
        _, first, member = np.unique(units[pool], return_index=True, return_inverse=True)
        split[pool] = random_split(strata[pool][first], outline.shares, data_seed)[member]
    if copies:  # those that held-out domains or two owners have parted
        within_given = originals * len(SPLITS) + outline.split
        leave_out_earlier(within_given if outline.given else originals, "input")
    if not (split == TRAIN).any():
        raise Refusal("; ".join(["the training split is empty", *notes[1:]]))
    return Split(split, units if copies or owners is not None else None, notes)


def _first_of_owner(owners: pd.Series, otherwise: Array) -> Array:
    """For each row that has an owner, the owner's first row."""
    codes, keys = same_values(owners)
    first = np.unique(codes, return_index=True)[1]
    nobody = keys.index("") if "" in keys else -1
    return np.where(codes == nobody, otherwise, first[codes])


def _occur_later(split: Array, link: Array) -> Array:
    latest = pd.Series(split).groupby(link).transform("max").to_numpy()
    return (split != UNUSED) & (split < latest)


def _count_crossing(split: Array, originals: Array) -> str:
    def copied_into(later: int) -> int:
        earlier = (split != UNUSED) & (split < later)
        return np.isin(originals[split == later], originals[earlier]).sum()

    return (
        f"Copies across your split: {copied_into(TEST):,} test rows and "
        f"{copied_into(VAL):,} validation rows repeat an input of an earlier split"
    )
