"""Every architecture, beside its defaults.

A model is a *body*, which gives features, and a linear *head*. Runs that train together form a
*stack*: each weight has the runs along its first axis, so one product serves them all. The five
small bodies are written for stacks. Any other is a plain nn.Module, and its runs train one by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import hardware
from common.dataset import Dataset
from common.errors import Refusal
from common.hardware import send
from common.options import Training
from common.settings import Settings
from inputs import encoders
from inputs.tensors import Coded, Ragged
from methods import WEIGHTS, Array, starts

# What a body can read, and the kinds of data that give it. Text and images become vectors through
# a frozen encoder.
KINDS = {
    "vectors": ("vectors", "table", "text", "image", "pixels"),
    "table": ("table",),
    "images": ("image", "pixels"),
    "words": ("text", "codes"),
    "tokens": ("text",),
}
INPUT_VERSIONS = {"vectors": 2, "table": 2, "words": 2}  # see Settings.input_version
USUAL = Training(
    optimizer="adam",
    weight_decay=0.0,
    schedule="constant",
    batch_size=64,
    epochs=3,
    min_steps=2000,
    evaluations=10,
    averaging=True,
)


def _no_wishes(_: Dataset) -> Training:
    return Training()


@dataclass(frozen=True)
class Architecture:
    name: str
    body: Any
    reads: str  # a key of KINDS
    defaults: Training
    default_for: Sequence[str] = ()  # kinds of data
    defaults_from: Callable[[Dataset], Training] = _no_wishes  # those that depend on the data
    stacks: bool = False  # the body holds many runs, and is given an Initialiser
    pretrained: bool = False  # the body is the --encoder, and is given the Settings
    learns_features: bool = True
    pools_features: bool = False  # its features are sums of its inputs', so both mix alike
    convolutional: bool = False  # slow enough to gain from bf16 and from resuming


MODELS: dict[str, Architecture] = {}


def model(name: str, reads: str, defaults: Training = USUAL, **traits: Any) -> Callable[[Any], Any]:
    """Makes a body a --model. The keywords are fields of Architecture.

    A plain body is built as `Body(shape)`, from the shape of one example: (features,) for vectors,
    (channels, height, width) for images, and (vocabulary size,) for words. It maps a batch to
    (examples, features). Words come as the ids and offsets that nn.EmbeddingBag takes.
    """

    def register(body: Any) -> Any:
        reading = Training(input_version=INPUT_VERSIONS.get(reads))
        MODELS[name] = Architecture(name, body, reads, reading | defaults, **traits)
        return body

    return register


def choose(dataset: Dataset, wishes: Training, finetune: bool = False) -> Architecture:
    """The model that the user names, or else the dataset, or else the usual one for its kind."""
    defaults = dataset.defaults
    name = wishes.model or (defaults.paper if finetune else defaults.training).model
    if finetune and not name:
        if dataset.kind not in ("text", "image", "pixels"):
            raise Refusal(f"--finetune is for text and images, and this is {dataset.kind} input")
        name = "bert" if dataset.kind == "text" else "vision"
    if not name:
        kind = "vectors" if wishes.encoder or defaults.training.encoder else dataset.kind
        if kind == "table" and dataset.inputs.shape[1] > dataset.index.rows:
            kind = "vectors"  # too few rows to learn a curve for each column
        name = next(name for name, one in MODELS.items() if kind in one.default_for)
    fitting = [name for name, one in MODELS.items() if dataset.kind in KINDS[one.reads]]
    if name not in fitting:
        raise Refusal(
            f"--model {name} does not take {dataset.kind} input; use {', '.join(fitting)}"
        )
    chosen = MODELS[name]
    return replace(chosen, defaults=chosen.defaults | chosen.defaults_from(dataset))


class Initialiser:
    """Weights from each run's own seed, so that a run starts alike alone and in any stack."""

    def __init__(self, seeds: Sequence[int], stream: int = 0) -> None:
        self.seeds = seeds
        self.generators = {seed: np.random.default_rng([seed, WEIGHTS, stream]) for seed in seeds}

    def __call__(self, *shape: int, fan_in: float) -> nn.Parameter:
        drawn = {seed: rng.random(shape, np.float32) for seed, rng in self.generators.items()}
        uniform = torch.from_numpy(np.stack([drawn[seed] for seed in self.seeds]) * 2 - 1)
        return nn.Parameter(uniform / math.sqrt(fan_in))


