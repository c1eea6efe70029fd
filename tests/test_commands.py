"""Whole commands: interruptions, shards, saved formats and installation."""

import dataclasses
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import (
    REPO,
    command,
    copy_of_repo,
    people,
    predictions,
    read_results,
    run,
    save_npz,
    scores,
)

import analysis
from common import parallel
from common import results as result_files
from common.errors import Refusal
from common.options import pick
from common.settings import Run, Settings
from methods import Method
from training import optimizer, sweep

LONG = "--dataset gaussian --method study --seed 0 1 2 3 4 5 --steps 4000 --workers 2"


def histories(results):
    return {one["run"]: (one["history"], one["sampled"]) for one in results}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return run(LONG, str(tmp_path_factory.mktemp("undisturbed")))


@pytest.mark.skipif(
    sys.platform != "linux", reason="finds the workers among the process's children"
)
@pytest.mark.parametrize(
    "blow, message", [("kill", ""), ("ctrl-c", "interrupted"), ("worker", "a worker died")]
)
def test_the_same_command_finishes_after_a_blow(blow, message, undisturbed):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command("train.py", LONG + " --device cpu"), start_new_session=True, **pipes
    ) as process:
        while not list(Path("results").glob("*.json")):
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children()
        if blow == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            (process if blow == "kill" else workers[0]).kill()
        errors = process.communicate(timeout=60)[
            1
        ]  # returns only once every worker has closed the pipe
    assert len(workers) == 2 and process.returncode != 0
    assert message in errors and "Traceback" not in errors
    assert 0 < len(read_results()) < len(undisturbed)
    for found, expected in zip(run(LONG), undisturbed, strict=True):
        assert (found["run"], found["sampled"]) == (expected["run"], expected["sampled"])
        assert scores(found) == pytest.approx(
            scores(expected), abs=0.002
        )  # another stack may round one row the other way


def test_spawned_workers_give_the_same_results(monkeypatch):
    """As on macOS and Windows."""
    flags = "--dataset gaussian --method erm lisa --steps 50"
    forked = run(flags, "forked")
    monkeypatch.setattr(parallel, "CONTEXT", multiprocessing.get_context("spawn"))
    assert histories(run(flags)) == histories(forked)
    analysis.main([])
    assert list(Path("results/report").glob("*/scores.png"))


def test_a_full_disk_gives_one_line_and_spoils_nothing():
    resource = pytest.importorskip("resource")
    flags = "--dataset gaussian --method erm lisa --steps 50 --lr 0.01 --device cpu"

    def refuse_writes_past_2_kb():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    failed = subprocess.run(
        command("train.py", flags + " --save none"),
        preexec_fn=refuse_writes_past_2_kb,
        capture_output=True,
    )
    assert (
        failed.returncode == 1
        and failed.stderr.startswith(b"error: ")
        and failed.stderr.count(b"\n") == 1
    )
    assert not [path for path in Path("results").glob("*") if path.is_file()]
    assert histories(run(flags)) == histories(run(flags, "elsewhere"))


@pytest.mark.parametrize("model", ["cnn --method group_dro", "bert --method fish"])
def test_a_long_run_resumes_from_its_last_evaluation(model, monkeypatch, request):
    flags = f"--model {model} --steps 21 --eval-every 7 --batch-size 8 --lr 0.01 --dataset "
    if "bert" in model:
        words = np.random.default_rng(0).choice(["red", "green so", "blue and so"], 200)
        pd.DataFrame({"t": words, "y": words == "red", "d": [0, 1] * 100}).to_csv(
            "t.csv", index=False
        )
        flags += (
            f"t.csv --text t --label y --domain d --encoder {request.getfixturevalue('toy_bert')}"
        )
    else:
        flags += "cdigits --augment shift"
    whole, schedule = run(flags, "whole"), optimizer.schedule

    def fail_at(bad_step):
        def factor(settings, step):
            if step == bad_step:
                raise Refusal("cut off")
            return schedule(settings, step)

        monkeypatch.setattr(optimizer, "schedule", factor)

    fail_at(17)
    with pytest.raises(Refusal, match="cut off"):
        run(flags)
    fail_at(14)  # a run that started over would meet this
    (resumed,) = run(flags)
    assert (
        histories([resumed]) == histories(whole) and resumed["invariance"] == whole[0]["invariance"]
    )
    assert not list(Path("results/unfinished").iterdir())


