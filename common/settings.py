"""The settled facts of a run: what its comparison shares, and what is its own."""

from __future__ import annotations

from dataclasses import dataclass

from methods import Method


@dataclass(frozen=True)
class Settings:
    """What all runs of one comparison share. A field is None where it does not apply.

    Saved runs that lack a field read its default, so a new field's default must mean what
    happened before the field existed.
    """

    model: str
    steps: int
    batch_size: int
    eval_every: int
    optimizer: str = "adam"
    weight_decay: float = 0.0
    schedule: str = "constant"
    averaging: bool = False
    precision: str = "fp32"  # "auto" is bf16 where the hardware has it
    encoder: str | None = None
    encoder_version: str | None = None
    pooling: str | None = None
    max_tokens: int | None = None
    image_size: int | None = None
    crop: str | None = None
    normalise: str | None = None
    augment: str | None = None
    fast_bias: bool = False  # the head's bias learns faster than its weights
    first_checkpoint: int = 0  # the earliest step that may be chosen
    clip: float | None = None  # the longest gradient
    input_version: int = 1  # 2 ranks columns with outliers, and splits text that has no spaces


@dataclass(frozen=True)
class Run:
    method: Method
    lr: float
    seed: int
