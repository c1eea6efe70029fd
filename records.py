"""Result files: one JSON file per finished run, named by its settings and its data. See docs/results.md."""

from __future__ import annotations

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import grid
from cli import Refusal
from methods import Method, seen_beyond_training
from schema import Dataset, Scoring
from settings import Run, Settings
from storage import digest, slug

FORMAT = 1
Record = dict[str, Any]
SCORES = ("val", "id", "test_average", "test_worst")


# Format 1 named a run by all of these. A later field joins the name only where it differs from its default,
# so that adding one renames nothing.
ALWAYS_NAMED = {
    Method: "resample criterion mix objective alpha otherwise p_sel penalty adjust correction batch_domains "
    "aligns_features subsample selective name",
    Scoring: "metric worst average select target",
    Settings: "model steps batch_size eval_every optimizer weight_decay schedule averaging precision encoder "
    "encoder_version pooling max_tokens image_size crop normalise augment",
}


def to_record(value: Any) -> dict[str, Any]:
    always = next(names.split() for kind, names in ALWAYS_NAMED.items() if isinstance(value, kind))
    defaults = {field.name: field.default for field in fields(value)}
    return {name: item for name, item in asdict(value).items() if name in always or item != defaults[name]}


def from_record(kind: type, saved: dict[str, Any]) -> Any:
    """A field that a file lacks takes its default, which must mean what happened before the field existed."""
    return kind(**{field.name: saved[field.name] for field in fields(kind) if field.name in saved})


def comparison(dataset: Dataset, settings: Settings) -> dict[str, Any]:
    """Everything that runs must share to be compared or averaged."""
    named = {"dataset": dataset.name, "fingerprint": dataset.fingerprint}
    return named | dataset.options | to_record(dataset.scoring) | to_record(settings)


def identity(shared: dict[str, Any], run: Run) -> Record:
    settings = {"comparison": shared, "method": to_record(run.method), "lr": run.lr, "seed": run.seed}
    name = f"{slug(shared['dataset'])}-{shared['model']}-{run.method.name}-s{run.seed}-{digest(settings)[:12]}"
    return {"format": FORMAT, "run": name} | settings


def weights_file(results: Path, name: str) -> Path:
    return results / "weights" / f"{name}.safetensors"


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise Refusal(f"{path.name} has format {record['format']}, from a newer release")
        if record["checksum"] != digest({key: value for key, value in record.items() if key != "checksum"}):
            raise ValueError("its checksum does not match")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Refusal(f"{path.name} is damaged or not a result file ({type(error).__name__}: {error})") from error
    return record


def dumps(record: Record) -> str:
    return json.dumps(record | {"checksum": digest(record)}, separators=(",", ":"))


def scores(record: Record, evaluation: dict[str, Any] | None) -> dict[str, float | None]:
    """The four headline scores at one evaluation."""
    if not evaluation or not evaluation["val"] or not evaluation["test"]:
        return dict.fromkeys(SCORES)
    validation, test = evaluation["val"], evaluation["test"]
    split, key = record["data"]["id_score"] or (None, None)
    return {
        "val": validation["worst" if record["comparison"]["select"] == "worst" else "rows"],
        "id": (evaluation.get(split or "") or {}).get(key),
        "test_average": test["average"],
        "test_worst": test["worst"],
    }


def summary(record: Record) -> dict[str, Any]:
    """A run as one row of runs.csv."""
    row, shared, chosen = from_record(Method, record["method"]), record["comparison"], record["chosen"] or {}
    return (
        {"dataset": shared["dataset"], "model": shared["model"], "method": row.name}
        | {"criterion": row.criterion if row.selective else None, "resample": row.resample}
        | {"seed": record["seed"], "lr": record["lr"], "step": chosen.get("step")}
        | scores(record, chosen)
        | {"run": record["run"]}
        | {key: getattr(row, key) for key in ("mix", "alpha", "p_sel", "penalty", "adjust")}
        | shared
        | {"source": record["data"]["source"], "origin": record["data"]["origin"], "saw": seen_beyond_training(row) or None}
        | {"label": grid.label(row), "test_rows": (chosen.get("test") or {}).get("rows")}
        | {"constant": bool((chosen.get("test") or {}).get("constant"))}
        | {key: record[key] for key in ("diverged", "unpaired", "invariance")}
    )
