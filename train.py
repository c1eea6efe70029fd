"""Train a grid of methods and seeds on a dataset. Finished runs are skipped.

python train.py --dataset gaussian --method all --seed 0 1 2
python train.py --dataset people.csv --label income --domain sex --method erm lisa
"""

from __future__ import annotations

import argparse
import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

import cli
import data
import flags
import grid
import settings
from cli import Refusal
from records import SCORES
from schema import Dataset, describe
from settings import Run

if TYPE_CHECKING:
    import torch


def shard(text: str) -> tuple[int, int]:
    part, _, parts = text.partition("/")
    if not (part.isdecimal() and parts.isdecimal() and int(part) <= int(parts) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1 (or from 1 to N)")
    return int(part) % int(parts), int(parts)


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    flags.add_data_flags(parser)
    flags.add_method_flags(parser)
    add = parser.add_argument_group("model and training (defaults: docs/training.md)").add_argument
    add("--model", **cli.choice("model", settings.MODELS))
    add("--encoder", metavar="NAME|DIR", help="bert-tiny, distilbert, resnet50, densenet121, a hub name or a folder")
    add("--finetune", action="store_true", help="use the papers' full-size model and settings for this benchmark")
    add("--seed", type=cli.seed, nargs="+", default=[0], help="default: 0")
    add("--lr", type=cli.positive, nargs="+", help="of several, the report picks one on validation data")
    add("--steps", type=cli.count)
    add("--batch-size", type=cli.number(int, lambda size: 2 <= size <= 2**20, "a whole number from 2 to 1048576"))
    add("--eval-every", type=cli.count, metavar="STEPS")
    add("--optimizer", **cli.choice("optimizer", ["sgd", "adam", "adamw"]))
    add("--weight-decay", type=cli.non_negative)
    add("--schedule", **cli.choice("schedule", ["constant", "cosine"]))
    add("--averaging", action=argparse.BooleanOptionalAction, help="evaluate the mean weights since the last evaluation")
    add("--augment", **cli.choice("--augment", ["none", "shift", "turn"]), help="small shifts, or turns and mirrors")
    add("--pooling", **cli.choice("--pooling", ["first", "mean"]), help="of a text encoder's tokens (default: first)")
    add("--max-tokens", type=cli.number(int, lambda size: size >= 3, "a whole number of 3 or more"))
    add("--image-size", type=cli.number(int, lambda size: 32 <= size <= 2048, "a whole number from 32 to 2048"))
    add("--precision", **cli.choice("--precision", ["fp32", "bf16"]), help="default: bf16 where the hardware has it")
    add = parser.add_argument_group("running").add_argument
    add("--results", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    add("--save", **cli.choice("--save", ["auto", "all", "none"]), default="auto", help="which runs keep their model")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--workers", type=cli.count, help="default: one per core")
    add("--shard", type=shard, default=(0, 1), metavar="I/N", help="train only this part of the grid")
    add("--list", **cli.choice("--list", ["all", "ready"]), help="print the datasets, or those needing no download")
    return parser


def plan(dataset: Dataset, args: argparse.Namespace) -> tuple[settings.Settings, list[Run], torch.device]:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # idle threads yield soon, in case another process wants the core
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    # These import torch, which takes seconds: --help and bad input should not wait for it.
    import encoders
    import hardware

    device, defaults = hardware.pick_device(args.device), settings.defaults_for(dataset, args)
    shared = settings.resolve(dataset, args, defaults, hardware.has_bf16(device))
    rows = dict.fromkeys(settings.fit_to_model(row, shared) for row in grid.expand(args, dataset, defaults))
    reasons = {row: grid.obstacle(row, dataset) or settings.model_obstacle(row, shared, dataset) for row in rows}
    skipped = [f"{grid.label(row)} cannot run: {reason}" for row, reason in reasons.items() if reason]
    if len(skipped) == len(rows):
        raise Refusal(skipped[0])
    for line in skipped:
        print(line)
    if shared.encoder:
        name = encoders.full_name(shared.encoder)
        shared = replace(shared, encoder=name, encoder_version=encoders.version(name))
    grid_points = itertools.product(
        dict.fromkeys(args.seed), dict.fromkeys(args.lr or [settings.default_rate(defaults, shared)]), rows
    )
    return shared, [Run(row, lr, seed) for seed, lr, row in grid_points if not reasons[row]], device


def results_table(summaries: list[dict[str, Any]], runs: list[Run]) -> str:
    frame = pd.DataFrame(summaries).astype(dict.fromkeys(SCORES, float)).groupby(["label", "lr"])
    lines = []
    rates = sorted({summary["lr"] for summary in summaries})
    for label, lr in itertools.product(dict.fromkeys(grid.label(run.method) for run in runs), rates):
        if (label, lr) not in frame.groups:  # in another shard
            continue
        group = frame.get_group((label, lr))
        notes = {
            f"{100 * group.unpaired.fillna(0).max():.3g}% of anchors have no partner": group.unpaired.fillna(0).any(),
            f"{group.diverged.count()} diverged": group.diverged.count(),
            f"{group.constant.sum()} predict one class": group.constant.any(),
        }
        cells = {name: cli.mean_and_spread(group[name]) for name in SCORES}
        lines.append({"method": label, "lr": f"{lr:g}", "seeds": len(group)} | cells)
        lines[-1]["notes"] = "; ".join(note for note, holds in notes.items() if holds)
    return cli.plain_table(lines)


def main(argv: list[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    if args.list:
        print("\n".join(data.DATASETS if args.list == "all" else data.on_disk(args)))
        return
    if not args.dataset:
        raise Refusal(f"name the data with --dataset: a file, or one of {', '.join(data.DATASETS)}")
    for name, shift in itertools.product(args.dataset, args.shift):
        dataset = data.load(name, args, shift)
        print(describe(dataset), flush=True)
        train_on(dataset, args)


def train_on(dataset: Dataset, args: argparse.Namespace) -> None:
    shared, runs, device = plan(dataset, args)
    import sweep

    model = " on ".join(filter(None, [shared.model, shared.encoder]))
    print(f"Model: {model}; {shared.steps:,} steps of {shared.batch_size}; {shared.precision} on {device}")
    summaries = sweep.run_grid(dataset, shared, runs, args.results, args.cache_dir, device, args.save, args.shard, args.workers)
    if summaries:
        print(f"\n{dataset.scoring.in_words()}\n{results_table(summaries, runs)}\n")
    if len(summaries) == 1:
        print(f"Run: {args.results / summaries[0]['run']}.json")


if __name__ == "__main__":
    cli.run(main)
