"""A linear head's two products, on long vectors that stay where they lie.

Copying a batch's rows together takes as long as both products. With two classes each product is
one pass over the rows, so the copy does not pay.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from inputs.tensors import Inputs, Vectors
from methods import Method
from models import Architecture, Initialiser

SHORTEST_VECTOR = 256  # shorter ones are multiplied faster as a copy
SIGNS = torch.tensor([[-1.0], [1.0]])  # of the two classes


def suits(architecture: Architecture, inputs: Inputs, classes: int, method: Method) -> bool:
    return (
        classes == 2
        and method.objective == "cross_entropy"
        and isinstance(inputs, Vectors)
        and inputs.values.is_cpu
        and inputs.shape[0] >= SHORTEST_VECTOR
        and _is_head_alone(architecture, inputs.shape)
    )


def _is_head_alone(architecture: Architecture, shape: tuple[int, ...]) -> bool:
    """Tried, and not told by the name, as the body is skipped and people edit bodies."""
    if architecture.learns_features or not architecture.stacks:
        return False
    x = torch.linspace(-1e3, 1e3, 2 * shape[0]).view(1, 2, -1)
    return torch.equal(architecture.body(shape, Initialiser([0]))(x.clone()), x)


class Picked:
    """A batch whose examples are sums of `rows`, with `shares` (runs, examples, members)."""

    def __init__(self, inputs: Vectors, rows: Tensor, shares: Tensor) -> None:
        self.values, self.rows, self.shares = inputs.values, rows.view(-1), shares.unsqueeze(1)
        self.run_starts, self.run_of_row = _runs_as_bags(*rows.shape)

    def logits(self, weight: Tensor, bias: Tensor) -> Tensor:
        """(runs, 2, examples), up to a constant per example, which a softmax ignores."""
        first, second = weight.unbind(1)
        # This part of embedding_bag's gradient multiplies each row by the vector of its bag.
        products = torch.ops.aten._embedding_bag_per_sample_weights_backward.default(
            second - first, self.values, self.rows, self.run_starts, self.run_of_row, 0
        )
        margins = products.view_as(self.shares).mul_(self.shares).sum(3)
        return torch.addcmul(bias, SIGNS, margins, value=0.5)

    def gradient(self, error: Tensor) -> Tensor:
        """Of the weights, from that of the logits, in which the two classes are opposite."""
        of_rows = (error[:, 1:, :, None] * self.shares).view(-1)
        sums, *_ = torch.embedding_bag(
            self.values, self.rows, self.run_starts, per_sample_weights=of_rows
        )
        return SIGNS * sums.unsqueeze(1)


@functools.cache
def _runs_as_bags(runs: int, rows: int) -> tuple[Tensor, Tensor]:
    return rows * torch.arange(runs), torch.arange(runs).repeat_interleave(rows)
