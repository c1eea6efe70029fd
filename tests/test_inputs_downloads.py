"""Downloads, against a server on loopback."""

import io
import os
import pickle
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from helpers import load, refused

import data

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
    answer = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answer.get("status", 200))
            if length := answer.get("length", len(answer["body"])):
                self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(answer["body"])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(
            data.DATASETS["waterbirds"].files.urls,
            "birds.tar.gz",
            f"http://127.0.0.1:{server.server_port}/birds",
        )
        yield answer
        server.shutdown()


@pytest.mark.parametrize(
    "answer, cause",
    [
        ({"body": b"", "status": 404}, "404"),
        ({"body": b"\n<!DOCTYPE html><p>Quota exceeded"}, "a web page"),
        ({"body": GOOD[:80], "length": len(GOOD)}, "stopped after 80"),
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
    assert [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"] == []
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
