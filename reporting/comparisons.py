"""One comparison: runs that share their data and every setting but method, rate and seed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import methods
from common import files, results
from common.dataset import Scoring
from common.forecast import divergence
from common.metrics import Sets, selecting_score
from common.options import pick
from common.results import SCORES, TUNED_SCORES, Record
from methods import CRITERIA, METHODS, RESAMPLING, Array, Method
from reporting.intervals import Effect, deviations, gain, training_noise

EFFECTS: tuple[str, ...] = ("total", "resampling", "mixing")
TUNED_EFFECTS = tuple(f"{effect}_tuned" for effect in EFFECTS)
NUMBERS = [*SCORES, *TUNED_SCORES, "invariance"]
NO_SAMPLE = pd.DataFrame({0: []}, dtype=float)


FAMILIES = (
    "baselines",
    "selective sampling",
    "selective mixup",
    "combinations",
    "other methods",
    "oracle",
)


def family(method: Method) -> str:
    if method.resample == "test":
        return "oracle"
    if method.name in ("erm", "resampling") or (method.name == "mixup" and not method.resample):
        return "baselines"
    if not (method.selective or method.name in ("lisa", "mixup")):
        return "other methods"
    if method.resample:
        return "combinations"
    return "selective mixup" if method.mix else "selective sampling"


class Comparison:
    def __init__(self, runs: list[Record], root: Path = Path(), question: str = "") -> None:
        self.root, self.shared, self.data = root, runs[0]["comparison"], runs[0]["data"]
        self.scoring = pick(Scoring, self.shared)
        self.question = self.title = question or self.shared["dataset"]
        if "folds" in self.shared:
            self.title += f": {self.shared['test_domains']}"
        self.target = f"test_{self.scoring.target}"
        self.records = {run["run"]: run for run in runs}
        summaries = pd.DataFrame([results.summary(run, root) for run in runs])
        self.all_runs = summaries.astype(dict.fromkeys(NUMBERS, float))
        trained = sorted({pick(Method, run["method"]) for run in runs}, key=_table_order)
        self.methods = {methods.label(method): method for method in trained}
        self.runs = {label: _best_lr(group) for label, group in self.all_runs.groupby("label")}
        by_method = pd.concat(self.runs.values()).groupby("label")[NUMBERS]
        self.means = by_method.mean().loc[list(self.methods)]
        self.spreads = by_method.std().loc[list(self.methods)]

    @property
    def folder(self) -> Path:
        dataset, model = files.slug(self.shared["dataset"]), self.shared["model"]
        return self.root / "report" / f"{dataset}-{model}-{files.digest(self.shared)[:6]}"

    @property
    def target_name(self) -> str:
        scoring = self.scoring
        return f"test {scoring.metric_name} ({getattr(scoring, scoring.target + '_name')})"

    def best(self, labels: list[str]) -> str | None:
        """By mean validation score."""
        scores = self.means.val[labels].dropna()
        return str(scores.idxmax()) if len(scores) else None

    def find(
        self, name: str, resample: str | None = None, criterion: str | None = None
    ) -> str | None:
        """The label of a method; of several variants, the best on validation data."""
        matches = [
            label
            for label, method in self.methods.items()
            if (method.name, method.resample) == (name, resample)
            and method.objective in ("cross_entropy", name)
            and criterion in (None, method.criterion)
        ]
        return self.best(matches)

    def by_seed(self, label: str | None) -> pd.Series:
        return self.runs[label][self.target] if label in self.runs else pd.Series(dtype=float)

    def like_erm(self, label: str) -> bool:
        """Does it only sample, and just what ERM samples?"""
        return self.of(label)[0].get("like_erm", False)

    @cached_property
    def sets(self) -> dict[str, Sets]:
        """Empty if the outcomes of single rows are unknown. Intervals then cover only seeds."""
        saved = self.data.get("sets", {})
        found = {split: results.read_sets(self.root, name) for split, name in saved.items()}
        return {split: one for split, one in found.items() if one and all(found.values())}

    @cached_property
    def samples(self) -> dict[tuple[str, str, bool], pd.DataFrame]:
        """By split, method and whether it is tuned: see intervals.py."""
        runs = pd.concat(self.runs.values()).dropna(subset="val")
        records = [self.records[Path(name).stem] for name in runs.run]
        selecting = selecting_score(self.scoring.select)
        scored = {"val": ("val", selecting), "test": (self.target, self.scoring.target)}
        samples = {}
        for split, (column, score) in scored.items():
            measured = runs[[column, f"{column}_tuned"]].to_numpy().T[..., None]
            moved = np.zeros_like(measured)
            if self.sets and records:
                resampled = self._deviations(records, split, score).reshape(2, len(runs), -1)
                moved = np.dstack([moved, resampled])
            for tuned, label in itertools.product((False, True), self.methods):
                own = (runs.label == label).to_numpy()
                values = measured[int(tuned), own] + moved[int(tuned), own]
                samples[split, label, tuned] = pd.DataFrame(values, runs.index[own])
        return samples

    def _deviations(self, records: list[Record], split: str, score: str) -> Array:
        """Of all runs as trained, then of all runs tuned."""
        metric = self.scoring.metric
        packed = [run["outcomes"][kind][split] for kind in ("chosen", "tuned") for run in records]
        distinct = {text: place for place, text in enumerate(dict.fromkeys(packed))}
        outcomes = np.stack([results.unpack(text, metric) for text in distinct])
        seed = int(files.digest(self.shared["fingerprint"], split), 16)  # folds draw apart
        found = deviations(self.sets[split], score, outcomes, metric == "auroc", seed)
        found = found[[distinct[text] for text in packed]]
        if self.all_runs.seed.nunique() == 1:
            found += [training_noise(run, split, score) for run in 2 * records]
        return found

    def sample(self, split: str, label: str | None, tuned: bool = False) -> pd.DataFrame:
        return self.samples.get((split, str(label), tuned), NO_SAMPLE)

    def gain(self, label: str, tuned: bool = False) -> Effect:
        return gain(self.sample("test", label, tuned), self.sample("test", "erm"))

    @cached_property
    def attribution(self) -> list[dict[str, Any]]:
        return attribute(self.methods, functools.partial(self.sample, "test"))

    def forecasts(self) -> list[dict[str, Any]]:
        """What the preview expected of each method, and what training showed."""
        rows = []
        for label, method in self.methods.items():
            expected = self.of(label)[0]["forecast"]
            if expected not in ("helps", "hurts") or method.resample == "test":
                continue
            effect = self.gain(label)
            if not np.isnan(effect.low):
                about = {"method": label, "mixed": bool(method.mix), "preview": expected}
                rows.append(about | {"training": effect.verdict, "gain": effect.mean})
        return rows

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
                    listed = ", ".join(map(str, sorted(found)))
                    lines.append(f"{label} (lr {lr:g}) {what}: seed {listed}")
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
        layout = self.data["scored"]["test"]
        classes = np.array(self.data["groups"]["train"]["class"])
        counts = np.zeros((len(layout["domains"]), len(self.data["classes"])))
        counts[layout["domain"], layout["class"]] = layout["sizes"]
        counts = counts[:, : classes.max() + 1]
        targets = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        tables: dict[str, dict[str, Any]] = {"score": {}, "divergence": {}, "distance": {}}
        for label in self.methods:
            runs = self.of(label)
            tests = [run["chosen"]["test"] for run in runs if (run["chosen"] or {}).get("test")]
            if tests:
                scores = np.array([one["per_domain"] for one in tests], float)
                sampled_classes = np.bincount(classes, self.sampled[label])
                tables["score"][label] = scores.mean(axis=0)
                tables["divergence"][label] = divergence(targets, sampled_classes)
                tables["distance"][label] = runs[0]["input_distance"] or []

        def by_method(rows: dict[str, Any]) -> pd.DataFrame:
            columns = {label: pd.Series(row, dtype=float) for label, row in rows.items()}
            return pd.DataFrame(columns, range(len(targets))).T

        return {name: by_method(rows) for name, rows in tables.items()}

    def curve(self, label: str) -> pd.DataFrame:
        """Mean scores at each evaluation."""
        scores = [
            [list(results.scores(run, at).values()) for at in run["history"]]
            for run in self.of(label)
        ]
        steps = [at["step"] for at in self.of(label)[0]["history"]]
        return pd.DataFrame(np.array(scores, float).mean(axis=0), steps, list(SCORES))


def attribute(
    known: dict[str, Method], sample: Callable[[str, bool], pd.DataFrame]
) -> list[dict[str, Any]]:
    """Per criterion and way of mixing, total = resampling + mixing: as trained, and all tuned."""
    found = []
    plain = {label: method for label, method in known.items() if not method.resample}
    for mixed, sampled in _attribution_pairs(plain):
        method = plain[str(mixed or sampled)]
        labels = _baseline(method, plain), sampled, mixed
        trained = [sample(str(label), False).index for label in labels]
        seeds = trained[1].union(trained[2])
        for present in filter(len, trained):
            seeds = seeds.intersection(present)
        effects: dict[str, Effect] = {}
        for names, tuned in (EFFECTS, False), (TUNED_EFFECTS, True):
            erm, apart, together = (sample(str(label), tuned).reindex(seeds) for label in labels)
            parts = gain(together, erm), gain(apart, erm), gain(together, apart)
            effects |= dict(zip(names, parts, strict=True))
        if not np.isnan([effects[name].mean for name in EFFECTS]).all():
            about = {key: getattr(method, key) for key in ("mix", "alpha", "criterion")}
            about |= {"loss": method.objective, "label": mixed or sampled, "seeds": len(seeds)}
            found.append(about | {"baseline": labels[0], "sampled": sampled} | effects)
    return found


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


def _table_order(method: Method) -> tuple[Any, ...]:
    return (
        FAMILIES.index(family(method)),
        _place(method.name, list(METHODS)),
        _place(method.resample, [None, *RESAMPLING]),
        _place(method.criterion, [*CRITERIA, None]),
        methods.label(method),
    )


def _best_lr(runs: pd.DataFrame) -> pd.DataFrame:
    """One method's runs, by seed, at the rate with the best validation score."""
    if runs.lr.nunique() > 1:
        scores = runs.fillna({"val": 0}).pivot(index="seed", columns="lr", values="val")
        on_shared_seeds = scores.dropna()
        means = (scores if on_shared_seeds.empty else on_shared_seeds).mean()
        runs = runs[runs.lr == means.idxmax()]
    return runs.set_index("seed").sort_index()


def share_tables(data: dict[str, Any], sampled: dict[str, Array]) -> dict[str, pd.DataFrame]:
    """Shares of each training group and class: in each split, then as each method samples."""
    train = data["groups"]["train"]
    cells = list(zip(train["class"], train["domain"], strict=True))
    classes = max(train["class"]) + 1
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
