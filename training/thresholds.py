"""Per-class offsets on the logits, tuned on validation rows for the target metric.

The search moves along one direction at a time. Along it each row is right within one interval, so
a single pass scores every step size. A step counts only for what it gains beyond chance, which
keeps a small validation set from being overfitted.
"""

from __future__ import annotations

import numpy as np

from common.metrics import Scorer
from methods import Array

STEP_SIZES, MOST_DIRECTIONS = 256, 6
CAUTION = 1.0  # standard errors taken off each set's gain
SOFTNESS = 0.05  # a set this much better than the worst weighs 1/e as much in a new direction


class Tuner:
    """`logits` is (validation rows, classes). Call it with a mask of the rows to tune on."""

    def __init__(self, logits: Array, scorer: Scorer, class_sizes: Array) -> None:
        self.sets, self.score, scoring = scorer.sets, scorer.scoring.target, scorer.scoring
        if scoring.worst != "group" and scoring.select != "worst":
            self.score = "average"  # the worst validation domain says little about a new one
        self.logits = np.ascontiguousarray(logits.T, np.float32)
        self.learnable = scorer.labels < len(class_sizes)
        self.labels = np.where(self.learnable, scorer.labels, 0)
        needed = scorer.sets.needed_for(self.score)
        self.owner, self.member = scorer.sets.matrix[needed].nonzero()
        self.set_count = len(needed)
        # Training leans toward the common classes, so the first direction is toward the rare ones.
        # For two classes there is no other.
        self.first = np.array([0, 1] if len(class_sizes) == 2 else -np.log(class_sizes), np.float32)
        self.first_spans = self._spans(self.logits, self.first)

    def __call__(self, rows: Array) -> Array:
        owner, member = self.owner[rows[self.member]], self.member[rows[self.member]]
        offsets = self._best_step(self.first_spans, owner, member) * self.first
        for _ in range(MOST_DIRECTIONS if len(offsets) > 2 and len(member) else 0):
            logits = self.logits + offsets[:, None]
            direction = self._direction(logits, owner, member)
            step = self._best_step(self._spans(logits, direction), owner, member)
            if not step:
                break
            offsets = offsets + step * direction
        return offsets - offsets.mean()

    def _spans(self, logits: Array, direction: Array) -> tuple[Array, Array]:
        """For each row, the step sizes between which its label has the highest logit."""
        rows = np.arange(logits.shape[1])
        behind = logits - logits[self.labels, rows]
        gaining = direction[self.labels] - direction[:, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            crossing = behind / gaining  # infinite, with the right sign, where neither gains
        crossing[np.isnan(crossing)] = -np.inf
        low = np.where(gaining >= 0, crossing, -np.inf).max(axis=0)
        high = np.where(gaining < 0, crossing, np.inf).min(axis=0)
        return low, np.where(self.learnable, np.maximum(low, high), low)

    def _best_step(self, spans: tuple[Array, Array], owner: Array, member: Array) -> float:
        low, high = spans[0][member], spans[1][member]
        ends = np.concatenate([low, high])
        ends = np.sort(ends[np.isfinite(ends)])
        if len(ends) < 2:
            return 0.0
        midpoints = (ends[1:] + ends[:-1]) / 2
        steps = np.union1d(midpoints[:: 1 + len(ends) // STEP_SIZES], np.zeros(1, np.float32))

        # Count per set and step size the rows that are right, apart by whether they are right now.
        right_now = (low < 0) & (high >= 0)
        shape = 2, self.set_count, len(steps) + 1
        start = (right_now * self.set_count + owner) * shape[2]
        enter, leave = (
            np.bincount(start + np.searchsorted(steps, end, "right"), minlength=np.prod(shape))
            for end in (low, high)
        )
        gained, kept = (enter - leave).reshape(shape).cumsum(axis=2)[..., :-1]
        lost = np.bincount(owner, right_now, self.set_count)[:, None] - kept

        sizes = np.bincount(owner, minlength=self.set_count)[:, None]
        cautious = gained + kept - CAUTION * np.sqrt(gained + lost)
        means = np.where(sizes > 0, cautious / np.maximum(sizes, 1), 1)
        scores = self.sets.combine(self.score, means.T)
        best = steps[scores >= scores.max() - 1e-9]
        return float(best[abs(best).argmin()])

    def _direction(self, logits: Array, owner: Array, member: Array) -> Array:
        """Toward the classes that are missed, and away from those mistaken for them.

        Each row counts as much as the metric cares about it.
        """
        predicted, labels = logits.argmax(axis=0)[member], self.labels[member]
        learnable, sizes = self.learnable[member], np.bincount(owner).clip(1)
        if self.score == "worst":
            accuracy = np.bincount(owner, (predicted == labels) & learnable) / sizes
            care = np.exp((accuracy[owner].min() - accuracy[owner]) / SOFTNESS)
        else:
            care = self.sets.weights[self.sets.needed_for(self.score)][owner]
        weights = learnable * care / sizes[owner]
        wanted, given = (np.bincount(one, weights, len(logits)) for one in (labels, predicted))
        return (wanted - given).astype(np.float32) / max(abs(wanted - given).max(), 1e-12)
