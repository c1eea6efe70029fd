"""A user's table or .npz file as a Dataset."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common.dataset import MAX_CLASSES, Dataset, assemble, rarest_set
from common.errors import Refusal, few
from common.names import match_name, name_key
from common.options import Columns, Source, Spelling, flag, given
from common.splits import TEST, TRAIN, UNUSED, VAL, random_split
from inputs import columns
from inputs.table_files import as_names, as_numbers, as_text, read_table
from methods import Array

SPLIT_WORDS = {
    **dict.fromkeys(["0", "train", "training"], TRAIN),
    **dict.fromkeys(["1", "val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["2", "test", "testing"], TEST),
}


def read(source: Source) -> Dataset:
    """A user's file, DataFrame, or dict of arrays."""
    data = source.dataset
    path = Path(data) if isinstance(data, str | Path) else None
    if isinstance(data, pd.DataFrame) or (path and path.suffix.lower() != ".npz"):
        dataset = from_table(path or data, source)
    elif path or isinstance(data, Mapping):
        for option in given(source.columns):
            raise Refusal(f"{flag(option)} is for tables; arrays have their own labels and splits")
        dataset = from_arrays(path or data)
    else:
        raise Refusal("the data must be a name, a path, a DataFrame or a dict of arrays")
    usual_name = path.name.lstrip(".").split(".")[0] if path else "data"
    return replace(dataset, name=source.name or usual_name, source=str(path or "given from Python"))


def folds(source: Source) -> list[Source]:
    return [source]


def read_new_rows(rows: Any, recipe: dict[str, Any], spelling: Spelling) -> Any:
    """The raw inputs that a saved model needs, from a path, a DataFrame or an array."""
    rows = Path(rows) if isinstance(rows, str) else rows
    if "shape" in recipe:
        (x,) = read_arrays(rows if isinstance(rows, Path | Mapping) else {"x": rows}, ["x"])
        if list(x.shape[1:]) != recipe["shape"]:
            trained = tuple(recipe["shape"])
            raise Refusal(f"rows of x have shape {x.shape[1:]}; the model was trained on {trained}")
        return x
    names, kind = recipe["columns"], recipe["kind"]
    if not isinstance(rows, Path | pd.DataFrame):
        raise Refusal(f"this model reads a table with the columns {few(names)}")
    frame = read_table(rows, names, () if kind == "table" else names, spelling)
    return frame[names] if kind == "table" else input_columns(frame, names, kind, rows)


def read_arrays(source: Path | Mapping[str, Any], names: list[str]) -> list[Array]:
    """The named arrays of an .npz or a dict.

    The first is the inputs, in a type that models take.
    """
    path = source if isinstance(source, Path) else "the arrays"
    try:
        with ExitStack() as stack:
            if isinstance(source, Path):
                stack.enter_context(zipfile.ZipFile(source))  # or numpy would try it as a pickle
            arrays = stack.enter_context(np.load(source)) if isinstance(source, Path) else source
            if absent := [name for name in names if name not in arrays]:
                raise Refusal(f"{path} has no array {absent[0]!r}; it needs {', '.join(names)}")
            x, *others = (np.asarray(arrays[name]) for name in names)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(f"cannot read {path} as an .npz of numbers and strings: {error}") from error
    if x.ndim not in (2, 4) or x.dtype.kind not in "biuf" or not x.size:
        raise Refusal(
            f"x in {path} must be numbers, n x d or n x channels x h x w, not {x.dtype} of shape "
            f"{x.shape}"
        )
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 4:
        raise Refusal(
            f"x in {path} has shape {x.shape}, with channels last; save x.transpose(0, 3, 1, 2)"
        )
    if x.ndim == 2 or x.dtype != np.uint8:
        with np.errstate(over="ignore", invalid="ignore"):
            x = np.ascontiguousarray(x, np.float32)
            finite = np.isfinite(x.reshape(len(x), -1).sum(axis=1))
        if not finite.all():
            raise Refusal(f"x in {path} is NaN, infinite or too large in row {finite.argmin()}")
    for name, values in zip(names[1:], others, strict=True):
        if values.shape not in ((len(x),), (len(x), 1)):
            raise Refusal(f"{name} in {path} has shape {values.shape}, but x has {len(x)} rows")
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise Refusal(f"{name} in {path} is missing (NaN) in row {np.isnan(values).argmax()}")
    return [
        x,
        *(
            values.ravel().astype(str) if values.dtype.kind == "S" else values.ravel()
            for values in others
        ),
    ]


