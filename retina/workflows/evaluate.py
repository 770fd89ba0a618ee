"""`retina eval`."""

import copy
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from retina.data.annotations.discovery import read_dataset
from retina.evaluation.evaluator import Evaluation, evaluate_detector
from retina.evaluation.inputs import select_evaluation_images
from retina.evaluation.metrics import Metrics, compute_metrics
from retina.evaluation.outputs import METRICS_NAME, REPORT_NAME, write_metrics, write_report
from retina.evaluation.provenance import Provenance
from retina.evaluation.reference import check_reference_limits
from retina.evaluation.results_file import build_results_list, evaluate_results, read_results
from retina.inference.detector import Detector
from retina.inference.loading import load
from retina.runtime.console import log_warning
from retina.runtime.distributed import join_process_group
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.runtime.output_writer import OutputWriter, open_output_directory

DETECTIONS_NAME = "detections.json"


@dataclass(frozen=True)
class EvalResult:
    metrics: Metrics
    failures: dict[str, str]  # the reason for each unreadable image
    report: Path | None
    provenance: Provenance


def evaluate(
    model: PathLike | Detector | None = None,
    *,
    data: PathLike,
    out: PathLike | None = None,
    predictions: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    reference: bool = False,
    report: bool = True,
    trained_on: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    size: int | None = None,
    batch_size: int | None = None,
    tile: int | None = None,
) -> EvalResult:
    """Computes COCO's metrics for a model, on the images that it was not trained on, or for a results file.

    Args:
        model: A model file, an exported file, or a loaded detector, which is evaluated with its current weights.
        data: An annotation file or directory.
        out: The directory for `metrics.json`, `detections.json` and `report.html`. Without it, nothing is written.
        predictions: A COCO results list or a `predictions.json`, in place of `model`.
        images: The image directory, if it is not found from `data`.
        split: "train", "val" or "test". The default is "val", then "test". "train" evaluates training images.
        reference: Whether pycocotools computes AP and AR.
        report: Whether `report.html` is written.
        trained_on: The training annotations, whose box counts define the rare, common and frequent classes.
        overwrite: Whether the user's files in `out` may be replaced.
        device: As in `retina.load`, like `precision`, `size`, `batch_size` and `tile`. A loaded detector has its own.
    """
    if (model is None) == (predictions is None):
        raise InputError("give either a model or --predictions, and not both.")
    if predictions is not None:
        with _open_outputs(out, overwrite, data, predictions) as writer:
            training_boxes = _count_training_boxes(trained_on)
            results = read_results(Path(predictions))
            selection = select_evaluation_images(data, images, split, [(predictions, results)])
            if reference:
                check_reference_limits(selection.dataset)
            evaluation = evaluate_results(results, selection.split_dataset, selection.image_mask)
            return _summarize(evaluation, selection.provenance, writer, training_boxes, reference, report)

    if isinstance(model, Detector):
        if (device, precision, size, batch_size, tile) != ("auto", "auto", None, None, None):
            raise InputError("a loaded detector has its own device, precision, size, batch_size and tile. Omit them.")
        detector = copy.copy(model)  # evaluation caps the detections, which must not affect the caller's `predict`
    else:
        assert model is not None
        detector = load(model, device=device, precision=precision, size=size, batch_size=batch_size, tile=tile)
    with join_process_group(detector.torch_device) as context, ExitStack() as stack:
        writer = context.run_on_main_process(lambda: stack.enter_context(_open_outputs(out, overwrite, data)))
        training_boxes = _count_training_boxes(trained_on)
        selection = select_evaluation_images(data, images, split, [(detector.name, detector.spec)])
        if reference:
            check_reference_limits(selection.dataset)
        evaluation = evaluate_detector(detector, selection.dataset, context)
        return context.run_on_main_process(
            lambda: _summarize(evaluation, selection.provenance, writer, training_boxes, reference, report)
        )


def _open_outputs(
    out: PathLike | None, overwrite: bool, data: PathLike, predictions: PathLike | None = None
) -> AbstractContextManager[OutputWriter | None]:
    if out is None:
        return nullcontext()
    directory = Path(out)
    if not overwrite and any((directory / name).exists() for name in ("state.pt", "last.safetensors")):
        raise InputError(
            f"{out}: is a training run's directory, which has its own {METRICS_NAME} and {REPORT_NAME}. "
            f"Choose another --out, such as {directory / 'eval'}, or pass --overwrite to replace them."
        )
    input_paths = [Path(path).resolve() for path in (data, predictions) if path is not None]
    output_names = [METRICS_NAME, REPORT_NAME]
    for name in output_names:
        if (directory / name).resolve() in input_paths:
            raise InputError(f"{directory / name}: is both an input and an output. Choose another --out.")
    if (directory / DETECTIONS_NAME).resolve() not in input_paths:
        output_names.append(DETECTIONS_NAME)
    return open_output_directory(directory, "eval", output_names, overwrite=overwrite, input_paths=input_paths)


def _count_training_boxes(trained_on: PathLike | None) -> dict[str, int]:
    if trained_on is None:
        return {}
    dataset = read_dataset(trained_on, None, "train")
    return dict(zip(dataset.class_names, dataset.count_boxes_by_class().tolist(), strict=True))


def _summarize(
    evaluation: Evaluation,
    provenance: Provenance,
    writer: OutputWriter | None,
    training_boxes: dict[str, int],
    reference: bool,
    report: bool,
) -> EvalResult:
    """Computes the metrics, and writes the outputs."""
    if training_boxes:
        evaluation = replace(evaluation, class_mapping=replace(evaluation.class_mapping, training_boxes=training_boxes))
    missing_names = evaluation.class_mapping.list_missing_classes()
    if missing_names:
        log_warning(f"{provenance.model} lacks these annotated classes, whose AP is 0: {', '.join(missing_names)}.")
    if reference:
        metrics = compute_metrics(evaluation.matches, evaluation.class_mapping.training_boxes, reference=True)
    else:
        metrics = evaluation.metrics

    report_path = None
    if writer is not None:
        if DETECTIONS_NAME in writer.output_names:
            writer.write_json(DETECTIONS_NAME, build_results_list(evaluation, provenance), "predictions")
        write_metrics(writer, metrics, provenance)
        if report and metrics["AP"] is not None:
            write_report(writer, evaluation, provenance)
            report_path = writer.directory / REPORT_NAME
    return EvalResult(metrics, evaluation.failure_reasons, report_path, provenance)
