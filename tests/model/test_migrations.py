import json
from dataclasses import replace

from retina.model.metadata import dump_spec, parse_spec
from retina.model.migrations import migrate_state_dict
from retina.structures.model_spec import TtaView
from tests.helpers import build_tiny_model

VERSION_3_SPEC = {
    "architecture": {
        "backbone": "resnet18",
        "min_level": 3,
        "max_level": 5,
        "p6_from": "p5",
        "width": 16,
        "depth": 1,
        "head_norm": "group",
        "standardise": True,
    },
    "anchors": {"sizes": [4], "ratios": [1], "convention": "centred"},
    "preprocessing": {"resize": {"size": 128}, "mean": [0, 0, 0], "std": [1, 1, 1], "stretch": [1, 99]},
    "decoding": {"min_score": 0, "nms_iou": 0.5, "max_detections": 9, "views": [{"zoom": 2, "mirrored": True}]},
    "classes": [{"name": "a", "id": 1, "threshold": 0.5, "boxes": 7}, {"name": "b", "id": 2, "threshold": 0.5}],
    "left_out": ["c"],
}


def test_version_3_spec_keeps_every_renamed_value():
    spec = parse_spec(json.dumps(VERSION_3_SPEC), 3)
    assert spec.anchors.convention == "centered"
    assert spec.preprocessing.clip_percentiles == (1, 99)
    assert spec.decoding.views == (TtaView(scale=2, hflip=True),)
    assert [class_info.box_count for class_info in spec.classes] == [7, None]
    assert spec.excluded_classes == ("c",)
    assert parse_spec(dump_spec(spec)) == spec


def test_views_keep_their_documented_json_names():
    spec = build_tiny_model().spec
    spec = replace(spec, decoding=replace(spec.decoding, views=(TtaView(1.5, True),)))
    assert json.loads(dump_spec(spec))["decoding"]["views"] == [{"zoom": 1.5, "mirrored": True}]


def test_state_dict_migration_keeps_order_and_applies_only_to_older_versions():
    state_dict = {"pyramid.upward.0.first.bias": 0, "backbone.body.conv1.weight": 1, "box_subnet.hidden.2.weight": 2}
    expected_keys = [
        "fpn.bottom_up_blocks.0.conv1.bias",
        "backbone.body.conv1.weight",
        "regression_head.convs.2.weight",
    ]
    assert list(migrate_state_dict(state_dict, 3)) == expected_keys
    assert migrate_state_dict(state_dict, 4) == state_dict
