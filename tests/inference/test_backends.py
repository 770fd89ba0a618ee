"""Every backend: copies, forks, and an ONNX file that release 0.3.0 exported."""

import copy
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

import retina
from retina.exporting.openvino_model import write_openvino
from retina.inference.backends.onnxruntime import OnnxRuntimeSession
from retina.inference.backends.optional import import_optional
from retina.inference.backends.sessions import SubprocessSession
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def stored_export(tmp_path_factory):
    """A tiny model as `model.safetensors` and `model.onnx`, and its detections on `image.png`, all from 0.3.0."""
    directory = tmp_path_factory.mktemp("stored_export")
    shutil.unpack_archive(ROOT / "tests/stored/exports/onnx3.zip", directory)
    write_openvino(directory / "model.onnx", directory / "model.xml")
    return directory


@pytest.fixture(params=[".safetensors", ".onnx", ".xml"])
def detector(request, stored_export, monkeypatch):
    """It uses two threads, since a child process can deadlock only on a thread pool."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield retina.load(stored_export / f"model{request.param}", "cpu", "fp32")
    torch.set_num_threads(thread_count)


def assert_gives_stored_detections(detector, directory):
    expected = json.loads((directory / "expected.json").read_text())
    detections = detector.predict(directory / "image.png", expected["threshold"])
    assert len(detections) == len(expected["scores"]) > 0
    np.testing.assert_allclose(detections.scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.05)


def test_pickled_and_copied_detectors_give_stored_detections(detector, stored_export):
    assert_gives_stored_detections(detector, stored_export)
    for duplicate in (pickle.loads(pickle.dumps(detector)), copy.deepcopy(detector), copy.copy(detector)):
        assert_gives_stored_detections(duplicate, stored_export)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_detector_works_after_fork_while_another_thread_predicts(detector, stored_export):
    stop_event = threading.Event()

    def predict_until_stopped():
        while not stop_event.is_set():
            detector.predict(stored_export / "image.png", 0.9)

    assert_gives_stored_detections(detector, stored_export)
    thread = threading.Thread(target=predict_until_stopped)
    thread.start()
    try:
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(
                target=assert_gives_stored_detections, args=(detector, stored_export)
            )
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0
    finally:
        stop_event.set()
        thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_process_never_calls_inherited_runtime(stored_export, monkeypatch):
    retina.load(stored_export / "model.xml")
    monkeypatch.setattr("retina.inference.backends.openvino.import_optional", None)

    def load_and_predict():
        assert_gives_stored_detections(retina.load(stored_export / "model.xml"), stored_export)

    child = multiprocessing.get_context("fork").Process(target=load_and_predict)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_subprocess_session_raises_errors_and_restarts(stored_export):
    create_session = partial(OnnxRuntimeSession, (stored_export / "model.onnx").read_bytes(), "cpu")
    session = SubprocessSession(create_session)
    images = np.zeros((1, 64, 64, 3), np.float32)
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        session.run(images[0])
    session._process.kill()
    with pytest.raises(retina.RunError, match="exited unexpectedly"):
        session.run(images)
    np.testing.assert_array_equal(session.run(images)[1], create_session().run(images)[1])


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_exported_file_reports_reaching_its_limit(stored_export, suffix):
    detector = retina.load(stored_export / f"model{suffix}")
    detections = detector.predict(stored_export / "image.png", 0)
    assert len(detections) == detector.spec.decoding.max_detections
    assert detections.truncated
    assert not detector.predict(stored_export / "image.png", float(detections.scores[5])).truncated


def test_exported_files_run_without_importing_torch(stored_export):
    script = """
import sys, retina
for name in ("model.onnx", "model.xml"):
    assert len(retina.load(f"{sys.argv[1]}/{name}", size=96).predict(f"{sys.argv[1]}/image.png", 0))
assert not {"torch", "scipy", "onnx"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, stored_export], check=True, cwd=ROOT)


@pytest.mark.parametrize("can_start", [True, False])
def test_onnx_file_uses_gpu_provider(stored_export, monkeypatch, capsys, can_start):
    onnxruntime = import_optional("onnxruntime", "onnx")
    requested_providers = []

    class GpuSession(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers):
            super().__init__(graph, options, providers=providers[-1:])
            requested_providers.append(providers[0])

        def get_providers(self):
            return ["CUDAExecutionProvider"] if can_start else super().get_providers()

    path = stored_export / "model.onnx"
    with pytest.raises(retina.InputError, match="onnxruntime-gpu"):
        retina.load(path, "cuda")
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", GpuSession)
    assert retina.load(path, "cpu").device == "cpu"
    assert retina.load(path).device == ("cuda:0" if can_start else "cpu")
    assert ("runs on the CPU" in capsys.readouterr().err) != can_start
    if can_start:
        assert_gives_stored_detections(retina.load(path, "cuda:1"), stored_export)
        provider_name, provider_options = requested_providers[-1]
        assert (provider_name, provider_options["device_id"]) == ("CUDAExecutionProvider", "1")
    else:
        with pytest.raises(retina.InputError, match="could not start"):
            retina.load(path, "cuda")


def test_telemetry_is_disabled_before_onnxruntime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    values_at_import = []

    def record_import(name):
        values_at_import.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
        return __import__(name)

    monkeypatch.setattr("retina.inference.backends.optional.import_module", record_import)
    import_optional("onnxruntime", "onnx")
    assert values_at_import == ["1"]
