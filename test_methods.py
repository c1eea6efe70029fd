"""The sampler and the mixing rules, against answers worked out without them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from methods import (
    CRITERIA,
    Criterion,
    Group,
    GroupIndex,
    Sampler,
    SelectiveBatches,
    Streams,
    bin_finder,
    cutmix_masks,
    mixup,
    variant,
)

WATERBIRDS = [[3498, 184], [56, 1057]]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
tables = (
    st.integers(1, 5)
    .flatmap(
        lambda domains: st.lists(
            st.lists(st.integers(0, 4), min_size=domains, max_size=domains), min_size=1, max_size=5
        )
    )
    .filter(np.any)
)


def index_of(counts):
    counts = np.array(counts)
    cells = np.random.default_rng(0).permutation(np.repeat(np.arange(counts.size), counts.ravel()))
    return GroupIndex(*np.divmod(cells, counts.shape[1]))


def eligible(index, criterion):
    """(anchor, partner) truth table, read off the criterion's name."""
    allowed = np.ones((index.rows, index.rows), bool)
    for what, values in (("class", index.labels), ("domain", index.domains)):
        if f"same_{what}" in criterion:
            allowed &= values[:, None] == values
        if f"diff_{what}" in criterion:
            allowed &= values[:, None] != values
    return allowed


def drawn_shares(sampler, steps=4000):
    rows = sampler.draw(Streams(0, 0, steps, 64)).ravel()
    return np.bincount(sampler.index.group[rows], minlength=len(sampler.index.sizes)) / len(rows)


@seeded
@given(tables, st.sampled_from(list(CRITERIA)))
def test_partners_are_exactly_the_eligible_rows_each_equally_likely(counts, criterion):
    index = index_of(counts)
    for anchor, allowed in enumerate(eligible(index, criterion)):
        quantiles = (np.arange(max(allowed.sum(), 1)) + 0.5) / max(allowed.sum(), 1)
        partners = index.pairing(criterion).draw(np.full(len(quantiles), anchor), quantiles)
        assert sorted(partners) == (np.flatnonzero(allowed).tolist() or [anchor])


@seeded
@given(tables, st.sampled_from(list(CRITERIA)), st.sampled_from([None, "class", "domain", "group"]))
def test_drawn_pairs_and_exact_shares_match_enumeration(counts, criterion, resample):
    index = index_of(counts)
    sampler = Sampler(index, variant("selective_mixup", criterion=criterion, resample=resample))
    allowed = eligible(index, criterion)
    alone = ~allowed.any(axis=1)
    allowed[alone, alone] = True
    anchors, partners = sampler.draw(Streams(1, 0, 8, 16))
    assert allowed[anchors, partners].all()

    key = {
        None: np.arange(index.rows),
        "class": index.labels,
        "domain": index.domains,
        "group": index.group,
    }[resample]
    anchor_chance = 1 / np.bincount(key)[key] / len(set(key))
    partner_chance = anchor_chance @ (allowed / allowed.sum(axis=1, keepdims=True))
    assert sampler.shares == pytest.approx(
        np.bincount(index.group, (anchor_chance + partner_chance) / 2)
    )
    assert sampler.unpaired_share == pytest.approx(anchor_chance[alone].sum())


@pytest.mark.parametrize("name", ["selective_sampling", "selective_mixup"])
@pytest.mark.parametrize(
    "criterion, expected",
    [
        *(
            (name, [0.7295, 0.0384, 0.0117, 0.2204])
            for name in ("any", "same_class", "same_domain", "same_class_same_domain")
        ),
        ("diff_domain", [0.4921, 0.0741, 0.0079, 0.4259]),
        ("diff_class", [0.4750, 0.0250, 0.0252, 0.4748]),
        ("diff_class_diff_domain", [0.4750, 0.0250, 0.0250, 0.4750]),
        ("same_class_diff_domain", [0.3839, 0.3839, 0.1161, 0.1161]),
        ("diff_class_same_domain", [0.3706, 0.1294, 0.3706, 0.1294]),
    ],
)
def test_waterbirds_shares(name, criterion, expected):
    sampler = Sampler(index_of(WATERBIRDS), variant(name, criterion=criterion))
    assert sampler.shares == pytest.approx(expected, abs=6e-5)
    assert drawn_shares(sampler) == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize(
    "row, aim, expected",
    [
        (variant("resampling"), None, [0.25] * 4),
        (variant("lisa", resample="group"), None, [0.25] * 4),
        (variant("subsampling"), None, [0.25] * 4),
        (variant("resampling", resample="test"), [0, 1], [0, 0, 56 / 1113, 1057 / 1113]),
        (variant("fish"), None, [3498 / 7108, 184 / 2482, 56 / 7108, 1057 / 2482]),
    ],
)
def test_anchor_rules(row, aim, expected):
    sampler = Sampler(index_of(WATERBIRDS), row, np.array(aim))
    assert sampler.shares == pytest.approx(expected)
    assert drawn_shares(sampler, 20_000) == pytest.approx(expected, abs=0.012)


