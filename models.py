"""The architectures. Each holds a stack of independent runs along the first axis of its weights.

A model is a body, which gives features (runs, examples, width), and a linear head, which gives logits
(runs, classes, examples). Classes stay off the last axis, where a softmax over two of them would be slow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import encoders
import hardware
from encoders import Ragged, send
from methods import WEIGHTS, Array, starts
from settings import FINE_TUNED, Settings

MLP_WIDTH, BAG_WIDTH, CNN_WIDTH = 128, 64, 32


class Initialiser:
    """Weights from each run's own seed, so that a run starts alike alone and in any stack."""

    def __init__(self, seeds: Sequence[int], stream: int = 0) -> None:
        self.seeds = seeds
        self.generators = {seed: np.random.default_rng([seed, WEIGHTS, stream]) for seed in seeds}

    def __call__(self, *shape: int, fan_in: float) -> nn.Parameter:
        drawn = {seed: rng.random(shape, np.float32) for seed, rng in self.generators.items()}
        return nn.Parameter(torch.from_numpy(np.stack([drawn[seed] for seed in self.seeds]) * 2 - 1) / math.sqrt(fan_in))


def affine(weight: Tensor, bias: Tensor, features: Tensor) -> Tensor:
    """(runs, out, examples) from (runs, examples, in)."""
    if len(features) == len(weight):
        return torch.baddbmm(bias, weight, features.mT)
    # All runs see the same examples, so one large product serves them.
    return torch.addmm(bias.flatten(0, 1), weight.flatten(0, 1), features[0].T).unflatten(0, weight.shape[:2])


class Flat(nn.Module):
    def __init__(self, shape: Sequence[int], _: Initialiser) -> None:
        super().__init__()
        self.width = math.prod(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2)


class Hidden(nn.Module):
    def __init__(self, shape: Sequence[int], init: Initialiser) -> None:
        super().__init__()
        size, self.width = math.prod(shape), MLP_WIDTH
        self.weight, self.bias = init(self.width, size, fan_in=size), init(self.width, 1, fan_in=size)

    def forward(self, x: Tensor) -> Tensor:
        return affine(self.weight, self.bias, x.flatten(2)).relu_().mT


class Bag(nn.Module):
    """The sum of a learned embedding per word or code."""

    def __init__(self, shape: Sequence[int], init: Initialiser) -> None:
        super().__init__()
        self.width, self.runs, self.words = BAG_WIDTH, len(init.seeds), shape[0]
        self.table = init(self.words, self.width, fan_in=10_000)  # small, so that rare words add little noise

    def forward(self, texts: Ragged) -> Tensor:
        if not self.training:  # every run reads the same texts
            texts = Ragged(np.tile(texts.ids, self.runs), np.tile(texts.lengths, self.runs))
        rows, table = self._rows(texts), self.table.detach().view(-1, self.width)
        sums = _sum_bags(table, rows, texts.lengths)

        def transposed(gradient: Tensor) -> None:
            """A word's gradient is the sum over the texts that hold it: a bag again, and far faster than autograd's way."""
            pairs = np.sort(rows << 32 | np.repeat(np.arange(len(texts.lengths)), texts.lengths))
            self.table.grad = _sum_bags(gradient, pairs & 0xFFFFFFFF, np.bincount(rows, minlength=len(table))).view_as(self.table)

        if self.training:
            sums.requires_grad_().register_hook(transposed)
        return sums.view(self.runs, -1, self.width)

    def _rows(self, texts: Ragged) -> Array:
        return texts.ids + np.repeat(np.arange(self.runs) * self.words, texts.lengths.reshape(self.runs, -1).sum(axis=1))


def _sum_bags(values: Tensor, rows: Array, lengths: Array) -> Tensor:
    return F.embedding_bag(send(rows, values.device), values, send(starts(lengths), values.device), mode="sum")


class ConvBlock(nn.Module):
    """Convolution, batch norm, ReLU and max pooling. Runs are the groups of one grouped convolution."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int, init: Initialiser) -> None:
        super().__init__()
        shape = len(init.seeds), CNN_WIDTH
        self.weight = init(CNN_WIDTH, 3, 3, channels, fan_in=9 * channels)  # no bias: batch norm would cancel it
        self.scale, self.shift = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        weight, runs = self.weight.flatten(0, 1).permute(0, 3, 1, 2), len(self.weight)
        mean, variance, scale, shift = (part.view(-1) for part in (self.mean, self.variance, self.scale, self.shift))
        if self.training:
            x = F.batch_norm(F.conv2d(x, weight, padding=1, groups=runs), mean, variance, scale, shift, training=True)
            return (F.max_pool2d(x, 2) if min(x.shape[2:]) > 1 else x).relu()
        # The same function, faster: the norm is folded into the weights, and pooling records no indices.
        factor = scale * (variance + 1e-5).rsqrt()
        x = F.conv2d(x, weight * factor[:, None, None, None], shift - mean * factor, padding=1, groups=runs)
        if min(x.shape[2:]) > 1:
            x = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
            x = torch.maximum(x[..., :-1:2], x[..., 1::2])
        return x.relu_()


class SmallCNN(nn.Module):
    """Wild-Time's Yearbook network: four blocks and a spatial mean."""

    def __init__(self, shape: Sequence[int], init: Initialiser) -> None:
        super().__init__()
        self.width, self.runs = CNN_WIDTH, len(init.seeds)
        self.blocks = nn.Sequential(*(ConvBlock(channels, init) for channels in (shape[-1], *[CNN_WIDTH] * 3)))

    def forward(self, images: Tensor) -> Tensor:
        side_by_side = images.expand(self.runs, *images.shape[1:]).permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)
        return self.blocks(side_by_side).float().mean((2, 3)).unflatten(1, (self.runs, -1)).transpose(0, 1)


BODIES = {"linear": Flat, "mlp": Hidden, "bag": Bag, "cnn": SmallCNN}


class Stack(nn.Module):
    """A fine-tuned backbone is a stack of one run."""

    def __init__(self, settings: Settings, shape: Sequence[int], classes: int, seeds: Sequence[int]) -> None:
        super().__init__()
        init, self.pretrained = Initialiser(seeds), settings.model in FINE_TUNED
        self.body: Any = (
            encoders.load(settings, text=settings.model == "bert") if self.pretrained else BODIES[settings.model](shape, init)
        )
        width: Any = self.body.width
        self.weight, self.bias = init(classes, width, fan_in=width), init(classes, 1, fan_in=width)
        if settings.fast_bias and settings.model == "linear":  # random weights would linger in directions with no gradient
            self.weight.detach().zero_()
        self.autocast = settings.precision == "bf16" and (self.pretrained or settings.model == "cnn")

    def start_at_prior(self, class_shares: Array) -> None:
        """An unlearned bias acts like balanced classes, and would win early checkpoints a worst-group score."""
        log_shares = torch.from_numpy(np.log(class_shares + 1e-6)).to(self.bias)
        self.bias.detach().add_((log_shares - log_shares.mean(1, keepdim=True))[..., None])

    def features(self, x: Any) -> Tensor:
        if not (self.autocast and hardware.has_bf16(self.weight.device)):  # emulated, it is many times slower than fp32
            return self.body.forward(x)
        with torch.autocast(self.weight.device.type, torch.bfloat16):
            return self.body(x)

    def logits(self, features: Tensor) -> Tensor:
        return affine(self.weight, self.bias, features)

    def tensors(self) -> dict[str, Tensor]:
        """Views of all weights and statistics, each with the run axis first."""
        state = self.state_dict()
        return {name: value[None] if self.pretrained and name.startswith("body.") else value for name, value in state.items()}
