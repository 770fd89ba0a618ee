import pytest
import torch
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.retinanet import _default_anchorgen

from retina.config import load_config
from retina.model.box_coder import BoxCoder
from retina.ops.anchors import build_anchor_grid
from retina.structures.model_spec import AnchorSpec


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_anchors_and_decoding_stay_float32_under_autocast(dtype):
    with torch.autocast("cpu", dtype):
        anchors = build_anchor_grid(AnchorSpec((4.1,), (1,)), range(3, 8), (1344, 1344)).boxes
        boxes = BoxCoder().decode(torch.zeros(len(anchors), 4, dtype=dtype), anchors)
    assert boxes.dtype == anchors.dtype == torch.float32
    assert boxes[167].tolist() == pytest.approx([1340 - 16.4, 4 - 16.4, 1340 + 16.4, 4 + 16.4], abs=1e-3)


def test_paper_anchors_equal_torchvision_under_its_convention():
    config = load_config("paper-r50").anchors
    spec = AnchorSpec(tuple(config.sizes), tuple(config.ratios), "torchvision")
    anchors = build_anchor_grid(spec, range(3, 8), (800, 1344))
    features = [torch.empty(1, 1, *grid_size) for grid_size in anchors.grid_sizes]
    images = ImageList(torch.empty(1, 3, 800, 1344), [(800, 1333)])
    assert torch.equal(anchors.boxes, _default_anchorgen()(images, features)[0])
    assert len(anchors.boxes) > 100_000
