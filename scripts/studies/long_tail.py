"""Compares the remedies for rare classes, with `nano` on a training set whose rarest classes are subsampled further.

The same command skips the finished runs and resumes an interrupted one.
"""

import statistics
from collections.abc import Sequence

import numpy as np

from retina.config import load_config
from retina.data.annotations.coco_writer import write_coco
from retina.data.annotations.dataset import DetectionDataset
from retina.recipe.training_data import load_training_data
from retina.runtime.output_writer import open_output_file
from retina.workflows.train import TrainResult
from scripts.studies.step_runs import create_run_parser, train_seeds
from scripts.studies.tables import format_mean_std, print_table

SETTINGS_BY_METHOD = {
    "None": ["balance.sampling=none", "augment.copy_paste=0"],
    "Class-balanced loss": ["balance.weights=effective", "augment.copy_paste=0"],
    "Repeat-factor sampling": ["balance.sampling=over", "augment.copy_paste=0"],
    "Repeat-factor sampling and copy-paste": ["balance.sampling=over", "augment.copy_paste=0.5"],
}
_TAIL_CLASS_COUNT = 3
_MAX_IMAGES_PER_TAIL_CLASS = 8


def subsample_tail_classes(dataset: DetectionDataset) -> tuple[DetectionDataset, list[str]]:
    """Returns the subsampled dataset, and the names of its tail classes.

    Whole images are removed, since an object whose box was removed would be trained as background.
    """
    if len(dataset.class_names) <= _TAIL_CLASS_COUNT:
        raise SystemExit(f"{dataset.source}: the study needs more than {_TAIL_CLASS_COUNT} classes.")
    rng = np.random.default_rng(0)
    tail_labels = np.argsort(dataset.count_boxes_by_class())[:_TAIL_CLASS_COUNT]
    for label in tail_labels:
        image_indices = rng.permutation(np.unique(dataset.image_indices[dataset.labels == label]))
        is_removed = np.isin(np.arange(len(dataset)), image_indices[_MAX_IMAGES_PER_TAIL_CLASS:])
        dataset = dataset.select_images(~is_removed)
    return dataset, [dataset.class_names[label] for label in tail_labels]


def compute_mean_ap(result: TrainResult, class_names: Sequence[str]) -> float:
    """Over those of `class_names` that have validation boxes."""
    class_aps = [result.metrics["per_class"][name]["AP"] for name in class_names]
    return statistics.mean(ap for ap in class_aps if ap is not None)


def main() -> None:
    parser = create_run_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=SETTINGS_BY_METHOD, default=list(SETTINGS_BY_METHOD))
    arguments = parser.parse_args()

    data = load_training_data(load_config({"data": {"train": arguments.data}}), None)
    dataset, tail_names = subsample_tail_classes(data.train)
    box_counts = dict(zip(dataset.class_names, dataset.count_boxes_by_class().tolist(), strict=True))
    print(f"{len(dataset)} images: {box_counts}", flush=True)
    train_path = arguments.out / arguments.data.name / "long-tail.json"
    with open_output_file(train_path, "study") as writer:
        write_coco(dataset, writer, train_path.name)

    head_names = [name for name in dataset.class_names if name not in tail_names]
    class_groups = (tail_names, head_names, dataset.class_names)
    base_settings = ["extends=nano", f"data.train={train_path}", f"data.val={arguments.data}"]
    rows = []
    for method in arguments.methods:
        results = train_seeds(arguments, f"long tail, {method}", [*base_settings, *SETTINGS_BY_METHOD[method]])
        cells = [format_mean_std([compute_mean_ap(result, names) for result in results]) for names in class_groups]
        rows.append((method, *cells))
    print_table(("Method", "AP of the tail classes", "AP of the others", "AP"), rows)


if __name__ == "__main__":
    main()
