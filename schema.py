"""The one shape that all data takes, and the rules that score it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cli import Refusal, few
from methods import Array, GroupIndex
from storage import digest

UNUSED, TRAIN, VAL, TEST, ID = -1, 0, 1, 2, 3  # ID: held-out rows of the training domains, where a benchmark has them
SPLITS = ("train", "val", "test", "id")
MAX_CLASSES, MAX_DOMAINS = 5_000, 20_000


@dataclass(frozen=True)
class Scoring:
    metric: str = "accuracy"  # or "auroc"
    worst: str = "group"  # the lowest "group" or "domain", or the 10th "percentile" of domains
    average: str = "rows"  # the mean over "rows" or "domains", or of groups "train_weighted"
    select: str = "worst"  # the validation score that picks the checkpoint: "worst" or "average"
    target: str = "worst"  # the test score that the report explains: "worst" or "average"

    @property
    def worst_name(self) -> str:
        return "10th percentile of domains" if self.worst == "percentile" else f"worst {self.worst}"

    @property
    def average_name(self) -> str:
        return "mean of groups weighted as in training" if self.average == "train_weighted" else f"mean over {self.average}"

    def in_words(self) -> str:
        return (
            f"{'AUROC' if self.metric == 'auroc' else 'Accuracy'} in %, mean ± standard deviation over seeds. "
            f"test_worst: {self.worst_name}. test_average: {self.average_name}. Checkpoints are chosen by val: "
            f"the validation {self.worst_name if self.select == 'worst' else 'mean over rows'}."
        )


@dataclass
class Dataset:
    """Rows are sorted by split. Classes and domains of the training rows have the lowest numbers."""

    inputs: Any  # an array for "vectors" and "pixels", a DataFrame for the other kinds
    kind: str  # vectors, pixels, table, text, codes or image
    y: Array
    domain: Array
    split: Array
    classes: list[str]
    domains: list[str]
    sets: pd.DataFrame | None = None  # true/false columns scored in place of the domains; they may overlap
    ideal: Array | None = None  # the predictions of a perfect reader of the invariant feature, where known
    scoring: Scoring = Scoring()
    own_scoring: bool = True  # no flag has changed it
    name: str = ""
    source: str = ""
    origin: str = "user"  # official, unofficial, embedded or user
    options: dict[str, Any] = field(default_factory=dict)  # the flags that shaped it
    notes: list[str] = field(default_factory=list)

    def rows(self, split: int) -> slice:
        start, stop = np.searchsorted(self.split, [split, split + 1])
        return slice(int(start), int(stop))

    @cached_property
    def index(self) -> GroupIndex:
        return GroupIndex(self.y[self.rows(TRAIN)], self.domain[self.rows(TRAIN)])

    @property
    def trained_classes(self) -> int:
        return len(self.index.class_sizes)

    def held_out(self, split: int) -> bool:
        """Do most of this split's rows come from domains that training never sees?"""
        return bool(np.mean(self.domain[self.rows(split)] >= len(self.index.domain_sizes)) > 0.5)

    @cached_property
    def ordered(self) -> bool:
        """Are the training domains periods, named by numbers or ISO dates?"""
        names = self.domains[: len(self.index.domain_sizes)]
        return len(names) > 1 and all(re.fullmatch(r"\d+(\.\d+|(-?[Qq]?\d+){1,2})?", name) for name in names)

    @cached_property
    def tests_the_future(self) -> bool:
        latest = natural_key(self.domains[len(self.index.domain_sizes) - 1])
        tested = np.unique(self.domain[self.rows(TEST)])
        return self.ordered and all(natural_key(self.domains[code]) > latest for code in tested)

    def class_shares(self, split: int) -> Array:
        """Over the classes seen in training."""
        counts = np.bincount(self.y[self.rows(split)], minlength=len(self.classes))[: self.trained_classes]
        return counts / max(counts.sum(), 1)

    def group_counts(self, split: int) -> dict[str, list[int]]:
        index = GroupIndex(self.y[self.rows(split)], self.domain[self.rows(split)])
        return {"class": index.group_class.tolist(), "domain": index.group_domain.tolist(), "rows": index.sizes.tolist()}

    @cached_property
    def input_fingerprint(self) -> str:
        return fingerprint_inputs(self.inputs, self.kind)

    @cached_property
    def fingerprint(self) -> str:
        sets = None if self.sets is None else self.sets.to_numpy()
        return digest(self.input_fingerprint, self.y, self.domain, self.split, self.classes, self.domains, sets)


