import json
import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import retina
from retina.exporting.calibration import QuantizationScope
from retina.exporting.onnx_quantization import write_int8_onnx
from retina.exporting.openvino_model import write_openvino
from retina.exporting.settings import adapt_spec
from retina.exporting.verification import ExportVerifier
from retina.inference.backends.exported import open_exported_model
from retina.inference.backends.onnxruntime import OnnxRuntimeSession
from retina.inference.backends.optional import import_optional
from retina.model.metadata import ExportSettings
from retina.model.serialization import encode_model, load_model
from retina.structures.image_sizes import ResizeSpec
from retina.structures.model_spec import AnchorSpec, PostprocessConfig, TtaView
from retina.workflows import export
from scripts.peer import compute_match_fraction
from tests.evaluation.helpers import copy_model
from tests.helpers import ROOT, build_tiny_model, write_file


@pytest.fixture(scope="module")
def model_path(trained, shapes, tmp_path_factory):
    """The trained model, with the first validation image recorded among its training images."""
    training_paths = [*(shapes / "train").glob("*.jpg"), shapes / "val/0001.jpg"]
    return copy_model(trained.model, tmp_path_factory.mktemp("model") / "model.safetensors", training_paths)


@pytest.fixture(scope="module")
def exported(model_path, shapes, tmp_path_factory):
    """The one ONNX export that these tests share, with an OpenVINO copy beside it."""
    result = retina.export(model_path, tmp_path_factory.mktemp("export") / "model.onnx", data=shapes / "val.json")
    write_openvino(result.path, result.path.with_suffix(".xml"))
    return result


@pytest.fixture(scope="module")
def dense_export(model_path, shapes, tmp_path_factory):
    """With no NMS, at the shape of the images."""
    path = tmp_path_factory.mktemp("dense") / "model.onnx"
    return retina.export(model_path, path, shape=(128, 96), nms=False, data=shapes / "val.json")


@pytest.fixture
def cached_graph(exported, monkeypatch):
    """Makes `export` copy the shared graph, since tracing one is slow."""
    monkeypatch.setattr(export, "write_onnx", lambda _, path, settings: shutil.copy(exported.path, path))


@pytest.fixture
def image(shapes):
    return np.asarray(Image.open(shapes / "val/0001.jpg"))


def test_export_keeps_ap_on_held_out_images(exported, model_path, shapes):
    expected_ap = retina.evaluate(model_path, data=shapes / "val.json", precision="fp32").metrics["AP"]
    assert expected_ap > 0.02
    assert exported.check.agreement == 1
    assert (exported.check.original_ap, exported.check.exported_ap) == pytest.approx([expected_ap] * 2, abs=0.002)
    assert (exported.provenance.excluded_images, exported.check.images) == (1, 2 + 3)  # and three synthetic images


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_exported_file_records_training_images(exported, shapes, suffix):
    result = retina.evaluate(exported.path.with_suffix(suffix), data=shapes / "val.json")
    assert (result.metrics["images"], result.provenance.excluded_images) == (2, 1)


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize(("batch_size", "size", "tile"), [(1, None, None), (3, 200, None), (2, None, 64)])
def test_exported_file_matches_at_any_batch_size_and_shape(exported, model_path, image, suffix, batch_size, size, tile):
    images = [image, image[::-1], image[:, ::-1], image[:50], image.swapaxes(0, 1)]
    degenerate_images = [image[30:50], image[:1], np.zeros_like(image)]
    original = retina.load(model_path, precision="fp32", size=size, tile=tile)
    detector = retina.load(exported.path.with_suffix(suffix), size=size, batch_size=batch_size, tile=tile)
    assert detector.spec == original.spec
    original.apply_evaluation_limits(0)  # the limit that an exported file has built in
    all_expected = original.predict(images + degenerate_images, 0.05)
    assert all(len(expected) for expected in all_expected[: len(images)])
    for expected, actual in zip(all_expected, detector.predict(images + degenerate_images, 0.05), strict=True):
        assert len(actual) == len(expected)
        if len(expected):
            assert compute_match_fraction(expected, actual, 0.02) == 1


def test_onnx_file_has_three_outputs_and_names_its_candidates(exported, image):
    assert [output.name for output in onnx.load(exported.path).graph.output] == ["boxes", "scores", "labels"]
    model = open_exported_model(exported.path)
    _, scores, _, candidate_scores = model.session.run(image[None].astype(np.float32))
    assert candidate_scores.shape == (1, len(model.spec.architecture.levels) * 1000)
    assert candidate_scores.max() == scores[0, 0] > 0


