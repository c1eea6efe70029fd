"""The one shape that all data takes, and the rule that scores it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from common.errors import Refusal, few
from common.files import digest, file_digests
from common.names import name_key, natural_key
from common.options import Defaults, ScoringChanges, given
from common.splits import SPLITS, TEST, TRAIN, UNUSED, VAL
from methods import Array, GroupIndex

MAX_CLASSES, MAX_DOMAINS = 5_000, 20_000
NO_DOMAIN = "(missing)"


@dataclass(frozen=True)
class Scoring:
    metric: str = "accuracy"  # or "auroc"
    worst: str = "group"  # the lowest "group" or "domain", or the 10th "percentile" of domains
    average: str = "rows"  # the mean over "rows" or "domains", or of groups "train_weighted"
    select: str = "worst"  # the validation score that picks the checkpoint: "worst" or "average"
    target: str = "worst"  # the test score that the report explains: "worst" or "average"
    min_group: int = 0  # a group or domain with fewer rows in a split is never its worst
    by_class: bool = False  # there are no domains, so the groups are the classes

    @property
    def metric_name(self) -> str:
        return "AUROC" if self.metric == "auroc" else "accuracy"

    @property
    def worst_name(self) -> str:
        if self.by_class and self.worst == "group":
            return "worst class"
        return "10th percentile of domains" if self.worst == "percentile" else f"worst {self.worst}"

    @property
    def average_name(self) -> str:
        if self.average == "train_weighted":
            return "mean of groups weighted as in training"
        return f"mean over {self.average}"

    def in_words(self) -> str:
        metric = "AUROC" if self.metric == "auroc" else "Accuracy"
        selecting = self.worst_name if self.select == "worst" else "mean over rows"
        return (
            f"{metric} in %, mean ± standard deviation over seeds. "
            f"test_worst: {self.worst_name}. test_average: {self.average_name}. "
            f"Checkpoints are chosen by val: the validation {selecting}."
        )

    def changed(self, changes: ScoringChanges) -> Scoring:
        scoring = replace(self, **given(changes))
        if scoring.metric != "auroc":
            return scoring
        if changes.worst == "group":
            raise Refusal("a group has one class, so it has no AUROC; use --worst domain")
        return replace(
            scoring,
            worst="domain" if scoring.worst == "group" else scoring.worst,
            average="rows" if scoring.average == "train_weighted" else scoring.average,
        )


OVER_DOMAINS = Scoring(worst="domain", average="domains", select="average")


@dataclass(frozen=True)
class Dataset:
    """Rows are sorted by split.

    The classes and domains of training rows have the lowest numbers.
    """

    inputs: Any  # an array for "vectors" and "pixels", a DataFrame for the other kinds
    kind: str  # vectors, pixels, table, text, codes or image
    y: Array
    domain: Array
    split: Array
    classes: list[str]
    domains: list[str]
    sets: pd.DataFrame | None = None  # true/false columns scored in place of the domains
    ideal: Array | None = None  # what a perfect reader of the invariant feature predicts
    units: Array | None = None  # rows with one number are not independent: a patient's, say
    scoring: Scoring = Scoring()
    own_scoring: bool = True  # no flag has changed it
    defaults: Defaults = Defaults()
    name: str = ""
    source: str = ""
    origin: str = "user"  # official, unofficial, embedded or user
    options: dict[str, Any] = field(default_factory=dict)  # the flags that shaped it
    notes: list[str] = field(default_factory=list)  # what the reader decided, for the user to check
    styles: dict[str, str] = field(default_factory=dict)  # decimal mark or date order, by column

    def rows(self, split: int) -> slice:
        start, stop = np.searchsorted(self.split, np.array([split, split + 1], self.split.dtype))
        return slice(int(start), int(stop))

    @cached_property
    def index(self) -> GroupIndex:
        return self.index_reading(None)

    def index_reading(self, read_inputs: Callable[[], Array] | None) -> GroupIndex:
        rows = self.rows(TRAIN)
        return GroupIndex(self.y[rows], self.domain[rows], self.classes, self.domains, read_inputs)

    @property
    def cells(self) -> Array:
        """A number for each row's group."""
        return self.y * len(self.domains) + self.domain

    @property
    def trained_classes(self) -> int:
        return len(self.index.class_sizes)

    def held_out(self, split: int) -> bool:
        """Do most of this split's rows come from domains that training never sees?"""
        if self.training_domains_unknown:
            return False
        return bool(np.mean(self.domain[self.rows(split)] >= len(self.index.domain_sizes)) > 0.5)

    @property
    def training_domains_unknown(self) -> bool:
        """Only validation and test rows have a domain."""
        return self.domains[: len(self.index.domain_sizes)] == [NO_DOMAIN] and len(self.domains) > 1

    @cached_property
    def ordered(self) -> bool:
        """Are the training domains periods, named by numbers or ISO dates?"""
        names = self.domains[: len(self.index.domain_sizes)]
        period = re.compile(r"\d+(\.\d+)?|\d{4}(-?[QqWw]?\d+){1,2}( [\d:]+)?")
        return len(names) > 1 and all(map(period.fullmatch, names))

    @cached_property
    def tests_the_future(self) -> bool:
        latest = natural_key(self.domains[len(self.index.domain_sizes) - 1])
        tested = np.unique(self.domain[self.rows(TEST)])
        return self.ordered and all(natural_key(self.domains[code]) > latest for code in tested)

    def class_shares(self, split: int) -> Array:
        """Over the classes seen in training."""
        counts = np.bincount(self.y[self.rows(split)], minlength=len(self.classes))
        counts = counts[: self.trained_classes]
        return counts / max(counts.sum(), 1)

    def group_counts(self, split: int) -> dict[str, list[int]]:
        cells, sizes = np.unique(self.cells[self.rows(split)], return_counts=True)
        label, domain = np.divmod(cells, len(self.domains))
        return {"class": label.tolist(), "domain": domain.tolist(), "rows": sizes.tolist()}

    @cached_property
    def fingerprint(self) -> str:
        sets = None if self.sets is None else self.sets.to_numpy()
        rows = self.y, self.domain, self.split
        return digest(
            fingerprint_inputs(self.inputs, self.kind), *rows, self.classes, self.domains, sets
        )


