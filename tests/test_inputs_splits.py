"""Copies, domains and folds of a user's tables, arrays and image folders."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import COLOURS, load, options, paint, people, predictions, refused, run, save_npz
from PIL import Image

import data
from common.dataset import NO_DOMAIN


def originals(kind, count=100):
    rng = np.random.default_rng(0)
    if kind == "numbers":
        return {"a": rng.normal(size=count)}
    if kind == "categories":
        return {name: rng.choice(list("abcdef"), count) for name in "abcdefgh"}
    if kind == "text":
        return {"a": [f"word{n} and more" for n in range(count)]}
    for n in range(count):
        Image.fromarray(rng.integers(255, size=(4, 4), dtype=np.uint8)).save(f"{n}.png")
    return {"a": [f"{n}.png" for n in range(count)]}


@pytest.mark.parametrize(
    "kind, flags",
    [("numbers", ""), ("categories", ""), ("text", "--text a"), ("image", "--image a")],
)
def test_copies_stay_in_one_split(kind, flags):
    first = pd.DataFrame(originals(kind, 200)).assign(
        y=np.random.default_rng(1).integers(2, size=200)
    )
    second = first.copy()
    if kind == "image":
        second["a"] = [shutil.copy(name, f"copy of {name}") for name in first.a]
    elif kind == "text":
        second["a"] = first.a.str.upper()
    frame = pd.concat([first, second, first])
    frame.assign(record_id=range(600)).to_csv("t.csv", index=False)
    dataset = load(f"--dataset t.csv --label y {flags}")
    inputs = dataset.inputs.astype(str).sum(axis=1).str.lower().str.replace("copy of ", "")
    assert pd.Series(dataset.split).groupby(inputs).nunique().max() == 1
    assert pd.Series(dataset.units).groupby(inputs).nunique().max() == 1
    assert len(set(dataset.units)) == 200 and len(dataset.y) == 600


@pytest.mark.parametrize("levels", [(2, 3), (150,), (6, 6, 6)])
def test_natural_repeats_are_split_freely(levels):
    rng = np.random.default_rng(0)
    columns = {
        f"c{n}": rng.integers(count, size=2000).astype(str) for n, count in enumerate(levels)
    }
    frame = "v" + pd.DataFrame(columns)
    frame.assign(y=rng.integers(2, size=2000)).to_csv("t.csv", index=False)
    assert load("--dataset t.csv --label y").units is None


def test_copies_are_counted_in_a_given_split_and_removed_from_a_made_one():
    frame = people().assign(part=np.repeat(["train", "test"], [300, 100])).fillna(7)
    frame.iloc[300:320, :3] = frame.iloc[:20, :3].to_numpy()
    frame["monthly income"] += np.r_[np.arange(300), np.arange(20), np.arange(300, 380)]
    frame.to_csv("t.csv", index=False)
    given = load("--dataset t.csv --label left --split part --drop city")
    assert len(given.y) == 400 and any("20 test rows" in note for note in given.notes)
    made = load("--dataset t.csv --label left --domain part --test-domains test --drop city")
    assert len(made.y) == 380 and (made.split == 2).sum() == 100


def test_copies_do_not_chain_owners_into_one_unit():
    rows = np.arange(2000)
    texts = np.where(rows % 10 < 2, (rows + 9) // 10, rows + 1000)  # shared with the next author
    frame = pd.DataFrame({"t": [f"w{n}" for n in texts], "author": rows // 10, "y": rows // 10 % 2})
    frame.to_csv("t.csv", index=False)
    dataset = load("--dataset t.csv --label y --text t --keep-together author")
    assert pd.Series(dataset.split).groupby(dataset.inputs.t).nunique().max() == 1
    assert len(dataset.y) > 1800 and 0.15 < np.mean(dataset.split == 2) < 0.25


def test_units_and_options_describe_the_flags():
    people().assign(patient=np.arange(400) // 2).to_csv("t.csv", index=False)
    dataset = load(
        "--dataset t.csv --label left --domain city --keep-together patient --drop plan age "
        "--test-domains zürich"
    )
    assert pd.Series(dataset.split).groupby(dataset.units).nunique().max() == 1
    assert (
        dataset.options.items()
        >= {
            "label_column": "left",
            "domain_column": "city",
            "test_domains": "Zürich",
            "dropped": "plan, age",
            "keep_together": "patient",
        }.items()
    )


@pytest.mark.parametrize("flags", ["--domain city plan", "--domain city --domain plan"])
def test_several_domain_columns_are_crossed(flags):
    people().to_csv("t.csv", index=False)
    dataset = load(f"--dataset t.csv --label left {flags}")
    assert len(dataset.domains) == 6 and "Zürich / gold" in dataset.domains
    assert list(dataset.inputs) == ["age", "monthly income"]


@pytest.mark.parametrize("unknown", ["", "?", np.nan, -1])
def test_domains_known_only_after_training_keep_the_worst_group(unknown):
    arrays = save_npz()
    domain = np.where(arrays["split"] == 0, unknown, arrays["domain"])
    save_npz(domain=domain)
    pd.DataFrame(arrays | {"x": arrays["x"][:, 0], "domain": domain}).to_csv("t.csv", index=False)
    for flags in ("data.npz", "t.csv --label y --domain domain --split split"):
        dataset = load(f"--dataset {flags}")
        assert dataset.domains == [NO_DOMAIN, "0", "1"] and dataset.training_domains_unknown
        assert dataset.scoring.worst == "group" and not dataset.held_out(2)


def test_so_do_overlapping_groups():
    frame = people().assign(part=np.arange(400) % 3)
    frame["old"], frame["young"] = frame.age > 50, frame.age < 60
    written = frame.astype(object)
    written.loc[frame.part == 0, ["old", "young"]] = ""
    written.to_csv("t.csv", index=False)
    dataset = load("--dataset t.csv --label left --groups old young --split part")
    assert dataset.training_domains_unknown and dataset.scoring.worst == "group"
    assert dataset.sets.old.sum() == (frame.old & (frame.part > 0)).sum()


def folds(flags):
    (source,) = options(f"{flags} --test-domains each").sources
    return [data.load(fold) for fold in data.folds(source)]


def test_each_domain_of_arrays_is_held_out_in_turn():
    save_npz(domain=np.arange(600) % 3)
    found = folds("--dataset data.npz")
    assert [one.domains[-1] for one in found] == [one.options["test_domains"] for one in found]
    assert [(one.domains[-1], (one.split == 2).sum()) for one in found] == [(n, 200) for n in "012"]
    reseeded = folds("--dataset data.npz --data-seed 1")
    save_npz(domain=np.arange(600) % 3, y=np.arange(600) % 2)
    relabelled = folds("--dataset data.npz")
    assert len({one.options["folds"] for one in found}) == 1
    assert len({one[0].options["folds"] for one in (found, reseeded, relabelled)}) == 3


def paint_folder(*parents):
    for parent in parents:
        for colour, name in enumerate(COLOURS):
            for n in range(12):
                paint(f"set/{parent}/{name}/{n}.PNG", colour)
            Path(f"set/{parent}/{name}/Thumbs.db").write_text("x")
            Path(f"set/{parent}/{name}/._0.png").write_text("x")
    for stray in ("README.md", ".DS_Store", "__MACOSX/a/red/0.png", ".git/red/0.png"):
        Path("set", stray).parent.mkdir(parents=True, exist_ok=True)
        Path("set", stray).write_text("x")
    paint("set/overview.png", 0)


@pytest.mark.parametrize(
    "parents, domains, tested",
    [
        (["."], ["all"], None),
        (["photo", "sketch"], ["photo", "sketch"], None),
        (["unzipped/photo", "unzipped/sketch"], ["photo", "sketch"], None),
        (["Train", "val", "test"], ["all"], 36),
        (["train", "val"], ["all"], 36),
        (["a/train", "a/test", "b/train", "b/test"], ["a", "b"], 72),
    ],
)
def test_folders_name_classes_domains_and_splits(parents, domains, tested):
    paint_folder(*parents)
    dataset = load("--dataset set")
    assert (dataset.name, dataset.classes, dataset.domains) == ("set", sorted(COLOURS), domains)
    assert len(dataset.y) == 36 * len(parents) and tested in (None, (dataset.split == 2).sum())
    assert [Path(path).parent.name for path in dataset.inputs.image] == [
        dataset.classes[y] for y in dataset.y
    ]


def test_a_folder_is_trained_on_and_predicted():
    paint_folder("photo", "sketch")
    assert [one.domains for one in folds("--dataset set")] == [
        ["sketch", "photo"],
        ["photo", "sketch"],
    ]
    refused("--dataset set/photo/red", "must lie as CLASS/file")
    refused("--dataset set --label y", "--label is for tables")
    (result,) = run("--dataset set --model cnn --steps 40 --method erm --test-domains sketch")
    found = predictions(result, "set/sketch")
    assert found.file[:3].tolist() == ["blue/0.PNG", "blue/1.PNG", "blue/2.PNG"]
    assert found.label.tolist() == [name.split("/")[0] for name in found.file]
