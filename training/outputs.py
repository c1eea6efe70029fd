"""Turns a trained stack into a result file and a model file per run."""

from __future__ import annotations

import platform
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import hardware, results
from common.forecast import forecast, metric_target
from common.settings import Run
from common.splits import TEST, TRAIN, VAL
from training import corrections, diagnostics, evaluation, model_files
from training.checkpoints import Evaluation, Trained, choose, scorers_for
from training.job import Job

MOST_GROUPS_IN_HISTORY = 500  # beyond this, only the chosen checkpoint keeps its per-group scores
CALIBRATION_LOGITS = 200_000  # of validation rows, kept with a model for predict.py --label-shift


def describe_data(job: Job) -> dict[str, Any]:
    """The facts that let a result explain itself without its data."""
    dataset, test = job.dataset, job.scorers["test"]
    references = {}
    if dataset.scoring.metric == "accuracy":
        majority = dataset.index.class_sizes.argmax()
        references["majority class"] = test(np.full((1, len(test.labels)), majority))[0]
        if dataset.ideal is not None:
            references["perfect reader"] = test(dataset.ideal[None, test.span])[0]
    facts = "source", "origin", "kind", "classes", "domains", "ordered", "own_scoring"
    splits = {"train": TRAIN, "val": VAL, "test": TEST}
    return {
        **{key: getattr(dataset, key) for key in facts},
        "groups": {name: dataset.group_counts(split) for name, split in splits.items()},
        "scored": {name: scorer.layout() for name, scorer in job.scorers.items()},
        "id_score": _id_score(job),
        "references": {
            name: {key: scores[key] for key in ("average", "worst")}
            for name, scores in references.items()
        },
    }


def _id_score(job: Job) -> list[str] | None:
    """The split and the score that stand for in-distribution data."""
    if "id" in job.scorers:
        return ["id", "rows"]
    if job.dataset.held_out(VAL):
        return None
    # Validation groups may be balanced on purpose, which weighting them as in training undoes.
    by_group = job.dataset.scoring.worst == "group"
    reweigh = by_group and job.scorers["val"].training_weights is not None
    return ["val", "train_weighted" if reweigh else "rows"]


class Writer:
    """`keep` holds the runs whose models are saved."""

    def __init__(self, job: Job, keep: set[Run]) -> None:
        self.job, self.keep, self.data = job, keep, describe_data(job)
        self.target = metric_target(job.dataset)
        self.distance = diagnostics.InputDistance(job.inputs, job.index, job.scorers["test"])
        libraries = ["torch", "numpy", "pandas"]
        if job.settings.encoder:
            libraries += ["transformers", "torchvision"]
        self.versions = {
            "python": platform.python_version(),
            **{name: version(name) for name in libraries},
            "device": job.device.type,
            "precision": hardware.precision(job.settings.precision, job.device),
        }

    def __call__(self, runs: list[Run], trained: Trained) -> list[dict[str, Any]]:
        """Returns each run's row of runs.csv."""
        job, model, summaries = self.job, trained.model, []
        chosen = [choose(job, history) for history in trained.history]
        if runs[0].method.correction:
            chosen = self._corrected(runs, trained, chosen)
        invariance = diagnostics.invariance_of(model, job.inputs, job.index)
        tensors = self._tensors(trained) if self.keep.intersection(runs) else {}
        for position, run in enumerate(runs):
            sampler, history = trained.samplers[position], trained.history[position]
            identity = job.identity(run)
            record = identity | {
                "data": self.data,
                "versions": self.versions,
                "history": [self._shorten(at) for at in history],
                "chosen": chosen[position],
                "diverged": next((at["step"] for at in history if at["val"] is None), None),
                "sampled": trained.sampled[position].tolist(),
                "unpaired": sampler.unpaired_share if sampler.criteria else None,
                "forecast": forecast(sampler, job.dataset, self.target).verdict,
                "invariance": invariance[position],
                "input_distance": None if run.method.subsample else self.distance(sampler.shares),
            }
            if run in self.keep and record["chosen"]:  # first, so that a result implies its model
                self._save(identity, {name: value[position] for name, value in tensors.items()})
            results.write(job.running.results, record)
            summaries.append(results.summary(record, job.running.results))
        return summaries

    def _corrected(self, runs: list[Run], trained: Trained, chosen: list[Any]) -> list[Any]:
        job, scorers = self.job, scorers_for(self.job, runs)
        sound = [position for position, at in enumerate(chosen) if at]
        corrections.apply(
            trained.model, job.inputs, job.dataset, trained.samplers, scorers["val"], sound
        )
        scores = {
            split: evaluation.score(trained.model, job.inputs, scorer)
            for split, scorer in scorers.items()
        }
        return [
            at and at | {split: each[position] for split, each in scores.items()}
            for position, at in enumerate(chosen)
        ]

    def _shorten(self, at: Evaluation) -> Evaluation:
        def shorten(scores: Any) -> Any:
            long = isinstance(scores, dict) and len(scores["per_group"]) > MOST_GROUPS_IN_HISTORY
            needed = self.job.dataset.scoring.worst == "group"
            return scores | {"per_group": []} if long and not needed else scores

        return {key: shorten(value) for key, value in at.items()}

    def _tensors(self, trained: Trained) -> dict[str, Tensor]:
        """All that model files hold, with the runs along the first axis."""
        dataset, inputs, model = self.job.dataset, self.job.inputs, trained.model
        labels = dataset.y[dataset.rows(VAL)]
        most = min(10_000, CALIBRATION_LOGITS // dataset.trained_classes)
        kept = np.random.default_rng(0).permutation(len(labels))[:most]
        logits = evaluation.logits_of(model, inputs, dataset.rows(VAL))[:, :, kept]
        tensors = model.tensors() | {
            "calibration.logits": torch.from_numpy(logits.clip(-6e4, 6e4)).half(),
            "calibration.labels": torch.from_numpy(labels[kept]).short().expand(len(logits), -1),
        }
        if not model.architecture.pretrained:
            tensors["check"] = model_files.checks(model, inputs.shape)
        return tensors

    def _save(self, identity: results.Record, tensors: dict[str, Tensor]) -> None:
        job = self.job
        classes = job.dataset.classes[: job.dataset.trained_classes]
        about = identity | {"classes": classes, "precision": self.versions["precision"]}
        saved = model_files.SavedModel(about, job.prepared.recipe, tensors)
        model_files.write(job.running.results, saved)
