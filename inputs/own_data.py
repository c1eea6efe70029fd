"""A user's table, image folder or arrays as a Dataset, and new rows for a saved model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from common.dataset import NO_DOMAIN, Dataset, assemble, fingerprint_inputs
from common.errors import Refusal, few
from common.files import digest
from common.names import name_key, natural_key
from common.options import Columns, Source, Spelling, flag, given
from common.splits import TRAIN, UNUSED
from inputs import arrays, columns, copies, folders, own_splits, roles, spelling
from inputs.cells import as_text
from inputs.table_files import read_cells
from methods import Array

EACH = "each"  # as --test-domains
FOR_ANY_DATA = ("positive", "test_domains", "test_from", "period", "categorical")
# What Dataset.options calls each flag.
OPTION_NAMES = {
    "label": "label_column",
    "domain": "domain_column",
    "groups": "domain_column",
    "split": "split_column",
    "text": "input_columns",
    "image": "input_columns",
    "codes": "input_columns",
    "drop": "dropped",
    "keep": "kept",
}


@dataclass(frozen=True)
class Rows:
    """Any of a user's data as inputs, and a table of the columns that `asked` gives a role."""

    inputs: Any
    kind: str
    frame: pd.DataFrame
    asked: Columns
    notes: list[str] = field(default_factory=list)
    styles: dict[str, str] = field(default_factory=dict)


def read(source: Source) -> Dataset:
    rows = _rows(source)
    frame, asked = rows.frame, rows.asked
    labels = roles.labels(frame[asked.label], asked.positive, asked.label in asked.categorical)
    domains = roles.domains(frame, asked, source.spelling.date_order)
    held_out = list(dict.fromkeys(map(domains.match, asked.test_domains)))
    outline = _outline(rows, domains, held_out, source.data_seed)
    inputs, split, units, notes = _deal(rows, labels, domains.names, outline, source.data_seed)
    for name in (asked.label, *asked.domain):
        notes += roles.merged_spellings(frame[name])

    names, sets = domains.names, None
    if asked.groups:
        names, sets = roles.groups(frame, asked.groups, split == TRAIN)
    elif outline.given and roles.are_unknown(names[split == TRAIN]).all():
        names = names.mask(roles.are_unknown(names), NO_DOMAIN)
    path = _path(source)
    usual_name = os.path.basename(os.path.abspath(path)) if path else "data"
    return assemble(
        inputs,
        rows.kind,
        labels,
        names,
        split,
        sets=sets,
        units=units,
        name=source.name or usual_name.lstrip(".").split(".")[0],
        source=str(path or "given from Python"),
        options=_options(source, held_out),
        notes=notes,
        styles=rows.styles,
    )


def _deal(
    rows: Rows, labels: pd.Series, domains: pd.Series, outline: own_splits.Outline, data_seed: int
) -> tuple[Any, Array, Array | None, list[str]]:
    """The inputs, the split, the units, and notes.

    A table is dealt twice: training rows decide which columns are ids, and only without those can
    copies be seen.
    """
    inputs, asked, types = rows.inputs, rows.asked, list[str]()
    classes = pd.factorize(labels)[0]
    strata = classes * len(labels) + pd.factorize(domains)[0]
    owners = rows.frame[asked.keep_together] if asked.keep_together else None
    if rows.kind == "table":
        first = own_splits.complete(outline, strata, owners, np.arange(len(labels)), data_seed)
        inputs, types = columns.choose(inputs, first.split == TRAIN, asked.keep, asked.categorical)
    originals = copies.originals(inputs, rows.kind)
    split, units, notes = own_splits.complete(outline, strata, owners, originals, data_seed)
    if rows.kind == "table":
        training = copies.once_each(split == TRAIN, originals)
        columns.refuse_leaks(inputs, classes, training, asked.keep)
    return inputs, split, units, [*types, *rows.notes, *notes]


