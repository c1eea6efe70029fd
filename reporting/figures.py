"""The report's figures. Each returns None where the runs cannot support it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import entr

from common.names import natural_key
from reporting import canvas, wording
from reporting.answer import THRESHOLD, has_thresholds, name_of
from reporting.canvas import COLOURS, ROW, bars, family_keys, key, panels, short
from reporting.comparisons import EFFECTS, TUNED_EFFECTS, Comparison, family, fit_line, share_tables
from reporting.recommendation import ERM, Candidate, Question

MOST_PANELS, MOST_NAMED_COLUMNS, MOST_NUMBERED_COLUMNS = 48, 24, 10


def families(comparison: Comparison) -> pd.Series:
    return pd.Series({label: family(method) for label, method in comparison.methods.items()})


def notable(question: Question) -> dict[str, Line2D]:
    """The few methods that matter, each with its look and its name."""
    comparison, mixing = question.first, question.best_mixing or {}
    labels = [
        "erm",
        question.recommended.label if question.recommended else None,
        *(comparison.find("resampling", by) for by in ("group", "class")),
        mixing.get("label"),
        mixing.get("sampled"),
        comparison.find("lisa"),
        comparison.find("resampling", "test"),
    ]
    known = [label for label in dict.fromkeys(labels) if label in comparison.methods]
    looks = zip(known or comparison.methods, canvas.DISTINCT, "sD^vo<>*", strict=False)
    return {
        str(label): key(wording.name(comparison.methods[str(label)]), colour, marker)
        for label, colour, marker in looks
    }


def _reference(comparison: Comparison, score: str) -> tuple[str, float] | None:
    """The score of predicting one class for every row."""
    for name, scores in comparison.data["references"].items():
        return name, 100 * scores[score]
    return None


def answer(question: Question) -> Figure | None:
    """The steps from ERM to the recommended method, or to its best rival if that is ERM."""
    choice = question.highest if question.recommended == ERM else question.recommended
    if not choice or ERM not in question.candidates:
        return None
    steps = [ERM]
    if has_thresholds(question) and choice.label != "threshold":
        steps.append(THRESHOLD)
    twins = [row["sampled"] for row in question.attribution if row["label"] == choice.label]
    steps += [Candidate(label) for label in filter(None, twins)]
    steps = list(dict.fromkeys([*steps, Candidate(choice.label), choice]))

    scores = 100 * np.array([question.score(one) for one in steps])
    gains = [question.gain(one) for one in steps]
    margins = 100 * np.array([one.high - one.mean for one in gains])
    colours = ["#009e73" if one == question.recommended else "#bbbbbb" for one in steps]
    legend = [key("recommended", "#009e73"), key("95% interval of the gain", "#333333", "", "-")]
    scoring = question.first.scoring
    references = [_reference(fold, scoring.target) for fold in question.folds]
    if references[0]:
        legend.append(key(references[0][0], "black", "", ":"))
    names = [name_of(question, one) for one in steps]
    figure, (axis,) = panels("", 1, (4.6, 1.5 * ROW * len(steps) + 0.1), names, legend, right=0.9)
    bars(axis, range(len(steps)), scores, colours, scores - margins, scores + margins, 1.1)
    if references[0]:
        level = np.mean([one[1] for one in references if one])
        axis.axvline(level, color="black", linestyle=":", linewidth=1.2, clip_on=False, zorder=3)
    ends = np.minimum(scores + np.nan_to_num(margins), 100)
    for place, gain in enumerate(gains):
        text = f"{scores[place]:.1f}" + (f" ({100 * gain.mean:+z.1f})" if place else "")
        axis.text(ends[place] + 1, place, text, va="center")
    axis.set(xlim=(0, 100), xlabel=f"test {question.target} (%)")
    return figure


def attribution(question: Question) -> Figure | None:
    rows = question.attribution
    if not rows:
        return None
    colours = ["#bbbbbb", COLOURS["selective sampling"], COLOURS["selective mixup"]]
    names = [
        "total: selective mixup - ERM",
        "resampling: selective sampling - ERM",
        "mixing: the rest",
    ]
    legend, versions = list(map(key, names, colours)), {"as trained": EFFECTS}
    if has_thresholds(question):
        legend.append(key("what a tuned threshold alone gives ERM", "#d55e00", "", "--"))
        versions["beyond that: every model with a tuned threshold"] = TUNED_EFFECTS
    labels = [row["label"].removeprefix("selective_mixup ") for row in rows]
    title = f"{question.title}: where the gain over ERM comes from"
    size = 6.8 / len(versions), 3 * ROW * len(rows) + 0.1
    figure, axes = panels(title, len(versions), size, labels, legend, gap=0.25)
    for axis, (heading, effects) in zip(axes, versions.items(), strict=True):
        for offset, effect, colour in zip((-0.26, 0, 0.26), effects, colours, strict=True):
            mean, low, high, _ = 100 * np.array([row[effect] for row in rows]).T
            bars(axis, np.arange(len(rows)) + offset, mean, colour, low, high, thickness=0.72)
        axis.axvline(0, color="black", linewidth=0.6)
        axis.set(title=heading, xlabel=f"points of {question.target}, with 95% intervals")
    if has_thresholds(question):
        alone = 100 * question.gain(THRESHOLD).mean
        axes[0].axvline(alone, color="#d55e00", linestyle="--", linewidth=1)
    limits = np.array([axis.get_xlim() for axis in axes])
    for axis in axes:
        axis.set_xlim(limits.min(), limits.max())
        axis.locator_params(axis="x", nbins=7)
    return figure


def _bar_panels(
    comparison: Comparison, title: str, columns: dict[str, str], scale: float, unit: str
) -> Figure | None:
    columns = {name: heading for name, heading in columns.items() if comparison.means[name].count()}
    if not columns:
        return None
    kinds = families(comparison)
    reference = _reference(comparison, "worst")
    legend = family_keys(kinds)
    if reference and scale > 1:
        legend.append(key(reference[0], "black", "", ":"))
    size = (2.3, ROW * len(kinds) + 0.1)
    title = f"{comparison.title}: {title}"
    figure, axes = panels(title, len(columns), size, list(kinds.index), legend, gap=0.25)
    digits = ".1f" if scale > 1 else ".3g"
    for axis, (name, heading) in zip(axes, columns.items(), strict=True):
        mean, spread = scale * comparison.means[name], scale * comparison.spreads[name]
        bars(axis, np.arange(len(kinds)), mean, kinds.map(COLOURS), mean - spread, mean + spread)
        ends = (mean + spread.fillna(0)).fillna(0)
        limit = ends.max() * 1.22 or 1
        for row, (value, end) in enumerate(zip(mean, ends, strict=True)):
            text = "diverged" if np.isnan(value) else format(value, digits)
            axis.text(end + 0.015 * limit, row, text, va="center", size=7)
        axis.set(title=heading, xlabel=unit, xlim=(0, limit))
        if name.startswith("test_") and (reference := _reference(comparison, name[5:])):
            axis.axvline(reference[1], color="black", linestyle=":", linewidth=1, clip_on=False)
        if scale > 1:
            axis.set_xticks([tick for tick in axis.get_xticks() if tick <= min(100, limit)])
    return figure


def scores(question: Question) -> Figure | None:
    comparison, scoring = question.first, question.first.scoring
    columns = {
        "id": "ID",
        "test_average": f"OOD: {short(scoring.average_name, 26)}",
        "test_worst": f"OOD: {scoring.worst_name}",
    }
    title = "mean and standard deviation over seeds"
    return _bar_panels(comparison, title, columns, 100, f"{comparison.scoring.metric_name} (%)")


def invariance(question: Question) -> Figure | None:
    columns = {"invariance": "smaller is more invariant"}
    return _bar_panels(question.first, "invariance", columns, 1, "KL per dimension (nats)")


def share_map(title: str, tables: dict[str, pd.DataFrame]) -> Figure:
    """Numbers are shares; colour is the ratio to the training data's share."""
    if tables["groups"].shape == tables["classes"].shape:  # one domain
        tables = {"classes": tables["classes"]}
    named = [
        short(name, 26)
        for table in tables.values()
        if table.shape[1] <= MOST_NAMED_COLUMNS
        for name in table
    ]
    labels = list(tables["classes"].index)
    widest = max(table.shape[1] for table in tables.values())
    size = min(3.6, max(2.0, 0.4 * widest)), max(1.2, ROW * len(labels))
    bottom = 0.45 + canvas.inches(named)
    figure, axes = panels(title, len(tables), size, labels, gap=0.2, bottom=bottom, right=1.0)
    for axis, (name, table) in zip(axes, tables.items(), strict=True):
        shares, count = table.to_numpy(), table.shape[1]
        if count > MOST_NAMED_COLUMNS:
            shares = shares[:, np.argsort(-shares[0], kind="stable")]
            axis.set(xticks=[], xlabel=f"{count:,} {name}, commonest in training first")
        else:
            axis.set_xticks(range(count), [short(column, 26) for column in table], rotation=90)
        ratios = np.log2(np.maximum(shares / shares[0], 1e-3))
        image = axis.imshow(
            ratios, cmap="PuOr_r", vmin=-4, vmax=4, aspect="auto", interpolation="nearest"
        )
        if count > MOST_NUMBERED_COLUMNS:
            axis.set_title(name)
            continue
        axis.set_title(f"{name} (%)")
        for (row, column), share in np.ndenumerate(100 * shares):
            colour = "white" if abs(ratios[row, column]) > 2.6 else "black"
            axis.text(column, row, f"{share:.1f}", ha="center", va="center", size=6.5, c=colour)
    beside = axes[-1].inset_axes((1.05, 0, 0.12 / size[0], 1))
    scale = figure.colorbar(image, beside, label="against training data")
    scale.set_ticks([-4, -2, 0, 2, 4], labels=["1/16", "1/4", "same", "4x", "16x"])
    return figure


