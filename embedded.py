"""Small datasets that need no download. All but cdigits' images are generated."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks import coloured
from methods import Array
from schema import TEST, TRAIN, VAL, Dataset, assemble

DIMENSIONS, CLASS_GAP = 64, 2.4
# Rows of class 0 and 1 in the domains (A, B, unseen). A and B have Waterbirds' counts.
GAUSSIAN_COUNTS = {
    TRAIN: [[3498, 184, 0], [56, 1057, 0]],
    VAL: [[467, 466, 0], [133, 133, 0]],
    TEST: [[2255, 2255, 642], [642, 642, 642]],
}


def _rows(counts: dict[int, Any]) -> tuple[Array, Array, Array]:
    """Split, class and domain of every row, from a (class, domain) table of counts per split."""
    table = np.array(list(counts.values()))
    split, y, domain = np.repeat(np.indices(table.shape).reshape(3, -1), table.ravel(), axis=1)
    return split, y, domain


def gaussian(shift: float, data_seed: int) -> Dataset:
    """LISA's section 5 model: unit Gaussians, one class gap in every domain, and domains `shift` apart."""
    rng = np.random.default_rng(data_seed)
    split, y, domain = _rows(GAUSSIAN_COUNTS)
    x = rng.standard_normal((len(y), DIMENSIONS))
    x[:, 0] += CLASS_GAP * y
    x[:, 1:3] += shift * np.array([[0, 0], [1, 0], [0.5, 0.5]])[domain]
    rotation = np.linalg.qr(rng.standard_normal((DIMENSIONS, DIMENSIONS)))[0]  # no single column is the signal
    return assemble((x @ rotation).astype(np.float32), "vectors", y, np.array(["A", "B", "unseen"])[domain], split)


def cdigits(data_seed: int, **_: Any) -> Dataset:
    """scikit-learn's 1,797 handwritten digits. Colour matches the class in 95% of training rows and half of the others."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng([data_seed, 3]).permutation(len(digits.target))
    split = np.searchsorted([1000, 1300], np.arange(len(order)), "right")
    return coloured(digits.images[order], digits.target[order], split, 0, flips=[0.05, 0.5, 0.5], seed=data_seed)


def _label_shift(first: list[float], last: list[float], data_seed: int) -> Dataset:
    """Three overlapping Gaussian classes whose shares drift over seven periods: four to train, one to validate."""
    counts = np.rint(2000 * np.linspace(first, last, 7)).astype(int).T
    role = np.array([TRAIN] * 4 + [VAL] + [TEST] * 2)
    split, y, period = _rows({part: counts * (role == part) for part in (TRAIN, VAL, TEST)})
    x = np.random.default_rng(data_seed).standard_normal((len(y), 16), np.float32)
    x[np.arange(len(y)), y] += 1.2
    return assemble(x, "vectors", y, period + 1, split)


def toward_uniform(data_seed: int, **_: Any) -> Dataset:
    return _label_shift([0.88, 0.09, 0.03], [0.34, 0.33, 0.33], data_seed)


def away_from_uniform(data_seed: int, **_: Any) -> Dataset:
    return _label_shift([0.5, 0.3, 0.2], [0.88, 0.09, 0.03], data_seed)
