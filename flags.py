"""The flags that train.py and `analysis.py --preview` share: which data, and which methods."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path

import cli
from data import DATASETS
from grid import METHOD_SETS
from methods import CRITERIA, METHODS, MIXES, RESAMPLING


def add_encoding_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("how a table is written")
    group.add_argument("--encoding", default="utf-8", help="of a text file (default: utf-8)")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help=". or , where a file leaves it ambiguous")


def add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--dataset", nargs="+", metavar="NAME|FILE", help=f"a table, an .npz, or: {', '.join(DATASETS)}")
    add("--data-dir", type=Path, default=Path("data"), metavar="DIR", help="holds the benchmarks (default: data)")
    add("--cache-dir", type=Path, default=Path("cache"), metavar="DIR", help="holds encoded features (default: cache)")
    add("--fraction", type=cli.fraction, help="use this fixed random share of the rows (default: 1; arxiv: 0.1)")
    add("--data-seed", type=cli.seed, default=0, help="seeds generated data and random splits (default: 0)")
    add("--shift", type=cli.non_negative, nargs="+", default=[None], help="gaussian's domain gap, metashift's distance")

    add = parser.add_argument_group("your own table").add_argument
    add("--label", metavar="COL", help="the column to predict")
    add("--name", help="what results call this data (default: the file's name)")
    add("--positive", nargs="+", default=[], metavar="V", help="make two classes: these labels against the rest")
    add("--keep-together", metavar="COL", help="rows that share this column (a patient, say) stay in one split")
    add("--drop", nargs="+", default=[], metavar="COL", help="columns to leave out")
    add("--keep", nargs="+", default=[], metavar="COL", help="use these though they look like ids or leaks")
    add("--categorical", nargs="+", default=[], metavar="COL", help="numbers that are really categories")
    group = parser.add_argument_group("its domains, split and input (at most one flag of each)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--domain", metavar="COL", help="the column of domains")
    add("--groups", nargs="+", default=[], metavar="COL", help="0/1 columns of groups that may overlap")
    add = group.add_mutually_exclusive_group().add_argument
    add("--split", metavar="COL", help="holds train, val and test (default: a random split)")
    add("--test-domains", nargs="+", default=[], metavar="V", help="hold these domains out for testing")
    add = group.add_mutually_exclusive_group().add_argument
    add("--text", metavar="COL", help="the input is this text (default: all other columns)")
    add("--image", metavar="COL", help="the input is the image at this path")
    add("--codes", nargs="+", default=[], metavar="COL", help="the input is the codes in these columns")
    add_encoding_flags(parser)

    add = parser.add_argument_group("scoring (default: the dataset's rule)").add_argument
    add("--metric", **cli.choice("metric", ["accuracy", "auroc"]))
    add("--worst", **cli.choice("--worst", ["group", "domain", "percentile"]), help="what test_worst is")
    add("--average", **cli.choice("--average", ["rows", "domains", "train_weighted"]), help="what test_average is")
    add("--select", **cli.choice("--select", ["worst", "average"]), help="the validation score that picks checkpoints")
    add("--target", **cli.choice("--target", ["worst", "average"]), help="the test score that the report explains")


def add_method_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("methods (several values make a grid)").add_argument
    names, criteria = [*METHOD_SETS, *METHODS], ["all", *CRITERIA]
    add("--method", nargs="+", **cli.choice("method", names), default=["all"], metavar="M", help=", ".join(names))
    add("--criterion", nargs="+", **cli.choice("criterion", criteria), metavar="C", help=", ".join(criteria))
    add("--resample", nargs="+", **cli.choice("--resample", ["none", *RESAMPLING]), help="test is an oracle")
    add("--mix", nargs="+", **cli.choice("--mix", MIXES), help="how a pair is mixed")
    add("--alpha", nargs="+", type=cli.positive, help="lambda is Beta(alpha, alpha) (default: 2)")
    add("--p-sel", nargs="+", type=cli.probability, help="lisa's chance of same-class pairs")
    add("--penalty", nargs="+", type=cli.non_negative, help="a baseline's weight or step size")
    add("--adjust", nargs="+", **cli.choice("--adjust", ["class", "group"]), help="for logit_adjustment (default: group)")
