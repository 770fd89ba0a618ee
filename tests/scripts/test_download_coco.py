import io
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from tests.helpers import ROOT

IMAGE_BYTES = np.random.default_rng(0).bytes(7000)


class ArchiveHandler(BaseHTTPRequestHandler):
    """Serves the server's `archive_bytes`, and closes the connection after `max_response_bytes`."""

    def do_GET(self):
        server = self.server
        offset = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-")) if server.supports_ranges else 0
        server.requested_offsets.append(offset)
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(server.archive_bytes) - offset))
        self.end_headers()
        self.wfile.write(server.archive_bytes[offset : offset + server.max_response_bytes])


@pytest.fixture
def server():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("val2017/a.jpg", IMAGE_BYTES)
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.archive_bytes = buffer.getvalue()
        server.requested_offsets = []
        server.max_response_bytes = len(server.archive_bytes)
        server.supports_ranges = True
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def run_download(server, directory):
    options = ["--parts", "val", "--pause", "0", "--source", f"http://127.0.0.1:{server.server_port}"]
    return subprocess.run([sys.executable, ROOT / "scripts/download_coco.py", directory, *options]).returncode


def test_interrupted_download_resumes_at_its_offset(server, tmp_path):
    server.max_response_bytes = 1000
    assert [run_download(server, tmp_path) for _ in range(3)] == [1, 0, 0]
    assert server.requested_offsets == list(range(0, 8000, 1000))
    assert (tmp_path / "val2017/a.jpg").read_bytes() == IMAGE_BYTES


def test_download_restarts_if_server_ignores_ranges(server, tmp_path):
    (tmp_path / "val2017.zip").write_bytes(b"partial download")
    server.supports_ranges = False
    assert run_download(server, tmp_path) == 0
    assert (tmp_path / "val2017/a.jpg").read_bytes() == IMAGE_BYTES


def test_corrupt_archive_is_downloaded_again(server, tmp_path):
    (tmp_path / "val2017.zip").write_bytes(bytes(100))
    assert [run_download(server, tmp_path) for _ in range(2)] == [1, 0]
    assert server.requested_offsets == [100, 0]
    assert (tmp_path / "val2017/a.jpg").read_bytes() == IMAGE_BYTES
