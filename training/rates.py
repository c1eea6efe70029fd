"""The default learning rate: ERM tries a few on validation data, and every method gets the best."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from common.settings import Run
from methods import variant
from training.checkpoints import Trained, choose
from training.job import Job

Train = Callable[[Job, list[Run], Callable[[int], Any]], Trained]  # the loop in train.py
LADDER = [float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3)]
MOST_STEPS = 2000
AS_GOOD = 1.01  # times the lowest loss


def probe(train: Train, job: Job) -> float:
    """Climbs the ladder of rates until the lowest loss has a neighbour on both sides."""
    steps = min(job.settings.steps, MOST_STEPS)
    short = replace(
        job.settings, steps=steps, eval_every=math.ceil(steps / 4), first_checkpoint=steps // 2
    )
    trial = replace(job, settings=short, ready=job.prepared, probing=True)
    start = LADDER.index(0.1 if short.optimizer == "sgd" else 3e-3)
    rungs, losses = [start - 1, start, start + 1], dict[int, float]()
    while rungs:
        for stack in [rungs] if job.architecture.stacks else [[rung] for rung in rungs]:
            runs = [Run(variant("erm"), LADDER[rung], 0) for rung in stack]
            histories = train(trial, runs, lambda _: None).history
            for rung, history in zip(stack, histories, strict=True):
                chosen = choose(trial, history)
                losses[rung] = -chosen["val"]["rows"] if chosen else math.inf
        best = min(sorted(losses), key=losses.__getitem__)
        neighbours = [one for one in (best - 1, best + 1) if 0 <= one < len(LADDER)]
        rungs = [one for one in neighbours if one not in losses]

    # The lowest rate that suffices for ERM may leave other methods short, so take the middle one.
    plateau = [rung for rung in sorted(losses) if losses[rung] <= AS_GOOD * losses[best]]
    rungs_down = round(math.log10(job.settings.steps / steps))  # a longer run needs a lower rate
    return LADDER[max(0, plateau[len(plateau) // 2] - rungs_down)]
