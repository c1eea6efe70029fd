"""A linear head's two products, on long vectors that stay where they lie.

Copying a batch's rows together takes as long as both products. With two classes each product is
one pass over the rows, so the copy does not pay.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from inputs.tensors import Vectors
from methods import Method
from models import Architecture, Initialiser, Stack
from training.job import Job
from training.objectives import Batch

SHORTEST_VECTOR = 256  # shorter ones are multiplied faster as a copy
SIGNS = torch.tensor([[-1.0], [1.0]])  # of the two classes


def suits(job: Job, method: Method) -> bool:
    inputs = job.inputs
    return (
        job.dataset.trained_classes == 2
        and method.objective == "cross_entropy"
        and isinstance(inputs, Vectors)
        and inputs.values.is_cpu
        and inputs.shape[0] >= SHORTEST_VECTOR
        and _is_head_alone(job.architecture, inputs.shape)
    )


def _is_head_alone(architecture: Architecture, shape: tuple[int, ...]) -> bool:
    """Tried, and not told by the name, as the body is skipped and people edit bodies."""
    if architecture.learns_features or not architecture.stacks:
        return False
    x = torch.linspace(-1e3, 1e3, 2 * shape[0]).view(1, 2, -1)
    return torch.equal(architecture.body(shape, Initialiser([0]))(x.clone()), x)


class Picked(NamedTuple):
    """Stands for a batch's inputs."""

    values: Tensor
    rows: Tensor  # (runs, examples x members)


def backward(model: Stack, batch: Batch, _: float) -> None:
    """Logistic regression's gradient, which for two classes is that of `Objective.backward`."""
    values, rows, shares = batch.x.values, batch.x.rows.view(-1), batch.weights
    runs, members, examples = shares.shape
    run_starts, run_of_row = _runs_as_bags(runs, members * examples)
    first, second = model.weight.detach().unbind(1)
    first_bias, second_bias = model.bias.detach().unbind(1)
    # This part of embedding_bag's gradient multiplies each row by the vector of its bag.
    products = torch.ops.aten._embedding_bag_per_sample_weights_backward.default(
        second - first, values, rows, run_starts, run_of_row, 0
    )
    margins = (products.view(runs, examples, members).mT * shares).sum(1) + second_bias - first_bias
    error = (margins.sigmoid() - (batch.labels * shares).sum(1)).unsqueeze(1) / examples
    of_rows = (error * shares).mT.reshape(-1)
    sums = torch.embedding_bag(values, rows, run_starts, per_sample_weights=of_rows)[0]
    model.weight.grad = SIGNS * sums.unsqueeze(1)
    model.bias.grad = SIGNS * error.sum(2, keepdim=True)


@functools.cache
def _runs_as_bags(runs: int, rows: int) -> tuple[Tensor, Tensor]:
    return rows * torch.arange(runs), torch.arange(runs).repeat_interleave(rows)
