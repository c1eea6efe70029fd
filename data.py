"""Every named dataset, each reader beside its defaults, and `load`, which also takes users' data.

A reader returns `assemble(inputs, kind, labels, domains, split)`. It is given the user's Source,
and before that, if it has Files, the path of its main file.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common.dataset import OVER_DOMAINS, Dataset, Scoring, assemble, keep_fraction, rarest_set
from common.errors import Refusal, unknown
from common.files import keep_digests_in
from common.options import Defaults, MethodDefaults, Source, Training, flag, given
from common.splits import ID, TEST, TRAIN, UNUSED, VAL, random_split
from inputs import formats, own_data
from inputs.cells import as_numbers, as_text
from inputs.downloads import Files, drive_url, wilds_urls
from inputs.table_files import read_table
from methods import Array

Reader = Callable[..., Dataset]
SMALLEST_MEASURABLE = 10  # rows of a group in a split of a user's data


@dataclass(frozen=True)
class Entry:
    read: Reader
    files: Files | None = None  # None for embedded data
    training: Training = Training()
    paper: Training = Training()
    methods: MethodDefaults = MethodDefaults()
    shift: float | None = None  # the usual degree of shift, if it can be set
    fraction: float = 1.0


DATASETS: dict[str, Entry] = {}


def dataset(files: Files | None = None, **defaults: Any) -> Callable[[Reader], Reader]:
    """Makes a reader a --dataset. The keywords are fields of Entry."""

    def register(read: Reader) -> Reader:
        DATASETS[read.__name__] = Entry(read, files, **defaults)
        return read

    return register


def load(source: Source) -> Dataset:
    """A named dataset, or a user's file, DataFrame or arrays."""
    keep_digests_in(source.cache_dir / "digests")
    name = source.dataset if isinstance(source.dataset, str | Path) else None
    entry = DATASETS.get(name) if isinstance(name, str) else None
    if name is not None and not entry and not Path(name).exists():
        nearby = map(str, Path(name).parent.glob("*.*"))
        raise unknown("dataset or file", str(name), [*DATASETS, *nearby])
    usual = entry or Entry(own_data.read)
    if source.shift is not None and usual.shift is None:
        raise Refusal("this data has no degree of shift; --shift is for gaussian and metashift")
    source = replace(source, shift=usual.shift if source.shift is None else source.shift)

    data = _read_named(str(name), entry, source) if entry else own_data.read(source)
    fraction = source.fraction or usual.fraction
    if fraction < 1:
        data = keep_fraction(data, fraction, source.data_seed)
    own = data.scoring
    if not entry:
        no_domains = len(data.domains) == 1 and data.sets is None
        own = replace(own, min_group=SMALLEST_MEASURABLE, by_class=no_domains)
    scoring = own.changed(source.scoring)
    shaped_by = {"shift": source.shift, "data_seed": source.data_seed, "fraction": fraction}
    return replace(
        data,
        scoring=scoring,
        own_scoring=scoring == own,
        defaults=Defaults(usual.training, usual.paper, usual.methods),
        options=shaped_by | data.options,
    )


def _read_named(name: str, entry: Entry, source: Source) -> Dataset:
    for option in given(source.columns):
        raise Refusal(f"{flag(option)} is for your own data; {name} has its labels and splits")
    if not entry.files:
        data = entry.read(source)
        return replace(data, name=name, source="embedded, made by data.py", origin="embedded")
    embedded = [other for other, one in DATASETS.items() if not one.files]
    return entry.files.read(name, lambda path: entry.read(path, source), source, embedded)


def folds(source: Source) -> list[Source]:
    """The source itself, or with `--test-domains each` one for each domain."""
    keep_digests_in(source.cache_dir / "digests")
    return own_data.folds(source)


def ready(source: Source) -> list[str]:
    """The datasets that can run now with no download."""
    return [name for name, one in DATASETS.items() if not one.files or one.files.at_hand(source)]


# --- Embedded: small, and needing no download ----------------------------------------------------


