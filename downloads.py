"""Fetches public data and opens pickles, trusting neither."""

from __future__ import annotations

import http.client
import pickle
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cli import Refusal

TIMEOUT_SECONDS = 15
PICKLE_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


def download(urls: dict[str, str], folder: Path, check: Callable[[Path], Any]) -> None:
    """Saves each {file name: URL} in `folder`, unpacking archives.

    Nothing lands there unless `check` passes on a scratch folder that stands in for its parent.
    """
    scratch = folder.with_name(f".{folder.name}.part")
    staged = scratch / folder.name
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        staged.mkdir(parents=True)
        for name, url in urls.items():
            _fetch(url, staged / name)
            if name.endswith((".tar.gz", ".zip")):
                _unpack(staged / name)
        check(scratch)
        if folder.exists():
            for item in staged.iterdir():
                if not (folder / item.name).exists():  # the user's own files stay
                    item.rename(folder / item.name)
        else:
            staged.rename(folder)
    except (EOFError, http.client.HTTPException, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(str(error)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        if response.headers.get_content_type() == "text/html" or response.peek(64).lstrip().startswith(b"<"):
            raise Refusal("the server sent a web page, not the file")
        expected = int(response.headers.get("Content-Length", 0))
        with tqdm.wrapattr(response, "read", total=expected or None, desc=path.name, leave=False) as source:
            shutil.copyfileobj(source, file, 1 << 20)
        if file.tell() < expected:
            raise Refusal(f"the transfer stopped after {file.tell():,} of {expected:,} bytes")


def _unpack(archive: Path) -> None:
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            tar.extractall(archive.parent, filter="data")  # the filter refuses paths and links that lead outside
    else:
        with zipfile.ZipFile(archive) as bundle:
            bundle.extractall(archive.parent)
    archive.unlink()


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("data.utils", "Mode"):  # early Wild-Time files key their parts 0, 1, 2 by this enum
            return int
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in PICKLE_ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only numpy arrays are allowed")
        return super().find_class(module, name)


def load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArraysOnly(file).load()
