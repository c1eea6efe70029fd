"""Time the product beside plain PyTorch, on generated data of each workload's shape.

python speed.py [WORKLOAD ...] [--precision fp32]
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import cli
from methods import CRITERIA, variant

PAIRED = ("selective_sampling", "selective_mixup")
STUDY = [
    variant("erm"),
    variant("mixup"),
    variant("resampling"),
]  # 19 methods, as one command can name them
STUDY += [
    variant(name, criterion=criterion)
    for name in PAIRED
    for criterion in CRITERIA
    if criterion != "any"
]


class Workload(NamedTuple):
    model: str
    rows: int
    shape: tuple[int, ...]  # of a row; for text, the size of the vocabulary
    classes: int
    batch: int
    optimizer: str
    steps: int
    seeds: int
    target: float
    methods: slice = slice(None)
    held_out: tuple[int, int] = (128, 128)


FEW = slice(0, 2)  # erm and mixup, for the slow models
WORKLOADS = {
    "wide": Workload("linear", 4795, (2048,), 2, 16, "sgd", 5000, 9, 15),
    "narrow": Workload("linear", 269_038, (128,), 2, 64, "adam", 10_000, 9, 30),
    "many_classes": Workload("linear", 100_000, (128,), 172, 64, "adam", 3000, 9, 6),
    "cnn": Workload("cnn", 5000, (3, 32, 32), 2, 32, "adam", 1000, 2, 3, FEW),
    "bag_3000": Workload("bag", 30_000, (3000,), 2, 64, "adam", 3000, 2, 3),
    "bag_22000": Workload("bag", 100_000, (22_000,), 110, 64, "adam", 1000, 1, 3),
    "bert_tiny": Workload("bert", 10_000, (22_000,), 110, 64, "adam", 300, 2, 2, FEW),
    "resnet50_features": Workload("features", 768, (3, 224, 224), 2, 0, "", 0, 0, 4),
    "text_features": Workload("features", 60_000, (22_000,), 2, 0, "", 0, 0, 2),
    "whole_command": Workload(
        "linear", 4795, (2048,), 2, 16, "sgd", 3000, 9, 10, held_out=(1199, 5794)
    ),
}


def generate(load: Workload) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, labels, domains and splits.

    A text is a row of word numbers, as long as a paper's title, padded with 0.
    """
    rng, split = np.random.default_rng(0), np.repeat([0, 1, 2], [load.rows, *load.held_out])
    y = rng.integers(load.classes, size=len(split))
    domain = (y + (rng.random(len(y)) < 0.2)) % 2
    if len(load.shape) == 3 or load.model == "linear":
        return rng.standard_normal((len(y), *load.shape), np.float32), y, domain, split
    lengths = rng.lognormal(2.4 if load.model != "bag" else 2.2, 0.42, len(y)).clip(
        2, 24 if load.model == "bag" else 60
    )
    words = rng.integers(1, load.shape[0] + 1, (len(y), int(lengths.max())))
    return words * (np.arange(words.shape[1]) < lengths[:, None]), y, domain, split


def texts(words: np.ndarray, load: Workload) -> list[str]:
    vocabulary = [f"w{number}" for number in range(load.shape[0] + 1)]
    if load.model != "bag":
        from transformers import AutoTokenizer

        from benchmark.plain_pytorch import BERT_TINY

        whole_words = sorted(
            word for word in AutoTokenizer.from_pretrained(BERT_TINY).vocab if word.isalpha()
        )
        vocabulary = [whole_words[number % len(whole_words)] for number in range(len(vocabulary))]
    return [" ".join(vocabulary[word] for word in row if word) for row in words]


def plain(load: Workload, threads: int) -> tuple[float, float]:
    """Seconds per step of a sweep and of one ERM run; for features, per row."""
    import torch

    from benchmark import plain_pytorch

    torch.set_num_threads(threads)
    x, *rest = generate(load)
    if load.model == "features":
        sample = x[:96] if x.ndim == 4 else texts(x[:10_000], load)
        return (min(plain_pytorch.features(sample) for _ in range(2)) / len(sample),) * 2
    if load.model == "bert":
        x = [[101, *row[row > 0].tolist(), 102] for row in x]
    data, steps = plain_pytorch.tensors(x, *rest), load.steps // 5
    rows = [STUDY[0], *STUDY[load.methods]]  # the first warms up
    seconds = [
        plain_pytorch.train(load.model, data, row, 0, steps, load.batch, load.optimizer) / steps
        for row in rows
    ]
    return float(np.mean(seconds[1:])), seconds[1]


