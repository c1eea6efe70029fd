"""The stacked trainer against plain PyTorch, and the promises that make comparisons fair."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import by_label, job_for, load, read_results, refused, run, save_npz, scores, stack_for
from torch import nn

import methods
import train
from common import grid
from common.dataset import assemble
from common.settings import Run, Settings
from inputs.tensors import Images, Ragged, Tokens, Vectors, augment
from methods import BOXES, STUDY, Streams, cutmix_masks, variant
from models import Linear, Stack
from reporting import published
from training import evaluation
from training.batches import BLOCK_EXAMPLES
from training.in_place import SHORTEST_VECTOR

CPU, STEPS, BATCH = torch.device("cpu"), 6, 8


def plain_model(name, state):
    """Stock modules holding one run's weights: the body and the head."""
    head = nn.Linear(*state["weight"].shape[::-1])
    head.load_state_dict({"weight": state["weight"], "bias": state["bias"][:, 0]})
    if name == "linear":
        return nn.Identity(), head
    if name == "bag":
        return nn.EmbeddingBag.from_pretrained(
            state["body.table"].clone(), freeze=False, mode="sum"
        ), head
    if name == "mlp":
        hidden = nn.Linear(*state["body.weight"].shape[::-1])
        hidden.load_state_dict({"weight": state["body.weight"], "bias": state["body.bias"][:, 0]})
        return nn.Sequential(hidden, nn.ReLU()), head
    layers = []
    for block, channels in enumerate((3, 32, 32, 32)):
        conv, norm = nn.Conv2d(channels, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)
        conv.load_state_dict({"weight": state[f"body.blocks.{block}.weight"].permute(0, 3, 1, 2)})
        layers += [conv, norm, nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), head


