"""What speed.py times, and generated data of each workload's shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from methods import STUDY_CRITERIA, Array, Method, variant

PAIRED = [
    variant(name, criterion=criterion)
    for name in ("selective_sampling", "selective_mixup")
    for criterion in STUDY_CRITERIA
]
TWO = [variant("erm"), variant("mixup")]
NINETEEN = [*TWO, variant("resampling"), *PAIRED]
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


class Sweep(NamedTuple):
    model: str
    rows: int
    shape: tuple[int, ...]  # of a row; for text, the size of the vocabulary
    classes: int
    batch: int
    optimizer: str
    steps: int
    seeds: int
    floors: tuple[float, float]  # against plain PyTorch and against the ensemble; 0 is none
    methods: Sequence[Method] = tuple(NINETEEN)
    held_out: tuple[int, int] = (128, 128)


class Encoding(NamedTuple):
    encoder: str
    rows: int
    text: bool = False


SWEEPS = {
    "wide": Sweep("linear", 4795, (2048,), 2, 16, "sgd", 5000, 9, (15, 10)),
    "narrow": Sweep("linear", 269_038, (128,), 2, 64, "adam", 10_000, 9, (40, 8)),
    "many_classes": Sweep("linear", 100_000, (128,), 172, 64, "adam", 3000, 9, (8, 5)),
    "cnn": Sweep("cnn", 5000, (3, 32, 32), 2, 32, "adam", 300, 1, (3, 2), PAIRED),
    "bag_3000": Sweep("bag", 30_000, (3000,), 2, 64, "adam", 3000, 2, (2.5, 2)),
    "bag_22000": Sweep("bag", 100_000, (22_000,), 110, 64, "adam", 1000, 1, (2.5, 2)),
    "bert_tiny": Sweep("bert", 10_000, (22_000,), 110, 64, "adam", 200, 2, (2, 0), TWO),
}
ENCODINGS = {
    "resnet50": Encoding("resnet50", 768),
    "dinov2": Encoding("facebook/dinov2-small", 384),
    "distilbert": Encoding("distilbert/distilbert-base-uncased", 6000, text=True),
}


def generate(load: Sweep) -> tuple[Any, Array, Array, Array]:
    """Inputs, labels, domains and splits. A text is a row of word numbers, padded with 0."""
    rng, split = np.random.default_rng(0), np.repeat([0, 1, 2], [load.rows, *load.held_out])
    y = rng.integers(load.classes, size=len(split))
    domain = (y + (rng.random(len(y)) < 0.2)) % 2
    if load.model in ("linear", "cnn"):
        return rng.standard_normal((len(y), *load.shape), np.float32), y, domain, split
    return word_numbers(len(y), load.shape[0], in_pieces=load.model != "bag"), y, domain, split


def word_numbers(rows: int, vocabulary: int, in_pieces: bool) -> Array:
    """Each row is as long as a paper's title, in words or in a tokenizer's pieces."""
    rng = np.random.default_rng(1)
    lengths = rng.lognormal(2.4 if in_pieces else 2.2, 0.42, rows).clip(2, 60 if in_pieces else 24)
    words = rng.integers(1, vocabulary + 1, (rows, int(lengths.max())))
    return words * (np.arange(words.shape[1]) < lengths[:, None])


def as_texts(numbers: Array, in_pieces: bool) -> list[str]:
    """With `in_pieces`, each number becomes a word that BERT's tokenizer keeps whole."""
    words = [f"w{number}" for number in range(numbers.max() + 1)]
    if in_pieces:
        from transformers import AutoTokenizer

        known = sorted(filter(str.isalpha, AutoTokenizer.from_pretrained(BERT_TINY).vocab))
        words = [known[number % len(known)] for number in range(len(words))]
    return [" ".join(words[number] for number in row if number) for row in numbers]


def to_encode(load: Encoding) -> Any:
    """Titles, or 224 x 224 images."""
    if load.text:
        return as_texts(word_numbers(load.rows, 22_000, in_pieces=True), in_pieces=True)
    return np.random.default_rng(0).integers(256, size=(load.rows, 3, 224, 224), dtype=np.uint8)
