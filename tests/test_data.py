"""Each loader, through train.py, on a small made-up folder in the published layout.

An input shows a colour. It is the label's in training, and another class's in a known number of
other rows.
"""

import csv
import gzip
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import COLOURS, load, options, paint, refused, run, scores
from PIL import Image

import data
import models
from inputs import formats
from training import plan

CNN, BAG = (
    "--model cnn --steps 60 --batch-size 16 --lr 0.01 --eval-every 30",
    "--model bag --steps 60 --lr 0.02",
)


def planted(*cells):
    """Each cell is (columns, rows of class 0 and 1, how many of each show the wrong colour)."""
    rows = [
        columns | {"y": y, "shown": y ^ (number < wrong[y])}
        for columns, sizes, wrong in cells
        for y in (0, 1)
        for number in range(sizes[y])
    ]
    return pd.DataFrame(rows).sample(frac=1, random_state=0).reset_index(drop=True)


def folder(name, files=(), shown=(), **look):
    path = Path("data", name)
    path.mkdir(parents=True)
    for file, colour in zip(files, shown, strict=True):
        paint(path / file, colour, **look)
    return path


def check(flags, training_rows, **expected):
    (result,) = run(f"--dataset {flags} --method erm")
    assert sum(result["data"]["groups"]["train"]["rows"]) == training_rows
    assert {name: scores(result)[name] for name in expected} == pytest.approx(expected)
    assert result["data"]["origin"] == "unofficial"
    return result


def four_groups():
    return planted(
        ({"split": 0, "place": 0}, (12, 2), (0, 0)),
        ({"split": 0, "place": 1}, (2, 4), (0, 0)),
        ({"split": 1, "place": 0}, (4, 4), (0, 1)),
        ({"split": 1, "place": 1}, (4, 4), (0, 0)),
        ({"split": 2, "place": 0}, (4, 5), (0, 3)),
        ({"split": 2, "place": 1}, (4, 5), (1, 1)),
    )


def test_waterbirds():
    rows = four_groups()
    rows["img_filename"] = [f"001.Albatross/{number}.jpg" for number in rows.index]
    path = folder("waterbirds_v1.0", rows.img_filename, rows.shown)
    rows.drop(columns="shown").assign(place_filename="/o/ocean/1.jpg").to_csv(
        path / "metadata.csv", index_label="img_id"
    )
    weighted = (12 * 1 + 2 * 0.75 + 2 * 0.4 + 4 * 0.8) / 20
    result = check(f"waterbirds {CNN}", 20, val=0.75, test_worst=0.4, test_average=weighted)
    assert result["chosen"]["test"]["per_group"] == [1, 0.75, 0.4, 0.8]
    assert result["chosen"]["test"]["rows"] == pytest.approx(13 / 18)


@pytest.mark.parametrize(
    "form, place", [("csv", "celebA_v1.0"), ("txt", "celeba"), ("csv", "celebA/data")]
)
def test_celeba(form, place):
    rows = four_groups()
    names = [f"{number:06}.jpg" for number in rows.index]
    path = folder(
        place, [f"img_align_celeba/{name}" for name in names], rows.shown, size=(178, 218)
    )
    attributes = pd.DataFrame(
        {"image_id": names, "Bald": -1, "Blond_Hair": 2 * rows.y - 1, "Male": 2 * rows.place - 1}
    )
    parts = pd.DataFrame({"image_id": names, "partition": rows.split})
    if form == "csv":
        attributes.to_csv(path / "list_attr_celeba.csv", index=False)
        parts.to_csv(path / "list_eval_partition.csv", index=False)
    else:
        body = attributes.to_string(index=False, header=False)
        (path / "list_attr_celeba.txt").write_text(f"{len(rows)}\nBald Blond_Hair Male \n{body}\n")
        parts.to_csv(path / "list_eval_partition.txt", sep=" ", index=False, header=False)
    result = check(f"celeba {CNN}", 20, val=0.75, test_worst=0.4, test_average=13 / 18)
    assert result["data"]["classes"] == ["blond", "not blond"]
    assert result["chosen"]["test"]["per_group"] == [0.4, 0.8, 1, 0.75]


