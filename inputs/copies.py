"""Finds rows whose inputs are copies of each other."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from common.files import file_digests
from inputs.cells import same_values
from methods import Array

COMMON_SHARE, COMMON_ROWS = 0.05, 10  # an input that is this common is a category of its own
EXPECTED_ROWS = 0.5  # repeats are natural if independent columns would give this many
MEASURED_VALUES = 100  # a column of more fractions than this could hold any other as well


def originals(inputs: Any, kind: str) -> Array:
    """For each row, the first row with the same input. A natural repeat is its own original."""
    same = _number_inputs(inputs, kind)
    _, first, counts = np.unique(same, return_index=True, return_counts=True)
    repeats = counts[same]
    copied = (repeats > 1) & (repeats < max(COMMON_ROWS, COMMON_SHARE * len(same)))
    if kind in ("table", "vectors") and copied.any():
        copied[copied] = _are_unlikely(inputs, np.flatnonzero(copied), repeats[copied])
    return np.where(copied, first[same], np.arange(len(same)))


def once_each(chosen: Array, originals: Array) -> Array:
    """The numbers of the chosen rows, in order, without those that copy an earlier one."""
    rows = np.flatnonzero(chosen)
    return np.sort(rows[np.unique(originals[rows], return_index=True)[1]])


def _number_inputs(inputs: Any, kind: str) -> Array:
    """Numbers from 0, equal for equal inputs."""
    if isinstance(inputs, np.ndarray):
        hashes = [hashlib.sha1(row.tobytes()).digest() for row in inputs]
        return pd.factorize(np.array(hashes, object))[0]
    if kind == "image":
        return pd.factorize(np.array(file_digests(inputs.iloc[:, 0]), object))[0]
    same = np.zeros(len(inputs), np.int64)
    for codes, _ in _columns(inputs):
        same = pd.factorize(same * len(same) + codes)[0]
        if same.max() == len(same) - 1:  # all rows differ already
            break
    return same


def _columns(inputs: Any) -> Iterator[tuple[Array, bool]]:
    """Each column's values as codes, and whether they are measurements."""
    for _, column in pd.DataFrame(inputs, copy=False).items():
        if column.dtype.kind in "fM":
            codes, values = pd.factorize(column.to_numpy(), use_na_sentinel=False)
            fractional = column.dtype.kind == "f" and bool((values > np.floor(values)).any())
            yield codes, fractional and len(values) > MEASURED_VALUES
        else:
            yield same_values(column)[0], False


def _are_unlikely(inputs: Any, rows: Array, repeats: Array) -> Array:
    """Which of these repeated rows chance does not explain."""
    expected = np.full(len(rows), float(len(inputs)))
    for codes, measured in _columns(inputs):
        alike = np.bincount(codes)[codes[rows]]
        if measured:
            alike = alike - repeats  # its own copies do not make a measurement likely
        expected *= alike / len(inputs)
        if expected.max() < EXPECTED_ROWS:
            break
    return expected < EXPECTED_ROWS
