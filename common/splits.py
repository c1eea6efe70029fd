"""Dealing rows to the training, validation and test splits."""

from __future__ import annotations

import numpy as np

from methods import Array

# ID is held-out rows of the training domains, where a benchmark has them.
UNUSED, TRAIN, VAL, TEST, ID = -1, 0, 1, 2, 3
SPLITS = ("train", "val", "test", "id")
SPLIT_WORDS = {
    **dict.fromkeys(["0", "train", "training"], TRAIN),
    **dict.fromkeys(["1", "val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["2", "test", "testing"], TEST),
}


def random_split(strata: Array, shares: dict[int, float], data_seed: int) -> Array:
    """Deals each stratum's rows to the splits in `shares`.

    Training gets the first, and the rest.
    """
    shuffled = np.random.default_rng([data_seed, 2]).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    # Golden-ratio steps spread every stretch of rows evenly over [0, 1), however short it is.
    place = np.arange(len(strata)) * (5**0.5 - 1) / 2 % 1
    edges = np.cumsum(list(shares.values()))
    dealt = np.array([*shares, TRAIN])[np.searchsorted(edges, place, "right")]
    firsts = np.flatnonzero(np.diff(strata[order], prepend=-1))
    dealt[firsts] = TRAIN
    for stratum in np.split(dealt, firsts[1:]):
        if len(stratum) < len(shares) + 3:
            continue
        for split in shares:
            if split not in stratum:  # a worst-group score must not miss a small group
                stratum[np.flatnonzero(stratum == TRAIN)[-1]] = split
    return dealt[np.argsort(order)]