def test_civilcomments_scores_overlapping_groups_and_counts_each_row_once():
    everyone = dict.fromkeys(data.IDENTITIES, 0.5)
    rows = planted(
        ({"split": "train", "male": 1}, (8, 8), (0, 0)),
        ({"split": "train", "male": 1, "black": 0.5}, (2, 2), (0, 0)),
        ({"split": "train"}, (3, 3), (0, 0)),
        ({"split": "val"} | everyone, (4, 4), (1, 0)),
        ({"split": "test"} | everyone, (4, 4), (0, 1)),
        ({"split": "test", "muslim": 0.8, "white": 0.49}, (0, 4), (0, 3)),
        ({"split": "test"}, (4, 0), (4, 0)),
    ).fillna(0)
    rows["comment_text"] = [f'NA, "so"\n{COLOURS[colour]}' for colour in rows.shown]
    rows.assign(toxicity=0.49 + 0.01 * rows.y).to_csv(
        folder("civilcomments_v1.0") / "all_data_with_identities.csv"
    )
    result = check(f"civilcomments {BAG}", 26, val=0.75, test_worst=0.5, test_average=0.5)
    assert len(result["chosen"]["test"]["per_group"]) == 16
    assert (result["data"]["domains"][:3], result["data"]["groups"]["train"]["rows"]) == (
        ["black", "male", "none"],
        [2, 8, 3] * 2,
    )


def test_camelyon17():
    rows = planted(
        *(({"center": center, "split": 0}, (4, 4), (0, 0)) for center in (0, 3, 4)),
        ({"center": 3, "split": 1}, (5, 5), (1, 0)),
        ({"center": 1, "split": 0}, (5, 5), (1, 1)),
        ({"center": 2, "split": 0}, (3, 3), (3, 0)),
        ({"center": 2, "split": 1}, (2, 2), (0, 0)),
    ).assign(patient="004", node=4, y_coord=7, slide=0)
    files = [
        f"patches/patient_004_node_4/patch_patient_004_node_4_x_{number}_y_7.png"
        for number in rows.index
    ]
    path = folder("camelyon17_v1.0", files, rows.shown, size=(96, 96), mode="RGBA")
    rows.assign(x_coord=rows.index, tumor=rows.y).to_csv(path / "metadata.csv")
    check(f"camelyon17 {CNN}", 24, id=0.9, val=0.8, test_average=0.7)


def test_fmow_leaves_other_out_of_the_worst_region():
    def cell(split, year, country, wrong=(0, 0)):
        return (
            {"split": split, "timestamp": f"{year}-01-02T03:04:05.5Z", "country_code": country},
            (5, 5),
            wrong,
        )

    rows = planted(
        cell("train", 2002, "FRA"),
        cell("train", 2012, "KEN"),
        cell("test", 2012, "FRA", (1, 0)),
        cell("val", 2013, "FRA", (1, 1)),
        cell("val", 2015, "KEN"),
        cell("test", 2016, "FRA", (1, 0)),
        cell("test", 2017, "KEN", (2, 2)),
        cell("test", 2017, "ZZZ", (5, 5)),
        *(
            cell(split, year, "FRA", (5, 5))
            for split, year in (("train", 2013), ("seq", 2010), ("val", 2016), ("test", 2015))
        ),
    )
    path = folder(
        "fmow_v1.1", [f"images/rgb_img_{number}.png" for number in rows.index], rows.shown
    )
    rows.assign(category=np.where(rows.y, "zoo", "airport")).to_csv(
        path / "rgb_metadata.csv", index=False
    )
    (path / "country_code_mapping.csv").write_text(
        "name,alpha-3,region\nFrance,FRA,Europe\nKenya,KEN,Africa\n"
    )
    check(f"fmow {CNN}", 20, id=0.9, val=0.8, test_worst=0.6, test_average=0.5)


