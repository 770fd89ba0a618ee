import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

import retina
from retina.data.annotations.discovery import read_dataset
from retina.data.media.video import VideoReader
from retina.inference.detector import Detector
from retina.inference.writers import annotated_video, journal, outputs
from retina.model.serialization import encode_model, read_spec
from retina.runtime.errors import Interrupted
from scripts.kill_and_resume_predict import hash_outputs
from tests.helpers import ROOT, build_tiny_model, write_file, write_noise_image

ALL_OUTPUTS = {"threshold": 0.1, "csv": True, "yolo": True, "cvat": True, "label_studio": True, "device": "cpu"}


class SimulatedCrash(BaseException):
    """Ends `predict` with no chance to write its outputs."""


@pytest.fixture
def videos():
    pytest.importorskip("av")
    from tests.data.media import videos

    return videos


@pytest.fixture
def mixed_sources(videos, shapes, tmp_path, monkeypatch):
    """A directory with 3 images, an animation of 4 frames, a broken image and a video of 14 frames in 3 segments."""
    monkeypatch.setattr(annotated_video, "SEGMENT_FRAME_COUNT", 5)
    directory = shutil.copytree(shapes / "val", tmp_path / "sources")
    first_frame, *other_frames = (Image.open(path) for path in sorted((shapes / "train").iterdir())[:4])
    first_frame.save(directory / "animation.gif", save_all=True, append_images=other_frames, duration=100)
    write_file(directory / "broken.png", "text")
    videos.write_video(directory / "clip.mkv", frame_count=14)
    return directory


def read_predictions(output_directory):
    return json.loads((output_directory / "predictions.json").read_text())


def list_file_names(output_directory):
    return [image["file_name"] for image in read_predictions(output_directory)["images"]]


def call_before_entry(monkeypatch, entry_number, action):
    """Calls `action` once, when the journal's `entry_number`-th new entry is about to be recorded."""
    reserve = journal.DiskReserve.reserve
    calls = []

    def count_and_reserve(self, byte_count):
        calls.append(byte_count)
        if len(calls) == entry_number + 1:  # the first call precedes all entries
            action()
        reserve(self, byte_count)

    monkeypatch.setattr(outputs, "DiskReserve", type("Reserve", (journal.DiskReserve,), {"reserve": count_and_reserve}))


def raise_exception(exception):
    raise exception


def test_outputs_never_collide_and_every_file_is_accounted_for(trained, tmp_path):
    image_names = ["A.JPG", "a.jpg", "a.png", "a.png.jpg", "sub/a.jpg", "사진 #1.jpg"]
    skipped_names = ["._a.jpg", ".DS_Store", "notes.txt", "photo.cr2"]
    for name in image_names:
        write_noise_image(tmp_path / name)
    for name in skipped_names:
        write_file(tmp_path / name, "text")
    result = retina.predict(trained.model, tmp_path, out=tmp_path / "out", threshold=1)
    assert sorted(list_file_names(tmp_path / "out")) == image_names
    assert (result.detections, result.failures) == (0, {})
    assert sorted(result.skipped) == sorted(str(tmp_path / name) for name in skipped_names)
    assert len({str(path).casefold() for path in (tmp_path / "out/pictures").rglob("*.*")}) == len(image_names)


def test_earlier_output_directory_in_source_is_skipped(trained, tmp_path):
    write_noise_image(tmp_path / "a.jpg")
    for output_name in ("first", "second", "second"):
        result = retina.predict(trained.model, tmp_path, out=tmp_path / output_name)
        assert list_file_names(tmp_path / output_name) == ["a.jpg"]
    assert result.skipped[str(tmp_path / "first/pictures/a.jpg")] == "an earlier output of retina"