def test_exported_file_holds_no_source_path(exported):
    content = exported.path.read_bytes()
    assert b"NonMaxSuppression" in content
    assert str(ROOT.resolve()).encode() not in content


def test_export_supports_torchvision_conventions_and_softmax(tmp_path, image):
    model = build_tiny_model(("a", "b", "c"), "none", ((4, 5.04), (0.5, 2)), depth=0, min_level=5)
    model.spec = replace(
        model.spec,
        anchors=AnchorSpec((4, 5.04), (0.5, 2), "torchvision"),
        preprocessing=replace(model.spec.preprocessing, resize=ResizeSpec(330, 200, "torchvision")),
        decoding=PostprocessConfig(0.05, 0.5, 300, candidates_per_level=20, softmax=True),
    )
    torch.nn.init.normal_(model.classification_head.output.weight, std=2)
    path = write_file(tmp_path / "model.safetensors", encode_model(model))
    result = retina.export(path, tmp_path / "model.xml")
    expected = retina.load(path, precision="fp32").predict(image, 0)[:5]
    assert (len(expected), result.check.agreement) == (5, 1)
    np.testing.assert_allclose(retina.load(result.path).predict(image, 0).scores[:5], expected.scores, atol=1e-4)

    # At most 60 of the 300 rows are used, so only the limit on candidates is reached.
    detector = retina.load(result.path)
    assert detector.predict(image, 0).truncated
    assert not detector.predict(image, float(expected.scores[1])).truncated


def test_int8_export_on_training_images_is_quantized_and_marked(cli, model_path, shapes, tmp_path, cached_graph):
    data = shapes / "train.json"
    path = tmp_path / "small.xml"
    status, output = cli("export", model_path, "--out", path, "--int8", "--data", data, "--max-drop", 0.03)
    assert status == 0
    assert "Training-set metrics: 16 of" in output
    assert "FakeQuantize" in path.read_text()
    int8_ap = retina.evaluate(path, data=data).metrics["AP"]
    assert f"Its AP is {int8_ap:.4f}" in output
    assert int8_ap >= retina.evaluate(model_path, data=data, precision="fp32").metrics["AP"] - 0.03 > 0.1
    assert sorted(path.name for path in tmp_path.iterdir()) == [".retina", "small.bin", "small.xml", "small.xml.json"]


def test_int8_onnx_file_is_symmetric_and_keeps_ap(model_path, shapes, tmp_path, cached_graph):
    result = retina.export(model_path, tmp_path / "int8.onnx", int8=True, data=shapes / "train.json", max_drop=0.03)
    assert result.check.exported_ap > 0.1
    graph = onnx.load(result.path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [constants[node.input[2]] for node in graph.node if node.op_type == "DequantizeLinear"]
    assert len(zero_points) > 20
    assert all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)  # as TensorRT needs


def test_int8_bias_correction_cancels_rounding_of_weights(tmp_path):
    weight = np.full((4, 3, 3, 3), 0.005, np.float32)  # these round to 0, beside the 1
    weight[:, 0, 1, 1] = 1
    constants = {
        "weight": weight,
        "bias": np.zeros(4, np.float32),
        "last": np.eye(4, dtype=np.float32)[..., None, None],
    }
    nodes = [
        onnx.helper.make_node("Transpose", ["images"], ["input"], perm=[0, 3, 1, 2]),
        onnx.helper.make_node("Conv", ["input", "weight", "bias"], ["hidden"], "hidden"),
        onnx.helper.make_node("Conv", ["hidden", "last"], ["output"], "output"),
    ]
    images = np.ones((1, 8, 8, 3), np.float32)
    values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("images", "output")]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "graph", values[:1], values[1:], tensors)
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
    onnx.save(model, tmp_path / "float.onnx")
    write_int8_onnx(tmp_path / "float.onnx", tmp_path / "int8.onnx", [images], QuantizationScope(0, True))
    assert b"DequantizeLinear" in (tmp_path / "int8.onnx").read_bytes()
    [output] = OnnxRuntimeSession((tmp_path / "int8.onnx").read_bytes(), "cpu").run(images)
    np.testing.assert_allclose(output, 1 + 26 * 0.005, atol=0.02)