def fingerprint_inputs(inputs: Any, kind: str) -> str:
    if isinstance(inputs, np.ndarray):
        return digest(inputs)
    if kind == "image":  # reading every byte would take as long as decoding
        try:
            files = [(os.path.basename(path), os.stat(path)) for path in inputs.iloc[:, 0]]
        except OSError as error:
            raise Refusal(f"cannot read the image {error.filename}: {error.strerror}") from error
        return digest([(name, status.st_size, status.st_mtime_ns) for name, status in files])
    columns = (column.to_numpy() if column.dtype == float else column.tolist() for _, column in inputs.items())
    return digest([name_key(name) for name in inputs], [digest(column) for column in columns])


def name_key(name: str) -> str:
    """A name as people mean it: letter case, spaces and separators make no difference."""
    return re.sub(r"[\s_.-]+", "", name).casefold()


def natural_key(name: str) -> list[Any]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", name))]


def encode(values: Any, in_training: Array) -> tuple[Array, list[str]]:
    """Numbers and names for labels or domains: those in training first, each lot in natural order."""
    codes, found = pd.factorize(pd.Series(values))
    names = [str(value) for value in found]
    unseen = np.bincount(codes[in_training], minlength=len(names)) == 0
    order = sorted(range(len(names)), key=lambda code: (unseen[code], natural_key(names[code]), names[code]))
    return np.argsort(order)[codes], [names[code] for code in order]


def assemble(inputs: Any, kind: str, labels: Any, domains: Any, split: Any, **more: Any) -> Dataset:
    """A checked Dataset from row-aligned values. Rows whose split is UNUSED are dropped."""
    split = np.asarray(split, dtype=np.int8)
    for needed, name in ((TRAIN, "training"), (VAL, "validation"), (TEST, "test")):
        if not (split == needed).any():
            raise Refusal(f"the {name} split is empty")
    keep = np.argsort(split, kind="stable")[np.count_nonzero(split == UNUSED) :]
    in_place = len(keep) == len(split) and bool((np.diff(split) >= 0).all())

    def pick(values: Any) -> Any:
        if isinstance(values, pd.DataFrame | pd.Series):
            return values.iloc[keep].reset_index(drop=True)
        return values if in_place else np.asarray(values)[keep]  # a copy of large features would double the memory

    split = split[keep]
    y, classes = encode(pick(labels), split == TRAIN)
    domain, domain_names = encode(pick(domains), split == TRAIN)
    for what, found, limit in (("classes", classes, MAX_CLASSES), ("domains", domain_names, MAX_DOMAINS)):
        if len(found) > limit:
            raise Refusal(f"the data has {len(found):,} {what}; the limit is {limit:,}. Is that the right column?")
    if not y[split == TRAIN].any():
        raise Refusal(f"every training row has the class {classes[0]!r}; at least two classes are needed")
    aligned = {key: pick(more.pop(key)) for key in ("sets", "ideal") if more.get(key) is not None}
    dataset = Dataset(pick(inputs), kind, y, domain, split, classes, domain_names, **aligned, **more)
    if "scoring" not in more and dataset.held_out(TEST):
        dataset.scoring = Scoring(worst="domain", average="domains", select="average")
    return dataset


