"""What each method would sample, and whether that should help. Nothing is trained."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

import methods
from common import files, grid
from common.dataset import Dataset, describe
from common.errors import Refusal, few
from common.forecast import (
    NEGLIGIBLE,
    Forecast,
    Target,
    forecast,
    metric_target,
    recent_target,
    validation_target,
)
from common.names import match_name
from common.options import MethodGrid
from common.printing import plain_table
from common.splits import TEST, TRAIN, VAL
from methods import GroupIndex, Sampler, variant
from reporting import canvas, figures
from reporting.comparisons import share_tables
from reporting.markup import csv_text

MOST_PRINTED_SHARES = 8


def choose_target(dataset: Dataset, words: list[str]) -> Target:
    if words == ["metric"]:
        return metric_target(dataset)
    if words == ["validation"]:
        return validation_target(dataset)
    if words == ["test"]:
        name = "the test class shares [oracle: this uses test labels]"
        return Target(name, dataset.class_shares(TEST))
    if words == ["recent"]:
        if reason := grid.obstacle(variant("recent_prior"), dataset):
            raise Refusal(f"--aim recent cannot be used: {reason}")
        return recent_target(dataset)
    classes = dataset.classes[: dataset.trained_classes]
    shares = np.zeros(len(classes))
    for word in words:
        name, _, share = word.rpartition("=")
        if not name or not share.replace(".", "", 1).isdecimal():
            raise Refusal(
                f"--aim takes metric, validation, recent, test or CLASS=SHARE ..., not {word!r}"
            )
        shares[classes.index(match_name(name, classes, "training class"))] = float(share)
    if not shares.any():
        raise Refusal("the shares given to --aim are all zero")
    return Target(f"the given class shares ({few(words)}; other classes 0)", shares / shares.sum())


def show(
    dataset: Dataset, index: GroupIndex, wanted: MethodGrid, aim: list[str], path: Path
) -> None:
    target, oracle = choose_target(dataset, aim), aim == ["test"]
    print(describe(dataset, test_labels=oracle))
    sampled, forecasts = {}, {}
    for method in grid.expand(wanted, dataset):
        if method.resample == "test" and not (oracle or "test" in wanted.resample):
            continue
        if reason := grid.obstacle(method, dataset, index):
            print(f"{methods.label(method)} cannot run: {reason}")
            continue
        sampler = grid.sampler(method, dataset, index)
        expected = forecast(sampler, dataset, target)
        if expected.verdict or list(wanted.method) != ["all"]:
            name = methods.label(method) + ("" if sampler.exact else " [shares estimated]")
            sampled[name], forecasts[name] = sampler.shares, _in_words(sampler, expected)
    if not forecasts:
        raise Refusal("none of these methods can run on this data")

    splits = {"train": TRAIN, "val": VAL} | ({"test [oracle]": TEST} if oracle else {})
    groups = {title: dataset.group_counts(split) for title, split in splits.items()}
    about = {"groups": groups, "classes": dataset.classes, "domains": dataset.domains}
    tables = share_tables(about, sampled)
    _print(target, forecasts, tables)
    if dataset.scoring.metric == "auroc":
        print("AUROC does not depend on class shares, so no change is expected from them.")

    canvas.save(figures.share_map(f"{dataset.name}: what each method would sample", tables), path)
    for kind, table in tables.items():
        files.write(Path(f"{path}_{kind}.csv"), csv_text(table.T.reset_index(names=kind)))
    lines = [{"method": name} | cells for name, cells in forecasts.items()]
    files.write(Path(f"{path}.csv"), csv_text(pd.DataFrame(lines)))
    print(f"Figure and shares: {path}.png, {path}_groups.csv")


def _in_words(sampler: Sampler, expected: Forecast) -> dict[str, str]:
    direction = "toward" if expected.class_change < 0 else "away"
    return {
        "no partner": f"{100 * sampler.unpaired_share:.3g}%" if sampler.criteria else "",
        "classes move": direction if abs(expected.class_change) > NEGLIGIBLE else "stay",
        "KL change": f"{expected.change:+.3f}",
        "expected": expected.verdict or "not forecast",
    }


def _print(
    target: Target, forecasts: dict[str, dict[str, str]], tables: dict[str, pd.DataFrame]
) -> None:
    narrow = [table for table in tables.values() if table.shape[1] <= MOST_PRINTED_SHARES]
    lines = []
    for name, cells in forecasts.items():
        shares = narrow[0].loc[name] if narrow else {}
        printed = {f"[{column}]": f"{share:.4f}" for column, share in shares.items()}
        lines.append({"method": name} | printed | cells)
    print(f"\nTarget: {target.name}.")
    print(
        "KL change: in KL(target || sampled), against the training data; below zero is nearer "
        "the target."
    )
    print(plain_table(lines))
    if harmful := [name for name, cells in forecasts.items() if cells["expected"] == "hurts"]:
        print(f"\nExpected to hurt: {few(harmful, 40)}.")
    else:
        print("\nNo method is expected to hurt by what it samples.")
    print("This judges sampling alone; mixing has an effect of its own, which only training shows.")
