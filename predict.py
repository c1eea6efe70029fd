"""Label new rows with a trained run.

python predict.py results/adult-linear-lisa-s0-1a2b3c4d5e6f.json new_rows.csv --output labels.csv
"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open

import cli
import flags
import own_data
import records
import storage
from cli import Refusal
from markup import csv_text
from methods import Array
from settings import Settings
from table_files import read_table


def find_weights(run: str, results: Path) -> Path:
    path = Path(run)
    if path.suffix == ".safetensors":
        return path
    result = path if path.is_file() else results / f"{path.name.removesuffix('.json')}.json"
    if not result.is_file():
        raise Refusal(f"there is no run {run}; take one from the run column of report/runs.csv")
    if not (weights := records.weights_file(result.parent, result.stem)).exists():
        seed = records.read(result)["seed"]
        raise Refusal(f"this run kept no model; repeat its train.py command with --seed {seed} --save all")
    return weights


def read_model(path: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Array]]:
    try:
        with safe_open(path, "numpy") as file:
            about, recipe = (json.loads(file.metadata()[key]) for key in ("run", "recipe"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Refusal(f"{path} is damaged or not a model saved by train.py") from error
    if about["format"] > records.FORMAT:
        raise Refusal(f"{path} has format {about['format']}, from a newer release")
    return about, recipe, tensors


def read_rows(args: argparse.Namespace, recipe: dict[str, Any]) -> Any:
    if "shape" in recipe:
        (x,) = own_data.read_arrays(args.file, ["x"])
        if list(x.shape[1:]) != recipe["shape"]:
            raise Refusal(f"rows of x have shape {x.shape[1:]}, but the model was trained on {tuple(recipe['shape'])}")
        return x
    names, kind = recipe["columns"], recipe["kind"]
    frame = read_table(args.file, names, () if kind == "table" else names, args.encoding, args.decimal)
    return frame[names] if kind == "table" else own_data.input_columns(frame, names, kind, args.file)


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", metavar="RUN", help="a result file, its name, or its .safetensors file")
    parser.add_argument("file", metavar="FILE", type=Path, help="a table with the model's input columns, or an .npz with x")
    parser.add_argument("--output", type=Path, metavar="CSV", help="default: standard output")
    parser.add_argument("--label-shift", action="store_true", help="adapt to the class shares estimated from FILE")
    parser.add_argument("--results", type=Path, default=Path("results"), metavar="DIR", help="where names are looked up")
    parser.add_argument("--device", default="auto")
    flags.add_encoding_flags(parser)
    args = parser.parse_args(argv)
    weights = find_weights(args.run, args.results)
    if args.output and args.output.resolve() in (args.file.resolve(), weights.resolve(), Path(args.run).resolve()):
        raise Refusal(f"--output would overwrite {args.output}, which this command reads")
    about, recipe, tensors = read_model(weights)
    raw = read_rows(args, recipe)
    settings = records.from_record(Settings, about["comparison"])

    import torch
    from scipy.special import softmax

    import corrections
    import encoders
    import hardware
    import parallel
    from engine import logits_of
    from models import Stack
    from preprocess import Preprocessor

    if settings.frozen_encoder and encoders.version(str(settings.encoder)) != settings.encoder_version:
        raise Refusal(f"the encoder {settings.encoder} has changed since this run was trained")
    device = hardware.pick_device(args.device)
    hardware.configure()
    inputs = Preprocessor(settings, recipe, device)(raw)
    model = Stack(settings, inputs.shape, len(about["classes"]), [0]).to(device)
    for name, value in model.tensors().items():
        value[0] = torch.from_numpy(tensors[name])
    hardware.configure(parallel.cores() if model.pretrained else 1)
    logits = logits_of(model, inputs, slice(0, len(raw)))[0].T
    if args.label_shift:
        calibration = tensors["calibration.logits"].T.astype(np.float32), tensors["calibration.labels"]
        factor, bias = corrections.label_shift(*calibration, logits)
        logits = factor * logits + bias
        print("Corrected for label shift: each prediction has seen all rows of the file.", file=sys.stderr)

    with ExitStack() as stack:
        scratch = stack.enter_context(storage.atomic(args.output)) if args.output else None
        file = stack.enter_context(scratch.open("w", encoding="utf-8", newline="")) if scratch else sys.stdout
        for position, chunk in enumerate(np.array_split(logits, 1 + logits.size // 2**21)):
            table = pd.DataFrame(softmax(chunk, axis=1), columns=[f"p_{name}" for name in about["classes"]])
            table.insert(0, "label", np.array(about["classes"])[chunk.argmax(axis=1)])
            file.write(csv_text(table, header=position == 0))


if __name__ == "__main__":
    cli.run(main)
