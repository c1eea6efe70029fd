"""Writes that a crash cannot corrupt, and hashes of content."""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import row_cache
from common.errors import Refusal

CLOCK_TICK_SECONDS = 2  # of the coarsest file systems
_digest_folder: Path | None = None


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


def content_key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def keep_digests_in(folder: Path) -> None:
    """Lets `file_digests` skip the files that it has read before."""
    global _digest_folder
    _digest_folder = folder.absolute()


def file_digests(paths: Iterable[str]) -> list[str]:
    """A hash of each file's content."""
    files = [os.path.abspath(path) for path in paths]

    def read(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for some in np.split(rows, range(256, len(rows), 256)):
            yield some, np.array([content_key(Path(files[row]).read_bytes()) for row in some], "S")

    if not files:
        return []
    try:
        if _digest_folder:
            states = [_state_key(file) for file in files]
            with suppress(OSError, Refusal):  # the cache may be read-only or full
                digests = row_cache.cached(_digest_folder, states, read, "reading")
                return digests.astype(str).tolist()
        return row_cache.uncached(len(files), read, "reading").astype(str).tolist()
    except OSError as error:
        raise Refusal(f"cannot read the image {error.filename}: {error.strerror}") from error


def _state_key(file: str) -> str:
    """Changes whenever the content at this path may have.

    Unpacking or copying can keep a file's size and modification time, but not its change time.
    """
    stat = os.stat(file)
    # A second write within one tick of the file system's clock would leave no trace.
    just_written = abs(time.time() - stat.st_ctime) < CLOCK_TICK_SECONDS
    state = file, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return content_key(os.urandom(16) if just_written else ascii(state).encode())


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON value in this file. If it is absent or damaged, `compute` gives it."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    write(path, json.dumps(value))
    return value


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:40] or "data"