def from_arrays(source: Path | Mapping[str, Any]) -> Dataset:
    x, y, domain, split = read_arrays(source, ["x", "y", "domain", "split"])
    if not (known := np.isin(split, [TRAIN, VAL, TEST])).all():
        raise Refusal(
            f"the array split holds {split[~known][0].item()!r}; use 0 train, 1 validation, 2 test"
        )
    return assemble(x, "vectors" if x.ndim == 2 else "pixels", y, domain, split)


def from_table(path: Path | pd.DataFrame, source: Source) -> Dataset:
    asked = source.columns
    if not asked.label:
        raise Refusal("say which column to predict, with --label")
    kind = "text" if asked.text else "image" if asked.image else "codes" if asked.codes else "table"
    named_inputs = list(asked.codes) or [name for name in (asked.text, asked.image) if name]
    roles = [name for name in (asked.label, asked.domain, asked.split, asked.keep_together) if name]
    set_aside = [*roles, *asked.groups, *asked.drop]
    if asked.label in [*roles[1:], *asked.groups, *named_inputs]:
        raise Refusal(
            f"the label column {asked.label!r} cannot also be an input, a domain or a split"
        )
    wanted = [*set_aside, *named_inputs, *asked.keep, *asked.categorical]
    frame = read_table(path, wanted, [*roles, *named_inputs], source.spelling)

    labels = _labels(frame[asked.label], asked.label, asked.positive)
    sets = (
        pd.DataFrame({name: columns.as_flags(frame[name], name) for name in asked.groups})
        if asked.groups
        else None
    )
    if sets is not None:
        domains = pd.Series(
            rarest_set(sets, np.ones(len(frame), bool))
        )  # for now, only to stratify the split
    else:
        domains = (
            _names(frame[asked.domain]).replace("", "(missing)")
            if asked.domain
            else pd.Series("all", frame.index)
        )
    split, notes = _split(frame, labels, domains, asked, source.data_seed)
    if not (split == TRAIN).any():
        raise Refusal("the training split is empty")
    if sets is not None:
        domains = pd.Series(rarest_set(sets, split == TRAIN))

    if kind == "table":
        candidates = frame[
            [
                name
                for name in frame
                if name not in set_aside or name in asked.keep and name != asked.label
            ]
        ]
        codes = pd.factorize(labels)[0]
        inputs, typing = columns.type_columns(
            candidates, split == TRAIN, codes, asked.keep, asked.categorical
        )
    else:
        inputs, typing = (
            input_columns(frame, named_inputs, kind, path),
            [f"Input ({kind}): {', '.join(named_inputs)}"],
        )
    return assemble(inputs, kind, labels, domains, split, sets=sets, notes=typing + notes)


def input_columns(
    frame: pd.DataFrame, names: list[str], kind: str, table: Path | pd.DataFrame
) -> pd.DataFrame:
    """Text, codes or image paths. A relative path starts at the table's folder."""
    inputs = pd.DataFrame({name: as_text(frame[name]) for name in names})
    if kind == "image":
        if (blank := inputs[names[0]] == "").any():
            raise Refusal(f"data row {blank.idxmax() + 1} has no image path")
        folder = table.absolute().parent if isinstance(table, Path) else Path.cwd()
        inputs[names[0]] = [str(folder / name.replace("\\", "/")) for name in inputs[names[0]]]
    return inputs


