"""How a comparison trains: each model's defaults, then the dataset's, then the flags."""

from __future__ import annotations

import math
from argparse import Namespace
from dataclasses import dataclass, fields, replace
from typing import Any

from cli import Refusal
from data import entry_of
from methods import Method
from schema import Dataset

FROZEN = ("linear", "mlp")
FINE_TUNED = ("resnet50", "densenet121", "bert")
IMAGES = ("pixels", "image")
COMMON = {"optimizer": "adam", "weight_decay": 0.0, "schedule": "constant", "averaging": True, "evaluations": 10}
_TUNING = {"batch_size": 32, "epochs": 3, "min_steps": 200, "averaging": False, "optimizer": "adamw", "clip": 1.0}
_TUNING_IMAGES = _TUNING | {"kinds": IMAGES, "lr": 1e-4}
_ON_VECTORS = {"kinds": ("vectors", "table", "text", *IMAGES), "batch_size": 64, "epochs": 3, "min_steps": 2000}
_PROBED = {"lr": None, "fast_bias": True}
_DECAYING = {"optimizer": "adamw", "weight_decay": 0.1}
MODELS: dict[str, dict[str, Any]] = {
    "linear": _ON_VECTORS | _PROBED,
    "mlp": _ON_VECTORS | _PROBED,
    "cnn": {"kinds": IMAGES, "lr": 1e-3, "batch_size": 32, "epochs": 2, "min_steps": 2000, "evaluations": 4},
    "bag": {"kinds": ("text", "codes"), "batch_size": 256, "epochs": 3, "min_steps": 500} | _PROBED | _DECAYING,
    "resnet50": _TUNING_IMAGES,
    "densenet121": _TUNING_IMAGES,
    "bert": _TUNING | {"kinds": ("text",), "lr": 5e-5},
}


@dataclass(frozen=True)
class Settings:
    """What all runs of one comparison share. A field is None where it does not apply."""

    model: str
    steps: int
    batch_size: int
    eval_every: int
    optimizer: str = "adam"
    weight_decay: float = 0.0
    schedule: str = "constant"
    averaging: bool = False
    precision: str = "fp32"
    encoder: str | None = None
    encoder_version: str | None = None
    pooling: str | None = None
    max_tokens: int | None = None
    image_size: int | None = None
    crop: str | None = None
    normalise: str | None = None
    augment: str | None = None
    fast_bias: bool = False  # the head's bias learns sqrt(features) times faster than the weights
    first_checkpoint: int = 0  # the earliest step that may be chosen
    clip: float | None = None  # the longest gradient

    @property
    def frozen_encoder(self) -> bool:
        return self.model in FROZEN and self.encoder is not None


@dataclass(frozen=True)
class Run:
    method: Method
    lr: float
    seed: int


def defaults_for(dataset: Dataset, args: Namespace) -> dict[str, Any]:
    entry = entry_of(dataset)
    if args.finetune and not entry.finetune:
        raise Refusal(f"the papers have no fine-tuning settings for {dataset.name}; choose a --model")
    has_encoder = args.encoder or "encoder" in entry.defaults
    usual = "linear" if has_encoder else {"text": "bag", "codes": "bag", "pixels": "cnn"}.get(dataset.kind, "linear")
    model = args.model or (entry.finetune if args.finetune else entry.defaults).get("model", usual)
    if dataset.kind not in MODELS[model]["kinds"]:
        fitting = ", ".join(name for name, row in MODELS.items() if dataset.kind in row["kinds"])
        raise Refusal(f"--model {model} does not take {dataset.kind} input; use {fitting}")
    paper = entry.finetune if entry.finetune.get("model") == model else {}
    return COMMON | MODELS[model] | entry.defaults | entry.defaults.get("models", {}).get(model, {}) | paper | {"model": model}


def resolve(dataset: Dataset, args: Namespace, defaults: dict[str, Any], has_bf16: bool) -> Settings:
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    chosen = defaults | {name: value for name, value in given.items() if value is not None}
    if args.weight_decay is None and (chosen["optimizer"] == "adamw") != (defaults["optimizer"] == "adamw"):
        chosen["weight_decay"] = 0.0  # the others add it to the gradient, where AdamW's usual sizes wipe out the weights
    model, kind = chosen["model"], dataset.kind
    if model in FINE_TUNED and kind in IMAGES:
        chosen["encoder"] = args.encoder or model
    elif model == "bert" or model in FROZEN and kind in ("text", "image"):
        chosen.setdefault("encoder", "bert-tiny" if kind == "text" else "resnet50")
    elif not (model in FROZEN and kind == "pixels" and args.encoder):
        if args.encoder:
            raise Refusal(f"--model {model} on {kind} input takes no --encoder")
        chosen["encoder"] = None

    for applies, usual in (
        (kind == "text" and chosen["encoder"], {"pooling": "first", "max_tokens": 300}),
        (kind == "image", {"image_size": 224, "crop": "whole", "normalise": "imagenet"}),
    ):
        chosen |= {name: chosen.get(name, value) if applies else None for name, value in usual.items()}
    if model == "cnn" and kind == "image":
        chosen["image_size"] = args.image_size or 32
    if args.augment not in (None, "none") and (kind not in IMAGES or model in FROZEN):
        raise Refusal("--augment needs a model that trains on pixels: cnn, resnet50 or densenet121")
    if chosen.get("augment") == "none":
        chosen["augment"] = None

    if "steps" not in chosen:
        by_epochs = math.ceil(chosen["epochs"] * dataset.index.rows / chosen["batch_size"])
        chosen["steps"] = max(chosen["min_steps"], by_epochs)
    chosen.setdefault("eval_every", math.ceil(chosen["steps"] / chosen["evaluations"]))
    chosen["first_checkpoint"] = math.ceil(chosen["steps"] / 4)
    gains_from_bf16 = chosen["encoder"] or model == "cnn" or wide_head(model, dataset.trained_classes)
    chosen["precision"] = (args.precision or ("bf16" if has_bf16 else "fp32")) if gains_from_bf16 else "fp32"
    return Settings(**{name: chosen[name] for name in given if name in chosen})


def default_rate(defaults: dict[str, Any], settings: Settings) -> float:
    """0 where a probe finds it. SGD needs a larger rate than Adam."""
    factor = {(True, False): 30, (False, True): 1 / 30}.get((settings.optimizer == "sgd", defaults["optimizer"] == "sgd"), 1)
    return float(f"{(defaults['lr'] or 0) * factor:.1g}")


def wide_head(model: str, classes: int) -> bool:
    """Is the last layer's product most of the work?"""
    return model == "linear" and classes >= 32


def fit_to_model(row: Method, settings: Settings) -> Method:
    """Names the mixing that really happens, so that equal runs are not repeated under two names."""
    if row.mix == "manifold" and (settings.model in ("linear", "bag") or settings.frozen_encoder):
        return replace(row, mix="mixup")
    return replace(row, mix="manifold") if row.mix == "mixup" and settings.model == "bert" else row


def model_obstacle(row: Method, settings: Settings, dataset: Dataset) -> str | None:
    if row.aligns_features and settings.model == "linear":
        return "it aligns learned features, and a linear model's are frozen; try --model mlp"
    if row.mix == "cutmix" and (dataset.kind not in IMAGES or settings.frozen_encoder):
        return "CutMix pastes pixels, and this model does not train on pixels"
    if row.batch_domains == "few" and settings.batch_size < 4:
        return "it compares domains within a batch, which takes at least 4 rows"
    return None
