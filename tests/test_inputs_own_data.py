"""Users' tables and arrays, and the models kept from them."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import COLOURS, load, paint, people, predictions, refused, run, save_npz, scores
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from common.errors import Refusal

FLAGS = "--label left --domain city --method erm --steps 50"


def text(frame=None, **options):
    return (people() if frame is None else frame).to_csv(index=False, **options)


def with_thousands(frame):
    return frame.assign(
        **{"monthly income": frame["monthly income"].map("${:,.2f}".format, na_action="ignore")}
    )


SAVED = {
    "semicolons and decimal commas": lambda: text(sep=";", decimal=","),
    "quoted decimal commas": lambda: text(decimal=","),
    "tabs": lambda: text(sep="\t"),
    "byte-order mark and CRLF": lambda: "\ufeff" + text(lineterminator="\r\n"),
    "empty rows": lambda: "\n" + text().replace("\n", "\n\n,,,,\n  \n", 9),
    "title": lambda: "Who left, by city\nleft,,,,\n\n" + text(),
    "separator line": lambda: "sep=;\n" + text(sep=";"),
    "other names": lambda: text(header=["AGE", "Monthly_Income", " Plan", "City ", "Left"]),
    "question marks": lambda: text(na_rep="?"),
    "NA": lambda: text(na_rep="NA"),
    "currency": lambda: text(with_thousands(people())),
    "no-break spaces and loose accents": lambda: (
        text().replace("o, N", "o,\u00a0N", 3).replace("ü", "u\u0308", 3)
    ),
    "row numbers": lambda: people().to_csv(),
    "trailing delimiters": lambda: text(lineterminator=",\n").replace(",\n", "\n", 1),
}


@pytest.mark.parametrize("form", [*SAVED, "gzip", "parquet", "utf-16"])
def test_a_file_as_people_save_it_reads_like_the_clean_one(form):
    Path("clean.csv").write_text(text())
    name = {
        "gzip": "saved.csv.gz",
        "parquet": "saved.parquet",
        "utf-16": "saved.csv --encoding utf-16",
    }.get(form, "saved.csv")
    other = {
        "gzip": gzip.compress(text().encode()),
        "parquet": people().to_parquet(),
        "utf-16": text().encode("utf-16"),
    }
    Path(name.split()[0]).write_bytes(other.get(form) or SAVED[form]().encode())
    clean, saved = load(f"--dataset clean.csv {FLAGS}"), load(f"--dataset {name} {FLAGS}")
    assert saved.fingerprint == clean.fingerprint
    assert sorted(set(clean.inputs.plan)) == ["NA", "None", "gold"]
    assert clean.inputs["monthly income"].sum() == pytest.approx(people()["monthly income"].sum())


def changed(column, value, row=5):
    frame = people().astype(object)
    frame.loc[row, column] = value
    return text(frame)


@pytest.mark.parametrize(
    "content, flags, message",
    [
        (text, "--label lefy", "did you mean 'left'"),
        (text, "--method lsia", "did you mean 'lisa'"),
        (text, "--test-domains Zurich", "did you mean 'Zürich'"),
        (text, "--lr nan", "not a number above 0"),
        (text, "--shard 5/4", "not I/N"),
        (text, "--model cnn", "does not take table input"),
        (text, "--split plan", "split column 'plan' holds"),
        (text, "--test-domains Zürich 'Oslo, N'", "training split is empty"),
        (lambda: changed("left", ""), "", "no label in 'left'; the first is data row 6"),
        (lambda: changed("age", "inf"), "", "'age' is infinite"),
        (lambda: changed("age", "4o"), "", "'age' holds '4o' in data row 6"),
        (
            lambda: changed("monthly income", ["#DIV/0!", "about 5", "tbc"], [2, 4, 9]),
            "",
            "holds '#DIV/0!' in data row 3",
        ),
        (lambda: text(people().assign(left="no")), "", "at least two classes"),
        (
            lambda: text(people().assign(age="1,234", **{"monthly income": 1})),
            "",
            "is the comma of '1,234' a decimal mark",
        ),
        (lambda: text(people().assign(part="train")), "--split part", "test split is empty"),
        (lambda: text() + "1,2\n", "", "header has 5 fields but this row has 2"),
        (lambda: text() + '1,2,gold,Bern,"no\n1,2,gold,Bern,no\n', "", "never closed"),
        (
            lambda: text(header=["age", "age", "plan", "city", "left"]),
            "",
            "two columns named 'age'",
        ),
        (lambda: "", "", "is empty"),
        (lambda: "age,city,left\n", "", "no rows"),
        (lambda: text().encode("cp1252"), "", "--encoding cp1252"),
        (
            lambda: "x,city,left\n" + "".join(f"1,a,c{n}\n" for n in range(5001)),
            "",
            "the limit is 5,000",
        ),
        (
            lambda: "city,left," + ",".join(map(str, range(20_000))) + "\n",
            "",
            "the limit is 20,000",
        ),
    ],
)
def test_bad_tables_and_flags_name_the_cause(content, flags, message):
    raw = content()
    Path("bad.csv").write_bytes(raw if isinstance(raw, bytes) else raw.encode())
    refused(f"--dataset bad.csv {FLAGS} {flags}", message)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"x": np.full((600, 2), np.nan)}, "NaN, infinite"),
        ({"y": np.zeros(599)}, "x has 600 rows"),
        ({"y": np.array([None] * 600)}, "cannot read"),
        ({"split": np.arange(600) % 4}, "holds '3'"),
        ({"split": np.arange(600) % 2}, "test split is empty"),
        ({"y": np.linspace(0, 1, 600)}, "looks continuous"),
        ({"y": np.resize([0, 1, np.inf], 600)}, "infinite label"),
    ],
)
def test_bad_arrays_name_the_cause(changes, message):
    save_npz(**changes)
    refused("--dataset data.npz", message)


@pytest.mark.parametrize(
    "leak",
    [lambda left: np.where(left, "gone", "here"), lambda left: left + np.sin(np.arange(400)) / 3],
)
def test_a_leak_is_refused_until_dropped_or_kept(leak):
    frame = people()
    frame.assign(status=leak((frame.left == "yes").to_numpy())).to_csv("t.csv", index=False)
    refused(f"--dataset t.csv {FLAGS}", "'status' alone gives the label away")
    assert "status" not in load(f"--dataset t.csv {FLAGS} --drop status").inputs
    assert "status" in load(f"--dataset t.csv {FLAGS} --keep status").inputs


def test_ids_are_left_out_and_named(capsys):
    frame = people().sort_values("left")
    frame.assign(
        row=range(400), token=[f"u{n}" for n in frame.index], customer_id=frame.index * 977
    ).to_csv("t.csv", index=False)
    assert list(load(f"--dataset t.csv {FLAGS}").inputs) == ["age", "monthly income", "plan"]
    run(f"--dataset t.csv {FLAGS}")
    assert "Left out as an id (--keep uses it): row, customer_id" in capsys.readouterr().out


@pytest.mark.parametrize("split", ["", "--test-domains Zürich"])
def test_one_patients_rows_stay_in_one_split(split):
    people().assign(patient=np.arange(400) // 2).to_csv("t.csv", index=False)
    dataset = load(f"--dataset t.csv {FLAGS} --keep-together patient --keep patient {split}")
    assert pd.Series(dataset.split).groupby(dataset.inputs.patient).nunique().max() == 1


def test_parquet_dates_are_periods_spelled_as_in_a_csv():
    people().assign(
        city=pd.to_datetime("2020-01-30") + pd.to_timedelta(np.arange(400) % 3, "D")
    ).to_parquet("t.parquet")
    dataset = load(f"--dataset t.parquet {FLAGS} --test-domains 2020-02-01")
    assert (
        dataset.domains == ["2020-01-30", "2020-01-31", "2020-02-01"] and dataset.tests_the_future
    )


def test_a_small_group_reaches_every_split():
    people().assign(city=np.arange(400) // 5, left=np.arange(400) // 5 % 2).to_csv(
        "t.csv", index=False
    )
    dataset = load(f"--dataset t.csv {FLAGS}")
    assert pd.crosstab(dataset.domain, dataset.split).min(axis=None) == 1


def test_nothing_is_fitted_on_test_rows():
    frame = people().assign(part=np.tile(["train", "train", "val", "test"], 100))
    frame.to_csv("a.csv", index=False)
    frame.loc[frame.part == "test", ["age", "plan", "left"]] = 9999, "unheard of", "maybe"
    frame.loc[3, "left"] = "no"
    frame.to_csv("b.csv", index=False)
    a, b = run(f"--dataset a.csv b.csv {FLAGS} --split part --batch-size 1000")
    assert predictions(a, "a.csv").equals(predictions(b, "a.csv"))
    assert b["data"]["classes"] == ["no", "yes", "maybe"] and scores(b)["test_average"] <= 0.01


def coloured_rows(rows=120):
    rng = np.random.default_rng(0)
    shown = rng.integers(3, size=rows)
    label = np.where(rng.random(rows) < 0.2, rng.integers(3, size=rows), shown)
    words = [
        " ".join([COLOURS[colour], *rng.choice(["and", "so"], rng.integers(6))]) for colour in shown
    ]
    for row, colour in enumerate(shown):
        paint(f"pictures/{row}.png", colour)
    columns = {
        "words": words,
        "picture": [f"pictures/{row}.png" for row in range(rows)],
        "number": shown + rng.random(rows),
    }
    return pd.DataFrame(
        columns
        | {"label": np.array(["NA", "b|c", "é"])[label], "part": np.arange(rows) * 4 // rows % 3}
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--drop picture --model mlp --method dfr",
        "--text words --method mixup",
        "--codes words --method label_shift",
        "--text words --encoder {bert} --pooling mean --method erm",
        "--text words --encoder {bert} --model bert --lr 0.01 --method mixup",
        "--image picture --model cnn --mix cutmix --lr 0.01 --method mixup",
        "--image picture --encoder {resnet} --image-size 32 --method erm",
    ],
)
def test_predictions_reproduce_the_recorded_score(flags, request):
    folders = {
        name: request.getfixturevalue(f"toy_{name}")
        for name in ("bert", "resnet")
        if f"{{{name}}}" in flags
    }
    frame = coloured_rows()
    frame.to_csv("t.csv", index=False)
    (result,) = run(
        f"--dataset t.csv --label label --split part --steps 80 --batch-size 16 "
        f"{flags.format(**folders)}"
    )
    test = frame[frame.part == 2]
    test.drop(columns=["label", "part"]).iloc[:, ::-1].rename(columns=str.upper).to_csv(
        "new.csv", index=False, sep=";"
    )
    found = predictions(result, "new.csv")
    assert list(found) == ["label", "p_NA", "p_b|c", "p_é", "row"]
    assert found.iloc[:, 1:-1].sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-5)
    assert (found.label == test.label.to_numpy()).mean() == pytest.approx(
        scores(result)["test_average"]
    )
    assert scores(result)["test_average"] > 0.6


def test_predictions_for_arrays_and_label_shift():
    arrays = save_npz(rows=6000)
    (result,) = run("--dataset data.npz --method erm --metric auroc")
    test = arrays["split"] == 2
    np.savez("test.npz", x=arrays["x"][test])
    assert roc_auc_score(arrays["y"][test], predictions(result, "test.npz").p_1) == pytest.approx(
        scores(result)["test_average"]
    )
    np.savez("ones.npz", x=arrays["x"][test & (arrays["y"] == 1)])
    plain, corrected = (
        (predictions(result, "ones.npz", flag).label == "1").mean()
        for flag in ("", "--label-shift")
    )
    assert corrected > plain + 0.05
    np.savez("narrow.npz", x=arrays["x"][:, :2])
    with pytest.raises(Refusal, match="trained on"):
        predictions(result, "narrow.npz")


def test_an_unreadable_image_is_named_before_training(toy_resnet):
    coloured_rows().to_csv("t.csv", index=False)
    Path("pictures/77.png").write_bytes(Path("pictures/77.png").read_bytes()[:60])
    for model in ("--model cnn", f"--model resnet50 --encoder {toy_resnet}"):
        refused(
            f"--dataset t.csv --label label --image picture {model}",
            "cannot read the image .*77.png",
        )


@pytest.mark.parametrize(
    "flags",
    [
        "adult/adult.csv.gz --label income --domain sex",
        "bank_marketing/bank-additional-full.csv.gz --label y --domain month --drop duration",
        "diabetes130/diabetic_data.csv.gz --label readmitted --keep-together patient_nbr",
    ],
)
def test_untuned_erm_is_within_a_point_of_logistic_regression(real, flags):
    dataset, (result,) = (
        load(f"--dataset {real}/{flags}"),
        run(f"--dataset {real}/{flags} --method erm --model linear"),
    )
    encode = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include=float)),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    train, test = dataset.rows(0), dataset.rows(2)
    regression = make_pipeline(encode, LogisticRegression(max_iter=1000)).fit(
        dataset.inputs[train], dataset.y[train]
    )
    reference = regression.score(dataset.inputs[test], dataset.y[test])
    print(f"erm {scores(result)['test_average']:.4f}, logistic regression {reference:.4f}")
    assert scores(result)["test_average"] > reference - 0.01
