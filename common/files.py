"""Writes that a crash cannot corrupt, content hashes, and the on-disk array cache."""

from __future__ import annotations

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from common.errors import Refusal


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` only if the block finishes."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write(path: Path, content: str | bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def digest(*parts: Any) -> str:
    """A short hash of arrays and JSON-able values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).data)
        else:
            state.update(json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()[:16]


def file_digests(paths: Iterable[str]) -> list[str]:
    """A hash of each file's content."""
    try:
        return [hashlib.sha256(Path(path).read_bytes()).hexdigest()[:24] for path in paths]
    except OSError as error:
        raise Refusal(f"cannot read the image {error.filename}: {error.strerror}") from error


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:40] or "data"


def cached_rows(
    folder: Path | None, key: str, rows: int, compute: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """The chunks of `compute()` joined and memory-mapped.

    Jobs that share the folder compute them once.
    """
    if folder is None:
        return np.concatenate(list(compute()))
    path = folder / f"{key}.npy"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{key}.lock"):
        try:
            return np.load(path, mmap_mode="c")
        except (FileNotFoundError, ValueError, EOFError):  # absent or damaged
            pass
        for leftover in folder.glob(f".{path.name}.*.part"):
            leftover.unlink()
        with atomic(path) as scratch, scratch.open("wb") as file:
            for chunk in compute():
                if not file.tell():
                    header = {
                        "descr": chunk.dtype.str,
                        "fortran_order": False,
                        "shape": (rows, *chunk.shape[1:]),
                    }
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(chunk.tobytes())
    return np.load(path, mmap_mode="c")
