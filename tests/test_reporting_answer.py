"""Intervals, thresholds, the recommendation and the page."""

import html
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import by_label, load, people, read_results, run, save_npz, scores
from matplotlib import font_manager
from sklearn.metrics import roc_auc_score

import analysis
import predict
import train
from benchmark import coverage
from common import metrics
from common.errors import Refusal
from reporting import answer, canvas, figures, intervals, loading
from reporting.recommendation import Candidate, complexity
from training.thresholds import Tuner

QUICK = "--steps 300 --lr 0.01 --model linear"


@pytest.fixture
def no_diagnostics(monkeypatch):
    monkeypatch.setattr(figures, "FIGURES", {"answer": figures.FIGURES["answer"]})


def question():
    (only,), _ = loading.load(Path("results"))
    return only


def report(name, flags=""):
    analysis.main(flags.split())
    return pd.read_csv(f"results/report/{name}.csv")


def test_intervals_hold_the_true_effect_where_those_over_seeds_do_not(monkeypatch):
    monkeypatch.setattr(coverage, "ROWS", (1300, 300, 30_000))
    monkeypatch.setattr(coverage, "TRIALS", 6)
    trials = pd.DataFrame([trial for table in range(3) for trial in coverage.trials(table)])
    held = trials.groupby(["over", "seeds"])["holds %"].mean()
    assert held["seeds and rows"].between(0.88, 0.995).all() and held["seeds", 9] < 0.8


