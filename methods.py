"""The method table, the pair sampler and the mixing rules.

Needs only numpy and imports no sibling, so it can be copied into another project.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Array = np.ndarray

# How a partner's class and domain relate to its anchor's.
CRITERIA = {
    "same_class": ("same", "any"),
    "diff_class": ("diff", "any"),
    "same_domain": ("any", "same"),
    "diff_domain": ("any", "diff"),
    "same_class_diff_domain": ("same", "diff"),
    "diff_class_same_domain": ("diff", "same"),
    "diff_class_diff_domain": ("diff", "diff"),
    "same_class_same_domain": ("same", "same"),
    "any": ("any", "any"),
}
RESAMPLING = ("class", "domain", "group", "recent", "test")
MIXES = ("mixup", "cutmix", "manifold")
WEIGHTS, ANCHORS, PARTNERS, LAMBDAS, COINS, KEPT, BOXES, SLOTS, SUBSET, AUGMENT = range(10)  # a seed's streams


@dataclass(frozen=True)
class Method:
    """One way to train. A field is None where it does not apply."""

    resample: str | None = None  # how anchors are drawn; None is as the data lies
    criterion: str | None = None  # how partners are drawn; None is no partner
    mix: str | None = None  # None keeps a pair unmixed
    objective: str = "cross_entropy"  # a key of objectives.OBJECTIVES
    alpha: float | None = None  # lambda is Beta(alpha, alpha)
    otherwise: str | None = None  # the criterion of a batch that loses the p_sel coin toss
    p_sel: float | None = None
    penalty: float | None = None
    adjust: str | None = None  # whose prior a logit adjustment removes: "class" or "group"
    correction: str | None = None  # applied to the chosen checkpoint; a key of corrections.CORRECTIONS
    batch_domains: str | None = None  # "few" or "one": for objectives that compare domains
    aligns_features: bool = False
    subsample: bool = False
    selective: bool = False  # the user chooses the criterion
    name: str = ""


_MIXED = Method(mix="mixup", alpha=2.0)
_ACROSS_DOMAINS = Method(resample="domain", penalty=1.0, batch_domains="few")
_ROWS = {
    "erm": Method(),
    "resampling": Method(resample="group"),
    "mixup": replace(_MIXED, criterion="any"),
    "selective_mixup": replace(_MIXED, criterion="diff_class_same_domain", selective=True),
    "selective_sampling": Method(criterion="diff_class_same_domain", selective=True),
    "lisa": replace(_MIXED, criterion="same_class_diff_domain", otherwise="diff_class_same_domain", p_sel=0.5),
    "group_dro": Method(resample="group", objective="group_dro", penalty=0.01),
    "irm": replace(_ACROSS_DOMAINS, objective="irm"),
    "coral": replace(_ACROSS_DOMAINS, objective="coral", aligns_features=True),
    "mmd": replace(_ACROSS_DOMAINS, objective="mmd", aligns_features=True),
    "dann": replace(_ACROSS_DOMAINS, objective="dann", aligns_features=True),
    "fish": replace(_ACROSS_DOMAINS, objective="fish", batch_domains="one"),
    "domain_mix": replace(_MIXED, resample="domain", criterion="diff_domain"),
    "subsampling": Method(subsample=True),
    "logit_adjustment": Method(objective="logit_adjustment", adjust="group"),
    "dfr": Method(correction="refit"),
    "recent_prior": Method(correction="recent"),
    "label_shift": Method(correction="em"),
}
METHODS = {name: replace(row, name=name) for name, row in _ROWS.items()}


def method(name: str, **fields: Any) -> Method:
    """A row of the table with some fields changed."""
    return replace(METHODS[name], **fields)


def seen_beyond_training(row: Method) -> str:
    """What a method learns from besides its training rows, if anything."""
    if row.resample == "test":
        return "test labels"
    return {"refit": "validation labels", "em": "validation labels and test inputs"}.get(row.correction or "", "")


def starts(sizes: Array) -> Array:
    return np.cumsum(sizes) - sizes


def bin_finder(edges: Array) -> Callable[[Array], Array]:
    """searchsorted(edges, u, "right") for u in [0, 1). A guide table answers most draws in O(1)."""
    cells = 1 << (16 * len(edges)).bit_length()
    guide = np.searchsorted(edges, np.arange(cells) / cells, "right")
    padded = np.append(edges, np.inf)

    def find(u: Array) -> Array:
        bins = guide[(u * cells).astype(np.intp)]
        unresolved = padded[bins] <= u
        bins[unresolved] = np.searchsorted(edges, u[unresolved], "right")
        return bins

    return find


class GroupIndex:
    """Training rows arranged by group, a (class, domain) cell. Takes O(rows + groups) memory.

    Only non-empty groups exist. They are numbered by class, then domain.
    """

    def __init__(self, labels: Array, domains: Array) -> None:
        self.labels, self.domains, self.rows = labels, domains, len(labels)
        width = int(domains.max()) + 1
        cells, group, self.sizes = np.unique(labels.astype(np.int64) * width + domains, return_inverse=True, return_counts=True)
        self.group = group.astype(np.min_scalar_type(len(cells)))  # small, so that it stays in cache
        self.group_class, self.group_domain = np.divmod(cells, width)
        self.domain_order = np.argsort(self.group_domain, kind="stable")
        self.by_class = np.argsort(self.group, kind="stable").astype(np.int32)
        self.by_domain = self.by_class[np.argsort(domains[self.by_class], kind="stable")]
        self.start_by_class = starts(self.sizes)
        self.start_by_domain = starts(self.sizes[self.domain_order])[np.argsort(self.domain_order)]
        self.class_sizes, self.domain_sizes = np.bincount(labels), np.bincount(domains)
        self._partner_rules: dict[str, Callable[[Array, Array], Array]] = {}

    def eligible_total(self, values: Array, criterion: str) -> Array:
        """For each group, the sum of `values` over the groups it may pair with (inclusion-exclusion)."""
        totals = {
            ("any", "any"): np.full_like(values, values.sum()),
            ("same", "any"): np.bincount(self.group_class, values)[self.group_class],
            ("any", "same"): np.bincount(self.group_domain, values)[self.group_domain],
            ("same", "same"): values,
        }
        terms = {"any": {"any": 1}, "same": {"same": 1}, "diff": {"any": 1, "same": -1}}
        by_class, by_domain = (terms[relation].items() for relation in CRITERIA[criterion])
        return np.sum([a * b * totals[c, d] for c, a in by_class for d, b in by_domain], axis=0)

    def partners(self, anchors: Array, u: Array, criterion: str) -> Array:
        """For each anchor, the eligible row at quantile u. An anchor with none is its own partner."""
        if criterion not in self._partner_rules:
            self._partner_rules[criterion] = self._partner_rule(criterion)
        return self._partner_rules[criterion](anchors, u)

    def _partner_rule(self, criterion: str) -> Callable[[Array, Array], Array]:
        # In a suitable order of the rows, the eligible ones are a span with at most one hole.
        class_start = starts(self.class_sizes)[self.group_class]
        class_size = self.class_sizes[self.group_class]
        domain_start = starts(self.domain_sizes)[self.group_domain]
        earlier_in_domain = self.start_by_domain - domain_start
        zero = np.zeros_like(self.sizes)
        order, start, hole_start, hole_size = {
            "any": (self.by_class, zero, None, zero),
            "same_class": (self.by_class, class_start, None, zero),
            "same_domain": (self.by_domain, domain_start, None, zero),
            "same_class_same_domain": (self.by_class, self.start_by_class, None, zero),
            "diff_class": (self.by_class, zero, class_start, class_size),
            "diff_domain": (self.by_domain, zero, domain_start, self.domain_sizes[self.group_domain]),
            "same_class_diff_domain": (self.by_class, class_start, self.start_by_class, self.sizes),
            "diff_class_same_domain": (self.by_domain, domain_start, self.start_by_domain, self.sizes),
            # These positions count only the rows outside the anchor's domain; `rule` puts the others back.
            "diff_class_diff_domain": (self.by_class, zero, class_start - earlier_in_domain, class_size - self.sizes),
        }[criterion]
        eligible = self.eligible_total(self.sizes, criterion).astype(float)
        some_have_none = not eligible.all()
        skips_domain = CRITERIA[criterion] == ("diff", "diff")
        if skips_domain:
            band, scale = self.group_domain * (self.rows + 1), len(self.domain_sizes) * (self.rows + 1)
            groups_passed = bin_finder((band + self.start_by_class - earlier_in_domain)[self.domain_order] / scale)
            rows_passed = np.append(0, np.cumsum(self.sizes[self.domain_order]))

        def rule(anchors: Array, u: Array) -> Array:
            group = self.group.take(anchors).astype(np.intp)
            position = (u * eligible[group]).astype(np.intp) + start[group]
            if hole_start is not None:
                position += (position >= hole_start[group]) * hole_size[group]
            if skips_domain:
                position += rows_passed[groups_passed((band[group] + position) / scale)] - domain_start[group]
            found = order.take(position, mode="clip")
            return np.where(eligible[group] > 0, found, anchors) if some_have_none else found

        return rule

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_partner_rules": {}}  # closures do not pickle; workers rebuild them


class Chance:
    """One seed's random numbers for one block of steps. Methods share it, so their differences are paired."""

    def __init__(self, seed: int, block: int, steps: int, batch_size: int) -> None:
        self.seed, self.block, self.shape = seed, block, (steps, batch_size)
        self._drawn: dict[Any, Array] = {}

    def once(self, key: Any, draw: Callable[[], Array]) -> Array:
        if key not in self._drawn:
            self._drawn[key] = draw()
        return self._drawn[key]

    def generator(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, self.block])

    def uniform(self, stream: int, *trailing: int) -> Array:
        return self.once(stream, lambda: self.generator(stream).random(self.shape + trailing))

    def lambdas(self, alpha: float) -> Array:
        return self.once((LAMBDAS, alpha), lambda: self.generator(LAMBDAS).beta(alpha, alpha, self.shape))

    @cached_property
    def kept_half(self) -> Array:
        """Flat positions of a random half of each step's anchors and partners, laid side by side."""
        steps, size = self.shape
        chosen = np.argpartition(self.generator(KEPT).random((steps, 2 * size)), size - 1, axis=1)[:, :size]
        return chosen + 2 * size * np.arange(steps)[:, None]


