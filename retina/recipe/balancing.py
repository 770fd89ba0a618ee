"""The remedy for class imbalance that the training data calls for."""

import numpy as np

from retina.config import ResolvedConfig
from retina.config.resolved import ResolvedBalance
from retina.config.schema import Balance, Loss
from retina.data.annotations.dataset import DetectionDataset
from retina.data.annotations.frequency import compute_mean_image_fraction, compute_repeat_factors, list_rare_labels
from retina.runtime.errors import InputError, suggest_closest_match

_MAX_LISTED_CLASSES = 8
_MAX_BOXES_FOR_COPY_PASTE = 50  # in the rarest class
_MAX_COPY_PASTE_PROBABILITY = 0.5
_COPY_PASTE_PROBABILITY_PER_BOX = 0.01  # keeps one stray label from appearing in half of the samples


def derive_balance_config(request: Balance, dataset: DetectionDataset) -> ResolvedBalance:
    needs_oversampling = bool(_list_rare_classes(dataset)) and request.weights == "none"
    sampling = request.sampling or ("over" if needs_oversampling else "none")
    threshold = None if sampling == "none" else float(f"{compute_mean_image_fraction(dataset):.3g}")
    return ResolvedBalance(**request.with_defaults(sampling=sampling, threshold=threshold))


def derive_copy_paste(balance: ResolvedBalance, dataset: DetectionDataset) -> float:
    """The default of `augment.copy_paste`, which joins repeat-factor sampling if a class has very few boxes."""
    rare_box_counts = dataset.count_boxes_by_class()[list_rare_labels(dataset)]
    if balance.sampling != "over" or not (rare_box_counts <= _MAX_BOXES_FOR_COPY_PASTE).any():
        return 0.0
    return min(round(_COPY_PASTE_PROBABILITY_PER_BOX * int(rare_box_counts.sum()), 2), _MAX_COPY_PASTE_PROBABILITY)


def check_class_alphas(loss: Loss, class_names: tuple[str, ...]) -> None:
    if not isinstance(loss.alpha, dict):
        return
    if loss.kind == "quality":
        raise InputError("loss.alpha has no effect on quality focal loss. Set loss.kind=focal, or balance.weights.")
    for name in loss.alpha:
        if name not in class_names:
            hint = suggest_closest_match(name, class_names)
            raise InputError(f"loss.alpha: the annotations have no class {name!r}.{hint}")


def compute_image_repeat_factors(balance: ResolvedBalance, tile: int, dataset: DetectionDataset) -> np.ndarray | None:
    """How often each image is sampled in an epoch, or None if each is sampled once.

    A tiled image is sampled once for each tile that it holds.
    """
    repeat_factors = None
    if balance.sampling != "none" and balance.threshold is not None:
        repeat_factors = compute_repeat_factors(dataset, balance.sampling, balance.threshold)
    if not tile:
        return repeat_factors
    tile_counts = np.maximum(dataset.image_sizes.prod(1) / tile**2, 1)
    return tile_counts if repeat_factors is None else tile_counts * repeat_factors


def describe_balance(config: ResolvedConfig, dataset: DetectionDataset) -> str:
    """The rare classes and their remedies; empty if there are neither."""
    balance = config.balance
    sentences = []
    rare_classes = _list_rare_classes(dataset)
    if len(rare_classes) > _MAX_LISTED_CLASSES:
        rare_classes[_MAX_LISTED_CLASSES:] = ["..."]
    if rare_classes:
        sentences.append(f"Rare classes: {', '.join(rare_classes)}.")
    repeat_factors = compute_image_repeat_factors(balance, 0, dataset)
    if repeat_factors is not None:
        sentences.append(
            f"Images are sampled {repeat_factors.min():.2g} to {repeat_factors.max():.2g} times an epoch, "
            f"by their rarest class (balance.sampling={balance.sampling})."
        )
    if config.augment.copy_paste and rare_classes:
        sentences.append(
            f"A rare object is pasted into {config.augment.copy_paste:.0%} of the samples (augment.copy_paste)."
        )
    elif config.augment.copy_paste:
        sentences.append("No class is rare, so augment.copy_paste has no effect.")
    if balance.weights != "none":
        sentences.append(f"Classes are weighted (balance.weights={balance.weights}).")
    return " ".join(sentences)


def _list_rare_classes(dataset: DetectionDataset) -> list[str]:
    return [dataset.class_names[label] for label in list_rare_labels(dataset)]
