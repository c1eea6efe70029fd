"""SGD with momentum 0.9, Adam and AdamW, straight on torch's fused kernels.

torch.optim takes a second to import, and its bookkeeping costs more per step than a small model does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from methods import Array
from settings import Settings

BETA1, BETA2, EPS = 0.9, 0.999, 1e-8


def schedule(settings: Settings, step: int) -> float:
    """The factor on the learning rate. Cosine warms up over the first tenth of the run."""
    if settings.schedule == "constant":
        return 1.0
    done = (step - 0.5) / settings.steps
    return done / 0.1 if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2


class Optimizer:
    def __init__(self, weights: list[Tensor], settings: Settings, lr: float) -> None:
        self.weights, self.settings, self.lr = weights, settings, lr
        self.name, self.decay = settings.optimizer, settings.weight_decay
        self.moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(1 if self.name == "sgd" else 2)]
        self.count = torch.zeros((), device=weights[0].device)
        self.can_coast = self.name == "adamw" or self.name == "adam" and not self.decay  # Adam's decay is a gradient
        self.no_gradient: Tensor | None = None

    def step(self, step: int) -> None:
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights]
        shared: dict[str, Any] = {"lr": self.lr * schedule(self.settings, step), "weight_decay": self.decay, "maximize": False}
        with torch.no_grad():
            if self.name == "sgd":
                shared |= {"momentum": 0.9, "dampening": 0.0, "nesterov": False, "is_first_step": False}
                torch._fused_sgd_(self.weights, gradients, self.moments[0], **shared)
            else:
                kernel = torch._fused_adamw_ if self.name == "adamw" else torch._fused_adam_
                shared |= {"beta1": BETA1, "beta2": BETA2, "eps": EPS, "amsgrad": False}
                counts = [self.count.add_(1)] * len(gradients)
                kernel(self.weights, gradients, self.moments[0], self.moments[1], [], counts, **shared)
        for weight in self.weights:
            weight.grad = None

    @contextmanager
    def only_rows(self, table: Tensor, rows: Array, steps: range) -> Iterator[None]:
        """For these steps `table` holds just `rows`. The rest get no gradient, so they take all the steps in one pass."""
        position = [weight is table for weight in self.weights].index(True)
        state, chosen = [table, *(moment[position] for moment in self.moments)], torch.from_numpy(rows)
        whole = [tensor.data for tensor in state]
        for tensor in state:
            tensor.data = tensor.data.flatten(0, -2).index_select(0, chosen)
        yield
        self._coast(whole, steps)
        for tensor, values in zip(state, whole, strict=True):
            values.flatten(0, -2).numpy()[rows] = tensor.data.numpy()  # twice as fast as index_copy_
            tensor.data = values

    def _coast(self, state: list[Tensor], steps: range) -> None:
        """Without gradients both moments only decay, so Adam's steps add up to one step with other constants."""
        number, left = np.array(steps), np.arange(len(steps))[::-1]
        rates = self.lr * np.array([schedule(self.settings, step) for step in steps])
        kept = np.cumprod([1, *(1 - rates * self.decay)[::-1]])  # of a weight, by the last 0, 1, 2... steps
        root = np.sqrt((1 - BETA2**number) * BETA2**left)
        sizes = rates * kept[left] * root / ((1 - BETA1**number) * BETA1**left)
        # The one inexact part: the steps' epsilons differ slightly, and their mean stands for all.
        constants = {"lr": sizes.sum(), "weight_decay": (1 - kept[-1]) / sizes.sum(), "eps": EPS * sizes @ root / sizes.sum()}
        constants |= {"beta1": BETA1 ** len(steps), "beta2": BETA2 ** len(steps), "amsgrad": False, "maximize": False}
        if self.no_gradient is None:
            self.no_gradient = torch.zeros_like(state[0])
        late = torch.tensor(1e9)  # a count this late turns the kernel's own bias correction off
        torch._fused_adamw_([state[0]], [self.no_gradient], [state[1]], [state[2]], [], [late], **constants)
