"""Two ways to run a frozen encoder: stock PyTorch in fp32, and OpenVINO.

Images are ready tensors, so only the network and the tokenizer are timed.
"""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.workloads import Encoding, to_encode

IMAGES_PER_BATCH, TEXTS_PER_BATCH = 8, 64


class FirstToken(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(name)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs).last_hidden_state[:, 0]


def _network(load: Encoding) -> nn.Module:
    import torchvision

    return (
        torchvision.models.resnet50() if load.encoder == "resnet50" else FirstToken(load.encoder)
    ).eval()


def _tokenizer(load: Encoding) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(load.encoder) if load.text else None


@torch.inference_mode()
def stock(load: Encoding, threads: int) -> float:
    """Seconds per row. Texts are padded batch by batch, in the order given."""
    torch.set_num_threads(threads)
    network, tokenizer, rows = _network(load), _tokenizer(load), to_encode(load)[: load.rows // 8]
    size = TEXTS_PER_BATCH if load.text else IMAGES_PER_BATCH
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    for number, batch in enumerate([batches[0], *batches]):
        if number == 1:  # the first warms up
            start = time.perf_counter()
        if load.text:
            tokens = tokenizer(batch, padding=True, return_tensors="pt")
            network(tokens.input_ids, tokens.attention_mask)
        else:
            network(torch.from_numpy(batch).float())
    return (time.perf_counter() - start) / len(rows)


def openvino(load: Encoding, precision: str) -> float:
    """Seconds per row, with a request per core. Texts are sorted by length, so none is padded."""
    import openvino as ov

    network, tokenizer, rows = _network(load), _tokenizer(load), to_encode(load)[: load.rows // 2]
    example = torch.ones(4, 12, dtype=torch.long) if load.text else torch.zeros(1, 3, 224, 224)
    with torch.no_grad():
        model = ov.convert_model(
            network, example_input=example, input=[[-1, -1] if load.text else [1, 3, 224, 224]]
        )
    settings = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": {"fp32": "f32"}.get(precision, precision),
    }
    queue = ov.AsyncInferQueue(ov.Core().compile_model(model, "CPU", settings))
    images = [] if load.text else torch.from_numpy(rows).float().split(1)

    def encode(count: int) -> float:
        start, batches = time.perf_counter(), list(images[:count])
        if load.text:
            by_length: dict[int, list[list[int]]] = {}
            for ids in tokenizer(rows[:count]).input_ids:
                by_length.setdefault(len(ids), []).append(ids)
            batches = [
                one
                for ids in by_length.values()
                for one in torch.tensor(ids).split(TEXTS_PER_BATCH)
            ]
        for batch in batches:
            queue.start_async(batch.numpy())
        queue.wait_all()
        return (time.perf_counter() - start) / count

    encode(len(rows) // 8)  # to warm up
    return encode(len(rows))
