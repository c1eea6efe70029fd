"""Runs a comparison: skips what is finished, packs the rest into stacks, and gives each core a worker."""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import engine
import hardware
import parallel
import rates
import records
from cli import Refusal
from inputs import Images
from models import Stack
from preprocess import Preprocessor
from saving import Saver
from schema import Dataset
from settings import FINE_TUNED, Run, Settings

SAVE_ALL_BYTES = 250e6  # if a grid's models need more, only the first seed's are kept by default
CACHE_BYTES, LARGEST_STACK = 12 << 20, 48
Summaries = list[dict[str, Any]]


def run_grid(
    dataset: Dataset,
    settings: Settings,
    runs: list[Run],
    results: Path,
    cache_dir: Path,
    device: torch.device,
    save: str = "auto",
    shard: tuple[int, int] = (0, 1),
    workers: int | None = None,
) -> Summaries:
    shared = records.comparison(dataset, settings)
    prepared = functools.cache(lambda: _prepare(dataset, settings, cache_dir, device))
    if not runs[0].lr:
        lr = rates.find(results, shared, lambda: prepared()[0])
        runs = [replace(run, lr=lr) for run in runs]
    names = {run: records.identity(shared, run)["run"] for run in runs}
    part, parts = shard
    mine = sorted(runs, key=lambda run: run.seed)[len(runs) * part // parts : len(runs) * (part + 1) // parts]
    wanted = {run for run in mine if save == "all" or save != "none" and run.seed == runs[0].seed}
    summaries, todo = [], []
    for run in mine:
        try:
            record = records.read(results / f"{names[run]}.json")
        except Refusal:  # absent or damaged
            record = None
        if record is None or run in wanted and record["chosen"] and not records.weights_file(results, names[run]).exists():
            todo.append(run)
        else:
            summaries.append(records.summary(record))
    print(f"{len(mine)} runs: {len(summaries)} finished, {len(todo)} to train", flush=True)
    if not todo:
        return summaries

    results.mkdir(parents=True, exist_ok=True)
    job, recipe = prepared()
    inputs = job.inputs
    probe = Stack(settings, inputs.shape, dataset.trained_classes, [0])
    model_bytes = sum(value.nbytes for value in probe.tensors().values())
    if save == "auto" and len(runs) * model_bytes <= SAVE_ALL_BYTES:
        wanted = set(mine)

    run_bytes, memory = working_bytes(job, probe, model_bytes), hardware.free_memory(device)
    workers = min(workers or parallel.cores(), max(1, memory // (run_bytes + (300 << 20)))) if device.type == "cpu" else 1
    size = min(CACHE_BYTES * (1 if device.type == "cpu" else 64), memory // (2 * workers)) // run_bytes
    alone = settings.model in FINE_TUNED or (settings.model, device.type) == ("cnn", "cpu")  # grouped convolutions are slow there
    stacks = pack(todo, 1 if alone else min(max(size, 1), LARGEST_STACK), workers)
    # From the whole grid, not from what is left: a rerun must round alike.
    threads = max(1, parallel.cores() // min(workers, len(mine))) if settings.model in FINE_TUNED else 1
    saver = Saver(job, shared, recipe, results, wanted)
    gc.freeze()  # or each worker's collector would walk, and so copy, all of torch's objects
    with tqdm(total=len(todo) * settings.steps, desc="training", unit="step", unit_scale=True, leave=False, disable=None) as bar:
        # A process that has started threads, as autograd does beside a GPU, could not fork for the next dataset.
        if device.type == "cpu" and (min(workers, len(stacks)) > 1 or threads > 1 or torch.cuda.is_available()):
            return summaries + _in_workers(saver, stacks, min(workers, len(stacks)), threads, bar)
        return summaries + [summary for stack in stacks for summary in _train(saver, stack, bar.update)]


def _prepare(dataset: Dataset, settings: Settings, cache_dir: Path, device: torch.device) -> tuple[engine.Job, dict[str, Any]]:
    hardware.configure()
    recipe = {"kind": dataset.kind}
    inputs = Preprocessor(settings, recipe, device, dataset.index.rows, cache_dir, dataset.input_fingerprint)(dataset.inputs)
    dataset.inputs = None  # workers need only the prepared inputs
    return engine.Job(dataset, settings, inputs, device), recipe


def working_bytes(job: engine.Job, model: Stack, model_bytes: int) -> int:
    """Roughly the memory that one run touches in a step. A mixed example is two rows and their sum."""
    _, classes, width = model.weight.shape
    per_example = 4 * (3 * width + 2 * classes + (math.prod(job.inputs.shape) if job.settings.model == "mlp" else 0))
    if isinstance(job.inputs, Images):
        per_pixel = {"cnn": 600, "resnet50": 2500, "densenet121": 4000}.get(job.settings.model, 30)
        per_example += per_pixel * math.prod(job.inputs.shape[:2])
    elif model.pretrained:
        per_example += 2 * 100 * 70 * width * model.body.network.config.num_hidden_layers  # two texts of 100 tokens
    return 6 * model_bytes + job.settings.batch_size * per_example


def pack(runs: list[Run], size: int, workers: int) -> list[list[Run]]:
    """Equal stacks of runs that can train together. Runs of one seed stay side by side, and share their draws."""
    alike: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        row = run.method
        alike.setdefault((run.lr, row.mix, row.alpha, row.objective, row.penalty, row.adjust, row.correction), []).append(run)
    size = min(size, math.ceil(len(runs) / workers))
    stacks = [
        [members[position] for position in positions]
        for members in alike.values()
        for positions in np.array_split(np.arange(len(members)), math.ceil(len(members) / size))
    ]
    return sorted(stacks, key=lambda stack: -len(stack) * (1.5 if stack[0].method.mix else 1))  # short ones last


def _train(saver: Saver, runs: list[Run], advance: Callable[[int], Any]) -> Summaries:
    name = records.identity(saver.shared, runs[0])["run"]
    resumable = saver.job.settings.model in (*FINE_TUNED, "cnn") and len(runs) == 1
    resume_file = saver.results / "unfinished" / f"{name}.pt"
    try:
        summaries = saver(runs, engine.train(saver.job, runs, advance, resume_file if resumable else None))
    except torch.OutOfMemoryError as error:
        raise Refusal("the device ran out of memory; try a smaller --batch-size") from error
    resume_file.unlink(missing_ok=True)
    gc.collect()  # it seldom runs by itself, and a cycle may hold a whole model
    return summaries


def _work(position: int, runs: list[Run], threads: int) -> Summaries:
    def advance(steps: int) -> None:
        progress[position] += steps

    progress = parallel.shared["progress"]
    hardware.configure(threads)
    return _train(parallel.shared["saver"], runs, advance)


def _in_workers(saver: Saver, stacks: list[list[Run]], workers: int, threads: int, bar: tqdm) -> Summaries:
    progress, summaries = parallel.CONTEXT.RawArray("q", len(stacks)), []
    with parallel.in_processes(workers, saver=saver, progress=progress) as pool:
        pending = {pool.submit(_work, position, stack, threads) for position, stack in enumerate(stacks)}
        while pending:
            finished, pending = wait(pending, timeout=0.5, return_when=FIRST_EXCEPTION)
            summaries += [summary for future in finished for summary in future.result()]
            bar.update(sum(progress) - bar.n)
    return summaries
