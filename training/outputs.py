"""Turns a trained stack into a result file and a model file per run."""

from __future__ import annotations

import functools
import platform
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import grid, hardware, results
from common.forecast import forecast, metric_target
from common.metrics import Scorer, Scores
from common.settings import Run
from common.splits import TEST, TRAIN, VAL
from methods import Array, Sampler
from models import Stack, affine
from training import diagnostics, evaluation, model_files
from training.checkpoints import Evaluation, Trained, choose
from training.corrections import CORRECTIONS, Context, Head, with_offsets
from training.job import Job

MOST_GROUPS_IN_HISTORY = 500  # beyond this, only the chosen checkpoint keeps its per-group scores
RESAMPLED = ("val", "test")  # the splits whose outcomes are kept row by row
CALIBRATION_LOGITS = 200_000  # of validation rows, kept with a model for predict.py --label-shift


def describe_data(job: Job) -> dict[str, Any]:
    """The facts that let a result explain itself without its data."""
    dataset, test = job.dataset, job.scorers["test"]
    references = {"best constant prediction": test.best_constant()}
    if dataset.ideal is not None and dataset.scoring.metric == "accuracy":
        references["perfect reader"] = test(dataset.ideal[None, test.span])[0]
    facts = "source", "origin", "kind", "classes", "domains", "ordered", "own_scoring"
    splits = {"train": TRAIN, "val": VAL, "test": TEST}
    return {
        **{key: getattr(dataset, key) for key in facts},
        "groups": {name: dataset.group_counts(split) for name, split in splits.items()},
        "scored": job.layouts(),
        "sets": {
            name: results.write_sets(job.running.results, job.scorers[name].sets)
            for name in RESAMPLED
        },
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


class Finished(NamedTuple):
    """A run's last layer after its correction, and again with offsets tuned on validation data."""

    position: int  # in its stack
    head: Head
    tuned: Head


class Judged(NamedTuple):
    """How one head does on each split."""

    scores: dict[str, Scores]
    outcomes: dict[str, str]


class Writer:
    """`served` has the runs that each training serves, and `keep` those whose models are saved."""

    def __init__(self, job: Job, served: dict[Run, list[Run]], keep: set[Run]) -> None:
        self.job, self.served, self.keep, self.data = job, served, keep, describe_data(job)
        self.folds = grid.validation_folds(job.dataset)
        self.frozen_refit: Head | None = None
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

    @torch.no_grad()
    def __call__(self, stack: list[Run], trained: Trained) -> list[dict[str, Any]]:
        """Returns a row of runs.csv for each run that the stack serves."""
        job, model, summaries = self.job, trained.model, []
        chosen = [choose(job, history) for history in trained.history]
        finished = self._finish(stack, trained, chosen)
        judged = dict(zip(finished, self._judge(model, list(finished.values())), strict=True))
        invariance = diagnostics.invariance_of(model, job.inputs, job.index)
        self._save_models(model, {run: one for run, one in finished.items() if run in self.keep})
        for position, trained_run in enumerate(stack):
            history, at = trained.history[position], chosen[position]
            of_training = {
                "history": [self._shorten(one) for one in history],
                "diverged": next((one["step"] for one in history if one["val"] is None), None),
                "sampled": trained.sampled[position].tolist(),
                "invariance": invariance[position],
            }
            for run in self.served[trained_run]:
                record = job.identity(run) | {"data": self.data, "versions": self.versions}
                record |= of_training | self._of_sampling(run, trained.samplers[position])
                record |= {"chosen": None, "tuned": None, "outcomes": None}
                if at:
                    plain, tuned = judged[run]
                    offsets = finished[run].tuned.bias - finished[run].head.bias
                    record["chosen"] = {"step": at["step"]} | plain.scores
                    record["tuned"] = {"offsets": offsets.tolist()} | tuned.scores
                    record["outcomes"] = {"chosen": plain.outcomes, "tuned": tuned.outcomes}
                results.write(job.running.results, record)  # after its model, which it so implies
                summaries.append(results.summary(record, job.running.results))
        return summaries

    def _of_sampling(self, run: Run, sampler: Sampler) -> dict[str, Any]:
        method, index = run.method, sampler.index
        only_samples = not (method.mix or method.correction) and method.objective == "cross_entropy"
        unchanged = np.allclose(sampler.shares, index.sizes / index.rows) and not method.subsample
        verdict = forecast(sampler, self.job.dataset, self.target).verdict
        return {
            "unpaired": sampler.unpaired_share if sampler.criteria else None,
            "like_erm": bool(only_samples and unchanged and sampler.exact),
            "forecast": None if method.correction else verdict,
            "input_distance": None if method.subsample else self.distance(sampler.shares),
        }

    def _finish(
        self, stack: list[Run], trained: Trained, chosen: list[Evaluation | None]
    ) -> dict[Run, Finished]:
        job, model, finished = self.job, trained.model, {}

        @functools.cache
        def features(split: int) -> Tensor:
            chunks = evaluation.features_of(model, job.inputs, job.dataset.rows(split))
            return torch.cat(list(chunks), 1)

        def features_of_run(position: int, split: int) -> Array:
            return features(split).expand(len(stack), -1, -1)[position].cpu().numpy()

        logits = evaluation.logits_of(model, job.inputs, job.dataset.rows(VAL)).swapaxes(1, 2)
        weights, biases = model.weight.cpu().numpy(), model.bias[..., 0].cpu().numpy()
        for position in (position for position, at in enumerate(chosen) if at):
            own_features = functools.partial(features_of_run, position)
            sampler = trained.samplers[position]
            context = Context(job.dataset, job.scorers["val"], self.folds, sampler, own_features)
            plain = Head(weights[position], biases[position], logits[position])
            for run in self.served[stack[position]]:
                head = self._correct(run.method.correction, plain, context)
                tuned = head if run.method.correction == "offsets" else with_offsets(head, context)
                finished[run] = Finished(position, head, tuned)
        return finished

    def _correct(self, correction: str | None, head: Head, context: Context) -> Head:
        if correction == "refit" and not self.job.architecture.learns_features:
            self.frozen_refit = self.frozen_refit or CORRECTIONS[correction](head, context)
            return self.frozen_refit  # which depends on nothing that training changes
        return CORRECTIONS[correction](head, context) if correction else head

    def _judge(self, model: Stack, finished: list[Finished]) -> list[tuple[Judged, Judged]]:
        """Each run as it is, and tuned."""
        judged = [Judged({}, {}) for _ in range(2 * len(finished))]
        for split, scorer in self.job.scorers.items() if finished else ():
            outputs = self._outputs(model, finished, scorer)
            outcomes = scorer.outcomes(outputs)
            all_scores = scorer(outputs, outcomes)
            for one, scores, outcome in zip(judged, all_scores, outcomes, strict=True):
                one.scores[split] = scores
                if split in RESAMPLED:
                    one.outcomes[split] = results.pack(outcome)
        return list(zip(judged[: len(finished)], judged[len(finished) :], strict=True))

    def _outputs(self, model: Stack, finished: list[Finished], scorer: Scorer) -> Array:
        """Of all plain heads, then of all tuned ones."""
        metric, device = scorer.scoring.metric, model.weight.device
        plain, tuned = [one.head for one in finished], [one.tuned for one in finished]
        if scorer.name == "val":
            per_head = (_tensor([head.held_out], hardware.CPU).mT for head in plain + tuned)
            return torch.cat([evaluation.outputs(logits, metric) for logits in per_head]).numpy()
        weight = _tensor([head.weight for head in plain], device)
        bias, tuned_bias = (
            _tensor([head.bias for head in heads], device)[..., None] for heads in (plain, tuned)
        )
        positions, chunks = [one.position for one in finished], []
        for features in evaluation.features_of(model, self.job.inputs, scorer.span):
            logits = affine(weight, bias, features if len(features) == 1 else features[positions])
            both = torch.cat([logits, logits + (tuned_bias - bias)])
            chunks.append(evaluation.outputs(both, metric))
        return torch.cat(chunks, -1).cpu().numpy()

    def _shorten(self, at: Evaluation) -> Evaluation:
        def shorten(scores: Any) -> Any:
            long = isinstance(scores, dict) and len(scores["per_group"]) > MOST_GROUPS_IN_HISTORY
            needed = self.job.dataset.scoring.worst == "group"
            return scores | {"per_group": []} if long and not needed else scores

        return {key: shorten(value) for key, value in at.items()}

    def _save_models(self, model: Stack, finished: dict[Run, Finished]) -> None:
        if not finished:
            return
        job, labels = self.job, self.job.scorers["val"].labels
        classes = job.dataset.classes[: job.dataset.trained_classes]
        most = min(10_000, CALIBRATION_LOGITS // len(classes))
        kept = np.random.default_rng(0).permutation(len(labels))[:most]
        of_stack, features = model.tensors(), None
        if not job.architecture.pretrained:
            features = model_files.check_features(model, job.inputs.shape).cpu()
            features = features.expand(len(model.weight), -1, -1)
        for run, (position, head, _) in finished.items():
            tensors = {name: value[position] for name, value in of_stack.items()}
            tensors["weight"] = torch.tensor(head.weight).float()
            tensors["bias"] = torch.tensor(head.bias).float()[:, None]
            within_half = head.held_out[kept].T.clip(-6e4, 6e4)
            tensors["calibration.logits"] = torch.tensor(within_half).half()
            tensors["calibration.labels"] = torch.tensor(labels[kept]).short()
            if features is not None:
                tensors["check"] = tensors["weight"] @ features[position].T + tensors["bias"]
            about = job.identity(run) | {
                "classes": classes,
                "precision": self.versions["precision"],
            }
            saved = model_files.SavedModel(about, job.prepared.recipe, tensors)
            model_files.write(job.running.results, saved)


def _tensor(arrays: list[Array], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(arrays, dtype=np.float32)).to(device)