@pytest.mark.parametrize(
    "model, optimizer, mix",
    [
        ("linear", "sgd", None),
        ("linear", "adam", "mixup"),
        ("wide linear", "sgd", "mixup"),
        ("wide linear", "adamw", None),
        ("mlp", "adamw", "mixup"),
        ("mlp", "sgd", "manifold"),
        ("bag", "adam", "mixup"),
        ("bag", "sgd", None),
        ("cnn", "sgd", "mixup"),
        ("cnn", "sgd", "cutmix"),
    ],
)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_stack_equals_a_plain_loop_step_for_step(model, optimizer, mix, classes):
    rng = np.random.default_rng(0)
    y, domain, split = (
        rng.integers(classes, size=90),
        rng.integers(2, size=90),
        np.repeat([0, 1, 2], 30),
    )
    shape = {"cnn": (3, 18, 18), "wide linear": (SHORTEST_VECTOR,)}.get(model, (5,))
    x, model = rng.standard_normal((90, *shape), np.float32), model.removeprefix("wide ")
    if model == "bag":
        x = rng.integers(20, size=(90, 4))
        inputs = Tokens(Ragged(x.ravel(), np.full(90, 4)), 20)
    else:
        inputs = (
            Images(x.transpose(0, 2, 3, 1).copy(), [0.0] * 3, [1.0] * 3, CPU)
            if model == "cnn"
            else Vectors(x, CPU)
        )
    dataset, x = assemble(x, "vectors", y, domain, split), torch.from_numpy(x)
    rows = (
        [variant("lisa", mix=mix), variant("mixup", mix=mix, resample="class")]
        if mix
        else STUDY[0:7:6]
    )
    runs = [Run(row, 0.01, seed) for seed, row in enumerate(rows)]

    for steps in (1, 2, STEPS):
        settings = Settings(model, steps, BATCH, steps, optimizer, weight_decay=0.01)
        stacked = train.train(job_for(dataset, settings, inputs, CPU), runs, lambda _: None).model
        for position, one in enumerate(runs):
            sampler = grid.sampler(one.method, dataset)
            start = stack_for(settings, inputs.shape, [one.seed], sampler.class_shares)
            body, head = plain_model(
                model, {name: value[0] for name, value in start.tensors().items()}
            )
            options = {"lr": 0.01, "weight_decay": 0.01} | (
                {"momentum": 0.9} if optimizer == "sgd" else {}
            )
            stock = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[
                optimizer
            ]
            stock = stock([*body.parameters(), *head.parameters()], **options)
            chance = Streams(one.seed, 0, BLOCK_EXAMPLES // BATCH, BATCH)
            for step in range(steps):
                a, b = sampler.draw(chance)[[0, -1], step]
                lam = torch.tensor(chance.lambdas(2.0)[step] if mix else np.ones(BATCH)).float()
                if mix == "cutmix":
                    kept = torch.from_numpy(
                        cutmix_masks(lam.numpy(), chance.uniform(BOXES, 2)[step], 18, 18)
                    )
                    features, lam = (
                        body(torch.where(kept[:, None], x[a], x[b])),
                        kept.float().mean((1, 2)),
                    )
                elif mix == "manifold" or model == "bag":
                    features = torch.lerp(body(x[b]), body(x[a]), lam[:, None])
                else:
                    features = body(torch.lerp(x[b], x[a], lam.view(-1, *[1] * (x.ndim - 1))))
                first, second = (
                    F.cross_entropy(head(features), torch.tensor(y[i]), reduction="none")
                    for i in (a, b)
                )
                stock.zero_grad()
                (lam * first + (1 - lam) * second).mean().backward()
                stock.step()
            expected = head(body.eval()(x)).detach().numpy()
            assert (
                pytest.approx(expected, abs=2e-4)
                == evaluation.logits_of(stacked, inputs, slice(0, 90))[position].T
            )


def test_long_vectors_of_two_classes_are_not_copied_into_batches(monkeypatch):
    save_npz(rows=4000, shape=(SHORTEST_VECTOR,))
    monkeypatch.setattr(Vectors, "take_mixed", None)
    (result,) = run("--dataset data.npz --method lisa --steps 200")
    assert scores(result)["test_average"] > 0.7


def test_an_edited_linear_body_is_not_skipped(monkeypatch):
    save_npz(rows=4000, shape=(SHORTEST_VECTOR,))
    monkeypatch.setattr(Linear, "forward", lambda _, x: -x)
    (result,) = run("--dataset data.npz --method lisa --steps 200")
    assert scores(result)["test_average"] > 0.7


def test_a_bag_trains_through_batches_that_hold_no_word():
    pd.DataFrame({"text": ["red", "blue", *["?"] * 98] * 4, "y": [0, 1] * 200}).to_csv(
        "t.csv", index=False
    )
    (result,) = run("--dataset t.csv --label y --text text --method erm --steps 200 --batch-size 2")
    assert result["diverged"] is None and result["history"][-1]["step"] == 200


@pytest.mark.parametrize(
    "flags, decay",
    [
        ("", 0.1),
        ("--optimizer adam", 0),
        ("--optimizer sgd", 0),
        ("--optimizer sgd --weight-decay 0.1", 0.1),
    ],
)
def test_adamws_default_decay_is_not_given_to_another_optimiser(flags, decay):
    pd.DataFrame({"text": ["red", "blue"] * 50, "y": [0, 1] * 50}).to_csv("t.csv", index=False)
    (result,) = run(f"--dataset t.csv --label y --text text --method erm --steps 2 {flags}")
    assert result["comparison"]["weight_decay"] == decay


def test_an_averaged_checkpoint_is_the_mean_of_the_weights_along_the_way():
    dataset = load("--dataset gaussian")

    def weights(steps, averaging):
        job = job_for(
            dataset,
            Settings("linear", steps, 16, steps, averaging=averaging),
            Vectors(dataset.inputs, CPU),
            CPU,
        )
        return (
            train.train(job, [Run(variant("erm"), 0.01, 0)], lambda _: None)
            .model.weight.detach()
            .numpy()
        )

    assert weights(24, True) == pytest.approx(
        np.mean([weights(steps, False) for steps in (8, 16, 24)], axis=0), abs=1e-6
    )


def test_a_run_is_the_same_alone_and_in_a_sweep():
    save_npz()
    flags = "--dataset data.npz --model mlp --steps 60 "
    sweep = {
        one["run"]: one
        for one in run(
            flags + "--method all baselines --seed 0 1 --lr 0.001 0.01 --workers 2", "sweep"
        )
    }
    for name in (
        "selective_sampling",
        "lisa",
        "dfr",
        "label_shift",
        "subsampling",
        "logit_adjustment",
        "baselines",
    ):
        run(flags + f"--method {name} --seed 1 --lr 0.01")
    assert len(read_results()) == 13
    for alone in read_results():
        assert alone["sampled"] == sweep[alone["run"]]["sampled"]
        assert scores(alone) == pytest.approx(scores(sweep[alone["run"]]))


def test_shuffling_the_test_labels_changes_no_selection():
    arrays = save_npz()
    flags = "--dataset data.npz --method all group_dro irm fish --steps 100 --lr 0.05"
    before = run(flags, "before")
    arrays["y"][arrays["split"] == 2] = np.random.default_rng(1).permutation(
        arrays["y"][arrays["split"] == 2]
    )
    save_npz(**arrays)
    after = run(flags, "after")
    for score in ("step", "val"):
        assert by_label(before, score).equals(by_label(after, score))
    assert by_label(before, "step").nunique() > 1
    assert by_label(after, "test_average").mean() < by_label(before, "test_average").mean() - 0.1


def test_the_checkpoint_is_the_best_on_validation():
    (result,) = run(
        "--dataset gaussian --method resampling --lr 0.05 --no-averaging --eval-every 150"
    )
    assert [at["step"] for at in result["history"]] == [*range(150, 2000, 150), 2000]
    assert result["chosen"]["val"]["worst"] == max(
        at["val"]["worst"] for at in result["history"] if at["step"] >= 500
    )


def test_a_diverged_run_does_not_spoil_its_stack(monkeypatch):
    save_npz()
    flags = "--dataset data.npz --model mlp --method erm --seed 0 1 2 --steps 50 --lr 0.001"
    healthy, build = run(flags, "healthy"), Stack.__init__

    def poison_the_middle_run(model, *arguments):
        build(model, *arguments)
        model.body.weight.data[1:2] = float("inf")

    monkeypatch.setattr(Stack, "__init__", poison_the_middle_run)
    first, middle, last = run(flags)
    assert (middle["diverged"], middle["chosen"]) == (5, None)
    assert [first["history"], last["history"]] == [healthy[0]["history"], healthy[2]["history"]]


def test_the_study_grid_and_flags_that_do_not_multiply():
    assert len(run("--dataset gaussian --method study --steps 2", "a")) == 29
    results = run(
        "--dataset gaussian --method erm resampling selective_mixup --criterion all --alpha 1 2 "
        "--steps 2",
        "b",
    )
    assert len(results) == 1 + 1 + 16
    (balanced,) = run("--dataset gaussian --method erm --resample class --steps 2", "c")
    assert balanced["method"]["name"] == "resampling"


def test_impossible_methods_say_why_and_the_rest_go_on(capsys):
    save_npz(domain=np.zeros(600, int))
    refused(
        "--dataset data.npz --method selective_mixup --criterion diff_domain",
        "no training example has a diff_domain",
    )
    refused("--dataset gaussian --method coral", "frozen")
    refused("--dataset gaussian --method mixup --mix cutmix", "pixels")
    refused("--dataset gaussian --method resampling --resample recent", "periods")
    results = run("--dataset data.npz --method erm irm lisa --steps 5")
    assert {one["method"]["name"]: one["unpaired"] for one in results} == {
        "erm": None,
        "lisa": pytest.approx(0.5),
    }
    assert "irm cannot run: it compares domains" in capsys.readouterr().out


def test_gaussian_shows_the_pattern_of_figure_2():
    found = by_label(run("--dataset gaussian --method study --seed 0 1"))
    labels = [
        methods.label(variant(name, resample=by, **({"criterion": criterion} if criterion else {})))
        for name, by, criterion in published.FIGURE_2
    ]
    assert np.corrcoef(found[labels], list(published.FIGURE_2.values()))[0, 1] > 0.9


def test_balancing_helps_toward_uniform_and_hurts_away_from_it():
    flags = " --method erm selective_sampling recent_prior label_shift"
    toward, away = (
        by_label(run(f"--dataset {name}" + flags, name))
        for name in ("toward_uniform", "away_from_uniform")
    )
    assert toward["selective_sampling diff_class"] > toward["erm"] + 0.03
    assert away["selective_sampling diff_class"] < away["erm"] - 0.03
    assert toward["recent_prior"] > toward["erm"] + 0.03 and away["recent_prior"] > away["erm"]


def test_turns_give_all_eight_symmetries_and_shifts_stay_small():
    image = torch.arange(28 * 28.0).view(1, 1, 28, 28, 1).expand(1, 200, -1, -1, -1)
    draws = torch.from_numpy(np.random.default_rng(0).random((1, 200, 3)))
    plain = image[0, 0, ..., 0].numpy()
    expected = {np.rot90(side, turns).tobytes() for side in (plain, plain.T) for turns in range(4)}
    assert {one.numpy().tobytes() for one in augment(image, "turn", draws)[0]} == expected
    centres = augment(image, "shift", draws)[0, :, 14, 14, 0].tolist()
    assert set(centres) == set(plain[12:17, 12:17].ravel())


def test_cmnist_from_the_real_files(real):
    results = run(f"--dataset cmnist --data-dir {real} --method erm resampling --eval-every 1000")
    assert by_label(results)["erm"] < 0.3 and by_label(results)["resampling by group"] >= 0.7
    assert results[0]["data"]["origin"] == "official"
