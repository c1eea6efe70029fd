"""The ways to sample and mix: pairing functions, the table of methods, and the sampler.

Every example has a class and a domain, and a *group* is a (class, domain) cell. A method draws an
*anchor*, may draw a *partner* for it with a pairing function, and either mixes the two or keeps
them apart. This file needs only numpy, so it can be copied into another project.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Array = np.ndarray

# --- Pairing functions ---------------------------------------------------------------------------


class Group(NamedTuple):
    """Groups as a pairing function sees them.

    Each field is an array, so combine tests with & and |.
    Classes and domains are numbered from 0 in the natural order of their names.
    """

    label: Any
    domain: Any
    label_name: Any
    domain_name: Any


Draw = Callable[[Array, Array], Array]  # anchors' rows and a uniform number each -> partners' rows


class Criterion(NamedTuple):
    function: Callable[..., Any]
    on_groups: bool


CRITERIA: dict[str, Criterion] = {}


def pairs_groups(function: Callable[[Group, Group], Any]) -> Callable[[Group, Group], Any]:
    """Makes a --criterion of a test on two groups. A partner is uniform over the rows that pass."""
    CRITERIA[function.__name__.rstrip("_")] = Criterion(function, on_groups=True)
    return function


def pairs_rows(function: Callable[[GroupIndex], Draw]) -> Callable[[GroupIndex], Draw]:
    """Makes a --criterion of a function that studies the training rows once and returns a Draw."""
    CRITERIA[function.__name__] = Criterion(function, on_groups=False)
    return function


@pairs_groups
def same_class(anchor: Group, partner: Group) -> Any:
    return partner.label == anchor.label


@pairs_groups
def diff_class(anchor: Group, partner: Group) -> Any:
    return partner.label != anchor.label


@pairs_groups
def same_domain(anchor: Group, partner: Group) -> Any:
    return partner.domain == anchor.domain


@pairs_groups
def diff_domain(anchor: Group, partner: Group) -> Any:
    return partner.domain != anchor.domain


@pairs_groups
def same_class_diff_domain(anchor: Group, partner: Group) -> Any:
    return (partner.label == anchor.label) & (partner.domain != anchor.domain)


@pairs_groups
def diff_class_same_domain(anchor: Group, partner: Group) -> Any:
    return (partner.label != anchor.label) & (partner.domain == anchor.domain)


@pairs_groups
def diff_class_diff_domain(anchor: Group, partner: Group) -> Any:
    return (partner.label != anchor.label) & (partner.domain != anchor.domain)


@pairs_groups
def same_class_same_domain(anchor: Group, partner: Group) -> Any:
    return (partner.label == anchor.label) & (partner.domain == anchor.domain)


@pairs_groups
def any_(anchor: Group, partner: Group) -> Any:
    return True


STUDY_CRITERIA = [
    "same_class",
    "diff_class",
    "same_domain",
    "diff_domain",
    "same_class_diff_domain",
    "diff_class_same_domain",
    "diff_class_diff_domain",
    "same_class_same_domain",
]

# --- Mixing --------------------------------------------------------------------------------------

MIXES = ("mixup", "cutmix", "manifold")


def mixup(first: Any, second: Any, lam: Any) -> Any:
    """`lam` of the first and the rest of the second. With a 0/1 mask for `lam` this is CutMix."""
    return lam * first + (1 - lam) * second


def cutmix_masks(lam: Array, corners: Array, height: int, width: int) -> Array:
    """Masks (..., height, width), False in a box whose share of the area is about 1 - lam.

    `corners` (..., 2) holds uniform numbers that place each box wholly inside the image.
    """
    inside = []
    for axis, length in enumerate((height, width)):
        side = np.rint(np.sqrt(1 - lam) * length)[..., None]
        start = np.floor(corners[..., axis, None] * (length - side + 1))
        offset = np.arange(length) - start
        inside.append((offset >= 0) & (offset < side))
    return ~(inside[0][..., :, None] & inside[1][..., None, :])


# --- The table of methods ------------------------------------------------------------------------

RESAMPLING = ("class", "domain", "group", "recent", "test")


@dataclass(frozen=True)
class Method:
    """One way to train. A field is None where it does not apply."""

    resample: str | None = None  # how anchors are drawn; None is as the data lies
    criterion: str | None = None  # how partners are drawn; None is no partner
    mix: str | None = None  # None keeps a pair unmixed
    objective: str = "cross_entropy"  # a key of LOSSES, or of training.objectives.OBJECTIVES
    alpha: float | None = None  # lambda is Beta(alpha, alpha)
    otherwise: str | None = None  # the criterion of a batch that loses the p_sel coin toss
    p_sel: float | None = None
    penalty: float | None = None
    adjust: str | None = None  # whose prior a logit adjustment removes: "class" or "group"
    correction: str | None = None  # of the chosen checkpoint; see training.corrections
    batch_domains: str | None = None  # "few" or "one", for objectives that compare domains
    aligns_features: bool = False
    subsample: bool = False
    selective: bool = False  # the user chooses the criterion
    name: str = ""


_MIXED = Method(mix="mixup", alpha=2.0)
_ACROSS_DOMAINS = Method(resample="domain", penalty=1.0, batch_domains="few")
_TABLE = {
    "erm": Method(),
    "resampling": Method(resample="group"),
    "mixup": replace(_MIXED, criterion="any"),
    "selective_mixup": replace(_MIXED, criterion="diff_class_same_domain", selective=True),
    "selective_sampling": Method(criterion="diff_class_same_domain", selective=True),
    "lisa": replace(
        _MIXED, criterion="same_class_diff_domain", otherwise="diff_class_same_domain", p_sel=0.5
    ),
    "group_dro": Method(resample="group", objective="group_dro", penalty=0.01),
    "irm": replace(_ACROSS_DOMAINS, objective="irm"),
    "coral": replace(_ACROSS_DOMAINS, objective="coral", aligns_features=True),
    "mmd": replace(_ACROSS_DOMAINS, objective="mmd", aligns_features=True),
    "dann": replace(_ACROSS_DOMAINS, objective="dann", aligns_features=True),
    "fish": replace(_ACROSS_DOMAINS, objective="fish", batch_domains="one"),
    "domain_mix": replace(_MIXED, resample="domain", criterion="diff_domain"),
    "subsampling": Method(subsample=True),
    "logit_adjustment": Method(objective="logit_adjustment", adjust="group"),
    "threshold": Method(correction="offsets"),
    "dfr": Method(correction="refit"),
    "recent_prior": Method(correction="recent"),
    "label_shift": Method(correction="em"),
}
METHODS = {name: replace(method, name=name) for name, method in _TABLE.items()}
LOSSES: dict[str, Callable[[Any, Any], Any]] = {}


def loss(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Gives a loss its row in the table, which makes it a --method and a --loss.

    It takes tensors of logits (examples, classes) and labels (examples), and returns each
    example's loss. A mixed example's loss is the mix of its losses for the two labels.
    """
    name = function.__name__
    LOSSES[name], METHODS[name] = function, Method(objective=name, name=name)
    return function


