from collections import Counter

import numpy as np
import pytest

from retina import InputError
from retina.data.pipeline.augmentation import AugmentationPipeline

NO_BOXES = np.empty((0, 5), np.float32)


def test_two_flips_occur_with_the_product_of_their_probabilities():
    pipeline = AugmentationPipeline([{"name": "HorizontalFlip", "p": 0.5}, {"name": "VerticalFlip", "p": 0.25}])
    image = np.arange(4, dtype=np.uint8).reshape(2, 2, 1).repeat(3, 2)
    counts = Counter(pipeline(image, NO_BOXES, seed)[0][0, 0, 0] for seed in range(1000))
    # The corner shows which flips were applied: none, horizontal, vertical or both.
    assert [counts[corner] / 1000 for corner in range(4)] == pytest.approx([0.375, 0.375, 0.125, 0.125], abs=0.045)


def test_parameters_of_two_transforms_are_independent():
    brightness = {"name": "RandomBrightnessContrast", "brightness_limit": 0.2, "contrast_limit": 0, "p": 1}
    image = np.full((2, 2, 3), 128, np.uint8)
    variances = []
    for transforms in ([brightness], [brightness, brightness]):
        pipeline = AugmentationPipeline(transforms)
        variances.append(np.var([pipeline(image, NO_BOXES, seed)[0][0, 0, 0] for seed in range(500)]))
    # Independent shifts double the variance; identical ones would quadruple it.
    assert variances[1] / variances[0] == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ({"name": "HorizontalFlop"}, "Did you mean 'HorizontalFlip'"),
        ({"name": "Blur", "blur_limt": 3}, "Did you mean 'blur_limit'"),
        ({"name": "Blur", "p": 7}, "Blur"),
        ({"name": "Normalize"}, "8-bit"),
        ({"name": "OneOf", "transforms": [{"name": "Nothing"}]}, "no transform 'Nothing'"),
    ],
)
def test_unusable_transform_is_refused_before_training(transform, message):
    with pytest.raises(InputError, match=message):
        AugmentationPipeline([transform])
