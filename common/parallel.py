"""Spreading work over the cores that this job was really given."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

import joblib

from common.errors import Refusal

# A fork shares the inputs and the imports for free, but is safe only on Linux.
CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
shared: dict[str, Any] = {}  # in a worker: what `in_processes` was given


def cores() -> int:
    """joblib follows CPU affinity and container quotas; Slurm need not enforce either."""
    allotted = int(os.environ.get("SLURM_CPUS_PER_TASK") or sys.maxsize)
    return max(1, min(joblib.cpu_count(), allotted))


@contextmanager
def in_processes(workers: int, **values: Any) -> Iterator[ProcessPoolExecutor]:
    """A pool whose workers never outlive an error, an interrupt or this process."""
    with ProcessPoolExecutor(workers, CONTEXT, _start_worker, (values,)) as pool:
        try:
            yield pool
        except BaseException as error:
            for child in multiprocessing.active_children():
                child.kill()
            if isinstance(error, BrokenProcessPool):
                raise Refusal(
                    "a worker died, perhaps for lack of memory; the same command continues from "
                    "here"
                ) from error
            raise


def _start_worker(values: dict[str, Any]) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()
    shared.update(values)


def in_threads(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """An ordered map that works only a little ahead, so that memory stays flat."""
    if threads == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
