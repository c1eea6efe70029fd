"""How well the recommendation chooses, judged afterwards by the test scores.

python -m benchmark.regret RESULTS

Regret is the best candidate's test score less the chosen one's, in points.
"""

from __future__ import annotations

import sys
from pathlib import Path

import pandas as pd

from reporting import loading
from reporting.recommendation import ERM, Candidate, Question


def choices(question: Question) -> dict[str, Candidate]:
    allowed = [
        Candidate(label)
        for label, runs in question.first.runs.items()
        if "test" not in str(runs.saw.iloc[0])
    ]
    return {
        "recommended": question.recommended or ERM,
        "highest on validation": max(allowed, key=lambda one: question.score(one, "val")),
        "always ERM": ERM,
    }


def main(folder: str) -> None:
    rows = []
    for question in loading.load(Path(folder))[0]:
        best = max(map(question.score, question.candidates))
        for rule, choice in choices(question).items():
            gain = 100 * question.gain(choice).mean
            rows.append(
                {
                    "fraction": question.first.shared["fraction"],
                    "rule": rule,
                    "regret": 100 * (best - question.score(choice)),
                    "gain": gain,
                    "below_erm": gain < 0,
                }
            )
    summary = (
        pd.DataFrame(rows)
        .groupby(["fraction", "rule"])
        .agg(
            studies=("regret", "size"),
            mean_regret=("regret", "mean"),
            largest_regret=("regret", "max"),
            below_erm=("below_erm", "sum"),
            lowest_gain=("gain", "min"),
        )
    )
    print(summary.round(1).to_string())


if __name__ == "__main__":
    main(sys.argv[1])
