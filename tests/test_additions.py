"""The additions of docs/development.md, pasted into a copy of the repo and run as commands."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import REPO, by_label, copy_of_repo, load, read_results, scores

from common.source_code import fingerprint
from training import objectives

PAGE = (REPO / "docs/development.md").read_text()
PAIRS, LOSS, MODEL, DATASET = re.findall(r"^python (train\.py .*)$", PAGE, re.MULTILINE)


@pytest.fixture(autouse=True)
def repo():
    folder = copy_of_repo("repo")
    for file, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL):
        with (folder / file).open("a") as source:
            source.write(f"\n\n{code}")


def python(line, check=True):
    script, *flags = shlex.split(line)
    done = subprocess.run(
        [sys.executable, f"repo/{script}", *flags], capture_output=True, text=True
    )
    assert not (check and done.returncode), done.stderr
    return done.stdout + done.stderr


def edit(file, old, new):
    text = Path("repo", file).read_text()
    assert old in text
    Path("repo", file).write_text(text.replace(old, new))


def test_pairing_functions_get_attribution_and_a_preview_and_edits_retrain_only_their_runs():
    command = f"{PAIRS} --steps 300 --device cpu"
    python(command)
    first = read_results()
    preview = python(PAIRS.replace("train.py", "analysis.py --preview"))
    assert "nearest_other_class [shares estimated]" in preview
    assert "adjacent_year [shares estimated]" not in preview
    expected = pd.read_csv("results/preview/toward_uniform_groups.csv")
    for record in (one for one in first if one["method"]["mix"]):
        drawn = np.array(record["sampled"]) / sum(record["sampled"])
        column = expected.filter(like=f"selective_mixup {record['method']['criterion']}").squeeze()
        assert drawn == pytest.approx(column, abs=0.01)

    edit("methods.py", "    return abs(partner", "    # A remark.\n    return abs(partner")
    assert "5 finished, 0 to train" in python(command)
    edit("methods.py", "def focal(", "def renamed(")
    assert "5 finished, 0 to train" in python(command)
    edit("methods.py", "astype(int)) == 1", "astype(int)) == 2")
    assert "3 finished, 2 to train" in python(command)
    assert "2 runs of an earlier version of the pairing function adjacent_year" in python(
        "analysis.py"
    )
    reported = {Path(run).stem for run in pd.read_csv("results/report/runs.csv").run}
    assert len(read_results()) == 7 and len(reported & {one["run"] for one in first}) == 3
    attribution = pd.read_csv("results/report/attribution.csv")
    assert set(attribution.dropna(subset="mixing").criterion) == {
        "adjacent_year",
        "nearest_other_class",
    }
    assert "adjacent_year" not in python("analysis.py --preview --dataset gaussian --method study")


def test_a_loss_is_attributed_against_erm_with_that_loss():
    python(f"{LOSS} cross_entropy --steps 300 --lr 0.01 --device cpu")
    python("analysis.py")
    found = by_label(read_results())
    total = pd.read_csv("results/report/attribution.csv").set_index("loss").total
    mixed = "selective_mixup diff_class_same_domain"
    assert found["focal"] != found["erm"]
    assert total["focal"] == pytest.approx(found[f"{mixed} + loss focal"] - found["focal"])
    assert total["cross_entropy"] == pytest.approx(found[mixed] - found["erm"])
    edit("methods.py", ".exp()) ** 2", ".exp()) ** 3")
    assert "3 finished, 3 to train" in python(
        f"{LOSS} cross_entropy --steps 300 --lr 0.01 --device cpu"
    )


def test_a_plain_module_trains_for_several_seeds_and_predicts_exactly():
    command = f"{MODEL} --steps 100 --device cpu"
    python(command)
    results, dataset = read_results(), load("--dataset gaussian")
    assert len({scores(one)["test_average"] for one in results}) == 6
    np.savez("test.npz", x=dataset.inputs[dataset.rows(2)])
    predict = f"predict.py results/{results[-1]['run']}.json test.npz --output labels.csv"
    python(predict)
    accuracy = (pd.read_csv("labels.csv").label == dataset.y[dataset.rows(2)]).mean()
    assert accuracy == pytest.approx(scores(results[-1])["test_average"]) and accuracy > 0.7

    edit("models.py", "nn.Linear(64, 64), nn.ReLU()", "nn.Linear(64, 64), nn.Tanh()")
    assert "has been edited since" in python(predict, check=False)
    assert "0 finished, 6 to train" in python(command)


def test_a_dataset_brings_its_defaults():
    python(f"{DATASET} --device cpu")
    assert {one["comparison"]["model"] for one in read_results()} == {"mlp"}
    assert by_label(read_results(), "test_average").min() > 0.93


def test_fingerprints_are_the_same_in_any_process_and_beside_any_addition():
    script = """
import methods, models
from common.source_code import fingerprint
from training import corrections, objectives
pieces = [methods.CRITERIA[name].function for name in methods.STUDY_CRITERIA]
pieces += [models.MODELS[name].body for name in ("linear", "table", "bag", "cnn", "bert")]
pieces += [*objectives.OBJECTIVES.values(), *corrections.CORRECTIONS.values()]
print(*map(fingerprint, pieces))
"""
    plain, extended = (
        subprocess.check_output([sys.executable, "-c", script], cwd=folder).split()
        for folder in (REPO, "repo")
    )
    assert plain == extended and len(set(plain)) == len(plain)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the fingerprint is that of 3.11")
def test_the_released_runs_of_plain_cross_entropy_stay_finished():
    """Any edit of `Objective` renames nearly every run, so it needs a line in the changelog."""
    assert fingerprint(objectives.definition("cross_entropy")) == "da6ac860"
