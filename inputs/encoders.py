"""Pretrained encoders: settling how one reads its inputs, and loading it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from common import files, hardware
from common.errors import Refusal
from common.options import Training
from common.settings import Settings
from inputs import hub, image_encoders, text_encoders
from inputs.image_encoders import ImageEncoder
from inputs.resnet import FrozenResNet
from inputs.text_encoders import TextEncoder

BY_PROCESSOR = "processor"  # as Settings.normalise: the model's own processor prepares the images


def model_of(settings: Settings) -> hub.Model:
    return hub.Model(str(settings.encoder), settings.encoder_version)


def _learn(question: Callable[[hub.Model], Any], model: hub.Model, cache_dir: Path) -> Any:
    """It takes the loaded model to answer, so the answer is kept in the cache."""
    hardware.configure()  # torch's threads would hang the workers that are forked later
    note = cache_dir / "encoders" / f"{files.digest(model)}-{question.__name__}.json"
    return files.remembered(note, lambda: question(model))


def pooling(model: hub.Model, wish: str | None, cache_dir: Path) -> str:
    """Of a text encoder."""
    if model in hub.SHORT_NAMES.values():
        return wish or "first"
    if wish == "first" and _learn(text_encoders.reads_left_to_right, model, cache_dir):
        raise Refusal(f"{model.name} is a decoder, so --pooling first would see one word only")
    return wish or _learn(text_encoders.own_pooling, model, cache_dir)


def fine_tuning_rate(model: hub.Model, usual: float, cache_dir: Path) -> float:
    """Of a transformers image model, given the rate that suits a ResNet.

    Without batch norms to absorb large steps, that rate wipes out what DINOv2 has learned.
    """
    if _learn(image_encoders.has_batch_norms, model, cache_dir):
        return usual
    return float(f"{usual / 10:.1g}")


def for_images(model: hub.Model, chosen: Training, size: int | None) -> Training:
    """A transformers model's own preparation overrides the dataset's. `size` is the user's wish."""
    if image_encoders.is_torchvisions(model):
        return chosen
    return replace(chosen, image_size=size, crop=None, normalise=BY_PROCESSOR)


def _image_network(settings: Settings) -> Any:
    """Shared between callers, who must copy it before they change it."""
    if settings.normalise == BY_PROCESSOR:
        return image_encoders.transformers_network(model_of(settings), settings.image_size)
    return image_encoders.torchvision_network(model_of(settings))


def load(settings: Settings, text: bool) -> TextEncoder | ImageEncoder:
    """A copy to fine-tune."""
    if text:
        return TextEncoder(model_of(settings), settings.pooling)
    return ImageEncoder(copy.deepcopy(_image_network(settings)))


def load_frozen(settings: Settings, text: bool, device: torch.device) -> TextEncoder | ImageEncoder:
    """For inference only."""
    model, size = model_of(settings), settings.image_size
    if model.is_folder and model.version not in (None, hub.folder_version(Path(model.name))):
        raise Refusal(f"the encoder {model.name} has changed since this run was trained")
    dtype = torch.bfloat16 if hardware.uses_bf16(settings.precision, device) else torch.float32
    if text:
        return load(settings, text).eval().requires_grad_(False).to(device, dtype)
    network = _image_network(settings)
    if hasattr(network, "layer4") and hardware.has_onednn(device):
        return ImageEncoder(FrozenResNet(network, dtype))
    by_processor = settings.normalise == BY_PROCESSOR
    shape = image_encoders.processor(model, size).shape if by_processor else (64, 64)
    encoder = ImageEncoder(image_encoders.for_inference(network, shape))
    return encoder.eval().requires_grad_(False).to(device, dtype)
