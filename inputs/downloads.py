"""Finds a benchmark's files, and fetches them if they are missing."""

from __future__ import annotations

import gzip
import os
import pickle
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from common.dataset import Dataset
from common.errors import Refusal
from common.options import Source
from common.splits import TEST
from inputs import transfers

DAMAGED = EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error
MISREAD = (
    OSError,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    pickle.PickleError,
    zlib.error,
)


def drive_url(file_id: str) -> str:
    return f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t"


def wilds_urls(folder: str, revision: str) -> dict[str, str]:
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    repository = f"{hub}/datasets/pangwei/wilds-{folder.split('_')[0]}"
    return {f"{folder}.tar.gz": f"{repository}/resolve/{revision}/{folder}.tar.gz"}


@dataclass(frozen=True)
class Files:
    """Where a benchmark lies on disk, and where it comes from."""

    patterns: Sequence[str]  # of its main file under --data-dir, best first
    urls: dict[str, str] = field(default_factory=dict)  # by file name
    home: str = ""  # where to get it by hand
    rows: int = 0  # of the official data, over the splits in use
    test_rows: int = 0  # for data whose other counts are unknown
    spare_rows: int = 0  # how many an official copy may lack

    def find(self, *folders: Path) -> Path | None:
        for folder in folders:
            for pattern in self.patterns:
                if found := sorted(folder.glob(pattern)):
                    return found[0]
        return None

    def at_hand(self, source: Source) -> bool:
        path = self.find(*_folders(source))
        if path and "metadata" in path.name:  # it lists images, which lie in folders beside it
            return any(item.is_dir() for item in path.parent.iterdir())
        return path is not None

    def read(
        self, name: str, reader: Callable[[Path], Dataset], source: Source, embedded: list[str]
    ) -> Dataset:
        """Fetches the files first if they are missing. `embedded` is suggested if that fails."""

        def read_from(*folders: Path) -> Dataset:
            path = self.find(*folders)
            if path is None:
                raise Refusal(f"there is no {self.patterns[0]} in what was downloaded")
            try:
                dataset = reader(path)
            except MISREAD as error:
                raise Refusal(f"{path} is not in {name}'s published form: {error}") from error
            return replace(dataset, name=name, source=str(path), origin=self._origin(dataset))

        if not self.find(*_folders(source)):
            try:
                self._fetch(name, source, read_from)
            except (Refusal, OSError) as error:
                wanted = " and ".join(f"{file} from {url}" for file, url in self.urls.items())
                wanted = wanted or f"{self.patterns[0]} from {self.home or 'its makers'}"
                raise Refusal(
                    f"{name} is not in {source.data_dir}, and could not be fetched ({error}). "
                    f"Get {wanted} and put it in {source.data_dir / name}, unpacked if it is an "
                    f"archive. These need no download: {', '.join(embedded)}"
                ) from error
        return read_from(*_folders(source))

    def _origin(self, dataset: Dataset) -> str:
        found = len(dataset.y) if self.rows else int(np.count_nonzero(dataset.split == TEST))
        official = self.rows or self.test_rows
        if not official:
            return "user"
        tolerance = max(self.spare_rows, official // 10_000)
        return "official" if abs(found - official) <= tolerance else "unofficial"

    def _fetch(self, name: str, source: Source, check: Callable[[Path], Any]) -> None:
        if not self.urls:
            raise Refusal("it has no open download")
        usual, fallback = _folders(source)
        read_only = usual.exists() and not os.access(usual, os.W_OK)
        parent = fallback if read_only else usual
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / f".{name}.lock"):
            if not self.find(usual, fallback):  # another job may have fetched it meanwhile
                download(self.urls, parent / name, check)


def _folders(source: Source) -> tuple[Path, Path]:
    return source.data_dir, source.cache_dir / "data"


def download(urls: dict[str, str], folder: Path, check: Callable[[Path], Any]) -> None:
    """Saves each {file name: URL} in `folder`, unpacking archives.

    Nothing lands there unless `check` passes on a scratch folder that stands in for its parent.
    That folder outlives an interruption or a full disk, so that the next try goes on from there.
    """
    scratch = folder.with_name(f".{folder.name}.part")
    staged, arriving = scratch / folder.name, scratch / ".arriving"
    for one in staged, arriving:
        one.mkdir(parents=True, exist_ok=True)
    for name, url in urls.items():
        if not (arriving / name).exists() and not (staged / name).exists():
            transfers.fetch(url, arriving / name)

    try:
        for name in urls:
            if name.endswith(transfers.ARCHIVES):
                _unpack(arriving / name, staged)
            elif (arriving / name).exists():
                (arriving / name).replace(staged / name)
        check(scratch)
    except (Refusal, *DAMAGED) as error:
        shutil.rmtree(scratch)  # it is not the data, so it is not worth keeping
        raise Refusal(str(error)) from error

    if folder.exists():
        for item in staged.iterdir():
            if not (folder / item.name).exists():  # the user's own files stay
                item.rename(folder / item.name)
    else:
        staged.rename(folder)
    shutil.rmtree(scratch)


def _unpack(archive: Path, folder: Path) -> None:
    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as bundle:
            bundle.extractall(folder)
        return
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")  # refuses paths and links that lead outside
        while tar.fileobj and tar.fileobj.read(1 << 20):  # gzip's checksum comes at the very end
            pass