def test_nothing_is_written_outside_out_or_over_source(trained, tmp_path, monkeypatch):
    write_noise_image(tmp_path / "a.jpg")
    write_noise_image(tmp_path / "work/pictures/b.jpg")
    monkeypatch.chdir(tmp_path / "work")
    paths_before = set(tmp_path.rglob("*"))
    retina.predict(trained.model, "../a.jpg", "pictures/../pictures", out="out")
    assert all(path.is_relative_to(tmp_path / "work/out") for path in set(tmp_path.rglob("*")) - paths_before)
    for source in ("pictures", "."):
        with pytest.raises(retina.InputError, match="another --out"):
            retina.predict(trained.model, source, out=".", overwrite=True)


def test_modified_output_is_refused_and_stale_output_is_removed(trained, tmp_path):
    first, second = (write_noise_image(tmp_path / name) for name in ("a.jpg", "b.jpg"))
    retina.predict(trained.model, first, second, out=tmp_path / "out", **ALL_OUTPUTS)
    label_path = write_file(tmp_path / "out/labels/a.txt", "corrected")
    with pytest.raises(retina.InputError, match=r"a.txt \(modified"):
        retina.predict(trained.model, first, out=tmp_path / "out", yolo=True)
    assert label_path.read_text() == "corrected"
    retina.predict(trained.model, first, out=tmp_path / "out", yolo=True, overwrite=True)
    assert sorted(hash_outputs(tmp_path / "out")) == [
        "classes.txt",
        "counts.csv",
        "data.yaml",
        "images/a.jpg",
        "labels/a.txt",
        "pictures/a.jpg",
        "predictions.json",
    ]


def test_names_at_file_system_limit_are_predicted(trained, tmp_path):
    names = ["가" * 83 + ".png", "가" * 82 + "나.png", "x" * 251 + ".jpg"]
    assert [len(name.encode()) for name in names] == [253, 253, 255]
    for name in names:
        write_noise_image(tmp_path / "sources" / name)
    result = retina.predict(trained.model, tmp_path / "sources", out=tmp_path / "out", **ALL_OUTPUTS)
    assert (result.failures, sorted(list_file_names(tmp_path / "out"))) == ({}, sorted(names))
    assert len(list((tmp_path / "out/pictures").iterdir())) == len(list((tmp_path / "out/labels").iterdir())) == 3


def test_broken_image_is_listed_with_status_1(trained, shapes, tmp_path, cli):
    shutil.copytree(shapes / "val", tmp_path / "sources")
    truncated_path = write_file(tmp_path / "sources/0000.jpg", (shapes / "val/0001.jpg").read_bytes()[:-900])
    status, output = cli("predict", trained.model, tmp_path / "sources", "--out", tmp_path / "out")
    assert (status, len(list_file_names(tmp_path / "out"))) == (1, 3)
    assert f"{truncated_path}: cannot be decoded" in output


def test_dropped_band_is_reported(trained, tmp_path, cli):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((32, 32, 4), np.uint16), photometric="rgb")
    status, output = cli("predict", trained.model, tmp_path / "a.tif", "--out", tmp_path / "out")
    assert status == 0
    assert "the last band is dropped" in output


def test_predictions_file_has_info_and_metrics_of_model(trained, shapes, tmp_path):
    result = retina.predict(trained.model, shapes / "val", out=tmp_path, threshold=0.02, device="cpu")
    content = read_predictions(tmp_path)
    assert next(iter(content)) == "info"
    assert content["info"] == {
        "generator": "retina predict",
        "image_root": os.path.relpath(shapes / "val", tmp_path),
        "thresholds": {category["name"]: 0.02 for category in content["categories"]},
        "complete": True,
        "training_image_hashes": read_spec(trained.model).training_image_hashes,
    }
    evaluation = retina.evaluate(predictions=result.predictions, data=shapes / "val.json")
    assert evaluation.metrics["AP"] == pytest.approx(trained.metrics["AP"], abs=0.005)
    assert evaluation.metrics["AP"] > 0.05


