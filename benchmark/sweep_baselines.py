"""Two ways to train a sweep with stock PyTorch in fp32: a run at a time, and as one ensemble.

Both borrow the product's sampler and draw all steps beforehand, so pairing costs them nothing.
Only their loops are timed.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmark.workloads import BERT_TINY, Sweep, generate
from methods import GroupIndex, Method, Sampler, Streams

STACK_SIZES = {"linear": (9, 27, 81), "bag": (1, 3, 9), "cnn": (2, 8)}


@dataclass(frozen=True)
class Data:
    x: Tensor
    y: Tensor
    index: GroupIndex


def _data(load: Sweep) -> Data:
    x, y, domain, split = generate(load)
    index = GroupIndex(y[split == 0], domain[split == 0])
    return Data(torch.from_numpy(x), torch.from_numpy(y), index)


def _draws(data: Data, method: Method, seed: int, steps: int, batch: int) -> tuple[Tensor, Tensor]:
    """Rows (steps, members, batch) and lambdas (steps, batch)."""
    streams = Streams(seed, 0, steps, batch)
    rows = torch.from_numpy(Sampler(data.index, method).draw(streams)).long()
    return rows.transpose(0, 1), torch.from_numpy(streams.lambdas(2.0)).float()


def _optimizer(load: Sweep, weights: Iterable[Tensor], **options: Any) -> torch.optim.Optimizer:
    if load.optimizer == "sgd":
        return torch.optim.SGD(weights, 1e-3, 0.9, **options)
    return torch.optim.Adam(weights, **options)


class Network(nn.Module):
    """`embed` turns rows of inputs into what gets mixed, and `head` turns that into logits."""

    def __init__(self, load: Sweep, vmapped: bool = False) -> None:
        super().__init__()
        self.embed: Any = nn.Identity()
        self.head: nn.Module = nn.Linear(load.shape[0], load.classes)
        if load.model == "cnn":
            layers: list[nn.Module] = []
            for channels in (3, 32, 32, 32):
                convolution = nn.Conv2d(channels, 32, 3, padding=1)
                layers += [convolution, nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
            pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
            self.head = nn.Sequential(*layers, *pool, nn.Linear(32, load.classes))
        elif load.model == "bag":
            words, self.head = load.shape[0] + 1, nn.Linear(64, load.classes)
            self.embed = (
                SummedEmbedding(words, 64)
                if vmapped
                else nn.EmbeddingBag(words, 64, mode="sum", padding_idx=0)
            )
        elif load.model == "bert":
            self.embed, self.head = FirstToken(), nn.Linear(128, load.classes)

    def forward(self, x: Tensor, lam: Tensor) -> Tensor:
        """`x` is (members, batch, ...)."""
        members = self.embed(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        if len(members) == 1:
            return self.head(members[0])
        return self.head(
            torch.lerp(members[1], members[0], lam.view(-1, *[1] * (members.ndim - 2)))
        )


class SummedEmbedding(nn.Embedding):
    """vmap has no rule for EmbeddingBag."""

    def forward(self, words: Tensor) -> Tensor:
        return (super().forward(words) * (words > 0)[..., None]).sum(1)


class FirstToken(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.bert = AutoModel.from_pretrained(BERT_TINY, add_pooling_layer=False).train()

    def forward(self, words: Tensor) -> Tensor:
        ids = F.pad(words[:, : int((words > 0).sum(1).max())], (2, 0), value=101)  # special tokens
        return self.bert(ids, attention_mask=ids > 0).last_hidden_state[:, 0]


def _loss(logits: Tensor, labels: Tensor, lam: Tensor) -> Tensor:
    """For logits (examples, classes) and labels (members, examples)."""
    if len(labels) == 1:
        return F.cross_entropy(logits, labels[0])
    log_chances = logits.log_softmax(1).gather(1, labels.T)
    return -torch.lerp(log_chances[:, 1], log_chances[:, 0], lam).mean()


def _rows_of(values: Tensor, rows: Tensor) -> Tensor:
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _timed(step: Callable[[int], None], steps: int) -> float:
    """Seconds per step, after two to warm up."""
    for number in range(steps):
        if number == 2:
            start = time.perf_counter()
        step(number)
    return (time.perf_counter() - start) / (steps - 2)


def _one_run(load: Sweep, data: Data, method: Method, steps: int) -> float:
    network = Network(load)
    optimizer = _optimizer(load, network.parameters())
    rows, lambdas = _draws(data, method, 0, steps, load.batch)

    def step(number: int) -> None:
        optimizer.zero_grad()
        logits = network(_rows_of(data.x, rows[number]), lambdas[number])
        _loss(logits, data.y[rows[number]], lambdas[number]).backward()
        optimizer.step()

    return _timed(step, steps)


def _ensemble(load: Sweep, data: Data, method: Method, steps: int, size: int) -> float:
    networks = [Network(load, vmapped=True) for _ in range(size)]
    weights, buffers = torch.func.stack_module_state(networks)
    template = copy.deepcopy(networks[0]).to("meta")
    forward = torch.vmap(lambda state, *inputs: torch.func.functional_call(template, state, inputs))
    optimizer = _optimizer(load, weights.values(), fused=True)
    drawn = [_draws(data, method, seed, steps, load.batch) for seed in range(size)]
    rows, lambdas = (torch.stack(part, dim=1) for part in zip(*drawn, strict=True))

    def step(number: int) -> None:
        optimizer.zero_grad()
        logits = forward((weights, buffers), _rows_of(data.x, rows[number]), lambdas[number])
        labels = data.y[rows[number]].transpose(0, 1).flatten(1)
        (size * _loss(logits.flatten(0, 1), labels, lambdas[number].flatten())).backward()
        optimizer.step()

    return _timed(step, steps) / size


def _per_step(load: Sweep, time_of: Callable[[Method], float]) -> float:
    """Methods differ in cost only by whether they mix."""
    mixed = [method for method in load.methods if method.mix]
    unmixed = [method for method in load.methods if not method.mix]
    return sum(len(kind) * time_of(kind[0]) for kind in (mixed, unmixed)) / len(load.methods)


def plain(load: Sweep, threads: int) -> float:
    """Seconds per step of a run."""
    torch.set_num_threads(threads)
    data = _data(load)
    return _per_step(load, lambda method: _one_run(load, data, method, load.steps // 3))


def ensemble(load: Sweep, threads: int) -> float:
    """Seconds per step of a run, at the best size of stack."""
    torch.set_num_threads(threads)
    data, sizes = _data(load), STACK_SIZES[load.model]

    def at_best_size(method: Method) -> float:
        return float(
            np.min(
                [_ensemble(load, data, method, max(12, load.steps // 40), size) for size in sizes]
            )
        )

    return _per_step(load, at_best_size)
