"""Backbones against their libraries' own forward passes, and the feature cache."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import predictions, run, scores, stack_for
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits

from common import hardware
from common.hardware import CPU
from common.settings import Settings
from inputs import encoders
from inputs.image_files import ImageFiles

TEXTS = ["red", "green and so blue", "", "so so so so so so red", "blue and green"]


@pytest.mark.parametrize("pooling", ["first", "mean"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("architecture", [*encoders.LAYOUTS, "mpnet"])
def test_text_features_equal_a_padded_batch(toy_bert, pooling, training, architecture):
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "vocab_size": 10,
    }
    AutoModel.from_config(
        AutoConfig.for_model(architecture, initializer_range=0.3, **sizes)
    ).save_pretrained(toy_bert)
    batch = AutoTokenizer.from_pretrained(toy_bert)(
        TEXTS, padding=True, truncation=True, max_length=6, return_tensors="pt"
    )
    batch.pop("token_type_ids", None)
    hidden, mask = (
        AutoModel.from_pretrained(toy_bert)(**batch).last_hidden_state,
        batch.attention_mask[..., None],
    )
    encoder = encoders.load(
        Settings("bert", 1, 1, 1, encoder=str(toy_bert), pooling=pooling), text=True
    ).train(training)
    encoder.network.eval()
    expected = hidden[:, 0] if pooling == "first" else (hidden * mask).sum(1) / mask.sum(1)
    torch.testing.assert_close(encoder(encoders.tokenize(str(toy_bert), TEXTS, 6))[0], expected)


@pytest.mark.parametrize(
    "name, without_onednn", [("resnet50", False), ("resnet50", True), ("densenet121", False)]
)
def test_frozen_image_features_equal_torchvisions(name, without_onednn, monkeypatch):
    import torchvision

    if without_onednn:  # the path of GPUs and ARM
        monkeypatch.setattr(hardware, "has_onednn", lambda _: False)
    torch.manual_seed(0)
    network = getattr(torchvision.models, name)()
    network(torch.randn(4, 3, 64, 64))  # gives the batch norms statistics worth folding
    save_file(network.state_dict(), "model.safetensors")
    network.fc = network.classifier = torch.nn.Identity()
    fp32, bf16 = (
        encoders.load_frozen(
            Settings("linear", 1, 1, 1, encoder=str(Path.cwd()), precision=precision), False, CPU
        )
        for precision in ("fp32", "bf16")
    )
    # A short batch reuses the weights prepared for a long one.
    for shape in (5, 3, 224, 224), (1, 3, 224, 224), (3, 3, 101, 151), (2, 1, 30, 29):
        images = torch.randn(shape)
        with torch.inference_mode():
            expected = network.eval()(images.expand(-1, 3, -1, -1))
            torch.testing.assert_close(
                fp32(images.movedim(1, 3)[None])[0], expected, rtol=1e-3, atol=1e-3
            )
            assert (bf16(images.movedim(1, 3)[None])[0] - expected).norm() < 0.05 * expected.norm()


def test_bf16_is_never_emulated(toy_bert, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda _: False)
    encoder = encoders.load_frozen(
        Settings("linear", 1, 1, 1, encoder=str(toy_bert), precision="bf16"), True, CPU
    )
    assert {weight.dtype for weight in encoder.parameters()} == {torch.float32}
    bf16, fp32 = (
        stack_for(Settings("cnn", 1, 1, 1, precision=precision), (8, 8, 3), [0])
        for precision in ("bf16", "fp32")
    )
    images = torch.randn(1, 4, 8, 8, 3)
    assert bf16.features(images).equal(fp32.features(images))


def test_crops_match_the_published_transforms():
    across, down = np.meshgrid(np.arange(178), np.arange(218))
    image = Image.fromarray(np.dstack([across, down, down]).astype(np.uint8))
    image.save("face.png")
    published = {
        "square": image.crop((0, 20, 178, 198)).resize((224, 224)),
        "centre": image.resize((256, 256)).crop((16, 16, 240, 240)),
    }
    for crop, expected in published.items():
        assert abs(ImageFiles(["face.png"], 224, crop)[[0]][0] - np.array(expected, int)).max() <= 1


def test_features_are_cached_until_the_data_the_encoder_or_a_setting_changes(toy_bert):
    def cached_after(flags):
        run(
            f"--dataset t.csv --label y --text text --encoder {toy_bert} --steps 5 --method {flags}"
        )
        return len(list(Path("cache").glob("*.npy"))), len(list(Path("results").glob("*.json")))

    frame = pd.DataFrame({"text": TEXTS * 20, "y": [0, 1] * 50})
    frame.to_csv("t.csv", index=False)
    assert cached_after("erm") == (1, 1)
    assert cached_after("mixup") == (1, 2)
    assert cached_after("erm --pooling mean") == (2, 3)
    frame.replace("red", "blue").to_csv("t.csv", index=False)
    assert cached_after("erm") == (3, 4)
    weights = load_file(toy_bert / "model.safetensors")
    save_file({name: 2 * value for name, value in weights.items()}, toy_bert / "model.safetensors")
    assert cached_after("erm") == (4, 5)
    for file in Path("cache").glob("*.npy"):
        file.write_bytes(file.read_bytes()[:200])
    assert cached_after("mixup") == (4, 6)


@pytest.mark.parametrize("name", ["resnet50", "densenet121"])
@pytest.mark.parametrize("tuned", [False, True])
def test_pretrained_image_backbones_read_real_digits(pretrained, name, tuned):
    digits = load_digits(n_class=2)
    for row, image in enumerate(digits.images[:200]):
        Image.fromarray((15 * image).astype(np.uint8)).save(f"{row}.png")
    frame = pd.DataFrame(
        {
            "file": [f"{row}.png" for row in range(200)],
            "y": digits.target[:200],
            "part": np.arange(200) % 5 % 3,
        }
    )
    frame.to_csv("t.csv", index=False)
    frame[frame.part == 2].to_csv("test.csv", index=False)
    model = (
        f"--model {name} --mix cutmix --steps 40 --eval-every 20 --batch-size 16"
        if tuned
        else f"--encoder {name}"
    )
    (result,) = run(
        f"--dataset t.csv --label y --image file --split part --image-size 48 --method mixup "
        f"{model}"
    )
    correct = (
        predictions(result, "test.csv").label.astype(int) == frame.y[frame.part == 2].to_numpy()
    )
    assert correct.mean() == pytest.approx(scores(result)["test_average"]) and correct.mean() > 0.85


@pytest.mark.parametrize("name, lr", [("bert-tiny", 1e-3), ("distilbert", 1e-4)])
@pytest.mark.parametrize("tuned", [False, True])
def test_pretrained_text_backbones_read_real_headlines(pretrained, real, name, lr, tuned):
    frame = pd.read_csv(real / "huffpost/headlines.csv.gz").query(
        "category in ['POLITICS', 'ENTERTAINMENT']"
    )
    frame.groupby("category").head(200).to_csv("t.csv", index=False)
    # At a constant rate, one large gradient near the end can shift every prediction to one class.
    model = (
        f"--model bert --lr {lr} --schedule cosine --steps 40 --eval-every 20 --batch-size 8"
        * tuned
    )
    (result,) = run(
        f"--dataset t.csv --label category --text headline --encoder {name} --method mixup {model}"
    )
    assert scores(result)["test_average"] > 0.7
    assert result["method"]["mix"] == ("manifold" if tuned else "mixup")
