import sys

import pytest

from retina.config import load_config
from scripts.studies import preset_study
from tests.helpers import TINY_SETTINGS


@pytest.mark.parametrize("variant", preset_study.ABLATIONS)
def test_ablation_has_valid_settings_that_differ_from_nano(variant):
    config = load_config("nano", preset_study.ABLATIONS[variant])
    assert (config == load_config("nano")) == (variant == "nano")


def test_preset_study_does_not_repeat_finished_runs(monkeypatch, capsys, shapes, tmp_path):
    arguments = [shapes, "presets", "--variants", "nano", "--steps", 4, "--seeds", 0, "--out", tmp_path]
    monkeypatch.setattr(sys, "argv", ["preset_study", *map(str, arguments), "--set", *TINY_SETTINGS])
    tables = []
    modification_times = []
    for _ in range(2):
        preset_study.main()
        tables.append(capsys.readouterr().out.splitlines()[-1])
        [model_path] = tmp_path.glob("*/nano-4-steps-seed-0/last.safetensors")
        modification_times.append(model_path.stat().st_mtime_ns)
    assert tables[0].startswith("| nano | 0.") and tables[1] == tables[0]
    assert modification_times[1] == modification_times[0]