def test_path_pil_image_and_array_give_same_scores(trained, shapes, tmp_path):
    path = tmp_path / "large.jpg"
    Image.open(shapes / "val/0001.jpg").resize((1283, 961)).save(path)
    detector = retina.load(trained.model, device="cpu")
    expected_scores = detector.predict(path, 0.05).scores
    assert len(expected_scores)
    for source in (Image.open(path), Image.open(path).convert("RGB"), np.asarray(Image.open(path))):
        assert np.array_equal(detector.predict(source, 0.05).scores, expected_scores)


def test_each_image_at_detection_limit_is_reported(trained, shapes, tmp_path, monkeypatch, capsys):
    detect_items = Detector.detect_items

    def truncate_second_image(self, *arguments):
        for index, (item, (decoded, detections)) in enumerate(detect_items(self, *arguments)):
            yield item, (decoded, replace(detections, truncated=index == 1))

    monkeypatch.setattr(Detector, "detect_items", truncate_second_image)
    result = retina.predict(trained.model, shapes / "val", out=tmp_path, pictures=False)
    assert result.truncated == ["0002.jpg"]
    assert "predictions.json:\n  0002.jpg" in capsys.readouterr().err
    assert [image.get("detections_truncated") for image in read_predictions(tmp_path)["images"]] == [None, True, None]


def test_csv_and_yolo_labels_read_back_as_predictions(trained, shapes, tmp_path):
    image_directory = shutil.copytree(shapes / "val", tmp_path / "images")
    result = retina.predict(trained.model, image_directory, out=tmp_path / "out", **ALL_OUTPUTS)
    expected = read_dataset(result.predictions, image_directory)
    expected_names = [expected.class_names[label] for label in expected.labels]
    assert expected_names
    for name in ("predictions.csv", "labels"):
        dataset = read_dataset(tmp_path / "out" / name, image_directory)
        np.testing.assert_allclose(dataset.boxes, expected.boxes, atol=0.02)
        assert [dataset.class_names[label] for label in dataset.labels] == expected_names
    write_noise_image(image_directory / "0001.png")
    with pytest.raises(retina.InputError, match="share one YOLO label file"):
        retina.predict(trained.model, image_directory, out=tmp_path / "other", yolo=True)


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(encode_model(build_tiny_model(("=1+1",))))
    sources = [write_noise_image(tmp_path / name) for name in ("@a,b.jpg", "'-a.jpg")]
    retina.predict(tmp_path / "model.safetensors", *sources, out=tmp_path, threshold=0, csv=True, pictures=False)
    rows = csv.DictReader((tmp_path / "predictions.csv").read_text("utf-8-sig").splitlines())
    assert {(row["file"], row["class"]) for row in rows} == {("'@a,b.jpg", "'=1+1"), ("''-a.jpg", "'=1+1")}


def test_images_animations_and_videos_of_one_directory_are_all_read(trained, mixed_sources, videos, tmp_path):
    result = retina.predict(trained.model, mixed_sources, out=tmp_path / "out", threshold=0.02, device="cpu")
    content = read_predictions(tmp_path / "out")
    assert [(image.get("video"), image.get("frame"), image.get("seconds")) for image in content["images"]] == [
        *3 * [(None, None, None)],
        *(("animation.gif", index, index / 10) for index in range(4)),
        *(("clip.mkv", index, index / 25) for index in range(14)),
    ]
    assert list(result.failures) == [str(mixed_sources / "broken.png")]
    assert (tmp_path / "out/pictures/animation.gif/frame_000003.jpg").exists()

    last_frame = list(VideoReader(mixed_sources / "clip.mkv").read_frames())[-1]
    expected_scores = retina.load(trained.model, device="cpu").predict(last_frame.to_image(), 0.02).scores.tolist()
    scores = [annotation["score"] for annotation in content["annotations"] if annotation["image_id"] == 21]
    assert scores and scores == pytest.approx(expected_scores, abs=1e-6)
    annotated_frames = list(VideoReader(tmp_path / "out/pictures/clip.mkv.mp4").read_frames())
    assert [frame.seconds for frame in annotated_frames] == pytest.approx(np.arange(14) / 25)
    assert annotated_frames[0].to_image().shape == videos.create_frame(0).shape


