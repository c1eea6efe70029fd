"""Clusters and GPUs, with stand-ins for the hardware."""

import threading
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from helpers import run
from PIL import Image

from common import cli, hardware, parallel
from common.errors import Refusal
from common.settings import Settings
from inputs import encoders
from inputs.image_encoders import ImageEncoder
from inputs.media import Media

CARDS = {"V100": (7, 0), "GTX 1080": (6, 1), "RTX 4090": (8, 9), "future": (13, 0)}


def install(monkeypatch, cards, builds="sm_75 sm_80 sm_86 sm_90a sm_100 sm_120"):
    def card(device):
        return cards[torch.device(device).index or 0]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)
    monkeypatch.setattr(torch.cuda, "get_device_name", card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CARDS[card(device)])


def test_a_card_without_kernels_is_passed_over_or_refused(monkeypatch, capsys):
    install(monkeypatch, ["V100"])
    assert hardware.pick_device("auto") == hardware.CPU
    (line,) = capsys.readouterr().err.splitlines()
    assert "V100" in line and "CUDA 12.6" in line
    with pytest.raises(Refusal, match="no kernels for the V100"):
        hardware.pick_device("cuda")

    install(monkeypatch, list(CARDS))
    assert hardware.pick_device("auto") == torch.device("cuda:2")
    assert hardware.usable_gpus() == ["cuda:2"]
    install(monkeypatch, list(CARDS), "sm_60 sm_70 sm_90 compute_90")
    assert hardware.usable_gpus() == ["cuda:0", "cuda:1", "cuda:3"]


@pytest.mark.parametrize(
    "slurm",
    [
        {"MEM_PER_NODE": 60},
        {"MEM_PER_CPU": 20, "CPUS_ON_NODE": 3},
        {"MEM_PER_GPU": 30, "GPUS_ON_NODE": 2},
    ],
)
def test_slurms_memory_limits_hold(slurm, monkeypatch):
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert hardware.free_memory(hardware.CPU) == 60 << 20


def test_nodes_with_and_without_bf16_make_one_comparison(monkeypatch):
    for seed, has_bf16 in enumerate([True, False]):
        monkeypatch.setattr(hardware, "has_bf16", lambda _, answer=has_bf16: answer)
        results = run(f"--dataset cdigits --model cnn --steps 2 --method erm --seed {seed}")
    assert results[0]["comparison"] == results[1]["comparison"]
    assert [one["versions"]["precision"] for one in results] == ["bf16", "fp32"]


def test_a_gpu_encodes_one_pass_at_a_time_within_its_memory(monkeypatch):
    passes = []

    class Shades(torch.nn.Linear):
        width = 3

        def forward(self, images):
            passes.append((threading.get_ident(), len(images)))
            return images.mean((2, 3))

    monkeypatch.setattr(encoders, "load_frozen", lambda *_: ImageEncoder(Shades(1, 1)))
    monkeypatch.setattr(parallel, "cores", lambda: 4)
    monkeypatch.setattr(hardware, "send", lambda values, _: values)
    monkeypatch.setattr(hardware, "free_memory", lambda _: 500 << 20)
    for shade in range(20):
        Image.new("L", (8, 8), shade).save(f"{shade}.png")
    files = pd.DataFrame([f"{shade}.png" for shade in range(20)])
    settings = Settings("linear", 1, 1, 1, encoder="any", image_size=224)
    features = Media(settings, SimpleNamespace(type="cuda")).features(files, {"kind": "image"})
    assert passes == [(threading.get_ident(), 8)] * 3
    assert (features[1:] > features[:-1]).all() and len(features) == 20


def test_a_full_gpu_ends_in_one_line():
    def fill():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    with pytest.raises(SystemExit, match="^error: the GPU ran out of memory"):
        cli.run(fill)
