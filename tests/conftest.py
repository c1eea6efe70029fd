import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import data

os.environ["SLURM_CPUS_PER_TASK"] = "1"  # pytest already uses every core
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def scratch_folder_and_no_downloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for entry in filter(None, (one.files for one in data.DATASETS.values())):
        for name in list(entry.urls):
            monkeypatch.delitem(entry.urls, name)


@pytest.fixture
def real():
    if "SELECTIVE_MIXUP_DATA" not in os.environ:
        pytest.skip("set SELECTIVE_MIXUP_DATA to a folder of real data (docs/development.md)")
    return Path(os.environ["SELECTIVE_MIXUP_DATA"])


@pytest.fixture
def pretrained():
    if "SELECTIVE_MIXUP_PRETRAINED" not in os.environ:
        pytest.skip("set SELECTIVE_MIXUP_PRETRAINED=1 to download pretrained weights")


@pytest.fixture
def toy_bert(tmp_path):
    """A transformers folder with random weights."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue", "and", "so"]
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    BertModel(BertConfig(vocab_size=len(words), initializer_range=0.3, **sizes)).save_pretrained(
        tmp_path / "toy"
    )
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(
        tmp_path / "toy"
    )
    return tmp_path / "toy"


@pytest.fixture
def toy_resnet(tmp_path):
    import torchvision

    torch.manual_seed(0)
    (tmp_path / "resnet").mkdir()
    save_file(torchvision.models.resnet50().state_dict(), tmp_path / "resnet/model.safetensors")
    return tmp_path / "resnet"
