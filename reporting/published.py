"""Published scores, in percent on each benchmark's target metric."""

from __future__ import annotations

from methods import STUDY_CRITERIA
from reporting.comparisons import Comparison

RESNET = "timm/resnet50.tv_in1k"
DENSENET = "timm/densenet121.tv_in1k"
DISTILBERT = "distilbert/distilbert-base-uncased"
Key = tuple[str, str | None, str | None]  # method, resample, criterion

# The rows of LISA's tables. On domain shifts its LISA is same-class mixup.
MAIN: dict[str, Key] = {
    "ERM": ("erm", None, None),
    "UW": ("resampling", "group", None),
    "IRM": ("irm", "domain", None),
    "CORAL": ("coral", "domain", None),
    "GroupDRO": ("group_dro", "group", None),
    "DomainMix": ("domain_mix", "domain", None),
    "Fish": ("fish", "domain", None),
    "MMD": ("mmd", "domain", None),
    "DANN": ("dann", "domain", None),
    "LISA": ("lisa", None, None),
    "LISA + UW": ("lisa", "group", None),
    "LISA, any domain": ("selective_mixup", None, "same_class"),
}
ABLATION: dict[str, Key] = {
    "ERM": MAIN["ERM"],
    "Vanilla mixup": ("mixup", None, None),
    "Vanilla mixup + UW": ("mixup", "group", None),
    "In-group mixup": ("selective_mixup", None, "same_class_same_domain"),
    "In-group mixup + UW": ("selective_mixup", "group", "same_class_same_domain"),
} | {name: key for name, key in MAIN.items() if name.startswith("LISA")}

_GROUPS = ["ERM", "UW", "IRM", "CORAL", "GroupDRO", "DomainMix", "Fish", "LISA + UW"]
_DOMAINS = ["ERM", "IRM", "CORAL", "DomainMix", "Fish", "LISA, any domain"]
# Yao et al. 2022, tables 2 and 4. Its code balances the groups of the four-group datasets.
# Scores that came from another model or method than ours are left out:
# - Camelyon17's DenseNets were trained from scratch.
# - On WILDS' domain shifts, GroupDRO's groups were the domains, and ours are (class, domain).
# - On CivilComments, every method but ERM drew or weighed by other groups than our rarest identity.
LISA = {
    ("cmnist", "resnet50", RESNET): (_GROUPS, [0.0, 66.0, 70.3, 69.5, 68.6, 48.0, 35.6, 73.3]),
    ("waterbirds", "resnet50", RESNET): (_GROUPS, [63.7, 88.0, 75.6, 79.8, 90.6, 53.0, 64.0, 89.2]),
    ("celeba", "resnet50", RESNET): (_GROUPS, [47.8, 83.3, 77.8, 76.9, 87.2, 65.6, 61.2, 89.3]),
    ("civilcomments", "bert", DISTILBERT): (["ERM"], [56.0]),
    ("fmow", "densenet121", DENSENET): (_DOMAINS, [32.3, 30.0, 31.7, 34.2, 34.6, 35.5]),
    ("rxrx1", "resnet50", RESNET): (_DOMAINS, [29.9, 8.2, 28.4, 30.8, 10.1, 31.9]),
    ("amazon", "bert", DISTILBERT): (_DOMAINS, [53.8, 52.4, 52.9, 53.3, 53.3, 54.7]),
    # Each of its training contexts has one class, so both ways of grouping agree.
    ("metashift", "resnet50", RESNET): (
        [*_DOMAINS, "GroupDRO"],
        [52.1, 51.8, 47.6, 51.3, 49.2, 54.2, 51.9],
    ),
}
# Teney et al. 2024, read off figure 2 to about half a point. Criteria are in the study's order.
FIGURE_2: dict[Key, float] = {
    ("erm", None, None): 58.5,
    ("mixup", None, None): 52.3,
    ("resampling", "class", None): 64.0,
    ("resampling", "domain", None): 60.9,
    ("resampling", "group", None): 85.0,
} | {
    (name, None, criterion): score
    for name, scores in (
        ("selective_sampling", [58.8, 64.2, 58.6, 60.8, 73.4, 83.6, 64.0]),
        ("selective_mixup", [60.0, 55.8, 55.8, 61.0, 78.8, 84.5, 43.0]),
    )
    for criterion, score in zip(STUDY_CRITERIA, scores, strict=False)
}


def scores_for(comparison: Comparison) -> dict[str | None, str]:
    """By method label. Empty unless the data, the model and the metric are the published ones."""
    shared = comparison.shared
    key = shared["dataset"], shared["model"], shared["encoder"]
    official = comparison.data["origin"] == "official" and comparison.data["own_scoring"]
    same_rows = shared["fraction"] == 1 and shared["shift"] in (None, 1.12)
    published_size = 256 if shared["dataset"] == "rxrx1" else 224
    same_size = shared.get("image_size") in (None, published_size)
    same_pooling = shared.get("pooling") in (None, "first")
    if not (official and same_rows and same_size and same_pooling):
        return {}
    if key == ("waterbirds", "linear", RESNET):
        return {comparison.find(*row): f"{score} (Teney et al.)" for row, score in FIGURE_2.items()}
    rows, scores = LISA.get(key, ([], []))
    return {
        comparison.find(*MAIN[row]): f"{score} (Yao et al.)"
        for row, score in zip(rows, scores, strict=True)
    }
