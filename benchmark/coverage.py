"""How often the report's 95% intervals hold the true effect, on generated data.

python -m benchmark.coverage

Each table is trained with many seeds and scored on a very large test set, which gives the true
effects. Intervals are then made from a few of the seeds and a small part of the test rows.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import train
from common import results
from common.dataset import assemble
from common.metrics import Scorer
from common.splits import TEST
from methods import Array
from reporting.intervals import Effect, deviations, training_noise

TABLES, SEEDS, TRIALS = 14, 27, 12
ROWS = 1300, 300, 100_000
METHODS = ["erm", "resampling", "selective_sampling", "selective_mixup", "mixup"]


def generate(rng: np.random.Generator) -> dict[str, Array]:
    """Two classes, and a domain that goes with the class to a degree that varies by table."""
    split = np.repeat([0, 1, 2], ROWS)
    y = (rng.random(len(split)) < rng.uniform(0.25, 0.5)).astype(int)
    domain = y ^ (rng.random(len(y)) < rng.uniform(0.1, 0.5))
    x = rng.standard_normal((len(y), 10), np.float32)
    x[:, 0] += rng.uniform(0.8, 2.5) * y
    x[:, 1] += rng.uniform(0, 2.5) * domain
    return {"x": x, "y": y, "domain": domain, "split": split}


def trials(table: int) -> list[dict[str, object]]:
    rng = np.random.default_rng(table)
    arrays = generate(rng)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        runs = train.study(
            arrays, method=METHODS, seed=range(SEEDS), steps=500, save="none", results=folder
        )
        runs = runs.sort_values(["label", "seed"])
        records = [results.read(Path(run)) for run in runs.run]
    packed = [record["outcomes"]["chosen"]["test"] for record in records]
    noise = np.array([np.append(0, training_noise(one, "test", "worst")) for one in records])
    outcomes = np.stack([results.unpack(text, "accuracy") for text in packed])
    truth = runs.groupby("label").test_worst.mean()
    held_in = ROWS[0] + ROWS[1]

    found = []
    for size, trial in itertools.product((400, 4000), range(TRIALS)):
        rows = rng.choice(ROWS[2], size, replace=False)
        kept = np.append(np.arange(held_in), held_in + rows)
        x, y, domain, split = (values[kept] for values in arrays.values())
        sets = Scorer(assemble(x, "vectors", y, domain, split), TEST).sets
        measured = sets.score("worst", (sets.matrix @ outcomes[:, rows].T).T / sets.sizes)[:, None]
        moved = deviations(sets, "worst", outcomes[:, rows], False, trial)
        of_rows = np.hstack([measured, measured + moved])
        erm = truth.index.get_loc("erm")
        for seeds, (place, label) in itertools.product((1, 3, 9), enumerate(truth.index)):
            chosen, true = rng.permutation(SEEDS)[:seeds], truth[label] - truth["erm"]
            samples = (of_rows + noise if seeds == 1 else of_rows).reshape(len(truth), SEEDS, -1)
            sample = pd.DataFrame(samples[place, chosen] - samples[erm, chosen])
            for over, effect in (
                ("seeds and rows", Effect.of(sample)),
                ("seeds", Effect.of(sample[[0]])),
            ):
                if label != "erm" and not np.isnan(effect.low):
                    wrong = effect.low > 0 > true or effect.high < 0 < true
                    case = {"over": over, "seeds": seeds, "test rows": size}
                    found.append(
                        case | {"holds %": effect.low <= true <= effect.high, "wrong sign %": wrong}
                    )
    return found


def main() -> None:
    frame = pd.DataFrame([trial for table in range(TABLES) for trial in trials(table)])
    print((100 * frame.groupby(["over", "seeds", "test rows"]).mean()).round(1).to_string())


if __name__ == "__main__":
    main()
