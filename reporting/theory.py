"""The papers' theorems in closed form, checked against simulation with the real sampler."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import entr, ndtr

from common import files
from methods import Array, GroupIndex, Sampler, Streams, mixup, variant
from reporting import canvas
from reporting.canvas import COLOURS, key, panels
from reporting.comparisons import family
from reporting.markup import table

ROWS, MINORITY = 200_000, 0.025  # LISA's alpha: the share of each of the two minority groups
CLASS_GAP, DOMAIN_DIRECTION = np.array([2.4, 0.0]), np.array([0.28, 0.96])
UNSEEN_DOMAIN = -0.5  # where it lies on the line from domain 0 to domain 1
STRATEGIES = {
    "ERM": variant("erm"),
    "mixup": variant("mixup"),
    "LISA I: same class": variant("selective_mixup", criterion="same_class_diff_domain"),
    "LISA II: same domain": variant("selective_mixup", criterion="diff_class_same_domain"),
}


def partner_classes(shares: Array, rule: str) -> Array:
    """Class shares of different-class partners, uniform over "examples" or over "classes"."""
    if rule == "classes":
        return (1 - shares) / (shares.shape[-1] - 1)
    odds = shares / (1 - shares)
    return shares * (odds.sum(axis=-1, keepdims=True) - odds)


def entropy_with_partners(shares: Array, rule: str) -> Array:
    return entr((shares + partner_classes(shares, rule)) / 2).sum(axis=-1)


def simulated_entropy(shares: Array) -> float:
    labels = np.repeat(np.arange(len(shares)), np.rint(ROWS * shares).astype(int))
    method = variant("selective_sampling", criterion="diff_class")
    sampler = Sampler(GroupIndex(labels, np.zeros_like(labels)), method)
    return entr(np.bincount(labels[sampler.draw(Streams(0, 0, 1, ROWS)).ravel()]) / ROWS).sum()


def closed_form(strategy: str, gap: float) -> tuple[Array, float]:
    """Slope and threshold of least squares on infinite data (LISA's appendix B.2 to B.4)."""
    domain_gap = gap * DOMAIN_DIRECTION
    kept_variance, lambda_variance = 0.6, 0.05  # under Beta(2, 2)
    if strategy.startswith("LISA"):
        spread = (lambda_variance if "class" in strategy else 0.25) / kept_variance
        direction = CLASS_GAP
    else:  # plain mixup shrinks both covariances alike, which leaves ERM's solution
        spread = 2 * MINORITY * (1 - 2 * MINORITY)
        direction = CLASS_GAP + (1 - 4 * MINORITY) * domain_gap
    slope = np.linalg.solve(np.eye(2) + spread * np.outer(domain_gap, domain_gap), direction)
    return slope, slope @ (CLASS_GAP + domain_gap) / 2


def simulate(strategy: str, gap: float) -> tuple[Array, float]:
    shares = np.array([0.5 - MINORITY, MINORITY, MINORITY, 0.5 - MINORITY])
    y, domain = np.divmod(np.repeat(np.arange(4), np.rint(ROWS * shares).astype(int)), 2)
    noise = np.random.default_rng(0).standard_normal((len(y), 2))
    x = noise + np.outer(y, CLASS_GAP) + gap * np.outer(domain, DOMAIN_DIRECTION)
    streams = Streams(0, 0, 1, ROWS)
    rows = Sampler(GroupIndex(y, domain), STRATEGIES[strategy]).draw(streams)[:, 0]
    examples = np.column_stack([x, np.ones(len(y)), y])
    mixed = mixup(examples[rows[0]], examples[rows[-1]], streams.lambdas(2.0).T)
    fit = np.linalg.lstsq(mixed[:, :3], mixed[:, 3])[0]
    return fit[:2], 0.5 - fit[2]


def worst_error(slope: Array, threshold: float, gap: float, domains: list[float]) -> float:
    """The largest of appendix B.1's per-group errors."""
    margins = [
        (2 * y - 1) * (slope @ (y * CLASS_GAP + d * gap * DOMAIN_DIRECTION) - threshold)
        for y in (0, 1)
        for d in domains
    ]
    return ndtr(-min(margins) / np.linalg.norm(slope))


def _theorem_3_1(folder: Path) -> list[str]:
    rules = {
        "examples": ("partner uniform over examples (as stated; used here)", "-"),
        "classes": ("partner's class uniform (as proved)", "--"),
    }
    blue = COLOURS["selective sampling"]
    legend = [
        key("the data", COLOURS["baselines"], "", "-"),
        *(key(name, blue, "", line) for name, line in rules.values()),
    ]
    legend.append(key("the sampler", blue, "o"))
    title = "Theorem 3.1: different-class pairs even out the classes"
    figure, axes = panels(title, 3, (2.2, 2.2), legend=legend)
    for axis, classes in zip(axes, (2, 3, 10), strict=True):
        shares = np.linspace(1, 0.3, 60)[:, None] ** (np.arange(classes) * 3 / classes**0.5)
        shares /= shares.sum(axis=1, keepdims=True)
        axis.plot(shares[:, 0], entr(shares).sum(axis=1), color=COLOURS["baselines"])
        for rule, (_, line) in rules.items():
            axis.plot(shares[:, 0], entropy_with_partners(shares, rule), line, color=blue)
        simulated = [simulated_entropy(one) for one in shares[::8]]
        axis.plot(shares[::8, 0], simulated, "o", color=blue, markersize=4)
        axis.set_title(f"{classes} classes")
        axis.set(xlabel="share of the largest class", ylabel="class entropy (nats)")
    canvas.save(figure, folder / "theorem_3_1")

    trials, rows = np.random.default_rng(0).dirichlet(np.ones(5), 100_000), []
    for rule, (name, _) in rules.items():
        partners = partner_classes(np.array([0.7, 0.2, 0.1]), rule)
        fell = entropy_with_partners(trials, rule) < entr(trials).sum(1)
        row = {
            "rule": name,
            "partners of classes (0.7, 0.2, 0.1)": ", ".join(f"{one:.4f}" for one in partners),
            "entropy fell, of 100,000 random 5-class cases": int(fell.sum()),
        }
        rows.append(row)
    intro = (
        "The theorem is stated for one rule and proved for another. They agree for two classes "
        "only."
    )
    return [
        "## Theorem 3.1 of Teney et al.",
        intro,
        "![Theorem 3.1](theorem_3_1.png)",
        table(pd.DataFrame(rows), folder / "theorem_3_1"),
    ]


def _lisa_theorems(folder: Path) -> list[str]:
    cases = {
        "Theorem 1: worst training group": [0.0, 1.0],
        "Theorem 2: worst class of an unseen domain": [UNSEEN_DOMAIN],
    }
    looks = {
        name: key(name, COLOURS[family(method)], marker, "-", fillstyle="none")
        for (name, method), marker in zip(STRATEGIES.items(), "sxoD", strict=True)
    }
    title = "LISA's Gaussian model: closed form (lines) and the real sampler (marks)"
    figure, axes = panels(title, 2, (3.0, 2.6), legend=list(looks.values()))
    gaps, rows = np.linspace(0, 6, 61), []
    for name, look in looks.items():
        fits = {gap: simulate(name, gap) for gap in gaps[::10]}
        for axis, (case, domains) in zip(axes, cases.items(), strict=True):
            exact = np.array([100 * worst_error(*closed_form(name, d), d, domains) for d in gaps])
            drawn = np.array([100 * worst_error(*fit, d, domains) for d, fit in fits.items()])
            axis.plot(gaps, exact, color=look.get_color(), linewidth=1)
            axis.plot(gaps[::10], drawn, look.get_marker(), c=look.get_color(), fillstyle="none")
            axis.set(title=case, xlabel="distance between the training domains", ylabel="error (%)")
            row = {
                "case": case,
                "method": name,
                "closed form at distance 4 (%)": round(exact[40], 1),
                "simulated (%)": round(drawn[4], 1),
                "largest gap (points)": round(abs(exact[::10] - drawn).max(), 2),
            }
            rows.append(row)
    canvas.save(figure, folder / "lisa_theorems")
    intro = (
        f"Least squares on {ROWS:,} pairs of unit Gaussians, with a class gap of {CLASS_GAP[0]} "
        f"and two minority groups of {MINORITY:.1%} each. The unseen domain lies half a domain "
        "gap beyond domain 0. Errors follow appendix B.1, because the paper's equations 5 to 7 "
        "assume empty minority groups."
    )
    return [
        "## Theorems 1 and 2 of Yao et al.",
        intro,
        "![Theorems 1 and 2](lisa_theorems.png)",
        table(pd.DataFrame(rows), folder / "lisa_theorems"),
    ]


def write(folder: Path) -> str:
    text = "\n\n".join(["# Theory", *_theorem_3_1(folder), *_lisa_theorems(folder)]) + "\n"
    files.write(folder / "theory.md", text)
    return f"{text}\nWritten to {folder / 'theory.md'}"