def variant(name: str, **fields: Any) -> Method:
    """A row of the table with some fields changed."""
    return replace(METHODS[name], **fields)


STUDY = [
    variant("erm"),
    variant("mixup"),
    *(variant("resampling", resample=by) for by in ("class", "domain", "group")),
    *(variant("selective_sampling", criterion=name) for name in STUDY_CRITERIA),
    *(variant("selective_mixup", criterion=name) for name in STUDY_CRITERIA),
    variant("lisa"),
    variant("mixup", resample="class"),
    variant("selective_mixup", resample="class", criterion="same_class"),
    variant("selective_sampling", resample="class", criterion="any"),
    variant("mixup", resample="group"),
    variant("selective_mixup", resample="group", criterion="same_class_same_domain"),
    variant("lisa", resample="group"),
    variant("resampling", resample="test"),
]
FORECASTING = [variant("resampling", resample="recent"), variant("recent_prior")]
CHEAP = [
    *(variant("logit_adjustment", adjust=by) for by in ("class", "group")),
    *map(variant, ("subsampling", "threshold", "dfr", "label_shift")),
    *FORECASTING,
]
BASELINES = [*map(variant, ("group_dro", "irm", "coral", "mmd", "dann", "fish", "domain_mix"))]
METHOD_SETS = {"all": STUDY + CHEAP, "study": STUDY, "baselines": BASELINES}


def seen_beyond_training(method: Method) -> str | None:
    """What a method learns from besides its training rows."""
    if method.resample == "test":
        return "test labels"
    seen = {
        "offsets": "validation labels",
        "refit": "validation labels",
        "em": "validation labels and test inputs",
    }
    return seen.get(method.correction or "")


def label(method: Method) -> str:
    """A method as tables and figures name it. Values at the table's defaults are left out."""
    usual = METHODS.get(method.name, Method(objective=method.objective))
    words = [method.name]
    if method.selective:
        words.append(str(method.criterion))
    if method.name == "resampling":
        words.append(f"by {method.resample}")
    if method.objective != usual.objective:
        words.append(f"+ loss {method.objective}")
    if method.adjust:
        words.append(f"by {method.adjust}")
    if method.name != "resampling" and method.resample != usual.resample:
        words.append(f"+ resample {method.resample or 'none'}")
    if method.mix != usual.mix:
        words.append(str(method.mix))
    for field in ("alpha", "p_sel", "penalty"):
        if getattr(method, field) != getattr(usual, field):
            words.append(f"{field}={getattr(method, field):g}")
    marks = {"refit": "[fits validation]", "em": "[sees test inputs]"}
    if method.correction in marks:
        words.append(marks[method.correction])
    if method.resample == "test":
        words.append("[oracle]")
    return " ".join(words)


# --- Drawing batches -----------------------------------------------------------------------------

# The independent random streams of one seed.
WEIGHTS, ANCHORS, PARTNERS, LAMBDAS, COINS, KEPT, BOXES, SLOTS, SUBSET, AUGMENT = range(10)


class Streams:
    """One seed's random numbers for a block of steps.

    Methods share them, which pairs their runs.
    """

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
        return self.once(
            (LAMBDAS, alpha), lambda: self.generator(LAMBDAS).beta(alpha, alpha, self.shape)
        )

    @cached_property
    def kept_half(self) -> Array:
        """Flat positions of a random half of each step's anchors and partners, side by side."""
        steps, size = self.shape
        lots = self.generator(KEPT).random((steps, 2 * size))
        chosen = np.argpartition(lots, size - 1, axis=1)[:, :size]
        return chosen + 2 * size * np.arange(steps)[:, None]


class Sampler:
    """Draws one method's batches, and knows the share of each group in them.

    `class_shares` is what `resample="recent"` or `"test"` aims at.
    """

    def __init__(
        self, index: GroupIndex, method: Method, class_shares: Array | None = None
    ) -> None:
        self.index, self.method = index, method
        if method.resample == "group" or method.subsample:
            weights = np.ones(len(index.sizes))
        elif method.resample == "domain":
            weights = index.sizes / index.domain_sizes[index.group_domain]
        elif method.resample == "class":
            weights = index.sizes / index.class_sizes[index.group_class]
        elif method.resample:
            if class_shares is None:
                raise ValueError(f"resample={method.resample!r} needs class_shares")
            within_class = index.sizes / index.class_sizes[index.group_class]
            weights = within_class * class_shares[index.group_class]
        else:
            weights = index.sizes.astype(float)
        self.anchor_shares = weights / weights.sum()

        p_sel = 1.0 if method.p_sel is None else method.p_sel
        chances = {method.criterion: p_sel, method.otherwise: 1 - p_sel}
        self.criteria = {name: chance for name, chance in chances.items() if name and chance > 0}
        self._anchor_key = ANCHORS, method.resample, method.subsample, method.batch_domains
        self._subsets: dict[int, Array] = {}

    def draw(self, streams: Streams) -> Array:
        """Row numbers, (members, steps, batch). A mixed example has two members, any other one."""
        anchors = streams.once(self._anchor_key, lambda: self._anchors(streams))
        if not self.criteria:
            return anchors[None]
        options = [self._partners(anchors, name, streams) for name in self.criteria]
        partners = options[0]
        if len(options) == 2:  # LISA tosses one coin per batch
            partners = np.where(streams.uniform(COINS)[:, :1] < self.method.p_sel, *options)
        if self.method.mix:
            return np.stack([anchors, partners])
        # Selective sampling: both join the batch, then half are dropped to keep its size.
        return np.concatenate([anchors, partners], axis=1).take(streams.kept_half)[None]

    @cached_property
    def shares(self) -> Array:
        """The share of each group in what the method trains on: anchors and partners averaged."""
        if not self.criteria:
            return self.anchor_shares
        return (self.anchor_shares + self.partner_shares) / 2

    @property
    def exact(self) -> bool:
        """If not, the shares are estimated by drawing."""
        return all(CRITERIA[name].on_groups for name in self.criteria)

    @property
    def class_shares(self) -> Array:
        return np.bincount(self.index.group_class, self.shares)

    @property
    def partner_shares(self) -> Array:
        parts = [
            chance * self.index.pairing(name).partner_shares(self.anchor_shares)
            for name, chance in self.criteria.items()
        ]
        return np.sum(parts, axis=0)

    @property
    def unpaired_share(self) -> float:
        """The share of anchors that find no partner, and so stay unmixed."""
        return sum(
            chance * float(self.anchor_shares @ self.index.pairing(name).unpaired)
            for name, chance in self.criteria.items()
        )

    def _partners(self, anchors: Array, criterion: str, streams: Streams) -> Array:
        draw = self.index.pairing(criterion).draw
        key = PARTNERS, self._anchor_key, criterion
        return streams.once(key, lambda: draw(anchors, streams.uniform(PARTNERS)))

    def _anchors(self, streams: Streams) -> Array:
        index, u = self.index, streams.uniform(ANCHORS)
        if self.method.subsample:
            subset = self._subset(streams.seed)
            return subset[(u * len(subset)).astype(np.intp)]
        if self.method.batch_domains:
            u = self._confine_to_domains(u, streams)
        elif not self.method.resample:
            return (u * index.rows).astype(np.intp)
        low, width, start, size = self._intervals
        found = self._find_interval(u)
        within = np.minimum((u - low[found]) / width[found], 1 - 1e-12)
        return index.by_domain.take(start[found] + (within * size[found]).astype(np.intp))

    @cached_property
    def _intervals(self) -> tuple[Array, Array, Array, Array]:
        """[0, 1) cut into an interval per group, domain by domain, and where its rows lie."""
        index = self.index
        order = index.domain_order[self.anchor_shares[index.domain_order] > 0]
        width = self.anchor_shares[order]
        return starts(width), width, index.start_by_domain[order], index.sizes[order]

    @cached_property
    def _find_interval(self) -> Callable[[Array], Array]:
        return bin_finder(self._intervals[0][1:])

    def _confine_to_domains(self, u: Array, streams: Streams) -> Array:
        """Gives each stretch of a batch one domain, so that domains have rows to be compared by."""
        mass = np.bincount(self.index.group_domain, self.anchor_shares)
        mass, size = mass[mass > 0], u.shape[1]
        if self.method.batch_domains == "few" and 4 * len(mass) <= size:
            return u
        stretches = 1 if self.method.batch_domains == "one" else max(2, size // 8)
        low = starts(mass)
        drawn = np.searchsorted(low[1:], streams.uniform(SLOTS)[:, :stretches], "right")
        domain = drawn[:, np.arange(size) * stretches // size]
        return np.minimum(low[domain] + u * mass[domain], 1 - 1e-12)

    def _subset(self, seed: int) -> Array:
        """Every group cut at random to the size of the smallest."""
        if seed not in self._subsets:
            index = self.index
            shuffled = np.random.default_rng([seed, SUBSET]).permutation(index.rows)
            grouped = shuffled[np.argsort(index.group[shuffled], kind="stable")]
            positions = index.start_by_class[:, None] + np.arange(index.sizes.min())
            self._subsets[seed] = grouped[positions].ravel()
        return self._subsets[seed]


# --- In another training loop --------------------------------------------------------------------


class SelectiveBatches:
    """A `batch_sampler` for any PyTorch DataLoader.

    Keywords set fields of the method, such as `criterion`, `resample` and `mix`. For a mixed method
    a batch holds its anchors, then their partners; `mix` folds the two halves together.
    `num_replicas` and `rank` are those of torch.distributed unless you give them.
    """

    def __init__(
        self,
        labels: ArrayLike,
        domains: ArrayLike | None,
        name: str,
        batch_size: int = 64,
        seed: int = 0,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        **fields: Any,
    ) -> None:
        self.method = _sampling_method(name, fields)
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        if (num_replicas, rank) != (None, None) and rank not in range(num_replicas or 0):
            raise ValueError("give num_replicas and rank together, with rank below num_replicas")
        classes, labels = _numbered(labels, "labels")
        if (labels == len(classes)).any():
            raise ValueError("labels has missing values")
        names, domains = _numbered(np.zeros(len(labels)) if domains is None else domains, "domains")
        if len(domains) != len(labels):
            raise ValueError(f"labels has {len(labels)} rows, but domains has {len(domains)}")
        if (domains == len(names)).any():
            names = np.append(names.astype(str), "(missing)")
        self._draws = Sampler(GroupIndex(labels, domains, classes, names), self.method)
        if self._draws.unpaired_share > 1 - 1e-9:
            raise ValueError(f"no example has a {self.method.criterion} partner")

        self.classes = _columns_of_soft_labels(classes)
        self.examples, self.seed, self.epoch = batch_size, seed, 0
        # Accelerate reads this as the length of the lists that are yielded.
        self.batch_size = 2 * batch_size if self.method.mix else batch_size
        self._replicas, self._rank = num_replicas, rank
        self._counts_epochs = True
        self._lambdas = np.random.default_rng([seed, LAMBDAS])

    def set_epoch(self, epoch: int) -> None:
        """As in torch's DistributedSampler. Until it is called, each pass is the next epoch."""
        self.epoch, self._counts_epochs = epoch, False

    @property
    def sampler(self) -> SelectiveBatches:
        """Lightning and Accelerate call `batch_sampler.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        replicas, _ = self._place()
        accelerate = sys.modules.get("accelerate.state")
        if self._replicas is None and accelerate and accelerate.is_initialized():
            replicas = 1  # Accelerate shortens the epoch itself
        return -(-self._draws.index.rows // (self.examples * replicas))

    def __iter__(self) -> Iterator[list[int]]:
        # A generator starts at its first batch, so the spare iterator that a DataLoader with
        # workers makes uses up no epoch.
        replicas, rank = self._place()
        streams = Streams(self.seed, 1 + self.epoch * replicas + rank, len(self), self.examples)
        self._lambdas = streams.generator(LAMBDAS)
        if self._counts_epochs:
            self.epoch += 1
        for batch in np.concatenate(list(self._draws.draw(streams)), axis=1):
            yield batch.tolist()

    def _place(self) -> tuple[int, int]:
        """The number of processes and this one's rank. They may start after this is built."""
        if self._replicas:
            return self._replicas, self._rank or 0
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_world_size(), distributed.get_rank()
        return 1, 0

    def mix(self, *tensors: Any) -> tuple[Any, ...]:
        """Mixes all of a batch's tensors with one lambda per pair. Unmixed methods change nothing.

        Integer labels come back as soft labels. For CutMix the images must come first.
        """
        if not self.method.mix:
            return tensors
        if lengths := {len(tensor) for tensor in tensors} - {self.batch_size}:
            raise ValueError(f"mix takes a whole batch of {self.batch_size} rows, not {lengths}")
        lam = self._lambdas.beta(self.method.alpha or 0, self.method.alpha or 0, self.examples)
        if self.method.mix != "cutmix":
            return tuple(self._blend(tensor, lam) for tensor in tensors)

        images, *others = tensors
        if images.ndim < 3 or images.shape[-1] <= 4:
            raise ValueError("CutMix takes images first, shaped (batch, channels, height, width)")
        masks = cutmix_masks(lam, self._lambdas.random((self.examples, 2)), *images.shape[-2:])
        kept = images.new_tensor(masks).bool()
        kept = kept.view(self.examples, *[1] * (images.ndim - 3), *kept.shape[1:])
        pasted = images[: self.examples].where(kept, images[self.examples :])
        return pasted, *(self._blend(tensor, masks.mean(axis=(1, 2))) for tensor in others)

    def _blend(self, tensor: Any, lam: Array) -> Any:
        values = tensor if tensor.is_floating_point() else self._as_floats(tensor)
        weights = values.new_tensor(lam).view(-1, *[1] * (values.ndim - 1))
        mixed = mixup(values[: self.examples], values[self.examples :], weights)
        images_of_bytes = tensor.ndim >= 3 and str(tensor.dtype) == "torch.uint8"
        return mixed.round().byte() if images_of_bytes else mixed  # later steps scale by the type

    def _as_floats(self, tensor: Any) -> Any:
        """Class numbers become one-hot rows. A column of 0 and 1 is a binary target already."""
        column_of_labels = tensor.shape[1:] == (1,) and len(self.classes) > 2
        if tensor.ndim > 1 and not column_of_labels:
            return tensor.float()
        numbers = tensor.long().view(-1, 1)
        one_hot = numbers == numbers.new_tensor(self.classes)
        if not one_hot.any(dim=1).all():
            raise ValueError("mix got integers that are not among the labels; pass them as floats")
        return one_hot.float()


def _sampling_method(name: str, fields: dict[str, Any]) -> Method:
    if name not in METHODS:
        raise ValueError(f"there is no method {name!r}, only {', '.join(METHODS)}")
    method = variant(name, **fields)
    if method.objective != "cross_entropy" or method.correction:
        raise ValueError(f"{name} with these fields is more than a way to sample and mix")
    choices = {"criterion": CRITERIA, "otherwise": CRITERIA, "resample": RESAMPLING, "mix": MIXES}
    for field, known in choices.items():
        if (value := getattr(method, field)) not in (None, *known):
            raise ValueError(f"there is no {field} {value!r}, only {', '.join(known)}")
    if method.mix and not (method.criterion and method.alpha):
        raise ValueError(f"{name} does not mix; use mixup, selective_mixup or lisa")
    return method


def _numbered(column: Any, argument: str) -> tuple[Array, Array]:
    """The distinct values in order, and each row's number among them. Missing ones come last."""
    values = np.asarray(column.cpu() if hasattr(column, "cpu") else column)
    if values.shape[1:] not in ((), (1,)) or not values.ndim or not values.size:
        raise ValueError(f"{argument} needs one value per row, but has the shape {values.shape}")
    values = values.ravel()
    if values.dtype == object:  # None, and the missing values of pandas
        missing = np.isin([str(value) for value in values], ["None", "nan", "<NA>", "NaT"])
        missing &= np.array([not isinstance(value, str) for value in values])
        present = np.array(values[~missing].tolist())
    else:
        missing = values != values
        present = values[~missing]
    distinct, found = np.unique(present, return_inverse=True)
    numbers = np.full(len(values), len(distinct))
    numbers[~missing] = found
    return distinct, numbers


def _columns_of_soft_labels(classes: Array) -> Array:
    """The integer that each column stands for. As in torch, class k is column k where it can be."""
    if classes.dtype.kind not in "biuf" or (classes.astype(float) % 1).any():
        return np.arange(len(classes))
    return np.arange(int(classes[-1]) + 1) if classes[0] >= 0 else classes.astype(int)


# --- From a pairing function to fast draws -------------------------------------------------------

MOST_LISTED_PAIRS = 50_000_000  # of groups
DRAWS_FOR_ESTIMATE = 200_000


class Pairing(NamedTuple):
    """A pairing function, made ready for one training set."""

    draw: Draw  # an anchor with no partner is given itself
    unpaired: Array  # for each group, the share of its rows that find no partner
    partner_shares: Callable[[Array], Array]  # of each group, given the anchors' shares


class GroupIndex:
    """The training rows arranged by group, in O(rows + groups) memory.

    Only groups with rows exist. They are numbered by class, then domain.
    """

    def __init__(
        self,
        labels: Array,
        domains: Array,
        label_names: ArrayLike | None = None,
        domain_names: ArrayLike | None = None,
        read_inputs: Callable[[], Array] | None = None,
    ) -> None:
        self.labels, self.domains, self.rows = labels, domains, len(labels)
        self.class_sizes, self.domain_sizes = np.bincount(labels), np.bincount(domains)
        width = len(self.domain_sizes)
        cell = labels.astype(np.int64) * width + domains
        cells, group, self.sizes = np.unique(cell, return_inverse=True, return_counts=True)
        self.group = group.astype(np.min_scalar_type(len(cells)))  # small, to stay in cache
        self.group_class, self.group_domain = np.divmod(cells, width)
        self.groups = Group(
            self.group_class,
            self.group_domain,
            self.group_class if label_names is None else np.take(label_names, self.group_class),
            self.group_domain if domain_names is None else np.take(domain_names, self.group_domain),
        )

        # The rows in two orders, and where each group starts in them.
        self.domain_order = np.argsort(self.group_domain, kind="stable")
        self.by_class = np.argsort(self.group, kind="stable").astype(np.int32)
        self.by_domain = self.by_class[np.argsort(domains[self.by_class], kind="stable")]
        self.start_by_class = starts(self.sizes)
        self.start_by_domain = starts(self.sizes[self.domain_order])[np.argsort(self.domain_order)]
        self._read_inputs = read_inputs
        self._pairings: dict[str, Pairing] = {}

    @cached_property
    def inputs(self) -> Array:
        """A vector per row. They are read, and so encoded, only if a pairing function asks."""
        if self._read_inputs is None:
            raise ValueError("this pairing function needs the inputs, and none were given")
        return self._read_inputs()

    def pairing(self, criterion: str) -> Pairing:
        if criterion not in self._pairings:
            function, on_groups = CRITERIA[criterion]
            if not on_groups:
                self._pairings[criterion] = _pairing_of_rows(self, function(self))
            elif relations := _relations(function):
                self._pairings[criterion] = _pairing_by_relations(self, *relations)
            else:
                self._pairings[criterion] = _pairing_by_listing(self, function)
        return self._pairings[criterion]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pairings": {}}  # closures do not pickle; workers rebuild them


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


class _Opaque:
    """A class or a domain that tells only whether it equals another of its kind."""

    __array__ = __bool__ = None  # any other use is a TypeError

    def __init__(self, field: str, value: int) -> None:
        self.field, self.value = field, value

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, _Opaque) or other.field != self.field:
            raise TypeError("this compares more than sameness")
        return np.bool_(self.value == other.value)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)