def product(load: Workload, folder: Path, precision: str) -> tuple[float, float]:
    """The same for all that train.py does once the data is in memory, down to the saved files."""
    import pandas as pd

    import models
    import train
    from common.dataset import assemble
    from common.options import Running, Training
    from common.settings import Run
    from training import plan, sweep

    x, y, domain, split = generate(load)
    kind = "text" if x.dtype.kind == "i" else "vectors" if x.ndim == 2 else "pixels"
    raw = pd.DataFrame({"text": texts(x, load)}) if kind == "text" else x
    wishes = Training(load.model, steps=load.steps, eval_every=load.steps, precision=precision)
    wishes |= Training(batch_size=load.batch, optimizer=load.optimizer)
    if load.model == "features":
        wishes = Training(
            encoder="bert-tiny" if kind == "text" else "resnet50", precision=precision
        )

    def job(name: str, rows: Any = slice(None)) -> Any:
        dataset = assemble(raw[rows], kind, y[rows], domain[rows], split[rows])
        running = Running(folder / name, folder / name, device="cpu")
        with contextlib.redirect_stdout(io.StringIO()):
            return plan.job(dataset, models.choose(dataset, wishes), wishes, running)[0]

    def timed(runs: list[Run], name: str) -> float:
        planned, start = job(name), time.perf_counter()
        sweep.run(train.train, planned, runs)
        return (time.perf_counter() - start) / (len(runs) * load.steps)

    if load.model == "features":
        for planned in job("warm-up", slice(None, None, 40)), job("all"):
            start = time.perf_counter()
            assert planned.inputs
        return ((time.perf_counter() - start) / len(raw),) * 2
    with contextlib.redirect_stdout(io.StringIO()):
        single = [timed([Run(STUDY[0], 1e-3, 0)], name) for name in ("warm-up", "single")][1]
        return timed(
            [Run(row, 1e-3, seed) for seed in range(load.seeds) for row in STUDY[load.methods]],
            "sweep",
        ), single


def plain_study(load: Workload, threads: int, file: Path) -> None:
    import torch

    from benchmark import plain_pytorch

    torch.set_num_threads(threads)
    data = plain_pytorch.tensors(**np.load(file))
    for seed in range(load.seeds):
        for row in STUDY:
            plain_pytorch.train(
                load.model, data, row, seed, load.steps, load.batch, load.optimizer, evaluations=10
            )


def whole_command(load: Workload, folder: Path) -> tuple[float, float]:
    """Seconds from start to exit, for plain PyTorch and for train.py."""
    x, y, domain, split = generate(load)
    np.savez(file := folder / "features.npz", x=x, y=y, domain=domain, split=split)
    command: list[Any] = [
        sys.executable,
        Path(__file__).with_name("train.py"),
        "--dataset",
        file,
        "--results",
        folder,
        "--device",
        "cpu",
    ]
    command += f"--steps {load.steps} --batch-size {load.batch} --lr 1e-3".split()
    command += ["--optimizer", load.optimizer]
    command += ["--method", "erm", "mixup", "resampling", *PAIRED, "--criterion", "all"]
    start = time.perf_counter()
    subprocess.run(
        [*command, "--seed", *map(str, range(load.seeds))], check=True, stdout=subprocess.DEVNULL
    )
    ours, plain_seconds = time.perf_counter() - start, []
    for threads in (1, 2):
        start = time.perf_counter()
        in_fresh_process(plain_study, load, threads, file)
        plain_seconds.append(time.perf_counter() - start)
    return min(plain_seconds), ours


def default_precision() -> str:
    from common import hardware

    return "bf16" if hardware.has_bf16(hardware.pick_device("cpu")) else "fp32"


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        type=cli.choice("workload", WORKLOADS)["type"],
        help=", ".join(WORKLOADS),
    )
    parser.add_argument(
        "--precision",
        **cli.choice("--precision", ["fp32", "bf16"]),
        help="the product's; default: as train.py",
    )
    args = parser.parse_args()
    precision = args.precision or in_fresh_process(default_precision)
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for name in args.workloads or WORKLOADS:
        load = WORKLOADS[name]
        target = 2 if (name, precision) == ("resnet50_features", "fp32") else load.target
        with tempfile.TemporaryDirectory() as folder:
            if name == "whole_command":
                theirs, ours = whole_command(load, Path(folder))
                line = f"plain {theirs:.1f} s, train.py {ours:.1f} s"
            else:
                theirs, their_single = np.min(
                    [in_fresh_process(plain, load, threads) for threads in (1, 2)], axis=0
                )
                ours, single = in_fresh_process(product, load, Path(folder), precision)
                line = f"plain {theirs * 1e6:,.0f} us, product {ours * 1e6:,.1f} us " + (
                    f"a step; one run alone {their_single / single:.1f}x" if load.steps else "a row"
                )
        print(f"{name}: {theirs / ours:.1f}x (target {target:g}x); {line}", flush=True)


if __name__ == "__main__":
    cli.run(main)
