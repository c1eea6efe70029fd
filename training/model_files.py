"""Saved models: one safetensors file per run, with its settings and its way of reading inputs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common import files, results
from common.errors import Refusal
from common.options import pick
from common.settings import Settings
from models import MODELS, Architecture, Stack


class SavedModel(NamedTuple):
    about: dict[str, Any]  # the run's identity, its classes and the precision that it computed in
    recipe: dict[str, Any]  # see inputs.prepare
    tensors: dict[str, Tensor]

    @property
    def settings(self) -> Settings:
        computed_in = {"precision": self.about["precision"]} if "precision" in self.about else {}
        return pick(Settings, self.about["comparison"] | computed_in)

    @property
    def architecture(self) -> Architecture:
        if self.settings.model not in MODELS:
            raise Refusal(f"this run's model, {self.settings.model}, is not in models.py")
        return MODELS[self.settings.model]

    def build(self, shape: Sequence[int]) -> Stack:
        edited = Refusal(f"the model {self.settings.model} has been edited since this run")
        classes = len(self.about["classes"])
        model = Stack(self.architecture, self.settings, shape, [0], np.ones((1, classes)))
        for name, value in model.tensors().items():
            if name not in self.tensors or self.tensors[name].shape != value.shape[1:]:
                raise edited
            value[0] = self.tensors[name]
        if "check" in self.tensors:
            expected = self.tensors["check"]
            tolerance = 1e-3 if model.precision == "fp32" else 0.2  # hardware rounds differently
            found = model.logits(check_features(model, shape))[0]
            if (found - expected).norm() > tolerance * expected.norm():
                raise edited
        return model


@torch.no_grad()
def check_features(model: Stack, shape: Sequence[int]) -> Tensor:
    """Of a few made-up inputs.

    Their logits are saved: if those ever differ, the model was edited.
    """
    batch = model.made_up_batch(shape)
    batch = batch.to(model.weight.device) if isinstance(batch, Tensor) else batch
    return model.eval().features(batch)


def write(folder: Path, saved: SavedModel) -> None:
    metadata = {"run": json.dumps(saved.about), "recipe": json.dumps(saved.recipe)}
    # Copies, because safetensors refuses tied weights.
    tensors = {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in saved.tensors.items()
    }
    content = safetensors.torch.save(tensors, metadata)
    files.write(results.weights_file(folder, saved.about["run"]), content)


def read(path: Path) -> SavedModel:
    try:
        with safe_open(path, "pt") as file:
            about, recipe = (json.loads(file.metadata()[key]) for key in ("run", "recipe"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Refusal(f"{path} is damaged or not a model saved by train.py") from error
    if about["format"] > results.FORMAT:
        raise Refusal(f"{path} has format {about['format']}, from a newer release")
    return SavedModel(about, recipe, tensors)
