"""The baseline that speed.py times: one run at a time, stock modules and optimisers, fp32.

It borrows the product's vectorised sampler and draws many steps at once, so pairing costs it almost
nothing.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from methods import GroupIndex, Method, Sampler, Streams

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


def padded(texts: list[list[int]]) -> Tensor:
    longest = max(map(len, texts))
    return torch.tensor([text + [0] * (longest - len(text)) for text in texts])


def build(
    model: str, x: Any, classes: int
) -> tuple[nn.Module, Callable[[Tensor], Tensor], nn.Module]:
    """All weights; rows to what gets mixed; and that to logits."""
    if model == "linear":
        head: nn.Module = nn.Linear(x.shape[1], classes)
        return head, lambda rows: x[rows], head
    if model == "cnn":
        blocks = [
            [nn.Conv2d(c, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
            for c in (3, 32, 32, 32)
        ]
        head = nn.Sequential(
            *sum(blocks, []), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)
        )
        return head, lambda rows: x[rows], head
    if model == "bag":
        bag, head = (
            nn.EmbeddingBag(int(x.max()) + 1, 64, mode="sum", padding_idx=0),
            nn.Linear(64, classes),
        )
        return nn.ModuleList([bag, head]), lambda rows: bag(x[rows]), head
    from transformers import AutoModel

    bert, head = (
        AutoModel.from_pretrained(BERT_TINY, add_pooling_layer=False).train(),
        nn.Linear(128, classes),
    )

    def encode(rows: Tensor) -> Tensor:
        ids = padded([x[row] for row in rows.tolist()])
        return bert(ids, attention_mask=ids > 0).last_hidden_state[:, 0]

    return nn.ModuleList([bert, head]), encode, head


def train(
    model: str,
    data: dict[str, Any],
    row: Method,
    seed: int,
    steps: int,
    batch: int,
    optimizer: str,
    evaluations: int = 0,
) -> float:
    """Seconds spent in the loop."""
    x, y, index = data["x"], data["y"], data["index"]
    one_hot = torch.eye(len(index.class_sizes))
    weights, encode, head = build(model, x, len(one_hot))
    stock = (
        torch.optim.SGD(weights.parameters(), 1e-3, 0.9)
        if optimizer == "sgd"
        else torch.optim.Adam(weights.parameters())
    )
    best: tuple[float, Any] = -1.0, None
    start = time.perf_counter()
    chance = Streams(seed, 0, steps, batch)
    rows = torch.from_numpy(Sampler(index, row).draw(chance)).long()
    lambdas = torch.from_numpy(chance.lambdas(2.0)).float()
    for step in range(steps):
        if row.mix:
            first, second, lam = rows[0, step], rows[1, step], lambdas[step]
            a, b = (
                (encode(first), encode(second))
                if model != "bag"
                else encode(torch.cat([first, second])).chunk(2)
            )
            inputs = torch.lerp(b, a, lam.view(-1, *[1] * (a.ndim - 1)))
            target = torch.lerp(one_hot[y[second]], one_hot[y[first]], lam[:, None])
        else:
            inputs, target = encode(rows[0, step]), y[rows[0, step]]
        stock.zero_grad()
        F.cross_entropy(head(inputs), target).backward()
        stock.step()
        if evaluations and (step + 1) % (steps // evaluations) == 0:
            with torch.no_grad():
                correct = (head(x[index.rows :]).argmax(1) == y[index.rows :]).float()
            by_group = torch.bincount(data["cell"], correct) / torch.bincount(data["cell"])
            if (worst := float(by_group[: len(by_group) // 2].min())) > best[0]:
                best = worst, copy.deepcopy(weights.state_dict())
    return time.perf_counter() - start


def tensors(x: Any, y: np.ndarray, domain: np.ndarray, split: np.ndarray) -> dict[str, Any]:
    cell = np.unique(np.column_stack([split, y, domain])[split > 0], axis=0, return_inverse=True)[1]
    index = GroupIndex(y[split == 0], domain[split == 0])
    x = torch.from_numpy(x) if isinstance(x, np.ndarray) else x
    return {"x": x, "y": torch.from_numpy(y), "index": index, "cell": torch.from_numpy(cell)}


@torch.inference_mode()
def features(x: Any) -> float:
    """Seconds to encode images with ResNet-50, or texts with BERT-tiny."""
    if isinstance(x, np.ndarray):
        import torchvision

        network, images = torchvision.models.resnet50().eval(), torch.from_numpy(x).float()
        start = time.perf_counter()
        for batch in images.split(8):
            network(batch)
        return time.perf_counter() - start
    from transformers import AutoModel, AutoTokenizer

    tokenizer, network = (
        AutoTokenizer.from_pretrained(BERT_TINY),
        AutoModel.from_pretrained(BERT_TINY).eval(),
    )
    start = time.perf_counter()
    for first in range(0, len(x), 64):
        network(**tokenizer(x[first : first + 64], padding=True, return_tensors="pt"))
    return time.perf_counter() - start
