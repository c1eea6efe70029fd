"""Time the product beside its alternatives, on generated data of each workload's shape.

python speed.py [WORKLOAD ...] [--precision fp32]

Sweeps are compared with plain PyTorch and with a vmapped ensemble. Frozen encoders are compared
with stock PyTorch, and with OpenVINO if it is installed.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmark import encoder_baselines, product, sweep_baselines
from benchmark.workloads import ENCODINGS, SWEEPS, Encoding, Sweep
from common import cli, hardware, parallel


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def at_best_threads(function: Callable[..., float], load: Any) -> float:
    return min(in_fresh_process(function, load, threads) for threads in {1, parallel.cores()})


def ratio(name: str, theirs: float, ours: float, floor: float) -> str:
    wanted = f", floor {floor:g}x" if floor else ""
    return f"{theirs / ours:.2f}x {name} ({theirs * 1e6:,.1f} us{wanted})"


def time_sweep(load: Sweep, precision: str) -> str:
    plain = at_best_threads(sweep_baselines.plain, load)
    ours, alone = in_fresh_process(product.train_sweep, load, precision)
    parts = [f"{ours * 1e6:,.1f} us a step", ratio("plain PyTorch", plain, ours, load.floors[0])]
    if load.model in sweep_baselines.STACK_SIZES:
        ensemble = at_best_threads(sweep_baselines.ensemble, load)
        parts.append(ratio("the ensemble", ensemble, ours, load.floors[1]))
    return "; ".join([*parts, f"one run alone {plain / alone:.1f}x"])


def time_encoding(load: Encoding, precision: str) -> str:
    stock = at_best_threads(encoder_baselines.stock, load)
    ours = in_fresh_process(product.encode, load, precision)
    floor = 3 if precision == "bf16" else 0
    parts = [f"{ours * 1e6:,.0f} us a row", ratio("stock PyTorch", stock, ours, floor)]
    if importlib.util.find_spec("openvino"):
        theirs = in_fresh_process(encoder_baselines.openvino, load, precision)
        parts.append(ratio("OpenVINO", theirs, ours, 1))
    return "; ".join(parts)


def main() -> None:
    names = [*SWEEPS, *ENCODINGS]
    parser = cli.Parser(__doc__)
    parser.add_argument(
        "workloads", nargs="*", type=cli.choice("workload", names)["type"], help=", ".join(names)
    )
    parser.add_argument(
        "--precision", **cli.choice("--precision", ["fp32", "bf16"]), help="default: as train.py"
    )
    args = parser.parse_args()
    precision = hardware.precision(args.precision or "auto", hardware.CPU)
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for name in args.workloads or names:
        line = (
            time_sweep(SWEEPS[name], precision)
            if name in SWEEPS
            else time_encoding(ENCODINGS[name], precision)
        )
        print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    cli.run(main)
