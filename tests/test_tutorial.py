import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import retina
from retina.data.synthetic import write_shapes
from retina.workflows import export
from tests.helpers import ROOT, TINY_SETTINGS

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def test_tutorial_commands_and_onnx_example_run(cli, trained, tmp_path, monkeypatch):
    """A few steps from the tiny trained model replace the ten minutes of each run."""
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "export", "images", 20, seed=10, shape=(96, 128))
    write_shapes(tmp_path / "corrected", "images", 2, seed=11, shape=(200, 300))
    shutil.copytree("corrected/images", "photos")
    shutil.move("photos/0001.jpg", "photos/photo.jpg")
    write_onnx = export.write_onnx

    def write_onnx_once(model, path, *arguments, **options):
        """Both exports are of the same model, and tracing it is slow."""
        if Path("final.onnx").exists():
            shutil.copy("final.onnx", path)
        else:
            write_onnx(model, path, *arguments, **options)

    monkeypatch.setattr(export, "write_onnx", write_onnx_once)

    commands = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL)).splitlines()
    assert len(commands) > 9
    for program, command, *arguments in map(shlex.split, commands):
        if command == "train":
            arguments = [f"model.init={trained.model}", *arguments, *TINY_SETTINGS]
        status, output = cli(command, *arguments)
        assert (program, status) == ("retina", 0), output

    [script] = re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)
    assert script.index("ORT_DISABLE_TELEMETRY") < script.index("import onnxruntime")
    block_imports = "import sys; sys.modules['torch'] = sys.modules['retina'] = None\n"
    process = subprocess.run([sys.executable, "-c", block_imports + script], capture_output=True, text=True, check=True)
    rows = [line.split() for line in process.stdout.splitlines()]
    detector = retina.load("final.safetensors", precision="fp32")
    expected = detector.predict("photos/photo.jpg")
    assert len(rows) == pytest.approx(len(expected), rel=0.1)
    assert rows[0][0] == detector.classes[expected.labels[0]]
    np.testing.assert_allclose(np.array(rows[0][2:], float), expected.boxes[0], atol=0.5)
