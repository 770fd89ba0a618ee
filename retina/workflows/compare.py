"""`retina compare`."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retina.evaluation.bootstrap import bootstrap_average_precision, compare_paired_bootstrap, sample_bootstrap_counts
from retina.evaluation.evaluator import Evaluation, evaluate_detector
from retina.evaluation.inputs import ImageSelection, select_evaluation_images
from retina.evaluation.provenance import Provenance
from retina.evaluation.results_file import ResultsFile, evaluate_results, is_results_file, read_results
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.runtime.output_writer import open_output_directory

if TYPE_CHECKING:
    from retina.inference.detector import Detector

COMPARISON_NAME = "compare.json"


@dataclass(frozen=True)
class CompareResult:
    overall: dict[str, Any]  # the APs `a` and `b`, their `difference`, its `interval`, and which is `better`, if either
    per_class: dict[str, dict[str, Any]]
    failures: dict[str, str]  # the reason for each unreadable image
    provenance: Provenance


def compare(
    a: PathLike,
    b: PathLike,
    *,
    data: PathLike,
    images: PathLike | None = None,
    split: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    size: int | None = None,
    batch_size: int | None = None,
    tile: int | None = None,
) -> CompareResult:
    """Tests whether two models differ significantly in AP, on the images that neither was trained on.

    Args:
        a: A model file, an exported file, or a .json file of detections.
        b: Another one.
        data: An annotation file or directory.
        images: The image directory, if it is not found from `data`.
        split: "train", "val" or "test". The default is "val", then "test". "train" evaluates training images.
        out: The directory for `compare.json`. Without it, nothing is written.
        overwrite: Whether a `compare.json` of the user's may be replaced.
        device: As in `retina.load`, like `precision`, `size`, `batch_size` and `tile`.
    """

    def open_source(path: PathLike) -> "Detector | ResultsFile":
        if is_results_file(path):
            return read_results(Path(path))
        from retina.inference.loading import load  # imports torch, which a results file does not need

        return load(path, device=device, precision=precision, size=size, batch_size=batch_size, tile=tile)

    outputs = (
        nullcontext() if out is None else open_output_directory(out, "compare", [COMPARISON_NAME], overwrite=overwrite)
    )
    with outputs as writer:
        sources = [open_source(a), open_source(b)]
        descriptions = [
            (path, source if isinstance(source, ResultsFile) else source.spec)
            for path, source in zip((a, b), sources, strict=True)
        ]
        selection = select_evaluation_images(data, images, split, descriptions)
        first, second = (_evaluate_source(source, selection) for source in sources)
        _check_same_ground_truth(first, second, selection.provenance)

        resample_counts = sample_bootstrap_counts(selection.dataset)
        comparison = compare_paired_bootstrap(
            bootstrap_average_precision(first.matches, resample_counts),
            bootstrap_average_precision(second.matches, resample_counts),
        )
        provenance = selection.provenance
        if selection.has_unequal_training_images:
            leak = (
                "Only one of the models is known to have trained on some of these images, so neither is called better."
            )
            provenance = replace(provenance, leaks=(leak,))
            for entry in (comparison["AP"], *comparison["per_class"].values()):
                entry["better"] = None
        if writer is not None:
            header = {"a": str(a), "b": str(b), "images": len(selection.dataset), "provenance": asdict(provenance)}
            writer.write_json(COMPARISON_NAME, header | comparison, indent=2)
    failures = first.failure_reasons | second.failure_reasons
    return CompareResult(comparison["AP"], comparison["per_class"], failures, provenance)


def _evaluate_source(source: "Detector | ResultsFile", selection: ImageSelection) -> Evaluation:
    if isinstance(source, ResultsFile):
        return evaluate_results(source, selection.split_dataset, selection.image_mask)
    return evaluate_detector(source, selection.dataset)


def _check_same_ground_truth(first: Evaluation, second: Evaluation, provenance: Provenance) -> None:
    first_counts = _count_gt_boxes(first)
    different_names = sorted({name for name, _ in first_counts.items() ^ _count_gt_boxes(second).items()})
    if different_names:
        raise InputError(
            f"{provenance.model} rename or drop different classes, so their APs are not comparable: "
            f"{', '.join(different_names[:10])}."
        )
    if not first_counts:
        raise InputError(f"{provenance.data}: the evaluated images have no ground-truth boxes.")


def _count_gt_boxes(evaluation: Evaluation) -> dict[str, int]:
    dataset = evaluation.dataset
    counts = zip(dataset.class_names, dataset.count_boxes_by_class().tolist(), strict=True)
    return {name: count for name, count in counts if count}
