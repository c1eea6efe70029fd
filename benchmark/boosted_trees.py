"""The default model of tables against scikit-learn's boosted trees, both with balanced groups.

python -m benchmark.boosted_trees --dataset adult.csv --label income --domain sex --seed 0 1 2
"""

from __future__ import annotations

import contextlib
import io
import sys
import tempfile

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

import data
import train
from common import cli, flags
from common.dataset import Dataset
from common.metrics import Scorer
from common.splits import TEST, TRAIN, VAL

MOST_CATEGORIES = 255  # that the trees take


def tree_inputs(dataset: Dataset) -> pd.DataFrame:
    """The columns that the project's model reads, in the types that the trees know."""
    inputs = dataset.inputs.copy()
    for name, column in dataset.inputs.items():
        if column.dtype.kind == "M":
            inputs[name] = (column - column.min()).dt.total_seconds()
        elif column.dtype != float:
            common = column[dataset.rows(TRAIN)].value_counts().index[:MOST_CATEGORIES]
            inputs[name] = pd.Categorical(column.where(column.isin(common)), common)
    return inputs


def tree_scores(dataset: Dataset, seed: int) -> dict[str, float]:
    """With default settings, and each row weighted by the inverse of its group's size."""
    inputs, rows = tree_inputs(dataset), dataset.rows(TRAIN)
    weights = 1 / dataset.index.sizes[dataset.index.group]
    trees = HistGradientBoostingClassifier(random_state=seed)
    trees.fit(inputs[rows], dataset.y[rows], sample_weight=weights / weights.mean())
    val, test = (
        Scorer(dataset, split)(np.array([trees.predict(inputs[dataset.rows(split)])]))[0]
        for split in (VAL, TEST)
    )
    return {"val": val["worst"], "test_worst": test["worst"], "test_average": test["average"]}


def compare(argv: list[str]) -> pd.DataFrame:
    """A row per model and seed, for the flags of train.py."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        fixed = ["--method", "resampling", "--save", "none", "--results", folder]
        options = flags.options_of(vars(train.make_parser().parse_args([*argv, *fixed])))
        runs = train.run(options)
    dataset = data.load(options.sources[0])
    trees = pd.DataFrame([tree_scores(dataset, seed) for seed in options.seeds])
    trees = trees.assign(model="boosted trees")
    return pd.concat([runs[trees.columns], trees])


def main() -> None:
    print((100 * compare(sys.argv[1:]).groupby("model", sort=False).mean()).round(1))


if __name__ == "__main__":
    cli.run(main)
