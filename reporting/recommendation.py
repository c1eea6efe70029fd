"""What to use: the simplest method, unless another beats it by more than validation noise."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import methods
from methods import Method
from reporting import wording
from reporting.comparisons import EFFECTS, Comparison, attribute
from reporting.intervals import Effect, gain

AS_GOOD = 1.0  # standard errors from the best validation score


class Candidate(NamedTuple):
    label: str
    tuned: bool = False  # with its offsets tuned on validation data

    @property
    def name(self) -> str:
        return f"{self.label} + threshold" if self.tuned else self.label


ERM = Candidate("erm")


def complexity(method: Method, tuned: bool) -> int:
    """Roughly how much a person must add to ERM."""
    if method.name in ("erm", "threshold"):
        return int(tuned or method.name == "threshold")
    if method.correction == "refit" or method.penalty is not None:
        steps = 4
    else:
        steps = 2 + bool(method.criterion or method.adjust or method.subsample) + bool(method.mix)
    return steps + 3 * tuned


def is_whole(attribution: dict[str, Any]) -> bool:
    return not np.isnan([attribution[effect].mean for effect in EFFECTS]).any()


class Question:
    """What the report answers once: one comparison, or the folds of `--test-domains each`."""

    def __init__(self, folds: Sequence[Comparison], title: str) -> None:
        self.folds, self.first, self.title = folds, folds[0], title
        self.methods = {
            label: method
            for label, method in self.first.methods.items()
            if all(label in fold.methods for fold in folds)
        }

    @property
    def target(self) -> str:
        """In words. Each fold has one test domain, so no worst one."""
        target = wording.target(self.first.scoring)
        if len(self.folds) == 1:
            return target
        return f"{target.removeprefix('worst-domain ')} on a held-out domain"

    def sample(self, split: str, candidate: Candidate) -> pd.DataFrame:
        """Averaged over the folds."""
        first, *others = (fold.sample(split, *candidate) for fold in self.folds)
        return (sum(others, first) / len(self.folds)).dropna(subset=0) if others else first

    def score(self, candidate: Candidate, split: str = "test") -> float:
        return self.sample(split, candidate)[0].mean()

    def gain(self, candidate: Candidate, baseline: Candidate = ERM, split: str = "test") -> Effect:
        return gain(self.sample(split, candidate), self.sample(split, baseline))

    @cached_property
    def attribution(self) -> list[dict[str, Any]]:
        if len(self.folds) == 1:
            return self.first.attribution
        return attribute(
            self.methods, lambda label, tuned: self.sample("test", Candidate(label, tuned))
        )

    @cached_property
    def best_mixing(self) -> dict[str, Any] | None:
        """The row of the attribution whose mixed method is best on validation data."""
        rows = [row for row in self.attribution if is_whole(row)]
        return max(rows, key=lambda row: self.score(Candidate(row["label"]), "val"), default=None)

    @cached_property
    def candidates(self) -> dict[Candidate, float]:
        """With their validation scores. None saw test data, and none is ERM under another name."""
        scores = {}
        for label, method in self.methods.items():
            like_erm = label != "erm" and all(fold.like_erm(label) for fold in self.folds)
            saw_test_data = "test" in (methods.seen_beyond_training(method) or "")
            if saw_test_data or (like_erm and "erm" in self.methods):
                continue
            same_when_tuned = label == "threshold" or self.first.scoring.metric == "auroc"
            has_own_row = label == "erm" and "threshold" in self.methods
            for tuned in [False] if same_when_tuned or has_own_row else [False, True]:
                scores[Candidate(label, tuned)] = self.score(Candidate(label, tuned), "val")
        return {candidate: score for candidate, score in scores.items() if not np.isnan(score)}

    @cached_property
    def highest(self) -> Candidate | None:
        return max(self.candidates, key=self.candidates.__getitem__, default=None)

    @cached_property
    def recommended(self) -> Candidate | None:
        """Of those that surely beat ERM, the simplest that is about as good as the best."""
        if not self.candidates:
            return None

        def preference(candidate: Candidate) -> tuple[float, float]:
            method = self.methods[candidate.label]
            return complexity(method, candidate.tuned), -self.candidates[candidate]

        simplest, *others = sorted(self.candidates, key=preference)
        better = [one for one in others if self.gain(one, simplest, "val").low > 0]
        best = max(better, key=self.candidates.__getitem__, default=simplest)
        # One margin for all, or a method would pass for being erratic.
        errors = [self.gain(best, one, "val").error for one in better if one != best]
        least = self.candidates[best] - AS_GOOD * (np.median(errors) if errors else 0)
        return next((one for one in better if self.candidates[one] >= least), best)