def test_rxrx1():
    rows = planted(
        ({"dataset": "train", "experiment": "HEPG2-01", "site": 1}, (8, 8), (0, 0)),
        ({"dataset": "train", "experiment": "HEPG2-01", "site": 2}, (5, 5), (1, 0)),
        ({"dataset": "val", "experiment": "RPE-08", "site": 2}, (5, 5), (1, 1)),
        ({"dataset": "test", "experiment": "U2OS-05", "site": 1}, (3, 3), (3, 0)),
        ({"dataset": "test", "experiment": "U2OS-04", "site": 2}, (2, 2), (0, 0)),
    )
    rows = rows.assign(
        plate=1, well=[f"B{number:02}" for number in rows.index], sirna_id=1138 * rows.y
    )
    path = folder("rxrx1_v1.0")
    for row in rows.itertuples():  # each image is standardised, so a flat colour would vanish
        file = path / f"images/{row.experiment}/Plate1/{row.well}_s{row.site}.png"
        paint(file, row.shown)
        image = Image.open(file)
        image.paste("black", (0, 0, 20, 36))
        image.save(file)
    rows.to_csv(path / "metadata.csv", index=False)
    check(f"rxrx1 {CNN}", 16, id=0.9, val=0.8, test_average=0.7)


def test_amazon_takes_the_tenth_percentile_of_reviewers():
    rows = planted(
        ({"split": 0, "reviewerID": "A"}, (8, 8), (0, 0)),
        ({"split": 4, "reviewerID": "A"}, (5, 5), (1, 0)),
        ({"split": 1, "reviewerID": "NA"}, (5, 5), (1, 1)),
        *(({"split": 3, "reviewerID": f"T{wrong}"}, (5, 5), (wrong, 0)) for wrong in (0, 1, 5)),
        *(({"split": unused, "reviewerID": "U"}, (5, 5), (5, 5)) for unused in (-1, 2, 11)),
    )
    path = folder("amazon_v2.1/splits").parent
    rows[["split"]].to_csv(path / "splits/user.csv", index=False)
    rows = rows.assign(
        reviewText=[COLOURS[colour] for colour in rows.shown], overall=1.0 + 4 * rows.y
    )
    rows.drop(columns="split").to_csv(
        path / "reviews.csv", index=False, quoting=csv.QUOTE_NONNUMERIC
    )
    check(f"amazon {BAG}", 16, id=0.9, val=0.8, test_worst=0.5 + 0.2 * 0.4, test_average=0.8)


@pytest.mark.parametrize(
    "shift, dogs",
    [(0.44, "bed cabinet"), (0.71, "bag box"), (1.12, "bench bike"), (1.43, "boat surfboard")],
)
def test_metashift(shift, dogs):
    contexts = "cabinet bed bag box bench bike boat surfboard".split()
    rows = planted(
        *(({"part": "train", "context": context}, (10, 0), (0, 0)) for context in ("sofa", "bed")),
        *(({"part": "train", "context": context}, (0, 10), (0, 0)) for context in contexts),
        ({"part": "test", "context": "shelf"}, (4, 5), (1, 2)),
        ({"part": "test", "context": "sink"}, (4, 4), (4, 4)),
    )
    animal = pd.Series(np.where(rows.y, "dog", "cat"))
    files = (
        rows.part
        + "/"
        + animal
        + "/"
        + animal
        + "("
        + rows.context
        + ")/"
        + rows.index.astype(str)
        + ".jpg"
    )
    folder("MetaDatasetCatDog", files, rows.shown)
    result = check(f"metashift --shift {shift} {CNN}", 36, val=1, test_worst=0.6)
    assert set(result["data"]["domains"]) == {"sofa", "bed", "shelf", *dogs.split()}


def wild_time(last_training_year, fields):
    def part(sizes, wrong):
        rows = planted(({}, sizes, wrong))
        return fields(rows.shown.to_numpy(), rows.y.to_numpy())

    def year(wrong):
        return {
            0: part((8, 8), wrong[:2]),
            1: part((2, 3), wrong[2:]),
            2: part((10, 11), (wrong[0] + wrong[2], wrong[3])),
        }

    years = {
        -3: year((0, 0, 0, 0)),
        0: year((0, 0, 1, 0)),
        3: year((2, 0, 1, 0)),
        6: year((5, 0, 2, 2)),
    }
    return {last_training_year + offset: parts for offset, parts in years.items()}


YEARS = {"val": 0.9, "id": 0.9, "test_worst": 12 / 21, "test_average": 15 / 21}


