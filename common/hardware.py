"""What this job really has: memory, a device and its number formats."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from threadpoolctl import ThreadpoolController

from common.errors import Refusal

CPU = torch.device("cpu")


def send(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """To the device, without waiting for the work queued there."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    limits = [psutil.virtual_memory().available, _slurm_memory()]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        limits.append(int(limit))
    return min(limit for limit in limits if limit)


def _slurm_memory() -> int:
    """What --mem, --mem-per-cpu or --mem-per-gpu gave the job on this node, or else 0."""

    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    by_cpus = number("MEM_PER_CPU") * (number("CPUS_ON_NODE") or number("CPUS_PER_TASK") or 1)
    by_gpus = number("MEM_PER_GPU") * (number("GPUS_ON_NODE") or 1)
    return 2**20 * (number("MEM_PER_NODE") or by_cpus or by_gpus)


def _gpus() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{number}" for number in range(count)]


def usable_gpus() -> list[str]:
    return [gpu for gpu in _gpus() if not _lack_of_kernels(gpu)]


def _lack_of_kernels(gpu: str) -> str | None:
    """Why this build of torch cannot compute on the GPU, and the remedy."""
    if torch.version.hip:  # AMD's architectures are named otherwise
        return None
    with warnings.catch_warnings(action="ignore"):  # torch says the same at length
        card = torch.cuda.get_device_capability(gpu)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in builds:
        # Machine code runs on later cards of its generation, and PTX on every later card.
        if (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0]):
            return None
    if not builds:
        return None
    wanted = "a torch built for CUDA 12.6" if card < (7, 5) else "a newer torch"
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(gpu)}; "
        f"to use it, install {wanted} (pytorch.org/get-started)"
    )


def pick_device(name: str) -> torch.device:
    if name == "cpu":
        return CPU
    gpus = _gpus()
    if name == "auto":
        if usable := usable_gpus():
            return torch.device("cuda" if usable[0] == "cuda:0" else usable[0])
        if gpus:
            print(f"Using the CPU: {_lack_of_kernels(gpus[0])}", file=sys.stderr)
        return CPU
    known = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in known:
        raise Refusal(f"there is no device {name!r} here, only {', '.join(known)}")
    if lack := _lack_of_kernels(name):
        raise Refusal(lack)
    return torch.device(name)


@functools.cache
def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def uses_bf16(setting: str, device: torch.device) -> bool:
    """Never by emulation, which is many times slower than fp32."""
    return setting != "fp32" and has_bf16(device)


def precision(setting: str, device: torch.device) -> str:
    return "bf16" if uses_bf16(setting, device) else "fp32"


def multiply_in_bf16(enabled: bool) -> None:
    """For the CPU's products of fp32 matrices, whose results stay fp32."""
    backend: Any = torch.backends.mkldnn
    backend.matmul.fp32_precision = "bf16" if enabled else "ieee"


def has_onednn(device: torch.device) -> bool:
    """Its fused convolutions are tried on x86 only."""
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx2_supported()
    )


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def configure(threads: int = 1) -> None:
    """Work goes to single-threaded workers, which do not stall each other if a core is taken."""
    _thread_pools().limit(limits=1, user_api="blas")
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Adam's moments of rare words decay into these, which are slow
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Keep freed activations in the heap: giving them back costs a page fault at each reuse.
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
