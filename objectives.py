"""Training objectives, each for a whole stack: a loss has one value per run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from methods import GroupIndex, Sampler
from models import Initialiser, Stack, affine

WARM_UP, FISH_WARM_UP = 0.1, 0.5  # fractions of the run over which a penalty phases in
FISH_INNER_STEPS, CRITIC_WIDTH = 5, 64
WORTH_HALVING = 2**18  # feature values in a batch; below this, the extra calls cost more than they save
OPPOSITE = torch.tensor([[-1.0], [1.0]])


class Batch(NamedTuple):
    x: Any
    labels: Tensor  # (runs, members, examples); a mixed example has two members
    weights: Tensor  # the same shape: each member's share of the label
    groups: Tensor | None = None  # (runs, examples), for the baselines
    feature_weights: Tensor | None = None  # (runs, examples, members), when features are mixed rather than inputs


Loss = Callable[[Tensor, Tensor, Batch, float], Tensor]  # features, logits, batch, fraction of the run done


@dataclass
class Objective:
    loss: Loss | None = None  # None is cross-entropy
    after_step: Callable[[int, int], None] | None = None  # the step just taken, and the run's length
    state: dict[str, Tensor] = field(default_factory=dict)  # saved on resuming; trained where it needs a gradient

    def backward(self, model: Stack, batch: Batch, done: float) -> None:
        features = model.features(batch.x)
        if batch.feature_weights is not None:
            features = (features.unflatten(1, (-1, 2)) * batch.feature_weights[..., None]).sum(2)
        if self.loss:
            self.loss(features, model.logits(features), batch, done).sum().backward()
            return
        # Cross-entropy's gradient is softmax minus label. Written out, a linear model needs no autograd at all.
        x, weight, bias, signs = features.detach(), model.weight.detach(), model.bias.detach(), None
        if weight.shape[1] == 2 and x.is_cpu and x.numel() >= WORTH_HALVING:
            # Two classes are one logistic unit on the difference of their weights, which halves each product.
            weight, signs = weight.diff(dim=1), OPPOSITE
            error = affine(weight, bias.diff(dim=1), x).sigmoid_().sub_((batch.labels * batch.weights).sum(1, keepdim=True))
        else:
            error = affine(weight, bias, x).softmax(1).scatter_add_(1, batch.labels, -batch.weights)
        error *= 1 / error.shape[2]
        for parameter, gradient in (model.weight, torch.bmm(error, x)), (model.bias, error.sum(2, keepdim=True)):
            parameter.grad = gradient if signs is None else gradient * signs
        if features.requires_grad:
            features.backward(torch.bmm(error.mT, weight))


@dataclass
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

    return Objective(loss, state={"log_weights": log_weights})


def logit_adjustment(setup: Setup) -> Objective:
    """Menon et al. 2021: training adds the log prior to the logits, so prediction is free of it."""
    index, by_group = setup.index, setup.samplers[0].method.adjust == "group"
    context = index.group_domain * by_group
    counts = np.ones((len(setup.seeds), context.max() + 1, len(index.class_sizes)), np.float32)  # add-one smoothing
    for run, sampler in enumerate(setup.samplers):
        np.add.at(counts[run], (context, index.group_class), sampler.shares * index.rows)
    log_prior, contexts = setup.tensor(counts).log(), setup.tensor(context)
    runs = setup.tensor(np.arange(len(counts))[:, None])

    def loss(_: Tensor, logits: Tensor, batch: Batch, __: float) -> Tensor:
        return example_losses(logits + log_prior[runs, contexts[batch.groups]].mT, batch).mean(1)

    return Objective(loss)


def penalised(penalty: Callable[[Tensor, Tensor, Batch, Tensor], Tensor]) -> Callable[[Setup], Objective]:
    """Cross-entropy plus a penalty that gets `members`: (runs, domains, examples), 1 where an example belongs."""

    def build(setup: Setup) -> Objective:
        group_domain, domains = setup.tensor(setup.index.group_domain), len(setup.index.domain_sizes)

        def loss(features: Tensor, logits: Tensor, batch: Batch, done: float) -> Tensor:
            domain = group_domain[batch.groups]
            if domains > domain.shape[1]:  # renumber each by its first example, to keep `members` small
                domain = (domain[:, :, None] == domain[:, None]).byte().argmax(2)
            slots = torch.arange(min(domains, domain.shape[1]), device=domain.device)
            members = (domain[:, None] == slots[:, None]).float()
            weight = setup.penalty * ramp(done)
            return example_losses(logits, batch).mean(1) + weight * penalty(features, logits, batch, members)

        return Objective(loss)

    return build


def irm_penalty(_: Tensor, logits: Tensor, batch: Batch, members: Tensor) -> Tensor:
    """Arjovsky et al. 2019: per domain, the squared slope of the risk in a factor on the logits, estimated without bias."""
    slopes = (logits.softmax(1) * logits).sum(1) - (logits.gather(1, batch.labels) * batch.weights).sum(1)
    sums, squares = (members @ torch.stack([slopes, slopes**2], dim=2)).unbind(2)
    sizes = members.sum(2)
    return ((sums**2 - squares) * (sizes > 1) / (sizes * (sizes - 1)).clamp(min=1)).sum(1) / (sizes > 1).sum(1).clamp(min=1)


def mean_pair_distance(products: Tensor, members: Tensor) -> Tensor:
    """The mean squared distance between domains of two or more examples, from their inner products."""
    usable = (members.sum(2) > 1).float()
    products, count = products * usable[:, None] * usable[..., None], usable.sum(1)
    return 2 * (count * products.diagonal(dim1=1, dim2=2).sum(1) - products.sum((1, 2))) / (count * (count - 1)).clamp(min=1)


def coral_penalty(features: Tensor, _: Tensor, __: Batch, members: Tensor) -> Tensor:
    """Sun and Saenko 2016: mean squared differences of feature means and covariances, through Gram matrices."""
    sizes, width = members.sum(2, keepdim=True), features.shape[2]
    means = members @ features / sizes.clamp(min=1)
    centred, unbiased = features - members.mT @ means, members / (sizes - 1).clamp(min=1)
    covariances = unbiased @ (centred @ centred.mT) ** 2 @ unbiased.mT
    return mean_pair_distance(means @ means.mT / width + covariances / width**2, members)


def mmd_penalty(features: Tensor, _: Tensor, __: Batch, members: Tensor) -> Tensor:
    """Li et al. 2018: squared MMD under Gaussian kernels of 1/2, 1 and 2 times the batch's mean squared distance."""
    gram = features @ features.mT
    norms = gram.diagonal(dim1=1, dim2=2)
    distances = (norms[:, None] + norms[..., None] - 2 * gram).clamp(min=0)
    widest = (distances / (-2 * distances.detach().mean((1, 2), keepdim=True) - 1e-12)).exp()
    kernel, averaging = (widest + widest**2 + (widest**2) ** 2) / 3, F.normalize(members, p=1, dim=2)
    return mean_pair_distance(averaging @ kernel @ averaging.mT, members)


