"""With default settings a model fits its data, whatever the features' scale, offset or number."""

import numpy as np
import pandas as pd
import pytest
from helpers import by_label, load, run, save_npz, scores
from safetensors.numpy import load_file
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import methods
from common import grid
from reporting import published
from training import rates

FIGURE_2 = {
    methods.label(
        methods.variant(name, resample=by, criterion=criterion or methods.METHODS[name].criterion)
    ): score
    for (name, by, criterion), score in published.FIGURE_2.items()
}


def best_logistic_regression(x, y, split):
    """Test accuracy, with C chosen on validation rows."""
    x = StandardScaler().fit(x[split == 0]).transform(x)
    fits = [
        LogisticRegression(C=c, max_iter=300).fit(x[split == 0], y[split == 0])
        for c in (0.01, 1, 100)
    ]
    best = max(fits, key=lambda fit: fit.score(x[split == 1], y[split == 1]))
    return best.score(x[split == 2], y[split == 2])


@pytest.mark.parametrize("flags", ["", "--optimizer sgd", "--model mlp"])
@pytest.mark.parametrize("scale, offset", [(1, 0), (1e-4, 30)])
def test_six_ordered_classes_are_fitted(flags, scale, offset):
    rng = np.random.default_rng(0)
    y, split = rng.integers(6, size=9000), np.arange(9000) % 3
    x = scale * (rng.normal(size=(9000, 1)) + 3.5 * y[:, None]) + offset
    np.savez("data.npz", x=x, y=y, domain=0 * y, split=split)
    (result,) = run(f"--dataset data.npz --method erm {flags}")
    assert scores(result)["test_average"] > best_logistic_regression(x, y, split) - 0.01


def test_a_rate_is_probed_once_and_a_given_one_never(monkeypatch):
    probed = run("--dataset gaussian --method erm --steps 100")[0]["lr"]
    monkeypatch.setattr(rates, "probe", None)
    assert {one["lr"] for one in run("--dataset gaussian --method lisa --steps 100")} == {probed}
    assert run("--dataset gaussian --method erm --lr 0.5", "given")[0]["lr"] == 0.5


def test_a_barely_trained_checkpoint_is_not_chosen():
    arrays = save_npz(rows=4000)
    x = arrays["x"][:, 1:]  # shows only the domain, so that guessing is best for the worst group
    save_npz(**arrays | {"x": x + 4 * np.eye(5)[0] * arrays["domain"][:, None]})
    (result,) = run(
        "--dataset data.npz --method erm --steps 100 --eval-every 1 --lr 0.01 --model mlp"
    )
    worst = [at["val"]["worst"] for at in result["history"]]
    assert max(worst[:24]) > max(worst[24:]) == result["chosen"]["val"]["worst"]


def test_sgd_gets_a_rate_of_its_own(real):
    flags = (
        f"--dataset {real}/huffpost/headlines.csv.gz --label category --text headline --method erm"
    )
    adamw, sgd = (run(f"{flags} --optimizer {name}", name)[0] for name in ("adamw", "sgd"))
    assert scores(sgd)["test_average"] > scores(adamw)["test_average"] - 0.04


@pytest.mark.parametrize("scale, offset", [(1, 0), (100, 50)])
def test_real_waterbirds_reproduces_figure_2(real, scale, offset):
    arrays = dict(np.load(real / "waterbirds/resnet50_features.npz"))
    np.savez("birds.npz", **arrays | {"x": scale * arrays["x"].astype(np.float32) + offset})
    found = by_label(run("--dataset birds.npz --method study --seed 0 1 2 --save none"))
    assert pd.Series(FIGURE_2).corr(found) >= 0.93
    assert found["resampling by class"] > found["erm"] - 0.01


@pytest.mark.parametrize(
    "wanted",
    [
        "erm resampling --resample class group --seed 0 1 2",
        "selective_sampling --criterion diff_domain --seed 0 1 2 3 4 5 6 7 8",
    ],
)
def test_on_real_waterbirds_each_bias_has_arrived(real, wanted):
    flags = f"--dataset {real}/waterbirds/resnet50_features.npz"
    dataset, results = load(flags), run(f"{flags} --method {wanted}")
    train, test, moved = dataset.rows(0), dataset.rows(2), {}
    x = StandardScaler().fit(dataset.inputs[train]).transform(dataset.inputs)
    for result in results:
        saved = load_file(f"results/weights/{result['run']}.safetensors")
        margin = x @ np.diff(saved["weight"], axis=0)[0] + np.diff(saved["bias"][:, 0])
        shares = grid.sampler(methods.Method(**result["method"]), dataset).shares
        weights = (shares / dataset.index.sizes)[dataset.index.group]
        offset = brentq(
            lambda b, z, w: w @ (expit(z + b) - dataset.y[train]), -20, 20, (margin[train], weights)
        )
        correct = pd.Series((margin[test] + offset > 0) == dataset.y[test])
        change = correct.groupby(dataset.cells[test]).mean().min() - scores(result)["test_worst"]
        moved.setdefault(str(result["method"]), []).append(change)
    assert max(abs(np.mean(changes)) for changes in moved.values()) < 0.015
