"""Seeded guards on the accuracy of the recipes. They download pretrained backbones."""

import json

import retina
from tests.helpers import get_real_data


def test_demo_learns_from_pretrained_weights(cli, tmp_path):
    settings = ["train.steps=60", "train.validations=1", "augment.crop=160"]  # a fraction of the demo's length
    status, output = cli("demo", "--out", tmp_path, *settings)
    assert status == 0, output
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["AP50"] > 0.8
    assert len(list((tmp_path / "predict/pictures").iterdir())) == 50


def test_default_recipe_keeps_its_ap_on_bccd(tmp_path):
    bccd = get_real_data("bccd")
    settings = {"out": tmp_path, "device": "cpu", "data": {"train": bccd / "train.json", "val": bccd / "val.json"}}
    short_run = ["train.steps=70", "train.validations=1", "input.size=256", "augment.crop=128"]
    assert retina.train(settings, *short_run).metrics["AP"] > 0.3  # two seeds give 0.33 and 0.34
