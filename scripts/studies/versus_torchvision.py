"""Trains torchvision's RetinaNet and then retina's presets, and plots validation AP against wall time."""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scripts.studies.peer_training import BACKBONE_NAME, train_torchvision
from scripts.studies.records import (
    APCurve,
    Records,
    add_data_argument,
    create_study_parser,
    format_variant_name,
    open_records,
)
from scripts.studies.tables import format_mean_std, print_table

_CANDIDATE_LRS = (3e-5, 1e-4, 3e-4, 1e-3)
_TRIAL_TIME_FRACTION = 0.075  # of --peer-minutes, for each candidate learning rate
_RESNET18_SETTINGS = [
    f"model.backbone={BACKBONE_NAME}",
    "model.frozen_stride=4",
    "model.depth=2",
    "train.backbone_lr_factor=0.03",
]

TableRow = tuple[str, str, str]  # trainer, minutes, AP


class Variant(NamedTuple):
    legend_label: str
    name: str
    settings: list[str]
    minutes: float
    validation_count: int


def run_torchvision(records: Records, data_directory: Path, minutes: float, axes: Axes) -> list[TableRow]:
    """Selects the learning rate in short trials, trains with it for `minutes`, and plots that run."""

    def get_curve(run_minutes: float, lr: float, validation_count: int) -> APCurve:
        train = partial(train_torchvision, data_directory, run_minutes, lr, validation_count)
        return records.get_or_compute(f"torchvision minutes={run_minutes:g} lr={lr:g} {validation_count=}", train)

    rows = []
    ap_by_lr = {}
    for lr in _CANDIDATE_LRS:
        [(trial_minutes, ap)] = get_curve(_TRIAL_TIME_FRACTION * minutes, lr, validation_count=1)
        ap_by_lr[lr] = ap
        rows.append((f"torchvision, lr {lr:g}", f"{trial_minutes:.1f}", f"{ap:.3f}"))
    best_lr = max(ap_by_lr, key=lambda lr: ap_by_lr[lr])
    curve = get_curve(minutes, best_lr, validation_count=4)
    _plot_curve(axes, curve, "0.35", f"torchvision, from {BACKBONE_NAME}")
    best_ap = max(ap for _, ap in curve)
    return [*rows, (f"torchvision, lr {best_lr:g}", f"{minutes:g}", f"{best_ap:.3f}")]


def run_variant(
    records: Records, data_directory: Path, variant: Variant, seed_count: int, axes: Axes, color: str
) -> TableRow:
    """Trains and plots each seed of `variant`."""
    settings = [
        *variant.settings,
        f"train.minutes={variant.minutes:g}",
        f"train.validations={variant.validation_count}",
    ]
    runs = records.train_seeds(data_directory / "train.json", data_directory / "val.json", settings, seed_count)
    for seed, run in enumerate(runs):
        _plot_curve(axes, run["curve"], color, variant.legend_label if seed == 0 else None)
    name = format_variant_name(f"retina, {variant.name}", runs)
    return name, f"{variant.minutes:g}", format_mean_std([run["ap"] for run in runs])


def _plot_curve(axes: Axes, curve: APCurve, color: str, legend_label: str | None) -> None:
    axes.plot([minutes for minutes, _ in curve], [ap for _, ap in curve], "o-", color=color, label=legend_label)


def _list_variants(arguments: argparse.Namespace) -> list[Variant]:
    if not arguments.seeds:
        return []
    short_minutes = arguments.peer_minutes / 10
    variants = [
        Variant("retina, from resnet50.detr_coco", "default", [], arguments.minutes, validation_count=5),
        Variant("retina, a tenth of the time", "default", [], short_minutes, validation_count=2),
        Variant(f"retina, from {BACKBONE_NAME}", "ResNet-18", _RESNET18_SETTINGS, short_minutes, validation_count=2),
    ]
    if arguments.accurate_minutes:
        minutes = arguments.accurate_minutes
        variants.append(Variant("retina, accurate", "accurate", ["extends=accurate"], minutes, validation_count=2))
    return variants


def main() -> None:
    parser = create_study_parser(__doc__)
    add_data_argument(parser)
    parser.add_argument("--peer-minutes", type=float, default=20, help="torchvision's training time")
    parser.add_argument("--minutes", type=float, default=10, help="the time of the default preset's long run")
    parser.add_argument("--accurate-minutes", type=float, default=0, help="the time of `accurate`; 0 skips it")
    parser.add_argument("--seeds", type=int, default=2, help="the runs of each preset; 0 trains only torchvision")
    arguments = parser.parse_args()

    data_directory = arguments.data
    figure_name = f"versus-{data_directory.name}.png"
    records_path = arguments.out / f"versus-{data_directory.name}.json"
    with open_records(records_path, arguments.overwrite, [figure_name]) as records:
        figure = Figure((7, 4.2), layout="constrained")
        axes = figure.subplots()
        rows = run_torchvision(records, data_directory, arguments.peer_minutes, axes)
        for index, variant in enumerate(_list_variants(arguments)):
            rows.append(run_variant(records, data_directory, variant, arguments.seeds, axes, color=f"C{index}"))
        axes.set(title=data_directory.name, xlabel="minutes", ylabel="validation AP", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend(loc="best")
        with records.writer.create_path(figure_name, "visualization") as figure_path:
            figure.savefig(figure_path, dpi=100)
    print_table(("Trainer", "Minutes", "AP"), rows)


if __name__ == "__main__":
    main()
