import tomllib

import retina
from tests.helpers import ROOT


def test_info_lists_classes_thresholds_and_input_size(trained, cli):
    status, output = cli("info", trained.model)
    detector = retina.load(trained.model)
    assert status == 0
    assert "test_resnet" in output and "long side 128 px" in output and "Training images: 16" in output
    rows = [line.split() for line in output.splitlines()[-len(detector.classes) - 1 :] if line]
    assert {row[0]: row[2] for row in rows[-len(detector.classes) :]} == {
        name: f"{threshold:.3f}" for name, threshold in detector.thresholds.items()
    }


def test_version_is_that_of_package(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version") == (0, f"retina {version}\n")


def test_dir_lists_api_that_is_not_yet_imported():
    assert {"load", "train", "info", "Detector", "__version__"} <= set(dir(retina))
