"""Cross-entropy and the baselines' objectives, each for a whole stack: one loss per run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import Refusal
from methods import LOSSES, Array, GroupIndex, Sampler
from models import Initialiser, Stack, affine

WARM_UP, FISH_WARM_UP = 0.1, 0.5  # fractions of the run over which a penalty phases in
FISH_INNER_STEPS, CRITIC_WIDTH = 5, 64


class Batch(NamedTuple):
    x: Any
    labels: Tensor  # (runs, members, examples); a mixed example has two members
    weights: Tensor  # the same shape: each member's share of the label
    groups: Tensor | None = None  # (runs, examples), for the baselines
    mixes_features: bool = False  # x holds both members of each pair, to be mixed after the body


Loss = Callable[[Tensor, Tensor, Batch, float], Tensor]  # of features, logits, batch and progress


@dataclass
class Objective:
    loss: Loss | None = None  # None is cross-entropy
    after_step: Callable[[int, int], None] = lambda step, steps: None
    state: list[Tensor] = field(default_factory=list)  # needed to resume a run

    @property
    def weights(self) -> list[Tensor]:
        """Its own trained weights, such as a critic's."""
        return [tensor for tensor in self.state if tensor.requires_grad]

    def backward(self, model: Stack, batch: Batch, done: float) -> None:
        """`done` is the fraction of the run that is over."""
        features = model.features(batch.x)
        if batch.mixes_features:
            features = (features.unflatten(1, (-1, 2)) * batch.weights.mT[..., None]).sum(2)
        if self.loss:
            self.loss(features, model.logits(features), batch, done).sum().backward()
            return
        # Cross-entropy's gradient is softmax minus label. Written out, it needs no autograd.
        x, weight = features.detach(), model.weight.detach()
        error = affine(weight, model.bias.detach(), x).softmax(1)
        error.scatter_add_(1, batch.labels, -batch.weights).mul_(1 / error.shape[2])
        model.weight.grad, model.bias.grad = torch.bmm(error, x), error.sum(2, keepdim=True)
        if features.requires_grad:
            features.backward(torch.bmm(error.mT, weight))


@dataclass(frozen=True)
class Setup:
    model: Stack
    samplers: list[Sampler]
    seeds: list[int]

    @property
    def index(self) -> GroupIndex:
        return self.samplers[0].index

    @property
    def penalty(self) -> float:
        return self.samplers[0].method.penalty or 0.0

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.model.weight.device)


def build(model: Stack, samplers: list[Sampler], seeds: list[int]) -> Objective:
    name = samplers[0].method.objective
    if name in LOSSES:
        return _of_examples(LOSSES[name])
    return OBJECTIVES[name](Setup(model, samplers, seeds))


def definition(name: str) -> Callable[..., Any]:
    return LOSSES.get(name) or OBJECTIVES[name]


def starting_prior(sampler: Sampler) -> Array:
    """The class shares that an untrained head should predict. An adjusted loss adds them itself."""
    shares = sampler.class_shares
    return np.ones_like(shares) if sampler.method.adjust else shares


def _of_examples(function: Callable[[Tensor, Tensor], Tensor]) -> Objective:
    """A loss from methods.py, which knows nothing of stacks or of mixed labels."""

    def loss(_: Tensor, logits: Tensor, batch: Batch, __: float) -> Tensor:
        runs, members, examples = batch.labels.shape
        per_member = logits.mT[:, None].expand(-1, members, -1, -1).flatten(0, 2)
        losses = function(per_member, batch.labels.flatten())
        if losses.shape != (runs * members * examples,):
            raise Refusal(f"the loss {function.__name__} must return one value per example")
        return (losses.view_as(batch.weights) * batch.weights).sum(1).mean(1)

    return Objective(loss)


def cross_entropy(_: Setup) -> Objective:
    return Objective()


def example_losses(logits: Tensor, batch: Batch) -> Tensor:
    return -(logits.log_softmax(1).gather(1, batch.labels) * batch.weights).sum(1)


