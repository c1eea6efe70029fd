"""Each text or image is encoded once, and nothing else is ever served in its place."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import REPO, run
from PIL import Image
from safetensors.torch import load_file, save_file

from common import files, row_cache
from common.hardware import CPU
from common.settings import Settings
from inputs import hub
from inputs.media import Media
from inputs.text_encoders import TextEncoder

ON_TEXT = "--dataset t.csv --label y --text text --steps 5 --lr 0.01 --method erm"


def squares(numbers, computed, stop_after=None):
    """Through the cache. Appends the numbers that had to be computed."""

    def compute(rows):
        for row in rows:
            if len(computed) == stop_after:
                raise KeyboardInterrupt
            computed.append(numbers[row])
            yield np.array([row]), np.array([[numbers[row] ** 2]])

    keys = [files.content_key(str(number).encode()) for number in numbers]
    return row_cache.cached(Path("cache"), keys, compute, "")[:, 0].tolist()


@pytest.mark.parametrize("largest_in_memory", [8, 2**30])
def test_only_new_rows_are_computed(largest_in_memory, monkeypatch):
    monkeypatch.setattr(row_cache, "LARGEST_IN_MEMORY", largest_in_memory)
    computed = []
    assert squares([3, 1, 3, 2], computed) == [9, 1, 9, 4]
    assert squares([2, 5, 1, 1, 5], computed) == [4, 25, 1, 1, 25]
    assert computed == [3, 1, 2, 5]


def test_an_interrupted_job_keeps_its_work():
    computed = []
    with pytest.raises(KeyboardInterrupt):
        squares(range(10), computed, stop_after=6)
    assert squares(range(10), computed) == [number**2 for number in range(10)]
    assert computed == list(range(10))


def test_damage_to_any_byte_never_changes_a_value():
    squares([3, 4], [])
    (segment,) = Path("cache").glob("*.npz")
    sound = segment.read_bytes()
    for position in range(len(sound)):
        flipped = sound[:position] + bytes([sound[position] ^ 12]) + sound[position + 1 :]
        for damaged in flipped, sound[:position]:
            for old in Path("cache").glob("*.npz"):
                old.unlink()
            segment.write_bytes(damaged)
            assert squares([3, 4], []) == [9, 16]


def test_jobs_divide_the_rows_that_they_share(monkeypatch):
    monkeypatch.setattr(row_cache, "CLAIM_ROWS", 1)
    both_at_work, computed = threading.Barrier(2, timeout=20), {0: [], 50: []}

    def job(first):
        numbers = np.arange(first, first + 200)

        def compute(rows):
            if not computed[first]:
                both_at_work.wait()
            computed[first] += numbers[rows].tolist()
            yield rows, numbers[rows] ** 2

        keys = [files.content_key(str(number).encode()) for number in numbers]
        return (row_cache.cached(Path("cache"), keys, compute, "") == numbers**2).all()

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(job, computed))
    assert sorted(computed[0] + computed[50]) == list(range(250))


def write_texts(count, first=0):
    words = np.array(["red", "green", "blue", "and", "so"])
    digits = [[int(digit) for digit in np.base_repr(n, 5)] for n in range(first, first + count)]
    frame = pd.DataFrame({"text": [" ".join(words[some]) for some in digits]})
    frame.assign(y=np.arange(count) % 2).to_csv("t.csv", index=False)
    return frame


def test_a_text_is_encoded_once_for_each_encoder_and_pooling(toy_bert, monkeypatch):
    forward, encoded = TextEncoder.forward, []

    def counting(self, texts):
        encoded.append(len(texts.lengths))
        return forward(self, texts)

    def cost(flags=""):
        encoded.clear()
        run(f"{ON_TEXT} --encoder {toy_bert} {flags}")
        return sum(encoded)

    monkeypatch.setattr(TextEncoder, "forward", counting)
    write_texts(100)
    assert cost() == 100
    assert cost("--data-seed 1") == cost("--fraction 0.8") == 0
    assert cost("--pooling mean") == cost("--max-tokens 3") == 100
    write_texts(100, first=3)
    assert cost() == 3
    weights = load_file(toy_bert / "model.safetensors")
    save_file({name: 2 * value for name, value in weights.items()}, toy_bert / "model.safetensors")
    assert cost() == 100


def test_a_cached_run_does_not_import_transformers(toy_bert):
    write_texts(100)
    run(f"{ON_TEXT} --encoder {toy_bert}")
    flags = f"{ON_TEXT} --encoder {toy_bert} --data-seed 1 --device cpu".split()
    script = f"import sys, train; train.main({flags}); sys.exit('transformers' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": REPO}, check=True
    )
    assert len(list(Path("results").glob("*.json"))) == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_texts_features_do_not_depend_on_its_company(toy_bert, precision):
    name, version = hub.find(str(toy_bert), Path("pins"))
    reading = {"encoder_version": version, "pooling": "mean", "max_tokens": 9}
    media = Media(Settings("linear", 1, 1, 1, encoder=name, precision=precision, **reading), CPU)
    texts = write_texts(200)
    together = media.features(texts, {"kind": "text"})
    for row in 0, 7, 199:
        alone = media.features(texts[row : row + 1], {"kind": "text"})
        torch.testing.assert_close(alone[0], together[row])


def test_files_alike_in_name_size_and_time_keep_their_own_pixels(monkeypatch):
    def paint(path, shade):
        Path(path).parent.mkdir(exist_ok=True)
        Image.new("L", (32, 32), shade).save(path)
        os.utime(path, (1.6e9, 1.6e9))
        time.sleep(0.02)

    def shade(path):
        media = Media(Settings("cnn", 1, 1, 1, image_size=32), CPU, Path("cache"))
        return media.images(pd.DataFrame([path]), {}).pixels.max()

    monkeypatch.setattr(files, "CLOCK_TICK_SECONDS", 0)
    files.keep_digests_in(Path("cache/digests"))
    paint("cat/0.bmp", 10)
    paint("dog/0.bmp", 20)
    assert (shade("cat/0.bmp"), shade("dog/0.bmp")) == (10, 20)
    paint("cat/0.bmp", 30)
    assert shade("cat/0.bmp") == 30


def test_an_unchanged_file_is_read_once(monkeypatch):
    monkeypatch.setattr(files, "CLOCK_TICK_SECONDS", 0)
    files.keep_digests_in(Path("cache/digests"))
    Path("a").write_text("same")
    Path("b").write_text("same")
    first = files.file_digests(["a", "b"])
    monkeypatch.delattr(Path, "read_bytes")
    assert files.file_digests(["b", "a"]) == first and first[0] == first[1]
