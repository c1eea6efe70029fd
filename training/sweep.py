"""Runs a comparison: skips what is finished, packs the rest into stacks, and shares them out."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from common import files, grid, hardware, parallel, results
from common.errors import Refusal
from common.settings import Run
from inputs.tensors import Images
from methods import Method
from models import Stack
from training import in_place, model_files, rates
from training.checkpoints import Trained, resume_file
from training.job import Job
from training.outputs import Writer
from training.rates import Train

SAVE_ALL_BYTES = 250e6  # if a grid's models need more, only the first seed's are kept by default
CACHE_BYTES, LARGEST_STACK, WORKER_BYTES = 12 << 20, 48, 300 << 20
COPIES = 6  # of its weights that a run touches: with gradients, moments and checkpoints
Summaries = list[dict[str, Any]]


def probed_rate(train: Train, job: Job) -> float:
    """Probed once per comparison, so that shards and later commands agree on it."""
    path = results.state_file(job.running.results, job.comparison, f"rate for {job.model_code}")
    if not path.exists():
        job = replace(job, ready=job.prepared)  # first, so that bad inputs leave nothing behind
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                files.write(path, str(_probe_apart(train, job)))
    try:
        return float(path.read_text())
    except ValueError as error:
        raise Refusal(f"{path} is damaged; delete it to probe the learning rate again") from error


def _probe_apart(train: Train, job: Job) -> float:
    if not _needs_worker(job):
        return rates.probe(train, job)
    with parallel.in_processes(1, train=train, job=job) as pool:
        return pool.submit(_probe).result()


def _probe() -> float:
    hardware.configure()
    return rates.probe(parallel.shared["train"], parallel.shared["job"])


def _needs_worker(job: Job) -> bool:
    """Beside a GPU autograd starts threads, after which this process could never fork."""
    return job.device.type == "cpu" and torch.cuda.is_available()


def run(train: Train, job: Job, runs: list[Run]) -> Summaries:
    """Trains this shard's unfinished runs. Returns a row of runs.csv for each run of the shard."""
    folder, save, (part, parts) = job.running.results, job.running.save, job.running.shard
    by_seed = sorted(runs, key=lambda run: run.seed)
    mine = by_seed[len(runs) * part // parts : len(runs) * (part + 1) // parts]
    must_keep = {
        "all": set(mine),
        "auto": {run for run in mine if run.seed == runs[0].seed},
        "none": set(),
    }[save]

    summaries, todo, code = [], [], dict[str, str]()
    for one in mine:
        identity = job.identity(one)
        code |= identity["code"]
        record = _finished(job, identity["run"], needs_model=one in must_keep)
        if record:
            summaries.append(results.summary(record, folder))
        else:
            todo.append(one)
    print(f"{len(mine)} runs: {len(summaries)} finished, {len(todo)} to train", flush=True)

    if todo:
        size = _size_of_run(job)
        fits = save == "auto" and len(runs) * size.model <= SAVE_ALL_BYTES
        served: dict[Run, list[Run]] = {}
        for one in todo:
            served.setdefault(_uncorrected(one), []).append(one)
        worker = Worker(train, job, Writer(job, served, set(mine) if fits else must_keep))
        _note_code(job, code)
        summaries += _train_all(worker, list(served), size, len(mine))
    else:
        _note_code(job, code)
    return summaries


def _uncorrected(run: Run) -> Run:
    """A correction comes after training, so all corrections of one run share its training."""
    if not run.method.correction:
        return run
    return replace(run, method=grid.canonical(replace(run.method, correction=None, name="erm")))


def _finished(job: Job, name: str, needs_model: bool) -> results.Record | None:
    try:
        record = results.read(job.running.results / f"{name}.json")
    except Refusal:  # absent or damaged
        return None
    lacks_model = record["chosen"] and not results.weights_file(job.running.results, name).exists()
    return None if needs_model and lacks_model else record


def _note_code(job: Job, code: dict[str, str]) -> None:
    """Tells the report which version of each piece of code is the current one."""
    for piece, version in code.items():
        path = results.state_file(job.running.results, job.comparison, piece)
        if not path.exists() or path.read_text() != version:
            files.write(path, version)


@dataclass(frozen=True)
class Bytes:
    model: int
    batch: int  # with what the model makes of it


def _size_of_run(job: Job) -> Bytes:
    architecture, shape, classes = job.architecture, job.inputs.shape, job.dataset.trained_classes
    model = Stack(architecture, job.settings, shape, [0], np.ones((1, classes)))
    model_bytes = sum(value.nbytes for value in model.tensors().values())
    width = model.weight.shape[2]
    per_example = 4 * (3 * width + 2 * classes)  # a mixed example is two rows and their sum
    if isinstance(job.inputs, Images):
        per_pixel = 600 if architecture.reads == "images" else 30
        per_pixel = 4000 if architecture.pretrained else per_pixel
        per_example += per_pixel * math.prod(shape[:2])
    elif architecture.pretrained:  # two texts of 100 tokens, at about 70 bytes a unit and layer
        per_example += 2 * 100 * 70 * width * model.body.network.config.num_hidden_layers
    elif architecture.reads == "vectors" and architecture.learns_features:
        per_example += 4 * math.prod(shape)
    return Bytes(model_bytes, job.settings.batch_size * per_example)


def pack(runs: list[Run], size: Callable[[Method], int], workers: int) -> list[list[Run]]:
    """Equal stacks of runs that can train together. Runs of one seed stay side by side."""
    alike: dict[tuple[Any, ...], list[Run]] = {}
    for one in runs:
        method = one.method
        loss = method.objective, method.penalty, method.adjust
        alike.setdefault((one.lr, method.mix, method.alpha, loss), []).append(one)
    stacks = []
    for members in alike.values():
        most = min(size(members[0].method), math.ceil(len(runs) / workers))
        parts = np.array_split(np.arange(len(members)), math.ceil(len(members) / most))
        stacks += [[members[position] for position in positions] for positions in parts]
    return sorted(stacks, key=_effort, reverse=True)  # short ones last, so workers end together


def _effort(stack: list[Run]) -> float:
    return len(stack) * (1.5 if stack[0].method.mix else 1)


@dataclass(frozen=True)
class Worker:
    train: Train
    job: Job
    write: Writer

    def __call__(self, runs: list[Run], progress: Callable[[int], Any]) -> Summaries:
        try:
            trained = _restored(self.job, runs) or self.train(self.job, runs, progress)
            summaries = self.write(runs, trained)
        except torch.OutOfMemoryError as error:
            raise Refusal("the device ran out of memory; try a smaller --batch-size") from error
        if path := resume_file(self.job, runs):
            path.unlink(missing_ok=True)
        gc.collect()  # it seldom runs by itself, and a cycle may hold a whole model
        return summaries


def _restored(job: Job, runs: list[Run]) -> Trained | None:
    """A stack from saved runs, so that a correction added later does not train them again."""
    names = [job.identity(one)["run"] for one in runs]
    records = [_finished(job, name, needs_model=True) or {} for name in names]
    if not all(record.get("chosen") for record in records):
        return None
    seeds, classes = [one.seed for one in runs], np.ones((len(runs), job.dataset.trained_classes))
    model = Stack(job.architecture, job.settings, job.inputs.shape, seeds, classes)
    for position, name in enumerate(names):
        saved = model_files.read(results.weights_file(job.running.results, name))
        for key, value in model.tensors().items():
            value[position] = saved.tensors[key]
    samplers = [grid.sampler(one.method, job.dataset, job.index) for one in runs]
    sampled = np.array([record["sampled"] for record in records])
    return Trained(model.to(job.device), samplers, sampled, [one["history"] for one in records])


def _train_all(worker: Worker, todo: list[Run], run: Bytes, grid_size: int) -> Summaries:
    job = worker.job
    architecture, on_cpu = job.architecture, job.device.type == "cpu"
    memory = hardware.free_memory(job.device)
    workers = 1
    if on_cpu:
        affordable = max(1, memory // (COPIES * run.model + run.batch + WORKER_BYTES))
        workers = min(job.running.workers or parallel.cores(), affordable)
    budget = min(CACHE_BYTES if on_cpu else 256 * CACHE_BYTES, memory // (2 * workers))

    def size(method: Method) -> int:
        if not architecture.stacks or (architecture.convolutional and on_cpu):
            return 1  # grouped convolutions are slow on a CPU
        touched = COPIES * run.model + (0 if in_place.suits(job, method) else run.batch)
        return min(max(budget // touched, 1), LARGEST_STACK)

    stacks = pack(todo, size, workers)
    threads = 1
    if architecture.pretrained:  # by the whole grid, not by what is left: a rerun must round alike
        threads = max(1, parallel.cores() // min(workers, grid_size))
    workers = min(workers, len(stacks))

    gc.freeze()  # or each worker's collector would walk, and so copy, all of torch's objects
    total = len(todo) * job.settings.steps
    bar = tqdm(None, "training", total, leave=False, disable=None, unit="step", unit_scale=True)
    with bar:
        if on_cpu and (workers > 1 or threads > 1 or _needs_worker(job)):
            return _in_processes(worker, stacks, workers, threads, bar)
        return [summary for stack in stacks for summary in worker(stack, bar.update)]


def _in_processes(
    worker: Worker, stacks: list[list[Run]], workers: int, threads: int, bar: tqdm
) -> Summaries:
    steps_done, summaries = parallel.CONTEXT.RawArray("q", len(stacks)), []
    with parallel.in_processes(workers, worker=worker, steps_done=steps_done) as pool:
        pending = {pool.submit(_work, slot, stack, threads) for slot, stack in enumerate(stacks)}
        while pending:
            finished, pending = wait(pending, timeout=0.5, return_when=FIRST_EXCEPTION)
            summaries += [summary for future in finished for summary in future.result()]
            bar.update(sum(steps_done) - bar.n)
    return summaries


def _work(slot: int, runs: list[Run], threads: int) -> Summaries:
    steps_done = parallel.shared["steps_done"]

    def progress(steps: int) -> None:
        steps_done[slot] += steps

    hardware.configure(threads)
    return parallel.shared["worker"](runs, progress)
