"""The file formats in which the benchmarks are published."""

from __future__ import annotations

import gzip
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common.splits import TEST, TRAIN, VAL
from methods import Array

PICKLE_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


def csv(path: Path, text: Sequence[str], numbers: Sequence[str] = ()) -> pd.DataFrame:
    """These columns only. No text, not even NA, counts as missing."""
    types = dict.fromkeys(text, str)
    frame = pd.read_csv(path, usecols=[*text, *numbers], dtype=types, keep_default_na=False)
    return frame.assign(**{name: pd.to_numeric(frame[name]) for name in numbers})


def idx(path: Path) -> Array:
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)


def celeba_tables(path: Path) -> tuple[pd.DataFrame, pd.Series]:
    """The attributes and the split, both indexed by file name."""
    parts_file = path.with_stem("list_eval_partition")
    if path.suffix == ".txt":  # its header lacks the first column, which so becomes the index
        rows = pd.read_csv(path, sep=r"\s+", skiprows=1)
        parts = pd.read_csv(parts_file, sep=r"\s+", names=["image_id", "partition"], index_col=0)
    else:
        rows, parts = (pd.read_csv(file, index_col="image_id") for file in (path, parts_file))
    return rows, parts.partition.loc[rows.index]


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("data.utils", "Mode"):  # early Wild-Time files key their parts by it
            return int
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in PICKLE_ALLOWED:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}, and only numpy arrays are allowed"
            )
        return super().find_class(module, name)


def load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArraysOnly(file).load()


def wild_time(
    path: Path, input_field: str, label_field: str, last_training_year: int
) -> tuple[Array, Array, Array, Array]:
    """Inputs, labels, years and splits of Wild-Time's fixed split, from its pickle or HDF5."""
    fields = input_field, label_field
    years = _hdf5_years(path, fields) if path.suffix == ".hdf5" else load_pickle(path)
    input_type = np.float32 if input_field == "images" else object
    pieces = []
    for year, parts in sorted(years.items()):
        # Part 2 is the whole year: it overlaps parts 0 and 1.
        splits_of_parts = {0: TRAIN, 1: VAL} if year <= last_training_year else {2: TEST}
        for part, split in splits_of_parts.items():
            inputs = np.asarray(parts[part][input_field], input_type)
            labels = np.asarray(parts[part][label_field])
            if rows := len(labels):
                pieces.append((inputs, labels, np.full(rows, year), np.full(rows, split)))
    inputs, labels, domains, splits = map(np.concatenate, zip(*pieces, strict=True))
    return inputs, labels, domains, splits


def _hdf5_years(path: Path, fields: tuple[str, str]) -> dict[int, Any]:
    import h5py

    def read(part: Any) -> list[Array]:
        inputs = part["images"][:] if "images" in part else part["text"].asstr()[:]
        return [inputs, part["labels"][:]]

    years = {}
    with h5py.File(path) as file:
        for year, group in file.items():
            parts = [read(group["train"]), read(group["test"])]
            parts.append([np.concatenate(pair) for pair in zip(*parts, strict=True)])
            years[int(year)] = [dict(zip(fields, part, strict=True)) for part in parts]
    return years


def mimic_stays(diagnoses: Path) -> pd.DataFrame:
    """Wild-Time's stays from the MIMIC-IV tables, but with admissions in order of date."""

    def table(name: str, text: list[str], numbers: list[str]) -> pd.DataFrame:
        beside = diagnoses.with_name(diagnoses.name.replace("diagnoses_icd", name))
        in_core = diagnoses.parent.with_name("core") / beside.name  # as in MIMIC-IV v1.0
        return csv(in_core if in_core.exists() else beside, text, numbers)

    def codes(name: str, kind: str) -> pd.Series:
        rows = table(name, ["icd_code", "icd_version"], ["hadm_id", "seq_num"])
        rows = rows.sort_values("seq_num", kind="stable")
        code = rows.icd_code.str.strip()
        long = (kind == "dx") & (rows.icd_version == "9") & code.str.startswith("E")
        tokens = f"{kind}:ICD" + rows.icd_version + "_" + code.str[:4].where(long, code.str[:3])
        return tokens.astype(object).groupby(rows.hadm_id).agg(" ".join)

    patients = table("patients", ["anchor_year_group"], ["subject_id", "anchor_age", "anchor_year"])
    stays = table("admissions", ["admittime"], ["subject_id", "hadm_id"])
    stays = stays.merge(patients, on="subject_id")
    stays["admitted"] = pd.to_datetime(stays.admittime)
    stays = stays.sort_values(["subject_id", "admitted"])
    # Before any filter: a return to hospital counts even if that stay is not itself an example.
    next_admission = stays.groupby("subject_id").admitted.shift(-1)
    stays["readmitted"] = (next_admission - stays.admitted).dt.days <= 15
    offset = stays.admitted.dt.year - stays.anchor_year
    year = offset + stays.anchor_year_group.str[:4].astype(int)
    stays["period"] = 2008 + (year.clip(lower=2008) - 2008) // 3 * 3
    codes_by_stay = codes("diagnoses_icd", "dx") + " " + codes("procedures_icd", "tr")
    stays["codes"] = stays.hadm_id.map(codes_by_stay)
    adult = (offset + stays.anchor_age).between(18, 89)
    return stays[stays.codes.notna() & adult & (year < 2020)]
