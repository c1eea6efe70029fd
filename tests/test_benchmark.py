"""The baselines of speed.py must really train, or beating them would mean nothing."""

import pytest
import torch

from benchmark import sweep_baselines
from benchmark.workloads import SWEEPS, TWO


@pytest.mark.parametrize("name", ["wide", "bag_3000", "cnn"])
@pytest.mark.parametrize("method", TWO)
def test_the_ensemble_takes_the_steps_of_the_plain_loop(name, method, monkeypatch):
    load, losses, loss = SWEEPS[name]._replace(rows=200, batch=8), [], sweep_baselines._loss
    monkeypatch.setattr(
        sweep_baselines, "_loss", lambda *a: (losses.append(loss(*a)), losses[-1])[1]
    )
    network, original = sweep_baselines.Network(load), sweep_baselines.Network

    def same_weights(*arguments, **options):
        copy = original(*arguments, **options)
        copy.load_state_dict(network.state_dict())
        return copy

    monkeypatch.setattr(sweep_baselines, "Network", same_weights)
    data = sweep_baselines._data(load)
    sweep_baselines._one_run(load, data, method, 4)
    sweep_baselines._ensemble(load, data, method, 4, 1)
    torch.testing.assert_close(losses[:4], losses[4:], rtol=2e-3, atol=2e-3)
