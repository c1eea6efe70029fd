"""From a folder of result files to comparisons, each titled by what sets it apart."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from common import results
from common.errors import Refusal, few, unknown
from common.options import MethodGrid, pick
from common.results import Record
from methods import METHOD_SETS, STUDY_CRITERIA, Method
from reporting.comparisons import Comparison
from reporting.recommendation import Question

Shared = dict[str, Any]
HASHES = {"fingerprint": "data version", "encoder_version": "encoder version"}
DERIVED = ("eval_every", "first_checkpoint", "fast_bias", "by_class")  # these follow other settings
LENGTHS = ("steps", "eval_every")


def load(
    root: Path, datasets: Sequence[str] = (), wanted: MethodGrid | None = None
) -> tuple[list[Question], list[str]]:
    """The questions that a folder answers, and a line for whatever in it cannot be used."""
    records, left_out = _read_all(root)
    records = _of_datasets(records, datasets) if datasets else records
    records = _of_methods(records, wanted) if wanted else records
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(json.dumps(record["comparison"], sort_keys=True), []).append(record)

    def finished(record: Record) -> float:
        path = root / f"{record['run']}.json"
        return path.stat().st_mtime if path.exists() else 0

    oldest_first = sorted(groups.values(), key=lambda runs: finished(runs[0]))
    titles = _titles([runs[0]["comparison"] for runs in oldest_first])
    comparisons = []
    for title, runs in zip(titles, oldest_first, strict=True):
        current, outdated = _by_current_code(runs, root, finished)
        for piece, count in outdated.items():
            left_out.append(f"{title}: {count} runs of an earlier version of the {piece}")
        if current:
            comparisons.append(Comparison(current, root.absolute(), title))
    return _questions(sorted(comparisons, key=lambda one: one.title)), left_out


def _read_all(root: Path) -> tuple[list[Record], list[str]]:
    records: dict[str, Record] = {}
    damaged, descriptions = [], dict[str, Any]()
    for path in sorted(root.glob("[!.]*.json")):
        try:
            record = results.read(path)
        except Refusal as error:
            damaged.append(str(error))
            continue
        key = json.dumps(record["comparison"], sort_keys=True)
        record["data"] = descriptions.setdefault(key, record["data"])  # one copy in memory
        records[record["run"]] = record
    if not records:
        raise Refusal(". ".join([f"{root} holds no results; run train.py first", *damaged[:1]]))
    return list(records.values()), damaged


def _of_datasets(records: list[Record], names: Sequence[str]) -> list[Record]:
    """By the name in the results, or by the file that train.py was given."""

    def is_called(record: Record, name: str) -> bool:
        same_file = Path(name) == Path(record["data"]["source"])
        return same_file or name == record["comparison"]["dataset"]

    for name in names:
        if not any(is_called(record, name) for record in records):
            known = dict.fromkeys(record["comparison"]["dataset"] for record in records)
            raise unknown("results for the dataset", name, known)
    return [record for record in records if any(is_called(record, name) for name in names)]


def _of_methods(records: list[Record], wanted: MethodGrid) -> list[Record]:
    """ERM always stays, as every gain is measured from it."""
    in_study = {(one.name, one.resample, one.criterion) for one in METHOD_SETS["study"]}
    names = set(wanted.method)
    if "baselines" in names:
        names |= {one.name for one in METHOD_SETS["baselines"]}
    allowed = {
        "criterion": [*wanted.criterion, *(STUDY_CRITERIA if "all" in wanted.criterion else [])],
        "resample": [None if by == "none" else by for by in wanted.resample],
        "objective": wanted.loss,
        **{name: getattr(wanted, name) for name in ("mix", "alpha", "p_sel", "penalty", "adjust")},
    }

    def fits(method: Method, field: str) -> bool:
        value = getattr(method, field)
        applies = {"criterion": method.selective, "resample": True}.get(field, value is not None)
        return not (allowed[field] and applies) or value in allowed[field]

    def is_wanted(method: Method) -> bool:
        studied = "study" in names and (method.name, method.resample, method.criterion) in in_study
        named = "all" in names or method.name in names or studied
        return named and all(fits(method, field) for field in allowed)

    kept = {one["run"] for one in records if is_wanted(pick(Method, one["method"]))}
    if not kept:
        raise Refusal(f"no finished run matches --method {few(wanted.method)} and its flags")
    return [one for one in records if one["run"] in kept or one["method"]["name"] == "erm"]


def _by_current_code(
    runs: list[Record], root: Path, finished: Callable[[Record], float]
) -> tuple[list[Record], dict[str, int]]:
    """The runs made by one version of each piece of code, and per piece how many were not."""
    outdated = {}
    for piece in sorted({piece for run in runs for piece in run.get("code", {})}):
        users = [run for run in runs if piece in run["code"]]
        if len({run["code"][piece] for run in users}) < 2:
            continue
        note = results.state_file(root, runs[0]["comparison"], piece)
        version = note.read_text() if note.exists() else max(users, key=finished)["code"][piece]
        current = [run for run in runs if run["code"].get(piece, version) == version]
        outdated[piece], runs = len(runs) - len(current), current
    return runs, outdated


def _subject(shared: Shared) -> str:
    """Such as `stays: readmitted by hospital, testing on Leeds, linear`."""
    words = shared["dataset"]
    if "label_column" in shared:
        words += f": {shared['label_column']}"
    if "positive" in shared:
        words += f" is {shared['positive']}"
    if "domain_column" in shared:
        words += f" by {shared['domain_column']}"
    if "folds" in shared:
        words += ", each domain held out"
    elif "test_domains" in shared:
        words += f", testing on {shared['test_domains']}"
    elif "test_from" in shared:
        words += f", testing from {shared['test_from']}"
    earlier = "" if "first_checkpoint" in shared else ", defaults before 0.3"
    return f"{words}, {shared['model']}{earlier}"


def _titles(everyone: list[Shared]) -> list[str]:
    """A subject, then each setting that tells comparisons with the same subject further apart.

    Folds that belong together get the same title.
    """
    comparable = [_without_fold(shared) for shared in everyone]
    titles = [_subject(shared) for shared in everyone]
    keys = dict.fromkeys(key for shared in everyone for key in shared)
    plain = [key for key in keys if key not in (*DERIVED, *HASHES)]
    for key in [*plain, "encoder_version", *DERIVED, "fingerprint"]:
        for title in set(titles):
            values = {at: comparable[at].get(key) for at, one in enumerate(titles) if one == title}
            distinct = list(dict.fromkeys(values.values()))
            for at, value in values.items() if len(distinct) > 1 else ():
                titles[at] += _difference(key, value, distinct.index(value) + 1)
    # Two studies of the same folds may differ in their steps alone.
    seen: dict[tuple[str, str], int] = {}
    for at in sorted(range(len(titles)), key=lambda at: [everyone[at][key] for key in LENGTHS]):
        fold = titles[at], everyone[at].get("test_domains", "")
        seen[fold] = seen.get(fold, 0) + 1
        titles[at] += f", length {seen[fold]}" if seen[fold] > 1 else ""
    return titles


def _without_fold(shared: Shared) -> Shared:
    """Leaves out what follows from the domain that a fold holds out."""
    if "folds" not in shared:
        return shared
    varying = "test_domains", "first_checkpoint", *LENGTHS
    return shared | dict.fromkeys(varying) | {"fingerprint": shared["folds"], "folds": None}


def _difference(key: str, value: Any, number: int) -> str:
    if key in HASHES:
        return f", {HASHES[key]} {number}"
    return "" if value is None else f", {key.replace('_', ' ')} {value}"


def _questions(comparisons: list[Comparison]) -> list[Question]:
    together: dict[str, list[Comparison]] = {}
    for one in comparisons:
        together.setdefault(one.question, []).append(one)
    return [Question(folds, title) for title, folds in together.items()]
