"""Pretrained image models: torchvision's two, and whatever transformers loads."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common import hardware
from common.errors import Refusal
from inputs import hub
from inputs.resnet import FrozenResNet
from inputs.text_encoders import first_token
from methods import Array

GPU_BYTES_PER_IMAGE = 48 << 20  # a generous guess at one image's activations, at 224 x 224


def is_torchvisions(model: hub.Model) -> bool:
    """Does it hold bare weights for ResNet-50 or DenseNet-121, as timm's copies of them do?"""
    if model in hub.SHORT_NAMES.values():
        return model in (hub.SHORT_NAMES["resnet50"], hub.SHORT_NAMES["densenet121"])
    if not hub.file(model, "config.json").exists():
        return True
    config = hub.read_json(model, "config.json")
    architecture = config.get("architecture", "resnet50")
    return "model_type" not in config and architecture in ("resnet50", "densenet121")


@functools.lru_cache(1)
def torchvision_network(model: hub.Model) -> Any:
    import torchvision
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = load_file(hub.file(model, "model.safetensors"))
        dense = "features.conv0.weight" in weights
        with torch.device("meta"):  # skips a slow random initialisation
            network = torchvision.models.densenet121() if dense else torchvision.models.resnet50()
        head = "classifier" if dense else "fc"
        network.width = getattr(network, head).in_features
        setattr(network, head, nn.Identity())
        body = {name: value for name, value in weights.items() if not name.startswith(head)}
        network.load_state_dict(body, assign=True)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Refusal(
            f"{model.name} has neither a transformers config.json, nor a model.safetensors with "
            "torchvision's ResNet-50 or DenseNet-121 weights"
        ) from error
    return network.to(memory_format=torch.channels_last)


class Processor:
    """A transformers model's own resizing, cropping and normalising, with the channels last."""

    def __init__(self, model: hub.Model, size: int | None) -> None:
        self.library, self.squares_first = hub.load("AutoImageProcessor", model), False
        try:
            if size:
                self._scale_sizes(size / min(self._shape_of(64, 64)[:2]))
            self.squares_first = self._shape_of(64, 48) != self._shape_of(48, 64)  # or no batches
            self.shape = self._shape_of(64, 64)
        except Exception as error:  # each processor fails in its own way
            raise Refusal(
                f"{model.name!r} does not prepare plain images: {hub.first_line(error)}"
            ) from error
        if size and min(self.shape[:2]) != size:
            raise Refusal(f"{model.name!r} cannot take --image-size {size}")

    def __call__(self, image: Image.Image) -> Array:
        if self.squares_first:
            image = image.resize((max(image.size),) * 2)
        pixels = self.library(image, return_tensors="pt").pixel_values[0]
        if pixels.ndim != 3:
            raise ValueError("its processor cuts them into patches or tiles")
        return pixels.permute(1, 2, 0).numpy()

    def _shape_of(self, width: int, height: int) -> tuple[int, ...]:
        return self(Image.new("RGB", (width, height))).shape

    def _scale_sizes(self, factor: float) -> None:
        for sizes in (getattr(self.library, name, None) for name in ("size", "crop_size")):
            for edge, pixels in dict(sizes or {}).items():
                sizes[edge] = round(pixels * factor)  # type: ignore[index]


@functools.lru_cache(1)
def processor(model: hub.Model, size: int | None) -> Processor:
    return Processor(model, size)


class Pooled(nn.Module):
    """A transformers model, as a map from images to one vector each."""

    def __init__(self, model: hub.Model, size: int | None) -> None:
        super().__init__()
        self.model = hub.load_network(model, "vision_model", keep_pooler=True)
        if hasattr(self.model.config, "mask_ratio"):  # an autoencoder would hide patches at random
            self.model.config.mask_ratio = 0.0
        accepted = inspect.signature(self.model.forward).parameters
        if "pixel_values" not in accepted:
            raise Refusal(f"{model.name!r} is not an image encoder")
        resizes = size and "interpolate_pos_encoding" in accepted
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.has_class_token = any("cls_token" in name for name in self.model.state_dict())
        height, width, channels = processor(model, size).shape
        try:
            with torch.no_grad():
                self.width = self(torch.zeros(1, channels, height, width)).shape[1]
        except Exception as error:  # each architecture fails in its own way
            raise Refusal(
                f"{model.name!r} cannot encode {height} x {width} images: {hub.first_line(error)}"
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:  # a map of features
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


@functools.lru_cache(1)
def transformers_network(model: hub.Model, size: int | None) -> Pooled:
    return Pooled(model, size)


def has_batch_norms(model: hub.Model) -> bool:
    layers = transformers_network(model, None).modules()
    return any(isinstance(layer, nn.BatchNorm2d) for layer in layers)


class ImageEncoder(nn.Module):
    """(1, images, height, width, channels) to (1, images, width)."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.width = network, network.width

    def forward(self, images: Tensor) -> Tensor:
        batch = images[0].expand(-1, -1, -1, 3).permute(0, 3, 1, 2)
        return self.network(batch.to(next(self.parameters()).dtype)).float()[None]

    def images_per_pass(self, shape: tuple[int, ...], device: torch.device) -> int:
        """At inference.

        On a CPU, enough to spread the cost of reading the weights, and few enough to stay in cache.
        """
        at_224_pixels = 16 if isinstance(self.network, FrozenResNet) else 4
        if device.type != "cpu":
            at_224_pixels = 64
            while at_224_pixels * GPU_BYTES_PER_IMAGE > hardware.free_memory(device):
                at_224_pixels //= 2
        return max(1, at_224_pixels * 224**2 // max(shape[0] * shape[1], 64**2))


@torch.no_grad()
def for_inference(original: Any, shape: tuple[int, ...]) -> Any:
    """A copy that gives the same features with less work."""
    faster = copy.deepcopy(original).eval()
    if not (_fold_norms(faster) or _end_on_class_token(faster)):
        return faster
    # Both go by how layers are declared, which need not be how they run. So check the result.
    plain = copy.deepcopy(original).eval()
    image = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 3, *shape[:2]), "f4"))
    expected = plain(image)
    try:
        return faster if (faster(image) - expected).norm() <= 1e-3 * expected.norm() else plain
    except RuntimeError:  # its shapes no longer fit
        return plain


def _fold_norms(network: Any) -> bool:
    """Lets convolutions do the work of the batch norms after them."""
    changed = False
    for parent in list(network.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            adjacent = isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d
            if adjacent and conv.out_channels == norm.num_features:
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
                changed = True
    return changed


def _end_on_class_token(network: nn.Module) -> bool:
    """No other token is read after a transformer's last attention."""
    if not getattr(network, "has_class_token", False):
        return False
    last = {name.rpartition(".")[2]: layer for name, layer in network.named_modules()}
    after_attention = [last[name] for name in ("o_proj", "mlp") if name in last]
    for layer in after_attention:
        layer.register_forward_pre_hook(first_token)
    return bool(after_attention)
