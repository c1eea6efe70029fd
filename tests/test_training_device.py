"""What a GPU needs of the loop, checked on torch's meta device, which has shapes and no values."""

import numpy as np
import pytest
import torch
from helpers import job_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train
from common.dataset import assemble
from common.settings import Run, Settings
from inputs.tensors import CodedTable, Images, Ragged, Tokens, Vectors
from methods import variant

META, ROWS = torch.device("meta"), 90


class StrictDevice(TorchDispatchMode):
    """Refuses to mix devices, and counts what would make a GPU wait: values read back.

    Those come as zeros.
    """

    reads = 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        devices = {
            one.device
            for one in tree_leaves((args, kwargs))
            if isinstance(one, torch.Tensor) and one.ndim
        }
        assert len(devices) < 2 or name == "copy_", f"{name} mixes devices"
        self.reads += len(devices) - 1 if devices else 0
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.reads += 1
            return torch.zeros((), dtype=args[0].dtype).item()
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.reads += 1
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return None if name.startswith("_fused") else operation(*args, **kwargs)


CASES = [
    ("linear", name, {})
    for name in (
        "erm",
        "lisa",
        "group_dro",
        "logit_adjustment",
        "irm",
        "fish",
        "dfr",
        "label_shift",
    )
]
CASES += [("mlp", name, {}) for name in ("coral", "mmd", "dann")]
CASES += [
    ("bag", "mixup", {}),
    ("table", "mixup", {}),
    ("cnn", "mixup", {}),
    ("cnn", "lisa", {"mix": "cutmix"}),
    ("resnet50", "mixup", {}),
]
CASES += [("bert", "mixup", {"mix": "manifold"})]


@pytest.mark.parametrize("model, name, fields", CASES)
def test_steps_stay_on_the_device_and_read_nothing_back(model, name, fields, request):
    rng = np.random.default_rng(0)
    x, lengths = rng.standard_normal((ROWS, 5), np.float32), rng.integers(1, 6, ROWS)
    dataset = assemble(
        x, "vectors", rng.integers(3, size=ROWS), rng.integers(2, size=ROWS), np.arange(ROWS) // 30
    )
    inputs, extra = Vectors(x, META), {}
    if model in ("bag", "bert"):
        inputs = Tokens(Ragged(rng.integers(10, size=lengths.sum()), lengths), 10)
    elif model == "table":
        inputs = CodedTable(inputs, rng.integers(-1, 20, (ROWS, 2)), 20)
    elif model in ("cnn", "resnet50"):
        inputs, extra = (
            Images(np.zeros((ROWS, 32, 32, 3), np.uint8), [0.0] * 3, [1.0] * 3, META),
            {"augment": "shift"},
        )
    if toy := {"bert": "toy_bert", "resnet50": "toy_resnet"}.get(model):
        extra["encoder"] = str(request.getfixturevalue(toy))
    job = job_for(dataset, Settings(model, 3, 8, 3, averaging=True, **extra), inputs, META)
    runs, reads = [Run(variant(name, **fields), 0.01, seed) for seed in range(1 if toy else 2)], []
    with StrictDevice() as device:
        outcome = train.train(job, runs, lambda _: reads.append(device.reads))
    assert reads[:3] == [reads[0]] * 3 and reads[3] > reads[0]  # only the evaluation read anything
    assert all(value.is_meta for value in outcome.model.tensors().values())
