"""SGD with momentum 0.9, Adam and AdamW, straight on torch's fused kernels.

torch.optim takes a second to import, and its bookkeeping costs more than a small model's step.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.settings import Settings
from models import Stack

SGD_FACTOR = 30  # about how much larger a rate SGD needs than Adam
SGD = {"momentum": 0.9, "dampening": 0.0, "nesterov": False, "is_first_step": False}
ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}


def schedule(settings: Settings, step: int) -> float:
    """The factor on the learning rate. Cosine warms up over the first tenth of the run."""
    if settings.schedule == "constant":
        return 1.0
    done = (step - 0.5) / settings.steps
    return done / 0.1 if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2


def bias_factor(features: int) -> float:
    """How much faster than its weights a head's bias must learn, so as not to lag behind.

    A step moves a logit once through the bias, and once through each weight. Those moves add up to
    the square root of their number if the features are independent. A wide encoder's are not.
    """
    return max(math.sqrt(features), features / 16)


class Group(NamedTuple):
    """What one call of the kernel updates: some weights, of one run of the stack or of all."""

    sources: list[Tensor]
    run: int | None
    weights: list[Tensor]
    moments: list[list[Tensor]]
    rate: float
    decay: float


class Optimizer:
    def __init__(
        self, model: Stack, extra: list[Tensor], settings: Settings, rates: list[float]
    ) -> None:
        self.settings, self.groups = settings, []
        self.weights = [weight for weight in (*model.parameters(), *extra) if weight.requires_grad]
        self.count = torch.zeros((), device=model.weight.device)
        self.state = [self.count]

        fast: list[Tensor] = [model.bias] if settings.fast_bias else []
        others = [weight for weight in self.weights if not (fast and weight is model.bias)]
        parts = (
            (others, 1.0, settings.weight_decay),
            (fast, bias_factor(model.weight.shape[2]), 0.0),
        )
        by_run: dict[Any, float] = (
            dict(enumerate(rates)) if len(set(rates)) > 1 else {None: rates[0]}
        )
        for sources, factor, decay in parts:
            for run, rate in by_run.items() if sources else ():
                weights = [_part(source.detach(), run) for source in sources]
                kinds = range(1 if settings.optimizer == "sgd" else 2)
                moments = [[torch.zeros_like(weight) for weight in weights] for _ in kinds]
                self.groups.append(Group(sources, run, weights, moments, factor * rate, decay))
                self.state += [moment for kind in moments for moment in kind]

    def step(self, step: int) -> None:
        name, factor = self.settings.optimizer, schedule(self.settings, step)
        if self.settings.clip:
            torch.nn.utils.clip_grad_norm_(self.weights, self.settings.clip, foreach=True)
        if name != "sgd":
            self.count += 1
        for group in self.groups:
            gradients = [_part(_gradient(source), group.run) for source in group.sources]
            tensors = group.weights, gradients, *group.moments
            shared = {"lr": group.rate * factor, "weight_decay": group.decay, "maximize": False}
            if name == "sgd":
                torch._fused_sgd_(*tensors, **shared, **SGD)  # type: ignore[call-overload]
            else:
                kernel: Any = torch._fused_adamw_ if name == "adamw" else torch._fused_adam_
                kernel(*tensors, [], [self.count] * len(gradients), **shared, **ADAM)
        for weight in self.weights:
            weight.grad = None


def _part(tensor: Tensor, run: int | None) -> Tensor:
    return tensor if run is None else tensor[run]


def _gradient(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad
