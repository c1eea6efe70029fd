"""What a user asks for, and what a model or a dataset prefers. flags.py fills these in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from common.errors import Refusal

Kind = TypeVar("Kind")


def pick(kind: type[Kind], values: Mapping[str, Any]) -> Kind:
    """A dataclass from those of `values` that it has fields for. The rest keep their defaults."""
    names = [one.name for one in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: values[name] for name in names if values.get(name) is not None})


def given(options: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    return {
        one.name: getattr(options, one.name)
        for one in fields(options)
        if getattr(options, one.name) != one.default
    }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Columns:
    """The role of each column of a user's table."""

    label: str | None = None
    positive: Sequence[str] = ()
    domain: Sequence[str] = ()  # several columns are crossed
    period: str | None = None
    groups: Sequence[str] = ()
    split: str | None = None
    test_domains: Sequence[str] = ()
    test_from: str | None = None
    keep_together: str | None = None
    text: str | None = None
    image: str | None = None
    codes: Sequence[str] = ()
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    categorical: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.domain, str):
            object.__setattr__(self, "domain", [self.domain])
        splits = "split", "test_domains", "test_from"
        for rivals in ("domain", "groups"), splits, ("text", "image", "codes"):
            named = [flag(name) for name in rivals if getattr(self, name)]
            if len(named) > 1:
                raise Refusal(f"{named[0]} and {named[1]} cannot be used together")


@dataclass(frozen=True)
class Spelling:
    """How a table is written, where the file itself cannot tell."""

    encoding: str = "utf-8"
    decimal: str | None = None
    date_order: str | None = None  # "dmy" or "mdy"


@dataclass(frozen=True)
class ScoringChanges:
    """Fields of dataset.Scoring that flags override."""

    metric: str | None = None
    worst: str | None = None
    average: str | None = None
    select: str | None = None
    target: str | None = None
    min_group: int | None = None


@dataclass(frozen=True)
class Source:
    """One dataset to load."""

    dataset: Any  # a name, a path, a DataFrame, or a mapping of arrays
    name: str | None = None
    data_dir: Path = Path("data")
    cache_dir: Path = Path("cache")
    fraction: float | None = None
    data_seed: int = 0
    shift: float | None = None
    columns: Columns = Columns()
    spelling: Spelling = Spelling()
    scoring: ScoringChanges = ScoringChanges()
    folds: str | None = None  # shared by the sources that one `--test-domains each` makes


@dataclass(frozen=True)
class MethodGrid:
    """Several values of a field multiply the methods that it applies to."""

    method: Sequence[str] = ("all",)
    criterion: Sequence[str] = ()
    resample: Sequence[str] = ()
    loss: Sequence[str] = ()
    mix: Sequence[str] = ()
    alpha: Sequence[float] = ()
    p_sel: Sequence[float] = ()
    penalty: Sequence[float] = ()
    adjust: Sequence[str] = ()


@dataclass(frozen=True)
class MethodDefaults:
    """A dataset's values for what a MethodGrid leaves open."""

    criterion: str | None = None
    p_sel: float | None = None
    penalties: Mapping[str, float] = field(default_factory=dict)  # by objective


@dataclass(frozen=True)
class Training:
    """Wishes about training: a model's, a dataset's or the user's. None is no wish."""

    model: str | None = None
    encoder: str | None = None
    optimizer: str | None = None
    learning_rate: float | None = None  # if nobody names one, a probe finds it
    weight_decay: float | None = None
    schedule: str | None = None
    clip: float | None = None
    fast_bias: bool | None = None
    batch_size: int | None = None
    steps: int | None = None  # by default `epochs` of the training rows, and at least `min_steps`
    epochs: int | None = None
    min_steps: int | None = None
    eval_every: int | None = None  # by default as often as makes `evaluations`
    evaluations: int | None = None
    averaging: bool | None = None
    usual_mix: str | None = None
    augment: str | None = None
    pooling: str | None = None
    max_tokens: int | None = None
    image_size: int | None = None
    crop: str | None = None
    normalise: str | None = None
    precision: str | None = None
    input_version: int | None = None

    def __or__(self, stronger: Training) -> Training:
        return replace(self, **given(stronger))


@dataclass(frozen=True)
class Defaults:
    """What a dataset prefers. A Training that names a model holds for that model only."""

    training: Training = Training()
    paper: Training = Training()  # the papers' full-size settings, which --finetune selects
    methods: MethodDefaults = MethodDefaults()


@dataclass(frozen=True)
class Running:
    """Where and how runs are made. None of it changes a result."""

    results: Path = Path("results")
    cache_dir: Path = Path("cache")
    save: str = "auto"
    device: str = "auto"
    workers: int | None = None
    shard: tuple[int, int] = (0, 1)


@dataclass(frozen=True)
class Options:
    """All that one call of train.py asks for."""

    sources: Sequence[Source]
    methods: MethodGrid
    training: Training
    finetune: bool
    rates: Sequence[float]
    seeds: Sequence[int]
    running: Running
