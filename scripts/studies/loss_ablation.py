"""A small version of the ablation in "Focal Loss for Dense Object Detection": 9 anchors and max-IoU assignment."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import retina
from retina.config.resolved import ResolvedMatching
from retina.data.annotations.discovery import read_dataset
from retina.losses import sigmoid_focal_loss
from retina.model.retinanet import RetinaNet
from retina.model.serialization import load_model
from retina.training.assigners import IGNORED, GroundTruth, build_assigner
from scripts.studies.records import Records, add_data_argument, create_study_parser, format_variant_name, open_records
from scripts.studies.tables import format_mean_std, print_table

# A frozen ResNet-18, small crops and mild augmentation.
_BASE_SETTINGS = [
    "model.backbone=resnet18.tv_in1k",
    "model.depth=2",
    "model.frozen_stride=32",
    "model.min_level=3",
    "input.size=384",
    "augment.crop=192",
    "augment.scale=[0.7, 1.4]",
    "augment.transforms=[{name: HorizontalFlip, p: 0.5},"
    " {name: RandomBrightnessContrast, brightness_limit: 0.15, contrast_limit: 0.15, p: 0.5}]",
    "train.validations=1",
    "anchors.sizes=[2, 2.52, 3.17]",
    "anchors.ratios=[0.5, 1, 2]",
    "matching.kind=iou",
    "loss.kind=focal",
    "balance.sampling=none",
]
# Each gamma has the alpha that the paper reports as best for it.
_SETTINGS_BY_VARIANT = {
    "Cross-entropy": ["loss.gamma=0", "loss.alpha=none"],
    "α-balanced, α 0.75": ["loss.gamma=0", "loss.alpha=0.75"],
    "OHEM, 3 to 1": ["loss.gamma=0", "loss.alpha=none", "loss.hard_negatives=3"],
    "Focal, γ 0.5, α 0.5": ["loss.gamma=0.5", "loss.alpha=0.5"],
    "Focal, γ 2, α 0.25": [],
    "Focal, γ 5, α 0.25": ["loss.gamma=5"],
    "Focal, γ from 4 to 1": ["loss.gamma=4", "loss.gamma_end=1"],
    "Focal, γ 2, no prior bias": ["model.prior=0.5"],
}
_PLOTTED_GAMMAS = (0, 0.5, 1, 2, 5)
_PLOTTED_IMAGE_COUNT = 40


def compare_losses(records: Records, data_directory: Path, seed_count: int, step_count: int) -> None:
    """Trains with each classification loss, and prints its AP and AP50."""
    rows = []
    for variant, variant_settings in _SETTINGS_BY_VARIANT.items():
        settings = [*_BASE_SETTINGS, *variant_settings, f"train.steps={step_count}"]
        runs = records.train_seeds(data_directory / "train.json", data_directory / "val.json", settings, seed_count)
        ap = format_mean_std([run["ap"] for run in runs])
        ap50 = format_mean_std([run["ap50"] for run in runs])
        rows.append((format_variant_name(variant, runs), ap, ap50))
    print_table(("Loss", "AP", "AP50"), rows)


def plot_loss_distribution(data_directory: Path, step_count: int) -> Figure:
    """Trains with gamma 2, and plots the cumulative loss of that model's positives and negatives for each gamma."""
    data = {"train": data_directory / "train.json", "val": data_directory / "val.json"}
    with tempfile.TemporaryDirectory() as output_directory:
        result = retina.train({"out": output_directory, "data": data}, *_BASE_SETTINGS, f"train.steps={step_count}")
        model = load_model(result.model)
    positive_logits, negative_logits = _collect_logits(model, data["val"])

    figure = Figure((11, 3.5), layout="constrained")
    loss_axes, positive_axes, negative_axes = figure.subplots(1, 3)
    probabilities = torch.linspace(0.005, 0.995, 200)
    for gamma in _PLOTTED_GAMMAS:
        loss_axes.plot(probabilities, _compute_losses(probabilities.logit(), 1, gamma), label=f"γ = {gamma}")
    loss_axes.set(title="Focal loss", xlabel="probability of the ground-truth class", ylabel="loss", ylim=(0, 4))
    loss_axes.legend()

    fractions = np.linspace(0, 1, 500)
    panels = ((positive_axes, "positives", positive_logits, 1), (negative_axes, "negatives", negative_logits, 0))
    for axes, name, logits, target in panels:
        for gamma in _PLOTTED_GAMMAS:
            cumulative_loss = np.sort(_compute_losses(logits, target, gamma)).cumsum()
            cumulative_loss /= cumulative_loss[-1]
            axes.plot(fractions, cumulative_loss[(fractions * (len(logits) - 1)).astype(int)])
            hardest_fraction = 1 - cumulative_loss[len(logits) * 99 // 100]
            print(f"γ {gamma}: the hardest 1% of the {name} have {hardest_fraction:.0%} of their loss")
        axes.set(title=f"{len(logits):,} {name}", xlabel="fraction of examples, easiest first")
        axes.set_ylabel("cumulative normalized loss")
    return figure


def _compute_losses(logits: Tensor, target: int, gamma: float) -> np.ndarray:
    logits = logits.double()
    return sigmoid_focal_loss(logits, torch.full_like(logits, target), gamma, alpha=None, reduction="none").numpy()


@torch.no_grad()
def _collect_logits(model: RetinaNet, annotation_path: Path) -> tuple[Tensor, Tensor]:
    """Returns the flat class logits whose target is 1, and those whose target is 0."""
    assigner = build_assigner(ResolvedMatching(kind="iou"))
    dataset = read_dataset(annotation_path).remap_classes({info.name: info.id for info in model.spec.classes})
    detector = retina.Detector(model, "cpu")
    positive_logits = []
    negative_logits = []
    for image_index in np.flatnonzero(dataset.count_boxes_by_image())[:_PLOTTED_IMAGE_COUNT]:
        decoded = detector.preprocess(dataset.paths[image_index]).decoded
        images = model.normalize_and_pad(torch.tensor(detector.resize_image(decoded))[None])
        annotation_slice = dataset.get_annotation_slice(image_index)
        scale = detector.resize.compute_scale(decoded.original_size)
        gt_boxes = torch.tensor(dataset.get_boxes_xyxy(annotation_slice) * scale).float()[None]
        gt_labels = torch.tensor(dataset.labels[annotation_slice]).long()[None]
        ground_truth = GroundTruth(gt_boxes, gt_labels, ignore_boxes=gt_boxes[:, :0])

        outputs = model(images)
        assignment = assigner(outputs, model.get_anchors((images.shape[2], images.shape[3])), ground_truth)
        valid_mask = assignment.labels != IGNORED
        logits = outputs.class_logits[valid_mask]
        is_positive = assignment.labels[valid_mask][:, None] == torch.arange(logits.shape[1])
        positive_logits.append(logits[is_positive])
        negative_logits.append(logits[~is_positive])
    return torch.cat(positive_logits), torch.cat(negative_logits)


def main() -> None:
    parser = create_study_parser(__doc__)
    add_data_argument(parser)
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs of each variant")
    parser.add_argument("--steps", type=int, default=300, help="the steps of each run")
    arguments = parser.parse_args()

    path = arguments.out / f"losses-{arguments.data.name}.json"
    figure_name = f"cumulative-loss-{arguments.data.name}.png"
    with open_records(path, arguments.overwrite, [figure_name]) as records:
        compare_losses(records, arguments.data, arguments.seeds, arguments.steps)
        figure = plot_loss_distribution(arguments.data, arguments.steps)
        with records.writer.create_path(figure_name, "visualization") as figure_path:
            figure.savefig(figure_path, dpi=100)


if __name__ == "__main__":
    main()
