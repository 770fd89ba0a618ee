"""The anchors of a feature pyramid, ordered by level, row, column, aspect ratio and size."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from retina.structures.image_sizes import ImageSize, ceil_divide
from retina.structures.model_spec import AnchorSpec


@dataclass(frozen=True)
class AnchorGrid:
    """The anchors of one padded input size."""

    boxes: Tensor  # (A, 4) float32 xyxy
    grid_sizes: tuple[ImageSize, ...]  # the rows and columns of each level
    strides: tuple[ImageSize, ...]  # of each level, in y and x
    num_anchors_per_location: int

    @property
    def level_starts(self) -> list[int]:
        """The index of each level's first anchor, followed by the total count."""
        anchor_counts = [height * width * self.num_anchors_per_location for height, width in self.grid_sizes]
        return [0, *accumulate(anchor_counts)]

    def split_levels(self) -> list[Tensor]:
        """Returns a (rows, columns, `num_anchors_per_location`, 4) view of each level."""
        starts = self.level_starts
        return [
            self.boxes[starts[index] : starts[index + 1]].view(*grid_size, -1, 4)
            for index, grid_size in enumerate(self.grid_sizes)
        ]


@lru_cache(maxsize=16)
def generate_anchor_grid(
    spec: AnchorSpec, levels: range, image_size: ImageSize, device: torch.device | str = "cpu"
) -> AnchorGrid:
    """`build_anchor_grid`, cached on `device`."""
    with torch.inference_mode(False):  # the cache also serves training
        grid = build_anchor_grid(spec, levels, image_size)
        return AnchorGrid(grid.boxes.to(device), grid.grid_sizes, grid.strides, grid.num_anchors_per_location)


def build_anchor_grid(spec: AnchorSpec, levels: range, image_size: ImageSize) -> AnchorGrid:
    """Builds anchors on the CPU.

    Args:
        spec: The sizes, aspect ratios and placement of the anchors.
        levels: The pyramid levels; level n has a stride of 2^n.
        image_size: The height and width of the padded input, which may be symbolic during export.
    """
    height, width = image_size
    boxes = []
    grid_sizes = []
    strides = []
    for level in levels:
        row_count = ceil_divide(height, 2**level)
        column_count = ceil_divide(width, 2**level)
        if spec.convention == "torchvision":
            stride = (height // row_count, width // column_count)
            offset = 0.0
        else:
            stride = (2**level, 2**level)
            offset = 0.5
        center_y = (torch.arange(row_count) + offset) * stride[0]
        center_x = (torch.arange(column_count) + offset) * stride[1]
        y, x = torch.meshgrid(center_y, center_x, indexing="ij")
        boxes.append((torch.stack([x, y, x, y], -1)[:, :, None] + _build_cell_anchors(spec, level)).view(-1, 4))
        grid_sizes.append((row_count, column_count))
        strides.append(stride)
    return AnchorGrid(torch.cat(boxes), tuple(grid_sizes), tuple(strides), spec.num_anchors_per_location)


def _build_cell_anchors(spec: AnchorSpec, level: int) -> Tensor:
    """The (`num_anchors_per_location`, 4) anchors of one location, centered on the origin."""
    sizes = torch.tensor(spec.sizes, dtype=torch.float32) * 2**level
    if spec.convention == "torchvision":
        sizes = sizes.floor()
    height_factors = torch.tensor(spec.ratios, dtype=torch.float32).sqrt()[:, None]
    half_sizes = torch.stack([(sizes / height_factors).flatten(), (sizes * height_factors).flatten()], -1) / 2
    if spec.convention == "torchvision":
        half_sizes = half_sizes.round()
    return torch.cat([-half_sizes, half_sizes], -1)
