import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import data
import predict
import records
import train
from cli import Refusal

REPO = Path(__file__).parent.parent
COLOURS = ["red", "green", "blue"]


def run(flags, results="results"):
    """Trains through train.py's entry point, and returns the folder's result files."""
    train.main([*shlex.split(flags), "--results", results, "--device", "cpu"])
    return read_results(results)


def read_results(folder="results"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]


def command(script, flags):
    return [sys.executable, str(REPO / script), *shlex.split(flags)]


def load(flags):
    args = train.make_parser().parse_args(shlex.split(flags))
    return data.load(args.dataset[0], args, args.shift[0])


def refused(flags, message):
    with pytest.raises(Refusal, match=message):
        run(flags)
    assert not read_results()


def scores(record):
    return records.scores(record, record["chosen"])


def by_label(results, score="test_worst"):
    return pd.DataFrame(map(records.summary, results)).groupby("label")[score].mean()


def predictions(record, file, flags=""):
    predict.main([f"results/{record['run']}.json", str(file), "--output", "predicted.csv", *flags.split()])
    return pd.read_csv("predicted.csv", dtype={"label": str}, keep_default_na=False)


def save_npz(path="data.npz", rows=600, shape=(6,), classes=2, **changes):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=rows)
    domain = (y + (rng.random(rows) < 0.25)) % 2
    x = rng.standard_normal((rows, *shape)).astype(np.float32)
    x.T[0] += 2 * y
    x.T[1] += 2 * domain
    arrays = {"x": x, "y": y, "domain": domain, "split": np.arange(rows) * 4 // rows % 3} | changes
    np.savez(path, **arrays)
    return arrays


def people(rows=400):
    rng = np.random.default_rng(0)
    age, plan = rng.integers(18, 80, rows), rng.choice(["None", "NA", "gold"], rows)
    income = np.where(rng.random(rows) < 0.1, np.nan, rng.normal(2000, 900, rows).round(2))
    left = age / 10 + 3 * (plan == "None") + rng.normal(size=rows) > 6
    columns = {"age": age, "monthly income": income, "plan": plan, "city": rng.choice(["Zürich", "Oslo, N"], rows)}
    return pd.DataFrame(columns | {"left": np.where(left, "yes", "no")})


def paint(path, colour, size=(40, 36), mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, COLOURS[colour]).save(path)
