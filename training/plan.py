"""Settles how a comparison trains: the model's defaults, then the dataset's, then the flags."""

from __future__ import annotations

import math
import os
from dataclasses import asdict, replace

import methods
import models
from common import grid, hardware
from common.dataset import Dataset
from common.errors import Refusal
from common.options import MethodGrid, Running, Training, pick
from common.settings import Settings
from inputs import encoders, hub
from methods import Method
from models import Architecture
from training.job import Job
from training.optimizer import SGD_FACTOR

UNTRAINED_SHARE = 0.25  # no checkpoint from this first part of a run is chosen
WIDE_HEAD = 32  # from this many classes on, a linear model's products are most of its work


def job(
    dataset: Dataset, architecture: Architecture, wishes: Training, running: Running
) -> tuple[Job, float | None]:
    """The job, and the default learning rate unless a probe must find it."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    device = hardware.pick_device(running.device)
    defaults = models.USUAL | architecture.defaults
    for preferred in (dataset.defaults.training, dataset.defaults.paper):
        if preferred.model in (None, architecture.name):
            defaults |= preferred
    chosen = _for_optimizer(defaults, wishes.optimizer) | wishes
    chosen = _for_inputs(chosen, wishes, architecture, dataset)
    chosen, version = _for_encoder(chosen, wishes, architecture, dataset, running)

    by_epochs = math.ceil((chosen.epochs or 0) * dataset.index.rows / (chosen.batch_size or 1))
    steps = chosen.steps or max(chosen.min_steps or 1, by_epochs)
    wide_head = not architecture.learns_features and dataset.trained_classes >= WIDE_HEAD
    gains_from_bf16 = chosen.encoder or architecture.convolutional or wide_head
    settled = {
        "model": architecture.name,
        "steps": steps,
        "eval_every": chosen.eval_every or math.ceil(steps / (chosen.evaluations or 1)),
        "first_checkpoint": math.ceil(UNTRAINED_SHARE * steps),
        "precision": (chosen.precision or "auto") if gains_from_bf16 else "fp32",
        "encoder_version": version,
    }
    settings = pick(Settings, asdict(chosen) | settled)
    model = " on ".join(filter(None, [settings.model, settings.encoder]))
    if settings.pooling:
        model += f" with {settings.pooling} pooling"
    precision = hardware.precision(settings.precision, device)
    print(f"Model: {model}; {steps:,} steps of {settings.batch_size}; {precision} on {device}")
    planned = Job(dataset, architecture, settings, device, running, chosen.usual_mix)
    return planned, chosen.learning_rate


def _for_optimizer(defaults: Training, optimizer: str | None) -> Training:
    """A default rate and decay suit the default optimiser only."""
    optimizer = optimizer or defaults.optimizer
    if (optimizer == "adamw") != (defaults.optimizer == "adamw"):
        # The others add the decay to the gradient, where AdamW's usual sizes wipe out the weights.
        defaults = replace(defaults, weight_decay=0.0)
    if defaults.learning_rate and (optimizer == "sgd") != (defaults.optimizer == "sgd"):
        factor = SGD_FACTOR if optimizer == "sgd" else 1 / SGD_FACTOR
        defaults = replace(defaults, learning_rate=float(f"{factor * defaults.learning_rate:.1g}"))
    return defaults


def _for_inputs(
    chosen: Training, wishes: Training, architecture: Architecture, dataset: Dataset
) -> Training:
    """Fills in the encoder and how inputs are read, and clears what does not apply."""
    kind, on_vectors = dataset.kind, architecture.reads == "vectors"
    encoder = wishes.encoder or architecture.defaults.encoder or chosen.encoder
    if architecture.pretrained or (on_vectors and kind in ("text", "image")):
        encoder = encoder or ("bert-tiny" if kind == "text" else "resnet50")
    elif not (on_vectors and kind == "pixels"):
        if wishes.encoder:
            raise Refusal(f"--model {architecture.name} on {kind} input takes no --encoder")
        encoder = None
    if wishes.augment not in (None, "none") and architecture.reads != "images":
        raise Refusal("--augment needs a model that trains on pixels, such as cnn")

    chosen = replace(
        chosen,
        encoder=encoder,
        augment=None if chosen.augment == "none" else chosen.augment,
        image_size=wishes.image_size or architecture.defaults.image_size or chosen.image_size,
    )
    if kind == "text" and encoder:
        chosen = Training(max_tokens=300) | chosen
    else:
        chosen = replace(chosen, pooling=None, max_tokens=None)
    if kind == "image":
        return Training(image_size=224, crop="whole", normalise="imagenet") | chosen
    return replace(chosen, image_size=None, crop=None, normalise=None)


def _for_encoder(
    chosen: Training,
    wishes: Training,
    architecture: Architecture,
    dataset: Dataset,
    running: Running,
) -> tuple[Training, str | None]:
    """Settles what follows from the encoder itself. Also returns its version."""
    if not chosen.encoder:
        return chosen, None
    encoder = hub.find(chosen.encoder, pins=running.results / "state")
    chosen = replace(chosen, encoder=encoder.name)
    if dataset.kind == "text":
        pooling = encoders.pooling(encoder, chosen.pooling, running.cache_dir)
        return replace(chosen, pooling=pooling), encoder.version
    chosen = encoders.for_images(encoder, chosen, wishes.image_size)
    fine_tunes_any = architecture.pretrained and chosen.normalise == encoders.BY_PROCESSOR
    if fine_tunes_any and chosen.learning_rate and not wishes.learning_rate:
        rate = encoders.fine_tuning_rate(encoder, chosen.learning_rate, running.cache_dir)
        chosen = replace(chosen, learning_rate=rate)
    return chosen, encoder.version


def runnable(job: Job, wanted: MethodGrid) -> list[Method]:
    """The methods of the grid that can run. Says why the others cannot."""
    named = grid.expand(wanted, job.dataset, job.usual_mix)
    possible, reasons = [], []
    for method in dict.fromkeys(_as_really_mixed(method, job) for method in named):
        if reason := _obstacle(method, job) or grid.obstacle(method, job.dataset, job.index):
            reasons.append(f"{methods.label(method)} cannot run: {reason}")
        else:
            possible.append(method)
    if not possible:
        raise Refusal(reasons[0])
    for reason in reasons:
        print(reason)
    return possible


def _as_really_mixed(method: Method, job: Job) -> Method:
    """So that equal runs are not repeated under two names."""
    architecture = job.architecture
    frozen_encoder = architecture.reads == "vectors" and job.settings.encoder
    if method.mix == "manifold" and (architecture.pools_features or frozen_encoder):
        return replace(method, mix="mixup")
    unmixable = architecture.reads in ("words", "tokens") and not architecture.pools_features
    return replace(method, mix="manifold") if method.mix == "mixup" and unmixable else method


def _obstacle(method: Method, job: Job) -> str | None:
    raw_pixels = job.dataset.kind == "pixels" and not job.settings.encoder
    if method.aligns_features and not job.architecture.learns_features:
        return "it aligns learned features, and this model's are frozen; try --model mlp"
    if method.mix == "cutmix" and not (job.architecture.reads == "images" or raw_pixels):
        return "CutMix pastes pixels, and this model does not train on pixels"
    if method.batch_domains == "few" and job.settings.batch_size < 4:
        return "it compares domains within a batch, which takes at least 4 rows"
    return None
