"""Where a pretrained model's files are: in a folder, or at one commit on the Hugging Face hub."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files
from common.errors import Refusal


class Model(NamedTuple):
    name: str  # a hub name, or a folder's absolute path
    version: str | None = None  # the hub's commit, or a hash of the folder's files

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()


SHORT_NAMES = {
    "resnet50": Model("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
    "densenet121": Model("timm/densenet121.tv_in1k", "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"),
    "bert-tiny": Model(
        "google/bert_uncased_L-2_H-128_A-2", "30b0a37ccaaa32f332884b96992754e246e48c5f"
    ),
    "distilbert": Model(
        "distilbert/distilbert-base-uncased", "12040accade4e8a0f71eabdb258fecc2e7e948be"
    ),
}


def find(encoder: str, pins: Path) -> Model:
    """The model that --encoder names.

    A hub model's commit is written into the folder `pins` at its first use, so that later commits
    to its repository do not restart a study.
    """
    if encoder in SHORT_NAMES:
        return SHORT_NAMES[encoder]
    if Path(encoder).is_dir():
        folder = Path(encoder).resolve()
        return Model(str(folder), folder_version(folder))
    for built_in in SHORT_NAMES.values():
        if encoder == built_in.name:
            return built_in
    name, _, revision = encoder.partition("@")
    pin = pins / f"encoder-{files.slug(name)}-{files.digest(encoder)}.commit"
    return Model(name, files.remembered(pin, lambda: _commit(name, revision or None)))


def folder_version(folder: Path) -> str:
    found = sorted(path for path in folder.iterdir() if path.is_file() and path.stat().st_size)
    return files.digest([(path.name, files.digest(np.memmap(path, mode="r"))) for path in found])


def _commit(name: str, revision: str | None) -> str:
    return _download(name, "config.json", revision).parent.name


def file(model: Model, filename: str) -> Path:
    if model.is_folder:
        return Path(model.name, filename)
    return _download(model.name, filename, model.version)


def _download(name: str, filename: str, revision: str | None) -> Path:
    """A copy that was downloaded before is used without asking the hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if isinstance(known := try_to_load_from_cache(name, filename, revision=revision), str):
            return Path(known)
        return Path(hf_hub_download(name, filename, revision=revision))
    except (OSError, ValueError) as error:
        at = f" at {revision}" if revision else ""
        raise Refusal(
            f"the encoder {name!r} is not a folder, and Hugging Face did not serve its {filename}"
            f"{at} ({type(error).__name__}). Short names: {', '.join(SHORT_NAMES)}"
        ) from error


def has_file(model: Model, filename: str) -> bool | None:
    """None if only the hub could tell, and it cannot be reached."""
    if model.is_folder:
        return Path(model.name, filename).exists()
    from huggingface_hub import try_to_load_from_cache

    if known := try_to_load_from_cache(model.name, filename, revision=model.version):
        return isinstance(known, str)  # otherwise the hub has said before that it is absent
    try:
        return file(model, filename).exists()
    except Refusal as refusal:
        cause = refusal.__cause__
        while cause and not hasattr(cause, "response"):
            cause = cause.__cause__
        answer = getattr(getattr(cause, "response", None), "status_code", None)
        # Loading a model never fetches its README, so a copy that has one is the whole repository.
        whole_copy = try_to_load_from_cache(model.name, "README.md", revision=model.version)
        return False if answer == 404 or isinstance(whole_copy, str) else None


def read_json(model: Model, filename: str) -> Any:
    try:
        return json.loads(file(model, filename).read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {filename} of the encoder {model.name}: {error}") from error


def load(loader: str, model: Model, **options: Any) -> Any:
    """Through one of transformers' Auto classes. Code from the hub is never run."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if model.is_folder and not Path(model.name).is_dir():
        raise Refusal(f"the encoder's folder {model.name} is gone")
    revision = None if model.is_folder else model.version
    try:
        return getattr(transformers, loader).from_pretrained(
            model.name, revision=revision, trust_remote_code=False, **options
        )
    except Exception as error:  # each architecture and file format fails in its own way
        raise Refusal(f"cannot load the encoder {model.name!r}: {first_line(error)}") from error


def load_network(model: Model, tower: str, keep_pooler: bool) -> Any:
    """The part of a model that encodes, in fp32. `tower` names it in models such as CLIP."""
    import torch

    whole, report = load(
        "AutoModel", model, dtype=torch.float32, use_kernels=False, output_loading_info=True
    )
    network = getattr(whole, tower, whole)
    if network.main_input_name == "input_ids" and hasattr(network, "decoder"):
        network = getattr(network, "encoder", network)  # of T5, say
    # transformers fills in the weights that a file lacks at random. A classifier lacks the pooler.
    absent = {name for name in report["missing_keys"] if name.endswith("weight")}
    if hasattr(network, "pooler") and (not keep_pooler or any("pooler" in n for n in absent)):
        network.pooler = None
    used = set(network.parameters())
    for name, weight in whole.named_parameters():
        if name in absent and weight in used:
            raise Refusal(f"the encoder {model.name!r} lacks some of its weights, such as {name}")
    return network


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
