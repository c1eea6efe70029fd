"""SGD with momentum 0.9, Adam and AdamW, straight on torch's fused kernels.

torch.optim takes a second to import, and its bookkeeping costs more per step than a small model does.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from settings import Settings

BETA1, BETA2, EPS = 0.9, 0.999, 1e-8


def schedule(settings: Settings, step: int) -> float:
    """The factor on the learning rate. Cosine warms up over the first tenth of the run."""
    if settings.schedule == "constant":
        return 1.0
    done = (step - 0.5) / settings.steps
    return done / 0.1 if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2


class Optimizer:
    """Each group is some weights, some runs of their stack, a rate and a decay."""

    def __init__(self, weights: list[Tensor], bias: Tensor, width: int, settings: Settings, rates: list[float]) -> None:
        self.weights, self.settings, self.name = weights, settings, settings.optimizer
        self.moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(1 if self.name == "sgd" else 2)]
        self.count = torch.zeros((), device=weights[0].device)
        fast = [position for position, weight in enumerate(weights) if weight is bias and settings.fast_bias]
        others = [position for position in range(len(weights)) if position not in fast]
        parts = [(..., rates[0])] if len(set(rates)) == 1 else list(enumerate(rates))
        self.groups = [(others, runs, rate, settings.weight_decay) for runs, rate in parts]
        self.groups += [(fast, runs, rate * math.sqrt(width), 0.0) for runs, rate in parts if fast]

    @torch.no_grad()
    def step(self, step: int) -> None:
        everything = [self.weights, [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights], *self.moments]
        self.count += 1
        for positions, runs, rate, decay in self.groups:
            tensors = [[kind[position][runs] for position in positions] for kind in everything]
            shared: dict[str, Any] = {"lr": rate * schedule(self.settings, step), "weight_decay": decay, "maximize": False}
            if self.name == "sgd":
                torch._fused_sgd_(*tensors, momentum=0.9, dampening=0.0, nesterov=False, is_first_step=False, **shared)
            else:
                kernel = torch._fused_adamw_ if self.name == "adamw" else torch._fused_adam_
                shared |= {"beta1": BETA1, "beta2": BETA2, "eps": EPS, "amsgrad": False}
                kernel(*tensors, [], [self.count] * len(positions), **shared)
        for weight in self.weights:
            weight.grad = None
