"""Turns a trained stack into a result file and a model file per run."""

from __future__ import annotations

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

import diagnostics
import records
import storage
from engine import Job, Outcome, logits_of
from forecast import forecast
from methods import Array
from schema import TEST, TRAIN, VAL
from settings import Run

MOST_GROUPS_IN_HISTORY = 500  # beyond this, only the chosen checkpoint keeps its per-group scores
CALIBRATION_LOGITS = 200_000  # of validation rows, kept with a model for predict.py --label-shift


def describe_data(job: Job) -> dict[str, Any]:
    """The facts that let a result explain itself without its data."""
    dataset, test = job.dataset, job.scorers["test"]
    majority = np.full((1, len(test.labels)), dataset.index.class_sizes.argmax())
    references = {"majority class": majority} if dataset.scoring.metric == "accuracy" else {}
    if dataset.ideal is not None and references:
        references["perfect reader"] = dataset.ideal[None, test.span]
    id_score = None
    if "id" in job.scorers:
        id_score = ["id", "rows"]
    elif not dataset.held_out(VAL):
        # Where validation is balanced on purpose, weighting it like training gives the in-distribution score.
        reweigh = dataset.scoring.worst == "group" and job.scorers["val"].training_weights is not None
        id_score = ["val", "train_weighted" if reweigh else "rows"]
    return {
        key: getattr(dataset, key) for key in ("source", "origin", "kind", "classes", "domains", "ordered", "own_scoring")
    } | {
        "groups": {name: dataset.group_counts(split) for name, split in (("train", TRAIN), ("val", VAL), ("test", TEST))},
        "scored": {name: scorer.layout() for name, scorer in job.scorers.items()},
        "id_score": id_score,
        "references": {
            name: {key: test(outputs)[0][key] for key in ("average", "worst")} for name, outputs in references.items()
        },
    }


class Saver:
    def __init__(self, job: Job, shared: dict[str, Any], recipe: dict[str, Any], results: Path, keep: set[Run]) -> None:
        self.job, self.shared, self.results, self.keep = job, shared, results, keep
        self.data, self.recipe = describe_data(job), json.dumps(recipe)
        self.distance = diagnostics.InputDistance(job.inputs, job.dataset.index, job.scorers["test"])
        libraries = ["torch", "numpy", "pandas", *["transformers", "torchvision"] * bool(job.settings.encoder)]
        self.versions = {"python": platform.python_version()} | {name: version(name) for name in libraries}

    def __call__(self, runs: list[Run], outcome: Outcome) -> list[dict[str, Any]]:
        """Returns each run's summary."""
        job, summaries = self.job, []
        invariance = self._invariance(outcome)
        calibration = self._calibration(outcome) if self.keep.intersection(runs) else None
        for position, run in enumerate(runs):
            sampler, history = outcome.samplers[position], outcome.history[position]
            record: records.Record = records.identity(self.shared, run) | {
                "data": self.data,
                "versions": self.versions | {"device": job.device.type},
                "history": [self._shorten(evaluation) for evaluation in history],
                "chosen": outcome.chosen[position],
                "diverged": next((evaluation["step"] for evaluation in history if evaluation["val"] is None), None),
                "sampled": outcome.sampled[position].tolist(),
                "unpaired": sampler.unpaired_share if sampler.criteria else None,
                "forecast": forecast(sampler, job.dataset).verdict,
                "invariance": invariance[position],
                "input_distance": None if run.method.subsample else self.distance(sampler.shares),
            }
            if calibration and run in self.keep and record["chosen"]:  # first, so that a result implies its weights
                tensors = {name: value[position].cpu().contiguous() for name, value in outcome.model.tensors().items()}
                tensors["calibration.logits"] = torch.from_numpy(calibration[0][position])
                tensors["calibration.labels"] = torch.from_numpy(calibration[1])
                about = records.identity(self.shared, run) | {"classes": job.dataset.classes[: job.dataset.trained_classes]}
                content = safetensors.torch.save(tensors, {"run": json.dumps(about), "recipe": self.recipe})
                storage.write(records.weights_file(self.results, record["run"]), content)
            storage.write(self.results / f"{record['run']}.json", records.dumps(record))
            summaries.append(records.summary(record))
        return summaries

    def _shorten(self, evaluation: dict[str, Any]) -> dict[str, Any]:
        def shorten(scores: Any) -> Any:
            long = isinstance(scores, dict) and len(scores["per_group"]) > MOST_GROUPS_IN_HISTORY
            return scores | {"per_group": []} if long and self.job.dataset.scoring.worst != "group" else scores

        return {key: shorten(value) for key, value in evaluation.items()}

    @torch.no_grad()
    def _invariance(self, outcome: Outcome) -> list[float | None]:
        """On the last hidden layer, or on the logits of a linear model, whose features no method can change."""
        model, inputs = outcome.model.eval(), self.job.inputs
        rows, classes = diagnostics.invariance_sample(self.job.dataset.index)
        if not len(rows):
            return [None] * len(outcome.samplers)
        hidden = [model.features(inputs.take(group[None])) for group in torch.from_numpy(rows).to(inputs.rows_device)]
        if self.job.settings.model == "linear":
            hidden = [model.logits(features).mT for features in hidden]
            hidden = [logits - logits.mean(2, keepdim=True) for logits in hidden]
        with np.errstate(all="ignore"):  # a diverged run
            return [diagnostics.invariance(run, classes) for run in torch.stack(hidden, dim=1).cpu().numpy()]

    def _calibration(self, outcome: Outcome) -> tuple[Array, Array]:
        dataset = self.job.dataset
        labels = dataset.y[dataset.rows(VAL)]
        kept = np.random.default_rng(0).permutation(len(labels))[: min(10_000, CALIBRATION_LOGITS // dataset.trained_classes)]
        logits = logits_of(outcome.model, self.job.inputs, dataset.rows(VAL))
        return np.ascontiguousarray(logits[:, :, kept].clip(-6e4, 6e4), np.float16), labels[kept].astype(np.int16)
