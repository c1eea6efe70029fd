"""Readers of the benchmarks' files as they are published. Each takes the path of its main file."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cli import Refusal
from downloads import load_pickle
from methods import Array
from schema import ID, TEST, TRAIN, UNUSED, VAL, Dataset, Scoring, assemble, random_split, rarest_set
from table_files import as_numbers, as_text, read_table

IDENTITIES = ["male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white"]
REGIONS = ["Africa", "Americas", "Asia", "Europe", "Oceania"]
DOG_CONTEXTS = {0.44: ("cabinet", "bed"), 0.71: ("bag", "box"), 1.12: ("bench", "bike"), 1.43: ("boat", "surfboard")}
POOLED = Scoring(worst="domain", select="average", target="average")
OVER_YEARS = Scoring(worst="domain", average="domains", select="average")


def _csv(path: Path, text: list[str], numbers: list[str]) -> pd.DataFrame:
    frame = pd.read_csv(path, usecols=text + numbers, dtype=dict.fromkeys(text, str), keep_default_na=False)
    return frame.assign(**{name: pd.to_numeric(frame[name]) for name in numbers})


def _images(folder: Path, files: Any, labels: Any, domains: Any, split: Any, **more: Any) -> Dataset:
    paths = f"{folder.absolute()}/" + pd.Series(files, dtype=str)
    return assemble(paths.to_frame("image"), "image", labels, domains, split, **more)


def _named(codes: Any, *names: str) -> Array:
    return np.array(names)[np.asarray(codes, dtype=int)]


def waterbirds(path: Path, **_: Any) -> Dataset:
    rows = _csv(path, ["img_filename"], ["y", "split", "place"])
    birds, places = _named(rows.y, "landbird", "waterbird"), _named(rows.place, "land", "water")
    return _images(path.parent, rows.img_filename, birds, places, rows.split, scoring=Scoring(average="train_weighted"))


def celeba(path: Path, **_: Any) -> Dataset:
    parts_file = path.with_stem("list_eval_partition")
    if path.suffix == ".txt":  # its header has no name for the first column, which so becomes the index
        rows = pd.read_csv(path, sep=r"\s+", skiprows=1)
        parts = pd.read_csv(parts_file, sep=r"\s+", names=["image_id", "partition"], index_col="image_id")
    else:
        rows, parts = (pd.read_csv(file, index_col="image_id") for file in (path, parts_file))
    folder = path.with_name("img_align_celeba")
    if (folder / folder.name).is_dir():  # Kaggle's archive nests it
        folder /= folder.name
    hair, sex = _named(rows.Blond_Hair == 1, "not blond", "blond"), _named(rows.Male == 1, "female", "male")
    return _images(folder, rows.index, hair, sex, parts.partition.loc[rows.index])


def civilcomments(path: Path, **_: Any) -> Dataset:
    rows = _csv(path, ["comment_text", "split"], ["toxicity", *IDENTITIES])
    split = rows.split.map({"train": TRAIN, "val": VAL, "test": TEST}).fillna(UNUSED)
    sets, labels = rows[IDENTITIES] >= 0.5, _named(rows.toxicity >= 0.5, "not toxic", "toxic")
    domains = rarest_set(sets, (split == TRAIN).to_numpy())
    return assemble(rows[["comment_text"]], "text", labels, domains, split, sets=sets, scoring=Scoring())


def camelyon17(path: Path, **_: Any) -> Dataset:
    rows = _csv(path, ["patient", "node", "x_coord", "y_coord"], ["tumor", "center", "split"])
    slide = "patient_" + rows.patient + "_node_" + rows.node
    files = "patches/" + slide + "/patch_" + slide + "_x_" + rows.x_coord + "_y_" + rows.y_coord + ".png"
    split = np.select([rows.center == 1, rows.center == 2, rows.split == 0], [VAL, TEST, TRAIN], ID)
    return _images(path.parent, files, rows.tumor, rows.center, split, scoring=POOLED)


def fmow(path: Path, **_: Any) -> Dataset:
    rows = _csv(path, ["split", "category", "timestamp", "country_code"], [])
    countries = _csv(path.with_name("country_code_mapping.csv"), ["alpha-3", "region"], [])
    region = rows.country_code.map(dict(zip(countries["alpha-3"], countries.region, strict=True)))
    region = region.where(region.isin(REGIONS), "Other")
    year = rows.timestamp.str[:4].astype(int)
    parts = {
        TRAIN: (rows.split == "train") & (year < 2013),
        ID: (rows.split == "test") & (year < 2013),
        VAL: (rows.split == "val") & year.between(2013, 2015),
        TEST: (rows.split == "test") & (year >= 2016),
    }
    split = np.select(list(parts.values()), list(parts), UNUSED)
    files = [f"images/rgb_img_{row}.png" for row in range(len(rows))]
    sets, domains = pd.DataFrame({name: region == name for name in REGIONS}), region + " " + year.astype(str)
    return _images(path.parent, files, rows.category, domains, split, sets=sets, scoring=Scoring(worst="domain"))


def rxrx1(path: Path, **_: Any) -> Dataset:
    rows = _csv(path, ["dataset", "experiment", "plate", "well", "site"], ["sirna_id"])
    files = "images/" + rows.experiment + "/Plate" + rows.plate + "/" + rows.well + "_s" + rows.site + ".png"
    split = np.select([rows.dataset == "val", rows.dataset == "test", rows.site == "1"], [VAL, TEST, TRAIN], ID)
    return _images(path.parent, files, rows.sirna_id, rows.experiment, split, scoring=POOLED)


def amazon(path: Path, **_: Any) -> Dataset:
    codes = _csv(path.parent / "splits/user.csv", [], ["split"]).split
    split = codes.map({0: TRAIN, 1: VAL, 3: TEST, 4: ID}).fillna(UNUSED)
    # Most of the file's ten million reviews are unused, so drop them as they are read.
    chunks = pd.read_csv(
        path, usecols=["reviewerID", "reviewText", "overall"], dtype=str, keep_default_na=False, chunksize=200_000
    )
    rows = pd.concat([chunk[split.loc[chunk.index] != UNUSED] for chunk in chunks])
    stars, scoring = rows.overall.astype(float).astype(int), Scoring(worst="percentile")
    return assemble(rows[["reviewText"]], "text", stars, rows.reviewerID, split[split != UNUSED], scoring=scoring)


def metashift(path: Path, shift: float, data_seed: int) -> Dataset:
    if shift not in DOG_CONTEXTS:
        raise Refusal(f"metashift has the distances {', '.join(map(str, DOG_CONTEXTS))}, not --shift {shift}")
    folders = [("train", "cat", "sofa"), ("train", "cat", "bed"), *(("train", "dog", c) for c in DOG_CONTEXTS[shift])]
    found = []
    for part, animal, context in [*folders, ("test", "cat", "shelf"), ("test", "dog", "shelf")]:
        folder = f"{part}/{animal}/{animal}({context})"
        names = sorted(file.name for file in (path / folder).iterdir() if file.suffix == ".jpg" and file.name[0] != ".")
        found += [(f"{folder}/{name}", name, animal, context, part) for name in names]
    rows = pd.DataFrame(found, columns=["file", "photo", "animal", "context", "part"])
    # One photo can sit in two contexts; both copies go to the same side of the validation split.
    photos = rows.photo[rows.part == "train"].unique()
    held = np.random.default_rng(data_seed).permutation(np.asarray(photos))[: len(photos) // 10]
    split = np.select([rows.part == "test", rows.photo.isin(held)], [TEST, VAL], TRAIN)
    return _images(path, rows.file, rows.animal, rows.context, split, scoring=Scoring())


def _idx(path: Path) -> Array:
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)


def coloured(images: Array, digits: Array, split: Array, label_noise: float, flips: list[float], seed: int) -> Dataset:
    """Digits 0-4 against 5-9, drawn red for class 0 and green for class 1 but for each split's share of `flips`."""
    rng = np.random.default_rng(seed)
    y = (digits >= 5) ^ (rng.random(len(digits)) < label_noise)
    green = y ^ (rng.random(len(digits)) < np.array(flips)[split])
    pixels = np.zeros((len(images), 3, *images.shape[1:]), np.uint8)
    pixels[np.arange(len(images)), green.astype(int)] = images
    ideal = (digits >= 5).astype(int) if label_noise else None
    return assemble(pixels, "pixels", _named(y, "0-4", "5-9"), _named(green, "red", "green"), split, ideal=ideal)


