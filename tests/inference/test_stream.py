import gc
import io
import itertools
import pickle
import shutil
import weakref

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import retina
from tests.helpers import write_file, write_noise_image

THRESHOLD = 0.05


@pytest.fixture(scope="module")
def detector(trained):
    return retina.load(trained.model, "cpu", "fp32")


@pytest.fixture
def paths(shapes):
    return sorted((shapes / "val").glob("*.jpg"))


def assert_equal_detections(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert len(expected)
        np.testing.assert_array_equal(actual.boxes, expected.boxes)


def test_bytes_and_tensors_give_detections_of_file(detector, paths):
    expected = detector.predict(paths[0], THRESHOLD)
    tensor = torch.tensor(expected.image).permute(2, 0, 1)
    assert (expected.source, expected.image_size) == (str(paths[0]), (96, 128))
    for image in (paths[0].read_bytes(), bytearray(paths[0].read_bytes()), tensor, tensor / 255):
        detections = detector.predict(image, THRESHOLD)
        assert_equal_detections([detections], [expected])
        np.testing.assert_array_equal(detections.image, expected.image)
    assert_equal_detections(detector.predict(torch.stack([tensor, tensor]), THRESHOLD), [expected, expected])


def test_stream_reads_directory_glob_and_iterable(detector, paths, monkeypatch):
    monkeypatch.chdir(paths[0].parent.parent)
    expected = detector.predict(paths, THRESHOLD)
    names = [f"val/{path.name}" for path in paths]
    for source in ("val", "v*/*.jpg", iter(names)):
        results = list(detector.stream(source, THRESHOLD))
        assert [(detections.source, detections.frame_index) for detections in results] == [(n, None) for n in names]
        assert_equal_detections(results, expected)
    with pytest.raises(retina.InputError, match="matches none"):
        detector.stream("val/*.png")


def test_stream_reads_video_with_stride(detector, tmp_path):
    pytest.importorskip("av")
    from tests.data.media import videos

    path = videos.write_video(tmp_path / "clip.mp4", frame_count=12)
    results = list(detector.stream(path, frame_stride=5))
    assert [(entry.source, entry.frame_index, entry.seconds) for entry in results] == [
        (str(path), index, pytest.approx(index / 25)) for index in (0, 5, 10)
    ]
    assert [videos.read_frame_index(detections.image) for detections in results] == [0, 5, 10]


def test_stream_copies_buffers_that_producer_reuses(detector, paths):
    images = [np.asarray(Image.open(path)) for path in paths]
    buffer = np.empty_like(images[0])
    refilled_buffers = (np.copyto(buffer, image) or buffer for image in images)
    animation = io.BytesIO()
    first_frame, *other_frames = map(Image.fromarray, images)
    first_frame.save(animation, "PNG", save_all=True, append_images=other_frames)
    for source in (refilled_buffers, ImageSequence.Iterator(Image.open(animation))):
        assert_equal_detections(list(detector.stream(source, THRESHOLD)), detector.predict(images, THRESHOLD))


def test_stream_batches_endless_iterable_in_bounded_memory(trained, monkeypatch):
    detector = retina.load(trained.model, "cpu", "fp32", batch_size=4)
    detector.thread_count = 1
    batch_sizes = []
    detect = detector.backend.detect
    monkeypatch.setattr(
        detector.backend, "detect", lambda images, *rest: batch_sizes.append(len(images)) or detect(images, *rest)
    )
    counter = itertools.count()
    results = detector.stream(np.zeros((8, 32, 3), np.uint8) for _ in counter)
    references = [weakref.ref(next(results).image) for _ in range(24)]
    gc.collect()
    assert batch_sizes == 6 * [4]
    assert 24 < next(counter) <= 28
    assert all(reference() is None for reference in references[:16])


def test_result_of_file_holds_no_pixels_and_notices_modification(detector, tmp_path):
    path = write_noise_image(tmp_path / "a.png", (300, 400))
    detections = detector.predict(path, 1)
    reference = weakref.ref(detections.image)
    assert reference() is None
    assert len(pickle.dumps(detections)) < 5000
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(detections)).image, Image.open(path))
    write_noise_image(path, (30, 40))
    with pytest.raises(retina.InputError, match="modified after the detection"):
        detections.crop_boxes()


def test_unreadable_file_raises_in_order_or_reaches_on_error(detector, paths, tmp_path):
    directory = shutil.copytree(paths[0].parent, tmp_path / "photos")
    write_file(directory / "0002.jpg", "text")
    results = detector.stream(directory)
    assert next(results).source == str(directory / "0001.jpg")
    with pytest.raises(retina.InputError, match="0002.jpg: cannot be decoded"):
        next(results)
    errors = []
    assert len(list(detector.stream([directory, "missing.jpg"], on_error=errors.append))) == 2
    assert [error.kind for error in errors] == ["broken_image", "missing_image"]


def test_camera_is_read_as_rgb_without_read_ahead_and_released(detector, monkeypatch):
    events = []

    class FakeCamera:
        def __init__(self, index):
            self.isOpened = lambda: index == 0

        def read(self):
            events.append("read")
            return len(events) <= 3, np.full((24, 32, 3), (255, 0, 9), np.uint8)

        def release(self):
            events.append("release")

    monkeypatch.setattr(cv2, "VideoCapture", FakeCamera)
    results = detector.stream(0, frame_stride=2)
    first = next(results)
    assert (first.source, first.frame_index, first.image[0, 0].tolist(), events) == (0, 0, [9, 0, 255], ["read"])
    assert next(results).frame_index == 2
    with pytest.raises(retina.InputError, match="camera 0: stopped delivering"):
        next(results)
    gc.collect()
    assert events[-1] == "release"
    with pytest.raises(retina.InputError, match="camera 1 cannot be opened"):
        next(detector.stream(1))


def test_evaluate_takes_detector_and_leaves_it_uncapped(detector, trained, shapes):
    detection_count = len(detector.predict(shapes / "val/0001.jpg", 0))
    result = retina.evaluate(detector, data=shapes / "val.json")
    expected = retina.evaluate(trained.model, data=shapes / "val.json", device="cpu", precision="fp32")
    assert result == expected and result.metrics["AP"] > 0
    assert len(detector.predict(shapes / "val/0001.jpg", 0)) == detection_count > 100
    with pytest.raises(retina.InputError, match="has its own device"):
        retina.evaluate(detector, data=shapes / "val.json", size=256)


def test_saved_model_leaves_its_new_training_images_out_of_evaluation(trained, shapes, paths, tmp_path):
    retina.load(trained.model, "cpu").save(tmp_path / "new.safetensors", trained_on=paths[:1])
    result = retina.evaluate(tmp_path / "new.safetensors", data=shapes / "val.json")
    assert (result.metrics["images"], result.provenance.excluded_images) == (2, 1)