@pytest.mark.parametrize("first", [0, 1])
def test_shards_split_a_grid_without_overlap(first):
    flags = "--dataset gaussian --method erm lisa --seed 0 1 2 3 --steps 2"
    parts = [
        one["run"]
        for part in range(first, first + 3)
        for one in run(f"{flags} --shard {part}/3", f"shard{part}")
    ]
    assert sorted(parts) == [one["run"] for one in run(flags)]


def test_finished_runs_are_skipped_and_changed_data_is_not(capsys):
    arrays, flags = save_npz(), "--dataset data.npz --method erm --steps 5"
    run(flags)
    run(flags + " --seed 0 1")
    assert "2 runs: 1 finished, 1 to train" in capsys.readouterr().out
    arrays["x"][17, 3] += 0.001
    save_npz(**arrays)
    assert len(run(flags)) == 3


def test_a_large_sweep_keeps_one_seeds_models_and_can_restore_another(monkeypatch):
    monkeypatch.setattr(sweep, "SAVE_ALL_BYTES", 0)
    save_npz()
    flags = "--dataset data.npz --method erm --steps 5 --seed"
    *_, last = run(flags + " 0 1 2")
    assert len(list(Path("results/weights").iterdir())) == 1
    with pytest.raises(Refusal, match="--seed 2 --save all"):
        predictions(last, "data.npz")
    run(flags + " 2 --save all")
    assert len(predictions(last, "data.npz")) == 600


def test_results_and_models_of_format_1_still_open():
    shutil.copytree(REPO / "tests/format_1", "results")
    (record,) = read_results()
    expected = pd.read_csv("results/expected.csv")
    assert predictions(record, "results/rows.csv").p_yes.to_numpy() == pytest.approx(
        expected.p_yes, abs=1e-5
    )
    people().to_csv("generated.csv", index=False)
    run(
        "--dataset generated.csv --label left --domain city --method lisa --model linear "
        "--steps 200"
    )
    analysis.main([])
    runs = pd.read_csv("results/report/runs.csv").set_index("run")
    released = runs.test_worst[str(Path(f"results/{record['run']}.json").absolute())]
    assert len(runs) == 2 and released == pytest.approx(record["chosen"]["test"]["worst"])
    text = Path("results/report/report.md").read_text()
    assert "## generated, linear, defaults before 0.3" in text and "over seeds only" in text


def test_a_released_run_keeps_its_name_when_a_setting_is_added():
    @dataclasses.dataclass(frozen=True)
    class LaterSettings(Settings):
        novelty: int = 0

    (record,) = read_results(REPO / "tests/format_1")
    settings = pick(LaterSettings, record["comparison"])
    one = Run(pick(Method, record["method"]), record["lr"], record["seed"])
    names = [
        result_files.identity(record["comparison"] | result_files.named_fields(variant), one, {})[
            "run"
        ]
        for variant in (settings, dataclasses.replace(settings, novelty=1))
    ]
    assert names[0] == "generated-linear-lisa-s0-ad39eb44c0b2" != names[1]


@pytest.mark.parametrize("script", ["train", "analysis", "predict"])
def test_errors_are_one_line(script):
    failed = subprocess.run(command(f"{script}.py", "--nonsense"), capture_output=True, text=True)
    assert (
        failed.returncode == 1
        and failed.stderr.startswith("error: ")
        and failed.stderr.count("\n") == 1
    )


def test_an_installed_copy_runs_outside_the_checkout():
    copy_of_repo("source")
    Path("training").mkdir()
    for users_own in ("data.py", "models.py", "training/__init__.py"):
        Path(users_own).write_text("raise SystemExit('the wrong module')")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site",
        "./source",
    ]
    subprocess.run(pip, check=True)
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {
        "bin",
        "selective_mixup",
    }
    program = [
        "site/bin/selective-mixup",
        *"train --dataset gaussian --method erm lisa --steps 5".split(),
    ]
    subprocess.run(
        program, env=os.environ | {"PYTHONPATH": os.pathsep.join([".", "site"])}, check=True
    )
    assert len(read_results()) == 2