def affine(weight: Tensor, bias: Tensor, features: Tensor) -> Tensor:
    """(runs, out, examples) from (runs, examples, in). A softmax over a short last axis is slow."""
    if len(features) == len(weight):
        return torch.baddbmm(bias, weight, features.mT)
    # All runs see the same examples, so one large product serves them.
    joined = torch.addmm(bias.flatten(0, 1), weight.flatten(0, 1), features[0].T)
    return joined.unflatten(0, weight.shape[:2])


def hidden_layer(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """(runs, examples, width), laid out as its gradient will be, which halves a ReLU's cost."""
    return affine(weight, bias, x).mT.contiguous()


def summed_rows(table: Tensor, rows: Array, lengths: Array, shares: Tensor | None = None) -> Tensor:
    """F.embedding_bag on a stack of tables, whose rows are numbered through all runs.

    A row's gradient is a sum over the examples that read it. That is a bag again, and far faster
    than autograd's way.
    """
    all_rows = table.detach().flatten(0, 1)
    sums = _sum_bags(all_rows, rows, lengths, shares)

    def backward(gradient: Tensor) -> None:
        by_row = np.sort(rows << 32 | np.arange(len(rows))) & 0xFFFFFFFF  # a quick argsort
        readers = np.repeat(np.arange(len(lengths)), lengths)[by_row]
        weights = None if shares is None else shares.index_select(0, torch.from_numpy(by_row))
        reads = np.bincount(rows, minlength=len(all_rows))
        table.grad = _sum_bags(gradient, readers, reads, weights).view_as(table)

    if torch.is_grad_enabled():
        sums.requires_grad_().register_hook(backward)
    return sums.view(len(table), -1, table.shape[2])


def _sum_bags(values: Tensor, rows: Array, lengths: Array, weights: Tensor | None) -> Tensor:
    ids, offsets = send(rows, values.device), send(starts(lengths), values.device)
    return F.embedding_bag(ids, values, offsets, mode="sum", per_sample_weights=weights)


@model(
    "linear",
    "vectors",
    Training(fast_bias=True),
    default_for=("vectors", "image"),
    stacks=True,
    learns_features=False,
    pools_features=True,
)
class Linear(nn.Module):
    """The head alone."""

    def __init__(self, shape: Sequence[int], _: Initialiser) -> None:
        super().__init__()
        self.width = math.prod(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2)


@model("mlp", "vectors", Training(fast_bias=True), stacks=True)
class MLP(nn.Module):
    """One hidden layer."""

    width = 128

    def __init__(self, shape: Sequence[int], init: Initialiser) -> None:
        super().__init__()
        size = math.prod(shape)
        self.weight = init(self.width, size, fan_in=size)
        self.bias = init(self.width, 1, fan_in=size)

    def forward(self, x: Tensor) -> Tensor:
        return hidden_layer(self.weight, self.bias, x.flatten(2)).relu_()


def _decay_by_classes(dataset: Dataset) -> Training:
    """Decay bounds the logits, and more classes need larger ones."""
    return Training(weight_decay=round(max(0.1, 6 / dataset.trained_classes**2), 2))


@model(
    "table",
    "table",
    Training(optimizer="adamw", fast_bias=True, batch_size=256, min_steps=1000),
    default_for=("table",),
    defaults_from=_decay_by_classes,
    stacks=True,
)
class TableMLP(nn.Module):
    """One hidden layer on numbers that are cut into bins (Gorishniy et al. 2022).

    It learns a curve for each column, as trees do. A category with many levels is looked up, which
    equals its one-hot product.
    """

    width = 64

    def __init__(self, shape: Sequence[int], init: Initialiser) -> None:
        super().__init__()
        size = max(shape[0], self.width)
        self.weight = init(self.width, shape[0], fan_in=size)
        self.bias = init(self.width, 1, fan_in=size)
        if len(shape) > 1:
            self.table = init(shape[1], self.width, fan_in=10_000)

    def forward(self, x: Tensor | Coded) -> Tensor:
        if isinstance(x, Tensor):
            return hidden_layer(self.weight, self.bias, x).relu_()
        runs, levels, _ = self.table.shape
        first_of_run = levels * torch.arange(runs, device=self.table.device)[:, None, None]
        rows = (x.levels + first_of_run).flatten(0, 1)
        shares = x.weights.expand(runs, -1, -1).flatten(0, 1)
        if rows.is_cpu:
            lengths = np.full(len(rows), rows.shape[1])
            sums = summed_rows(self.table, rows.flatten().numpy(), lengths, shares.flatten())
        else:  # reading the rows back would wait for the GPU
            table = self.table.flatten(0, 1)
            sums = F.embedding_bag(rows, table, mode="sum", per_sample_weights=shares)
            sums = sums.view(runs, -1, self.width)
        return (sums + affine(self.weight, self.bias, x.vectors).mT).relu_()


@model(
    "bag",
    "words",
    Training(optimizer="adamw", weight_decay=0.1, fast_bias=True, batch_size=256, min_steps=500),
    default_for=("text", "codes"),
    stacks=True,
    pools_features=True,
)
class Bag(nn.Module):
    """The sum of a learned embedding per word or code."""

    width = 64

    def __init__(self, shape: Sequence[int], init: Initialiser) -> None:
        super().__init__()
        self.runs, self.words = len(init.seeds), shape[0]
        self.table = init(self.words, self.width, fan_in=10_000)  # small, as rare words add noise

    def forward(self, texts: Ragged) -> Tensor:
        ids, lengths = texts
        if not self.training:  # every run reads the same texts
            ids, lengths = np.tile(ids, self.runs), np.tile(lengths, self.runs)
        words_per_run = lengths.reshape(self.runs, -1).sum(axis=1)
        rows = ids + np.repeat(np.arange(self.runs) * self.words, words_per_run)
        return summed_rows(self.table, rows, lengths)


@model(
    "cnn",
    "images",
    Training(learning_rate=1e-3, batch_size=32, epochs=2, evaluations=4, image_size=32),
    default_for=("pixels",),
    stacks=True,
    convolutional=True,
)
class SmallCNN(nn.Module):
    """Wild-Time's Yearbook network: four blocks and a spatial mean."""

    width = 32

    def __init__(self, shape: Sequence[int], init: Initialiser) -> None:
        super().__init__()
        self.runs = len(init.seeds)
        channels = shape[-1], self.width, self.width, self.width
        self.blocks = nn.Sequential(*(ConvBlock(count, self.width, init) for count in channels))

    def forward(self, images: Tensor) -> Tensor:
        images = images.expand(self.runs, *images.shape[1:])
        runs_as_channels = images.permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)
        features = self.blocks(runs_as_channels).float().mean((2, 3))
        return features.unflatten(1, (self.runs, -1)).transpose(0, 1)


