"""Trains the presets, ablates `nano` and measures distillation, in runs whose length is set in steps.

The same command skips the finished runs and resumes an interrupted one.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from scripts.studies.step_runs import create_run_parser, train_seeds
from scripts.studies.tables import format_mean_std, print_table

_PRESETS = ("nano", "fast", "default", "accurate")
ABLATIONS = {
    "nano": [],
    "AdamW for the backbone": ["train.backbone_muon=false", "train.backbone_lr_factor=0.02"],
    "Gamma 2": ["matching.kind=task_aligned", "loss.gamma=2"],
    "ATSS and gamma 2": ["matching.kind=atss", "model.box_encoding=distribution"],
    "ATSS, gamma 2 and box deltas": ["matching.kind=atss"],
}


def compare_variants(arguments: argparse.Namespace, settings_by_variant: Mapping[str, Sequence[str]]) -> None:
    """Prints the AP and the training time of each variant."""
    rows = []
    for name in arguments.variants or settings_by_variant:
        results = train_seeds(arguments, name, settings_by_variant[name])
        minutes = max(result.history[-1][0] for result in results) / 60
        rows.append((name, format_mean_std([result.metrics["AP"] for result in results]), f"{minutes:.0f}"))
    print_table((f"{arguments.steps} steps", "AP", "Minutes"), rows)


def main() -> None:
    parser = create_run_parser(__doc__)
    parser.add_argument("study", choices=["presets", "ablation", "distillation"])
    parser.add_argument("--variants", nargs="+", help="the rows of the study's table to run; by default all")
    parser.add_argument("--teacher", type=Path, help="the model file for the study `distillation`")
    arguments = parser.parse_args()

    if arguments.study == "presets":
        variants = {preset: [f"extends={preset}"] for preset in _PRESETS}
    elif arguments.study == "ablation":
        variants = {name: ["extends=nano", *settings] for name, settings in ABLATIONS.items()}
    elif arguments.teacher:
        variants = {"nano": ["extends=nano"], "nano, distilled": ["extends=nano", f"model.teacher={arguments.teacher}"]}
    else:
        parser.error("the study `distillation` requires --teacher")
    if not set(arguments.variants or ()) <= set(variants):
        parser.error(f"--variants must be among {list(variants)}")
    compare_variants(arguments, variants)


if __name__ == "__main__":
    main()
