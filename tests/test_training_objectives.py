"""Each baseline and correction against a small case worked out another way."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import by_label, run, save_npz, stack_for
from scipy.special import softmax

from common.dataset import assemble
from common.forecast import recent_shares
from common.settings import Settings
from methods import GroupIndex, Sampler, variant
from training import corrections
from training.objectives import OBJECTIVES, Batch, Setup

Y = torch.tensor([0, 1, 0, 1, 1, 0, 0, 1, 1])
DOMAIN = torch.tensor(
    [0, 0, 0, 1, 1, 1, 1, 2, 3]
)  # domains 2 and 3 have too few rows for statistics
PARTS = [DOMAIN == 0, DOMAIN == 1]


def case(name, spare_domains=0, **fields):
    """An objective for two runs, with their features and logits."""
    torch.manual_seed(0)
    spare = np.arange(4, 4 + spare_domains)
    index = GroupIndex(np.append(Y, spare * 0), np.append(DOMAIN, spare))
    model = stack_for(Settings("linear", 1, 9, 1), (3,), [0, 1])
    objective = OBJECTIVES[name](
        Setup(model, [Sampler(index, variant(name, **fields))] * 2, [0, 1])
    )
    batch = Batch(
        None,
        Y.expand(2, 1, 9),
        torch.ones(2, 1, 9),
        torch.tensor(index.group[:9]).long().expand(2, 9),
    )
    return objective, batch, torch.randn(2, 9, 3, requires_grad=True), torch.randn(2, 2, 9), model


def irm(_, logits):
    def slope(row):
        scale = torch.ones((), requires_grad=True)
        return torch.autograd.grad(F.cross_entropy(logits[row] * scale, Y[row]), scale)[0]

    pairs = [itertools.combinations(part.nonzero()[:, 0], 2) for part in PARTS]
    return np.mean([np.mean([slope(a) * slope(b) for a, b in domain]) for domain in pairs])


def coral(features, _):
    a, b = (features[part] for part in PARTS)
    return ((a.mean(0) - b.mean(0)) ** 2).mean() + ((a.T.cov() - b.T.cov()) ** 2).mean()


def mmd(features, _):
    scale, (a, b) = (
        (torch.cdist(features, features) ** 2).mean(),
        (features[part] for part in PARTS),
    )

    def kernel(u, v):
        return np.mean(
            [torch.exp(-(torch.cdist(u, v) ** 2) / (width * scale)).mean() for width in (0.5, 1, 2)]
        )

    return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)


@pytest.mark.parametrize("spare_domains", [0, 20])
@pytest.mark.parametrize("penalty", [irm, coral, mmd])
def test_penalties_and_their_warm_up(penalty, spare_domains):
    objective, batch, features, logits, _ = case(penalty.__name__, spare_domains, penalty=3.0)
    for done, weight in ((0.05, 1.5), (0.8, 3)):
        expected = [
            F.cross_entropy(z.T, Y) + weight * penalty(h, z.T)
            for h, z in zip(features.detach(), logits, strict=True)
        ]
        assert objective.loss(features, logits, batch, done).tolist() == pytest.approx(
            list(map(float, expected)), abs=1e-5
        )


def test_group_dro_weights_grow_with_each_groups_loss():
    objective, batch, features, logits, _ = case("group_dro", penalty=0.5)
    losses = torch.stack(
        [
            F.cross_entropy(logits[1].T[rows], Y[rows])
            for rows in F.one_hot(batch.groups[1]).T.bool()
        ]
    )
    weights = torch.ones(6) / 6
    for _ in range(3):
        weights = weights * (0.5 * losses).exp()
        weights /= weights.sum()
        assert objective.loss(features, logits, batch, 0.5)[1].item() == pytest.approx(
            (weights @ losses).item()
        )


def test_dann_trains_its_critic_and_reverses_the_gradient_of_the_features():
    objective, batch, features, logits, _ = case("dann", penalty=2.0)
    objective.loss(features, logits, batch, 1.0).sum().backward()
    inner, inner_bias, outer, outer_bias, h = (
        t[1].detach().requires_grad_() for t in (*objective.state, features)
    )
    F.cross_entropy(
        F.linear(F.linear(h, inner, inner_bias[:, 0]).relu(), outer, outer_bias[:, 0]), DOMAIN
    ).backward()
    torch.testing.assert_close(features.grad[1], -2 * h.grad)
    torch.testing.assert_close(objective.state[0].grad[1], inner.grad)


def test_fish_keeps_a_share_of_five_inner_steps():
    objective, *_, model = case("fish", penalty=0.5)
    start, moved = model.weight.detach().clone(), []
    for step in range(91, 101):
        model.weight.data += 1
        objective.after_step(step, 100)
        moved.append((model.weight - start).mean().item())
    assert moved == pytest.approx([1, 2, 3, 4, 0.5, 1.5, 2.5, 3.5, 4.5, 1], abs=1e-5)


@pytest.mark.parametrize(
    "adjust, counts", [("class", [[5, 6]] * 4), ("group", [[3, 2], [3, 3], [1, 2], [1, 2]])]
)
def test_logit_adjustment_adds_the_smoothed_log_prior(adjust, counts):
    objective, batch, features, logits, _ = case("logit_adjustment", adjust=adjust)
    expected = F.cross_entropy(logits[0].T + torch.tensor(counts).log()[DOMAIN], Y)
    assert objective.loss(features, logits, batch, 0.5)[0].item() == pytest.approx(expected.item())


def test_no_baseline_is_silently_erm_in_a_short_run():
    save_npz()
    results = run(
        "--dataset data.npz --model mlp --method erm baselines --resample domain --steps 6 --lr "
        "0.05"
    )
    assert by_label(results, "invariance").nunique() == len(results) == 8


def test_robust_methods_beat_erm_on_the_worst_group():
    found = by_label(
        run("--dataset gaussian --method erm group_dro dfr subsampling logit_adjustment")
    )
    assert (found.drop("erm") > found["erm"] + 0.25).all()


def test_dfr_is_scored_on_validation_rows_it_was_not_fitted_to():
    rng = np.random.default_rng(0)
    save_npz(x=rng.standard_normal((600, 400)))  # pure noise, which a refit can memorise
    (result,) = run("--dataset data.npz --method dfr --steps 20")
    assert result["chosen"]["val"]["rows"] < 0.7


@pytest.mark.parametrize("validation_labels", [[0, 1], [0, 0, 0, 0]])
def test_dfr_is_skipped_when_validation_is_tiny(validation_labels, capsys):
    y = np.append(validation_labels, np.arange(600 - len(validation_labels)) % 2)
    save_npz(
        y=y, split=np.where(np.arange(600) < len(validation_labels), 1, np.arange(600) // 300 * 2)
    )
    assert len(run("--dataset data.npz --method erm dfr label_shift --steps 5")) == 2
    assert "cannot run: the validation split is too small" in capsys.readouterr().out


@pytest.mark.parametrize("target, least_gain", [([0.6, 0.3, 0.1], -0.003), ([0.1, 0.2, 0.7], 0.1)])
def test_label_shift_gains_under_a_shift_and_costs_little_without(target, least_gain):
    rng, source = np.random.default_rng(0), np.array([0.6, 0.3, 0.1])

    def sample(shares, rows):
        y = rng.choice(3, rows, p=shares)
        bayes = 1.2 * (rng.standard_normal((rows, 3)) + 1.2 * np.eye(3)[y]) + np.log(source)
        return 2.5 * bayes, y  # overconfident

    validation, (logits, y) = sample(source, 3000), sample(target, 20_000)
    factor, bias = corrections.label_shift(*validation, logits)
    assert factor == pytest.approx(0.4, abs=0.04)
    assert ((factor * logits + bias).argmax(1) == y).mean() - (
        logits.argmax(1) == y
    ).mean() > least_gain
    assert softmax(factor * logits + bias, axis=1).mean(0) == pytest.approx(target, abs=0.12)


def test_recent_shares_follow_drift_and_ignore_noise():
    def forecast(shares):
        y = np.concatenate(
            [np.random.default_rng(year).random(3000) < share for year, share in enumerate(shares)]
        )
        years = np.repeat(np.arange(8, 8 + len(shares)), 3000)  # 10 sorts after 9
        split = np.append(np.zeros(len(y)), [1, 2])
        dataset = assemble(
            np.zeros((len(split), 1)),
            "vectors",
            np.append(y, [True] * 2),
            np.append(years, [9, 99]),
            split,
        )
        return recent_shares(dataset)[1], y.mean()

    assert forecast([0.1, 0.2, 0.3, 0.4])[0] == pytest.approx(0.5, abs=0.06)
    steady, pooled = forecast([0.3] * 4)
    assert steady == pytest.approx(pooled)
