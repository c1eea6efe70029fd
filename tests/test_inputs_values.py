"""Names, numbers and dates in a user's table, in training and in prediction."""

import gzip
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import command, load, people, predictions, refused, run, scores

from common.errors import Refusal
from inputs import table_files

QUICK = "--label y --method erm --steps 150 --lr 0.01"
DAYS = pd.to_datetime(["2021-12-31", "2022-01-05", "2022-02-13", "2023-11-02"])


def table(rows=400, path="t.csv", **columns):
    """Each given column is repeated to the table's length."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=rows).round(5), "y": rng.integers(2, size=rows)})
    frame = frame.assign(**{name: np.resize(np.array(one), rows) for name, one in columns.items()})
    frame.to_csv(path, index=False)
    return frame


@pytest.mark.parametrize(
    "cells, classes",
    [
        (["Yes", "Yes", "yes", "YES ", "\u200bYes", "No"], ["No", "Yes"]),
        (["1.0", "1", "01", "0"], ["0", "1"]),
        (["True", "True", "1", "FALSE"], ["FALSE", "True"]),
        (["Straße", "Straße", "STRASSE", "é", "e\u0301", "e"], ["Straße", "e", "é"]),
        (["3.1", "3.10", "31", "-31"], ["3.1", "3.10", "31", "-31"]),
    ],
)
def test_spellings_of_one_value_are_one_class_and_one_domain(cells, classes):
    table(c=cells)
    assert load("--dataset t.csv --label c").classes == classes
    assert load("--dataset t.csv --label y --domain c").domains == classes


@pytest.mark.parametrize(
    "cells, value, tested",
    [
        (["Boston", "boston", "York", "Leeds"], "BOSTON", 200),
        (["1.0", "10.0", "10.0", "2.0"], "1.0", 100),
        (["0.50", "1.5", "15", "15"], "0.5", 100),
        (["New York", "Leeds"], "new_york", 200),
        (["13/01/2024", "01/02/2024"], "1/2/2024", 200),
    ],
)
def test_a_flag_finds_all_rows_of_its_value(cells, value, tested):
    table(c=cells)
    dataset = load(f"--dataset t.csv --label y --domain c --test-domains {value}")
    assert (dataset.split == 2).sum() == tested and dataset.held_out(2)


@pytest.mark.parametrize("role", ["", "--domain c", "--label c", "--categorical c"])
def test_digits_of_other_scripts_are_words(role):
    table(c=["٣", "١٢", "२०२४"])
    assert run(f"--dataset t.csv {QUICK} {role}")[0]["chosen"]


def test_a_power_is_not_read_as_one_more_digit():
    table(c=[*map(str, range(20)), "10²"])
    refused(f"--dataset t.csv {QUICK}", "holds '10²'")


def test_a_number_never_names_another():
    table(c=[10, 2])
    refused("--dataset t.csv --label y --domain c --test-domains 1.0", "no domain '1.0'")


@pytest.mark.parametrize(
    "trained, resaved, flags",
    [
        (["02134", "02139", "01002"], ["2134", "2139.0", "1002"], "--categorical c"),
        (["02134", "02139", "01002"], ["2134", "2139", "1002"], "--codes c"),
        (["0.50", "$1,000", "low"], ["0.5", "1000", "LOW"], ""),
        (["False", "True"], ["0", "1"], ""),
        (["90", "12.5"], ["９０", "１２．５"], ""),
        (["0", "1"], ["FALSE", "TRUE"], ""),
        (["2024-01-05", "2024-02-05"], ["1/5/2024", "2/5/2024"], "--categorical c"),
        (DAYS.strftime("%Y-%m-%d"), DAYS.strftime("%d.%m.%Y"), ""),
        (["1.250,5", "2.750"], ["1250.5", "2750"], "--model linear"),
    ],
)
def test_a_resaved_file_gets_the_same_predictions(trained, resaved, flags):
    table(c=trained, y=(np.arange(400) % len(trained) + (np.arange(400) % 7 == 0)) % 2)
    table(path="new.csv", c=resaved)
    (result,) = run(f"--dataset t.csv {QUICK} {flags}")
    assert predictions(result, "new.csv").equals(predictions(result, "t.csv"))
    assert scores(result)["test_average"] > 0.75


@pytest.mark.parametrize(
    "cells", [["1.250", "3.500", "2.000,5"], ["1/2/2024", "2/1/2024", "13/1/2024"]]
)
def test_a_model_remembers_how_its_file_was_written(cells):
    table(c=cells, y=[0, 1, 1]).drop(columns="x").to_csv("t.csv", index=False)
    (result,) = run(f"--dataset t.csv {QUICK} --keep c")
    pd.DataFrame({"c": cells[:2]}).to_csv("new.csv", index=False)
    assert predictions(result, "new.csv").label.tolist() == ["0", "1"]


@pytest.mark.parametrize("flags", ["", "--codes c", "--text c"])
def test_a_column_of_unknown_values_is_refused_but_a_few_are_not(flags):
    table(c=["north", "south"])
    (result,) = run(f"--dataset t.csv {QUICK} {flags}")
    table(path="new.csv", c=["N", "S"])
    with pytest.raises(Refusal, match="next to none .* 'c'"):
        predictions(result, "new.csv")
    table(path="new.csv", c=["north", "east", "west"])
    table(1, "one.csv", c=["east"])
    assert [len(predictions(result, file)) for file in ("new.csv", "one.csv")] == [400, 1]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%d %B %Y"),
        *("%a, %b %d, %Y", "%Y-%m-%dT00:00:00.000Z", "%m/%d/%Y 12:00 AM"),
    ],
)
def test_dates_are_times_as_inputs_and_ordered_as_domains(form):
    table(c=DAYS.strftime(form))
    assert sorted(set(load("--dataset t.csv --label y").inputs.c)) == list(DAYS)
    dataset = load("--dataset t.csv --label y --domain c")
    assert dataset.domains == list(DAYS.strftime("%Y-%m-%d")) and dataset.ordered


@pytest.mark.parametrize(
    "cells, domains",
    [
        (["12-2022", "01-2023"], ["2022-12", "2023-01"]),
        (["Dec 2022", "Apr 2023"], ["2022-12", "2023-04"]),
        (["Q4 2022", "Q1 2023"], ["2022Q4", "2023Q1"]),
        (["01-12-2022", "01-02-2023"], ["2022-12-01", "2023-02-01"]),
        (["18-25", "5-17"], ["5-17", "18-25"]),
        (["1.2.10", "1.2.11"], ["1.2.10", "1.2.11"]),
    ],
)
def test_months_and_quarters_are_dates_but_ranges_and_versions_are_not(cells, domains):
    table(c=cells)
    assert load("--dataset t.csv --label y --domain c").domains == domains


@pytest.mark.parametrize("role", ["", "--domain c --keep c"])
def test_an_ambiguous_date_is_asked_about(role):
    table(c=["01/02/2024", "03/04/2024"])
    refused(f"--dataset t.csv --label y {role}", "'01/02/2024' start with the day or the month")
    for order, month in (("dmy", 2), ("mdy", 1)):
        assert (
            load(f"--dataset t.csv --label y {role} --date-order {order}").inputs.c.min().month
            == month
        )
    assert list(load("--dataset t.csv --label y --drop c").inputs) == ["x"]


@pytest.mark.parametrize(
    "period, tested",
    [("year", ["2023"]), ("quarter", ["2023Q1", "2023Q2"]), ("", ["2023-01", "2023-02"])],
)
def test_the_past_trains_and_the_future_tests(period, tested):
    days = pd.date_range("2021-01-01", "2023-04-30")
    table(len(days) + 1, c=[*days.strftime("%d/%m/%Y"), ""])
    flags = f"--period {period}" if period else ""
    dataset = load(f"--dataset t.csv --label y --domain c --test-from 2023-01-01 {flags}")
    assert np.bincount(dataset.split)[2] == 120 and len(dataset.y) == len(days)
    assert dataset.domains[len(dataset.index.domain_sizes) :][:2] == tested
    assert dataset.tests_the_future and dataset.options["test_from"] == "2023-01-01"


@pytest.mark.parametrize(
    "columns, flags, message",
    [
        ({"y": np.linspace(0, 9, 90).round(1)}, "", "looks continuous"),
        ({"y": np.random.default_rng(0).normal(90, 15, 400).round()}, "", "looks continuous"),
        ({"y": [0, 1, "-inf"]}, "", "infinite label in 'y'; the first is data row 3"),
        ({"c": [*DAYS.strftime("%d/%m/%Y"), "31/02/2022"]}, "", "'31/02/2022' in data row 5"),
        ({"c": ["a", "b"]}, "--domain c --period year", "'c' holds none"),
        ({"c": [2020, 2021]}, "--domain c --test-from 2022", "run from 2020-01-01 to 2021-01-01"),
        ({"c": [2020, 2021]}, "--domain c --test-from soon", "not a date"),
        ({}, "--test-from 2020", "--test-from needs --domain"),
    ],
)
def test_refusals_name_the_cause(columns, flags, message):
    table(**columns)
    refused(f"--dataset t.csv --label y {flags}", message)


@pytest.mark.parametrize("classes", [np.arange(100), np.arange(1, 11) / 2, np.arange(30) * 7 + 100])
def test_class_numbers_and_ratings_are_classes(classes):
    table(y=classes)
    assert len(load("--dataset t.csv --label y").classes) == len(classes)


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
@pytest.mark.parametrize("words", [["Total"], [""], ["Gesamt"], ["Total", "Average"]])
def test_rows_of_totals_are_left_out_and_named(words, options):
    frame = table(site=["a", "b"], income=np.linspace(10, 90, 7).round(1))
    clean = load("--dataset t.csv --label y --domain site")
    summaries = frame.drop(columns="site").agg(["sum", "mean"][: len(words)]).assign(site=words)
    pd.concat([frame, summaries]).to_csv("t.csv", index=False, **options)
    dataset = load("--dataset t.csv --label y --domain site")
    assert dataset.fingerprint == clean.fingerprint
    assert any("total: data row 401" in note for note in dataset.notes)


def test_an_ordinary_last_row_stays():
    table(
        rating=["Average"] + ["Good"] * 398 + ["Average"], rare=[1] + [0] * 398 + [1], gap=[1, ""]
    )
    assert len(load("--dataset t.csv --label y").y) == 400


def test_a_workbook_reads_like_its_csv():
    frame = people().assign(day=np.resize(DAYS, 400), ratio=np.resize([1.125, 2.375], 400))
    frame.to_csv("t.csv", index=False)
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"About": ["Who left"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    flags = "--label left --domain city"
    assert (
        load(f"--dataset t.xlsx {flags}").fingerprint
        == load(f"--dataset t.csv {flags}").fingerprint
    )
    Path("bad.xlsx").write_text("age,left")
    refused(f"--dataset bad.xlsx {flags}", "cannot read bad.xlsx")


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "t.xlsx"])
def test_the_limit_is_on_the_unpacked_size(name, monkeypatch):
    frame = table(3000, x=[1])
    Path("t.csv.gz").write_bytes(gzip.compress(Path("t.csv").read_bytes()))
    frame.to_parquet("t.parquet")
    frame.to_excel("t.xlsx")
    monkeypatch.setattr(table_files, "MAX_BYTES", 10_000)
    refused(f"--dataset {name} --label y", "when unpacked")


def test_each_prediction_says_which_row_it_is():
    table(t=["good", "bad"], y=["São", "Porto"])
    (result,) = run(f"--dataset t.csv {QUICK} --text t")
    Path("one.csv").write_text('t\ngood\n\n""\nbad\n')
    found = predictions(result, "one.csv")
    assert found.row.tolist() == [1, 2, 3, 4] and found.label[[0, 3]].tolist() == ["São", "Porto"]

    Path("two.csv").write_text("Title\nID,t,label\n007,good,a\n\n  \n008,,b\n009,bad,c\n")
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = f"results/{result['run']}.json two.csv --copy id label"
    Path("out.csv").write_bytes(
        subprocess.check_output(command("predict.py", flags), env=ascii_locale)
    )
    found = pd.read_csv("out.csv", dtype=str)
    assert list(found) == ["label", "p_Porto", "p_São", "id", "label (copied)", "row"]
    assert found.id.tolist() == ["007", "008", "009"] and found.row.tolist() == ["1", "4", "5"]


@pytest.mark.parametrize(
    "words, filler",
    [
        (["上海", "海上"], "今天我们在这里"),
        (["ดีมาก", "แย่"], "วนกรบสม"),
        (["すき", "きらい"], "のはをにです"),
    ],
)
def test_text_without_spaces_is_learned(words, filler):
    rng = np.random.default_rng(0)
    around = ["".join(rng.choice(list(filler), 6)) for _ in range(800)]
    table(t=[around[row] + words[row % 2] + around[-row - 1] for row in range(400)], y=[0, 1])
    assert scores(run(f"--dataset t.csv {QUICK} --text t")[0])["test_average"] > 0.95
