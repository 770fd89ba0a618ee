from pathlib import Path

import pytest

from retina import InputError
from retina.config import Config, list_presets, load_config
from retina.config.loading import format_config
from tests.helpers import write_file


def test_layers_apply_in_order_and_paths_follow_their_file(tmp_path, monkeypatch):
    write_file(tmp_path / "a/base.yaml", "extends: paper-r50\ndata: {train: t.json}\nmodel: {width: 32, depth: 1}")
    child = write_file(tmp_path / "b/child.yaml", "extends: ../a/base.yaml\nmodel:\n  depth: 3\ntrain.seed: 4")
    monkeypatch.chdir(tmp_path / "b")
    config = load_config(child, ["train.seed=5", "data.val=v.json"])
    assert (config.model.width, config.model.depth, config.train.seed, config.matching.kind) == (32, 3, 5, "iou")
    assert (config.data.train, config.data.val) == (tmp_path / "a/t.json", tmp_path / "b/v.json")


def test_new_length_replaces_an_inherited_one():
    train = load_config(None, ["extends=paper-r50", "train.epochs=100"]).train
    assert (train.epochs, train.steps) == (100, None)


def test_numbers_are_numbers_and_names_are_text(tmp_path):
    text = "train: {lr: 1e-4}\ndata: {classes: [no, 010, 1.10, null]}\naugment:\n  transforms: [{name: Blur, p: 1e-1}]"
    config = load_config(write_file(tmp_path / "c.yaml", text))
    assert config.train.lr == 1e-4
    assert config.data.classes == ["no", "010", "1.10", "null"]
    assert config.augment.transforms == [{"name": "Blur", "p": 0.1}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_is_read(tmp_path, encoding):
    text = (
        "data:\r\n  classes: [고양이]\r\n  train: labels\\a.json\r\ntrain:\r\n  optimizer: SGD\r\n  compile: False\r\n"
    )
    config = load_config(write_file(tmp_path / "c.yaml", text.encode(encoding)))
    assert (config.data.classes, config.train.optimizer, config.train.compile) == (["고양이"], "sgd", False)
    assert config.data.train == tmp_path / "labels/a.json"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epocs: 3}", "Did you mean 'train.epochs'"),
        ("trian: {epochs: 3}", "Did you mean 'train'"),
        ("epochs: 3", "Did you mean 'train.epochs'"),
        ("train:\n  seed: 1\n  seed: 2", "line 3: the key 'seed' is repeated"),
        ("train: {seed: 1}\ntrain.seed: 2", "repeated"),
        ("train: {epochs: -1}", r"c.yaml: train.epochs = '-1'"),
        ("train: {lr: nan}", "finite"),
        ("train: 3", "is a section"),
        ("train:\n\tseed: 1", "line 2.*tabs"),
        ("extends: c.yaml", "cycle"),
        ("extends: paper-r5", "Did you mean 'paper-r50'"),
        ("- 1", "key: value"),
        ("a: " + "[" * 5000, "limit"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)), "limit"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_config_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write_file(tmp_path / "c.yaml", text))


@pytest.mark.parametrize("name", list_presets())
def test_preset_round_trip(name, tmp_path):
    config = load_config(name, [f"out={tmp_path}"])
    assert load_config(write_file(tmp_path / "saved.yaml", format_config(config))) == config


def test_default_preset_is_the_schema():
    assert load_config("default") == Config(out=Path("runs/train"))