def test_copies_of_a_unit_do_not_narrow_the_interval():
    def spread(units):
        right = np.repeat(np.arange(100) % 2, 9)[None]
        everyone, one = np.arange(900), np.array([0])
        sets = metrics.Sets(everyone, np.array([0, 900]), one, 0, one + 1, 0 * everyone, units)
        return intervals.deviations(sets, "rows", right, False, 0).std()

    assert spread(np.arange(900)) == pytest.approx(0.5 / 30, rel=0.1)
    assert spread(np.arange(900) // 9) == pytest.approx(0.5 / 10, rel=0.1)


@pytest.mark.parametrize("classes", [2, 4])
def test_auroc_values_have_its_mean_and_its_bootstrap_spread(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=300)
    chances = np.exp((rng.normal(size=(300, classes)) + np.eye(classes)[labels]).round())
    chances /= chances.sum(axis=1, keepdims=True)

    def area(rows):
        return roc_auc_score(
            labels[rows], chances[rows, 1] if classes == 2 else chances[rows], multi_class="ovr"
        )

    values = metrics.auroc_values(chances.T, labels)
    assert values.mean() == pytest.approx(area(slice(None)))
    resampled = [area(rows) for rows in rng.integers(300, size=(150, 300))]
    assert values.std() / 300**0.5 == pytest.approx(np.std(resampled), rel=0.2)


@pytest.mark.parametrize(
    "flags",
    ["", "--metric auroc", "--worst percentile", "--target average --average train_weighted"],
)
def test_one_seed_gets_an_interval_on_every_metric(flags, no_diagnostics):
    run(f"--dataset gaussian --method erm selective_sampling selective_mixup {QUICK} {flags}")
    (row,) = report("attribution").itertuples()
    assert 0 < row.total_high - row.total_low < 0.3 and row.total_low < row.total < row.total_high
    assert row.total_tuned == pytest.approx(row.resampling_tuned + row.mixing_tuned)


def imbalanced(rows=6000, classes=2):
    """Only a threshold is wrong with ERM here: the classes are unequal, and the domain is noise."""
    rng = np.random.default_rng(0)
    shares = 4.0 ** -np.arange(classes)
    y = rng.choice(classes, rows, p=shares / shares.sum())
    x = rng.normal(size=(rows, classes)) + 1.5 * np.eye(classes)[y]
    return save_npz(x=x, y=y, domain=rng.integers(2, size=rows), split=np.arange(rows) % 3)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_threshold_explains_a_gain_that_only_moves_it_and_predicts_its_score(
    classes, no_diagnostics
):
    arrays = imbalanced(12_000, classes)
    run(f"--dataset data.npz --method erm selective_sampling selective_mixup --seed 0 1 2 {QUICK}")
    (row,) = report("attribution").itertuples()
    assert row.resampling > 0.1 and abs(row.resampling_tuned) < 0.04
    run(f"--dataset data.npz --method erm --seed 0 1 2 {QUICK}", "alone")
    analysis.main(["--results", "alone"])
    (choice,) = pd.read_csv("alone/report/recommended.csv").itertuples()
    test = arrays["split"] == 2
    right = predict.predict(choice.run, arrays["x"][test]).label.astype(int) == arrays["y"][test]
    assert choice.label == "erm + threshold" and choice.test_worst > 0.6
    assert right.groupby([arrays["y"][test], arrays["domain"][test]]).mean().min() == pytest.approx(
        choice.test_worst
    )


def test_corrections_share_erms_training_and_threshold_is_erm_tuned(monkeypatch):
    trained, loop = [], train.train
    monkeypatch.setattr(
        train,
        "train",
        lambda job, runs, progress: (trained.extend(runs), loop(job, runs, progress))[1],
    )
    results = run(
        f"--dataset toward_uniform --method erm threshold dfr recent_prior label_shift {QUICK}"
    )
    assert len(trained) == 1
    assert len({one["outcomes"]["chosen"]["test"] for one in results}) == 5
    assert by_label(results)["threshold"] == by_label(results, "test_worst_tuned")["erm"]
    run(f"--dataset toward_uniform --method erm {QUICK}", "later")
    later = run(
        f"--dataset toward_uniform --method threshold dfr recent_prior label_shift {QUICK}", "later"
    )
    assert len(trained) == 2 and by_label(later).equals(by_label(results))


def test_offsets_do_not_overfit_a_small_validation_set():
    rng = np.random.default_rng(0)
    y = np.arange(4200) % 20
    save_npz(x=np.zeros((4200, 2)), y=y, domain=0 * y, split=np.repeat([0, 1, 2], [100, 100, 4000]))
    scorer, losses = metrics.Scorer(load("--dataset data.npz --target average"), 1), []
    for _ in range(10):  # these logits are already the best possible
        logits = 2 * (rng.normal(size=(4200, 20)) + 2 * np.eye(20)[y])
        offsets = Tuner(logits[100:200], scorer, np.full(20, 5))(np.ones(100, bool))
        plain, tuned = (
            (one[200:].argmax(1) == y[200:]).mean() for one in (logits, logits + offsets)
        )
        losses.append(plain - tuned)
    assert np.mean(losses) < 0.015


def test_erm_stays_when_the_data_cannot_tell(no_diagnostics, capsys):
    rng = np.random.default_rng(1)
    save_npz(domain=rng.integers(2, size=600), x=save_npz()["x"][:, ::2])
    run(f"--dataset data.npz --method all --seed 0 1 2 {QUICK}")
    chosen = report("recommended")
    assert chosen.label.tolist() == ["erm"] and "cannot tell" in capsys.readouterr().out
    assert list(chosen) == list(pd.read_csv("results/report/runs.csv"))
    labels = {one.label for one in question().candidates}
    assert "selective_sampling diff_class" in labels
    assert not labels & {
        "selective_sampling same_class",
        "label_shift [sees test inputs]",
        "resampling by test [oracle]",
    }


def test_a_real_gain_is_recommended_and_test_scores_choose_nothing():
    results = run("--dataset gaussian --method erm resampling mixup --lr 0.01 0.00001 --steps 300")
    assert question().recommended == Candidate("resampling by group")
    for record in results:
        record["chosen"]["test"]["worst"] = 1 - record["chosen"]["test"]["worst"]
    flipped = loading.Question([loading.Comparison(results, Path("results"))], "")
    assert flipped.recommended == Candidate("resampling by group")
    assert flipped.first.runs["resampling by group"].lr.tolist() == [0.01]


def test_no_simpler_method_beats_the_recommended_one_on_validation_data():
    rng = np.random.default_rng(0)
    y = rng.random(3000) < 0.25
    domain = np.where(rng.random(3000) < 0.8, y, ~y)
    x = {"a": rng.normal(size=3000) + 1.5 * y, "b": rng.normal(size=3000) + 2 * domain}
    pd.DataFrame(x | {"domain": domain, "y": y}).to_csv("t.csv", index=False)
    run("--dataset t.csv --label y --domain domain --model linear --seed 0 1 2 --save none")
    found = question()
    steps = {one: complexity(found.methods[one.label], one.tuned) for one in found.candidates}
    simpler = [
        score for one, score in found.candidates.items() if steps[one] < steps[found.recommended]
    ]
    assert max(simpler) < found.candidates[found.recommended]
    assert found.score(found.recommended) > 0.7


def test_the_answer_says_what_a_better_worst_group_costs():
    results = run(f"--dataset gaussian --method erm resampling {QUICK}")
    before, after = 100 * by_label(results, "test_average")
    cost = f"The mean over rows goes from {before:.1f}% to {after:.1f}%."
    assert cost in answer.verdict(question())


def test_tiny_groups_are_listed_and_decide_nothing(no_diagnostics):
    arrays = save_npz(rows=3000)
    (
        arrays["domain"][[0, 800, 1600]],
        arrays["y"][[0, 800, 1600]],
        arrays["x"][[0, 800, 1600], 0],
    ) = 7, 1, -9
    save_npz(**arrays)
    (result,) = run(f"--dataset data.npz --method erm {QUICK}")
    assert min(scores(result)["val"], scores(result)["test_worst"]) > 0.4
    analysis.main([])
    assert "1 / 7 (1)" in Path("results/report/report.md").read_text()
    assert (
        scores(run(f"--dataset data.npz --method erm {QUICK} --min-group 1", "all")[0])[
            "test_worst"
        ]
        == 0
    )


def test_a_rare_class_is_never_dropped_for_a_constant_prediction(capsys):
    y = (np.arange(600) % 50 == 0).astype(int)
    save_npz(y=y, domain=0 * y)
    (result,) = run(f"--dataset data.npz --method erm {QUICK}")
    assert (
        scores(result)["test_worst"] < 0.5 and "test_worst: worst class" in capsys.readouterr().out
    )


def test_each_domain_is_held_out_in_turn_and_answered_once(no_diagnostics):
    people(1200).assign(site=np.arange(1200) % 3).to_csv("t.csv", index=False)
    results = run(
        f"--dataset t.csv --label left --domain site --test-domains each --method erm mixup "
        f"--seed 0 1 {QUICK}"
    )
    table = report("held_out").set_index("method")
    by_run = (
        pd.read_csv("results/report/runs.csv")
        .query("label == 'mixup'")
        .pivot(index="seed", columns="test_domains", values="test_worst")
    )
    assert len(results) == 12 and table.recommended.sum() == 1
    expected = [*by_run.mean(), by_run.mean().mean(), by_run.mean().min()]
    assert table.loc["mixup", ["0", "1", "2", "mean", "worst"]].tolist() == pytest.approx(expected)
    assert question().title == "t: left by site, each domain held out, linear"
    assert pd.read_csv("results/report/recommended.csv").label.nunique() == 1


def test_titles_say_what_differs_and_flags_narrow_the_report(no_diagnostics):
    people().to_csv("t.csv", index=False)
    for flags in ("--label left", "--label city", "--label left --batch-size 8"):
        run(f"--dataset t.csv {flags} --method erm mixup resampling {QUICK}")
    people(300).to_csv("t.csv", index=False)
    run(f"--dataset t.csv --label city --method erm {QUICK}")
    run(f"--dataset gaussian --method erm mixup {QUICK}")
    assert [one.title for one in loading.load(Path("results"))[0]] == [
        "gaussian, linear",
        "t: city, linear, data version 1",
        "t: city, linear, data version 2",
        "t: left, linear, batch size 64",
        "t: left, linear, batch size 8",
    ]
    runs = report("runs", "--dataset t.csv --method mixup")
    assert set(runs.dataset) == {"t"} and set(runs.method) == {"erm", "mixup"}
    for flags, message in (
        ("--dataset u", "no results for"),
        ("--method irm", "no finished run"),
        ("--label left", "for --preview"),
    ):
        with pytest.raises(Refusal, match=message):
            analysis.main(flags.split())


def test_a_pdf_embeds_its_letters_and_falls_back_on_the_whole_font(caplog):
    figure, _ = canvas.panels("Zürich −5 Ωж → שלום", 1, (2, 1))
    with warnings.catch_warnings(action="error"):  # as a missing glyph gives
        figure.savefig("figure.pdf")
    assert b"/FontFile2" in Path("figure.pdf").read_bytes() and not caplog.records
    assert "Trimmed" in font_manager.findfont(figure.texts[0].get_fontproperties())


def test_the_page_stands_alone_and_users_text_stays_text():
    attack = "<script>x</script>![a](b)"
    frame = people(1200).replace({"yes": attack, "Zürich": "北京"})
    frame.to_csv("t.csv", index=False)
    run(f"--dataset t.csv --label left --domain city --method erm resampling {QUICK}")
    analysis.main([])
    page = Path("results/report/report.html").read_text()
    assert "<script" not in page and f"{html.escape(attack)} / 北京" in page
    sources = re.findall(r'src="([^;"]*)', page)
    assert set(sources) == {"data:image/png", "data:image/svg+xml"} and "href" not in page
    assert (
        page.index("Recommended: ")
        < page.index("<img")
        < page.index("<table")
        < page.index("<details")
    )
    (folder,) = Path("results/report").glob("t-*")
    assert "北京" in (folder / "shares.svg").read_text()
    latex = (folder / "scores.tex").read_text()
    best = max(scores(one)["test_worst"] for one in read_results())
    assert "Uniform groups &" in latex and rf"\textbf{{{100 * best:.1f}}}" in latex


def test_figures_plot_the_numbers_of_the_tables():
    results = run(f"--dataset gaussian --method study --seed 0 1 {QUICK}")
    asked, worst = question(), 100 * by_label(results)

    def bar_ends(axis, place=0):
        return [segment[1, 0] for segment in axis.collections[place].get_segments()]

    labels = [row["label"] for row in asked.attribution]
    totals, resampling = (bar_ends(figures.attribution(asked).axes[0], place) for place in (0, 2))
    assert totals == pytest.approx(worst[labels] - worst["erm"])
    assert resampling == pytest.approx(
        worst[[one.replace("mixup", "sampling") for one in labels]] - worst["erm"]
    )
    assert bar_ends(figures.scores(asked).axes[2]) == pytest.approx(worst[list(asked.methods)])
    tuned_erm = 100 * by_label(results, "test_worst_tuned")["erm"]
    assert bar_ends(figures.answer(asked).axes[0])[:2] == pytest.approx([worst["erm"], tuned_erm])
    curves = figures.curves(asked)
    assert len(curves.axes[1].lines) == len(curves.legends[0].texts) <= 8
    erm_at_end = np.mean(
        [one["history"][-1]["test"]["worst"] for one in results if one["method"]["name"] == "erm"]
    )
    assert curves.axes[1].lines[0].get_ydata()[-1] == pytest.approx(100 * erm_at_end)


def test_the_reference_is_the_best_constant_prediction():
    y = np.where(np.arange(600) * 4 // 600 == 2, np.arange(600) % 5 > 0, np.arange(600) % 5 == 0)
    save_npz(y=y)
    (result,) = run(f"--dataset data.npz --method erm {QUICK}")
    assert result["data"]["references"] == {
        "best constant prediction": {"average": 0.8, "worst": 0}
    }
