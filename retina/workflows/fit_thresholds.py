"""`retina thresholds`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from retina.evaluation.evaluator import evaluate_detector
from retina.evaluation.inputs import select_evaluation_images
from retina.evaluation.provenance import Provenance
from retina.evaluation.thresholds import ClassThreshold, ThresholdTarget, format_unmet_targets
from retina.inference.detector import Detector
from retina.inference.loading import load_trainable_model
from retina.model.serialization import encode_model
from retina.runtime.console import log_warning
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.runtime.output_writer import OutputWriter, open_output_file


@dataclass(frozen=True)
class ThresholdsResult:
    classes: dict[str, ClassThreshold]
    failures: dict[str, str]  # the reason for each unreadable image
    provenance: Provenance


def fit_thresholds(
    model: PathLike,
    *,
    data: PathLike,
    out: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    size: int | None = None,
    batch_size: int | None = None,
    tile: int | None = None,
) -> ThresholdsResult:
    """Fits each class's score threshold, on the images that the model was not trained on. By default it maximizes F1.

    Args:
        model: A model file.
        data: An annotation file or directory.
        out: The model file to write with the new thresholds. It may be `model` itself.
        images: The image directory, if it is not found from `data`.
        split: "train", "val" or "test". The default is "val", then "test". Only "train" fits to training images.
        min_precision: Maximize recall at this precision.
        min_recall: Maximize precision at this recall.
        overwrite: Whether a file of the user's at `out` may be replaced.
        device: As in `retina.load`, like `precision`, `size`, `batch_size` and `tile`.
    """
    target = ThresholdTarget(min_precision, min_recall)
    if None not in target or not all(0 < value <= 1 for value in target if value is not None):
        raise InputError("give --min-precision or --min-recall, but not both, as a number above 0 and up to 1.")
    with _open_output(model, out, overwrite) as writer:
        retinanet = load_trainable_model(model)
        selection = select_evaluation_images(data, images, split, [(model, retinanet.spec)])
        if selection.provenance.training_set and split != "train":
            raise InputError(
                f"{data}: has only training images, and thresholds that are fitted to those do not hold on new images. "
                "Pass held-out images as --data, or --split train to fit to these."
            )
        detector = Detector(retinanet, device=device, precision=precision, size=size, batch_size=batch_size, tile=tile)
        evaluation = evaluate_detector(detector, selection.dataset)
        if not evaluation.matches.is_true_positive.any():
            raise InputError(f"{model} has no true positive on {data}, so no threshold can be fitted.")
        class_thresholds = evaluation.fit_thresholds(target, retinanet.spec.decoding.min_score)
        if warning := format_unmet_targets(class_thresholds):
            log_warning(warning)
        if writer is not None:
            thresholds = {name: fitted.threshold for name, fitted in class_thresholds.items()}
            retinanet.spec = retinanet.spec.with_thresholds(thresholds)
            if min_recall is not None:  # NMS across classes would drop some of the true positives
                retinanet.spec = replace(retinanet.spec, overlapping_classes=None)
            writer.write_bytes(writer.output_names[0], encode_model(retinanet))
    return ThresholdsResult(class_thresholds, evaluation.failure_reasons, selection.provenance)


def _open_output(model: PathLike, out: PathLike | None, overwrite: bool) -> AbstractContextManager[OutputWriter | None]:
    if out is None:
        return nullcontext()
    if Path(out).suffix != ".safetensors":
        raise InputError(f"{out}: --out names the model file to write, which ends in .safetensors.")
    if Path(out).resolve() == Path(model).resolve():
        # Under another command name, so that a later `thresholds OTHER --out MODEL` cannot replace these weights.
        return open_output_file(out, "thresholds-in-place", overwrite=True)
    return open_output_file(out, "thresholds", overwrite=overwrite)
