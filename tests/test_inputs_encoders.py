"""Pretrained encoders against their libraries' own processors and forward passes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import predictions, refused, run, scores, stack_for
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits, load_sample_images

from common import hardware
from common.errors import Refusal
from common.hardware import CPU
from common.settings import Settings
from inputs import encoders, hub, text_encoders
from inputs.media import Media

TEXTS = ["red", "green and so blue", "", "so so so so so so red", "blue and green"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ON_TEXT = "--dataset t.csv --label y --text text --steps 5 --lr 0.01 --method erm"


def save_text_model(folder, architecture, **more):
    """Random weights, beside the folder's tokenizer."""
    from transformers import AutoConfig, AutoModel

    odd_sizes = {"xlnet": {"d_head": 8, "d_inner": 32}, "t5": {"d_kv": 8, "d_ff": 32}}
    sizes = SMALL | odd_sizes.get(architecture, {"intermediate_size": 32}) | more
    config = AutoConfig.for_model(architecture, initializer_range=0.3, vocab_size=10, **sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    return hub.find(str(folder), Path("pins"))


def settings_of(model, **more):
    return Settings("linear", 1, 1, 1, encoder=model.name, encoder_version=model.version, **more)


def write_texts():
    pd.DataFrame({"text": TEXTS * 20, "y": [0, 1] * 50}).to_csv("t.csv", index=False)


@pytest.mark.parametrize("architecture", [*text_encoders.LAYOUTS, "mpnet", "gpt2", "xlnet"])
def test_text_features_equal_the_librarys_for_each_text_alone(toy_bert, architecture, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    model = save_text_model(toy_bert, architecture)
    network = AutoModel.from_pretrained(toy_bert)
    ids = AutoTokenizer.from_pretrained(toy_bert)(TEXTS, truncation=True, max_length=6).input_ids
    states = [network(input_ids=torch.tensor([one])).last_hidden_state[0] for one in ids]
    poolings = {"first": lambda x: x[0], "mean": lambda x: x.mean(0), "last": lambda x: x[-1]}
    monkeypatch.setattr(text_encoders, "GPU_TOKENS", 48)
    for pooling, pool in poolings.items():
        for training, as_on_a_gpu in (False, False), (True, False), (False, True), (True, True):
            monkeypatch.setattr(text_encoders.TextEncoder, "fixed_shapes", as_on_a_gpu)
            encoder = encoders.load(settings_of(model, pooling=pooling), text=True).train(training)
            encoder.network.eval()
            features = encoder(text_encoders.tokenize(model, TEXTS, 6))[0]
            expected = torch.stack([pool(one) for one in states])
            torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-4)


def test_a_gpu_meets_few_shapes(toy_bert, monkeypatch):
    monkeypatch.setattr(text_encoders.TextEncoder, "fixed_shapes", True)
    monkeypatch.setattr(text_encoders, "GPU_TOKENS", 1024)
    model = save_text_model(toy_bert, "bert", max_position_embeddings=150)
    encoder, shapes = encoders.load(settings_of(model), text=True).eval(), set()
    encoder.network.embeddings.word_embeddings.register_forward_pre_hook(
        lambda _, ids: shapes.add(tuple(ids[0].shape))
    )
    with torch.no_grad():
        encoder(text_encoders.tokenize(model, ["so " * count for count in range(200)], 300))
    assert shapes == {(1024 // length, length) for length in (16, 32, 48, 64, 96, 128, 150)}


def test_roberta_reads_its_longest_input(toy_bert):
    model = save_text_model(toy_bert, "roberta", max_position_embeddings=12)
    tokens = text_encoders.tokenize(model, ["so " * 50], 300)
    assert tokens.lengths.tolist() == [10]
    assert encoders.load(settings_of(model), text=True)(tokens).isfinite().all()


def test_a_tokenizer_written_in_python_works_and_a_missing_one_is_refused(toy_bert):
    from transformers import ByT5Tokenizer, T5Config, T5EncoderModel

    config = T5Config(vocab_size=384, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    T5EncoderModel(config).save_pretrained("bytes")
    ByT5Tokenizer().save_pretrained("bytes")
    write_texts()
    for file in toy_bert.glob("tokenizer*"):
        file.unlink()
    refused(f"{ON_TEXT} --encoder {toy_bert}", "no tokenizer")
    (result,) = run(f"{ON_TEXT} --encoder bytes")
    assert result["comparison"]["pooling"] == "mean"  # it has no class token


@pytest.mark.parametrize(
    "architecture, declared, expected",
    [
        ("bert", None, "first"),
        ("gpt2", None, "last"),
        ("bert", {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean"),
        ("bert", {"pooling_mode": "lasttoken"}, "last"),
    ],
)
def test_pooling_follows_the_model(toy_bert, architecture, declared, expected):
    model = save_text_model(toy_bert, architecture)
    if declared:
        modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
        (toy_bert / "modules.json").write_text(json.dumps(modules))
        (toy_bert / "1_Pooling").mkdir()
        (toy_bert / "1_Pooling/config.json").write_text(json.dumps(declared))
    assert encoders.pooling(model, None, Path("cache")) == expected
    if architecture == "gpt2":
        with pytest.raises(Refusal, match="one word only"):
            encoders.pooling(model, "first", Path("cache"))


def test_missing_weights_are_not_made_up(toy_bert):
    weights = load_file(toy_bert / "model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, toy_bert / "model.safetensors")
    write_texts()
    refused(f"{ON_TEXT} --encoder {toy_bert}", "lacks some of its weights")


def test_a_new_commit_on_the_hub_changes_neither_a_study_nor_its_models(toy_bert, monkeypatch):
    from huggingface_hub import constants

    def publish(commit):
        shutil.copytree(toy_bert, repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "README.md").write_text(commit)
        (repository / "refs/main").write_text(commit)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = Path("hub/models--lab--toy")
    (repository / "refs").mkdir(parents=True)
    write_texts()
    publish("a" * 40)
    (first,) = run(f"{ON_TEXT} --encoder lab/toy")
    before = predictions(first, "t.csv")

    save_text_model(toy_bert, "bert")
    publish("b" * 40)
    (newer,) = run(f"{ON_TEXT} --encoder lab/toy", results="another_study")
    assert newer["comparison"]["encoder_version"] == "b" * 40
    assert run(f"{ON_TEXT} --encoder lab/toy") == [first]
    assert predictions(first, "t.csv").equals(before)
    (older,) = run(f"{ON_TEXT} --encoder lab/toy@{'a' * 40}", results="a_third")
    assert older["run"] == first["run"]


def photos(count=6):
    """Paths of crops of scikit-learn's two photographs, in several sizes."""
    whole = load_sample_images().images
    for number in range(count):
        crop = whole[number % 2][number : 150 + 3 * number, 2 * number : 260 - number]
        Image.fromarray(crop).save(f"{number}.png")
    return pd.DataFrame({"file": [f"{number}.png" for number in range(count)]})


def assert_features_are_the_librarys(name, pooled, size=None):
    from transformers import AutoImageProcessor, AutoModel

    files, model = photos(), hub.find(name, Path("pins"))
    images = [Image.open(file) for file in files.file]
    resized = {"size": {"height": size, "width": size}} if size else {}
    batch = AutoImageProcessor.from_pretrained(name, **resized)(images, return_tensors="pt")
    options = {"interpolate_pos_encoding": True} if size else {}
    with torch.no_grad():
        expected = pooled(AutoModel.from_pretrained(name)(**batch, **options))
        settings = settings_of(model, normalise=encoders.BY_PROCESSOR, image_size=size)
        media, recipe = Media(settings, CPU, Path("cache")), {"kind": "image"}
        frozen = torch.from_numpy(media.features(files, recipe))
        to_tune = encoders.load(settings, text=False).eval()
        tuned = to_tune(media.images(files, recipe).span(0, len(files)))[0]
    for features in frozen, tuned:
        assert (features - expected).norm() < 1e-3 * expected.norm()


def class_token(output):
    return output.last_hidden_state[:, 0]


def own_pooler(output):
    return output.pooler_output.flatten(1)


@pytest.fixture
def toy_vit():
    """A classifier, so its file has no pooler."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    torch.manual_seed(0)
    config = ViTConfig(image_size=32, patch_size=8, intermediate_size=32, **SMALL)
    ViTForImageClassification(config).save_pretrained("vit")
    processor = ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.2, 0.5, 0.7])
    processor.save_pretrained("vit")
    return "vit"


@pytest.mark.parametrize("size", [None, 48])
def test_an_image_model_keeps_its_own_preparation(toy_vit, size):
    assert_features_are_the_librarys(toy_vit, class_token, size)


def test_a_model_that_pools_all_tokens_keeps_them_to_the_end(toy_vit):
    from transformers import BeitConfig, BeitModel

    sizes = {"image_size": 32, "patch_size": 8, "intermediate_size": 32, "initializer_range": 0.5}
    BeitModel(BeitConfig(use_mean_pooling=True, **sizes, **SMALL)).save_pretrained(toy_vit)
    assert_features_are_the_librarys(toy_vit, own_pooler)


def test_the_last_layer_of_dinov2_reads_only_the_class_token(toy_vit):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(image_size=32, patch_size=8, **SMALL)).save_pretrained(toy_vit)
    assert_features_are_the_librarys(toy_vit, own_pooler)
    settings = settings_of(hub.find(toy_vit, Path("pins")), normalise=encoders.BY_PROCESSOR)
    encoder, seen = encoders.load_frozen(settings, False, CPU), []
    *_, last = (layer for name, layer in encoder.named_modules() if name.endswith(".mlp"))
    last.register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    encoder(torch.zeros(1, 2, 32, 32, 3))
    assert seen == [1]


@pytest.mark.parametrize(
    "name, pooled",
    [
        ("facebook/dinov2-small", own_pooler),
        ("google/vit-base-patch16-224", class_token),
        ("microsoft/resnet-50", own_pooler),
    ],
)
def test_real_image_models_keep_their_own_preparation(pretrained, name, pooled):
    assert_features_are_the_librarys(name, pooled)


@pytest.mark.parametrize("flags", ["", "--finetune --mix cutmix --batch-size 8"])
@pytest.mark.parametrize("arrays", [False, True])
def test_an_image_model_trains_and_predicts(toy_vit, flags, arrays):
    y = np.arange(90) % 2
    x = np.random.default_rng(0).integers(100, size=(90, 3, 20, 24), dtype=np.uint8)
    x[y == 1, 0] += 150
    np.savez("t.npz", x=x, y=y, domain=0 * y, split=np.arange(90) % 3)
    for row, image in enumerate(x):
        Image.fromarray(image.transpose(1, 2, 0)).save(f"{row}.png")
    pd.DataFrame({"file": [f"{row}.png" for row in range(90)], "y": y}).to_csv("t.csv", index=False)
    file, columns = ("t.npz", "") if arrays else ("t.csv", "--label y --image file")
    training = "--method mixup --steps 20 --eval-every 10 --lr 0.003"
    (result,) = run(f"--dataset {file} {columns} --encoder {toy_vit} {training} {flags}")
    assert (predictions(result, file).label.astype(int) == y).all()


def test_a_model_without_batch_norms_is_fine_tuned_more_gently(toy_vit):
    from transformers import ResNetConfig, ResNetModel

    shutil.copytree(toy_vit, "resnet")
    ResNetModel(ResNetConfig(hidden_sizes=[8], depths=[1])).save_pretrained("resnet")
    photos(40).assign(y=[0, 1] * 20).to_csv("i.csv", index=False)
    flags = "--dataset i.csv --label y --image file --finetune --steps 1 --method erm --encoder"
    rates = [run(f"{flags} {name}", f"of_{name}")[0]["lr"] for name in (toy_vit, "resnet")]
    assert rates == [1e-5, 1e-4]


def test_an_encoder_of_the_wrong_kind_is_refused(toy_vit, toy_bert):
    write_texts()
    refused(f"{ON_TEXT} --encoder {toy_vit}", "not a text encoder")
    photos(40).assign(y=[0, 1] * 20).to_csv("i.csv", index=False)
    refused(f"--dataset i.csv --label y --image file --encoder {toy_bert}", "not an image encoder")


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


def test_a_saved_model_refuses_a_folder_that_has_changed(toy_bert):
    write_texts()
    (result,) = run(f"{ON_TEXT} --encoder {toy_bert}")
    save_text_model(toy_bert, "bert")
    with pytest.raises(Refusal, match="has changed"):
        predictions(result, "t.csv")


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
