"""The one training loop. It trains a stack of runs that share a learning rate, a way to mix and an objective."""

from __future__ import annotations

import copy
import io
import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import grid
import storage
from batches import Batches
from corrections import CORRECTIONS, Head
from inputs import Images, Inputs, Tokens
from methods import Array, Sampler
from metrics import Scorer
from models import Stack
from objectives import OBJECTIVES, Setup
from optimizer import Optimizer
from schema import SPLITS, VAL, Dataset
from settings import Run, Settings, wide_head

AVERAGE_EVERY = 8  # steps between the weights that go into an averaged checkpoint


def chunk_rows(model: Stack, inputs: Inputs) -> int:
    """Rows per pass at inference: few enough to stay in the CPU's cache."""
    runs, classes, width = model.weight.shape
    if isinstance(inputs, Images):
        rows = max(4, 50_000 // (runs * inputs.shape[0] * inputs.shape[1]))
    elif isinstance(inputs, Tokens) and model.pretrained:
        rows = 4096
    else:
        rows = max(256, 200_000 // (runs * max(classes, width if list(model.body.parameters()) else 4)))
    return rows if model.weight.is_cpu else 16 * rows


@torch.no_grad()
def features_of(model: Stack, inputs: Inputs, rows: slice) -> Iterator[Tensor]:
    model.eval()
    size = chunk_rows(model, inputs)
    for start in range(rows.start, rows.stop, size):
        yield model.features(inputs.span(start, min(start + size, rows.stop)))


@torch.no_grad()
def logits_of(model: Stack, inputs: Inputs, rows: slice) -> Array:
    return torch.cat([model.logits(features) for features in features_of(model, inputs, rows)], dim=2).cpu().numpy()


@torch.no_grad()
def score(model: Stack, inputs: Inputs, scorer: Scorer) -> list[dict[str, Any] | None]:
    """Each run's scores, or None if its outputs are not finite."""
    runs, classes, _ = model.weight.shape
    outputs, total = [], torch.zeros(runs, device=model.weight.device)
    rank = torch.arange(classes, 0.0, -1, device=total.device)[:, None]
    for features in features_of(model, inputs, scorer.span):
        logits = model.logits(features)
        highest = logits.amax(1, keepdim=True)
        total += (highest * 0).sum((1, 2))
        if scorer.scoring.metric == "auroc":
            outputs.append(logits.log_softmax(1))  # ranks as probabilities do, with fewer ties from rounding
        else:  # argmax, which is slow off the last axis
            outputs.append(classes - logits.eq_(highest).mul_(rank).amax(1))
    scores = scorer(torch.cat(outputs, dim=-1).nan_to_num_().cpu().numpy())
    return [run if finite else None for run, finite in zip(scores, total.isfinite().tolist(), strict=True)]


@dataclass
class Job:
    """What the runs of one comparison share."""

    dataset: Dataset
    settings: Settings
    inputs: Inputs
    device: torch.device
    probing: bool = False

    def __post_init__(self) -> None:
        self.scorers = {SPLITS[split]: Scorer(self.dataset, split) for split in np.unique(self.dataset.split)[1:]}

    def merit(self, validation: dict[str, Any] | None) -> tuple[float, float]:
        """What chooses a checkpoint. The mean over rows breaks ties."""
        if validation is None:
            return -math.inf, -math.inf
        return validation["worst" if self.dataset.scoring.select == "worst" else "rows"], validation["rows"]


@dataclass
class Outcome:
    model: Stack  # holds each run's chosen weights
    samplers: list[Sampler]
    sampled: Array
    history: list[list[dict[str, Any]]]  # per run, per evaluation: the step and each split's scores
    chosen: list[dict[str, Any] | None]  # None for a run that never had finite outputs


def train(job: Job, runs: list[Run], advance: Callable[[int], None], resume_file: Path | None = None) -> Outcome:
    """`advance` is told of steps done, summed over runs. With a `resume_file`, each evaluation is a place to restart."""
    settings, dataset, method, seeds = job.settings, job.dataset, runs[0].method, [run.seed for run in runs]
    model = Stack(settings, job.inputs.shape, dataset.trained_classes, seeds).to(job.device)
    samplers = [grid.sampler(run.method, dataset) for run in runs]
    if not method.adjust:  # there the loss adds the prior
        model.start_at_prior(np.stack([sampler.class_shares for sampler in samplers]))
    objective = OBJECTIVES[method.objective](Setup(model, samplers, seeds))
    trained = [w for w in (*model.parameters(), *objective.state.values()) if w.requires_grad]
    optimizer = Optimizer(trained, model.bias, model.weight.shape[2], settings, [run.lr for run in runs])
    batches = Batches(job.inputs, samplers, seeds, settings, job.device)
    scorers = job.scorers | ({"val": Scorer(dataset, VAL, ~grid.refit_half(dataset))} if method.correction == "refit" else {})

    candidate = copy.deepcopy(model) if settings.averaging else model
    live, averaged = model.tensors(), candidate.tensors()
    best = {name: value.clone() for name, value in live.items()}
    history: list[list[dict[str, Any]]] = [[] for _ in runs]
    state = [*live.values(), *best.values(), *objective.state.values(), *sum(optimizer.moments, []), optimizer.count]
    step = _resume(resume_file, state, history) if resume_file else 0
    advance(step * len(runs))

    stream = batches.after(step)
    while step < settings.steps:
        stop = min(step + settings.eval_every, settings.steps)
        torch.default_generator.manual_seed(hash((seeds[0], step)) % 2**32)  # dropout, alike on resuming
        if job.device.type == "cuda":
            torch.cuda.manual_seed_all(torch.initial_seed())
        model.train()
        _set_head_precision(job, training=True)
        for in_average, end in enumerate(range(stop, step, -AVERAGE_EVERY)[::-1], 1):
            for step in range(step + 1, end + 1):  # noqa: B020
                objective.backward(model, next(stream), step / settings.steps)
                if settings.clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
                optimizer.step(step)
                if objective.after_step:
                    objective.after_step(step, settings.steps)
                advance(len(runs))
            if settings.averaging:
                _add_to_mean(averaged, live, in_average)
        _set_head_precision(job, training=False)

        if job.probing:
            scores = {"val": _minus_loss(candidate, job)}
        else:
            scores = {split: score(candidate, job.inputs, scorer) for split, scorer in scorers.items()}
        for run, earlier in enumerate(history):
            earlier.append({"step": step} | {split: values[run] for split, values in scores.items()})
            if _choose(job, earlier) is earlier[-1]:
                for name, value in averaged.items():
                    best[name][run] = value[run]
        if resume_file and step < settings.steps:
            torch.save({"tensors": state, "history": history}, buffer := io.BytesIO())
            storage.write(resume_file, buffer.getvalue())

    for name, value in live.items():
        value.copy_(best[name])
    chosen = [_choose(job, evaluations) for evaluations in history]
    if method.correction:
        _correct(job, model, samplers, scorers["val"], chosen)
        scores = {split: score(model, job.inputs, scorer) for split, scorer in scorers.items()}
        chosen = [at and at | {split: values[run] for split, values in scores.items()} for run, at in enumerate(chosen)]
    return Outcome(model, samplers, batches.sampled, history, chosen)


def _minus_loss(model: Stack, job: Job) -> list[dict[str, Any] | None]:
    """In place of the scores. Groups count as in training, so that this measures the fit and not the shift."""
    dataset, rows = job.dataset, job.dataset.rows(VAL)
    labels, cells = dataset.y[rows], dataset.y * len(dataset.domains) + dataset.domain
    weights = (
        np.bincount(cells[: dataset.index.rows], minlength=cells.max() + 1)[cells[rows]] / np.bincount(cells[rows])[cells[rows]]
    )
    weights = (np.ones(len(labels)) if dataset.held_out(VAL) else weights) * (labels < dataset.trained_classes)
    log_chances = torch.from_numpy(logits_of(model, job.inputs, rows)).log_softmax(1).numpy()
    values = log_chances[:, labels.clip(max=dataset.trained_classes - 1), np.arange(len(labels))] @ weights / weights.sum()
    return [{"worst": value, "rows": value} if np.isfinite(value) else None for value in values]


def _add_to_mean(means: dict[str, Tensor], values: dict[str, Tensor], count: int) -> None:
    for name, mean in means.items():
        if count > 1 and mean.is_floating_point():
            mean.lerp_(values[name], 1 / count)
        else:
            mean.copy_(values[name])


def _choose(job: Job, evaluations: list[dict[str, Any]]) -> dict[str, Any] | None:
    def rank(evaluation: dict[str, Any]) -> tuple[Any, ...]:
        trained = evaluation["val"] is not None and evaluation["step"] >= job.settings.first_checkpoint
        return trained, job.merit(evaluation["val"])

    best = max(evaluations, key=rank)
    return best if best["val"] else None


def _set_head_precision(job: Job, training: bool) -> None:
    """A head with many classes multiplies in bf16 while it trains. Its weights and its scoring stay fp32."""
    fast = training and job.settings.precision == "bf16" and wide_head(job.settings.model, job.dataset.trained_classes)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16" if fast else "ieee"  # type: ignore[attr-defined]


@torch.no_grad()
def _resume(path: Path, state: list[Tensor], history: list[list[dict[str, Any]]]) -> int:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):  # absent or damaged: start over
        return 0
    for tensor, value in zip(state, saved["tensors"], strict=True):
        tensor.copy_(value)
    history[:] = saved["history"]
    return history[0][-1]["step"]


@torch.no_grad()
def _correct(job: Job, model: Stack, samplers: list[Sampler], validation: Scorer, chosen: list[Any]) -> None:
    """Replaces each run's head with its method's correction; validation data picks among several."""
    features: dict[int, Tensor] = {}

    def features_for(run: int, split: int) -> Array:
        if split not in features:
            chunks = list(features_of(model, job.inputs, job.dataset.rows(split)))
            features[split] = torch.cat(chunks, dim=1).cpu().expand(len(samplers), -1, -1)
        return features[split][run].numpy()

    for run, sampler in enumerate(samplers):
        if chosen[run] is None:
            continue
        weight, bias = model.weight[run], model.bias[run, :, 0]
        head = Head(weight.cpu().numpy(), bias.cpu().numpy(), lambda split, run=run: features_for(run, split))  # type: ignore[misc]
        candidates = CORRECTIONS[str(sampler.method.correction)](head, job.dataset, sampler)

        def merit(candidate: tuple[Array, Array], head: Head = head) -> tuple[float, float]:
            logits = torch.from_numpy(Head(*candidate, head.features).logits(VAL).T)[None]
            outputs = logits.log_softmax(1) if validation.scoring.metric == "auroc" else logits.argmax(1)
            return job.merit(validation(outputs.numpy())[0])

        for tensor, value in zip((weight, bias), max(candidates, key=merit), strict=True):
            tensor.copy_(torch.from_numpy(value))
