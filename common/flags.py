"""The flags of train.py and `analysis.py --preview`, and the way from their values to Options."""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from common import cli
from common.options import (
    Columns,
    MethodGrid,
    Options,
    Running,
    ScoringChanges,
    Source,
    Spelling,
    Training,
    pick,
)
from methods import CRITERIA, METHOD_SETS, METHODS, MIXES, RESAMPLING


def _section(parser: ArgumentParser, title: str, repeated: str = "store") -> Any:
    """Returns a function that adds a flag. `of` lists its choices, and `many` allows several."""
    group = parser.add_argument_group(title)

    def add(
        flag: str, help: str = "", of: Iterable[str] = (), many: bool = False, **more: Any
    ) -> None:
        if of:
            more |= cli.choice(flag.lstrip("-"), of)
        if many:
            more |= {"nargs": "+", "action": repeated}
        group.add_argument(flag, help=help, **more)

    return add


def add_spelling_flags(parser: ArgumentParser) -> None:
    add = _section(parser, "how a table is written")
    add("--encoding", "of a text file (default: utf-8)")
    add("--decimal", ". or , where a file leaves it ambiguous", of=".,", metavar="MARK")
    add("--date-order", "whether 01/02/2024 starts with the day or the month", of=["dmy", "mdy"])


def add_data_flags(parser: ArgumentParser, datasets: Iterable[str]) -> None:
    add = _section(parser, "data")
    add(
        "--dataset",
        f"a table, an .npz, a folder of images, or: {', '.join(datasets)}",
        many=True,
        metavar="NAME|PATH",
    )
    add("--data-dir", "holds the benchmarks (default: data)", type=Path, metavar="DIR")
    add("--cache-dir", "holds encoded features (default: cache)", type=Path, metavar="DIR")
    add("--fraction", "use this fixed random share of the rows", type=cli.fraction)
    add("--data-seed", "seeds generated data and random splits (default: 0)", type=cli.seed)
    add("--shift", "gaussian's domain gap, metashift's distance", many=True, type=cli.non_negative)
    add("--name", "what results call your data (default: the file's name)")

    add = _section(parser, "the columns of your own table", repeated="extend")
    add("--label", "the column to predict", metavar="COL")
    add("--positive", "make two classes: these labels against the rest", many=True, metavar="V")
    add("--domain", "the column of domains; several are crossed", many=True, metavar="COL")
    add("--period", "make domains of the dates in --domain", of=["year", "quarter", "month"])
    add("--groups", "or 0/1 columns of groups that may overlap", many=True, metavar="COL")
    add("--split", "holds train, val and test (default: a random split)", metavar="COL")
    add(
        "--test-domains",
        "or test on these domains, or on each in turn",
        many=True,
        metavar="V|each",
    )
    add("--test-from", "or test on the rows from this date of --domain on", metavar="DATE")
    add("--keep-together", "rows that share this (a patient, say) stay in one split", metavar="COL")
    add("--text", "the input is this text (default: all other columns)", metavar="COL")
    add("--image", "or the image at this path", metavar="COL")
    add("--codes", "or the codes in these columns", many=True, metavar="COL")
    add("--drop", "columns to leave out", many=True, metavar="COL")
    add("--keep", "use these though they look like ids or leaks", many=True, metavar="COL")
    add("--categorical", "numbers or dates that are really categories", many=True, metavar="COL")
    add_spelling_flags(parser)

    add = _section(parser, "scoring (default: the dataset's rule)")
    add("--metric", of=["accuracy", "auroc"])
    add("--worst", "what test_worst is", of=["group", "domain", "percentile"])
    add("--average", "what test_average is", of=["rows", "domains", "train_weighted"])
    add("--select", "the validation score that picks checkpoints", of=["worst", "average"])
    add("--target", "the test score that the report explains", of=["worst", "average"])
    add(
        "--min-group",
        "the fewest rows of a worst group (default: 10; benchmarks: 0)",
        type=cli.whole(0),
    )


def add_method_flags(parser: ArgumentParser) -> None:
    add = _section(parser, "methods (several values make a grid)")
    names, criteria = [*METHOD_SETS, *METHODS], ["all", *CRITERIA]
    losses = dict.fromkeys(method.objective for method in METHODS.values())
    add("--method", ", ".join(names), of=names, many=True, metavar="M")
    add("--criterion", ", ".join(criteria), of=criteria, many=True, metavar="C")
    add("--resample", "test is an oracle", of=["none", *RESAMPLING], many=True)
    add("--loss", ", ".join(losses), of=losses, many=True, metavar="L")
    add("--mix", "how a pair is mixed", of=MIXES, many=True)
    add("--alpha", "lambda is Beta(alpha, alpha) (default: 2)", many=True, type=cli.positive)
    add("--p-sel", "lisa's chance of same-class pairs", many=True, type=cli.probability)
    add("--penalty", "a baseline's weight or step size", many=True, type=cli.non_negative)
    add("--adjust", "for logit_adjustment (default: group)", of=["class", "group"], many=True)


def add_training_flags(parser: ArgumentParser, models: Iterable[str]) -> None:
    add = _section(parser, "model and training (defaults: docs/training.md)")
    add("--model", of=models)
    add("--encoder", "a hub name, a folder, or a short name such as resnet50", metavar="NAME|DIR")
    add("--finetune", "train the encoder too, with the papers' settings", action="store_true")
    add("--seed", "default: 0", many=True, type=cli.seed)
    add("--lr", "of several, the report picks one on validation data", many=True, type=cli.positive)
    add("--steps", type=cli.count)
    add("--batch-size", type=cli.whole(2, 2**20))
    add("--eval-every", type=cli.count, metavar="STEPS")
    add("--optimizer", of=["sgd", "adam", "adamw"])
    add("--weight-decay", type=cli.non_negative)
    add("--schedule", of=["constant", "cosine"])
    add("--averaging", "score the mean of the recent weights", action=BooleanOptionalAction)
    add("--augment", "small shifts, or turns and mirrors", of=["none", "shift", "turn"])
    add("--pooling", "of a text encoder's tokens (default: its own)", of=["first", "mean", "last"])
    add("--max-tokens", type=cli.whole(3))
    add("--image-size", type=cli.whole(32, 2048))
    add("--precision", "default: bf16 where the hardware has it", of=["fp32", "bf16"])

    add = _section(parser, "running")
    add("--results", "default: results", type=Path, metavar="DIR")
    add("--save", "which runs keep their model", of=["auto", "all", "none"])
    add("--device", "cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--workers", "default: one per core", type=cli.count)
    add("--shard", "train only this part of the grid", type=cli.shard, metavar="I/N")


def source_of(values: Mapping[str, Any], dataset: Any, shift: float | None = None) -> Source:
    parts = {
        "columns": pick(Columns, values),
        "spelling": pick(Spelling, values),
        "scoring": pick(ScoringChanges, values),
    }
    return pick(Source, {**values, **parts, "dataset": dataset, "shift": shift})


def options_of(values: Mapping[str, Any]) -> Options:
    return Options(
        sources=[
            source_of(values, dataset, shift)
            for dataset in values["dataset"] or []
            for shift in values["shift"] or [None]
        ],
        methods=pick(MethodGrid, values),
        training=pick(Training, values),
        finetune=bool(values.get("finetune")),
        rates=list(dict.fromkeys(values.get("lr") or [])),
        seeds=list(dict.fromkeys(values.get("seed") or [0])),
        running=pick(Running, values),
    )