def _rows_of(counts: list[Any]) -> Array:
    """The split, class and domain of every row, from counts indexed by those three."""
    table = np.array(counts)
    return np.repeat(np.indices(table.shape).reshape(3, -1), table.ravel(), axis=1)


@dataset(shift=4.0)
def gaussian(source: Source) -> Dataset:
    """LISA's section 5 model: unit Gaussians, one class gap everywhere, domains `shift` apart."""
    dimensions, class_gap = 64, 2.4
    # The domains A and B have Waterbirds' counts. A third occurs only in the test split.
    training = [[3498, 184, 0], [56, 1057, 0]]
    validation = [[467, 466, 0], [133, 133, 0]]
    test = [[2255, 2255, 642], [642, 642, 642]]
    split, y, domain = _rows_of([training, validation, test])
    rng = np.random.default_rng(source.data_seed)
    x = rng.standard_normal((len(y), dimensions))
    x[:, 0] += class_gap * y
    x[:, 1:3] += np.array([[0, 0], [1, 0], [0.5, 0.5]])[domain] * (source.shift or 0)
    rotation = np.linalg.qr(rng.standard_normal((dimensions, dimensions)))[0]
    x = (x @ rotation).astype(np.float32)  # so that no single column is the signal
    return assemble(x, "vectors", y, _named(domain, "A", "B", "unseen"), split)


@dataset(training=Training(model="linear"))
def cdigits(source: Source) -> Dataset:
    """scikit-learn's digits. Colour matches the class in 95% of training rows and half the rest."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng([source.data_seed, 3]).permutation(len(digits.target))
    split = np.searchsorted([1000, 1300], np.arange(len(order)), "right")
    images, targets = digits.images[order], digits.target[order]
    return _coloured(images, targets, split, 0, [0.05, 0.5, 0.5], source.data_seed)


def _drifting(first: list[float], last: list[float], data_seed: int) -> Dataset:
    """Three overlapping Gaussian classes whose shares drift over seven periods."""
    counts = np.rint(2000 * np.linspace(first, last, 7)).astype(int).T
    role = np.array([TRAIN] * 4 + [VAL] + [TEST] * 2)
    split, y, period = _rows_of([counts * (role == part) for part in (TRAIN, VAL, TEST)])
    x = np.random.default_rng(data_seed).standard_normal((len(y), 16), np.float32)
    x[np.arange(len(y)), y] += 1.2
    return assemble(x, "vectors", y, period + 1, split)


@dataset(methods=MethodDefaults("diff_class"))
def toward_uniform(source: Source) -> Dataset:
    return _drifting([0.88, 0.09, 0.03], [0.34, 0.33, 0.33], source.data_seed)


@dataset(methods=MethodDefaults("diff_class"))
def away_from_uniform(source: Source) -> Dataset:
    return _drifting([0.5, 0.3, 0.2], [0.88, 0.09, 0.03], source.data_seed)


# --- Subpopulation shift: groups that are rare in training count equally in testing ---------------

MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist/"
STANFORD = "https://nlp.stanford.edu/data/dro/"
WILDS = "https://wilds.stanford.edu"
IDENTITIES = "male female LGBTQ christian muslim other_religions black white".split()


def _paper(
    model: str, optimizer: str, lr: float, decay: float, batch: int, mix: str, **more: Any
) -> Training:
    """A row of LISA's tables 9 and 14, or of Wild-Time's settings."""
    return Training(
        model=model,
        optimizer=optimizer,
        learning_rate=lr,
        weight_decay=decay,
        batch_size=batch,
        usual_mix=mix,
        averaging=False,
        **more,
    )


def _named(codes: Any, *names: str) -> Array:
    return np.array(names)[np.asarray(codes, dtype=int)]


def _images(
    folder: Path, files: Any, labels: Any, domains: Any, split: Any, **more: Any
) -> Dataset:
    paths = f"{folder.absolute()}/" + pd.Series(files, dtype=str)
    return assemble(paths.to_frame("image"), "image", labels, domains, split, **more)


def _coloured(
    images: Array, digits: Array, split: Array, label_noise: float, flips: list[float], seed: int
) -> Dataset:
    """Digits 0-4 in red against 5-9 in green, but for each split's share of `flips`."""
    rng = np.random.default_rng(seed)
    y = (digits >= 5) ^ (rng.random(len(digits)) < label_noise)
    green = y ^ (rng.random(len(digits)) < np.array(flips)[split])
    pixels = np.zeros((len(images), 3, *images.shape[1:]), np.uint8)
    pixels[np.arange(len(images)), green.astype(int)] = images
    ideal = (digits >= 5).astype(int) if label_noise else None
    labels, colours = _named(y, "0-4", "5-9"), _named(green, "red", "green")
    return assemble(pixels, "pixels", labels, colours, split, ideal=ideal)