RULES = {
    "next domain": lambda anchor, partner: partner.domain == anchor.domain + 1,
    "either differs": lambda a, b: (a.label != b.label) | (a.domain != b.domain),
    "class 0": lambda anchor, partner: partner.label == 0,
    "aligned": lambda anchor, partner: partner.domain == anchor.label,
}


@seeded
@given(tables, st.sampled_from(list(RULES)))
def test_any_test_on_groups_draws_exactly_the_rows_that_pass(counts, name):
    index = index_of(counts)
    rows = Group(index.labels, index.domains, None, None)
    anchors = Group(index.labels[:, None], index.domains[:, None], None, None)
    allowed = np.broadcast_to(RULES[name](anchors, rows), (index.rows, index.rows)).copy()
    alone = ~allowed.any(axis=1)
    allowed[alone, alone] = True
    with mock.patch.dict(CRITERIA, rule=Criterion(RULES[name], on_groups=True)):
        pairing = index.pairing("rule")
    for anchor, row in enumerate(allowed):
        quantiles = (np.arange(row.sum()) + 0.5) / row.sum()
        assert sorted(pairing.draw(np.full(row.sum(), anchor), quantiles)) == list(
            np.flatnonzero(row)
        )
    chance = (allowed / allowed.sum(axis=1, keepdims=True)).mean(axis=0)
    assert pairing.partner_shares(index.sizes / index.rows) == pytest.approx(
        np.bincount(index.group, chance)
    )


def test_subsampling_uses_a_fixed_subset_per_seed():
    sampler = Sampler(index_of(WATERBIRDS), variant("subsampling"))
    first, later, other = (
        set(sampler.draw(Streams(seed, block, 200, 64)).ravel())
        for seed, block in ((0, 0), (0, 1), (1, 0))
    )
    assert len(first) == 4 * 56 and first == later != other


def test_theorem_3_1_reference_values():
    sampler = Sampler(
        index_of([[700], [200], [100]]), variant("selective_sampling", criterion="diff_class")
    )
    assert sampler.partner_shares == pytest.approx([0.2528, 0.4889, 0.2583], abs=1e-4)
    binary = index_of([[782], [218]])
    assert Sampler(binary, variant("selective_mixup", criterion="diff_class")).shares[
        0
    ] == pytest.approx(0.5)
    assert Sampler(binary, variant("mixup", resample="class")).shares[0] == pytest.approx(0.641)


@seeded
@given(st.lists(st.integers(1, 500), min_size=2, max_size=9))
def test_theorem_3_1_different_class_pairs_never_lower_the_entropy(sizes):
    before = np.array(sizes) / sum(sizes)
    after = Sampler(
        index_of([[size] for size in sizes]), variant("selective_sampling", criterion="diff_class")
    ).shares
    assert -after @ np.log(after) >= -before @ np.log(before) - 1e-12


def test_sampling_keeps_half_of_the_very_pairs_that_mixup_mixes():
    index = index_of(WATERBIRDS)
    pairs = Sampler(index, variant("selective_mixup")).draw(Streams(3, 0, 50, 32))
    (kept,) = Sampler(index, variant("selective_sampling")).draw(Streams(3, 0, 50, 32))
    assert (pairs[0] == Sampler(index, variant("erm")).draw(Streams(3, 0, 50, 32))[0]).all()
    assert kept.shape == (50, 32)
    for step in range(50):
        assert (
            np.bincount(kept[step], minlength=4795)
            <= np.bincount(pairs[:, step].ravel(), minlength=4795)
        ).all()


def test_lisa_tosses_one_coin_per_batch():
    index = index_of(WATERBIRDS)
    anchors, partners = Sampler(index, variant("lisa", p_sel=0.3)).draw(Streams(0, 0, 3000, 8))
    same_class = index.labels[anchors] == index.labels[partners]
    assert (same_class == same_class[:, :1]).all()
    assert (same_class != (index.domains[anchors] == index.domains[partners])).all()
    assert same_class.mean() == pytest.approx(0.3, abs=0.03)


def test_batches_for_domain_objectives_hold_few_domains():
    index = index_of(np.full((2, 200), 5))
    for name, most in (("irm", 4), ("fish", 1)):
        (rows,) = Sampler(index, variant(name)).draw(Streams(0, 0, 100, 32))
        assert max(len(set(batch)) for batch in index.domains[rows]) == most


