"""Label new rows with a trained run.

python predict.py results/adult-linear-lisa-s0-1a2b3c4d5e6f.json new_rows.csv --output labels.csv
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from common import cli, files, flags, hardware, parallel, results
from common.errors import Refusal
from common.options import Spelling, pick
from inputs import own_data
from inputs.prepare import Preparer
from reporting.markup import csv_text
from training import corrections, evaluation, model_files

CELLS_PER_WRITE = 2**21


def find_model(run: str | Path, folder: Path) -> Path:
    path = Path(run)
    if path.suffix == ".safetensors":
        return path
    result = path if path.is_file() else folder / f"{path.name.removesuffix('.json')}.json"
    if not result.is_file():
        raise Refusal(f"there is no run {run}; take one from the run column of report/runs.csv")
    weights = results.weights_file(result.parent, result.stem)
    if not weights.exists():
        seed = results.read(result)["seed"]
        raise Refusal(
            f"this run kept no model; repeat its train.py command with --seed {seed} --save all"
        )
    return weights


def predict(run: str | Path, rows: Any, **options: Any) -> pd.DataFrame:
    """predict.py from Python. Returns each row's label, class probabilities and number.

    `rows` is a path, a DataFrame, or an array like the x that the run was trained on. The options
    are the flags, as in `label_shift=True`. Bad input raises a Refusal.
    """
    values = _option_parser().parse_keywords(options)
    saved = model_files.read(find_model(run, values["results"]))
    settings, architecture = saved.settings, saved.architecture
    spelling = pick(Spelling, values)
    raw, copied = own_data.read_new_rows(rows, saved.recipe, spelling, values["copy"] or [])

    device = hardware.pick_device(values["device"])
    hardware.configure()
    inputs = Preparer(settings, architecture.reads, device).apply(raw, saved.recipe)
    model = saved.build(inputs.shape).to(device)
    hardware.configure(parallel.cores() if architecture.pretrained else 1)
    logits = evaluation.logits_of(model, inputs, slice(0, len(raw)))[0].T
    hardware.configure()
    if values["label_shift"]:
        known_logits = saved.tensors["calibration.logits"].T.float().numpy()
        known_labels = saved.tensors["calibration.labels"].numpy()
        factor, bias = corrections.label_shift(known_logits, known_labels, logits)
        logits = factor * logits + bias

    classes = saved.about["classes"]
    table = pd.DataFrame(softmax(logits, axis=1), columns=[f"p_{name}" for name in classes])
    table.insert(0, "label", np.array(classes)[logits.argmax(axis=1)])
    for name, column in copied.items():
        taken = name in table or name == "row"
        table[f"{name} (copied)" if taken else name] = column.array
    table["row"] = copied.index + 1
    return table


def _option_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--label-shift", action="store_true", help="adapt to the class shares estimated from FILE")
    add("--copy", nargs="+", action="extend", metavar="COL", help="columns to repeat in the output")
    add("--results", type=Path, default=Path("results"), help="where names are looked up")
    add("--device", default="auto")
    flags.add_spelling_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _option_parser()
    add = parser.add_argument
    add("run", metavar="RUN", help="a result file, its name, or its .safetensors file")
    add("file", metavar="FILE", type=Path, help="a table, a folder of images, or an .npz with x")
    add("--output", type=Path, metavar="CSV", help="default: standard output")
    options = vars(parser.parse_args(argv))
    run, file, output = (options.pop(name) for name in ("run", "file", "output"))
    read = file, Path(run), find_model(run, options["results"])
    if output and output.resolve() in [path.resolve() for path in read]:
        raise Refusal(f"--output would overwrite {output}, which this command reads")

    table = predict(run, file, **options)
    if options["label_shift"]:
        print("Corrected for label shift: each prediction has seen every row.", file=sys.stderr)
    step = max(1, CELLS_PER_WRITE // table.shape[1])
    chunks = (csv_text(table[at : at + step], header=at == 0) for at in range(0, len(table), step))
    if not output:
        sys.stdout.buffer.writelines(chunk.encode() for chunk in chunks)  # whatever the locale
        return
    with files.atomic(output) as scratch, scratch.open("w", encoding="utf-8", newline="") as out:
        out.writelines(chunks)


if __name__ == "__main__":
    cli.run(main)