def keep_fraction(dataset: Dataset, fraction: float, data_seed: int) -> Dataset:
    """A fixed random share of every split."""
    kept = np.random.default_rng([data_seed, 1]).random(len(dataset.y)) < fraction
    labels, domains = np.array(dataset.classes)[dataset.y], np.array(dataset.domains)[dataset.domain]
    carried = {key: getattr(dataset, key) for key in ("sets", "ideal", "scoring", "source", "origin", "notes")}
    return assemble(dataset.inputs, dataset.kind, labels, domains, np.where(kept, dataset.split, UNUSED), **carried)


def override_scoring(dataset: Dataset, changes: dict[str, str | None]) -> Scoring:
    scoring = replace(dataset.scoring, **{key: value for key, value in changes.items() if value})
    if scoring.metric == "auroc":
        if changes["worst"] == "group":
            raise Refusal("a group has one class, so it has no AUROC; use --worst domain")
        scoring = replace(
            scoring,
            worst="domain" if scoring.worst == "group" else scoring.worst,
            average="rows" if scoring.average == "train_weighted" else scoring.average,
        )
    return scoring


def rarest_set(sets: pd.DataFrame, in_training: Array) -> Array:
    """Each row's domain for sampling when groups overlap: its true column that is rarest in training."""
    order = sets[in_training].sum().sort_values(kind="stable").index
    names = np.array([*order, "none" if "none" not in order else "(none)"])
    return names[np.column_stack([sets[order], np.ones(len(sets), bool)]).argmax(axis=1)]


def random_split(strata: Array, shares: dict[int, float], data_seed: int) -> Array:
    """Deals each stratum's rows to the splits in `shares` and the rest to training, which gets its first row."""
    shuffled = np.random.default_rng([data_seed, 2]).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    # Golden-ratio steps spread every stretch of rows evenly over [0, 1), however short it is.
    place = np.arange(len(strata)) * (5**0.5 - 1) / 2 % 1
    dealt = np.array([*shares, TRAIN])[np.searchsorted(np.cumsum(list(shares.values())), place, "right")]
    firsts = np.flatnonzero(np.diff(strata[order], prepend=-1))
    dealt[firsts] = TRAIN
    for stratum in np.split(dealt, firsts[1:]):
        for split in shares if len(stratum) >= len(shares) + 3 else ():
            if split not in stratum:  # a worst-group score must not miss a small group
                stratum[np.flatnonzero(stratum == TRAIN)[-1]] = split
    return dealt[np.argsort(order)]


def describe(dataset: Dataset, test_labels: bool = True) -> str:
    """What was understood, for the user to check before training."""
    rows = pd.DataFrame({"class": dataset.y, "domain": dataset.domain, "split": dataset.split})
    rows = rows if test_labels else rows[rows.split != TEST]
    by = ["class", "domain"] if len(dataset.classes) * len(dataset.domains) <= 24 else ["domain"]
    counts = rows[[*by, "split"]].value_counts().unstack(fill_value=0).sort_index().rename(columns=dict(enumerate(SPLITS)))
    for level, names in (("class", dataset.classes), ("domain", dataset.domains))[-len(by) :]:
        counts = counts.rename(index=dict(enumerate(names)), level=level)
    lines = [f"{dataset.name}: {provenance(dataset.source, dataset.origin)}", *dataset.notes]
    lines.append(
        f"{len(dataset.classes)} classes, {len(dataset.domains)} domains, {len(dataset.index.sizes)} training groups "
        f"(smallest: {dataset.index.sizes.min()} rows); " + ", ".join(f"{name} {n:,}" for name, n in counts.sum().items())
    )
    if test_labels and (unseen := dataset.classes[dataset.trained_classes :]):
        lines.append(unseen_classes_note(unseen))
    return "\n".join([*lines, counts.reset_index().to_string(index=False, max_rows=24)])


def unseen_classes_note(names: list[str]) -> str:
    return f"Classes absent from training count as errors, but never as the worst group: {few(names)}"


def provenance(source: str, origin: str) -> str:
    warning = " (not the official data: not comparable with published numbers)"
    return source + {"unofficial": warning, "official": " (the official files, by name and row count)"}.get(origin, "")