def test_rxrx1_sized_index_needs_no_table_of_group_pairs():
    index = index_of(np.ones((1139, 33), int))
    for criterion in ("same_class_diff_domain", "diff_class_diff_domain"):
        sampler = Sampler(index, variant("selective_mixup", criterion=criterion, resample="group"))
        anchors, partners = sampler.draw(Streams(0, 0, 100, 72))
        assert (index.domains[anchors] != index.domains[partners]).all()
        assert sampler.shares == pytest.approx(np.full(37_587, 1 / 37_587))


@seeded
@given(st.lists(st.floats(0, 1), max_size=30))
def test_bin_finder_is_searchsorted(edges):
    edges = np.sort(edges)
    u = np.append(np.random.default_rng(0).random(200), edges[edges < 1])
    assert (bin_finder(edges)(u) == np.searchsorted(edges, u, "right")).all()


@pytest.mark.parametrize(
    "row, spread, marginal",
    [
        (variant("erm"), 2 * 0.05 * 0.9, True),
        (variant("mixup"), 2 * 0.05 * 0.9, True),
        (variant("selective_mixup", criterion="same_class_diff_domain"), 0.05 / 0.6, False),
        (variant("selective_mixup", criterion="diff_class_same_domain"), 0.25 / 0.6, False),
    ],
)
def test_least_squares_on_drawn_pairs_has_the_slopes_of_lisas_appendix_b(row, spread, marginal):
    index = index_of([[900_000, 100_000], [100_000, 900_000]])
    class_gap, domain_gap, root = (
        np.array([1.5, 0.5, 0]),
        np.array([1, -1, 2.0]),
        np.array([[1, 0.3, 0], [0, 1, 0.2], [0, 0, 1]]),
    )
    noise = np.random.default_rng(0).standard_normal((index.rows, 3)) @ root
    data = np.column_stack(
        [
            noise + np.outer(index.labels, class_gap) + np.outer(index.domains, domain_gap),
            index.labels,
        ]
    )
    chance = Streams(0, 0, 1, index.rows)
    rows = Sampler(index, row).draw(chance)[:, 0]
    covariance = np.cov(mixup(data[rows[0]], data[rows[-1]], chance.lambdas(2.0).T).T)
    fitted = np.linalg.solve(covariance[:3, :3], covariance[:3, 3])
    exact = np.linalg.solve(
        root.T @ root + spread * np.outer(domain_gap, domain_gap),
        class_gap + marginal * 0.8 * domain_gap,
    )
    assert fitted @ exact / np.linalg.norm(fitted) / np.linalg.norm(exact) > 0.9999


@pytest.mark.parametrize("lam", [0.0, 1.0])
def test_lambda_0_and_1_return_the_sources(lam):
    rng = np.random.default_rng(0)
    first, second = rng.random((2, 20, 7, 9))
    masks = cutmix_masks(np.full(20, lam), rng.random((20, 2)), 7, 9)
    for weight in (lam, masks):
        assert (mixup(first, second, weight) == (first if lam else second)).all()


def test_cutmix_pastes_one_whole_box():
    masks = cutmix_masks(np.full(200, 0.75), np.random.default_rng(0).random((200, 2)), 8, 12)
    assert ((~masks).sum(axis=(1, 2)) == 24).all() and ((~masks).any(axis=2).sum(axis=1) == 4).all()
    assert (~masks).any(axis=0).all()


Y, DOMAIN = np.arange(80) % 2, np.arange(80) // 40


def test_batch_sampler_gives_new_pairs_each_epoch():
    labels, domains = np.array(["cat", "dog"] * 20), ["in", "in", "out", "out"] * 10
    batches = SelectiveBatches(labels, domains, "selective_mixup", 8, criterion="diff_class")
    first, second = list(batches), list(batches)
    assert len(first) == 5 and first != second
    assert all((labels[batch[:8]] != labels[batch[8:]]).all() for batch in first)


def epoch_of(batches, workers=0):
    """Its batches, mixed."""
    loader = torch.utils.data.DataLoader(
        torch.arange(80.0), batch_sampler=batches, num_workers=workers
    )
    return [batches.mix(rows)[0].tolist() for rows in loader]


def test_an_epoch_depends_on_the_seed_and_its_number_alone():
    unbroken, with_workers, resumed = (SelectiveBatches(Y, DOMAIN, "lisa", 8) for _ in range(3))
    epochs = [epoch_of(unbroken) for _ in range(3)]
    assert [epoch_of(with_workers, workers=1) for _ in range(3)] == epochs
    resumed.sampler.set_epoch(2)  # as Lightning calls it
    assert epoch_of(resumed) == epoch_of(resumed) == epochs[2] != epochs[1]


