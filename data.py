"""The table of named datasets, and `load`, which turns a name or a file into a Dataset."""

from __future__ import annotations

import os
import pickle
import zlib
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

import benchmarks
import embedded
import own_data
from cli import Refusal, unknown
from downloads import download
from schema import TEST, Dataset, keep_fraction, override_scoring

TABLE_FLAGS = "label positive domain groups split test_domains keep_together text image codes drop keep categorical".split()


@dataclass(frozen=True)
class Entry:
    load: Callable[..., Dataset]
    files: tuple[str, ...] = ()  # patterns of the main file under --data-dir, best first; none if embedded
    urls: dict[str, str] = field(default_factory=dict)
    home: str = ""  # where to get it by hand
    rows: int = 0  # of the official data, over the splits in use
    test_rows: int = 0  # for data whose other counts are unknown
    defaults: dict[str, Any] = field(default_factory=dict)
    finetune: dict[str, Any] = field(default_factory=dict)  # the papers' full-size settings; they follow its model


def _drive(file_id: str) -> str:
    return f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t"


def _wilds(name: str, folder: str, revision: str) -> dict[str, str]:
    return {f"{folder}.tar.gz": f"https://huggingface.co/datasets/pangwei/wilds-{name}/resolve/{revision}/{folder}.tar.gz"}


def _wild_time(name: str) -> tuple[str, ...]:
    return tuple(f"{folder}{name}{suffix}" for suffix in (".pkl", ".hdf5") for folder in (f"{name}/", ""))


def _paper(model: str, optimizer: str, lr: float, decay: float, batch: int, mix: str, **more: Any) -> dict[str, Any]:
    keys = {"model": model, "optimizer": optimizer, "lr": lr, "weight_decay": decay, "batch_size": batch, "mix": mix}
    return keys | {"averaging": False, "schedule": "constant"} | more


def _penalties(coral: float, fish: float = 0.01) -> dict[str, Any]:
    return {"penalties": {"coral": coral, "fish": fish}}


MNIST, WILDS = "https://ossci-datasets.s3.amazonaws.com/mnist/", "https://wilds.stanford.edu"
SAME_CLASS = {"criterion": "same_class", "p_sel": 1.0}
DISTILBERT = {"encoder": "distilbert"}

