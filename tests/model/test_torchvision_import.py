import argparse
import re

import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image
from torchvision.models import resnet18
from torchvision.models.detection import RetinaNet, RetinaNet_ResNet50_FPN_V2_Weights, RetinaNet_ResNet50_FPN_Weights
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import retina
from retina.model.pretrained.torchvision_import import RELEASES, ImportSettings, convert_torchvision_checkpoint
from retina.model.serialization import load_model
from scripts.peer import (
    build_seeded_torchvision,
    calibrate_outputs,
    compute_match_fraction,
    to_detections,
    to_torchvision_input,
)
from tests.helpers import write_file

PHOTO_PATH = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


def read_photo():
    return np.array(Image.open(PHOTO_PATH).convert("RGB"))


@torch.no_grad()
def assert_equals_torchvision(detector, reference_model, image):
    expected = to_detections(reference_model([to_torchvision_input(image)])[0])
    detections = detector.predict(image, threshold=0.05)
    assert len(expected) > 20
    assert compute_match_fraction(expected, detections) == 1
    if len(expected) < reference_model.detections_per_img:
        assert len(detections) == len(expected)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_imported_model_gives_torchvision_detections(version, tmp_path):
    """Both get a smaller input size than the default, which is 4 times faster."""
    reference_model = build_seeded_torchvision(version, 5)
    reference_model.transform.min_size = (400,)
    reference_model.transform.max_size = 667
    calibrate_outputs(reference_model, read_photo(), 1500)
    torch.save(reference_model.state_dict(), tmp_path / "weights.pth")
    retina.import_weights(tmp_path / "weights.pth", tmp_path / "model.safetensors", min_size=400, max_size=667)
    detector = retina.load(tmp_path / "model.safetensors", device="cpu")
    wide_image = np.array(Image.fromarray(read_photo()[100:331]).resize((2101, 947)))
    for image in (read_photo(), wide_image):
        assert_equals_torchvision(detector, reference_model, image)


def test_import_command_prints_assumptions_and_options_set_them(cli, tmp_path):
    torch.manual_seed(0)
    sizes = [(size, int(size * 1.3)) for size in (12, 24, 48, 96, 192)]
    reference_model = RetinaNet(
        _resnet_fpn_extractor(resnet18(), 3, [2, 3, 4], LastLevelP6P7(256, 256)),
        num_classes=3,
        min_size=160,
        max_size=224,
        image_mean=[0.4, 0.5, 0.6],
        anchor_generator=AnchorGenerator(sizes, [(0.4, 1.5)] * 5),
        nms_thresh=0.3,
    ).eval()
    calibrate_outputs(reference_model, read_photo(), 200)
    torch.save(reference_model.state_dict(), tmp_path / "weights.pth")
    command = ["import", tmp_path / "weights.pth", "--out", tmp_path / "model.safetensors"]
    status, output = cli(*command)
    assert status == 2
    assert "has 4 anchors for each location" in output

    options = [
        "--anchor-ratios",
        "0.4,1.5",
        "--min-size",
        "160",
        "--max-size",
        "224",
        "--image-mean",
        "0.4,0.5,0.6",
        "--nms-iou",
        "0.3",
    ]
    status, output = cli(*command, *options, "--anchor-sizes", ",".join(map(str, np.ravel(sizes))))
    assert status == 0
    assert re.findall(r"\((--[\w-]+)\)", output) == ["--norm-eps", "--image-std", "--classes"]
    assert_equals_torchvision(retina.load(tmp_path / "model.safetensors", "cpu"), reference_model, read_photo())

    status, output = cli(*command, *options, "--anchor-sizes", "1,2,3,4,5,6,7,8,9,10")
    assert status == 2
    assert "double from each level" in output


