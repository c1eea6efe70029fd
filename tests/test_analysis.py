"""The report, the preview and the theory page."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import load, people, read_results, run
from scipy import stats

import analysis
from common import results as result_files
from common.metrics import Scorer
from inputs.tensors import Vectors
from reporting import figures, loading, published, theory
from reporting.comparisons import Comparison
from training import diagnostics

PAIRED = "--dataset gaussian --method erm selective_sampling selective_mixup --steps 200 --lr 0.002"


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {})


def analyse(flags=""):
    analysis.main(flags.split())
    return Path("results/report/report.md").read_text()


def rewrite(record):
    record.pop("checksum")
    result_files.write(Path("results"), record)


def test_without_rows_attribution_is_the_paired_t_interval_and_says_so(no_figures, capsys):
    run(PAIRED + " --seed 0 1 2 3")
    run(PAIRED + " --seed 4 --method erm")
    shutil.rmtree("results/rows")
    text = analyse()
    runs, (row,) = (
        pd.read_csv("results/report/runs.csv"),
        pd.read_csv("results/report/attribution.csv").to_dict("records"),
    )
    assert list(runs)[
        :13
    ] == "dataset model method criterion resample seed lr step val id test_average".split() + [
        "test_worst",
        "run",
    ]
    assert all(Path(path).exists() for path in runs.run)
    worst = runs.pivot(index="seed", columns="method", values="test_worst").dropna()
    for effect, a, b in (
        ("total", "selective_mixup", "erm"),
        ("resampling", "selective_sampling", "erm"),
    ):
        interval = stats.ttest_rel(worst[a], worst[b]).confidence_interval()
        assert [row[f"{effect}_low"], row[f"{effect}_high"]] == pytest.approx(list(interval))
    assert row["total"] == pytest.approx(row["resampling"] + row["mixing"])
    assert f"resampling accounts for {100 * row['resampling']:+.1f}" in capsys.readouterr().out
    assert row["intervals"] == "seeds only" and "over seeds only" in text
    assert "diff_class_same_domain (lr 0.002) is missing: seed 4" in text


def test_other_data_or_settings_are_never_averaged(no_figures):
    for flags in ("", "--steps 100", "--data-seed 1", "--shift 2"):
        run(f"{PAIRED} {flags}")
    text = analyse()
    attribution = pd.read_csv("results/report/attribution.csv")
    assert len(attribution) == 4
    assert "± 0.0" not in text
    assert len({one.title for one in loading.load(Path("results"))[0]}) == 4
    assert "the degree of shift" in text


def test_damage_divergence_and_constant_predictors_are_named(no_figures):
    run(PAIRED + " --seed 0 1 2")
    run("--dataset gaussian --method mixup --steps 200 --lr 1e38")
    first, second, third, *_ = sorted(Path("results").glob("*erm*.json"))
    first.write_text(first.read_text()[:100])
    second.write_text(second.read_text().replace('"seed":1', '"seed":7'))
    constant = json.loads(third.read_text())
    constant["chosen"]["test"]["constant"] = True
    rewrite(constant)
    text = analyse()
    assert f"{first.name} is damaged" in text and f"{second.name} is damaged" in text
    assert (
        "mixup (lr 1e+38) diverged: seed 0" in text
        and "predicts one class for every test row: seed 2" in text
    )
    assert len(pd.read_csv("results/report/runs.csv")) == 8
    assert len(run(PAIRED + " --seed 0 1 2")) == 10 and "damaged" not in analyse()


def test_every_figure_is_drawn_and_names_stay_text():
    frame = people()
    frame["left"] = frame.left.map({"yes": "=1+1", "no": r"$\frac{$ | _a_"})
    frame.to_csv("t.csv", index=False)
    run(
        "--dataset t.csv --name =cost$_{ --label left --domain city --method study --steps 20 "
        "--seed 0 1"
    )
    text = analyse()
    (folder,) = Path("results/report").glob("cost*")
    for plot in figures.FIGURES:
        assert (folder / f"{plot}.pdf").read_bytes().startswith(b"%PDF")
        assert f"{folder.name}/{plot}.png" in text and (folder / f"{plot}.png").exists()
    assert r"| \$\\frac{\$ \| \_a\_ / Zürich |" in text
    assert (
        r"\$\textbackslash{}frac\{\$ \textbar{} \_a\_"
        in (folder / "sampled_classes.tex").read_text()
    )
    assert "'=1+1" in pd.read_csv(folder / "sampled_classes.csv")
    assert set(pd.read_csv("results/report/runs.csv").dataset) == {"'=cost$_{"}


def test_a_figure_is_redrawn_only_when_its_runs_or_title_change_or_it_is_gone(monkeypatch):
    def redrawn():
        for file in Path("results/report").glob("*/*.png"):
            file.write_text("old")
        assert "attribution.png" in analyse()
        return [file.read_bytes() != b"old" for file in Path("results/report").glob("*/*.png")]

    monkeypatch.setattr(figures, "FIGURES", {"attribution": figures.FIGURES["attribution"]})
    run(PAIRED)
    assert redrawn() == [True] and redrawn() == [False]
    record = run(PAIRED + " --seed 1")[0]
    assert redrawn() == [True]
    record["chosen"]["test"]["worst"] = 0.0
    rewrite(record)
    assert redrawn() == [True]
    next(Path("results/report").glob("*/*.pdf")).unlink()
    assert redrawn() == [True]
    run(PAIRED + " --steps 100")  # the first title must now name its steps
    assert redrawn() == [True, True] and redrawn() == [False, False]


def test_published_figures_need_the_official_data_and_the_same_model():
    (record,) = run("--dataset gaussian --method erm --steps 2")
    record["comparison"] |= {"dataset": "waterbirds", "encoder": published.RESNET, "shift": None}
    assert published.scores_for(Comparison([record])) == {}
    record["data"]["origin"] = "official"
    assert published.scores_for(Comparison([record]))["erm"] == "58.5 (Teney et al.)"
    record["comparison"]["model"] = "mlp"
    assert published.scores_for(Comparison([record])) == {}


def test_preview_gives_exact_shares_and_trains_nothing(capsys):
    analysis.main("--preview --dataset gaussian".split())
    line = next(
        line
        for line in capsys.readouterr().out.splitlines()
        if "sampling diff_class_same_domain" in line
    )
    assert line.split()[2:6] == ["0.3706", "0.1294", "0.3706", "0.1294"] and line.endswith("helps")
    assert Path("results/preview/gaussian.png").exists() and not read_results()


@pytest.mark.parametrize(
    "flags, verdict",
    [
        ("toward_uniform", "helps"),
        ("away_from_uniform", "hurts"),
        ("away_from_uniform --aim 0=1 1=1 2=1", "helps"),
        ("away_from_uniform --aim test", "hurts"),
    ],
)
def test_preview_warns_of_harm_and_marks_the_oracle(flags, verdict, capsys):
    analysis.main(f"--preview --dataset {flags}".split())
    printed = capsys.readouterr().out
    assert next(
        line for line in printed.splitlines() if line.startswith("resampling by class")
    ).endswith(verdict)
    assert ("oracle" in printed) == flags.endswith("test")


def test_theory_matches_its_simulation():
    assert theory.partner_classes(np.array([0.7, 0.2, 0.1]), "classes") == pytest.approx(
        [0.15, 0.4, 0.45]
    )
    analysis.main(["--theory"])
    errors = pd.read_csv("results/report/theory/lisa_theorems.csv")
    assert errors["largest gap (points)"].max() < 1.5
    assert (
        errors[errors.method.str.startswith("LISA")].iloc[:, 2].max()
        < errors[errors.method == "ERM"].iloc[:, 2].min()
    )


def test_invariance_is_the_mean_pairwise_kl():
    hidden = np.random.default_rng(0).normal(size=(3, 50, 4)) * [[[1]], [[1.5]], [[1]]] + [
        [[0]],
        [[1]],
        [[-1]],
    ]
    fits = [
        torch.distributions.Normal(group.mean(0), group.std(0))
        for group in torch.from_numpy(hidden)
    ]
    expected = np.mean([torch.distributions.kl_divergence(a, b).mean() for a in fits for b in fits])
    assert diagnostics.invariance(hidden, np.zeros(3, int)) == pytest.approx(expected, rel=0.01)


def test_input_distance_is_that_of_drawing_an_epoch(monkeypatch):
    monkeypatch.setattr(diagnostics, "PROBE_ROWS", 10_000)
    dataset = load("--dataset cdigits")
    x, index, test = (
        dataset.inputs.reshape(-1, 192).astype(np.float32),
        dataset.index,
        Scorer(dataset, 2),
    )
    found = diagnostics.InputDistance(Vectors(x, torch.device("cpu")), index, test)(
        np.full(4, 0.25)
    )
    distances = torch.cdist(
        torch.from_numpy(x[test.span]), torch.from_numpy(x[: index.rows])
    ).numpy()
    epochs = np.random.default_rng(0).choice(
        index.rows, (40, index.rows), p=0.25 / index.sizes[index.group]
    )
    nearest = np.mean([distances[:, rows].min(axis=1) for rows in epochs], axis=0)
    assert found == pytest.approx([nearest[rows].mean() for rows in test.domain_rows[1:]], rel=0.01)
