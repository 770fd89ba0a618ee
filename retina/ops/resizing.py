"""Image resizing with torch's vectorized kernels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from retina.structures.image_sizes import ImageSize, ResizeConvention


def resize_for_model(image: np.ndarray, image_size: ImageSize, convention: ResizeConvention) -> Tensor:
    """Resizes an (H, W, 3) uint8 `image`: to float32 from 0 to 255 under torchvision's convention, else to uint8."""
    if convention == "torchvision":
        return _resize_bilinear(image, image_size)
    return resize_image(image, image_size)


def resize_image(image: np.ndarray, image_size: ImageSize) -> Tensor:
    """Resizes an (H, W, 3) uint8 `image` to (height, width) `image_size`, with an antialiased bilinear filter."""
    tensor = convert_to_tensor(image)
    if image.shape[:2] == image_size:
        return tensor
    batch = tensor[None].permute(0, 3, 1, 2)
    return interpolate(batch, image_size, mode="bilinear", antialias=True)[0].permute(1, 2, 0)


def resize_in_float32(image: Tensor, image_size: ImageSize, convention: ResizeConvention) -> Tensor:
    """Like `resize_for_model`, for an (H, W, 3) tensor on any device: only the CPU has kernels for uint8."""
    batch = image.permute(2, 0, 1)[None].to(torch.float32, memory_format=torch.contiguous_format)
    if convention == "torchvision":
        return interpolate(batch, image_size, mode="bilinear")[0].permute(1, 2, 0)
    # The CPU's kernel resizes the width first, and rounds half up after each pass.
    for size in ((len(image), image_size[1]), image_size):
        batch = interpolate(batch, size, mode="bilinear", antialias=True).add_(0.5).floor_()
    return batch[0].permute(1, 2, 0)


def convert_to_tensor(image: np.ndarray) -> Tensor:
    """Shares the memory of `image` if it is contiguous and writable, and otherwise copies it."""
    # NumPy counts a flipped axis of length 1 as contiguous, but torch refuses its negative stride.
    is_shareable = image.flags.c_contiguous and image.flags.writeable and min(image.strides) > 0
    return torch.from_numpy(image if is_shareable else image.copy())


def _resize_bilinear(image: np.ndarray, image_size: ImageSize) -> Tensor:
    """Bilinear resizing in float32, with no antialiasing."""
    tensor = convert_to_tensor(image)
    height = image_size[0]
    if len(tensor) > 2 * height:  # converts only the rows that are sampled
        source_rows = (torch.arange(height) + 0.5) * (torch.tensor(float(len(tensor))) / height) - 0.5
        upper_rows = source_rows.long()
        tensor = tensor[upper_rows].float().lerp_(tensor[upper_rows + 1].float(), source_rows.frac()[:, None, None])
    return interpolate(tensor[None].permute(0, 3, 1, 2).float(), image_size, mode="bilinear")[0].permute(1, 2, 0)
