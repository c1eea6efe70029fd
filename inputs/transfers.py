"""Fetches one large file over a connection that may drop."""

from __future__ import annotations

import http.client
import re
import shutil
import ssl
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common import files
from common.errors import Refusal

TIMEOUT_SECONDS = 15
PAUSES = (1, 4, 15, 40)  # in seconds, after each try in a row that gains nothing
HUB_URL = re.compile(r"(.+)/datasets/(.+)/resolve/([^/]+)/(.+)")
ARCHIVES = (".tar.gz", ".zip")
NETWORK_ERRORS = (
    urllib.error.URLError,
    http.client.HTTPException,
    ssl.SSLError,
    ConnectionError,
    TimeoutError,
)


def fetch(url: str, path: Path) -> None:
    """`path` appears only when it is whole."""
    if on_hub := HUB_URL.fullmatch(url):
        _from_hub(on_hub, path)
    else:
        _resuming(url, path)


def _check_space(path: Path, size: int, already: int = 0) -> None:
    unpacked = size if path.name.endswith(ARCHIVES) else 0
    needed, free = size - already + unpacked, shutil.disk_usage(path.parent).free
    if needed > free:
        raise Refusal(
            f"it needs {needed / 1e9:.1f} GB on the disk of {path.parent}, "
            f"which has {free / 1e9:.1f} GB free"
        )


def _from_hub(url: re.Match[str], path: Path) -> None:
    """The hub's own client resumes dropped connections, and only it gets files above 50 GB."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download

    endpoint, repo, revision, filename = url.groups()
    place: dict[str, Any] = {"revision": revision, "endpoint": endpoint, "local_dir": path.parent}
    try:
        _check_space(path, get_hf_file_metadata(url[0], endpoint=endpoint).size or 0)
        Path(hf_hub_download(repo, filename, repo_type="dataset", **place)).replace(path)
    except Exception as error:  # from whichever HTTP library this release of the client uses
        raise Refusal(str(error) or type(error).__name__) from error


def _resuming(url: str, path: Path) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.touch()
    most, pauses = partial.stat().st_size, iter(PAUSES)
    while True:
        try:
            _append_rest(url, partial, path)
            partial.replace(path)
            return
        except NETWORK_ERRORS as error:
            if (size := partial.stat().st_size) > most:
                most, pauses = size, iter(PAUSES)
            pause = next(pauses, None)
            if pause is None or not _may_pass(error, started=most > 0):
                kept = f"; the same command continues from byte {size:,}" if size else ""
                raise Refusal(f"{error}{kept}") from error
            time.sleep(pause)


def _may_pass(error: Exception, started: bool) -> bool:
    """A machine that never reached the server is probably offline: waiting would not help."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code in (408, 416, 429)
    return started or not isinstance(error, urllib.error.URLError)


def _append_rest(url: str, partial: Path, path: Path) -> None:
    version_file = path.with_name(f"{path.name}.version")
    version = version_file.read_text() if version_file.exists() else ""
    start = partial.stat().st_size if version else 0
    # With If-Range, a server whose file has changed sends all of it.
    headers = {"Range": f"bytes={start}-", "If-Range": version} if start else {}
    try:
        request = urllib.request.Request(url, headers=headers)
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == 416 and error.headers.get("Content-Range") == f"bytes */{start}":
            return  # nothing was left to send
        if error.code == 416:
            version_file.unlink(missing_ok=True)
        raise

    with response:
        if response.status != 206:
            start = 0
            _refuse_web_page(response)
        elif _version_of(response) not in ("", version):  # it ignored If-Range
            version_file.unlink(missing_ok=True)
            raise ConnectionError("the file has changed on the server")
        size = _size_of(response, start)
        _check_space(path, size, partial.stat().st_size)
        progress = {"total": size or None, "initial": start, "leave": False, "disable": None}
        with partial.open("ab" if start else "wb") as file:
            if not start:
                files.write(version_file, _version_of(response))
            with tqdm(desc=path.name, unit="B", unit_scale=True, **progress) as bar:
                while chunk := response.read1(1 << 20):
                    bar.update(file.write(chunk))
            if file.tell() < size:
                raise ConnectionError(
                    f"the transfer stopped after {file.tell():,} of {size:,} bytes"
                )


def _version_of(response: Any) -> str:
    tag = response.headers.get("ETag", "W/")
    weak = tag.startswith("W/")  # which If-Range does not take
    return response.headers.get("Last-Modified", "") if weak else tag


def _size_of(response: Any, start: int) -> int:
    """Of the whole file, or 0 if the server does not say."""
    if not start:
        return int(response.headers.get("Content-Length", 0))
    span = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if not span:
        raise Refusal("the server sent another part of the file than was asked for")
    return int(span[1])


def _refuse_web_page(response: Any) -> None:
    declared = response.headers.get_content_type() == "text/html"
    if declared or response.peek(64).lstrip().startswith(b"<"):
        raise Refusal("the server sent a web page, not the file")
