"""The product on a workload: all that train.py does from data in memory, down to its files."""

from __future__ import annotations

import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import models
import train
from benchmark.workloads import Encoding, Sweep, as_texts, generate, to_encode
from common.dataset import Dataset, assemble
from common.options import Running, Training
from common.settings import Run
from training import plan, sweep
from training.job import Job


def _job(dataset: Dataset, wishes: Training, folder: str) -> Job:
    running = Running(Path(folder), Path(folder), device="cpu")
    return plan.job(dataset, models.choose(dataset, wishes), wishes, running)[0]


def train_sweep(load: Sweep, precision: str) -> tuple[float, float]:
    """Seconds per step of a run: in the sweep, and for one run alone."""
    x, *rest = generate(load)
    kind = "text" if x.dtype.kind == "i" else "vectors" if x.ndim == 2 else "pixels"
    raw = pd.DataFrame({"text": as_texts(x, load.model != "bag")}) if kind == "text" else x
    wishes = Training(load.model, steps=load.steps, eval_every=load.steps, precision=precision)
    wishes |= Training(batch_size=load.batch, optimizer=load.optimizer)

    def timed(runs: list[Run]) -> float:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            job = _job(assemble(raw, kind, *rest), wishes, folder)
            start = time.perf_counter()
            sweep.run(train.train, job, runs)
            return (time.perf_counter() - start) / (len(runs) * load.steps)

    runs = [Run(method, 1e-3, seed) for seed in range(load.seeds) for method in load.methods]
    timed(runs[:1])  # loads the libraries, as the baselines have before their clocks start
    return timed(runs), timed(runs[:1])


def encode(load: Encoding, precision: str) -> float:
    """Seconds per row, with the encoder's own resizing, the cache and the scaling."""
    rows = to_encode(load)

    def timed(some: Any) -> float:
        raw, kind = (pd.DataFrame({"text": some}), "text") if load.text else (some, "pixels")
        numbers = np.arange(len(some))
        dataset = assemble(raw, kind, numbers % 2, 0 * numbers, 3 * numbers // len(some))
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            job = _job(dataset, Training(encoder=load.encoder, precision=precision), folder)
            start = time.perf_counter()
            assert job.inputs
            return (time.perf_counter() - start) / len(some)

    timed(rows[:12])
    return timed(rows)
