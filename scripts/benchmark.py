"""Times retina and its peers on the same weights and inputs: `python -m scripts.benchmark` (Linux)."""

import argparse
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    # "module:function" in scripts.benchmarks. It is imported on use, so that annotation benchmarks load no torch.
    function_name: str
    uses_gpu: bool = False
    is_default: bool = True


PARTS = {
    "inference": Part("inference:benchmark_inference"),
    "variety": Part("inference:benchmark_inference_variants"),
    "folder_of_photos": Part("inference:benchmark_photo_directory"),
    "default_recipe": Part("default_recipe:benchmark_default_recipe"),
    "presets": Part("default_recipe:benchmark_presets"),
    "training": Part("training:benchmark_training_step"),
    "loss": Part("training:benchmark_loss"),
    "host_work": Part("host_work:benchmark_host_work"),
    "exported": Part("deployment:benchmark_exported_models"),
    "exported_start_up": Part("deployment:benchmark_exported_startup"),
    "streaming": Part("streaming:benchmark_streaming"),
    "huge_image": Part("deployment:benchmark_tiled_prediction"),
    "video": Part("deployment:benchmark_video_prediction"),
    "report": Part("deployment:benchmark_report"),
    "scoring": Part("annotations:benchmark_evaluation"),
    "reading": Part("annotations:benchmark_reading"),
    "scanning": Part("annotations:benchmark_scan"),
    "start_up": Part("annotations:benchmark_startup"),
    "reading_tenfold": Part("annotations:benchmark_tenfold_reading", is_default=False),
    "gpu_inference": Part("inference:benchmark_gpu_inference", uses_gpu=True),
    "gpu_training": Part("gpu_training:benchmark_paper_training", uses_gpu=True),
    "gpu_default_run": Part("gpu_default_run:benchmark_default_run", uses_gpu=True),
}


def describe_hardware(device: str) -> str:
    import torch

    model_line = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "name" in line)
    fields = [model_line.partition(": ")[2], f"{torch.get_num_threads()} threads"]
    if device == "cuda":
        fields.append(torch.cuda.get_device_name())
    return ", ".join([*fields, f"torch {torch.__version__}"])


def run_part(part: Part, directory: Path, round_count: int, device: str) -> None:
    run_benchmark = pkgutil.resolve_name(f"scripts.benchmarks.{part.function_name}")
    if part.uses_gpu:
        run_benchmark(directory, round_count, device)
    else:
        run_benchmark(directory, round_count)


def run_gpu_tests() -> int:
    """Returns pytest's exit status. Other test modules are not imported, so their libraries may be missing."""
    test_paths = sorted(Path(__file__).parents[1].glob("tests/**/test_*.py"))
    gpu_test_paths = [path for path in test_paths if re.search("mark.gpu|graph_device", path.read_text("utf-8"))]
    options = ["-q", "-m", "gpu", "--numprocesses=8", "--dist=worksteal"]  # the tests are small, and share one GPU
    return subprocess.run([sys.executable, "-m", "pytest", *options, *gpu_test_paths]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="by default, the CPU parts but reading_tenfold")
    parser.add_argument("--gpu", action="store_true", help="run the GPU tests, and then the GPU parts")
    parser.add_argument("--rounds", type=int, default=5, help="the number of timed rounds")
    arguments = parser.parse_args()
    default_names = [name for name, part in PARTS.items() if part.is_default and part.uses_gpu == arguments.gpu]

    import torch  # not at module level, since each spawned process imports this module

    device = "cuda" if torch.cuda.is_available() else "cpu"
    test_status = 0
    if arguments.gpu:
        if device != "cuda":
            parser.error("--gpu needs a CUDA device")
        test_status = run_gpu_tests()
    print(f"{describe_hardware(device)}\n")
    print("| Workload | retina | Peer | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.parts or default_names:
            run_part(PARTS[name], Path(directory), arguments.rounds, device)
    sys.exit(test_status)


if __name__ == "__main__":
    main()