def test_fp16_file_with_fixed_shape_fits_any_image(cli, model_path, image, tmp_path):
    path = tmp_path / "half.onnx"
    status, output = cli("export", model_path, "--out", path, "--fp16", "--shape", "128x100")
    assert status == 0
    assert "half.onnx.json" in output
    graph = onnx.load(path).graph
    assert [dimension.dim_value for dimension in graph.input[0].type.tensor_type.shape.dim] == [1, 100, 128, 3]
    assert {tensor.data_type for tensor in graph.initializer if len(tensor.dims) == 4 and tensor.dims[0] > 1} == {
        onnx.TensorProto.FLOAT16
    }
    detector = retina.load(path, batch_size=2)
    assert detector.precision == "fp16"
    large_image = image.repeat(3, 0).repeat(3, 1)
    tall_image = np.concatenate([large_image, large_image])
    large, tall = detector.predict([large_image, tall_image], 0.05)
    expected = retina.load(model_path, precision="fp32").predict(large_image, 0.05)[:2]
    assert compute_match_fraction(expected, large, 6, 0.1) == 1
    assert len(tall) and (tall.boxes[:, 2:] > tall.boxes[:, :2]).all()  # none lies in the padding
    with pytest.raises(retina.InputError, match="--shape 128x100"):
        retina.load(path, size=256)
    write_openvino(path, path.with_suffix(".xml"), fp16=True)
    converted = retina.load(path.with_suffix(".xml")).predict(large_image, 0.05)
    assert compute_match_fraction(large[:2], converted, 1, 0.01) == 1


def test_fp16_refuses_activations_that_would_overflow(model_path, tmp_path):
    model = load_model(model_path)
    model.fpn.lateral_convs[0].weight.data *= 1e5
    with pytest.raises(retina.RunError, match="Leave out --fp16"):
        retina.export(write_file(tmp_path / "large.safetensors", encode_model(model)), tmp_path / "m.onnx", fp16=True)


@pytest.mark.parametrize(("threshold", "nms_iou"), [(0.05, None), (0.05, 0.3), (0.0002, None)])
def test_file_without_nms_gives_detections_of_original(dense_export, model_path, image, threshold, nms_iou):
    expected = retina.load(model_path, precision="fp32").predict(image, threshold, nms_iou=nms_iou)
    actual = retina.load(dense_export.path).predict(image, threshold, nms_iou=nms_iou)
    # Scores on the plain background tie, and either of two tied boxes may survive NMS.
    assert len(actual) == pytest.approx(len(expected), rel=0.03)
    assert len(actual) > (100 if threshold < 0.05 else 0)
    assert compute_match_fraction(expected, actual, 0.02) > 0.9
    check = dense_export.check
    assert (check.original_ap, check.exported_ap) == pytest.approx([check.native_ap] * 2, abs=0.002)
    assert not {"NonMaxSuppression", "TopK"} & {node.op_type for node in onnx.load(dense_export.path).graph.node}


def test_explicit_max_drop_includes_cost_of_shape(dense_export, model_path, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "write_onnx", lambda _, path, settings: shutil.copy(dense_export.path, path))
    monkeypatch.setattr(ExportVerifier, "measure_ap", lambda *_: dense_export.check.exported_ap + 0.1)
    with pytest.raises(retina.RunError, match="loses 0.1000 AP"):
        retina.export(model_path, tmp_path / "m.onnx", shape="128x96", data=shapes / "val.json", max_drop=0.05)


def test_opencv_runs_exported_files_with_sidecar(exported, dense_export, image):
    for path in (exported.path, dense_export.path):
        sidecar = json.loads(path.with_suffix(".onnx.json").read_text())
        detector = retina.load(path)
        assert [entry["name"] for entry in sidecar["classes"]] == detector.classes
        network = cv2.dnn.readNetFromONNX(str(path))
        network.setInput(image[None].astype(np.float32))
        boxes, scores = network.forward(["boxes", "scores"])
        assert sidecar["export"]["has_nms"] == (scores.ndim == 2)
        expected = detector.predict(image, 0.05)
        assert scores.max() == pytest.approx(expected.scores[0], abs=1e-4)
        if sidecar["export"]["has_nms"]:
            np.testing.assert_allclose(boxes[0, :3], expected.boxes[:3], atol=0.02)


