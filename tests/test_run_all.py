"""run_all.sh."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import REPO, copy_of_repo


def script(path, body):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{body}\n")
    Path(path).chmod(0o755)


@pytest.fixture
def run_all():
    """With a Python that prints its arguments, and names the GPUs in $GPUS."""
    script("repo/.venv/bin/python", 'case $2 in *usable_gpus*) echo $GPUS ;; *) echo "$@" ;; esac')
    for name in ("run_all.sh", "requirements.txt", "train.py"):
        shutil.copy(REPO / name, "repo")
    installed = 2 * (REPO / "requirements.txt").read_text()
    Path("repo/.venv/installed-requirements.txt").write_text(installed)

    def call(flags="", **variables):
        command = [shutil.which("bash"), "repo/run_all.sh", "cmnist", *flags.split()]
        return subprocess.run(command, env=os.environ | variables, text=True, capture_output=True)

    return call


def array_task(number, numbers):
    values = {"ID": number, "MIN": min(numbers), "MAX": max(numbers), "COUNT": len(numbers)}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


def shards(done):
    return sorted(re.findall(r"--device (\S+) --shard (\S+)", done.stdout))


def test_run_all_shards_over_a_job_array_and_usable_gpus(run_all):
    done = run_all("--results=out", GPUS="cuda:0 cuda:2", **array_task(3, [1, 2, 3, 4]))
    assert shards(done) == [("cuda:0", "4/8"), ("cuda:2", "5/8")]
    assert done.stdout.endswith("analysis.py --results out\n")
    assert shards(run_all(DEVICES="cuda:1 cuda:3")) == [("cuda:1", "0/2"), ("cuda:3", "1/2")]


def test_a_users_own_shard_and_device_are_not_trained_twice(run_all):
    gpus = {"GPUS": "cuda:0 cuda:1"}
    assert shards(run_all("--shard 2/3", **gpus)) == [("cuda:0", "4/6"), ("cuda:1", "5/6")]
    assert shards(run_all("--device cpu", **gpus)) == [("cpu", "0/1")]


@pytest.mark.parametrize("numbers", [[3, 5], [5], [1, 2, 3], [0, 10, 20], [1, 2, 6], [0, 1, 4]])
def test_an_array_covers_the_grid_or_is_refused(run_all, numbers):
    tasks = [run_all(**array_task(number, numbers)) for number in numbers]
    trained = [shard for task in tasks for _, shard in shards(task)]
    if len(set(np.diff(numbers))) <= 1:
        assert trained == [f"{part}/{len(numbers)}" for part in range(len(numbers))]
    else:
        assert len(set(trained)) == len(trained)
        assert any(task.returncode and "--array=0-2" in task.stderr for task in tasks)


def test_a_venv_is_replaced_only_if_its_python_is_too_old(run_all):
    shutil.copy("repo/.venv/bin/python", "new")
    script("bin/python3", '[ "$1" = -c ] || cp new "$4/bin/python"')
    path = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    script("repo/.venv/bin/python", "exit 127")
    assert "does not run here" in run_all(PATH=path).stderr
    script("repo/.venv/bin/python", "exit 3")
    assert shards(run_all(PATH=path)) == [("auto", "0/1")]


def test_no_venv_is_made_with_an_old_python(run_all):
    shutil.rmtree("repo/.venv")
    for version in ("3", "3.11", "3.12", "3.13", "3.14"):
        script(f"bin/python{version}", "exit 3")
    done = run_all(PATH=f"{Path('bin').absolute()}:{os.environ['PATH']}")
    assert done.returncode and "Python 3.11.4" in done.stderr and not Path("repo/.venv").exists()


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