def _relations(function: Callable[[Group, Group], Any]) -> tuple[str, str] | None:
    """("same", "diff") for a function that asks for the same class and another domain, and so on.

    None if it asks anything more. Such relations need no list of the pairs of groups.
    """

    def group(label: int, domain: int) -> Group:
        return Group(*map(_Opaque, Group._fields, (label, domain, label, domain)))

    try:
        passed = [[bool(function(group(0, 0), group(y, d))) for d in (0, 1)] for y in (0, 1)]
    except (TypeError, AttributeError, LookupError):
        return None
    allows = {"same": [True, False], "diff": [False, True], "any": [True, True]}
    for by_class, by_domain in itertools.product(allows, repeat=2):
        if np.outer(allows[by_class], allows[by_domain]).tolist() == passed:
            return by_class, by_domain
    return None


def _pairing_by_relations(index: GroupIndex, by_class: str, by_domain: str) -> Pairing:
    """In a suitable order of the rows, an anchor's partners are a span with at most one hole."""

    def total_over_partners(values: Array) -> Array:
        """For each group, the sum of `values` over the groups that it may pair with."""
        totals = {
            ("any", "any"): np.full_like(values, values.sum()),
            ("same", "any"): np.bincount(index.group_class, values)[index.group_class],
            ("any", "same"): np.bincount(index.group_domain, values)[index.group_domain],
            ("same", "same"): values,
        }
        signs = {"any": {"any": 1}, "same": {"same": 1}, "diff": {"any": 1, "same": -1}}
        terms = itertools.product(signs[by_class].items(), signs[by_domain].items())
        return np.sum([a * b * totals[c, d] for (c, a), (d, b) in terms], axis=0)

    sizes, zero = index.sizes, np.zeros_like(index.sizes)
    class_start = starts(index.class_sizes)[index.group_class]
    class_size = index.class_sizes[index.group_class]
    domain_start = starts(index.domain_sizes)[index.group_domain]
    domain_size = index.domain_sizes[index.group_domain]
    earlier_in_domain = index.start_by_domain - domain_start
    order, start, hole_start, hole_size = {
        ("any", "any"): (index.by_class, zero, None, zero),
        ("same", "any"): (index.by_class, class_start, None, zero),
        ("any", "same"): (index.by_domain, domain_start, None, zero),
        ("same", "same"): (index.by_class, index.start_by_class, None, zero),
        ("diff", "any"): (index.by_class, zero, class_start, class_size),
        ("any", "diff"): (index.by_domain, zero, domain_start, domain_size),
        ("same", "diff"): (index.by_class, class_start, index.start_by_class, sizes),
        ("diff", "same"): (index.by_domain, domain_start, index.start_by_domain, sizes),
        # These positions count only rows outside the anchor's domain; `draw` puts the others back.
        ("diff", "diff"): (
            index.by_class,
            zero,
            class_start - earlier_in_domain,
            class_size - sizes,
        ),
    }[by_class, by_domain]
    eligible = total_over_partners(sizes).astype(float)
    some_have_none = not eligible.all()
    skips_domain = by_class == by_domain == "diff"
    if skips_domain:
        band = index.group_domain * (index.rows + 1)
        scale = len(index.domain_sizes) * (index.rows + 1)
        group_position = band + index.start_by_class - earlier_in_domain
        groups_passed = bin_finder(group_position[index.domain_order] / scale)
        rows_passed = np.append(0, np.cumsum(sizes[index.domain_order]))

    def draw(anchors: Array, u: Array) -> Array:
        group = index.group.take(anchors).astype(np.intp)
        position = (u * eligible[group]).astype(np.intp) + start[group]
        if hole_start is not None:
            position += (position >= hole_start[group]) * hole_size[group]
        if skips_domain:
            passed = groups_passed((band[group] + position) / scale)
            position += rows_passed[passed] - domain_start[group]
        found = order.take(position, mode="clip")
        return np.where(eligible[group] > 0, found, anchors) if some_have_none else found

    def partner_shares(anchor_shares: Array) -> Array:
        per_partner = np.where(eligible > 0, anchor_shares / np.maximum(eligible, 1), 0)
        received = sizes * total_over_partners(per_partner).clip(0)  # these relations are mutual
        return received + anchor_shares * (eligible == 0)

    return Pairing(draw, eligible == 0, partner_shares)