DATASETS = {
    "gaussian": Entry(embedded.gaussian, defaults={"shift": 4.0}),
    "cdigits": Entry(embedded.cdigits, defaults={"model": "linear"}),
    "toward_uniform": Entry(embedded.toward_uniform, defaults={"criterion": "diff_class"}),
    "away_from_uniform": Entry(embedded.away_from_uniform, defaults={"criterion": "diff_class"}),
    "cmnist": Entry(
        benchmarks.cmnist,
        tuple(
            f"{folder}train-images-idx3-ubyte{end}" for folder in ("mnist/", "cmnist/", "MNIST/raw/", "") for end in (".gz", "")
        ),
        {name: MNIST + name for name in ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")},
        rows=60_000,
        defaults={"models": {"cnn": {"augment": "shift", "lr": 2e-3}}},
        finetune=_paper("resnet50", "sgd", 1e-3, 1e-4, 16, "mixup", epochs=300),
    ),
    "waterbirds": Entry(
        benchmarks.waterbirds,
        ("waterbird*/metadata.csv", "waterbird*/*/metadata.csv", "waterbird*/metadata.csv.gz"),
        {"waterbirds.tar.gz": "https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz"},
        rows=11_788,
        defaults={"crop": "centre"},
        finetune=_paper("resnet50", "sgd", 1e-3, 1e-4, 16, "mixup", epochs=300),
    ),
    "celeba": Entry(
        benchmarks.celeba,
        ("celeb[aA]*/list_attr_celeba.csv", "celeb[aA]*/list_attr_celeba.txt"),
        home="https://www.kaggle.com/datasets/jessicali9530/celeba-dataset",
        rows=202_599,
        defaults={"crop": "square"},
        finetune=_paper("resnet50", "sgd", 1e-4, 1e-4, 16, "cutmix", epochs=50),
    ),
    "civilcomments": Entry(
        benchmarks.civilcomments,
        ("civilcomments*/all_data_with_identities.csv",),
        _wilds("civilcomments", "civilcomments_v1.0", "main"),
        rows=448_000,
        defaults={"encoder": "bert-tiny", "p_sel": 1.0} | _penalties(coral=10, fish=0.05),
        finetune=_paper("bert", "adam", 1e-5, 0, 8, "manifold", epochs=3, **DISTILBERT),
    ),
    "camelyon17": Entry(
        benchmarks.camelyon17,
        ("camelyon17*/metadata.csv",),
        _wilds("camelyon17", "camelyon17_v1.0", "2ed40cf44d4e63de0e89f756e5ef95108127c1df"),
        rows=455_954,
        defaults=SAME_CLASS | {"encoder": "densenet121"} | _penalties(coral=0.1),
        finetune=_paper("densenet121", "sgd", 1e-4, 0, 32, "cutmix", epochs=2),
    ),
    "fmow": Entry(
        benchmarks.fmow,
        ("fmow*/rgb_metadata.csv",),
        _wilds("fmow", "fmow_v1.1", "401e7c233898df2005ad4c680720407912f30854"),
        rows=130_213,
        defaults=SAME_CLASS | {"encoder": "densenet121"} | _penalties(coral=0.1),
        finetune=_paper("densenet121", "adam", 1e-4, 0, 32, "cutmix", epochs=5),
    ),
    "rxrx1": Entry(
        benchmarks.rxrx1,
        ("rxrx1*/metadata.csv",),
        home=WILDS,
        rows=125_510,
        defaults=SAME_CLASS | {"image_size": 256, "normalise": "per_image"} | _penalties(coral=0.1),
        finetune=_paper("resnet50", "adam", 1e-3, 1e-5, 72, "cutmix", epochs=90, schedule="cosine", augment="turn"),
    ),
    "amazon": Entry(
        benchmarks.amazon,
        ("amazon*/reviews.csv",),
        home=WILDS,
        test_rows=100_050,
        defaults=SAME_CLASS | DISTILBERT | {"max_tokens": 512} | _penalties(coral=1),
        finetune=_paper("bert", "adam", 2e-6, 0, 8, "manifold", epochs=3),
    ),
    "metashift": Entry(
        benchmarks.metashift,
        ("MetaDatasetCatDog", "metashift/MetaDatasetCatDog", "metashift/*/MetaDatasetCatDog"),
        {"metashift.zip": _drive("1Fr2HxUOL3_QUDHU5B3MMH7dgFu_u_gJ_")},
        test_rows=541,
        defaults=SAME_CLASS | {"shift": 1.12, "crop": "centre"},
        finetune=_paper("resnet50", "sgd", 1e-3, 1e-4, 16, "cutmix", epochs=100),
    ),
    "yearbook": Entry(
        benchmarks.yearbook,
        _wild_time("yearbook"),
        {"yearbook.pkl": _drive("1mPpxoX2y2oijOvW1ymiHEYd7oMu2vVRb")},
        rows=37_189,
        defaults=SAME_CLASS | {"penalties": {"coral": 0.9}},
        finetune=_paper("cnn", "adam", 1e-3, 0, 32, "mixup", steps=3000),
    ),
    "arxiv": Entry(
        benchmarks.arxiv,
        (*_wild_time("arxiv"), "arxiv/titles.*", "titles.*"),
        {"arxiv.pkl": _drive("1H5xzHHgXl8GOMonkb6ojye-Y2yIp436V")},
        rows=2_057_952,
        defaults=DISTILBERT | {"criterion": "diff_class", "p_sel": 1.0, "fraction": 0.1, "penalties": {"coral": 0.9}},
        finetune=_paper("bert", "adamw", 2e-5, 0.01, 64, "manifold", steps=6000),
    ),
    "huffpost": Entry(
        benchmarks.huffpost,
        _wild_time("huffpost"),
        {"huffpost.pkl": _drive("1jKqbfPx69EPK_fjgU9RLuExToUg7rwIY")},
        rows=63_907,
        defaults=SAME_CLASS | DISTILBERT | {"penalties": {"coral": 0.9}},
        finetune=_paper("bert", "adamw", 2e-5, 0.01, 32, "manifold", steps=6000),
    ),
    "mimic": Entry(
        benchmarks.mimic,
        tuple(f"{folder}mimic_*readmission*.pkl" for folder in ("mimic*/", ""))
        + tuple(f"{folder}diagnoses_icd.csv*" for folder in ("mimic*/", "mimic*/hosp/", "mimic*/*/hosp/", "hosp/", "")),
        home="https://physionet.org/content/mimiciv/1.0/ (needs credentials)",
        rows=270_617,
        defaults={"criterion": "diff_class", "p_sel": 1.0, "penalties": {"irm": 10}},
    ),
}
EMBEDDED = [name for name, entry in DATASETS.items() if not entry.files]
USER_FILE = Entry(own_data.from_table)


def entry_of(dataset: Dataset) -> Entry:
    return USER_FILE if dataset.origin == "user" else DATASETS[dataset.name]


def find(entry: Entry, *folders: Path) -> Path | None:
    return next((path for folder in folders for pattern in entry.files for path in sorted(folder.glob(pattern))), None)


def on_disk(args: Namespace) -> list[str]:
    """The datasets that can run now with no download."""

    def complete(entry: Entry) -> bool:
        path = find(entry, args.data_dir, args.cache_dir / "data")
        lists_images = path is not None and "metadata" in path.name
        return path is not None and (not lists_images or any(item.is_dir() for item in path.parent.iterdir()))

    return [name for name, entry in DATASETS.items() if not entry.files or complete(entry)]


def load(name: str, args: Namespace, shift: float | None = None) -> Dataset:
    entry = DATASETS.get(name, USER_FILE)
    path = Path(name)
    if entry is USER_FILE and not path.is_file():
        raise unknown("dataset or file", name, [*DATASETS, *map(str, path.parent.glob("*.*"))])
    is_table = entry is USER_FILE and path.suffix.lower() != ".npz"
    options = {flag: getattr(args, flag) for flag in TABLE_FLAGS if getattr(args, flag)}
    if options and not is_table:
        raise Refusal(f"--{next(iter(options)).replace('_', '-')} is for tables; {name} has its own labels and splits")
    if shift is not None and "shift" not in entry.defaults:
        raise Refusal(f"{name} has no degree of shift to set; --shift is for gaussian and metashift")
    shift = entry.defaults.get("shift") if shift is None else shift

    if entry is USER_FILE:
        dataset = own_data.from_table(path, args) if is_table else own_data.from_npz(path)
        dataset.source, name = name, args.name or path.name.lstrip(".").split(".")[0]
    elif entry.files:
        dataset = _benchmark(name, args, shift)
    else:
        dataset = entry.load(shift=shift, data_seed=args.data_seed)
        dataset.source, dataset.origin = "embedded, made by embedded.py", "embedded"
    fraction = args.fraction or entry.defaults.get("fraction", 1.0)
    if fraction < 1:
        dataset = keep_fraction(dataset, fraction, args.data_seed)
    changes = {flag: getattr(args, flag) for flag in ("metric", "worst", "average", "select", "target")}
    scoring = override_scoring(dataset, changes)
    dataset.scoring, dataset.own_scoring = scoring, scoring == dataset.scoring
    dataset.name, dataset.options = name, {"shift": shift, "data_seed": args.data_seed, "fraction": fraction}
    return dataset


def _benchmark(name: str, args: Namespace, shift: float | None) -> Dataset:
    entry = DATASETS[name]

    def read(path: Path | None) -> Dataset:
        if path is None:
            raise Refusal(f"there is no {entry.files[0]} in what was downloaded")
        try:
            dataset = entry.load(path, shift=shift, data_seed=args.data_seed)
        except (OSError, EOFError, LookupError, ValueError, TypeError, AttributeError, pickle.PickleError, zlib.error) as error:
            raise Refusal(f"{path} is not in {name}'s published form: {error}") from error
        test = dataset.rows(TEST)
        found, official = (len(dataset.y), entry.rows) if entry.rows else (test.stop - test.start, entry.test_rows)
        dataset.source = str(path)
        dataset.origin = "official" if abs(found - official) <= official // 10_000 else "unofficial"
        return dataset

    folders = args.data_dir, args.cache_dir / "data"
    if find(entry, *folders) is None:
        read_only = args.data_dir.exists() and not os.access(args.data_dir, os.W_OK)
        try:
            if not entry.urls:
                raise Refusal("it has no open download")
            folder = folders[read_only] / name
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_name(f".{name}.lock")):
                if find(entry, *folders) is None:  # another job may have fetched it meanwhile
                    download(entry.urls, folder, lambda scratch: read(find(entry, scratch)))
        except (Refusal, OSError) as error:
            wanted = " and ".join(f"{file} from {url}" for file, url in entry.urls.items()) or f"it from {entry.home}"
            raise Refusal(
                f"{name} is not in {args.data_dir}, and could not be fetched ({error}). Get {wanted} and put it in "
                f"{args.data_dir / name}, unpacked if it is an archive. These need no download: {', '.join(EMBEDDED)}"
            ) from error
    return read(find(entry, *folders))
