"""run_all.sh."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
from helpers import REPO, copy_of_repo


def test_run_all_shards_over_a_job_array_and_devices():
    Path("repo/.venv/bin").mkdir(parents=True)
    for name in ("run_all.sh", "requirements.txt", "train.py"):
        shutil.copy(REPO / name, "repo")
    Path("repo/.venv/installed-requirements.txt").write_text(
        2 * (REPO / "requirements.txt").read_text()
    )
    Path("repo/.venv/bin/python").write_text('#!/bin/sh\necho "$@"\n')
    Path("repo/.venv/bin/python").chmod(0o755)
    slurm = {
        "SLURM_ARRAY_TASK_ID": "3",
        "SLURM_ARRAY_TASK_MIN": "1",
        "SLURM_ARRAY_TASK_COUNT": "4",
        "DEVICES": "cuda:0 cuda:1",
    }
    calls = subprocess.check_output(
        ["bash", "repo/run_all.sh", "cmnist", "--results", "out"], env=os.environ | slurm, text=True
    )
    assert (
        "--device cuda:0 --shard 4/8 --results out" in calls
        and "--device cuda:1 --shard 5/8" in calls
    )
    assert calls.endswith("analysis.py --results out\n")


def test_run_all_trains_and_reports_for_real():
    repo = copy_of_repo("repo")
    (repo / ".venv/bin").mkdir(parents=True)
    (repo / ".venv/bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (repo / ".venv/bin/python").chmod(0o755)
    (repo / ".venv/installed-requirements.txt").write_text(
        2 * (REPO / "requirements.txt").read_text()
    )
    subprocess.run(["bash", "repo/run_all.sh", "gaussian", "--steps", "100"], check=True)
    runs = pd.read_csv("results/report/runs.csv")
    assert runs.groupby("label").seed.nunique().eq(9).all() and runs.label.nunique() > 29
    assert pd.read_csv("results/report/attribution.csv").total.max() > 0.2