def cmnist(path: Path, data_seed: int, **_: Any) -> Dataset:
    images, digits = _idx(path), _idx(path.with_name(path.name.replace("images-idx3", "labels-idx1")))
    split = np.searchsorted([len(digits) // 2, len(digits) * 2 // 3], np.arange(len(digits)), "right")
    return coloured(images, digits, split, label_noise=0.25, flips=[0.2, 0.5, 0.9], seed=data_seed)


def _wild_time(path: Path, fields: tuple[str, str], last_training_year: int) -> tuple[Array, Array, Array, Array]:
    """Inputs, labels, years and splits of Wild-Time's fixed split, from its pickle or the HDF5 copy."""
    years = _hdf5_years(path, fields) if path.suffix == ".hdf5" else load_pickle(path)
    pieces = []
    for year, parts in sorted(years.items()):
        # Part 2 is the whole year: it overlaps parts 0 and 1.
        for part, split in [(0, TRAIN), (1, VAL)] if year <= last_training_year else [(2, TEST)]:
            inputs, labels = (parts[part][field] for field in fields)
            inputs = np.asarray(inputs, np.float32 if fields[0] == "images" else object)
            if len(labels):
                pieces.append((inputs, np.asarray(labels), np.full(len(labels), year), np.full(len(labels), split)))
    inputs, labels, domains, splits = (np.concatenate(column) for column in zip(*pieces, strict=True))
    return inputs, labels, domains, splits


def _hdf5_years(path: Path, fields: tuple[str, str]) -> dict[int, Any]:
    import h5py

    def read(part: Any) -> list[Array]:
        return [part["images"][:] if "images" in part else part["text"].asstr()[:], part["labels"][:]]

    years = {}
    with h5py.File(path) as file:
        for year, group in file.items():
            parts = [read(group["train"]), read(group["test"])]
            parts.append([np.concatenate(pair) for pair in zip(*parts, strict=True)])
            years[int(year)] = [dict(zip(fields, part, strict=True)) for part in parts]
    return years


def yearbook(path: Path, **_: Any) -> Dataset:
    images, labels, years, split = _wild_time(path, ("images", "labels"), 1970)
    pixels = np.ascontiguousarray(images.reshape(len(images), 32, 32, -1).transpose(0, 3, 1, 2))
    return assemble(pixels, "pixels", labels, years, split, scoring=OVER_YEARS)


def _years_split(early: Array, strata: Array, validation: float, data_seed: int) -> Array:
    split = np.full(len(early), TEST)
    split[early] = random_split(strata[early], {VAL: validation}, data_seed)
    return split


def _texts_by_year(path: Path, field: str, last_training_year: int, data_seed: int) -> Dataset:
    if path.suffix in (".pkl", ".hdf5"):
        texts, labels, years, split = _wild_time(path, (field, "category"), last_training_year)
    else:
        rows = read_table(path, ["year", "category", field], verbatim=["category", field])
        texts, labels = rows[field].array, as_text(rows.category)
        years = as_numbers(rows.year)[0].astype(int).to_numpy()
        split = _years_split(years <= last_training_year, years, 0.1, data_seed)
    return assemble(pd.DataFrame({field: texts}, dtype=str), "text", labels, years, split, scoring=OVER_YEARS)


def arxiv(path: Path, data_seed: int, **_: Any) -> Dataset:
    return _texts_by_year(path, "title", 2016, data_seed)


def huffpost(path: Path, data_seed: int, **_: Any) -> Dataset:
    return _texts_by_year(path, "headline", 2015, data_seed)


def mimic(path: Path, data_seed: int, **_: Any) -> Dataset:
    if path.suffix == ".pkl":
        stays, labels, years, split = _wild_time(path, ("code", "labels"), 2013)  # years name 3-year bins
        codes = [" ".join(f"{kind}:{code}" for code, kind in zip(*stay, strict=True)) for stay in stays]
    else:
        built = mimic_stays(path)
        codes, labels, years = built.codes.tolist(), built.readmitted.to_numpy(), built.period.to_numpy()
        split = _years_split(years <= 2011, 2 * years + labels, 0.2, data_seed)
    scoring = Scoring(metric="auroc", worst="domain", average="domains", select="average")
    return assemble(pd.DataFrame({"codes": codes}), "codes", labels.astype(int), years, split, scoring=scoring)


def mimic_stays(diagnoses: Path) -> pd.DataFrame:
    """Wild-Time's stays from the MIMIC-IV tables, but with each patient's admissions in order of date."""

    def table(name: str, text: list[str], numbers: list[str]) -> pd.DataFrame:
        beside = diagnoses.with_name(diagnoses.name.replace("diagnoses_icd", name))
        in_core = diagnoses.parent.with_name("core") / beside.name  # where MIMIC-IV v1.0 keeps two of the tables
        return _csv(in_core if in_core.exists() else beside, text, numbers)

    def codes(name: str, kind: str) -> pd.Series:
        rows = table(name, ["icd_code", "icd_version"], ["hadm_id", "seq_num"]).sort_values("seq_num", kind="stable")
        code = rows.icd_code.str.strip()
        long = (kind == "dx") & (rows.icd_version == "9") & code.str.startswith("E")
        tokens = f"{kind}:ICD" + rows.icd_version + "_" + code.str[:4].where(long, code.str[:3])
        return tokens.astype(object).groupby(rows.hadm_id).agg(" ".join)

    patients = table("patients", ["anchor_year_group"], ["subject_id", "anchor_age", "anchor_year"])
    stays = table("admissions", ["admittime"], ["subject_id", "hadm_id"]).merge(patients, on="subject_id")
    stays = stays.assign(admitted=pd.to_datetime(stays.admittime)).sort_values(["subject_id", "admitted"])
    # Before any filter: a return to hospital counts even if that later stay is not itself an example.
    stays["readmitted"] = (stays.groupby("subject_id").admitted.shift(-1) - stays.admitted).dt.days <= 15
    offset = stays.admitted.dt.year - stays.anchor_year
    year = offset + stays.anchor_year_group.str[:4].astype(int)
    stays["period"] = 2008 + (year.clip(lower=2008) - 2008) // 3 * 3
    stays["codes"] = stays.hadm_id.map(codes("diagnoses_icd", "dx") + " " + codes("procedures_icd", "tr"))
    return stays[stays.codes.notna() & (offset + stays.anchor_age).between(18, 89) & (year < 2020)]
