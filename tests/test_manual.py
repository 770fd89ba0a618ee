"""Runs every Python example of the README and the manual. A block with the fence `py` is a sketch."""

import json
import re
import shutil
import socketserver
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

import retina
from retina.config import load_config
from retina.data.media.video_writer import open_video_writer
from retina.inference.backends.pytorch import TorchBackend
from retina.workflows import train
from tests.helpers import ROOT, TINY_SETTINGS, have_same_weights

# api.md holds only signatures, and test_tutorial.py runs the tutorial with the files that its commands write.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/api.md", ROOT / "docs/tutorial.md"})]
OPTIONAL_MODULES = ("onnxruntime", "openvino", "supervision", "trackers")
# Each of the examples with these texts has a test of its own, which checks its result.
TRACKING, SERVICE, CUSTOM_LOSS = "ByteTrackTracker", "serve_forever", "distance_box_iou_loss"


def list_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def find_example(text):
    [example] = [example for page in PAGES for example in list_examples(page) if text in example]
    return example


@pytest.fixture
def run_example(trained, shapes, tmp_path, monkeypatch):
    """Runs examples in one namespace, in a directory with the files that they name. Training gets tiny settings."""
    monkeypatch.chdir(shutil.copytree(shapes, tmp_path / "workspace"))
    shutil.copytree(shapes, "export")
    shutil.copytree(shapes / "val", "photos")
    shutil.copy(shapes / "val/0001.jpg", "photo.jpg")
    monkeypatch.setattr(train, "load_config", lambda config, settings: load_config(config, [*settings, *TINY_SETTINGS]))
    namespace = {"__name__": "__main__"}

    def run(example):
        for module in OPTIONAL_MODULES:
            if re.search(rf"^(import|from) {module}\b", example, re.MULTILINE):
                pytest.importorskip(module)
        for path in map(Path, re.findall(r'load\("([^"]+\.safetensors)"', example)):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(trained.model, path)
        if '"model.onnx"' in example and not Path("model.onnx").exists():
            pytest.importorskip("onnxruntime")
            retina.export(trained.model, "model.onnx")
        exec(compile(example, "<manual>", "exec"), namespace)
        return namespace

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, run_example):
    for example in list_examples(page):
        if not any(text in example for text in (TRACKING, SERVICE, CUSTOM_LOSS)):
            run_example(example)


def test_tracking_example_counts_crossing_by_direction(run_example, monkeypatch, capsys):
    pytest.importorskip("av")
    with open_video_writer(Path("clip.mp4"), 25, (96, 128)) as write_frame:
        for frame_index in range(20):
            image = np.zeros((96, 128, 3), np.uint8)
            image[30:60, 5 * frame_index : 5 * frame_index + 30] = 255
            write_frame(image, frame_index / 25)

    def detect_square(self, images, *settings):
        """Stands for a model that has learned the square perfectly."""
        corners = [np.argwhere(np.asarray(image)[..., 0] > 128)[[0, -1], ::-1] for image in images]
        return [retina.Detections(np.float32(box).reshape(1, 4), np.float32([1]), np.int64([1])) for box in corners]

    monkeypatch.setattr(TorchBackend, "detect", detect_square)
    run_example(find_example(TRACKING))
    assert capsys.readouterr().out.splitlines()[:2] == [
        "disc: 0 to the right, 0 to the left",
        "square: 1 to the right, 0 to the left",
    ]


def test_service_example_answers_with_records_or_error(run_example, monkeypatch):
    responses = []

    def post(port, body):
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST", "/", body)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    def serve_two_requests(server):
        with server, ThreadPoolExecutor(1) as pool:
            for body in (Path("photo.jpg").read_bytes(), b"text"):
                response = pool.submit(post, server.server_port, body)
                server.handle_request()
                responses.append(response.result())

    monkeypatch.setattr(socketserver.BaseServer, "serve_forever", serve_two_requests)
    detector = run_example(find_example(SERVICE).replace("8000", "0"))["detector"]
    expected_records = detector.predict(Path("photo.jpg").read_bytes()).to_records()
    assert expected_records and responses[0] == (200, expected_records)
    assert responses[1][0] == 400 and "cannot be decoded" in responses[1][1]["error"]


def test_custom_loss_example_trains_and_saves_model(run_example, trained, capsys):
    run_example(find_example(CUSTOM_LOSS))
    ap = float(capsys.readouterr().out.splitlines()[-1])
    assert not have_same_weights("custom.safetensors", trained.model)
    assert ap == retina.evaluate("custom.safetensors", data="val.json", device="cpu").metrics["AP"]
    assert ap > 0.5 * trained.metrics["AP"]