def folds(source: Source) -> list[Source]:
    """With `--test-domains each`, a source for each domain. Otherwise the source itself."""
    path = _path(source)
    if list(source.columns.test_domains) != [EACH] or (path and not path.exists()):
        return [source]
    rows = _rows(source)
    found = roles.domains(rows.frame, rows.asked, source.spelling.date_order)
    names = sorted(set(found.names) - {NO_DOMAIN}, key=natural_key)
    if len(names) < 2:
        raise Refusal("--test-domains each needs at least two domains")
    contents = fingerprint_inputs(rows.inputs, rows.kind), fingerprint_inputs(rows.frame, "table")
    flags = _options(source, []), given(source.scoring), source.data_seed, source.fraction
    shared = replace(source, folds=digest(contents, flags)[:8])
    return [replace(shared, columns=replace(source.columns, test_domains=[one])) for one in names]


def _path(source: Source) -> Path | None:
    return Path(source.dataset) if isinstance(source.dataset, str | Path) else None


def _options(source: Source, held_out: list[str]) -> dict[str, str]:
    """The flags that shaped the data, in words."""
    flags = given(source.columns) | {"test_domains": held_out, "folds": source.folds}
    return {
        OPTION_NAMES.get(name, name): value if isinstance(value, str) else ", ".join(value)
        for name, value in flags.items()
        if value
    }


def _outline(
    rows: Rows, domains: roles.Domains, held_out: list[str], data_seed: int
) -> own_splits.Outline:
    asked = rows.asked
    if held_out:
        return own_splits.holding_out(domains.names.isin(held_out), f"on {', '.join(held_out)}")
    if asked.test_from and domains.times is not None:
        return _future(domains.times, domains.moment(asked.test_from), asked.test_from)
    if asked.split:
        return own_splits.by_column(rows.frame[asked.split])
    return own_splits.at_random(len(rows.frame), data_seed)


def _future(times: pd.Series, start: pd.Timestamp, written: str) -> own_splits.Outline:
    if pd.isna(start):
        raise Refusal(f"--test-from {written} is not a date such as 2024-01-31")
    if not times.min() < start <= times.max():
        raise Refusal(
            f"--test-from {written} leaves nothing to train or to test on: the dates run from "
            f"{times.min().date()} to {times.max().date()}"
        )
    outline = own_splits.holding_out(times >= start, f"from {start.date()} on")
    if not (undated := times.isna().to_numpy()).any():
        return outline
    outline.split[undated] = UNUSED
    return outline._replace(note=f"{outline.note}\nLeft out: {undated.sum():,} rows with no date")


def _rows(source: Source) -> Rows:
    data, asked = _path(source) or source.dataset, source.columns
    if isinstance(data, Path) and data.is_dir():
        frame, notes = folders.as_table(data)
        inputs = _image_paths(frame[["image"]], data)
        rows = Rows(inputs, "image", frame, _fixed_roles(asked, frame, "class"), notes)
    elif isinstance(data, Mapping) or (isinstance(data, Path) and data.suffix.lower() == ".npz"):
        x, frame = arrays.read(data, ["y"], ["domain", "split"])
        kind = "vectors" if x.ndim == 2 else "pixels"
        rows = Rows(x, kind, frame, _fixed_roles(asked, frame, "y"))
    elif isinstance(data, Path | pd.DataFrame):
        rows = _table_rows(data, asked, source.spelling)
    else:
        raise Refusal("the data must be a name, a path, a DataFrame or a dict of arrays")
    for option in ("test_domains", "test_from", "period"):
        if getattr(asked, option) and not rows.asked.domain:
            needed = "--domain" if asked.label else "data that has domains"
            raise Refusal(f"{flag(option)} needs {needed}")
    return rows


def _fixed_roles(asked: Columns, frame: pd.DataFrame, label: str) -> Columns:
    """For arrays and folders. Holding domains out replaces a split of their own."""
    for option in given(asked):
        if option not in FOR_ANY_DATA:
            raise Refusal(f"{flag(option)} is for tables; arrays and folders name their own parts")
    has_split = "split" in frame and not (asked.test_domains or asked.test_from)
    domain = ["domain"] if "domain" in frame else []
    return replace(asked, label=label, domain=domain, split="split" if has_split else None)


