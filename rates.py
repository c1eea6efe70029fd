"""The default learning rate: a probe of a few rates on ERM's validation loss, given to every method."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

import engine
import storage
from methods import method
from settings import Run

LADDER = [float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3)]
MOST_STEPS, AS_GOOD = 2000, 1.01


def find(results: Path, shared: dict[str, Any], job: Callable[[], engine.Job]) -> float:
    path = results / "rates" / storage.digest(shared)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            storage.write(path, str(probe(job())))
        return float(path.read_text())


def probe(job: engine.Job) -> float:
    steps = min(job.settings.steps, MOST_STEPS)
    short = replace(job.settings, steps=steps, eval_every=math.ceil(steps / 4), first_checkpoint=steps // 2)
    trial, losses = replace(job, settings=short, probing=True), {}
    start = LADDER.index(0.1 if short.optimizer == "sgd" else 3e-3)
    rungs = [start - 1, start, start + 1]
    while rungs:
        outcome = engine.train(trial, [Run(method("erm"), LADDER[rung], 0) for rung in rungs], lambda _: None)
        losses |= {rung: -at["val"]["rows"] if at else math.inf for rung, at in zip(rungs, outcome.chosen, strict=True)}
        best = min(sorted(losses), key=losses.__getitem__)
        rungs = [rung for rung in (best - 1, best + 1) if rung not in losses and 0 <= rung < len(LADDER)]
    plateau = [rung for rung in sorted(losses) if losses[rung] <= AS_GOOD * losses[best]]
    longer = round(math.log10(job.settings.steps / steps))  # ten times the steps take a third of the rate
    return LADDER[max(0, plateau[len(plateau) // 2] - longer)]
