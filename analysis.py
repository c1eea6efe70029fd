"""Say what helped and why.

python analysis.py                              write results/report/ from the finished runs
python analysis.py --preview --dataset gaussian what each method would sample; trains nothing
python analysis.py --theory                     the papers' theorems against simulation
"""

from __future__ import annotations

import itertools
from pathlib import Path

import cli
import flags
from cli import Refusal


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("--results", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--theory", action="store_true")
    mode.add_argument("--preview", action="store_true", help="takes the flags below")
    parser.add_argument(
        "--aim", nargs="+", default=["metric"], help="the target: metric, validation, recent, test (an oracle) or CLASS=SHARE ..."
    )
    flags.add_data_flags(parser)
    flags.add_method_flags(parser)
    args = parser.parse_args(argv)
    if args.preview != bool(args.dataset):
        raise Refusal("--preview and --dataset go together; the report covers every run in --results")

    # These import matplotlib, which --help should not wait for.
    import preview
    import report
    import theory

    if args.preview:
        for name, shift in itertools.product(args.dataset, args.shift):
            preview.show(name, args, shift)
    elif args.theory:
        print(theory.write(args.results / "report" / "theory"))
    else:
        print("\n".join(report.write(args.results)))


if __name__ == "__main__":
    cli.run(main)