def test_truncated_video_is_listed_and_its_frames_are_kept(trained, videos, tmp_path):
    path = videos.write_video(tmp_path / "cut.avi", frame_count=6)
    os.truncate(path, videos.list_packet_ranges(path)[4].stop)
    text_path = write_file(tmp_path / "text.mp4", "text")
    result = retina.predict(trained.model, path, text_path, out=tmp_path / "out")
    assert (result.images, list(result.failures)) == (5, [str(path), str(text_path)])
    assert len(list(VideoReader(tmp_path / "out/pictures/cut.avi.mp4").read_frames())) == 5


def test_stopped_job_has_valid_outputs_and_resumes_to_unbroken_outputs(trained, mixed_sources, tmp_path, monkeypatch):
    def run_predict(output_name):
        return retina.predict(trained.model, mixed_sources, out=tmp_path / output_name, resume=True, **ALL_OUTPUTS)

    expected = run_predict("unbroken")
    expected_names = list_file_names(tmp_path / "unbroken")

    call_before_entry(monkeypatch, 3, lambda: raise_exception(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(retina.RunError, match="No space left on device.*holds the 2 finished images.*--resume"):
        run_predict("stopped")
    assert list_file_names(tmp_path / "stopped") == expected_names[:2]
    assert read_predictions(tmp_path / "stopped")["info"]["complete"] is False

    call_before_entry(monkeypatch, 4, lambda: raise_exception(SimulatedCrash()))  # inside the animation
    with pytest.raises(SimulatedCrash):
        run_predict("stopped")
    (journal_path,) = (tmp_path / "stopped").rglob("rank-0.journal")
    os.truncate(journal_path, journal_path.stat().st_size - 10)

    detector = retina.load(trained.model, device="cpu")
    detector.thread_count = 1  # bounds the number of frames in flight
    monkeypatch.setattr("retina.workflows.predict.load", lambda *_, **__: detector)
    call_before_entry(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGTERM))  # at the video's first frame
    with pytest.raises(Interrupted, match="--resume"):
        run_predict("stopped")
    names = list_file_names(tmp_path / "stopped")
    assert 7 < len(names) < len(expected_names) and names == expected_names[: len(names)]
    assert len(list(VideoReader(tmp_path / "stopped/pictures/clip.mkv.mp4").read_frames())) == len(names) - 7

    call_before_entry(monkeypatch, 7, lambda: raise_exception(SimulatedCrash()))
    with pytest.raises(SimulatedCrash):
        run_predict("stopped")

    resumed_entries = []
    call_before_entry(monkeypatch, 10, lambda: resumed_entries.append("more than the unfinished segments"))
    assert replace(run_predict("stopped"), predictions=expected.predictions) == expected
    assert not resumed_entries
    assert hash_outputs(tmp_path / "stopped") == hash_outputs(tmp_path / "unbroken")


def test_resume_refuses_other_model_sources_or_settings(trained, tmp_path):
    first, second = (write_noise_image(tmp_path / name) for name in ("a.jpg", "b.jpg"))
    other_model = tmp_path / "other.safetensors"
    other_model.write_bytes(encode_model(build_tiny_model()))

    def resume_predict(model=trained.model, sources=(first,), **options):
        return retina.predict(model, *sources, out=tmp_path / "out", resume=True, **options)

    assert resume_predict() == resume_predict(model=shutil.copy(trained.model, tmp_path), batch_size=2)
    for changes, expected_message in [
        ({"model": other_model}, "`model` was"),
        ({"threshold": 0.7}, "`threshold` was None and is now 0.7"),
        ({"sources": (first, second)}, "b.jpg was added"),
        ({"sources": (second,)}, "a.jpg is missing"),
    ]:
        with pytest.raises(retina.InputError, match=expected_message):
            resume_predict(**changes)
    write_noise_image(first, seed=1)
    with pytest.raises(retina.InputError, match="a.jpg was modified"):
        resume_predict()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the script forks its processes")
def test_two_killed_processes_resume_to_unbroken_outputs():
    command = [sys.executable, "-m", "scripts.kill_and_resume_predict", "--kills", "2", "--processes", "2"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    assert "2 kills" in process.stdout


def test_counts_have_row_for_every_image_and_frame(trained, mixed_sources, tmp_path, cli):
    names = read_spec(trained.model).class_names
    controls = ["--classes", *names[:2], "--frame-stride", 3, "--no-captions", "--nms-iou", 0.4, "--agnostic-nms"]
    controls += ["--threshold", f"{names[0]}=0.15", "--threshold", f"{names[1]}=0.1", "--max-detections", 3]
    status, output = cli("predict", trained.model, mixed_sources, *controls, "--out", tmp_path / "out")
    assert status == 1, output
    results = retina.load(trained.model).stream(
        mixed_sources,
        {names[0]: 0.15, names[1]: 0.1},
        classes=names[:2],
        nms_iou=0.4,
        agnostic_nms=True,
        max_detections=3,
        frame_stride=3,
        on_error=print,
    )
    expected_rows = [
        [os.path.basename(entry.source), entry.frame_index, *entry.count_by_class().values()] for entry in results
    ]
    header, *rows = csv.reader((tmp_path / "out/counts.csv").read_text().splitlines())
    assert header == ["file", "frame", *names]
    assert [[name, *(int(cell) if cell else None for cell in cells)] for name, *cells in rows] == expected_rows
    assert [row[1] for row in expected_rows] == [None, None, None, 0, 3, 0, 3, 6, 9, 12]
    assert max(sum(row[2:]) for row in expected_rows) == 3
    assert len(list(VideoReader(tmp_path / "out/pictures/clip.mkv.mp4").read_frames())) == 5

    retina.predict(trained.model, mixed_sources / "0001.jpg", out=tmp_path / "out", threshold=1)
    assert (tmp_path / "out/counts.csv").read_text().splitlines()[1:] == ["0001.jpg," + len(names) * ",0"]


def test_evaluation_of_filtered_predictions_says_so(trained, shapes, tmp_path):
    result = retina.predict(trained.model, shapes / "val", out=tmp_path, threshold=0.02, max_detections=2)
    provenance = retina.evaluate(predictions=result.predictions, data=shapes / "val.json").provenance
    assert "predicted with max_detections=2" in provenance.notes[0]


@pytest.fixture
def onnx_directory(tmp_path):
    """Holds `model.onnx`, which has NMS built in, and `image.png`."""
    pytest.importorskip("onnxruntime")
    shutil.unpack_archive(ROOT / "tests/stored/exports/onnx3.zip", tmp_path)
    return tmp_path


def test_command_on_onnx_file_imports_no_torch(onnx_directory):
    arguments = ["predict", "model.onnx", "image.png", "--out", "out", "--threshold", "0.03", "--agnostic-nms"]
    command = [sys.executable, "-X", "importtime", "-m", "retina", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(command, capture_output=True, text=True, cwd=onnx_directory, env=environment)
    assert process.returncode == 0, process.stderr[-2000:]
    assert read_predictions(onnx_directory / "out")["annotations"]
    assert " numpy\n" in process.stderr
    assert not [name for name in ("torch", "matplotlib", "av") if f" {name}\n" in process.stderr]


@pytest.mark.parametrize("controls", [{"nms_iou": 0.3}, {"max_detections": 100_000}], ids=str)
def test_control_that_exported_file_cannot_honor_is_refused(onnx_directory, controls):
    with pytest.raises(retina.InputError, match="built in.*--no-nms"):
        retina.predict(onnx_directory / "model.onnx", onnx_directory, out=onnx_directory / "out", **controls)
    assert not (onnx_directory / "out").exists()
