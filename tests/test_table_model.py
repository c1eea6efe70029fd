"""How a table's columns reach a model, and how well the default one learns them."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import predictions, run, save_npz, scores
from safetensors.numpy import load_file

from benchmark import boosted_trees
from inputs import tensors
from models import summed_rows

QUICK = "--method erm --steps 300 --lr 0.01"


def mixed_table(rows, seed=0):
    """The class follows a bump, a price that means something, a date and one of 40 shops."""
    rng = np.random.default_rng(seed)
    age, price, shop = (
        rng.normal(size=rows),
        rng.integers(60, size=rows),
        rng.integers(40, size=rows),
    )
    day = rng.integers(3000, size=rows)
    logit = 3 * (abs(age) < 0.7) + 3 * (price % 7 == 0) + 2 * (shop % 2) + day / 1000 - 4.5
    columns = {
        "age": age.round(3),
        "price": price,
        "shop": [f"s{n}" for n in shop],
        "day": pd.Timestamp("2015-01-01") + pd.to_timedelta(day, "D"),
        "sex": rng.choice(["f", "m"], rows),
    }
    return pd.DataFrame(columns | {"y": (logit + rng.logistic(size=rows) > 0).astype(int)})


SPOILERS = {
    "sentinels": lambda x, rng: np.where(rng.random(len(x)) < 0.01, 999, x),
    "one typo": lambda x, rng: np.where(np.arange(len(x)) % 1000 == 3, -1e12, x),
    "heavy tail": lambda x, rng: np.exp(3 * x),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("flags", ["t.csv --label y", "t.csv --label y --model linear", "data.npz"])
def test_outliers_do_not_erase_a_column(flags, spoiler):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=3000)
    x = SPOILERS[spoiler](rng.normal(size=3000) + 2.5 * y, rng)
    pd.DataFrame({"x": x, "y": y}).to_csv("t.csv", index=False)
    np.savez("data.npz", x=x[:, None], y=y)
    (result,) = run(f"--dataset {flags} {QUICK}")
    assert scores(result)["test_average"] > 0.86  # the best possible is 0.894
    found = predictions(result, flags.split()[0])
    assert (found.label.astype(int) == y).mean() > 0.86


def test_well_behaved_vectors_are_only_standardised():
    x = np.random.default_rng(0).normal(size=(600, 3))
    x = np.c_[x[:, 0], np.maximum(x[:, 1] - 1, 0), np.exp(x[:, 2] / 2)]
    arrays = save_npz(x=x)
    (result,) = run(f"--dataset data.npz {QUICK}")
    saved, training = (
        load_file(f"results/weights/{result['run']}.safetensors"),
        x[arrays["split"] == 0],
    )
    logits = (x - training.mean(0)) / training.std(0) @ saved["weight"].T + saved["bias"][:, 0]
    expected = 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))
    assert predictions(result, "data.npz").p_1.to_numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model", ["table", "linear"])
def test_a_run_is_the_same_in_a_stack_and_with_vectors_made_on_demand(model, monkeypatch):
    mixed_table(3000).to_csv("t.csv", index=False)
    flags = (
        f"--dataset t.csv --label y --model {model} --method mixup --steps 20 --lr 0.01 --seed 1"
    )
    stacked = next(one for one in run(f"{flags} 0 2") if one["seed"] == 1)
    expected = predictions(stacked, "t.csv").p_1.to_numpy()
    monkeypatch.setattr(tensors, "MOST_CELLS_KEPT", 0)
    (alone,) = run(f"{flags} --name alone", "alone")
    found = predictions({"run": f"../alone/{alone['run']}"}, "t.csv").p_1.to_numpy()
    assert found == pytest.approx(expected, abs=1e-3) and expected.std() > 0.01


def test_the_quick_lookup_has_the_stock_gradient():
    torch.manual_seed(0)
    table, rows = torch.randn(1, 30, 5, requires_grad=True), torch.randint(25, (40, 3))
    shares, direction = torch.rand(40, 3), torch.randn(1, 40, 5)
    stock = (table[:, rows] * shares[..., None]).sum(2)
    quick = summed_rows(table, rows.flatten().numpy(), np.full(40, 3), shares.flatten())
    quick.backward(direction)
    assert torch.allclose(stock, quick, atol=1e-5)
    assert torch.allclose(torch.autograd.grad(stock, table, direction)[0], table.grad, atol=1e-5)


def test_thousands_of_categories_are_all_learned():
    rng = np.random.default_rng(0)
    shop = rng.permutation(np.arange(90_000) % 2000)
    y = (shop % 2 + (rng.random(len(shop)) < 0.05)) % 2
    pd.DataFrame({"shop_id": shop, "y": y}).to_csv("t.csv", index=False)
    assert scores(run(f"--dataset t.csv --label y {QUICK}")[0])["test_average"] > 0.93


def against_trees(flags):
    found = boosted_trees.compare(flags.split()).groupby("model").mean()
    return found.loc["table"] - found.loc["boosted trees"]


@pytest.mark.parametrize("training_rows", [400, 6000])
def test_the_default_is_level_with_boosted_trees(training_rows):
    frame = mixed_table(training_rows + 8000)
    frame["part"] = np.where(frame.index < training_rows, "train", "test")
    frame.to_csv("t.csv", index=False)
    gain = against_trees("--dataset t.csv --label y --domain sex --split part --device cpu")
    assert gain.test_average > -0.01
    if training_rows > 1000:  # with groups of 15 validation rows, the worst is mostly luck
        assert gain.test_worst > -0.01


@pytest.mark.parametrize(
    "flags",
    [
        "adult/adult.csv.gz --label income --domain sex",
        "bank_marketing/bank-additional-full.csv.gz --label y --domain month --drop duration",
        "diabetes130/diabetic_data.csv.gz --label readmitted --positive <30 >30 --domain gender "
        "--keep-together patient_nbr",
    ],
)
def test_on_real_tables_too(real, flags):
    gain = against_trees(f"--dataset {real}/{flags} --seed 0 1 2 --device cpu")
    assert gain.test_average > -0.01 and gain.test_worst > -0.01