class ConvBlock(nn.Module):
    """Convolution, batch norm, ReLU and max pooling. The runs are the convolution's groups."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int, width: int, init: Initialiser) -> None:
        super().__init__()
        shape = len(init.seeds), width
        self.weight = init(width, 3, 3, channels, fan_in=9 * channels)  # the norm cancels a bias
        self.scale, self.shift = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        weight, runs = self.weight.flatten(0, 1).permute(0, 3, 1, 2), len(self.weight)
        norm = [part.view(-1) for part in (self.mean, self.variance, self.scale, self.shift)]
        mean, variance, scale, shift = norm
        pools = min(x.shape[2:]) > 1
        if self.training:
            x = F.conv2d(x, weight, padding=1, groups=runs)
            x = F.batch_norm(x, mean, variance, scale, shift, training=True)
            return (F.max_pool2d(x, 2) if pools else x).relu()
        # The same function, faster: the norm joins the weights, and pooling records no indices.
        factor = scale * (variance + 1e-5).rsqrt()
        weight = weight * factor[:, None, None, None]
        x = F.conv2d(x, weight, shift - mean * factor, padding=1, groups=runs)
        if pools:
            x = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
            x = torch.maximum(x[..., :-1:2], x[..., 1::2])
        return x.relu_()


FINE_TUNING = Training(optimizer="adamw", clip=1.0, batch_size=32, min_steps=200, averaging=False)
ON_IMAGES = FINE_TUNING | Training(learning_rate=1e-4)


@model("vision", "images", ON_IMAGES, pretrained=True)
@model("densenet121", "images", ON_IMAGES | Training(encoder="densenet121"), pretrained=True)
@model("resnet50", "images", ON_IMAGES | Training(encoder="resnet50"), pretrained=True)
def image_encoder(settings: Settings) -> nn.Module:
    return encoders.load(settings, text=False)


@model("bert", "tokens", FINE_TUNING | Training(learning_rate=5e-5), pretrained=True)
def text_encoder(settings: Settings) -> nn.Module:
    return encoders.load(settings, text=True)


class Stack(nn.Module):
    """The body and the head of some runs. `class_shares` is (runs, classes)."""

    def __init__(
        self,
        architecture: Architecture,
        settings: Settings,
        shape: Sequence[int],
        seeds: Sequence[int],
        class_shares: Array,
    ) -> None:
        super().__init__()
        self.architecture, init = architecture, Initialiser(seeds)
        heavy = architecture.pretrained or architecture.convolutional
        self.precision = settings.precision if heavy else "fp32"
        if architecture.stacks:
            self.body: Any = architecture.body(shape, init)
        elif architecture.pretrained:
            self.body = architecture.body(settings)
        else:
            torch.manual_seed(seeds[0])
            self.body = architecture.body((shape[-1], *shape[:-1]))  # channels first
        knows_width = architecture.stacks or architecture.pretrained
        width = self.body.width if knows_width else self._width(shape)

        classes = class_shares.shape[1]
        self.weight, self.bias = init(classes, width, fan_in=width), init(classes, 1, fan_in=width)
        if not architecture.learns_features:  # random weights would linger where no gradient comes
            self.weight.detach().zero_()
        # The head starts as the best constant prediction, not as if the classes were balanced.
        log_shares = torch.from_numpy(np.log(class_shares + 1e-6)).float()
        self.bias.detach().add_((log_shares - log_shares.mean(1, keepdim=True))[..., None])

    def features(self, x: Any) -> Tensor:
        """(runs, examples, width)."""
        device = self.weight.device
        if not hardware.uses_bf16(self.precision, device):
            return self._through_body(x, device)
        with torch.autocast(device.type, torch.bfloat16):
            return self._through_body(x, device)

    def logits(self, features: Tensor) -> Tensor:
        """(runs, classes, examples)."""
        return affine(self.weight, self.bias, features)

    def tensors(self) -> dict[str, Tensor]:
        """Views of all weights and statistics, each with the runs along its first axis."""
        lacks_axis = () if self.architecture.stacks else "body."
        return {
            name: value[None] if name.startswith(lacks_axis) else value
            for name, value in self.state_dict().items()
        }

    def made_up_batch(self, shape: Sequence[int]) -> Any:
        """A few fixed examples of the kind that the body reads."""
        rng = np.random.default_rng(0)
        if self.architecture.reads == "words":
            return Ragged(rng.integers(shape[0], size=12), np.full(4, 3))
        if self.architecture.reads == "table" and len(shape) > 1:
            vectors = rng.standard_normal((1, 4, shape[0]), np.float32)
            parts = vectors, rng.integers(shape[1], size=(1, 4, 2)), np.ones((1, 4, 2), np.float32)
            return Coded(*(send(part, self.weight.device) for part in parts))
        return torch.from_numpy(rng.standard_normal((1, 4, *shape), np.float32))

    def _through_body(self, x: Any, device: torch.device) -> Tensor:
        if self.architecture.stacks or self.architecture.pretrained:
            return self.body.forward(x)  # calling the module would cost more than a small one does
        if isinstance(x, Ragged):
            features = self.body(send(x.ids, device).long(), send(starts(x.lengths), device))
        else:
            features = self.body(x[0].movedim(-1, 1))
        return features.flatten(1).float()[None]

    @torch.no_grad()
    def _width(self, shape: Sequence[int]) -> int:
        self.body.eval()
        return self._through_body(self.made_up_batch(shape), hardware.CPU).shape[2]
