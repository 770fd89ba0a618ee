"""The pixels of a batch of `SamplePlans`, in tensor operations with static shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from retina.data.pipeline.default_transforms import HUE_PERIOD
from retina.structures.image_sizes import ImageSize


class _Tap(NamedTuple):
    """One neighbor in a linear interpolation: (N, 2, L) values, for both halves of the other axis."""

    offsets: Tensor
    weights: Tensor  # 0 outside the source image


def render_regions(
    pixels: Tensor, sources: Tensor, placements: Tensor, x: Tensor, y: Tensor, fill_color: Tensor, tap_count: int
) -> Tensor:
    """Samples the four quadrants of each sample from their images. Returns (N, H, W, 3) float32 from 0 to 255.

    Args:
        pixels: (pixels, 3) uint8, the rows of all images.
        sources: (N, 2, 2, 3) int64, by the region's row and column: its image's first pixel, height and width.
        placements: (N, 2, 2, 7): the region's x1, y1, x2 and y2, its origin's x and y, and its scale.
        x: (N, W), the column before the flip that each output column shows.
        y: (N, H), the same for rows.
        fill_color: (3,), the color outside the images.
        tap_count: 2 for bilinear interpolation. 1 suffices if no image is scaled or shifted by a fraction.
    """
    first_pixels, heights, widths = sources.unbind(3)
    lefts, tops, _, _, origins_x, origins_y, scales = placements.unbind(3)
    is_right = x >= lefts[:, 0, 1, None]
    is_bottom = y >= tops[:, 1, 0, None]
    column_layout = (origins_x - lefts, scales, widths, torch.zeros_like(widths), torch.ones_like(widths))
    row_layout = (origins_y - tops, scales, heights, first_pixels, widths)
    column_taps = _compute_taps(x, is_right, column_layout, tap_count)
    row_taps = _compute_taps(y, is_bottom, tuple(values.mT for values in row_layout), tap_count)

    # Each tap becomes (N, H, W) by choosing, for each pixel, the half of the other axis that it lies in.
    columns = [[torch.where(is_bottom[:, :, None], part[:, 1:], part[:, :1]) for part in tap] for tap in column_taps]
    rows = [[torch.where(is_right[:, None], part[:, 1:].mT, part[:, :1].mT) for part in tap] for tap in row_taps]
    images = fill_color.expand(len(x), y.shape[1], x.shape[1], 3)
    for row_offsets, row_weights in rows:
        for column_offsets, column_weights in columns:
            neighbors = pixels[row_offsets + column_offsets]
            images = torch.addcmul(images, (row_weights * column_weights)[..., None], neighbors - fill_color)
    return images.round_()


def mask_regions(regions: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The (N, H, W, 1) mask of the pixels in (N, 4) xyxy `regions`, with the `x` and `y` of `render_regions`."""
    lefts, tops, rights, bottoms = regions.split(1, 1)
    is_inside_x = (x >= lefts) & (x < rights)
    is_inside_y = (y >= tops) & (y < bottoms)
    return (is_inside_y[:, :, None] & is_inside_x[:, None])[..., None]


def _compute_taps(positions: Tensor, is_second_half: Tensor, layout: tuple[Tensor, ...], tap_count: int) -> list[_Tap]:
    """Along one axis of (N, L) `positions`. Each tensor of `layout` is (N, half of the other axis, half of this)."""
    shifts, scales, lengths, starts, strides = (
        torch.where(is_second_half[:, None], values[..., 1:], values[..., :1]) for values in layout
    )
    # Pixel centers lie half a pixel from the corners that boxes are measured by.
    source_positions = (positions[:, None] + 0.5 + shifts) / scales - 0.5
    taps = []
    for tap_index in range(tap_count):
        indices = source_positions.floor().long() + tap_index
        clamped_indices = torch.minimum(indices.clamp(min=0), lengths - 1)
        weights = (1 - (source_positions - indices).abs()) * (indices == clamped_indices)
        taps.append(_Tap(starts + clamped_indices * strides, weights))
    return taps


def jitter_colors(images: Tensor, color_shifts: Tensor) -> Tensor:
    """`jitter_color` for (N, H, W, 3) float `images` from 0 to 255, with (N, 4) `color_shifts`."""
    contrast, brightness, hue_shift, saturation_shift = color_shifts[:, None, None, None].unbind(4)
    images = torch.addcmul(brightness, images, 1 + contrast).round_().clamp_(0, 255)

    red, green, blue = images.split(1, 3)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    # The hue is in sixths of a turn. The values are integers, so a divisor below 1 occurs only for gray.
    scaled_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    scaled_hue = torch.where(value == red, green - blue, scaled_hue)
    hue = scaled_hue / chroma.clamp(min=1) + hue_shift.round() * (6 / HUE_PERIOD)
    shifted_chroma = torch.minimum((chroma + value * (saturation_shift / 255)).clamp_(min=0), value)
    chroma = torch.where(chroma > 0, shifted_chroma, 0)

    # Red, green and blue peak at the hues 0, 2 and 4, and fall to the minimum between the distances 1 and 2.
    peak_hues = torch.arange(0, 6, 2, device=images.device)
    distances = (hue + (3 - peak_hues)).remainder_(6).sub_(3).abs_()
    return torch.addcmul(value, chroma, distances.sub_(1).clamp_(0, 1), value=-1).round_()


def compute_output_positions(
    content_sizes: Tensor, is_flipped: Tensor, padded_size: ImageSize
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x` and `y` for `render_regions`, and the (N, H, W, 1) mask of the pixels that are not padding.

    Args:
        content_sizes: (N, 2), the width and height of each sample before padding.
        is_flipped: (N,) flags.
        padded_size: H and W.
    """
    widths, heights = content_sizes.split(1, 1)
    rows, columns = (torch.arange(length, device=content_sizes.device) for length in padded_size)
    is_content = (rows < heights)[:, :, None] & (columns < widths)[:, None]
    x = torch.where(is_flipped[:, None], widths - 1 - columns, columns)
    return x, rows.expand(len(x), -1), is_content[..., None]
