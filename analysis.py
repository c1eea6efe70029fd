"""Say what helped and why.

python analysis.py                              write results/report/ from the finished runs
python analysis.py --dataset NAME --method lisa only these, beside ERM
python analysis.py --preview --dataset gaussian what each method would sample; trains nothing
python analysis.py --theory                     the papers' theorems against simulation
"""

from __future__ import annotations

import functools
from pathlib import Path

import data
from common import cli, files, flags
from common.dataset import Dataset
from common.errors import Refusal
from common.options import MethodGrid, Options, flag
from methods import Array


def read_inputs(dataset: Dataset, options: Options) -> Array:
    """For a pairing function that needs them. Only then does the preview wait for torch."""
    import models
    from training import plan

    architecture = models.choose(dataset, options.training)
    return plan.job(dataset, architecture, options.training, options.running)[0].index.inputs


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("--results", type=Path, metavar="DIR", help="default: results")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--theory", action="store_true")
    mode.add_argument("--preview", action="store_true", help="takes the flags below")
    aims = "the preview's target: metric, validation, recent, test (an oracle) or CLASS=SHARE ..."
    parser.add_argument("--aim", nargs="+", help=aims)
    flags.add_data_flags(parser, data.DATASETS)
    flags.add_method_flags(parser)
    args = parser.parse_args(argv)
    options = flags.options_of(vars(args))
    folder = options.running.results
    if args.preview and not args.dataset:
        raise Refusal("--preview needs --dataset")
    narrowing = ["dataset", *vars(MethodGrid())] if not args.theory else []
    for name, value in vars(args).items():
        if value and not args.preview and name not in ("results", "theory", *narrowing):
            raise Refusal(f"{flag(name)} is for --preview")

    from reporting import preview, report, theory  # matplotlib, which --help should not wait for

    if args.preview:
        for source in (fold for one in options.sources for fold in data.folds(one)):
            dataset = data.load(source)
            index = dataset.index_reading(functools.partial(read_inputs, dataset, options))
            name = dataset.name + ("" if source.shift is None else f"-{source.shift:g}")
            path = folder / "preview" / files.slug(name)
            preview.show(dataset, index, options.methods, args.aim or ["metric"], path)
    elif args.theory:
        print(theory.write(folder / "report" / "theory"))
    else:
        wanted = options.methods if options.methods != MethodGrid() else None
        print("\n".join(report.write(folder, args.dataset or (), wanted)))


if __name__ == "__main__":
    cli.run(main)