def test_opencv_example_of_manual_prints_detections(exported, shapes, tmp_path, monkeypatch, capsys):
    for path in exported.paths:
        shutil.copy(path, tmp_path)
    shutil.copy(shapes / "val/0001.jpg", tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
    exec(example.replace('spec["classes"][label]["threshold"]', "0.1"), {})
    expected = retina.load("model.onnx").predict("photo.jpg", 0.1, agnostic_nms=False)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(expected.class_names) != []


def test_openvino_file_asks_for_fp32(exported):
    model = import_optional("openvino", "openvino").Core().read_model(exported.path.with_suffix(".xml"))
    convolutions = [node for node in model.get_ops() if node.get_type_name() == "Convolution"]
    assert convolutions and all("DisablePrecisionConversion_0" in node.get_rt_info() for node in convolutions)


def test_limits_of_graph_fit_tensorrt():
    spec = build_tiny_model().spec
    spec = replace(spec, decoding=spec.decoding.increase_limits(5000))
    decoding = adapt_spec(spec, ExportSettings()).decoding
    assert 3000 < decoding.candidates_per_level == decoding.max_detections < 3840
    assert adapt_spec(spec, ExportSettings(has_nms=False)) == spec


def test_export_that_differs_keeps_earlier_file(model_path, tmp_path, cached_graph):
    path = retina.export(model_path, tmp_path / "out/model.onnx").path
    modification_time = path.stat().st_mtime_ns
    model = load_model(model_path)
    model.regression_head.output.bias.data[:4] += 2  # the first bins of the left side
    with pytest.raises(retina.RunError, match="verification failed: .* of the top 10 detections match"):
        retina.export(write_file(tmp_path / "other.safetensors", encode_model(model)), path)
    assert list(path.parent.rglob("*.onnx")) == [path]
    assert path.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("max_drop", "is_significant", "is_written"),
    [(0.01, False, False), (0.03, True, True), (None, False, True), (None, True, False)],
)
def test_max_drop_is_enforced(
    exported, model_path, shapes, tmp_path, cached_graph, monkeypatch, max_drop, is_significant, is_written
):
    lossy = replace(exported.check, exported_ap=exported.check.original_ap - 0.02, is_significant=is_significant)
    monkeypatch.setattr(ExportVerifier, "verify", lambda *_: lossy)
    path = tmp_path / "model.onnx"
    if is_written:
        retina.export(model_path, path, data=shapes / "val.json", max_drop=max_drop)
    else:
        with pytest.raises(retina.RunError, match="loses 0.0200 AP"):
            retina.export(model_path, path, data=shapes / "val.json", max_drop=max_drop)
    assert path.exists() == is_written


@pytest.mark.parametrize("name", ["model.xml", "model.bin"])
def test_export_replaces_user_file_only_with_overwrite(model_path, tmp_path, cached_graph, name):
    user_path = write_file(tmp_path / name, "<annotation/>")
    with pytest.raises(retina.InputError, match="--overwrite"):
        retina.export(model_path, tmp_path / "model.xml")
    assert user_path.read_text() == "<annotation/>"
    if name == "model.bin":
        assert retina.load(retina.export(model_path, tmp_path / "model.xml", overwrite=True).path).classes


def test_tta_merges_views_of_exported_file(exported, model_path, image):
    model = load_model(model_path)
    model.spec = replace(model.spec, decoding=replace(model.spec.decoding, views=(TtaView(), TtaView(1, True))))
    detector = retina.Detector(model, precision="fp32")
    expected = detector.predict(image, 0.1)
    flipped = detector.predict(image[:, ::-1], 0.1)
    assert len(expected) > 0
    np.testing.assert_allclose(image.shape[1] - flipped.boxes[:, [2, 0]], expected.boxes[:, [0, 2]], atol=0.01)
    actual = retina.Detector(replace(open_exported_model(exported.path), spec=model.spec)).predict(image, 0.1)
    assert compute_match_fraction(expected, actual, 0.02) == 1


def test_invalid_requests_are_refused(exported, model_path, tmp_path):
    truncated_path = write_file(tmp_path / "truncated.onnx", exported.path.read_bytes()[:999])
    for call, message in [
        (lambda: retina.export(model_path, tmp_path / "model.pt"), ".onnx for ONNX"),
        (lambda: retina.export(model_path, tmp_path / "model.xml", int8=True), "--data"),
        (lambda: retina.export(model_path, tmp_path / "model.xml", max_drop=0.01), "need --data"),
        (lambda: retina.export(model_path, tmp_path / "model.onnx", shape="640"), "WIDTHxHEIGHT"),
        (lambda: retina.export(model_path, tmp_path / "model.onnx", shape=(640, 8)), "from 64"),
        (lambda: retina.export(model_path, tmp_path / "model.onnx", fp16=True, int8=True), "exclude"),
        (lambda: retina.load(exported.path.with_suffix(".xml"), "cuda"), "on the CPU"),
        (lambda: retina.export(exported.path, tmp_path / "model.xml"), "exported file"),
        (lambda: retina.load(truncated_path), "not an exported model"),
        (lambda: retina.load(write_file(tmp_path / "labels.xml", "<annotation/>")), "labels.bin"),
        (lambda: retina.load(exported.path, precision="bf16"), "precision"),
    ]:
        with pytest.raises(retina.InputError, match=message):
            call()
