"""Pretrained backbones: finding their weights, loading them and running them."""

from __future__ import annotations

import copy
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import hardware
from common.errors import Refusal
from common.files import digest
from common.hardware import send
from common.settings import Settings
from inputs.resnet import FrozenResNet
from inputs.tensors import Ragged
from methods import Array, starts

IMAGE_ENCODERS = {"resnet50": "timm/resnet50.tv_in1k", "densenet121": "timm/densenet121.tv_in1k"}
ALIASES = IMAGE_ENCODERS | {
    "bert-tiny": "google/bert_uncased_L-2_H-128_A-2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
# The architectures with a faster path, and in each the module that follows a layer's attention.
LAYOUTS = dict.fromkeys(("bert", "roberta", "xlm-roberta"), "encoder.layer.{}.attention.output")
LAYOUTS["distilbert"] = "transformer.layer.{}.sa_layer_norm"


def full_name(name: str) -> str:
    return (
        str(Path(name).resolve())
        if name not in ALIASES and Path(name).is_dir()
        else ALIASES.get(name, name)
    )


def _file(name: str, filename: str) -> Path:
    if Path(name).is_dir():
        return Path(name) / filename
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, filename))
    except (OSError, ValueError) as error:
        raise Refusal(
            f"the encoder {name!r} is not a folder, and Hugging Face did not serve it "
            f"({type(error).__name__}). "
            f"Short names: {', '.join(ALIASES)}"
        ) from error


def version(name: str) -> str:
    """A hub model's commit, or a hash of a folder's files."""
    if not Path(name).is_dir():
        return _file(name, "config.json").parent.name
    files = sorted(path for path in Path(name).iterdir() if path.is_file() and path.stat().st_size)
    return digest([(path.name, digest(np.memmap(path, mode="r"))) for path in files])


def _transformers(loader: str, name: str, **options: Any) -> Any:
    import transformers
    from safetensors import SafetensorError

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, loader).from_pretrained(
            name, trust_remote_code=False, **options
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise Refusal(
            f"cannot load {name!r} as a text encoder: {str(error).splitlines()[0]}"
        ) from error


def tokenize(name: str, texts: list[str], max_tokens: int) -> Ragged:
    tokenizer = _transformers("AutoTokenizer", name)
    positions = getattr(_transformers("AutoConfig", name), "max_position_embeddings", max_tokens)
    backend = (
        tokenizer.backend_tokenizer
    )  # a third of the time of the wrapper, which also builds masks and offsets
    backend.no_padding()
    backend.enable_truncation(min(max_tokens, tokenizer.model_max_length, positions))
    ids: list[Array] = []
    lengths: list[int] = []
    for start in range(0, len(texts), 8192):
        encoded = [
            text.ids or [0] for text in backend.encode_batch_fast(texts[start : start + 8192])
        ]
        ids.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
        lengths += map(len, encoded)
    return Ragged(np.concatenate(ids), np.array(lengths))


@functools.cache
def _pretrained(name: str, version: str | None, text: bool) -> nn.Module:
    if text:
        network = _transformers(
            "AutoModel", name, dtype=torch.float32, use_kernels=False
        )  # those are code from the hub
        network = network.get_encoder() if network.config.is_encoder_decoder else network
        if hasattr(network, "pooler"):
            network.pooler = None
        return network
    import torchvision
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = load_file(_file(name, "model.safetensors"))
        dense = "features.conv0.weight" in weights
        with torch.device("meta"):  # skips a slow random initialisation
            network = torchvision.models.densenet121() if dense else torchvision.models.resnet50()
        head = "classifier" if dense else "fc"
        network.width = getattr(network, head).in_features
        setattr(network, head, nn.Identity())
        network.load_state_dict(
            {key: value for key, value in weights.items() if not key.startswith(head)}, assign=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Refusal(
            f"{name} has no model.safetensors with torchvision's ResNet-50 or DenseNet-121 weights"
        ) from error
    return network.to(memory_format=torch.channels_last)


def _first_token(_: nn.Module, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(state[:, :1] for state in states)


class TextEncoder(nn.Module):
    """Ragged token ids to (1, texts, width).

    Texts of like length go through together, to spare padding.
    """

    def __init__(self, network: Any, pooling: str | None) -> None:
        super().__init__()
        self.network, self.pooling, self.width = network, pooling, network.config.hidden_size
        layout = (
            None
            if getattr(network.config, "is_decoder", False)
            else LAYOUTS.get(network.config.model_type)
        )
        self.takes_full_mask = layout is not None and network.config._attn_implementation == "sdpa"
        if layout and pooling != "mean":  # after the last attention, only the first token is read
            after_attention = network.get_submodule(
                layout.format(network.config.num_hidden_layers - 1)
            )
            after_attention.register_forward_pre_hook(_first_token)

    def forward(self, texts: Ragged) -> Tensor:
        device, order = self.network.device, np.argsort(texts.lengths, kind="stable")
        first, pooled = starts(texts.lengths), []
        for members in np.split(order, self._cuts(texts.lengths[order], device)):
            lengths = texts.lengths[members]
            positions = np.arange(lengths[-1])
            real = positions < lengths[:, None]
            ids = send(
                texts.ids.take(first[members, None] + positions, mode="clip") * real, device
            ).long()
            mask = send(real, device)
            visible = (
                mask[:, None, None] if self.takes_full_mask else mask
            )  # transformers waits for a GPU to inspect a flat one
            hidden = self.network(
                input_ids=ids, attention_mask=None if real.all() else visible
            ).last_hidden_state
            if self.pooling == "mean":
                pooled.append((hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
            else:
                pooled.append(hidden[:, 0].float())
        return torch.cat(pooled)[send(np.argsort(order), device)][None]

    def _cuts(self, lengths: Array, device: torch.device) -> list[int]:
        """Where sorted texts are cut into passes."""
        # Unpadded at inference, so that a text's features do not depend on its company.
        spare = 0 if not self.training else 400 if device.type == "cpu" else 20_000
        most_tokens = 2048 if device.type == "cpu" else 32_768
        cuts, start, tokens = [], 0, 0
        for position, length in enumerate(lengths.tolist()):
            padded = (position - start) * length
            if position > start and (padded - tokens > spare or padded > most_tokens):
                cuts.append(position)
                start, tokens = position, 0
            tokens += length
        return cuts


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
        at_full_size = (
            64 if device.type != "cpu" else 16 if isinstance(self.network, FrozenResNet) else 8
        )
        return max(1, at_full_size * 224**2 // max(shape[0] * shape[1], 64**2))


def load(settings: Settings, text: bool) -> TextEncoder | ImageEncoder:
    network = copy.deepcopy(_pretrained(str(settings.encoder), settings.encoder_version, text))
    return TextEncoder(network, settings.pooling) if text else ImageEncoder(network)


def load_frozen(settings: Settings, text: bool, device: torch.device) -> TextEncoder | ImageEncoder:
    """For inference only: each batch norm that follows a convolution is folded into it."""
    dtype = torch.bfloat16 if hardware.uses_bf16(settings.precision, device) else torch.float32
    network = _pretrained(str(settings.encoder), settings.encoder_version, text)
    if hasattr(network, "layer4") and hardware.has_onednn(device):
        return ImageEncoder(FrozenResNet(network, dtype))
    encoder = load(settings, text).eval().requires_grad_(False)
    for parent in list(encoder.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return encoder.to(device, dtype)