def shares(question: Question) -> Figure:
    comparison = question.first
    tables = share_tables(comparison.data, comparison.sampled)
    return share_map(f"{comparison.title}: what each method sampled", tables)


def _style(look: Line2D) -> dict[str, Any]:
    return {"color": look.get_color(), "marker": look.get_marker()}


def _dots(axis: Any, x: pd.Series, y: pd.Series, looks: dict[str, Line2D]) -> None:
    for label, look in looks.items():
        if label in x.index:
            axis.plot(x[label], y[label], linestyle="", markersize=5, alpha=0.85, **_style(look))


def _against(question: Question, measure: str, description: str) -> Figure | None:
    comparison, looks, blue = question.first, notable(question), COLOURS["selective sampling"]
    x, y = comparison.per_domain[measure], 100 * comparison.per_domain["score"]
    domains = [domain for domain in y if y[domain].count() and x[domain].count()]
    if len(y) < 3 or not domains:
        return None
    title = f"{comparison.title}: by test domain"
    if len(domains) > MOST_PANELS:
        title += f" (the first {MOST_PANELS} of {len(domains):,})"
        domains = domains[:MOST_PANELS]
    legend = [
        *looks.values(),
        key("selective sampling on each criterion, and its fit", blue, ".", "-"),
    ]
    columns = max(4, round(len(domains) ** 0.5))
    size = max(1.9, 6.4 / max(len(domains), 2)), 1.6
    figure, axes = panels(title, len(domains), size, legend=legend, columns=columns, bottom=0.6)
    sampling = families(comparison)[x.index] == "selective sampling"
    for axis, domain in zip(axes, domains, strict=True):
        _dots(axis, x[domain], y[domain], looks)
        across, up = x[domain][sampling], y[domain][sampling]
        axis.plot(across.to_numpy(), up.to_numpy(), ".", color=blue, markersize=3)
        heading = short(comparison.data["scored"]["test"]["domains"][domain], 20)
        if line := fit_line(across, up):
            slope, intercept, correlation = line
            ends = across.agg(["min", "max"]).to_numpy()
            axis.plot(ends, slope * ends + intercept, color=blue, linewidth=1)
            heading += f"   r = {correlation:.2f}"
        axis.set_title(heading)
        axis.locator_params(nbins=3)
    width, height = figure.get_size_inches()
    figure.supxlabel(description, size=canvas.FONT, y=0.1 / height)
    unit = f"{comparison.scoring.metric_name} (%)"
    figure.supylabel(unit, size=canvas.FONT, x=0.05 / width, y=1.4 / height)
    return figure


