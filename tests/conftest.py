import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import retina
from retina.cli.main import main
from retina.data.synthetic import write_shapes
from retina.runtime.threads import count_cores
from scripts.peer import build_seeded_torchvision
from tests.graph_emulation import emulate_graphs
from tests.helpers import TINY_SETTINGS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    # pytest-xdist's workers and their subprocesses share the cores. OpenMP is very slow with more threads than cores.
    thread_count = max(count_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")), 1)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    torch.set_num_threads(thread_count)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """A device on which CUDA graphs are captured and replayed: by emulation on the CPU."""
    if request.param == "cpu":
        emulate_graphs(monkeypatch)
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A directory with train.json (16 images) and val.json (3)."""
    directory = tmp_path_factory.mktemp("shapes")
    write_shapes(directory, "train", 16, seed=1, shape=(96, 128))
    write_shapes(directory, "val", 3, seed=2, shape=(96, 128))
    return directory


@pytest.fixture
def tiny_run(shapes, tmp_path):
    """The arguments of a quick run into `tmp_path / "run"`."""
    return [
        *TINY_SETTINGS,
        f"data.train={shapes / 'train.json'}",
        f"data.val={shapes / 'val.json'}",
        f"out={tmp_path / 'run'}",
    ]


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A tiny model that has learned enough to detect something."""
    data = [f"data.train={shapes / 'train.json'}", f"data.val={shapes / 'val.json'}"]
    return retina.train(
        *TINY_SETTINGS, *data, "train.steps=120", "train.lr=0.01", f"out={tmp_path_factory.mktemp('trained')}"
    )


@pytest.fixture(scope="session")
def coco_v1():
    return build_seeded_torchvision("v1", 91)


@pytest.fixture
def cli(monkeypatch, capsys):
    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["retina", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, "".join(capsys.readouterr())

    return run_cli
