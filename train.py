"""Train a grid of methods and seeds on a dataset. Finished runs are skipped.

python train.py --dataset gaussian --method all --seed 0 1 2
python train.py --dataset people.csv --label income --domain sex --method erm lisa
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import data
import methods
import models
from common import cli, flags, grid
from common.dataset import describe
from common.errors import Refusal
from common.options import Options
from common.results import scores_table
from common.settings import Run
from training import in_place, objectives, plan, sweep
from training.batches import Batches
from training.checkpoints import Checkpoints, Trained
from training.job import Job
from training.optimizer import Optimizer


def train(job: Job, runs: list[Run], progress: Callable[[int], Any]) -> Trained:
    """The one training loop. `runs` is a stack: they share a way to mix and an objective."""
    settings, seeds = job.settings, [run.seed for run in runs]
    samplers = [grid.sampler(run.method, job.dataset, job.index) for run in runs]
    priors = np.stack([objectives.starting_prior(sampler) for sampler in samplers])
    model = models.Stack(job.architecture, settings, job.inputs.shape, seeds, priors).to(job.device)
    objective = objectives.build(model, samplers, seeds)
    optimizer = Optimizer(model, objective.weights, settings, [run.lr for run in runs])
    batches = Batches(job, samplers, seeds)
    checkpoints = Checkpoints(job, runs, model, [*objective.state, *optimizer.state])
    backward = in_place.backward if batches.in_place else objective.backward  # the same gradient

    progress(checkpoints.resumed_at * len(runs))
    for step, batch in batches.after(checkpoints.resumed_at):  # draw anchors, pair, mix or keep
        backward(model, batch, step / settings.steps)
        optimizer.step(step)
        objective.after_step(step, settings.steps)
        checkpoints.update(step)  # average the weights, validate, keep the best
        progress(len(runs))
    return Trained(checkpoints.best(), samplers, batches.sampled, checkpoints.history)


def run(options: Options) -> pd.DataFrame:
    """Combines each dataset with an architecture and the methods, and trains what is missing."""
    summaries = []
    for source in (fold for one in options.sources for fold in data.folds(one)):
        dataset = data.load(source)
        print(describe(dataset), flush=True)
        architecture = models.choose(dataset, options.training, options.finetune)
        job, default_rate = plan.job(dataset, architecture, options.training, options.running)
        for note in job.notes():
            print(note)
        chosen = plan.runnable(job, options.methods)
        rates = options.rates or [default_rate or sweep.probed_rate(train, job)]
        runs = [Run(one, lr, seed) for seed in options.seeds for lr in rates for one in chosen]
        finished = sweep.run(train, job, runs)
        if finished:
            order = [methods.label(method) for method in chosen]
            print(f"\n{dataset.scoring.in_words()}\n{scores_table(finished, order)}\n")
        summaries += finished
    return pd.DataFrame(summaries)


def study(dataset: Any, **options: Any) -> pd.DataFrame:
    """train.py from Python. Returns a row per run, with the columns of runs.csv.

    `dataset` is a name, a path, a DataFrame, or a dict of the arrays x, y, domain and split. The
    options are the flags, as in `study(frame, label="income", method=["erm", "lisa"])`.
    Bad input raises a Refusal.
    """
    return run(flags.options_of(make_parser().parse_keywords(options) | {"dataset": [dataset]}))


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    flags.add_data_flags(parser, data.DATASETS)
    flags.add_method_flags(parser)
    flags.add_training_flags(parser, models.MODELS)
    listing = "print the datasets, or those that need no download"
    parser.add_argument("--list", **cli.choice("--list", ["all", "ready"]), help=listing)
    return parser


def main(argv: list[str] | None = None) -> None:
    values = vars(make_parser().parse_args(argv))
    if values["list"]:
        ready = values["list"] == "ready"
        print("\n".join(data.ready(flags.source_of(values, "")) if ready else data.DATASETS))
    elif not values["dataset"]:
        raise Refusal(f"name the data with --dataset: a file, or one of {', '.join(data.DATASETS)}")
    elif len(runs := run(flags.options_of(values))) == 1:
        print(f"Run: {runs.run[0]}")


if __name__ == "__main__":
    cli.run(main)