def dann(setup: Setup) -> Objective:
    """Ganin and Lempitsky 2015: a critic learns the domain, and the features get its gradient reversed."""
    init, width, domains = Initialiser(setup.seeds, stream=1), setup.model.weight.shape[2], len(setup.index.domain_sizes)
    shapes = {
        "inner": (CRITIC_WIDTH, width, width),
        "inner_bias": (CRITIC_WIDTH, 1, width),
        "outer": (domains, CRITIC_WIDTH, CRITIC_WIDTH),
        "outer_bias": (domains, 1, CRITIC_WIDTH),
    }
    critic = {name: setup.tensor(init(*shape, fan_in=fan).detach()).requires_grad_() for name, (*shape, fan) in shapes.items()}
    group_domain = setup.tensor(setup.index.group_domain)

    def loss(features: Tensor, logits: Tensor, batch: Batch, done: float) -> Tensor:
        reversed_features = features.detach() - setup.penalty * ramp(done) * (features - features.detach())
        hidden = affine(critic["inner"], critic["inner_bias"], reversed_features).relu()
        guesses = affine(critic["outer"], critic["outer_bias"], hidden.mT).log_softmax(1)
        return (example_losses(logits, batch) - guesses.gather(1, group_domain[batch.groups][:, None])[:, 0]).mean(1)

    return Objective(loss, state=critic)


def fish(setup: Setup) -> Objective:
    """Shi et al. 2021: after a few single-domain steps, keep only a share of the way travelled."""
    weights = {name: weight.detach() for name, weight in setup.model.named_parameters()}
    origin = {name: weight.clone() for name, weight in weights.items()}

    def after_step(step: int, steps: int) -> None:
        if step % FISH_INNER_STEPS == 0 or step == steps:
            share = 1 + ramp(step / steps, FISH_WARM_UP) * (setup.penalty / FISH_INNER_STEPS - 1)
            for name, weight in weights.items():
                weight.copy_(origin[name].lerp_(weight, share))

    return Objective(after_step=after_step, state=origin)


OBJECTIVES: dict[str, Callable[[Setup], Objective]] = {
    "cross_entropy": lambda _: Objective(),
    "group_dro": group_dro,
    "logit_adjustment": logit_adjustment,
    "irm": penalised(irm_penalty),
    "coral": penalised(coral_penalty),
    "mmd": penalised(mmd_penalty),
    "dann": dann,
    "fish": fish,
}
