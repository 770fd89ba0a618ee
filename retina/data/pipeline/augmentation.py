"""albumentations, which no other module imports."""

import inspect
import os
import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from retina.runtime.errors import InputError, suggest_closest_match

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import asks the network for a newer version

import albumentations  # noqa: E402

_TRANSFORM_CLASSES = {
    name: value
    for name, value in vars(albumentations).items()
    if isinstance(value, type) and issubclass(value, albumentations.BasicTransform | albumentations.BaseCompose)
}
_MIN_VISIBLE_FRACTION = 0.2


class AugmentationPipeline:
    """The transforms of `augment.transforms`, as a function of an image, its boxes and a seed."""

    def __init__(self, descriptions: Sequence[Mapping[str, Any]]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Got processor for bboxes")  # only color transforms: that is fine
            self._pipeline = albumentations.Compose(
                [_build_transform(description) for description in descriptions],
                bbox_params=albumentations.BboxParams("pascal_voc", clip=True, min_visibility=_MIN_VISIBLE_FRACTION),
            )
        for description in descriptions:
            _check_transform(description)

    def __call__(self, image: np.ndarray, boxes: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """`boxes` are (N, 5): x1, y1, x2, y2 and the label."""
        if not self._pipeline.transforms:
            return image, boxes
        # set_random_seed would give each transform its own copy of one sequence, and so identical draws.
        self._pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        result = self._pipeline(image=image, bboxes=boxes)
        return result["image"], np.asarray(result["bboxes"], np.float32).reshape(-1, 5)


def _build_transform(description: Mapping[str, Any]) -> Any:
    arguments = dict(description)
    name = arguments.pop("name", None)
    if not isinstance(name, str) or name not in _TRANSFORM_CLASSES:
        hint = suggest_closest_match(str(name), _TRANSFORM_CLASSES)
        raise InputError(f"augment.transforms: albumentations has no transform {name!r}.{hint}")
    accepted = inspect.signature(_TRANSFORM_CLASSES[name]).parameters
    for key in arguments.keys() - accepted.keys():  # albumentations would only warn
        raise InputError(f"augment.transforms: {name} has no argument {key!r}.{suggest_closest_match(key, accepted)}")
    try:
        if "transforms" in arguments:
            arguments["transforms"] = [_build_transform(inner) for inner in arguments["transforms"]]
        return _TRANSFORM_CLASSES[name](**arguments)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"augment.transforms: {name}: {' '.join(str(error).split())[:300]}") from None


def _check_transform(description: Mapping[str, Any]) -> None:
    """Refuses, before training, a transform that cannot move boxes or that changes the image's dtype."""
    name = description["name"]
    if issubclass(_TRANSFORM_CLASSES[name], albumentations.ImageOnlyTransform):
        image = _build_transform({**description, "p": 1})(image=np.full((256, 256, 3), 99, np.uint8))["image"]
        if getattr(image, "dtype", None) != np.uint8 or image.shape[2:] != (3,):
            raise InputError(f"augment.transforms: {name} doesn't give 8-bit RGB. Remove it; the model normalizes.")
    elif (
        issubclass(_TRANSFORM_CLASSES[name], albumentations.BasicTransform)
        and "bboxes" not in _build_transform(description).targets
    ):
        raise InputError(f"augment.transforms: {name} cannot move boxes. Remove it.")