class Sampler:
    """Draws one method's batches, and knows their exact distribution.

    `class_shares` is the aim of `resample="recent"` or `"test"`.
    """

    def __init__(self, index: GroupIndex, row: Method, class_shares: Array | None = None) -> None:
        self.index, self.method = index, row
        if row.resample == "group" or row.subsample:
            weights = np.ones(len(index.sizes))
        elif row.resample == "domain":
            weights = index.sizes / index.domain_sizes[index.group_domain]
        elif row.resample:
            weights = index.sizes / index.class_sizes[index.group_class]
            if row.resample != "class":
                if class_shares is None:
                    raise ValueError(f"resample={row.resample!r} needs class_shares")
                weights = weights * class_shares[index.group_class]
        else:
            weights = index.sizes.astype(float)
        self.anchor_shares = weights / weights.sum()
        chances = {row.criterion: 1.0} if row.p_sel is None else {row.criterion: row.p_sel, row.otherwise: 1 - row.p_sel}
        self.criteria = {name: chance for name, chance in chances.items() if name and chance > 0}
        self._subsets: dict[int, Array] = {}

    @cached_property
    def no_partner(self) -> Array:
        """For each group, the chance that an anchor from it finds no partner."""
        alone = np.zeros(len(self.index.sizes))
        for criterion, chance in self.criteria.items():
            alone += chance * (self.index.eligible_total(self.index.sizes, criterion) == 0)
        return alone

    @property
    def unpaired_share(self) -> float:
        return float(self.anchor_shares @ self.no_partner)

    @property
    def partner_shares(self) -> Array:
        index, shares = self.index, self.anchor_shares * self.no_partner
        for criterion, chance in self.criteria.items():
            eligible = index.eligible_total(index.sizes, criterion)
            pull = np.where(eligible > 0, self.anchor_shares / np.maximum(eligible, 1), 0)
            shares += chance * index.sizes * index.eligible_total(pull, criterion).clip(0)  # eligibility is mutual
        return shares

    @cached_property
    def shares(self) -> Array:
        """The exact share of each group in what the method trains on: anchors and partners averaged."""
        return (self.anchor_shares + self.partner_shares) / 2 if self.criteria else self.anchor_shares

    @property
    def class_shares(self) -> Array:
        return np.bincount(self.index.group_class, self.shares)

    def draw(self, chance: Chance) -> Array:
        """Row numbers, (members, steps, batch). A mixed method has two members, any other has one."""
        if self.method.mix:
            return np.stack(self.pairs(chance))
        if self.criteria:
            return np.concatenate(self.pairs(chance), axis=1).take(chance.kept_half)[None]
        return self.anchors(chance)[None]

    def pairs(self, chance: Chance) -> tuple[Array, Array]:
        anchors = self.anchors(chance)
        found = [
            chance.once(
                (PARTNERS, self._anchor_key, name),
                lambda name=name: self.index.partners(anchors, chance.uniform(PARTNERS), name),  # type: ignore[misc]
            )
            for name in self.criteria
        ]
        if len(found) == 1:
            return anchors, found[0]
        return anchors, np.where(chance.uniform(COINS)[:, :1] < self.method.p_sel, found[0], found[1])

    @property
    def _anchor_key(self) -> tuple[Any, ...]:
        return ANCHORS, self.method.resample, self.method.subsample, self.method.batch_domains

    def anchors(self, chance: Chance) -> Array:
        return chance.once(self._anchor_key, lambda: self._draw_anchors(chance))

    def _draw_anchors(self, chance: Chance) -> Array:
        index, u = self.index, chance.uniform(ANCHORS)
        if self.method.subsample:
            subset = self._subset(chance.seed)
            return subset[(u * len(subset)).astype(np.intp)]
        if not self.method.resample and not self.method.batch_domains:
            return (u * index.rows).astype(np.intp)
        if self.method.batch_domains:
            u = self._confine_to_domains(u, chance)
        low, width, start, size = self._intervals
        found = self._find_interval(u)
        within = np.minimum((u - low[found]) / width[found], 1 - 1e-12)
        return index.by_domain.take(start[found] + (within * size[found]).astype(np.intp))

    @cached_property
    def _intervals(self) -> tuple[Array, Array, Array, Array]:
        """[0, 1) cut into an interval per drawable group, domain by domain, with each group's rows."""
        index = self.index
        order = index.domain_order[self.anchor_shares[index.domain_order] > 0]
        width = self.anchor_shares[order]
        return starts(width), width, index.start_by_domain[order], index.sizes[order]

    @cached_property
    def _find_interval(self) -> Callable[[Array], Array]:
        return bin_finder(self._intervals[0][1:])

    def _confine_to_domains(self, u: Array, chance: Chance) -> Array:
        """Give each stretch of a batch one domain, so that per-domain statistics have rows to work with."""
        mass = np.bincount(self.index.group_domain, self.anchor_shares)
        mass, size = mass[mass > 0], u.shape[1]
        if self.method.batch_domains == "few" and 4 * len(mass) <= size:
            return u
        slots = 1 if self.method.batch_domains == "one" else max(2, size // 8)
        low = starts(mass)
        domain = np.searchsorted(low[1:], chance.uniform(SLOTS)[:, :slots], "right")[:, np.arange(size) * slots // size]
        return np.minimum(low[domain] + u * mass[domain], 1 - 1e-12)

    def _subset(self, seed: int) -> Array:
        """Every group cut at random to the size of the smallest."""
        if seed not in self._subsets:
            index = self.index
            shuffled = np.random.default_rng([seed, SUBSET]).permutation(index.rows)
            grouped = shuffled[np.argsort(index.group[shuffled], kind="stable")]
            self._subsets[seed] = grouped[index.start_by_class[:, None] + np.arange(index.sizes.min())].ravel()
        return self._subsets[seed]


def mixup(first: Any, second: Any, lam: Any) -> Any:
    """`lam` of the first and the rest of the second, for arrays or tensors. A 0/1 mask gives CutMix."""
    return lam * first + (1 - lam) * second


def cutmix_masks(lam: Array, corners: Array, height: int, width: int) -> Array:
    """Masks (..., height, width): False in a box of area about 1 - lam, which `corners` (..., 2) places inside."""
    inside = []
    for axis, length in enumerate((height, width)):
        side = np.rint(np.sqrt(1 - lam) * length)[..., None]
        offset = np.arange(length) - np.floor(corners[..., axis, None] * (length - side + 1))
        inside.append((offset >= 0) & (offset < side))
    return ~(inside[0][..., :, None] & inside[1][..., None, :])


class SelectiveBatches:
    """A `batch_sampler` for any PyTorch DataLoader. Each pass is a fresh epoch.

    Keywords set fields of the method, such as `criterion` and `resample`. For a mixed method a batch
    holds its anchors, then their partners; `mix` folds the two halves together.
    """

    def __init__(
        self, labels: ArrayLike, domains: ArrayLike, name: str, batch_size: int = 64, seed: int = 0, **fields: Any
    ) -> None:
        row = method(name, **fields)
        if row.objective != "cross_entropy" or row.correction or row.mix not in (None, "mixup"):
            raise ValueError(f"{name} with these fields is more than a way to sample and mix; use train.py")
        codes = [np.unique(np.asarray(values), return_inverse=True)[1] for values in (labels, domains)]
        self.sampler = Sampler(GroupIndex(*codes), row)
        if self.sampler.unpaired_share > 1 - 1e-9:
            raise ValueError(f"no example has a {row.criterion} partner")
        self.batch_size, self.seed, self.epoch = batch_size, seed, 0
        self.lambdas = np.random.default_rng([seed, LAMBDAS])

    def __len__(self) -> int:
        return -(-self.sampler.index.rows // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        self.epoch += 1
        rows = self.sampler.draw(Chance(self.seed, self.epoch, len(self), self.batch_size))
        return (batch.tolist() for batch in np.concatenate(list(rows), axis=1))

    def mix(self, *tensors: Any) -> tuple[Any, ...]:
        """Mix float tensors (inputs, one-hot labels) with one lambda per pair. Unmixed methods change nothing."""
        alpha, size = self.sampler.method.alpha, self.batch_size
        if alpha is None:
            return tensors
        lam = self.lambdas.beta(alpha, alpha, size)
        return tuple(mixup(t[:size], t[size:], t.new_tensor(lam).view(-1, *[1] * (t.ndim - 1))) for t in tensors)
