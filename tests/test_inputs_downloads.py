"""Downloads, against a server on loopback."""

import errno
import io
import os
import pickle
import shutil
import tarfile
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from helpers import load, refused

import data
from inputs import transfers
from inputs.downloads import wilds_urls

URLS = data.DATASETS["waterbirds"].files.urls
METADATA = b"img_filename,y,split,place\n" + b"".join(
    b"a.jpg,%d,%d,0\n" % (y, split) for y in (0, 1) for split in range(3)
)


def tar(**files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


GOOD = tar(**{"waterbird_complete95_forest2water2/metadata.csv": METADATA})


@pytest.fixture
def reply(monkeypatch):
    """What the server answers.

    It hangs up after `most` bytes or at byte `until`, and notes in `starts` where transfers began.
    """
    answer = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body, tag = answer["body"], f'"{zlib.crc32(answer["body"])}"'
            resumes = "Range" in self.headers and self.headers.get("If-Range", tag) == tag
            start = int(self.headers["Range"][6:-1]) if resumes else 0
            self.send_response(answer.get("status", 206 if resumes else 200))
            if resumes:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            if length := answer.get("length", len(body) - start):
                self.send_header("Content-Length", length)
            self.send_header("ETag", tag)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return start

        def do_GET(self):
            start = self.do_HEAD()
            answer.setdefault("starts", []).append(start)
            self.wfile.write(answer["body"][start : answer.get("until")][: answer.get("most")])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(transfers, "PAUSES", (0, 0))
        monkeypatch.setitem(URLS, "birds.tar.gz", f"http://127.0.0.1:{server.server_port}/birds")
        yield answer
        server.shutdown()


def test_a_dropped_connection_is_resumed(reply):
    reply.update(body=GOOD, most=30)
    assert len(load("--dataset waterbirds").y) == 6
    assert reply["starts"] == list(range(0, len(GOOD), 30))
    assert not list(Path("data").glob(".*.part"))


@pytest.mark.parametrize("changed", [False, True])
def test_the_next_command_goes_on_unless_the_file_has_changed(reply, changed):
    reply.update(body=tar(other=b"older" * 99) if changed else GOOD, until=80)
    refused("--dataset waterbirds", "stopped after 80.* continues from byte 80")
    reply.update(body=GOOD, until=None, starts=[])
    assert len(load("--dataset waterbirds").y) == 6
    assert reply["starts"] == [0 if changed else 80]


@pytest.mark.parametrize("on_hub", [False, True])
def test_free_space_is_checked_first(reply, monkeypatch, on_hub):
    if on_hub:
        monkeypatch.setenv("HF_ENDPOINT", URLS["birds.tar.gz"].removesuffix("/birds"))
        monkeypatch.setitem(URLS, "birds.tar.gz", *wilds_urls("birds_v1.0", "main").values())
    reply.update(body=GOOD)
    usage = shutil.disk_usage(".")
    with monkeypatch.context() as small_disk:  # room for the archive, but not for its content
        small_disk.setattr(shutil, "disk_usage", lambda _: usage._replace(free=len(GOOD) + 1))
        refused("--dataset waterbirds", "GB free")
    assert len(load("--dataset waterbirds").y) == 6


def test_a_file_on_the_hub_survives_a_dropped_connection(reply, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", URLS["birds.tar.gz"].removesuffix("/birds"))
    reply.update(body=os.urandom(18 << 20), most=12 << 20)
    transfers.fetch(*wilds_urls("birds_v1.0", "main").values(), Path("birds"))
    assert Path("birds").read_bytes() == reply["body"] and reply["starts"][1] > 0


def test_a_disk_that_fills_while_unpacking_does_not_cost_the_download(reply, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    reply.update(body=GOOD)
    with monkeypatch.context() as full:
        full.setattr(tarfile.TarFile, "extractall", fill)
        refused("--dataset waterbirds", "No space left")
    assert len(load("--dataset waterbirds").y) == 6 and reply["starts"] == [0]


@pytest.mark.parametrize(
    "answer, cause",
    [
        ({"body": b"", "status": 404}, "404"),
        ({"body": b"\n<!DOCTYPE html><p>Quota exceeded"}, "a web page"),
        ({"body": GOOD[:-8] + bytes(8)}, "CRC check failed"),
        ({"body": GOOD[:80], "length": None}, ""),
        ({"body": tar(**{"metadata.csv": b"other,columns\n"})}, "published form"),
        ({"body": tar(**{"../../../outside": b"x"})}, "outside the destination"),
    ],
)
def test_a_bad_download_leaves_nothing_and_the_next_one_works(reply, answer, cause):
    reply.update(answer)
    advice = (
        "Get birds.tar.gz from http://127.0.0.1.* put it in data/waterbirds.* need no download: "
        "gaussian"
    )
    refused("--dataset waterbirds", f"{cause}.*{advice}")
    assert [path for path in Path().rglob("*") if path.is_file() and path.stat().st_size] == []
    reply.clear()
    reply.update(body=GOOD)
    assert len(load("--dataset waterbirds").y) == 6
    reply.update(status=500)
    assert len(load("--dataset waterbirds").y) == 6


def test_a_zip_cannot_write_outside_its_folder(reply):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("metadata.csv", METADATA)
        archive.writestr("../../../outside", "x")
    reply.update(body=buffer.getvalue())
    load("--dataset waterbirds")
    assert list(Path().rglob("outside")) == [Path("data/waterbirds/outside")]


def test_a_pickle_cannot_run_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("data").mkdir()
    Path("data/yearbook.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    refused("--dataset yearbook", "only numpy arrays are allowed")
    assert not Path("ran").exists()
