"""What this job really has: memory, a device and its number formats."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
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
        return torch.cuda.mem_get_info(device)[0]
    limits = [
        psutil.virtual_memory().available,
        2**20 * int(os.environ.get("SLURM_MEM_PER_NODE") or 0),
    ]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        limits.append(int(limit))
    return min(limit for limit in limits if limit)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    known = ["cpu"]
    if torch.cuda.is_available():
        known += ["cuda", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    if name not in known:
        raise Refusal(f"there is no device {name!r} here, only {', '.join(known)}")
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
    """Work is spread over single-threaded workers, which do not stall each other when a core is
    taken.
    """
    _thread_pools().limit(limits=1, user_api="blas")
    torch.set_num_threads(threads)
    torch.set_flush_denormal(
        True
    )  # Adam's moments of rare words decay into denormals, which are slow
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Keep freed activations in the heap: returning them to the kernel costs a page fault per
        # reuse.
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