def fingerprint_inputs(inputs: Any, kind: str) -> str:
    if isinstance(inputs, np.ndarray):
        return digest(inputs)
    if kind == "image":
        return digest(file_digests(inputs.iloc[:, 0]))
    columns = [digest(_hashable(column)) for _, column in inputs.items()]
    return digest([name_key(name) for name in inputs], columns)


def _hashable(column: pd.Series) -> Any:
    if column.dtype.kind == "M":
        return column.to_numpy().view(np.int64)
    return column.to_numpy() if column.dtype == float else column.tolist()


def number_values(values: Any, in_training: Array) -> tuple[Array, list[str]]:
    """Numbers and names for labels or domains: those in training first, each in natural order."""
    codes, found = pd.factorize(pd.Series(values))
    names = [str(value) for value in found]
    unseen = np.bincount(codes[in_training], minlength=len(names)) == 0

    def place(code: int) -> tuple[Any, ...]:
        return unseen[code], natural_key(names[code]), names[code]

    order = sorted(range(len(names)), key=place)
    return np.argsort(order)[codes], [names[code] for code in order]


ROW_ALIGNED = ("sets", "ideal", "units")  # the optional fields with a value per row


def assemble(inputs: Any, kind: str, labels: Any, domains: Any, split: Any, **more: Any) -> Dataset:
    """A checked Dataset from row-aligned values. Rows whose split is UNUSED are dropped."""
    split = np.asarray(split, dtype=np.int8)
    for needed, name in ((TRAIN, "training"), (VAL, "validation"), (TEST, "test")):
        if not (split == needed).any():
            raise Refusal(f"the {name} split is empty")
    kept = np.argsort(split, kind="stable")[np.count_nonzero(split == UNUSED) :]
    in_order = len(kept) == len(split) and bool((np.diff(split) >= 0).all())

    def arrange(values: Any) -> Any:
        if isinstance(values, pd.DataFrame | pd.Series):
            return values.iloc[kept].reset_index(drop=True)
        return np.asarray(values) if in_order else np.asarray(values)[kept]  # spares a large copy

    split = split[kept]
    y, classes = number_values(arrange(labels), split == TRAIN)
    domain, domain_names = number_values(arrange(domains), split == TRAIN)
    limits = ("classes", len(classes), MAX_CLASSES), ("domains", len(domain_names), MAX_DOMAINS)
    for what, found, limit in limits:
        if found > limit:
            raise Refusal(
                f"the data has {found:,} {what}; the limit is {limit:,}. Is that the right column?"
            )
    if not y[split == TRAIN].any():
        raise Refusal(
            f"every training row has the class {classes[0]!r}; at least two classes are needed"
        )
    more |= {key: arrange(more[key]) for key in ROW_ALIGNED if more.get(key) is not None}
    dataset = Dataset(arrange(inputs), kind, y, domain, split, classes, domain_names, **more)
    if "scoring" not in more and dataset.held_out(TEST):
        return replace(dataset, scoring=OVER_DOMAINS)
    return dataset


