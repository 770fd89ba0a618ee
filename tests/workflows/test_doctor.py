import pytest
import torch

from retina.data.pipeline import device_loader
from retina.diagnostics import training_checks, trial_run
from retina.inference.detector import Detector
from retina.model.optimization.convolution import FusedConv2d
from retina.training import initialization
from tests.graph_emulation import emulate_graphs


@pytest.fixture(autouse=True)
def small_backbone(monkeypatch):
    monkeypatch.setattr(trial_run, "_SETTINGS", [*trial_run._SETTINGS, "model.backbone=test_resnet", "model.depth=1"])


def read_statuses(output):
    lines = [line.split(":")[0].split(None, 1) for line in output.splitlines() if line.startswith(("ok ", "FAILED "))]
    return {name: status for status, name in lines}


def test_doctor_passes_and_prints_versions_and_speeds(cli):
    status, output = cli("doctor", "--device", "cpu")
    assert (status, read_statuses(output)) == (0, dict.fromkeys(["training", "gradients", "inference"], "ok"))
    assert f"torch: {torch.__version__.partition('+')[0]}" in output and "steps a second" in output


@pytest.fixture
def emulated_gpu(monkeypatch):
    emulate_graphs(monkeypatch)
    monkeypatch.setitem(training_checks._TIMED_STEP_COUNT_BY_DEVICE, "cpu", 10)
    monkeypatch.setattr(trial_run, "_SETTINGS", [*trial_run._SETTINGS, "train.cuda_graph=true"])
    monkeypatch.setattr(initialization, "can_load_on_device", lambda *_: True)


def test_doctor_passes_the_paths_of_a_gpu(cli, emulated_gpu):
    status, output = cli("doctor", "--device", "cpu")
    assert (status, list(read_statuses(output).values())) == (0, ["ok"] * 6), output


def test_doctor_names_each_faulty_fast_path(cli, emulated_gpu, monkeypatch):
    """The faults are a wrong and uncapturable augmentation, a wrong convolution, and an error in inference."""
    monkeypatch.setattr(device_loader, "jitter_colors", lambda images, shifts: images * 0.9 + shifts.sum().item() * 0)
    convolve = FusedConv2d.forward
    monkeypatch.setattr(FusedConv2d, "forward", lambda *arguments, **options: 1.05 * convolve(*arguments, **options))
    monkeypatch.setattr(Detector, "predict", lambda *_: torch.empty(1 << 60))
    status, output = cli("doctor", "--device", "cpu")
    failed_checks = [name for name, check_status in read_statuses(output).items() if check_status == "FAILED"]
    assert (status, failed_checks) == (1, ["gradients", "augmentation", "training graphs", "inference"])
    assert "the augmentation: " in output and "inference: RuntimeError: " in output


def test_doctor_refuses_a_missing_device(cli):
    status, output = cli("doctor", "--device", "cuda:99")
    assert status == 2 and "cuda:99 is not available" in output
