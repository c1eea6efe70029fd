"""Averages a stack's weights, scores them now and then, and keeps each run's best."""

from __future__ import annotations

import copy
import io
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import files, hardware
from common.metrics import Scores, selection_score
from common.settings import Run
from methods import Array, Sampler
from models import Stack
from training import evaluation
from training.job import Job
from training.plan import WIDE_HEAD

AVERAGE_EVERY = 8  # steps between the weights that go into an averaged checkpoint
Evaluation = dict[str, Any]  # the step, and each split's Scores


class Trained(NamedTuple):
    model: Stack  # with each run's chosen weights
    samplers: list[Sampler]
    sampled: Array  # (runs, groups): the rows really drawn
    history: list[list[Evaluation]]  # per run


def choose(job: Job, history: list[Evaluation]) -> Evaluation | None:
    """The best on validation data. None if the run never had finite outputs.

    A barely trained model guesses evenly, which can win a worst-group score. So an early
    checkpoint is chosen only if every later one diverged.
    """

    def rank(at: Evaluation) -> tuple[Any, ...]:
        trained = at["step"] >= job.settings.first_checkpoint
        return trained, selection_score(job.dataset.scoring, at["val"])

    return max((at for at in history if at["val"]), key=rank, default=None)


def resume_file(job: Job, runs: list[Run]) -> Path | None:
    """Where a slow run keeps its state at each evaluation."""
    slow = job.architecture.convolutional or not job.architecture.stacks
    if job.probing or len(runs) > 1 or not slow:
        return None
    return job.running.results / "unfinished" / f"{job.identity(runs[0])['run']}.pt"


class Checkpoints:
    """`state` is whatever else a resumed run needs, such as the optimiser's moments."""

    def __init__(self, job: Job, runs: list[Run], model: Stack, state: list[Tensor]) -> None:
        self.job, self.settings, self.model, self.seed = job, job.settings, model, runs[0].seed
        self.candidate = copy.deepcopy(model) if job.settings.averaging else model
        self.live, self.averaged = model.tensors(), self.candidate.tensors()
        self.kept = {name: value.clone() for name, value in self.live.items()}
        self.state = [*self.live.values(), *self.kept.values(), *state]
        self.resume_file = resume_file(job, runs)
        self.history: list[list[Evaluation]] = self._resume() or [[] for _ in runs]
        self.resumed_at = self.history[0][-1]["step"] if self.history[0] else 0
        self._train_on_from(self.resumed_at)

    def update(self, step: int) -> None:
        if self.settings.averaging and (self.next_evaluation - step) % AVERAGE_EVERY == 0:
            self._add_to_average()
        if step == self.next_evaluation:
            self._evaluate(step)
            if step < self.settings.steps:
                self._save()
                self._train_on_from(step)

    def best(self) -> Stack:
        for name, value in self.live.items():
            value.copy_(self.kept[name])
        return self.model

    def _train_on_from(self, step: int) -> None:
        self.next_evaluation = min(step + self.settings.eval_every, self.settings.steps)
        self.in_average = 0
        hardware.seed_torch(hash((self.seed, step)) % 2**32, self.job.device)  # for dropout
        self.model.train()
        wide = not self.job.architecture.learns_features and self.model.weight.shape[1] >= WIDE_HEAD
        hardware.multiply_in_bf16(
            wide and hardware.uses_bf16(self.settings.precision, hardware.CPU)
        )

    def _add_to_average(self) -> None:
        self.in_average += 1
        for name, mean in self.averaged.items():
            if self.in_average > 1 and mean.is_floating_point():
                mean.lerp_(self.live[name], 1 / self.in_average)
            else:
                mean.copy_(self.live[name])

    def _evaluate(self, step: int) -> None:
        hardware.multiply_in_bf16(False)
        job, scores = self.job, dict[str, list[Scores | None]]()
        if job.probing:
            scores["val"] = evaluation.validation_fit(self.candidate, job.inputs, job.dataset)
        else:
            for split, scorer in job.scorers.items():
                scores[split] = evaluation.score(self.candidate, job.inputs, scorer)
        for run, history in enumerate(self.history):
            history.append({"step": step} | {split: each[run] for split, each in scores.items()})
            if choose(job, history) is history[-1]:
                for name, value in self.averaged.items():
                    self.kept[name][run] = value[run]

    def _save(self) -> None:
        if self.resume_file:
            torch.save({"tensors": self.state, "history": self.history}, buffer := io.BytesIO())
            files.write(self.resume_file, buffer.getvalue())

    @torch.no_grad()
    def _resume(self) -> list[list[Evaluation]] | None:
        if not self.resume_file:
            return None
        try:
            saved = torch.load(self.resume_file, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):  # absent or damaged
            return None
        for tensor, value in zip(self.state, saved["tensors"], strict=True):
            tensor.copy_(value)
        return saved["history"]