def ramp(done: float, warm_up: float = WARM_UP) -> float:
    return min(1.0, done / warm_up)


def group_dro(setup: Setup) -> Objective:
    """Sagawa et al. 2020, algorithm 1: group weights grow exponentially with each group's loss."""
    log_weights = setup.tensor(np.zeros((len(setup.seeds), len(setup.index.sizes)), np.float32))

    def loss(_: Tensor, logits: Tensor, batch: Batch, __: float) -> Tensor:
        losses, zeros = example_losses(logits, batch), torch.zeros_like(log_weights)
        assert batch.groups is not None
        sizes = zeros.scatter_add(1, batch.groups, torch.ones_like(losses))
        by_group = zeros.scatter_add(1, batch.groups, losses) / sizes.clamp(min=1)
        log_weights.add_(by_group.detach(), alpha=setup.penalty)
        return (log_weights.softmax(1) * by_group).sum(1)

    return Objective(loss, state=[log_weights])


def logit_adjustment(setup: Setup) -> Objective:
    """Menon et al. 2021: training adds the log prior to the logits, so prediction is free of it."""
    index, by_group = setup.index, setup.samplers[0].method.adjust == "group"
    context = index.group_domain * by_group
    shape = len(setup.seeds), context.max() + 1, len(index.class_sizes)
    counts = np.ones(shape, np.float32)  # add-one smoothing
    for run, sampler in enumerate(setup.samplers):
        np.add.at(counts[run], (context, index.group_class), sampler.shares * index.rows)
    log_prior, contexts = setup.tensor(counts).log(), setup.tensor(context)
    runs = setup.tensor(np.arange(len(counts))[:, None])

    def loss(_: Tensor, logits: Tensor, batch: Batch, __: float) -> Tensor:
        return example_losses(logits + log_prior[runs, contexts[batch.groups]].mT, batch).mean(1)

    return Objective(loss)


def penalised(
    setup: Setup, penalty: Callable[[Tensor, Tensor, Batch, Tensor], Tensor]
) -> Objective:
    """Cross-entropy plus a penalty, which is told `members`: (runs, domains, examples)."""
    group_domain, domains = setup.tensor(setup.index.group_domain), len(setup.index.domain_sizes)

    def loss(features: Tensor, logits: Tensor, batch: Batch, done: float) -> Tensor:
        domain = group_domain[batch.groups]
        if domains > domain.shape[1]:  # renumber each by its first example, to keep `members` small
            domain = (domain[:, :, None] == domain[:, None]).byte().argmax(2)
        slots = torch.arange(min(domains, domain.shape[1]), device=domain.device)
        members = (domain[:, None] == slots[:, None]).float()
        extra = setup.penalty * ramp(done) * penalty(features, logits, batch, members)
        return example_losses(logits, batch).mean(1) + extra

    return Objective(loss)


def irm(setup: Setup) -> Objective:
    return penalised(setup, irm_penalty)


def coral(setup: Setup) -> Objective:
    return penalised(setup, coral_penalty)


def mmd(setup: Setup) -> Objective:
    return penalised(setup, mmd_penalty)


def irm_penalty(_: Tensor, logits: Tensor, batch: Batch, members: Tensor) -> Tensor:
    """Arjovsky et al. 2019: the squared slope of each domain's risk in a factor on the logits.

    Products of two different examples' slopes estimate it without bias.
    """
    of_label = (logits.gather(1, batch.labels) * batch.weights).sum(1)
    slopes = (logits.softmax(1) * logits).sum(1) - of_label
    sums, squares = (members @ torch.stack([slopes, slopes**2], dim=2)).unbind(2)
    sizes = members.sum(2)
    usable = sizes > 1
    mean_products = (sums**2 - squares) / (sizes * (sizes - 1)).clamp(min=1)
    return (mean_products * usable).sum(1) / usable.sum(1).clamp(min=1)


