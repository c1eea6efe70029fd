"""The report's figures. Each returns None where the runs cannot support it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import entr

from common.names import natural_key
from reporting import canvas
from reporting.canvas import COLOURS, MARKERS, ROW, bars, family_keys, key, panels, short
from reporting.comparisons import EFFECTS, Comparison, family, fit_line, share_tables

MOST_PANELS, MOST_NAMED_COLUMNS = 48, 24


def families(comparison: Comparison) -> pd.Series:
    return pd.Series({label: family(row) for label, row in comparison.methods.items()})


def attribution(comparison: Comparison) -> Figure | None:
    if not (rows := comparison.attribution):
        return None
    colours = ["#bbbbbb", COLOURS["selective sampling"], COLOURS["selective mixup"]]
    names = [
        "total: selective mixup - ERM",
        "resampling: selective sampling - ERM",
        "mixing: the rest",
    ]
    labels = [row["label"].removeprefix("selective_mixup ") for row in rows]
    title = f"{comparison.title}: where the gain over ERM comes from"
    figure, (axis,) = panels(
        title, 1, (6.4, 3 * ROW * len(rows) + 0.1), labels, list(map(key, names, colours))
    )
    for offset, effect, colour in zip((-0.26, 0, 0.26), EFFECTS, colours, strict=True):
        mean, low, high = 100 * np.array([row[effect] for row in rows]).T
        bars(axis, np.arange(len(rows)) + offset, mean, colour, low, high, thickness=0.72)
    axis.locator_params(axis="x", nbins=8)
    axis.axvline(0, color="black", linewidth=0.6)
    axis.set_xlabel(f"points of {comparison.target_name}, with 95% intervals paired by seed")
    return figure


def _bar_panels(
    comparison: Comparison, title: str, columns: dict[str, str], scale: float, unit: str
) -> Figure | None:
    columns = {name: heading for name, heading in columns.items() if comparison.means[name].count()}
    if not columns:
        return None
    kinds = families(comparison)
    size = (2.3, ROW * len(kinds) + 0.1)
    figure, axes = panels(
        f"{comparison.title}: {title}",
        len(columns),
        size,
        list(kinds.index),
        family_keys(kinds),
        gap=0.25,
    )
    for axis, (name, heading) in zip(axes, columns.items(), strict=True):
        mean, spread = scale * comparison.means[name], scale * comparison.spreads[name]
        bars(axis, np.arange(len(kinds)), mean, kinds.map(COLOURS), mean - spread, mean + spread)
        ends = (mean + spread.fillna(0)).fillna(0)
        limit = ends.max() * 1.22 or 1
        for row, (value, end) in enumerate(zip(mean, ends, strict=True)):
            text = (
                "diverged" if np.isnan(value) else f"{value:.1f}" if scale > 1 else f"{value:.3g}"
            )
            axis.text(end + 0.015 * limit, row, text, va="center", size=7)
        axis.set(title=heading, xlabel=unit, xlim=(0, limit))
        if scale > 1:
            axis.set_xticks([tick for tick in axis.get_xticks() if tick <= min(100, limit)])
    return figure


def scores(comparison: Comparison) -> Figure | None:
    scoring = comparison.scoring
    columns = {
        "id": "ID",
        "test_average": f"OOD: {short(scoring.average_name, 26)}",
        "test_worst": f"OOD: {scoring.worst_name}",
    }
    return _bar_panels(
        comparison,
        "mean and standard deviation over seeds",
        columns,
        100,
        f"{comparison.metric_name} (%)",
    )


def invariance(comparison: Comparison) -> Figure | None:
    return _bar_panels(
        comparison,
        "invariance",
        {"invariance": "smaller is more invariant"},
        1,
        "KL per dimension (nats)",
    )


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
    size = (
        min(3.6, max(2.0, 0.4 * max(table.shape[1] for table in tables.values()))),
        max(1.2, ROW * len(labels)),
    )
    figure, axes = panels(
        title, len(tables), size, labels, gap=0.2, bottom=0.45 + canvas.inches(named), right=1.0
    )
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
        axis.set_title(name + " (%)" * (count <= 10))
        for (row, column), share in np.ndenumerate(shares if count <= 10 else []):
            colour = "white" if abs(ratios[row, column]) > 2.6 else "black"
            axis.text(
                column, row, f"{100 * share:.1f}", ha="center", va="center", size=6.5, color=colour
            )
    scale = figure.colorbar(
        image, axes[-1].inset_axes((1.05, 0, 0.12 / size[0], 1)), label="against training data"
    )
    scale.set_ticks([-4, -2, 0, 2, 4], labels=["1/16", "1/4", "same", "4x", "16x"])
    return figure


def shares(comparison: Comparison) -> Figure:
    return share_map(
        f"{comparison.title}: what each method sampled",
        share_tables(comparison.data, comparison.sampled),
    )


def _dots(axis: Any, x: pd.Series, y: pd.Series, kinds: pd.Series) -> None:
    for name, colour in COLOURS.items():
        if (chosen := (kinds[x.index] == name).to_numpy()).any():
            size = 8 if name == "oracle" else 3.5
            axis.plot(
                x.to_numpy()[chosen],
                y.to_numpy()[chosen],
                MARKERS[name],
                color=colour,
                markersize=size,
                alpha=0.85,
            )


def _against(comparison: Comparison, measure: str, description: str) -> Figure | None:
    x, y, kinds = (
        comparison.per_domain[measure],
        100 * comparison.per_domain["score"],
        families(comparison),
    )
    domains = [domain for domain in y if y[domain].count() and x[domain].count()]
    if len(y) < 3 or not domains:
        return None
    shown = f" (the first {MOST_PANELS} of {len(domains):,})" * (len(domains) > MOST_PANELS)
    legend = [
        *family_keys(kinds, shapes=True),
        key("fit to selective sampling", COLOURS["selective sampling"], "", "-"),
    ]
    title, domains = f"{comparison.title}: by test domain{shown}", domains[:MOST_PANELS]
    figure, axes = panels(
        title,
        len(domains),
        (1.9, 1.6),
        legend=legend,
        columns=max(4, round(len(domains) ** 0.5)),
        bottom=0.6,
    )
    sampling = kinds[x.index] == "selective sampling"
    for axis, domain in zip(axes, domains, strict=True):
        _dots(axis, x[domain], y[domain], kinds)
        heading = short(comparison.data["scored"]["test"]["domains"][domain], 20)
        if line := fit_line(x[domain][sampling], y[domain][sampling]):
            ends = x[domain][sampling].agg(["min", "max"]).to_numpy()
            axis.plot(
                ends, line[0] * ends + line[1], color=COLOURS["selective sampling"], linewidth=1
            )
            heading += f"   r = {line[2]:.2f}"
        axis.set_title(heading)
        axis.locator_params(nbins=3)
    width, height = figure.get_size_inches()
    figure.supxlabel(description, size=canvas.FONT, y=0.1 / height)
    figure.supylabel(f"{comparison.metric_name} (%)", size=canvas.FONT, x=0.05 / width)
    return figure


def divergence(comparison: Comparison) -> Figure | None:
    return _against(
        comparison, "divergence", "KL(the test domain's classes || the sampled classes), in nats"
    )


def distance(comparison: Comparison) -> Figure | None:
    return _against(
        comparison,
        "distance",
        "mean distance from a test example to its nearest sampled training example",
    )


def drift(comparison: Comparison) -> Figure | None:
    data = comparison.data
    if len(data["domains"]) < 2:
        return None
    cells = pd.concat(map(pd.DataFrame, data["groups"].values()))
    cells = cells.groupby(["domain", "class"], as_index=False).rows.sum()
    cells["share"] = cells.rows / cells.groupby("domain").rows.transform("sum")
    order = sorted(set(cells.domain), key=lambda domain: natural_key(data["domains"][domain]))
    if len(data["classes"]) == 2:
        minority = np.bincount(
            data["groups"]["train"]["class"], data["groups"]["train"]["rows"]
        ).argmin()
        values, uniform = (100 * cells.share * (cells["class"] == minority)), 50.0
        unit = f"share of class {short(data['classes'][minority], 18)} (%)"
    else:
        values, uniform, unit = (
            entr(cells.share),
            np.log(len(data["classes"])),
            "class entropy (nats)",
        )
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
        axis.plot(
            np.flatnonzero(chosen),
            values[chosen],
            look.get_marker(),
            color=look.get_color(),
            markersize=4,
        )
    axis.axhline(uniform, color="black", linestyle=":", linewidth=0.8)
    axis.set_xticks(ticks, names, rotation=90)
    axis.set(ylabel=unit, xlim=(-0.5, len(order) - 0.5))
    return figure


def tradeoff(comparison: Comparison) -> Figure | None:
    means, kinds = 100 * comparison.means, families(comparison)
    if means["id"].count() < 2:
        return None
    rings = {"erm": "s", comparison.recommended: "o"}
    style: dict[str, Any] = {"markersize": 10, "fillstyle": "none"}
    rings = {label: marker for label, marker in rings.items() if label in kinds}
    legend = family_keys(kinds, shapes=True)
    legend += [
        key("recommended" if marker == "o" else "ERM", "black", marker, **style)
        for marker in rings.values()
    ]
    figure, axes = panels(f"{comparison.title}: ID against OOD", 2, (3.0, 2.6), legend=legend)
    for axis, name in zip(axes, ("average", "worst"), strict=True):
        _dots(axis, means["id"], means[f"test_{name}"], kinds)
        for label, marker in rings.items():
            axis.plot(
                means["id"][label], means[f"test_{name}"][label], marker, color="black", **style
            )
        axis.set(
            xlabel=f"ID {comparison.metric_name} (%)",
            title=f"OOD: {getattr(comparison.scoring, name + '_name')} (%)",
        )
    return figure


def curves(comparison: Comparison) -> Figure:
    kinds = families(comparison)
    legend = [
        *family_keys(kinds),
        key("ERM", COLOURS["baselines"], "", "--"),
        key("recommended", "#4d4d4d", "", "-", lw=2.4),
    ]
    figure, axes = panels(
        f"{comparison.title}: learning curves, mean over seeds", 2, (3.0, 2.6), legend=legend
    )
    for label, kind in kinds.items():
        curve, marked = 100 * comparison.curve(label), label in ("erm", comparison.recommended)
        style = {
            "linewidth": 2.4 if marked else 0.7,
            "linestyle": "--" if label == "erm" else "-",
            "zorder": 2 + marked,
        }
        for axis, name in zip(axes, ("val", comparison.target), strict=True):
            axis.plot(
                curve.index,
                curve[name].to_numpy(),
                color=COLOURS[kind],
                marker="." * (len(curve) == 1),
                **style,
            )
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
        axis.plot(
            line["shift"],
            100 * line["mean"],
            color=look.get_color(),
            marker=look.get_marker(),
            markersize=4,
            linewidth=1,
        )
    axis.set(xlabel="degree of shift", ylabel=f"{unit}, %", xticks=cells["shift"].unique())
    return figure


FIGURES: dict[Callable[[Comparison], Figure | None], str] = {
    attribution: "Attribution",
    scores: "Scores",
    shares: "Sampled shares, anchors and partners averaged",
    divergence: "Score against class divergence",
    distance: "Score against input distance",
    drift: "Class balance by domain",
    tradeoff: "ID against OOD",
    curves: "Learning curves, before any correction of the last layer",
    invariance: "Invariance: the mean KL divergence between domains' features, within each class",
}