def _table_rows(table: Path | pd.DataFrame, asked: Columns, written: Spelling) -> Rows:
    if not asked.label:
        raise Refusal("say which column to predict, with --label")
    kind = "text" if asked.text else "image" if asked.image else "codes" if asked.codes else "table"
    named_inputs = list(asked.codes) or list(filter(None, [asked.text, asked.image]))
    other_roles = list(
        filter(None, [*asked.domain, *asked.groups, asked.split, asked.keep_together])
    )
    if asked.label in [*other_roles, *named_inputs]:
        raise Refusal(
            f"the label column {asked.label!r} cannot also be an input, a domain or a split"
        )
    with_role = [asked.label, *other_roles]
    wanted = [*with_role, *named_inputs, *asked.drop, *asked.keep, *asked.categorical]
    cells = read_cells(table, wanted, written.encoding)
    cells, notes = spelling.without_totals(cells, named_inputs)
    frame = cells.frame(with_role)
    if kind != "table":
        notes = [f"Input ({kind}): {', '.join(named_inputs)}", *notes]
        return Rows(
            _named_inputs(cells.frame(named_inputs), kind, table), kind, frame, asked, notes
        )
    unused = {*other_roles, *asked.drop} - set(asked.keep) | {asked.label}
    candidates = [name for name in cells.columns if name not in unused]
    inputs, styles = spelling.interpret(cells, candidates, asked.categorical, written)
    return Rows(inputs, kind, frame, asked, notes, styles)


def _named_inputs(frame: pd.DataFrame, kind: str, table: Path | pd.DataFrame) -> pd.DataFrame:
    """Text, codes or image paths. A relative path starts at the table's folder."""
    inputs = pd.DataFrame({name: as_text(column) for name, column in frame.items()})
    if kind != "image":
        return inputs
    names = inputs.iloc[:, 0].str.replace("\\", "/")
    if (blank := names == "").any():
        raise Refusal(f"data row {blank.idxmax() + 1} has no image path")
    return _image_paths(names.to_frame(), table.parent if isinstance(table, Path) else Path())


def _image_paths(names: pd.DataFrame, folder: Path) -> pd.DataFrame:
    start = folder.absolute()
    return names.map(lambda name: str(start / name))


class NewRows(NamedTuple):
    inputs: Any  # raw, as in a Dataset
    copied: pd.DataFrame  # columns for the output, indexed by each row's place in the file


def read_new_rows(
    rows: Any, recipe: dict[str, Any], written: Spelling, copy: Sequence[str] = ()
) -> NewRows:
    """What a saved model needs from a path, a DataFrame or an array, and the columns to copy."""
    rows = Path(rows) if isinstance(rows, str) else rows
    if isinstance(rows, Path) and rows.is_dir():
        if recipe["kind"] != "image":
            raise Refusal(f"{rows} is a folder, and this model does not read image files")
        if copy:
            raise Refusal("a folder has no columns to --copy; the output names each file")
        files = pd.DataFrame({"file": folders.image_names(rows)})
        return NewRows(_image_paths(files, rows), files)
    if "shape" in recipe:
        x, copied = arrays.read(rows if isinstance(rows, Path | Mapping) else {"x": rows}, copy)
        if list(x.shape[1:]) != recipe["shape"]:
            trained = tuple(recipe["shape"])
            raise Refusal(f"rows of x have shape {x.shape[1:]}; the model was trained on {trained}")
        return NewRows(x, copied)

    names, kind = recipe["columns"], recipe["kind"]
    if not isinstance(rows, Path | pd.DataFrame):
        raise Refusal(f"this model reads a table with the columns {few(names)}")
    copy = [_spelled_as_input(name, names) for name in copy]
    cells = read_cells(rows, [*names, *copy], written.encoding, every_row=True)
    copied = cells.frame(copy)
    if kind != "table":
        return NewRows(_named_inputs(cells.frame(names), kind, rows), copied)
    categories = [plan["name"] for plan in recipe["plans"] if "levels" in plan]
    inputs, _ = spelling.interpret(cells, names, categories, written, recipe.get("styles", {}))
    return NewRows(inputs, copied)


def _spelled_as_input(name: str, inputs: list[str]) -> str:
    """A copied column that is also an input must have one spelling."""
    alike = (other for other in inputs if name_key(other) == name_key(name))
    return name if name in inputs else next(alike, name)