def _names(column: pd.Series) -> pd.Series:
    """Labels or domains as text.

    A column of whole numbers reads the same when saved as 1.0 or 1,0.
    """
    text = as_names(column)
    whole = text.drop_duplicates().str.fullmatch(r"(-?\d+([.,]00?)?)?").all()
    return text.str.replace(r"[.,]0+$", "", regex=True) if whole else text


def _labels(column: pd.Series, name: str, positive: Sequence[str]) -> pd.Series:
    labels = _names(column)
    distinct = labels.drop_duplicates()
    if len(distinct) > MAX_CLASSES and not positive:
        raise Refusal(
            f"the label {name!r} has {len(distinct):,} classes; the limit is {MAX_CLASSES:,}"
        )
    values, strays = as_numbers(distinct)
    numeric = (
        strays.empty and values.count() > 1
    )  # among words, "None" or "NA" is a class like any other
    if (missing := labels.isin(["", "?", *(distinct[values.isna()] if numeric else [])])).any():
        raise Refusal(
            f"{missing.sum():,} rows have no label in {name!r}; the first is data row "
            f"{missing.idxmax() + 1}"
        )
    if len(distinct) == 1:
        raise Refusal(
            f"every row has the class {distinct.iloc[0]!r} in {name!r}; at least two classes are "
            f"needed"
        )
    if not positive:
        return labels
    chosen = [match_name(value, distinct.tolist(), "class") for value in positive]
    joined = " or ".join(chosen)
    return pd.Series(np.where(labels.isin(chosen), joined, f"not {joined}"))


def _split(
    frame: pd.DataFrame, labels: pd.Series, domains: pd.Series, asked: Columns, data_seed: int
) -> tuple[Array, list[str]]:
    split = np.full(len(frame), TRAIN)
    if asked.split:
        words = _names(frame[asked.split])
        known = {word: SPLIT_WORDS.get(name_key(word)) for word in words.unique()}
        if odd := [
            word for word, meaning in known.items() if meaning is None or word.startswith("-")
        ]:
            raise Refusal(
                f"the split column {asked.split!r} holds {odd[0]!r}; use train, val and test, or "
                f"0, 1 and 2"
            )
        split = words.map(known).to_numpy(int, copy=True)
        shares = {} if (split == VAL).any() else {VAL: 0.15}
        note = f"Split: by {asked.split}" + (
            ", with 15% of the training rows for validation" if shares else ""
        )
    elif asked.test_domains:
        if not asked.domain:
            raise Refusal("--test-domains needs --domain")
        held_out = [
            match_name(value, domains.unique().tolist(), "domain") for value in asked.test_domains
        ]
        split[domains.isin(held_out)] = TEST
        shares, note = (
            {VAL: 0.15},
            f"Split: testing on {', '.join(held_out)}; 15% of the other rows for validation",
        )
    else:
        shares, note = (
            {VAL: 0.15, TEST: 0.2},
            f"Split: at random, 65/15/20 (--data-seed {data_seed})",
        )

    notes, unit = [note], np.arange(len(frame))
    if asked.keep_together:
        owners = _names(frame[asked.keep_together])
        unit = np.where(owners == "", len(frame) + unit, pd.factorize(owners)[0])
        latest = pd.Series(split).groupby(unit).transform("max").to_numpy()
        if shared := np.count_nonzero(split < latest):
            notes.append(
                f"Left out: {shared:,} rows whose {asked.keep_together} also occurs in a later "
                f"split"
            )
        split[split < latest] = UNUSED
    pool = np.flatnonzero(split == TRAIN)
    if shares and len(pool):
        _, first, member = np.unique(unit[pool], return_index=True, return_inverse=True)
        strata = (
            pd.factorize(labels.iloc[pool])[0] * len(pool) + pd.factorize(domains.iloc[pool])[0]
        )
        split[pool] = random_split(strata[first], shares, data_seed)[member]
    return split, notes
