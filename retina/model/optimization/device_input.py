"""The model's input from uint8 images, which are uploaded from pinned memory and resized on the device."""

import numpy as np
import torch
from torch import Tensor

from retina.model.optimization.fast_path import FastPath
from retina.ops.resizing import convert_to_tensor, resize_for_model, resize_in_float32
from retina.structures.image_sizes import ImageSize, ResizeConvention

# Beyond these, the float32 copy takes too much memory, or the filter exceeds the shared memory of CUDA's kernel.
_MAX_PIXELS = 1 << 25
_MAX_SCALE = 32
_MAX_DIFFERENCE = 2  # in gray levels; each of two passes may round the other way


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies `array` to `device`, on CUDA without waiting for the device."""
    tensor = convert_to_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class DeviceResizer:
    """`resize_for_model` on `device`. Its first result is compared with the CPU's."""

    def __init__(self, device: torch.device) -> None:
        self.fast_path = FastPath("resizing on the device")
        self._device = device

    def is_supported(self, original_size: ImageSize, image_size: ImageSize) -> bool:
        scale = max(original_size[0] / image_size[0], original_size[1] / image_size[1])
        return self.fast_path.enabled and scale <= _MAX_SCALE and original_size[0] * original_size[1] <= _MAX_PIXELS

    def resize_image(self, image: np.ndarray, image_size: ImageSize, convention: ResizeConvention) -> Tensor:
        """Resizes an (H, W, 3) uint8 `image` to a tensor on the device, from 0 to 255."""
        if image.shape[:2] == image_size:
            return upload_array(image, self._device)
        if self.fast_path.enabled:
            with self.fast_path.disable_on_error():
                resized = resize_in_float32(upload_array(image, self._device), image_size, convention)
                if not self.fast_path.is_verified:
                    difference = (resized.cpu() - resize_for_model(image, image_size, convention)).abs().max()
                    if not difference <= _MAX_DIFFERENCE:
                        raise RuntimeError(f"it differs from the CPU's result by {difference:.0f} gray levels")
                    self.fast_path.is_verified = True
                self.fast_path.call_count += 1
                return resized
        return resize_for_model(image, image_size, convention).to(self._device)