def mean_pair_distance(products: Tensor, members: Tensor) -> Tensor:
    """The mean squared distance between domains of two or more examples, from inner products."""
    usable = (members.sum(2) > 1).float()
    products, count = products * usable[:, None] * usable[..., None], usable.sum(1)
    squared_norms = products.diagonal(dim1=1, dim2=2).sum(1)
    return 2 * (count * squared_norms - products.sum((1, 2))) / (count * (count - 1)).clamp(min=1)


def coral_penalty(features: Tensor, _: Tensor, __: Batch, members: Tensor) -> Tensor:
    """Sun and Saenko 2016: mean squared differences of feature means and covariances."""
    sizes, width = members.sum(2, keepdim=True), features.shape[2]
    means = members @ features / sizes.clamp(min=1)
    centred, unbiased = features - members.mT @ means, members / (sizes - 1).clamp(min=1)
    covariances = unbiased @ (centred @ centred.mT) ** 2 @ unbiased.mT
    return mean_pair_distance(means @ means.mT / width + covariances / width**2, members)


def mmd_penalty(features: Tensor, _: Tensor, __: Batch, members: Tensor) -> Tensor:
    """Li et al. 2018: squared MMD under three Gaussian kernels.

    Their widths are 1/2, 1 and 2 times the batch's mean squared distance.
    """
    gram = features @ features.mT
    norms = gram.diagonal(dim1=1, dim2=2)
    distances = (norms[:, None] + norms[..., None] - 2 * gram).clamp(min=0)
    widest = (distances / (-2 * distances.detach().mean((1, 2), keepdim=True) - 1e-12)).exp()
    kernel = (widest + widest**2 + (widest**2) ** 2) / 3
    averaging = F.normalize(members, p=1, dim=2)
    return mean_pair_distance(averaging @ kernel @ averaging.mT, members)


def dann(setup: Setup) -> Objective:
    """Ganin and Lempitsky 2015: a critic learns the domain, and the features learn to fool it."""
    init, width = Initialiser(setup.seeds, stream=1), setup.model.weight.shape[2]
    group_domain, domains = setup.tensor(setup.index.group_domain), len(setup.index.domain_sizes)
    drawn = [
        init(outputs, columns, fan_in=inputs)
        for inputs, outputs in ((width, CRITIC_WIDTH), (CRITIC_WIDTH, domains))
        for columns in (inputs, 1)  # a layer's weights, then its bias
    ]
    critic = [setup.tensor(weight.detach()).requires_grad_() for weight in drawn]
    inner, inner_bias, outer, outer_bias = critic

    def loss(features: Tensor, logits: Tensor, batch: Batch, done: float) -> Tensor:
        constant = features.detach()
        reversed_features = constant - setup.penalty * ramp(done) * (features - constant)
        hidden = affine(inner, inner_bias, reversed_features).relu()
        guesses = affine(outer, outer_bias, hidden.mT).log_softmax(1)
        critic_losses = -guesses.gather(1, group_domain[batch.groups][:, None])[:, 0]
        return (example_losses(logits, batch) + critic_losses).mean(1)

    return Objective(loss, state=critic)


def fish(setup: Setup) -> Objective:
    """Shi et al. 2021: after a few single-domain steps, keep only a share of the way travelled."""
    weights = [weight.detach() for weight in setup.model.parameters()]
    origins = [weight.clone() for weight in weights]

    def after_step(step: int, steps: int) -> None:
        if step % FISH_INNER_STEPS == 0 or step == steps:
            share = 1 + ramp(step / steps, FISH_WARM_UP) * (setup.penalty / FISH_INNER_STEPS - 1)
            for weight, origin in zip(weights, origins, strict=True):
                weight.copy_(origin.lerp_(weight, share))

    return Objective(after_step=after_step, state=origins)


OBJECTIVES = {
    one.__name__: one
    for one in (cross_entropy, group_dro, logit_adjustment, irm, coral, mmd, dann, fish)
}
