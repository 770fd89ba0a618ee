"""Training runs whose length is set in steps. Each has its own directory, from which it is resumed or read again."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import retina
from retina.workflows.train import TrainResult


def create_run_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the arguments of `train_seeds`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="a dataset with train and val splits")
    parser.add_argument("--steps", type=int, required=True, help="the length of each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="each variant has one run for each")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--out", type=Path, default=Path("runs/studies"), help="the directory for the runs")
    return parser


def train_seeds(arguments: argparse.Namespace, name: str, settings: Sequence[str]) -> list[TrainResult]:
    """Trains, resumes or reads the runs of the variant `name`. Other `settings` than those they have are an error."""
    variant = re.sub(r"\W+", "-", name.lower())
    results = []
    for seed in arguments.seeds:
        base_settings = {
            "out": arguments.out / arguments.data.name / f"{variant}-{arguments.steps}-steps-seed-{seed}",
            "data": {"train": arguments.data},
            "train": {"steps": arguments.steps, "seed": seed, "validations": 1},
        }
        results.append(retina.train(base_settings, *settings, *arguments.set, resume=True))
    return results