def keep_fraction(dataset: Dataset, fraction: float, data_seed: int) -> Dataset:
    """A fixed random share of every split."""
    kept = np.random.default_rng([data_seed, 1]).random(len(dataset.y)) < fraction
    labels = np.array(dataset.classes)[dataset.y]
    domains = np.array(dataset.domains)[dataset.domain]
    rebuilt = ("inputs", "kind", "y", "domain", "split", "classes", "domains")
    names = [name for name in Dataset.__dataclass_fields__ if name not in rebuilt]
    carried = {name: getattr(dataset, name) for name in names}
    split = np.where(kept, dataset.split, UNUSED)
    return assemble(dataset.inputs, dataset.kind, labels, domains, split, **carried)


def rarest_set(sets: pd.DataFrame, in_training: Array) -> Array:
    """Each row's domain when groups overlap: its true column that is rarest in training."""
    order = sets[in_training].sum().sort_values(kind="stable").index
    names = np.array([*order, "none" if "none" not in order else "(none)"])
    return names[np.column_stack([sets[order], np.ones(len(sets), bool)]).argmax(axis=1)]


def describe(dataset: Dataset, test_labels: bool = True) -> str:
    """What was understood, for the user to check before training."""
    rows = pd.DataFrame({"class": dataset.y, "domain": dataset.domain, "split": dataset.split})
    if not test_labels:
        rows = rows[rows.split != TEST]
    names = {"class": dataset.classes, "domain": dataset.domains}
    if len(dataset.classes) * len(dataset.domains) > 24:
        del names["class"]
    counts = rows[[*names, "split"]].value_counts().unstack(fill_value=0).sort_index()
    counts = counts.rename(columns=dict(enumerate(SPLITS)))
    for level, level_names in names.items():
        counts = counts.rename(index=dict(enumerate(level_names)), level=level)

    sizes = dataset.index.sizes
    totals = ", ".join(f"{name} {total:,}" for name, total in counts.sum().items())
    lines = [
        f"{dataset.name}: {provenance(dataset.source, dataset.origin)}",
        *dataset.notes,
        f"{len(dataset.classes)} classes, {len(dataset.domains)} domains, {len(sizes)} training "
        f"groups (smallest: {sizes.min()} rows); {totals}",
    ]
    if test_labels and (unseen := dataset.classes[dataset.trained_classes :]):
        lines.append(unseen_classes_note(unseen))
    return "\n".join([*lines, counts.reset_index().to_string(index=False, max_rows=24)])


def unseen_classes_note(names: list[str]) -> str:
    return (
        f"Classes absent from training count as errors, but never as the worst group: {few(names)}"
    )


def provenance(source: str, origin: str) -> str:
    remarks = {
        "unofficial": " (not the official data: not comparable with published numbers)",
        "official": " (the official files, by name and row count)",
    }
    return source + remarks.get(origin, "")
