"""Result files: one JSON file per finished run, named by its data, settings and code.

docs/results.md describes the format.
"""

from __future__ import annotations

import base64
import io
import json
import zipfile
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import methods
from common import files
from common.dataset import Dataset, Scoring
from common.errors import Refusal
from common.metrics import Sets, selecting_score
from common.options import given, pick
from common.printing import mean_and_spread, plain_table
from common.settings import Run, Settings
from methods import Array, Method

FORMAT = 2
Record = dict[str, Any]
SCORES = ("val", "id", "test_average", "test_worst")
TUNED_SCORES = ("val_tuned", "test_average_tuned", "test_worst_tuned")

# A run's name holds all of these fields. Any other joins it only where it differs from its
# default, so that adding one renames nothing.
ALWAYS_NAMED = {
    Method: "resample criterion mix objective alpha otherwise p_sel penalty adjust correction "
    "batch_domains aligns_features subsample selective name",
    Scoring: "metric worst average select target",
    Settings: "model steps batch_size eval_every optimizer weight_decay schedule averaging "
    "precision encoder encoder_version pooling max_tokens image_size crop normalise augment",
}


def named_fields(value: Method | Scoring | Settings) -> dict[str, Any]:
    always = next(names for kind, names in ALWAYS_NAMED.items() if isinstance(value, kind))
    named = {*always.split(), *given(value)}
    return {name: item for name, item in asdict(value).items() if name in named}


def comparison(dataset: Dataset, settings: Settings) -> dict[str, Any]:
    """Everything that runs must share to be compared or averaged."""
    data = {"dataset": dataset.name, "fingerprint": dataset.fingerprint, **dataset.options}
    return data | named_fields(dataset.scoring) | named_fields(settings)


def identity(shared: dict[str, Any], run: Run, code: dict[str, str]) -> Record:
    """The start of a run's record. `code` has a fingerprint of each piece of code that it uses."""
    facts: Record = {"comparison": shared, "method": named_fields(run.method)}
    facts |= {"lr": run.lr, "seed": run.seed} | ({"code": code} if code else {})
    words = [files.slug(shared["dataset"]), shared["model"], run.method.name, f"s{run.seed}"]
    return {"format": FORMAT, "run": "-".join([*words, files.digest(facts)[:12]])} | facts


def weights_file(results: Path, name: str) -> Path:
    return results / "weights" / f"{name}.safetensors"


def state_file(results: Path, shared: dict[str, Any], topic: str) -> Path:
    """Holds one fact about a comparison: its probed rate, or the code last used for a piece."""
    return results / "state" / f"{files.digest(shared)}-{files.digest(topic)[:8]}"


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise Refusal(f"{path.name} has format {record['format']}, from a newer release")
        content = {key: value for key, value in record.items() if key != "checksum"}
        if record["checksum"] != files.digest(content):
            raise ValueError("its checksum does not match")
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise Refusal(f"{path.name} is damaged or not a result file ({cause})") from error
    return record


def write(results: Path, record: Record) -> None:
    text = json.dumps(record | {"checksum": files.digest(record)}, separators=(",", ":"))
    files.write(results / f"{record['run']}.json", text)


def pack(outcomes: Array) -> str:
    """One run's outcomes on one split as text: a bit per row, or for AUROC two bytes."""
    compact = np.packbits(outcomes) if outcomes.dtype == bool else outcomes.astype("<f2")
    return base64.b64encode(compact.tobytes()).decode()


def unpack(text: str, metric: str) -> Array:
    raw = base64.b64decode(text)
    if metric == "auroc":
        return np.frombuffer(raw, "<f2")
    return np.unpackbits(np.frombuffer(raw, np.uint8))


def write_sets(results: Path, sets: Sets) -> str:
    """Saves which rows make each score, once for all runs that share them. Returns its name."""
    name = files.digest(*asdict(sets).values())
    if read_sets(results, name) is None:
        np.savez_compressed(content := io.BytesIO(), **asdict(sets))
        files.write(results / "rows" / f"{name}.npz", content.getvalue())
    return name


def read_sets(results: Path, name: str) -> Sets | None:
    try:
        with np.load(results / "rows" / f"{name}.npz") as arrays:
            return Sets(**arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):  # absent or damaged
        return None


def scores(record: Record, evaluation: dict[str, Any] | None) -> dict[str, float | None]:
    """The four headline scores at one evaluation."""
    if not evaluation or not evaluation["val"] or not evaluation["test"]:
        return dict.fromkeys(SCORES)
    id_split, id_key = record["data"]["id_score"] or ("", "")
    selecting = selecting_score(record["comparison"]["select"])
    return {
        "val": evaluation["val"][selecting],
        "id": (evaluation.get(id_split) or {}).get(id_key),
        "test_average": evaluation["test"]["average"],
        "test_worst": evaluation["test"]["worst"],
    }


def summary(record: Record, folder: Path) -> dict[str, Any]:
    """A run as one row of runs.csv."""
    method, shared = pick(Method, record["method"]), record["comparison"]
    chosen = record["chosen"] or {}
    test, tuned = chosen.get("test") or {}, scores(record, record.get("tuned"))
    return {
        "dataset": shared["dataset"],
        "model": shared["model"],
        "method": method.name,
        "criterion": method.criterion if method.selective else None,
        "resample": method.resample,
        "seed": record["seed"],
        "lr": record["lr"],
        "step": chosen.get("step"),
        **scores(record, chosen),
        "run": f"{folder / record['run']}.json",
        **{key: getattr(method, key) for key in ("mix", "alpha", "p_sel", "penalty", "adjust")},
        **shared,
        "source": record["data"]["source"],
        "origin": record["data"]["origin"],
        "saw": methods.seen_beyond_training(method),
        "label": methods.label(method),
        **{name: tuned[name.removesuffix("_tuned")] for name in TUNED_SCORES},
        "loss": method.objective,
        "test_rows": test.get("rows"),
        "constant": bool(test.get("constant")),
        **{key: record[key] for key in ("diverged", "unpaired", "invariance")},
    }


def scores_table(summaries: list[dict[str, Any]], labels: list[str]) -> str:
    """For the terminal: a line per method and rate, in the order of `labels`."""
    frame = pd.DataFrame(summaries).astype(dict.fromkeys([*SCORES, "unpaired"], float))
    lines = []
    for (place, lr), runs in frame.groupby([frame.label.map(labels.index), "lr"]):
        notes = []
        if runs.unpaired.max() > 0:
            notes.append(f"{100 * runs.unpaired.max():.3g}% of anchors have no partner")
        if runs.diverged.count():
            notes.append(f"{runs.diverged.count()} diverged")
        if runs.constant.any():
            notes.append(f"{runs.constant.sum()} predict one class")
        line = {"method": labels[place], "lr": f"{lr:g}", "seeds": len(runs)}
        line |= {name: mean_and_spread(runs[name]) for name in SCORES}
        lines.append(line | {"notes": "; ".join(notes)})
    return plain_table(lines)
