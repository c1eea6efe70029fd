"""A stack's stream of batches. A method is only arrays of rows and weights, drawn many steps at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import parallel
from encoders import send
from inputs import Images, Inputs, Tokens, Vectors, augment
from methods import AUGMENT, BOXES, Array, Chance, Sampler, cutmix_masks, mixup
from objectives import Batch
from settings import Settings

BLOCK_EXAMPLES = 8192  # fixed, so that a run's draws depend on nothing but its seed and batch size


class Batches:
    """All samplers mix alike. `sampled` counts each run's draws per group."""

    def __init__(
        self, inputs: Inputs, samplers: list[Sampler], seeds: list[int], settings: Settings, device: torch.device
    ) -> None:
        self.inputs, self.samplers, self.seeds, self.settings, self.device = inputs, samplers, seeds, settings, device
        self.index, self.method = samplers[0].index, samplers[0].method
        self.sampled = np.zeros((len(seeds), len(self.index.sizes)), np.int64)

    def after(self, done: int) -> Iterator[Batch]:
        plans = (plan for step, plan in enumerate(self._plans()) if step >= done)
        if isinstance(self.inputs, Images) and self.inputs.streamed:
            return parallel.in_threads(self._batch, plans, 1)  # decode while the model works
        return map(self._batch, plans)

    def _plans(self) -> Iterator[tuple[Any, ...]]:
        settings, runs = self.settings, len(self.seeds)
        block_steps = max(1, BLOCK_EXAMPLES // settings.batch_size)
        for block, first in enumerate(range(0, settings.steps, block_steps)):
            steps = min(block_steps, settings.steps - first)
            by_seed = {seed: Chance(seed, block, block_steps, settings.batch_size) for seed in self.seeds}
            chances = [by_seed[seed] for seed in self.seeds]
            members = 2 if self.method.mix else 1
            rows = np.empty((steps, runs, settings.batch_size, members), np.int64)
            labels = np.empty((steps, runs, members, settings.batch_size), np.int64)
            for run, (sampler, chance) in enumerate(zip(self.samplers, chances, strict=True)):
                for member, drawn in enumerate(sampler.draw(chance)[:, :steps]):
                    groups = self.index.group.take(drawn).astype(np.intp)
                    rows[:, run, :, member], labels[:, run, member] = drawn, self.index.group_class.take(groups)
                    self.sampled[run] += np.bincount(groups.ravel(), minlength=self.sampled.shape[1])

            def stacked(draws: list[Array], steps: int = steps) -> Array:
                return np.stack([values[:steps] for values in draws], axis=1, dtype=np.float32)

            plan: dict[str, Any] = dict.fromkeys(("rows", "labels", "weights", "groups", "moves", "corners"), [None] * steps)
            plan["rows"] = send(rows.reshape(steps, runs, -1), self.inputs.rows_device)
            plan["labels"] = send(labels, self.device)
            if self.method.alpha:
                lam = stacked([chance.lambdas(self.method.alpha) for chance in chances])
                plan["weights"] = send(np.stack([lam, 1 - lam], axis=3), self.device)
            else:
                plan["weights"] = [torch.ones(runs, settings.batch_size, 1, device=self.device)] * steps
            if self.method.objective != "cross_entropy":
                plan["groups"] = send(self.index.group.take(rows[..., 0]).astype(np.int64), self.device)
            if settings.augment:
                moves = stacked([chance.uniform(AUGMENT, 2, 3)[:, :, :members] for chance in chances])
                plan["moves"] = send(moves.reshape(steps, runs, -1, 3), self.device)
            if self.method.mix == "cutmix":
                plan["corners"] = zip(lam, stacked([chance.uniform(BOXES, 2) for chance in chances]), strict=True)
            yield from zip(*plan.values(), strict=True)

    def _batch(self, plan: tuple[Any, ...]) -> Batch:
        rows, labels, weights, groups, moves, boxes = plan
        inputs, mix = self.inputs, self.method.mix
        mixes_features = mix == "manifold" or mix is not None and isinstance(inputs, Tokens)
        if mix and not mixes_features and isinstance(inputs, Vectors):
            return Batch(inputs.take(rows, weights), labels, weights.mT, groups)
        x: Any = inputs.take(rows)
        if moves is not None:
            x = augment(x, str(self.settings.augment), moves)
        if mix and not mixes_features:
            kept: Tensor = weights[..., 0, None, None]
            if boxes:
                kept = send(cutmix_masks(*boxes, *inputs.shape[:2]), self.device).float()
                area = kept.mean((2, 3))
                weights = torch.stack([area, 1 - area], dim=2)
            x = mixup(x[:, 0::2], x[:, 1::2], kept[..., None])
        return Batch(x, labels, weights.mT, groups, weights if mixes_features else None)
