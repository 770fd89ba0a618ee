import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from retina.inference import resizing as numpy_resizing
from retina.ops.resizing import resize_for_model, resize_in_float32

IMAGE_SIZES = st.tuples(st.integers(1, 300), st.integers(1, 300))


def generate_image(image_size):
    return np.random.default_rng(0).integers(0, 256, (*image_size, 3), np.uint8)


@given(IMAGE_SIZES, IMAGE_SIZES)
def test_torchvision_convention_is_plain_bilinear(input_size, output_size):
    image = generate_image(input_size)
    expected = interpolate(torch.tensor(image).permute(2, 0, 1)[None].float(), output_size, mode="bilinear")
    actual = resize_for_model(image, output_size, "torchvision")
    torch.testing.assert_close(actual, expected[0].permute(1, 2, 0), atol=0.02, rtol=0)


@pytest.mark.parametrize(("convention", "tolerance"), [("antialiased", 0), ("torchvision", 0.02)])
@example((300, 200), (300, 90))
@example((300, 200), (120, 200))
@given(IMAGE_SIZES, IMAGE_SIZES)
def test_numpy_resizing_equals_torch(convention, tolerance, input_size, output_size):
    image = generate_image(input_size)[::-1]
    actual = numpy_resizing.resize_image(image, output_size, convention).astype(np.float32)
    np.testing.assert_allclose(actual, resize_for_model(image, output_size, convention), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("convention", "tolerance"), [("antialiased", 2), ("torchvision", 0.02)])
@given(IMAGE_SIZES, IMAGE_SIZES)
def test_float32_resizing_equals_uint8_resizing(convention, tolerance, input_size, output_size):
    image = generate_image(input_size)
    actual = resize_in_float32(torch.tensor(image), output_size, convention)
    differences = (actual - resize_for_model(image, output_size, convention)).abs()
    assert differences.max() <= tolerance
    assert differences.mean() < 0.15