TWO_RANKS = """
import json, sys, numpy as np, torch
from methods import SelectiveBatches
pairs = SelectiveBatches(np.arange(88) % 2, np.arange(88) // 44, "selective_mixup", 8)
torch.distributed.init_process_group("gloo", sys.argv[1], world_size=2, rank=int(sys.argv[2]))
print(json.dumps([list(pairs), pairs.mix(torch.arange(16.0))[0].tolist()]))
torch.distributed.destroy_process_group()
"""


def test_two_processes_get_different_whole_pairs(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-c", TWO_RANKS, (tmp_path / "store").as_uri()]
    options = {"cwd": Path(__file__).parent, "env": os.environ | loopback}
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, **options) for rank in "01"]
    batches, mixed = zip(*(json.loads(one.communicate()[0]) for one in ranks), strict=True)
    rows = np.array(batches)
    assert rows.shape == (2, 6, 16) and (rows[..., :8] % 2 != rows[..., 8:] % 2).all()
    assert len(np.unique(rows.reshape(12, 16), axis=0)) == 12 and mixed[0] != mixed[1]


def test_mix_takes_integer_labels_one_hot_labels_and_bytes():
    labels = np.arange(80) % 3
    batches = SelectiveBatches(labels, DOMAIN, "selective_mixup", 8)
    y = torch.as_tensor(labels[next(iter(batches))])
    images = (100 * y).byte().view(-1, 1, 1, 1)
    forms = y, y[:, None], torch.nn.functional.one_hot(y, 3)
    expected, mixed_images, *mixed = batches.mix(torch.eye(3)[y], images, *forms)
    assert all(one.equal(expected) for one in mixed) and expected.max() < 1
    assert mixed_images.dtype == torch.uint8
    assert (mixed_images.flatten() - expected @ torch.tensor([0.0, 100, 200])).abs().max() <= 0.5
    with pytest.raises(ValueError, match="not among the labels"):
        batches.mix(y - 1)
    with pytest.raises(ValueError, match="a whole batch of 16"):
        batches.mix(y[:8])


def test_cutmix_labels_are_the_pasted_area():
    batches = SelectiveBatches(Y, DOMAIN, "selective_mixup", 8, mix="cutmix")
    y = torch.as_tensor(Y[next(iter(batches))])
    images, targets = batches.mix(y.byte().view(-1, 1, 1, 1).expand(-1, 3, 9, 12), y)
    assert images.shape == (8, 3, 9, 12) and len(targets.unique()) > 4
    torch.testing.assert_close(images.float().mean((1, 2, 3)), targets[:, 1])


@pytest.mark.parametrize(
    "domains",
    [
        pd.Series(["north", None] * 40),
        pd.Series([7, None] * 40, dtype="Int64"),
        pd.Series([True, None] * 40, dtype="boolean"),
        pd.DataFrame({"site": pd.Categorical(["north", None] * 40)}),
        torch.tensor([[0.5], [np.nan]] * 40),
        ["None", None] * 40,
    ],
)
def test_columns_come_in_many_forms_and_missing_domains_are_one_domain(domains):
    labels = pd.DataFrame({"y": DOMAIN})
    expected = list(SelectiveBatches(DOMAIN, Y, "lisa", 8))
    assert list(SelectiveBatches(labels, domains, "lisa", 8)) == expected


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"domains": DOMAIN[:50]}, "labels has 80 rows, but domains has 50"),
        ({"labels": np.eye(2)[Y]}, "labels needs one value per row"),
        ({"labels": [1, None] * 40}, "labels has missing values"),
        ({"domains": None, "criterion": "diff_domain"}, "no example has a diff_domain partner"),
        ({"criterion": "other_class"}, "no criterion 'other_class'"),
        ({"name": "erm", "mix": "cutmix"}, "does not mix"),
        ({"name": "irm"}, "more than a way to sample"),
        ({"rank": 1}, "together"),
    ],
)
def test_batch_sampler_names_what_is_wrong(changes, message):
    with pytest.raises(ValueError, match=message):
        SelectiveBatches(**{"labels": Y, "domains": DOMAIN, "name": "selective_mixup"} | changes)


@pytest.mark.parametrize("page", ["README.md", "docs/own-loop.md"])
def test_the_documented_loops_learn_with_methods_py_alone(tmp_path, page):
    repo = Path(__file__).parent
    examples = re.findall(r"```python\n(.*?)```", (repo / page).read_text(), re.DOTALL)
    ours = [one for one in examples if "SelectiveBatches" in one and "Lightning" not in one]
    shutil.copy(repo / "methods.py", tmp_path)
    check = "assert (model(x).argmax(1) == y)[y != domain].float().mean() > 0.85"
    script = "\n".join(["import torch; torch.manual_seed(0)", *ours, check])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