@dataset(
    Files(
        [
            f"{folder}train-images-idx3-ubyte{end}"
            for folder in ("mnist/", "cmnist/", "MNIST/raw/", "")
            for end in (".gz", "")
        ],
        {
            name: MNIST + name
            for name in ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
        },
        rows=60_000,
    ),
    training=Training(model="cnn", augment="shift", learning_rate=2e-3),
    paper=_paper("resnet50", "sgd", 1e-3, 1e-4, 16, "mixup", epochs=300),
)
def cmnist(path: Path, source: Source) -> Dataset:
    images = formats.idx(path)
    digits = formats.idx(path.with_name(path.name.replace("images-idx3", "labels-idx1")))
    rows = len(digits)
    split = np.searchsorted([rows // 2, rows * 2 // 3], np.arange(rows), "right")
    return _coloured(images, digits, split, 0.25, [0.2, 0.5, 0.9], source.data_seed)


@dataset(
    Files(
        ["waterbird*/metadata.csv", "waterbird*/*/metadata.csv", "waterbird*/metadata.csv.gz"],
        {"waterbirds.tar.gz": STANFORD + "waterbird_complete95_forest2water2.tar.gz"},
        rows=11_788,
    ),
    training=Training(crop="centre"),
    paper=_paper("resnet50", "sgd", 1e-3, 1e-4, 16, "mixup", epochs=300),
)
def waterbirds(path: Path, _: Source) -> Dataset:
    rows = formats.csv(path, ["img_filename"], ["y", "split", "place"])
    birds, places = _named(rows.y, "landbird", "waterbird"), _named(rows.place, "land", "water")
    scoring = Scoring(average="train_weighted")
    return _images(path.parent, rows.img_filename, birds, places, rows.split, scoring=scoring)


@dataset(
    Files(
        [
            f"celeb[aA]*/{folder}list_attr_celeba.{ending}"
            for folder in ("", "data/")  # the second is group_DRO's layout
            for ending in ("csv", "txt")
        ],
        home="https://www.kaggle.com/datasets/jessicali9530/celeba-dataset",
        rows=202_599,
    ),
    training=Training(crop="square"),
    paper=_paper("resnet50", "sgd", 1e-4, 1e-4, 16, "cutmix", epochs=50),
)
def celeba(path: Path, _: Source) -> Dataset:
    rows, partition = formats.celeba_tables(path)
    folder = path.with_name("img_align_celeba")
    if (folder / folder.name).is_dir():  # Kaggle's archive nests it
        folder /= folder.name
    hair = _named(rows.Blond_Hair == 1, "not blond", "blond")
    return _images(folder, rows.index, hair, _named(rows.Male == 1, "female", "male"), partition)


@dataset(
    Files(
        ["civilcomments*/all_data_with_identities.csv"],
        wilds_urls("civilcomments_v1.0", "main"),
        rows=448_000,
    ),
    training=Training(encoder="bert-tiny"),
    paper=_paper("bert", "adam", 1e-5, 0, 8, "manifold", epochs=3, encoder="distilbert"),
    methods=MethodDefaults(p_sel=1.0, penalties={"coral": 10, "fish": 0.05}),
)
def civilcomments(path: Path, _: Source) -> Dataset:
    rows = formats.csv(path, ["comment_text", "split"], ["toxicity", *IDENTITIES])
    split = rows.split.map({"train": TRAIN, "val": VAL, "test": TEST}).fillna(UNUSED)
    sets, labels = rows[IDENTITIES] >= 0.5, _named(rows.toxicity >= 0.5, "not toxic", "toxic")
    domains = rarest_set(sets, (split == TRAIN).to_numpy())
    texts = rows[["comment_text"]]
    return assemble(texts, "text", labels, domains, split, sets=sets, scoring=Scoring())


# --- Domain shift: the test domains are new ------------------------------------------------------

POOLED = Scoring(worst="domain", select="average", target="average")
WILDS_METHODS = MethodDefaults("same_class", 1.0, {"coral": 0.1, "fish": 0.01})
REGIONS = ["Africa", "Americas", "Asia", "Europe", "Oceania"]
DOG_CONTEXTS = {
    0.44: ("cabinet", "bed"),
    0.71: ("bag", "box"),
    1.12: ("bench", "bike"),
    1.43: ("boat", "surfboard"),
}


@dataset(
    Files(
        ["camelyon17*/metadata.csv"],
        wilds_urls("camelyon17_v1.0", "2ed40cf44d4e63de0e89f756e5ef95108127c1df"),
        rows=455_954,
    ),
    training=Training(encoder="densenet121"),
    paper=_paper("densenet121", "sgd", 1e-4, 0, 32, "cutmix", epochs=2),
    methods=WILDS_METHODS,
)
def camelyon17(path: Path, _: Source) -> Dataset:
    rows = formats.csv(
        path, ["patient", "node", "x_coord", "y_coord"], ["tumor", "center", "split"]
    )
    slide = "patient_" + rows.patient + "_node_" + rows.node
    place = "_x_" + rows.x_coord + "_y_" + rows.y_coord
    files = "patches/" + slide + "/patch_" + slide + place + ".png"
    split = np.select([rows.center == 1, rows.center == 2, rows.split == 0], [VAL, TEST, TRAIN], ID)
    return _images(path.parent, files, rows.tumor, rows.center, split, scoring=POOLED)


@dataset(
    Files(
        ["fmow*/rgb_metadata.csv"],
        wilds_urls("fmow_v1.1", "401e7c233898df2005ad4c680720407912f30854"),
        rows=130_213,
    ),
    training=Training(encoder="densenet121"),
    paper=_paper("densenet121", "adam", 1e-4, 0, 32, "cutmix", epochs=5),
    methods=WILDS_METHODS,
)
def fmow(path: Path, _: Source) -> Dataset:
    rows = formats.csv(path, ["split", "category", "timestamp", "country_code"])
    countries = formats.csv(path.with_name("country_code_mapping.csv"), ["alpha-3", "region"])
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
    sets = pd.DataFrame({name: region == name for name in REGIONS})
    domains, scoring = region + " " + year.astype(str), Scoring(worst="domain")
    return _images(path.parent, files, rows.category, domains, split, sets=sets, scoring=scoring)


@dataset(
    Files(["rxrx1*/metadata.csv"], home=WILDS, rows=125_510),
    training=Training(image_size=256, normalise="per_image"),
    paper=_paper("resnet50", "adam", 1e-3, 1e-5, 72, "cutmix", epochs=90)
    | Training(schedule="cosine", augment="turn"),
    methods=WILDS_METHODS,
)
def rxrx1(path: Path, _: Source) -> Dataset:
    rows = formats.csv(path, ["dataset", "experiment", "plate", "well", "site"], ["sirna_id"])
    plate = "images/" + rows.experiment + "/Plate" + rows.plate
    files = plate + "/" + rows.well + "_s" + rows.site + ".png"
    parts = {VAL: rows.dataset == "val", TEST: rows.dataset == "test", TRAIN: rows.site == "1"}
    split = np.select(list(parts.values()), list(parts), ID)
    return _images(path.parent, files, rows.sirna_id, rows.experiment, split, scoring=POOLED)


@dataset(
    Files(["amazon*/reviews.csv"], home=WILDS, test_rows=100_050),
    training=Training(encoder="distilbert", max_tokens=512),
    paper=_paper("bert", "adam", 2e-6, 0, 8, "manifold", epochs=3),
    methods=MethodDefaults("same_class", 1.0, {"coral": 1, "fish": 0.01}),
)
def amazon(path: Path, _: Source) -> Dataset:
    codes = formats.csv(path.parent / "splits/user.csv", [], ["split"]).split
    split = codes.map({0: TRAIN, 1: VAL, 3: TEST, 4: ID}).fillna(UNUSED)
    used = split != UNUSED
    # Most of the file's ten million reviews are unused, so drop them as they are read.
    columns = ["reviewerID", "reviewText", "overall"]
    chunks = pd.read_csv(path, usecols=columns, dtype=str, keep_default_na=False, chunksize=200_000)
    rows = pd.concat([chunk[used.loc[chunk.index]] for chunk in chunks])
    texts, stars = rows[["reviewText"]], rows.overall.astype(float).astype(int)
    scoring = Scoring(worst="percentile")
    return assemble(texts, "text", stars, rows.reviewerID, split[used], scoring=scoring)


@dataset(
    Files(
        ["MetaDatasetCatDog", "metashift/MetaDatasetCatDog", "metashift/*/MetaDatasetCatDog"],
        {"metashift.zip": drive_url("1Fr2HxUOL3_QUDHU5B3MMH7dgFu_u_gJ_")},
        test_rows=541,
    ),
    training=Training(crop="centre"),
    paper=_paper("resnet50", "sgd", 1e-3, 1e-4, 16, "cutmix", epochs=100),
    methods=MethodDefaults("same_class", 1.0),
    shift=1.12,
)
def metashift(path: Path, source: Source) -> Dataset:
    if source.shift not in DOG_CONTEXTS:
        distances = ", ".join(map(str, DOG_CONTEXTS))
        raise Refusal(f"metashift has the distances {distances}, not --shift {source.shift}")
    folders = [("train", "cat", context) for context in ("sofa", "bed")]
    folders += [("train", "dog", context) for context in DOG_CONTEXTS[source.shift]]
    folders += [("test", animal, "shelf") for animal in ("cat", "dog")]
    found = []
    for part, animal, context in folders:
        folder = f"{part}/{animal}/{animal}({context})"
        names = sorted(file.name for file in (path / folder).iterdir() if file.suffix == ".jpg")
        found += [(f"{folder}/{n}", n, animal, context, part) for n in names if n[0] != "."]
    rows = pd.DataFrame(found, columns=["file", "photo", "animal", "context", "part"])
    # One photo can sit in two contexts; both copies go to the same side of the validation split.
    photos = np.asarray(rows.photo[rows.part == "train"].unique())
    held = np.random.default_rng(source.data_seed).permutation(photos)[: len(photos) // 10]
    split = np.select([rows.part == "test", rows.photo.isin(held)], [TEST, VAL], TRAIN)
    return _images(path, rows.file, rows.animal, rows.context, split, scoring=Scoring())


# --- Shift over time: Wild-Time's fixed splits, with the year as the domain -----------------------

WILD_TIME_METHODS = MethodDefaults("same_class", 1.0, {"coral": 0.9})


def _wild_time_files(name: str, drive_id: str, rows: int, *tables: str) -> Files:
    patterns = [f"{folder}{name}{end}" for end in (".pkl", ".hdf5") for folder in (f"{name}/", "")]
    urls = {f"{name}.pkl": drive_url(drive_id)}
    # The texts' HDF5 copies lack one row a year, and none has more than 16 years.
    return Files([*patterns, *tables], urls, rows=rows, spare_rows=16)


def _split_by_year(early: Array, strata: Array, validation: float, data_seed: int) -> Array:
    split = np.full(len(early), TEST)
    split[early] = random_split(strata[early], {VAL: validation}, data_seed)
    return split


def _texts_by_year(path: Path, field: str, last_training_year: int, data_seed: int) -> Dataset:
    notes = []
    if path.suffix in (".pkl", ".hdf5"):
        texts, labels, years, split = formats.wild_time(path, field, "category", last_training_year)
    else:
        rows = read_table(path, ["year", "category", field])
        texts, labels = rows[field].array, as_text(rows.category)
        years = as_numbers(rows.year)[0].astype(int).to_numpy()
        split = _split_by_year(years <= last_training_year, years, 0.1, data_seed)
        notes.append("Validation: a random tenth of each training year, not Wild-Time's own tenth")
    inputs = pd.DataFrame({field: texts}, dtype=str)
    return assemble(inputs, "text", labels, years, split, scoring=OVER_DOMAINS, notes=notes)


@dataset(
    _wild_time_files("yearbook", "1mPpxoX2y2oijOvW1ymiHEYd7oMu2vVRb", 37_189),
    paper=_paper("cnn", "adam", 1e-3, 0, 32, "mixup", steps=3000),
    methods=WILD_TIME_METHODS,
)
def yearbook(path: Path, _: Source) -> Dataset:
    images, labels, years, split = formats.wild_time(path, "images", "labels", 1970)
    pixels = np.ascontiguousarray(images.reshape(len(images), 32, 32, -1).transpose(0, 3, 1, 2))
    return assemble(pixels, "pixels", labels, years, split, scoring=OVER_DOMAINS)


@dataset(
    _wild_time_files(
        "arxiv", "1H5xzHHgXl8GOMonkb6ojye-Y2yIp436V", 2_057_952, "arxiv/titles.*", "titles.*"
    ),
    training=Training(encoder="distilbert"),
    paper=_paper("bert", "adamw", 2e-5, 0.01, 64, "manifold", steps=6000),
    methods=replace(WILD_TIME_METHODS, criterion="diff_class"),
    fraction=0.1,
)
def arxiv(path: Path, source: Source) -> Dataset:
    return _texts_by_year(path, "title", 2016, source.data_seed)


@dataset(
    _wild_time_files(
        "huffpost", "1jKqbfPx69EPK_fjgU9RLuExToUg7rwIY", 63_907, "huffpost/wild_time.*"
    ),
    training=Training(encoder="distilbert"),
    paper=_paper("bert", "adamw", 2e-5, 0.01, 32, "manifold", steps=6000),
    methods=WILD_TIME_METHODS,
)
def huffpost(path: Path, source: Source) -> Dataset:
    return _texts_by_year(path, "headline", 2015, source.data_seed)


@dataset(
    Files(
        [
            *(f"{folder}mimic_*readmission*.pkl" for folder in ("mimic*/", "")),
            *(
                f"{folder}diagnoses_icd.csv*"
                for folder in ("mimic*/", "mimic*/hosp/", "mimic*/*/hosp/", "hosp/", "")
            ),
        ],
        home="https://physionet.org/content/mimiciv/1.0/ (needs credentials)",
        rows=270_617,
    ),
    methods=MethodDefaults("diff_class", 1.0, {"irm": 10}),
)
def mimic(path: Path, source: Source) -> Dataset:
    if path.suffix == ".pkl":  # its years name three-year periods
        stays, labels, years, split = formats.wild_time(path, "code", "labels", 2013)
        codes = [" ".join(map("{1}:{0}".format, *stay)) for stay in stays]
    else:
        built = formats.mimic_stays(path)
        codes, labels = built.codes.tolist(), built.readmitted.to_numpy()
        years = built.period.to_numpy()
        split = _split_by_year(years <= 2011, 2 * years + labels, 0.2, source.data_seed)
    inputs, scoring = pd.DataFrame({"codes": codes}), replace(OVER_DOMAINS, metric="auroc")
    return assemble(inputs, "codes", labels.astype(int), years, split, scoring=scoring)
