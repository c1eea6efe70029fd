"""Methods and scores in plain words, and the flags that repeat a method."""

from __future__ import annotations

from common.dataset import Scoring
from methods import METHODS, Method

NAMES = {
    "erm": "ERM",
    "threshold": "ERM with a tuned threshold",
    "lisa": "LISA",
    "group_dro": "GroupDRO",
    "domain_mix": "DomainMix",
    "dfr": "Last layer refitted on validation data",
    "recent_prior": "ERM with recent class shares",
    "label_shift": "ERM adapted to the test inputs",
    **{name: name.upper() for name in ("irm", "coral", "mmd", "dann")},
}
ANCHORS = {
    "class": "uniform classes",
    "domain": "uniform domains",
    "group": "uniform groups",
    "recent": "recent class shares",
    "test": "the test class shares (oracle)",
    None: "the data as it lies",
}
COLUMNS = {
    "method": "Method",
    "lr": "Rate",
    "seeds": "Seeds",
    "val": "Validation",
    "id": "In distribution",
    "test_average": "Test average",
    "test_worst": "Test worst",
    "test_average_tuned": "With a tuned threshold",
    "test_worst_tuned": "With a tuned threshold",
    **{name: name.capitalize() for name in ("total", "resampling", "mixing")},
    **{
        f"{name}_tuned": f"{name.capitalize()}, tuned" for name in ("total", "resampling", "mixing")
    },
}


def name(method: Method, tuned: bool = False) -> str:
    usual = METHODS.get(method.name, Method(objective=method.objective))
    words = NAMES.get(method.name, method.name.replace("_", " "))
    details = []
    if method.name == "resampling":
        words = ANCHORS[method.resample]
    elif method.resample != usual.resample:
        details.append(ANCHORS[method.resample])
    if method.selective:
        pairs = str(method.criterion).replace("diff_", "different_").replace("class_", "class,_")
        words += f" ({pairs.replace('_', ' ')})"
    if method.objective != usual.objective:
        details.append(f"{method.objective.replace('_', ' ')} loss")
    if method.adjust:
        words += f" by {method.adjust}"
    if method.mix != usual.mix:
        details.append({"cutmix": "CutMix"}.get(str(method.mix), f"{method.mix} mixing"))
    for field in ("alpha", "p_sel", "penalty"):
        if getattr(method, field) != getattr(usual, field):
            details.append(f"{field.replace('_', '-')} {getattr(method, field):g}")
    if tuned:
        details.append("a tuned threshold")
    words += f" with {' and '.join(details)}" if details else ""
    return words[0].upper() + words[1:]


def flags(method: Method) -> str:
    """What train.py takes to train this method."""
    usual = METHODS.get(method.name, Method())
    values = {"method": method.name}
    if method.selective:
        values["criterion"] = str(method.criterion)
    if method.resample != usual.resample or method.name == "resampling":
        values["resample"] = method.resample or "none"
    if method.objective != usual.objective:
        values["loss"] = method.objective
    for field in ("mix", "alpha", "p_sel", "penalty", "adjust"):
        if getattr(method, field) != getattr(usual, field):
            values[field.replace("_", "-")] = getattr(method, field)
    return " ".join(f"--{flag} {value}" for flag, value in values.items())


def readable(known: dict[str, Method]) -> dict[str, str]:
    """For tables: the plain words of each label and column."""
    plain = {label: name(method) for label, method in known.items()}
    tuned = {f"{label} + threshold": name(method, tuned=True) for label, method in known.items()}
    return COLUMNS | plain | tuned


def target(scoring: Scoring) -> str:
    """Such as "worst-group accuracy"."""
    metric = scoring.metric_name
    if scoring.target == "average":
        return metric if scoring.average == "rows" else f"{metric} ({scoring.average_name})"
    if scoring.worst == "percentile":
        return f"{metric} at the {scoring.worst_name}"
    return f"{scoring.worst_name.replace(' ', '-')} {metric}"
