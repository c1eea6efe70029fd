import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import data
import predict
import train
from common import flags as flag_values
from common import results as result_files
from common.errors import Refusal
from common.options import Running
from inputs.prepare import Prepared
from models import MODELS, Stack
from training.job import Job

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
    return data.load(options(flags).sources[0])


def options(flags):
    return flag_values.options_of(vars(train.make_parser().parse_args(shlex.split(flags))))


def copy_of_repo(folder):
    """Its source and what packaging needs."""
    Path(folder).mkdir()
    for pattern in ("*.py", "*.sh", "*.toml", "*.txt", "*.md"):
        for file in REPO.glob(pattern):
            shutil.copy(file, folder)
    for package in REPO.glob("*/__init__.py"):
        shutil.copytree(package.parent, Path(folder, package.parent.name))
    return Path(folder)


def job_for(dataset, settings, inputs, device):
    return Job(
        dataset, MODELS[settings.model], settings, device, Running(), ready=Prepared(inputs, {})
    )


def stack_for(settings, shape, seeds, class_shares=(0.5, 0.5)):
    return Stack(
        MODELS[settings.model], settings, shape, seeds, np.tile(class_shares, (len(seeds), 1))
    )


def refused(flags, message):
    with pytest.raises(Refusal, match=message):
        run(flags)
    assert not read_results()


def scores(record):
    return result_files.scores(record, record["chosen"])


def by_label(results, score="test_worst"):
    return (
        pd.DataFrame([result_files.summary(one, Path()) for one in results])
        .groupby("label")[score]
        .mean()
    )


def predictions(record, file, flags=""):
    predict.main(
        [f"results/{record['run']}.json", str(file), "--output", "predicted.csv", *flags.split()]
    )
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
    columns = {
        "age": age,
        "monthly income": income,
        "plan": plan,
        "city": rng.choice(["Zürich", "Oslo, N"], rows),
    }
    return pd.DataFrame(columns | {"left": np.where(left, "yes", "no")})


def paint(path, colour, size=(40, 36), mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, COLOURS[colour]).save(path)
