"""The statistics of one comparison: runs that share their data and every setting but method,
learning rate and seed.
"""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

import methods
from common import results
from common.dataset import Scoring
from common.forecast import divergence
from common.options import pick
from common.results import SCORES, Record
from methods import CRITERIA, METHODS, RESAMPLING, Array, Method

EFFECTS = ("total", "resampling", "mixing")


class Effect(NamedTuple):
    """A mean paired difference and its 95% t interval. One seed has no interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, differences: pd.Series) -> Effect:
        seeds = differences.count()
        margin = stdtrit(seeds - 1, 0.975) * differences.std() / seeds**0.5 if seeds > 1 else np.nan
        return cls(differences.mean(), differences.mean() - margin, differences.mean() + margin)

    @property
    def verdict(self) -> str:
        return "helps" if self.low > 0 else "hurts" if self.high < 0 else "inconclusive"

    def __str__(self) -> str:
        if np.isnan(self.mean):
            return "not run"
        if np.isnan(self.low):
            return f"{100 * self.mean:+.1f} (one seed, no interval)"
        doubt = ", inconclusive" * (self.verdict == "inconclusive")
        return f"{100 * self.mean:+.1f} ({100 * self.low:+.1f} to {100 * self.high:+.1f}{doubt})"


def family(row: Method) -> str:
    if row.resample == "test":
        return "oracle"
    if row.name in ("erm", "resampling") or row.name == "mixup" and not row.resample:
        return "baselines"
    if not (row.selective or row.name in ("lisa", "mixup")):
        return "other methods"
    return (
        "combinations" if row.resample else "selective mixup" if row.mix else "selective sampling"
    )


FAMILIES = (
    "baselines",
    "selective sampling",
    "selective mixup",
    "combinations",
    "other methods",
    "oracle",
)


class Comparison:
    def __init__(self, runs: list[Record], folder: Path = Path(), title: str = "") -> None:
        self.shared, self.data = runs[0]["comparison"], runs[0]["data"]
        self.scoring = pick(Scoring, self.shared)
        self.title = title or self.shared["dataset"]
        self.target = f"test_{self.scoring.target}"
        self.records = {run["run"]: run for run in runs}
        self.all_runs = pd.DataFrame([results.summary(run, folder) for run in runs]).astype(
            dict.fromkeys([*SCORES, "invariance"], float)
        )
        rows = sorted({pick(Method, run["method"]) for run in runs}, key=_table_order)
        self.methods = {methods.label(row): row for row in rows}
        self.runs = {label: _best_lr(group) for label, group in self.all_runs.groupby("label")}
        self.means = pd.DataFrame(
            {label: self.runs[label][[*SCORES, "invariance"]].mean() for label in self.methods}
        ).T
        self.spreads = pd.DataFrame(
            {label: self.runs[label][[*SCORES, "invariance"]].std() for label in self.methods}
        ).T

    @property
    def metric_name(self) -> str:
        return "AUROC" if self.scoring.metric == "auroc" else "accuracy"

    @property
    def target_name(self) -> str:
        return f"test {self.metric_name} ({getattr(self.scoring, self.scoring.target + '_name')})"

    def best(self, labels: list[str]) -> str | None:
        """By mean validation score."""
        scores = self.means.val[labels].dropna()
        return str(scores.idxmax()) if len(scores) else None

    def find(
        self, name: str, resample: str | None = None, criterion: str | None = None
    ) -> str | None:
        """The label of a method; of several variants, the best on validation data."""
        matches = (
            label
            for label, row in self.methods.items()
            if (row.name, row.resample) == (name, resample)
            and row.objective in ("cross_entropy", name)
        )
        return self.best(
            [label for label in matches if criterion in (None, self.methods[label].criterion)]
        )

    @cached_property
    def recommended(self) -> str | None:
        return self.best(
            [label for label, runs in self.runs.items() if "test" not in str(runs.saw.iloc[0])]
        )

    def by_seed(self, label: str | None) -> pd.Series:
        return self.runs[label][self.target] if label in self.runs else pd.Series(dtype=float)

    def gain(self, label: str) -> Effect:
        return Effect.of(self.by_seed(label) - self.by_seed("erm"))

    @cached_property
    def attribution(self) -> list[dict[str, Any]]:
        """Per criterion and way of mixing: total = resampling + mixing, on the seeds that all its
        methods have.
        """
        found = []
        plain = {label: one for label, one in self.methods.items() if not one.resample}
        for mixed, sampled in _attribution_pairs(plain):
            method = plain[str(mixed or sampled)]
            labels = {"erm": _baseline(method, plain), "sampled": sampled, "mixed": mixed}
            scores = pd.DataFrame({key: self.by_seed(label) for key, label in labels.items()})
            scores = scores.dropna(axis=1, how="all").dropna().reindex(columns=list(labels))
            parts = (
                scores.mixed - scores.erm,
                scores.sampled - scores.erm,
                scores.mixed - scores.sampled,
            )
            if any(part.count() for part in parts):
                about = {key: getattr(method, key) for key in ("mix", "alpha", "criterion")}
                about |= {"loss": method.objective, "label": mixed or sampled}
                found.append(
                    about
                    | dict(zip(EFFECTS, map(Effect.of, parts), strict=True))
                    | {"seeds": len(scores)}
                )
        return found

    def sentence(self) -> str:
        complete = {
            row["label"]: row
            for row in self.attribution
            if not np.isnan([row[key].mean for key in EFFECTS]).any()
        }
        if not (label := self.best(list(complete))):
            return (
                "No attribution yet: it needs erm, selective_sampling and selective_mixup on "
                "one criterion and seed."
            )
        row = complete[label]
        return (
            f"{label}, the best mixing criterion on validation data, changes {self.target_name} "
            f"by {row['total']} points "
            f"against ERM: resampling accounts for {row['resampling']} and mixing for "
            f"{row['mixing']}."
        )

    def forecasts(self) -> list[dict[str, Any]]:
        """What the preview expected of each method, and what training showed."""
        expected = {
            label: self.of(label)[0]["forecast"]
            for label, row in self.methods.items()
            if row.resample != "test"
        }
        gains = {
            label: self.gain(label)
            for label, verdict in expected.items()
            if verdict in ("helps", "hurts")
        }
        return [
            {"method": label, "mixed": bool(self.methods[label].mix), "preview": expected[label]}
            | {"training": gain.verdict, "gain": gain.mean}
            for label, gain in gains.items()
            if not np.isnan(gain.low)
        ]

    def problems(self) -> list[str]:
        """Missing runs, diverged runs and constant predictors, by name."""
        seeds, lines = set(self.all_runs.seed), []
        for (label, lr), runs in self.all_runs.groupby(["label", "lr"]):
            for what, found in (
                ("is missing", seeds - set(runs.seed)),
                ("diverged", set(runs.seed[runs.diverged.notna()])),
                ("predicts one class for every test row", set(runs.seed[runs.constant])),
            ):
                if found:
                    lines.append(
                        f"{label} (lr {lr:g}) {what}: seed {', '.join(map(str, sorted(found)))}"
                    )
        return lines

    def of(self, label: str) -> list[Record]:
        return [self.records[Path(name).stem] for name in self.runs[label].run]

    @cached_property
    def sampled(self) -> dict[str, Array]:
        """The share of each training group in what each method really drew."""
        counts = {
            label: np.sum([run["sampled"] for run in self.of(label)], axis=0)
            for label in self.methods
        }
        return {label: drawn / drawn.sum() for label, drawn in counts.items()}

    @cached_property
    def per_domain(self) -> dict[str, pd.DataFrame]:
        """Methods by test domains: the score, the class divergence and the input distance."""
        layout, classes = (
            self.data["scored"]["test"],
            np.array(self.data["groups"]["train"]["class"]),
        )
        counts = np.zeros((len(layout["domains"]), len(self.data["classes"])))
        counts[layout["domain"], layout["class"]] = layout["sizes"]
        counts = counts[:, : classes.max() + 1]
        targets = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        tables: dict[str, dict[str, Any]] = {"score": {}, "divergence": {}, "distance": {}}
        for label in self.methods:
            if scores := [
                run["chosen"]["test"]["per_domain"]
                for run in self.of(label)
                if (run["chosen"] or {}).get("test")
            ]:
                tables["score"][label] = np.array(scores, float).mean(axis=0)
                tables["divergence"][label] = divergence(
                    targets, np.bincount(classes, self.sampled[label])
                )
                tables["distance"][label] = self.of(label)[0]["input_distance"] or []
        return {
            name: pd.DataFrame(
                {label: pd.Series(row, dtype=float) for label, row in rows.items()},
                range(len(targets)),
            ).T
            for name, rows in tables.items()
        }

    def curve(self, label: str) -> pd.DataFrame:
        """Mean scores at each evaluation."""
        scores = [
            [list(results.scores(run, at).values()) for at in run["history"]]
            for run in self.of(label)
        ]
        steps = [at["step"] for at in self.of(label)[0]["history"]]
        return pd.DataFrame(np.array(scores, float).mean(axis=0), steps, list(SCORES))


def _loss(method: Method) -> tuple[Any, ...]:
    return method.objective, method.penalty, method.adjust


def _baseline(method: Method, plain: dict[str, Method]) -> str | None:
    """ERM with the same loss."""
    bare = (label for label, one in plain.items() if one.name in ("erm", one.objective))
    return next((label for label in bare if _loss(plain[label]) == _loss(method)), None)


def _attribution_pairs(plain: dict[str, Method]) -> list[tuple[str | None, str | None]]:
    """The labels of each mixed method and of its unmixed twin. Either may be missing."""
    twins = {
        (one.criterion, _loss(one)): label
        for label, one in plain.items()
        if one.name == "selective_sampling"
    }
    pairs: list[tuple[str | None, str | None]] = []
    for label, one in plain.items():
        twin = twins.get((one.criterion, _loss(one)))
        if one.name == "selective_mixup" or (one.name == "mixup" and twin):
            pairs.append((label, twin))
    paired = {twin for _, twin in pairs}
    return pairs + [(None, twin) for twin in twins.values() if twin not in paired]


def _place(value: Any, order: list[Any]) -> int:
    """A result may name a method or a criterion that has since left methods.py."""
    return order.index(value) if value in order else len(order)


def _table_order(row: Method) -> tuple[Any, ...]:
    criteria, resampling = [*CRITERIA, None], [None, *RESAMPLING]
    order = (
        FAMILIES.index(family(row)),
        _place(row.name, list(METHODS)),
        resampling.index(row.resample),
    )
    return *order, _place(row.criterion, criteria), methods.label(row)


def _best_lr(runs: pd.DataFrame) -> pd.DataFrame:
    """One method's runs, by seed, at the rate with the best validation score on the seeds that all
    rates share.
    """
    if runs.lr.nunique() > 1:
        scores = runs.fillna({"val": 0}).pivot(index="seed", columns="lr", values="val")
        runs = runs[
            runs.lr == (scores.dropna() if len(scores.dropna()) else scores).mean().idxmax()
        ]
    return runs.set_index("seed").sort_index()


def share_tables(data: dict[str, Any], sampled: dict[str, Array]) -> dict[str, pd.DataFrame]:
    """Shares of each training group and class: in the splits of `data`, then in what each method
    samples.
    """
    train = data["groups"]["train"]
    cells, classes = (
        list(zip(train["class"], train["domain"], strict=True)),
        max(train["class"]) + 1,
    )
    by_group, by_class = {}, {}
    for split, groups in data["groups"].items():
        shares = np.array(groups["rows"]) / sum(groups["rows"])
        known = dict(zip(zip(groups["class"], groups["domain"], strict=True), shares, strict=True))
        by_group[f"{split} data"] = [known.get(cell, 0) for cell in cells]
        by_class[f"{split} data"] = np.bincount(groups["class"], shares, classes)[:classes]
    by_class |= {label: np.bincount(train["class"], shares) for label, shares in sampled.items()}
    names = [f"{data['classes'][label]} / {data['domains'][domain]}" for label, domain in cells]
    return {
        "groups": pd.DataFrame(by_group | sampled, names).T,
        "classes": pd.DataFrame(by_class, data["classes"][:classes]).T,
    }


def fit_line(x: pd.Series, y: pd.Series) -> tuple[float, float, float] | None:
    """Slope, intercept and correlation, given three points that vary."""
    known = x.notna() & y.notna()
    x, y = x[known].to_numpy(), y[known].to_numpy()
    if len(x) < 3 or np.ptp(x) < 1e-9 or np.ptp(y) < 1e-9:
        return None
    slope, intercept = np.polyfit(x, y, 1)
    return slope, intercept, np.corrcoef(x, y)[0, 1]