def test_coco_weights_keep_category_ids_and_drop_unused_outputs(coco_v1):
    model = convert_torchvision_checkpoint(coco_v1.state_dict(), "test")
    class_ids = {class_info.name: class_info.id for class_info in model.spec.classes}
    assert (len(class_ids), class_ids["person"], class_ids["stop sign"], class_ids["toothbrush"]) == (80, 1, 13, 90)
    assert model.spec.architecture.norm_eps == 0
    resize = model.spec.preprocessing.resize
    assert ((resize.short_side,), resize.size) == (coco_v1.transform.min_size, coco_v1.transform.max_size)
    images = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        expected = coco_v1.head(list(coco_v1.backbone(images).values()))["cls_logits"][..., list(class_ids.values())]
        torch.testing.assert_close(model(images).class_logits, expected, atol=1e-3, rtol=1e-4)


def test_91_custom_classes_keep_every_output(coco_v1):
    spec = convert_torchvision_checkpoint(coco_v1.state_dict(), "test", ImportSettings(coco=False)).spec
    assert spec.class_names == [str(index) for index in range(91)]
    assert spec.architecture.norm_eps is None


def test_import_reads_older_keys_inside_training_checkpoint(coco_v1, tmp_path):
    def convert_to_older_key(key):
        key = re.sub(r"(_blocks\.\d)\.0", r"\1", key)
        return "module." + re.sub(r"conv\.(\d)\.0", lambda match: f"conv.{2 * int(match[1])}", key)

    state_dict = {convert_to_older_key(key): tensor for key, tensor in coco_v1.state_dict().items()}
    torch.save({"model": state_dict, "args": argparse.Namespace(lr=0.1)}, tmp_path / "old.pth")
    retina.import_weights(tmp_path / "old.pth", tmp_path / "model.safetensors")
    expected = convert_torchvision_checkpoint(coco_v1.state_dict(), "test").state_dict()
    torch.testing.assert_close(load_model(tmp_path / "model.safetensors").state_dict(), expected)


def test_release_is_read_from_torchvision_cache(coco_v1, tmp_path, monkeypatch):
    weights_enums = (RetinaNet_ResNet50_FPN_Weights, RetinaNet_ResNet50_FPN_V2_Weights)
    assert list(RELEASES.values()) == [weights.COCO_V1.url for weights in weights_enums]
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(coco_v1.state_dict(), tmp_path / "hub/checkpoints" / RELEASES["torchvision:v1"].rpartition("/")[2])
    assert retina.load("torchvision:v1").classes[:2] == ["person", "bicycle"]


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_checkpoint_cannot_run_code(tmp_path):
    torch.save({"model": CreatesFileWhenUnpickled(tmp_path / "created")}, tmp_path / "bad.pth")
    with pytest.raises(retina.InputError, match="could run code"):
        retina.import_weights(tmp_path / "bad.pth", tmp_path / "model.safetensors")
    assert not (tmp_path / "created").exists()


def test_import_rejects_unusable_checkpoint_and_settings(coco_v1, tmp_path):
    with pytest.raises(retina.InputError, match="91 class outputs, but 2 names"):
        convert_torchvision_checkpoint(coco_v1.state_dict(), "test", ImportSettings(["a", "b"]))
    with pytest.raises(retina.InputError, match="not a checkpoint of torchvision's RetinaNet"):
        convert_torchvision_checkpoint(coco_v1.backbone.state_dict(), "test")
    incomplete_state_dict = coco_v1.state_dict()
    del incomplete_state_dict["backbone.body.layer2.0.conv1.weight"]
    with pytest.raises(retina.InputError, match="layer2.0.conv1"):
        convert_torchvision_checkpoint(incomplete_state_dict, "test")
    with pytest.raises(retina.InputError, match="anchor_ratios must be positive"):
        retina.import_weights("any.pth", tmp_path / "model.safetensors", anchor_ratios=[1, 0])
    with pytest.raises(retina.InputError, match="--overwrite"):
        retina.import_weights("any.pth", write_file(tmp_path / "user.safetensors", "the user's file"))
