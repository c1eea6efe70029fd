"""A stack's stream of batches. Rows and lambdas are drawn for a block of many steps at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import parallel
from common.hardware import send
from inputs.tensors import Images, Tokens, Vectors, augment
from methods import AUGMENT, BOXES, Array, Sampler, Streams, cutmix_masks, mixup
from training import in_place
from training.job import Job
from training.objectives import Batch

BLOCK_EXAMPLES = 8192  # fixed, so that a run's draws depend only on its seed and batch size


class Drawn(NamedTuple):
    """The random choices of one step. An example has two members if it is mixed, else one."""

    rows: Tensor  # (runs, examples x members)
    labels: Tensor  # (runs, members, examples)
    weights: Tensor  # (runs, examples, members)
    groups: Tensor | None  # (runs, examples), of the anchors
    moves: Tensor | None  # for augmentation
    boxes: tuple[Array, Array] | None  # CutMix's lambdas and corners


class Batches:
    """`sampled` counts each run's draws per group."""

    def __init__(self, job: Job, samplers: list[Sampler], seeds: list[int]) -> None:
        self.inputs, self.settings, self.device = job.inputs, job.settings, job.device
        self.samplers, self.seeds = samplers, seeds
        self.index, self.method = samplers[0].index, samplers[0].method
        self.members = 2 if self.method.mix else 1
        self.sampled = np.zeros((len(seeds), len(self.index.sizes)), np.int64)
        self.in_place = in_place.suits(job, self.method)

    def after(self, done: int) -> Iterator[tuple[int, Batch]]:
        """The numbered batches that follow step `done`."""
        draws = (drawn for step, drawn in enumerate(self._draws()) if step >= done)
        if isinstance(self.inputs, Images) and self.inputs.streamed:  # decode while the model works
            return enumerate(parallel.in_threads(self._batch, draws, 1), done + 1)
        return enumerate(map(self._batch, draws), done + 1)

    def _batch(self, drawn: Drawn) -> Batch:
        rows, labels, weights, groups, moves, boxes = drawn
        inputs, mix = self.inputs, self.method.mix
        if self.in_place and isinstance(inputs, Vectors):
            return Batch(in_place.Picked(inputs.values, rows), labels, weights.mT)
        mixes_features = mix == "manifold" or (mix is not None and isinstance(inputs, Tokens))
        mixes_inputs = mix is not None and not mixes_features
        if mixes_inputs and not isinstance(inputs, Images | Tokens):
            return Batch(inputs.take_mixed(rows, weights), labels, weights.mT, groups)
        x: Any = inputs.take(rows)
        if moves is not None:
            x = augment(x, str(self.settings.augment), moves)
        if mixes_inputs:
            of_anchor = weights[..., 0, None, None]
            if boxes:
                of_anchor = send(cutmix_masks(*boxes, *inputs.shape[:2]), self.device).float()
                area = of_anchor.mean((2, 3))
                weights = torch.stack([area, 1 - area], dim=2)
            x = mixup(x[:, 0::2], x[:, 1::2], of_anchor[..., None])
        return Batch(x, labels, weights.mT, groups, mixes_features)

    def _draws(self) -> Iterator[Drawn]:
        total, size = self.settings.steps, self.settings.batch_size
        block_steps = max(1, BLOCK_EXAMPLES // size)
        for block, first in enumerate(range(0, total, block_steps)):
            by_seed = {seed: Streams(seed, block, block_steps, size) for seed in self.seeds}
            streams = [by_seed[seed] for seed in self.seeds]
            yield from self._block(streams, min(block_steps, total - first))

    def _block(self, streams: list[Streams], steps: int) -> Iterator[Drawn]:
        method, index, runs, size = self.method, self.index, len(streams), self.settings.batch_size

        def by_step(per_run: list[Array]) -> Array:
            return np.stack([values[:steps] for values in per_run], axis=1, dtype=np.float32)

        rows = np.empty((steps, runs, size, self.members), np.int64)
        labels = np.empty((steps, runs, self.members, size), np.int64)
        for run, sampler in enumerate(self.samplers):
            for member, drawn in enumerate(sampler.draw(streams[run])[:, :steps]):
                group = index.group.take(drawn).astype(np.intp)
                rows[:, run, :, member] = drawn
                labels[:, run, member] = index.group_class.take(group)
                self.sampled[run] += np.bincount(group.ravel(), minlength=len(index.sizes))

        groups: Any = [None] * steps
        moves: Any = [None] * steps
        boxes: Any = [None] * steps
        weights: Any = [torch.ones(runs, size, 1, device=self.device)] * steps
        if method.alpha:
            lam = by_step([one.lambdas(method.alpha) for one in streams])
            weights = send(np.stack([lam, 1 - lam], axis=3), self.device)
        if method.mix == "cutmix":
            boxes = zip(lam, by_step([one.uniform(BOXES, 2) for one in streams]), strict=True)
        if method.objective != "cross_entropy":
            groups = send(index.group.take(rows[..., 0]).astype(np.int64), self.device)
        if self.settings.augment:
            draws = by_step([one.uniform(AUGMENT, 2, 3)[:, :, : self.members] for one in streams])
            moves = send(draws.reshape(steps, runs, -1, 3), self.device)
        sent_rows = send(rows.reshape(steps, runs, -1), self.inputs.rows_device)
        return map(Drawn, sent_rows, send(labels, self.device), weights, groups, moves, boxes)
