"""What earlier releases stored must keep opening. Each archive is a run that was stopped halfway, and its data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import retina
from retina.config import load_config
from retina.model.metadata import FORMAT_VERSION
from retina.model.serialization import load_model
from retina.training.checkpoint import load_checkpoint
from retina.training.migrations import STATE_VERSION
from retina.training.step import TrainStep

ARCHIVES = sorted((Path(__file__).parent / "stored").glob("model*-state*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


def list_tensors(state):
    """The tensors of nested dicts, in an order that renaming a key does not change."""
    if isinstance(state, dict):
        return [tensor for value in state.values() for tensor in list_tensors(value)]
    return [state.flatten().tolist()] if isinstance(state, torch.Tensor) else []


def test_current_versions_are_stored():
    assert f"model{FORMAT_VERSION}-state{STATE_VERSION}" in [archive.stem for archive in ARCHIVES]


def test_stored_model_predicts_the_same(stored):
    expected = json.loads((stored / "expected.json").read_text())
    detections = retina.load(stored / "run/last.safetensors", "cpu", "fp32").predict(stored / "val/0001.jpg", 0)[:5]
    assert len(expected["scores"]) == 5
    np.testing.assert_allclose(detections.scores, expected["scores"], rtol=1e-4)
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.05)


def test_stored_run_resumes_from_all_of_its_state(stored, monkeypatch):
    raw_checkpoint = torch.load(stored / "run/state.pt")
    stored_tensors = list_tensors(raw_checkpoint.get("train_step") or raw_checkpoint["learner"])
    stored_ema = load_model(stored / "run/last.safetensors").state_dict()
    take_step = TrainStep.__call__
    steps = []

    def take_checked_step(train_step, micro_batches, step, *arguments):
        if not steps:  # the weights, the EMA and the optimizers' moments are those of the file
            assert sorted(list_tensors(train_step.state_dict())) == sorted(stored_tensors)
            torch.testing.assert_close(train_step.ema.model.state_dict(), stored_ema, rtol=0, atol=0)
        steps.append(step)
        return take_step(train_step, micro_batches, step, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", take_checked_step)
    result = retina.train(stored / "run.yaml", resume=True)
    assert steps == [2, 3] and result.report.exists()
    adamw_states = load_checkpoint(result.out)["train_step"]["optimizer"]["AdamW"]["state"].values()
    assert {state["step"].item() for state in adamw_states} == {4}
    key = "regression_head.output.weight"
    assert 0 < (load_model(result.model).state_dict()[key] - stored_ema[key]).abs().max() < 0.01


def test_stored_model_is_fine_tuned(stored):
    initial_path = stored / "run/last.safetensors"
    settings = [f"model.init={initial_path}", f"out={stored / 'tuned'}", "train.steps=1", "train.lr=1e-4"]
    retina.train(stored / "run.yaml", *settings)
    tuned_model = load_model(stored / "tuned/last.safetensors")
    initial_model = load_model(initial_path)
    torch.testing.assert_close(tuned_model.state_dict(), initial_model.state_dict(), atol=1e-3, rtol=0)
    assert not torch.equal(tuned_model.regression_head.output.weight, initial_model.regression_head.output.weight)


def test_run_of_the_earlier_accurate_preset_resumes_as_it_began(tmp_path):
    shutil.unpack_archive(ARCHIVES[1], tmp_path)
    checkpoint = torch.load(tmp_path / "run/state.pt")
    config = json.loads(checkpoint["config"])
    config["detect"]["zooms"] = checkpoint["requested"]["detect.zooms"] = [1, 1, 1.25, 1.25]
    torch.save(checkpoint | {"config": json.dumps(config)}, tmp_path / "run/state.pt")
    (tmp_path / "run.yaml").write_text((tmp_path / "run.yaml").read_text() + "extends: accurate\n")
    model_path = retina.train(tmp_path / "run.yaml", resume=True).model
    assert retina.load(model_path).spec.architecture.dinov2 == "none"


def test_run_of_the_earlier_fast_preset_resumes_as_it_began(tmp_path):
    shutil.unpack_archive(ARCHIVES[2], tmp_path)
    checkpoint = torch.load(tmp_path / "run/state.pt")
    defaults = {"model.min_level": None, "model.width": 64, "model.pyramid": "top_down"}
    earlier_preset = {"model.backbone": "resnet18.tv_in1k", "model.frozen_stride": 4, "model.depth": 2}
    checkpoint["requested"] |= defaults | earlier_preset | {"train.backbone_lr_factor": 0.03}
    torch.save(checkpoint, tmp_path / "run/state.pt")
    settings = yaml.safe_load((tmp_path / "run.yaml").read_text())
    del settings["model"]
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings | {"extends": "fast"}))
    config = load_config(retina.train(tmp_path / "run.yaml", resume=True).out / "config.yaml")
    assert (config.model.backbone, config.model.box_encoding, config.matching.kind) == ("lcnet_035", "deltas", "atss")
    assert (config.loss.gamma, config.augment.copy_paste, config.train.backbone_muon) == (2, 0, False)