def save_wild_time(name, years, form):
    path = folder("") / f"{name}.{form}"
    if form == "pkl":
        return path.write_bytes(pickle.dumps(years))
    with h5py.File(path, "w") as file:
        for (year, parts), (number, part) in (
            (item, part) for item in years.items() for part in enumerate(["train", "test"])
        ):
            inputs, labels = parts[number].values()
            file[f"{year}/{part}/labels"] = labels
            if name == "yearbook":
                file[f"{year}/{part}/images"] = (255 * inputs[..., :1]).astype(np.uint8)
            else:
                file[f"{year}/{part}/text"] = inputs.astype("S")


@pytest.mark.parametrize("form", ["pkl", "hdf5"])
def test_yearbook(form):
    years = wild_time(
        1970,
        lambda shown, y: {
            "images": np.ones((len(y), 32, 32, 3)) * shown[:, None, None, None],
            "labels": y,
        },
    )
    save_wild_time("yearbook", years, form)
    check(f"yearbook {CNN}", 32, **YEARS)


@pytest.mark.parametrize("form", ["pkl", "hdf5"])
@pytest.mark.parametrize(
    "name, field, split_year", [("arxiv", "title", 2016), ("huffpost", "headline", 2015)]
)
def test_wild_time_texts(name, field, split_year, form):
    years = wild_time(
        split_year, lambda shown, y: {field: np.array(COLOURS)[shown], "category": 7 * y}
    )
    for parts in years.values():
        parts[2] = {key: values.tolist() for key, values in parts[2].items()}
    save_wild_time(name, years, form)
    check(f"{name} --fraction 1 {BAG}", 32, **YEARS)


def test_huffposts_hdf5_copy_is_official_without_one_row_a_year():
    with h5py.File(folder("") / "huffpost.hdf5", "w") as file:
        years = np.array_split(np.arange(63_907 - 7), 7)
        for year, rows in enumerate(years, 2012):
            for part, some in ("train", rows[900:]), ("test", rows[:900]):
                file[f"{year}/{part}/labels"] = some % 11
                file[f"{year}/{part}/text"] = some.astype("S")
    assert load("--dataset huffpost").origin == "official"


def test_huffpost_reads_a_table():
    rows = pd.DataFrame({"year": np.repeat([2014, 2015, 2016], 20), "category": ["A", "B"] * 30})
    rows.assign(headline=["NA", "", "007"] * 20).to_csv(folder("huffpost") / "wild_time.csv")
    dataset = load("--dataset huffpost")
    assert np.bincount(dataset.split).tolist() == [36, 4, 20]
    assert set(dataset.inputs.headline) == {"NA", "", "007"}


def test_mimic_pickle_is_scored_by_auroc_and_keys_codes_by_type():
    def fields(shown, y):
        codes = np.empty((len(y), 2), object)
        for row, colour in enumerate(shown):
            codes[row, 0], codes[row, 1] = ["ICD9_250", "ICD9_401"], [["dx", "tr"][colour], "dx"]
        return {"code": codes, "labels": y.astype(str)}

    save_wild_time("mimic_readmission_wildtime", wild_time(2011, fields), "pkl")
    # With two distinct scores, AUROC is the mean of the two classes' accuracies.
    worst = (3 / 10 + 9 / 11) / 2
    check(
        f"mimic {BAG}",
        32,
        val=(3 / 4 + 1) / 2,
        test_worst=worst,
        test_average=(worst + (7 / 10 + 1) / 2) / 2,
    )


def test_mimic_tables_label_readmissions_by_date():
    hosp, core = folder("mimic/hosp"), folder("mimic/core")
    (core / "patients.csv").write_text(
        "subject_id,anchor_age,anchor_year,anchor_year_group\n1,50,2150,2011 - "
        "2013\n2,17,2150,2008 - 2010\n"
    )
    stays = {
        30: "2150-01-01",
        20: "2150-01-10",
        10: "2153-06-01",
        40: "2153-06-16",
        50: "2159-01-01",
    }
    admissions = (
        "".join(f"1,{stay},{day} 10:00:00\n" for stay, day in stays.items())
        + "2,60,2150-01-01 10:00:00\n"
    )
    (core / "admissions.csv").write_text("subject_id,hadm_id,admittime\n" + admissions)
    header = "subject_id,hadm_id,seq_num,icd_code,icd_version\n"
    (hosp / "diagnoses_icd.csv").write_text(
        header + "".join(f"1,{s},2,E8842,9\n1,{s},1,E119,10\n" for s in [*stays, 60])
    )
    (hosp / "procedures_icd.csv").write_text(
        header + "".join(f"1,{stay},1,0066,9\n" for stay in (10, 20, 30, 50, 60))
    )
    built = formats.mimic_stays(hosp / "diagnoses_icd.csv")
    assert built[["hadm_id", "readmitted", "period"]].values.tolist() == [
        [30, True, 2011],
        [20, False, 2011],
        [10, True, 2014],
    ]
    assert set(built.codes) == {"dx:ICD10_E11 dx:ICD9_E884 tr:ICD9_006"}