def _pairing_by_listing(index: GroupIndex, function: Callable[[Group, Group], Any]) -> Pairing:
    """Lists the pairs of groups that pass, and lays each anchor's partners end to end."""
    groups, listed = len(index.sizes), []
    for chunk in np.array_split(np.arange(groups), 1 + groups**2 // 2**22):
        anchors = Group(*(field[chunk, None] for field in index.groups))
        passed = np.broadcast_to(function(anchors, index.groups), (len(chunk), groups))
        listed.append(np.argwhere(passed) + [chunk[0], 0])
        if sum(map(len, listed)) > MOST_LISTED_PAIRS:
            raise ValueError(f"it allows more than {MOST_LISTED_PAIRS:,} pairs of groups")
    anchor_group, partner_group = np.concatenate(listed).T
    sizes = index.sizes[partner_group]
    eligible = np.bincount(anchor_group, sizes, groups).astype(np.int64)
    first_of_anchor, first_of_pair = starts(eligible), starts(sizes)

    def draw(anchors: Array, u: Array) -> Array:
        partners, paired = anchors.copy(), eligible[index.group[anchors]] > 0
        group = index.group[anchors[paired]]
        position = first_of_anchor[group] + (u[paired] * eligible[group]).astype(np.int64)
        pair = np.searchsorted(first_of_pair, position, "right") - 1
        within = position - first_of_pair[pair]
        partners[paired] = index.by_class[index.start_by_class[partner_group[pair]] + within]
        return partners

    def partner_shares(anchor_shares: Array) -> Array:
        flow = anchor_shares[anchor_group] * sizes / eligible[anchor_group]
        return np.bincount(partner_group, flow, groups) + anchor_shares * (eligible == 0)

    return Pairing(draw, eligible == 0, partner_shares)


def _pairing_of_rows(index: GroupIndex, draw: Draw) -> Pairing:
    """Estimates the shares by drawing partners for every row."""
    repeats = 1 + DRAWS_FOR_ESTIMATE // index.rows
    anchors = np.tile(np.arange(index.rows), (repeats, 1))
    partners = np.asarray(draw(anchors, np.random.default_rng(0).random(anchors.shape)))
    if partners.shape != anchors.shape or not np.isin(partners, anchors[0]).all():
        raise ValueError("its draw must return one training row's number for each anchor")
    anchor_group, partner_group = index.group[anchors].ravel(), index.group[partners].ravel()
    draws = repeats * index.sizes

    def partner_shares(anchor_shares: Array) -> Array:
        return np.bincount(partner_group, (anchor_shares / draws)[anchor_group], len(draws))

    unpaired = np.bincount(anchor_group, (partners == anchors).ravel()) / draws
    return Pairing(draw, unpaired, partner_shares)