def divergence(question: Question) -> Figure | None:
    description = "KL(the test domain's classes || the sampled classes), in nats"
    return _against(question, "divergence", description)


def distance(question: Question) -> Figure | None:
    description = "mean distance from a test example to its nearest sampled training example"
    return _against(question, "distance", description)


def drift(question: Question) -> Figure | None:
    comparison, data = question.first, question.first.data
    if len(data["domains"]) < 2:
        return None
    cells = pd.concat(map(pd.DataFrame, data["groups"].values()))
    cells = cells.groupby(["domain", "class"], as_index=False).rows.sum()
    cells["share"] = cells.rows / cells.groupby("domain").rows.transform("sum")
    order = sorted(set(cells.domain), key=lambda domain: natural_key(data["domains"][domain]))
    if len(data["classes"]) == 2:
        train = data["groups"]["train"]
        minority = np.bincount(train["class"], train["rows"]).argmin()
        values, uniform = (100 * cells.share * (cells["class"] == minority)), 50.0
        unit = f"share of class {short(data['classes'][minority], 18)} (%)"
    else:
        values, uniform = entr(cells.share), np.log(len(data["classes"]))
        unit = "class entropy (nats)"
    values = values.groupby(cells.domain).sum()[order].to_numpy()
    trained = np.isin(order, data["groups"]["train"]["domain"])
    ticks = range(0, len(order), -(-len(order) // 30))
    names = [short(data["domains"][order[tick]], 20) for tick in ticks]
    legend = [
        key("in training", "#4d4d4d", "o"),
        key("held out", "#d55e00", "D"),
        key("uniform classes", "black", "", ":"),
    ]
    title = f"{comparison.title}: class balance by domain"
    figure, (axis,) = panels(
        title, 1, (5.2, 2.2), legend=legend, bottom=0.25 + canvas.inches(names)
    )
    for chosen, look in zip((trained, ~trained), legend, strict=False):
        axis.plot(*chosen.nonzero(), values[chosen], linestyle="", markersize=4, **_style(look))
    axis.axhline(uniform, color="black", linestyle=":", linewidth=0.8)
    axis.set_xticks(ticks, names, rotation=90)
    axis.set(ylabel=unit, xlim=(-0.5, len(order) - 0.5))
    return figure


def tradeoff(question: Question) -> Figure | None:
    comparison, looks = question.first, notable(question)
    means = 100 * comparison.means
    if means["id"].count() < 2:
        return None
    figure, axes = panels(
        f"{comparison.title}: ID against OOD", 2, (3.4, 2.6), legend=[*looks.values()]
    )
    for axis, name in zip(axes, ("average", "worst"), strict=True):
        _dots(axis, means["id"], means[f"test_{name}"], looks)
        axis.set_xlabel(f"ID {comparison.scoring.metric_name} (%)")
        axis.set_title(f"OOD: {getattr(comparison.scoring, name + '_name')} (%)")
    return figure


def curves(question: Question) -> Figure:
    comparison, looks = question.first, notable(question)
    title = f"{comparison.title}: learning curves, mean over seeds"
    figure, axes = panels(title, 2, (3.4, 2.6), legend=[*looks.values()])
    for label, look in looks.items():
        curve = 100 * comparison.curve(label)
        style = _style(look) | {"markevery": [-1]}
        for axis, name in zip(axes, ("val", comparison.target), strict=True):
            axis.plot(curve.index, curve[name].to_numpy(), linewidth=1.2, markersize=5, **style)
    axes[0].set(xlabel="step", title="validation score (%)")
    axes[1].set(xlabel="step", title=f"{comparison.target_name} (%)")
    return figure


def degree_of_shift(title: str, unit: str, cells: pd.DataFrame) -> Figure:
    """`cells` has a row per method and shift, with its family and mean."""
    lines = [line for _, line in cells.groupby("method", sort=False)]
    legend = [
        key(line.method.iloc[0], COLOURS[line.family.iloc[0]], "osD^v<>PXh*pd"[n], "-")
        for n, line in enumerate(lines)
    ]
    figure, (axis,) = panels(title, 1, (4.8, 2.8), legend=legend)
    for line, look in zip(lines, legend, strict=True):
        axis.plot(line["shift"], 100 * line["mean"], markersize=4, linewidth=1, **_style(look))
    axis.set(xlabel="degree of shift", ylabel=f"{unit}, %", xticks=cells["shift"].unique())
    return figure


class Kind(NamedTuple):
    plot: Callable[[Question], Figure | None]
    caption: str = ""  # of a diagnostic, which is drawn for single comparisons only


FIGURES = {
    "answer": Kind(answer),
    "attribution": Kind(attribution),
    "scores": Kind(scores, "Scores"),
    "shares": Kind(shares, "Sampled shares, anchors and partners averaged"),
    "divergence": Kind(divergence, "Score against class divergence"),
    "distance": Kind(distance, "Score against input distance"),
    "drift": Kind(drift, "Class balance by domain"),
    "tradeoff": Kind(tradeoff, "ID against OOD"),
    "curves": Kind(curves, "Learning curves, before any correction of the last layer"),
    "invariance": Kind(
        invariance, "The mean KL divergence between domains' features, within each class"
    ),
}


def wanted_for(question: Question) -> list[str]:
    return [name for name, kind in FIGURES.items() if len(question.folds) == 1 or not kind.caption]