def test_cmnist_follows_its_recipe():
    digits = np.arange(600, dtype=np.uint8) % 10
    path = folder("mnist")
    for name, values in (
        ("images-idx3", np.full((600, 28, 28), 200, np.uint8)),
        ("labels-idx1", digits),
    ):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
    dataset = load("--dataset cmnist --data-seed 4 --seed 9")
    first, second = np.random.default_rng(4).random((2, 600))
    y = (digits >= 5) != (first < 0.25)
    green = y != (second < np.repeat([0.2, 0.5, 0.9], [300, 100, 200]))
    assert (dataset.y == y).all() and np.bincount(dataset.split).tolist() == [300, 100, 200]
    assert (dataset.inputs[:, :, 0, 0] == 200 * np.eye(3)[green.astype(int)]).all()
    assert (np.array(dataset.domains)[dataset.domain] == np.where(green, "green", "red")).all()


def test_finetune_counts_the_papers_epochs_in_steps(toy_resnet):
    rows = four_groups()
    rows["img_filename"] = [f"{number}.jpg" for number in rows.index]
    rows.to_csv(folder("waterbirds", rows.img_filename, rows.shown) / "metadata.csv")
    asked = options(f"--dataset waterbirds --finetune --encoder {toy_resnet} --device cpu")
    dataset = load("--dataset waterbirds")
    job, lr = plan.job(
        dataset, models.choose(dataset, asked.training, True), asked.training, asked.running
    )
    shared = job.settings
    assert (shared.model, shared.optimizer, shared.weight_decay, lr) == (
        "resnet50",
        "sgd",
        1e-4,
        1e-3,
    )
    assert (shared.steps, shared.batch_size, shared.averaging) == (300 * 20 // 16, 16, False)


def test_a_file_in_another_form_is_named():
    (folder("waterbirds") / "metadata.csv").write_text("a,b\n1,2\n")
    refused("--dataset waterbirds", "metadata.csv is not in waterbirds's published form")


def test_real_waterbirds_metadata_has_the_official_group_counts(real):
    dataset = load(f"--dataset waterbirds --data-dir {real}")
    counts = [dataset.group_counts(split)["rows"] for split in range(3)]
    assert counts == [[3498, 184, 56, 1057], [467, 466, 133, 133], [2255, 2255, 642, 642]]


def test_real_mimic_demo(real):
    tables = real / "mimic_iv_demo/hosp"
    admissions = pd.read_csv(tables / "admissions.csv.gz", parse_dates=["admittime"]).set_index(
        "hadm_id"
    )
    stays = formats.mimic_stays(tables / "diagnoses_icd.csv.gz")
    for stay in stays.itertuples():
        gaps = (
            admissions.admittime[admissions.subject_id == stay.subject_id]
            - admissions.admittime[stay.hadm_id]
        )
        assert stay.readmitted == any(pd.Timedelta(0) < gap < pd.Timedelta(days=16) for gap in gaps)
    assert 0 < stays.readmitted.sum() < len(stays) < 275
    (result,) = run(f"--dataset mimic --data-dir {real} --method erm --steps 20")
    assert (result["comparison"]["metric"], result["data"]["origin"]) == ("auroc", "unofficial")


def test_real_arxiv_table(real):
    (result,) = run(f"--dataset arxiv --data-dir {real} --method erm --model bag --fraction 1")
    assert result["data"]["scored"]["test"]["domains"] == ["2017", "2018", "2019"]
    assert result["data"]["scored"]["test"]["rows"] == 37_167 + 44_378 + 50_813
    assert scores(result)["test_worst"] > 0.44 and result["data"]["origin"] == "unofficial"
