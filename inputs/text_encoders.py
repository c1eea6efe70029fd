"""Pretrained text models: their tokens, their pooling and their forward pass."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.errors import Refusal
from common.hardware import send
from inputs import hub
from inputs.tensors import Ragged
from methods import Array, starts

# The architectures with a faster path, and in each the module that follows a layer's attention.
LAYOUTS = dict.fromkeys(("bert", "roberta", "xlm-roberta"), "encoder.layer.{}.attention.output")
LAYOUTS["distilbert"] = "transformer.layer.{}.sa_layer_norm"
# sentence-transformers' names for our poolings: as values of pooling_mode, and as older flags.
DECLARED_POOLINGS = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}
CPU_TOKENS = 1024  # of one pass, whose activations then stay in the cache
GPU_TOKENS = 16_384
TEXTS_PER_CALL = 8192  # of the tokenizer


@functools.lru_cache(1)
def _pretrained(model: hub.Model) -> Any:
    network = hub.load_network(model, "text_model", keep_pooler=False)
    network.config.use_cache = False  # a decoder would keep its keys, to generate more text
    try:
        network.width = _states(network, [3, 4, 5, 6]).shape[-1]
    except Exception as error:  # each architecture fails in its own way
        raise Refusal(f"{model.name!r} is not a text encoder: {hub.first_line(error)}") from error
    return network


@functools.lru_cache(1)
def _tokenizer(model: hub.Model) -> Any:
    tokenizer = hub.load("AutoTokenizer", model)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise Refusal(f"the encoder {model.name!r} has no tokenizer files")
    return tokenizer


@torch.no_grad()
def _states(network: Any, ids: list[int]) -> Tensor:
    return network(input_ids=torch.tensor([ids])).last_hidden_state[0]


def reads_left_to_right(model: hub.Model) -> bool:
    """Is it a decoder, whose first token knows nothing of the rest?"""
    one, other = (_states(_pretrained(model), ids)[0] for ids in ([3, 4, 5, 6], [3, 6, 6, 4]))
    return torch.allclose(one, other, rtol=1e-5, atol=1e-6)


def own_pooling(model: hub.Model) -> str:
    """The pooling that the model declares, or else the token that it sums a text up in."""
    if declared := _declared_pooling(model):
        return declared
    if reads_left_to_right(model):
        return "last"
    tokenizer = _tokenizer(model)
    ids = tokenizer("a").input_ids
    if ids[0] in (tokenizer.cls_token_id, tokenizer.bos_token_id):
        return "first"
    return "last" if ids[-1] == tokenizer.cls_token_id else "mean"


def _declared_pooling(model: hub.Model) -> str | None:
    """That of a sentence-transformers model."""
    declares = hub.has_file(model, "modules.json")
    if declares is None:
        raise Refusal(f"cannot reach Hugging Face to learn how {model.name} pools; give --pooling")
    for module in hub.read_json(model, "modules.json") if declares else []:
        if module["type"].endswith("Pooling"):
            config = hub.read_json(model, f"{module['path']}/config.json")
            flags = [key for key in config if key.startswith("pooling_mode_") and config[key]]
            modes = config.get("pooling_mode") or [key[len("pooling_mode_") :] for key in flags]
            mode = modes if isinstance(modes, str) else " and ".join(modes)
            if mode not in DECLARED_POOLINGS:
                raise Refusal(f"{model.name} pools by {mode}; give --pooling first, mean or last")
            return DECLARED_POOLINGS[mode]
    return None


def _longest_input(network: Any) -> int:
    positions = getattr(network.config, "max_position_embeddings", None) or -1
    if positions < 0:  # its positions are relative
        return sys.maxsize
    # RoBERTa and its kin count positions from just after their padding id.
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions if padding is None else positions - padding - 1


def tokenize(model: hub.Model, texts: Sequence[str], max_tokens: int) -> Ragged:
    longest = _longest_input(_pretrained(model))
    tokenizer = _tokenizer(model)
    most = min(max_tokens, longest, tokenizer.model_max_length)
    ids: list[Array] = []
    lengths: list[int] = []
    for start in range(0, len(texts), TEXTS_PER_CALL):
        encoded = _token_ids(tokenizer, list(texts[start : start + TEXTS_PER_CALL]), most)
        encoded = [text or [0] for text in encoded]  # a network cannot read no tokens at all
        ids.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
        lengths += map(len, encoded)
    return Ragged(np.concatenate(ids), np.array(lengths))


def _token_ids(tokenizer: Any, texts: list[str], most: int) -> list[list[int]]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:  # it is written in Python
        return tokenizer(texts, truncation=True, max_length=most).input_ids
    # A third of the time of the wrapper, which also builds masks and offsets.
    backend.no_padding()
    backend.enable_truncation(most)
    return [text.ids for text in backend.encode_batch_fast(texts)]


def buckets(lengths: Array) -> Array:
    """Each length rounded up to 16, 32, 48, 64, 96, 128, 192, ..."""
    step = 2 ** np.ceil(np.log2(lengths.clip(min=64)) - 2).astype(int)
    return -(-lengths // step) * step


def first_token(_: nn.Module, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(state[:, :1] for state in states)


class TextEncoder(nn.Module):
    """Ragged token ids to (1, texts, width).

    Texts of like length go through together. At inference a text's padding follows from its own
    length, so that its features do not depend on its company. A CPU pads nothing then. A GPU plans
    its attention anew for each shape, so it gets a few fixed ones.
    """

    def __init__(self, model: hub.Model, pooling: str | None) -> None:
        super().__init__()
        network = copy.deepcopy(_pretrained(model))
        self.network, self.pooling, self.width = network, pooling or "first", network.width
        self.longest = _longest_input(network)
        config = network.config
        layout = None if getattr(config, "is_decoder", False) else LAYOUTS.get(config.model_type)
        self.takes_full_mask = layout is not None and config._attn_implementation == "sdpa"
        if layout and self.pooling == "first":  # no other token is read after the last attention
            after_attention = network.get_submodule(layout.format(config.num_hidden_layers - 1))
            after_attention.register_forward_pre_hook(first_token)

    @property
    def fixed_shapes(self) -> bool:
        return self.network.device.type != "cpu"

    def forward(self, texts: Ragged) -> Tensor:
        passes, first = self.passes(texts.lengths), starts(texts.lengths)
        pooled = [self._pass(texts.ids, first[rows], texts.lengths[rows]) for rows in passes]
        given_order = np.argsort(np.concatenate(passes))
        return torch.cat(pooled)[send(given_order, self.network.device)][None]

    def passes(self, lengths: Array) -> list[Array]:
        """The numbers of the texts that go through together."""
        order = np.argsort(lengths, kind="stable")
        if self.training:
            return np.split(order, self._training_cuts(lengths[order]))
        padded = self._padded(lengths[order])
        passes = []
        for length in np.unique(padded):
            alike, size = order[padded == length], self._texts_per_pass(length)
            passes += np.split(alike, range(size, len(alike), size))
        return passes

    def _padded(self, lengths: Array) -> Array:
        return buckets(lengths).clip(max=self.longest) if self.fixed_shapes else lengths

    def _texts_per_pass(self, length: int) -> int:
        return max(1, (GPU_TOKENS if self.fixed_shapes else CPU_TOKENS) // length)

    def _training_cuts(self, lengths: Array) -> list[int]:
        """Where padding sorted texts would cost more than another pass."""
        most_padding, most_tokens = (20_000, 32_768) if self.fixed_shapes else (400, 2048)
        cuts, start, tokens = [], 0, 0
        for position, length in enumerate(lengths.tolist()):
            padded = (position - start) * length
            if position > start and (padded - tokens > most_padding or padded > most_tokens):
                cuts.append(position)
                start, tokens = position, 0
            tokens += length
        return cuts

    def _pass(self, all_ids: Array, first: Array, lengths: Array) -> Tensor:
        device, texts = self.network.device, len(lengths)
        positions = np.arange(self._padded(lengths).max())
        if self.fixed_shapes and not self.training:  # repeats fill the pass
            size = self._texts_per_pass(len(positions))
            first, lengths = np.resize(first, size), np.resize(lengths, size)
        real = positions < lengths[:, None]
        ids = all_ids.take(first[:, None] + positions, mode="clip") * real
        mask = send(real, device)
        # transformers would wait for the GPU in order to inspect a flat mask.
        visible = mask[:, None, None] if self.takes_full_mask else mask.long()
        needs_mask = self.fixed_shapes or not real.all()
        hidden = self.network(
            input_ids=send(ids, device).long(), attention_mask=visible if needs_mask else None
        ).last_hidden_state

        if self.pooling == "mean":
            pooled = (hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        elif self.pooling == "last":
            pooled = hidden[torch.arange(len(hidden), device=device), mask.sum(1) - 1]
        else:
            pooled = hidden[:, 0]
        return pooled[:texts].float()
