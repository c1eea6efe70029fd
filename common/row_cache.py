"""A cache of computed rows, each stored under a hash of what it was computed from.

A folder holds *segments*: .npz files of keys and values, which are written once and never changed.
So reading takes no lock, an interrupted job keeps what it finished, and the checksums of the zip
format expose damage.
"""

from __future__ import annotations

import io
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from common.errors import Refusal
from methods import Array, starts

# Given row numbers, yields (some of those numbers, their values) until it has covered them all.
Compute = Callable[[Array], Iterable[tuple[Array, Array]]]

SEGMENT_SECONDS = 10  # the most work that a killed job loses
SEGMENT_BYTES = 64 << 20
CLAIM_ROWS = 2048  # enough to fill batches, and few enough to leave work for other jobs
LARGEST_IN_MEMORY = 1 << 30


def uncached(rows: int, compute: Compute, title: str) -> Array:
    result = _Result(np.arange(rows), None)
    with _progress(title, result) as bar:
        for numbers, values in compute(np.arange(rows)):
            result.put(numbers, values)
            bar.update(len(numbers))
    return result.values


def cached(folder: Path, keys: Sequence[str], compute: Compute, title: str) -> Array:
    """The values of the rows with these hexadecimal keys. Computes those that `folder` lacks.

    Jobs that share the folder divide the missing rows among them.
    """
    result = _Result(np.array(keys, "S"), folder)
    read: set[Path] = set()
    _read_new_segments(folder, read, result)
    with _progress(title, result) as bar:
        while result.missing.any():
            with _claim(folder, result) as claimed:
                _read_new_segments(folder, read, result)  # another job may have finished these
                bar.update(bar.total - result.missing.sum() - bar.n)
                if len(rows := result.first_rows[claimed & result.missing]):
                    read.update(_store(folder, compute(np.sort(rows)), result, bar))
    return result.values


def _progress(title: str, result: _Result) -> tqdm:
    rows = int(result.missing.sum())
    return tqdm(total=rows, desc=title, unit="row", leave=False, disable=None, delay=1)


class _Result:
    """An array that is filled by key. Rows with one key get one value."""

    values: Array

    def __init__(self, keys: Array, folder: Path | None) -> None:
        self.keys, self.folder = keys, folder
        self.distinct, self.first_rows, self.counts = np.unique(
            keys, return_index=True, return_counts=True
        )
        self.rows_by_key = np.argsort(keys, kind="stable")
        self.starts = starts(self.counts)
        self.missing = np.ones(len(self.distinct), bool)

    def lacks(self, keys: Array) -> Array:
        places = np.searchsorted(self.distinct, keys).clip(max=len(self.distinct) - 1)
        return (self.distinct[places] == keys) & self.missing[places]

    def put(self, keys: Array, values: Array) -> None:
        if self.missing.all():
            self.values = self._allocate(values)
        places = np.searchsorted(self.distinct, keys)
        self.values[self.first_rows[places]] = values
        for repeated in np.flatnonzero(self.counts[places] > 1):
            start, count = self.starts[places[repeated]], self.counts[places[repeated]]
            self.values[self.rows_by_key[start : start + count]] = values[repeated]
        self.missing[places] = False

    def _allocate(self, like: Array) -> Array:
        shape = len(self.keys), *like.shape[1:]
        if self.folder is None or len(self.keys) * like[:1].nbytes <= LARGEST_IN_MEMORY:
            return np.empty(shape, like.dtype)
        with tempfile.TemporaryFile(dir=self.folder) as file:  # the mapping outlives it
            return np.memmap(file, like.dtype, "w+", shape=shape)


def _read_new_segments(folder: Path, read: set[Path], result: _Result) -> None:
    for path in sorted(set(folder.glob("*.npz")) - read):
        read.add(path)
        keys = _member(path, "keys")
        if keys is None or not (wanted := result.lacks(keys)).any():
            continue
        if (values := _member(path, "values")) is not None:
            result.put(keys[wanted], values[wanted])


def _member(segment: Path, name: str) -> Array | None:
    """None if it cannot be read. A damaged segment is deleted, so its rows are computed again."""
    try:
        with zipfile.ZipFile(segment) as archive:
            return np.load(io.BytesIO(archive.read(f"{name}.npy")))  # a whole read is checksummed
    except OSError:
        return None
    except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError):
        with suppress(OSError):
            segment.unlink()
        return None


@contextmanager
def _claim(folder: Path, result: _Result) -> Iterator[Array]:
    """Marks some missing keys that no other job is computing. Each first digit has a lock."""
    folder.mkdir(parents=True, exist_ok=True)
    digits = result.distinct.astype("S1")
    claimed = np.zeros(len(digits), bool)
    with ExitStack() as locks:
        for digit in np.unique(digits[result.missing]):
            with suppress(Timeout):
                locks.enter_context(FileLock(folder / f"{digit.decode()}.lock", timeout=0))
                claimed |= result.missing & (digits == digit)
            if claimed.sum() >= CLAIM_ROWS:
                break
        if not claimed.any():
            time.sleep(1)
        yield claimed


def _store(
    folder: Path, computed: Iterable[tuple[Array, Array]], result: _Result, bar: tqdm
) -> list[Path]:
    """Puts rows into the result and into new segments, which it returns."""
    segments: list[Path] = []
    pending: list[tuple[Array, Array]] = []
    size, since = 0, time.monotonic()
    try:
        for rows, values in computed:
            result.put(result.keys[rows], values)
            pending.append((result.keys[rows], values))
            bar.update(len(rows))
            size += values.nbytes
            if size > SEGMENT_BYTES or time.monotonic() - since > SEGMENT_SECONDS:
                full, pending, size, since = pending, [], 0, time.monotonic()
                segments.append(_write_segment(folder, full))
    finally:  # also after Ctrl-C or an unreadable image
        if pending:
            segments.append(_write_segment(folder, pending))
    return segments


def _write_segment(folder: Path, pieces: list[tuple[Array, Array]]) -> Path:
    keys, values = map(np.concatenate, zip(*pieces, strict=True))
    scratch = folder / f"{uuid.uuid4().hex}.part"
    try:
        with scratch.open("wb") as file:
            np.savez(file, keys=keys, values=values)
        return scratch.replace(scratch.with_suffix(".npz"))
    except OSError as error:
        raise Refusal(f"cannot write to the cache {folder}: {error.strerror}") from error
    finally:
        scratch.unlink(missing_ok=True)
