"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), for CPUs.

The image is partitioned into overlapping tiles. After a linear transform of each tile and of the filter, the
convolution is one product for each point of the tile: 36 in place of 144 for a 4x4 output. The transforms are sparse
matrices over the rows of a channels-last image, which `embedding_bag` applies in one pass; the products are a grouped
1x1 convolution, which is oneDNN's fastest matrix product on every vendor's CPU.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from retina.structures.image_sizes import ceil_divide

BatchShape = tuple[int, int, int]  # images, height, width
_Stage = Literal["input", "output"]

# For each size of the output tile: the transforms of the input (B^T), the filter (G) and the output (A^T).
_MATRICES: dict[int, tuple[list[list[float]], ...]] = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}


class _CsrMatrix(NamedTuple):
    column_indices: Tensor
    row_offsets: Tensor
    values: Tensor

    def multiply(self, dense: Tensor) -> Tensor:
        return embedding_bag(
            self.column_indices,
            dense,
            self.row_offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


def transform_input(images: Tensor, tile_size: int) -> Tensor:
    """Maps (N, C, H, W) `images` to (1, points * C, 1, tiles), both channels-last."""
    return _map_to_points(images, tile_size, "input")


def transform_output(products: Tensor, batch_shape: BatchShape, tile_size: int) -> Tensor:
    """Maps (1, points * C, 1, tiles) `products` to the convolution's (N, C, H, W) output."""
    return _map_to_pixels(products, batch_shape, tile_size, "output")


def backpropagate_input(grad_points: Tensor, batch_shape: BatchShape, tile_size: int) -> Tensor:
    """The adjoint of `transform_input`."""
    return _map_to_pixels(grad_points, batch_shape, tile_size, "input")


def backpropagate_output(grad_output: Tensor, tile_size: int) -> Tensor:
    """The adjoint of `transform_output`."""
    return _map_to_points(grad_output, tile_size, "output")


def transform_filter(weight: Tensor, bias: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Returns the (points * C_out, C_in, 1, 1) weight and the bias of the grouped 1x1 convolution. Differentiable."""
    matrix = weight.new_tensor(_MATRICES[tile_size][1])
    in_channels = weight.shape[1]
    with torch.autocast("cpu", enabled=False):
        points = torch.kron(matrix, matrix) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    # The point (1, 1) enters every output pixel with a factor of 1, so it can carry the bias.
    bias_point = tile_size + 3
    biases = pad(bias[None], (0, 0, bias_point, len(points) - bias_point - 1))
    return points.view(-1, in_channels, 1, 1), biases.flatten()


def _map_to_points(images: Tensor, tile_size: int, stage: _Stage) -> Tensor:
    batch_size, channels, height, width = images.shape
    rows = images.permute(0, 2, 3, 1).reshape(-1, channels).detach()
    points = _build_transform(stage, False, (batch_size, height, width), tile_size, images.dtype).multiply(rows)
    return points.view(1, 1, -1, (tile_size + 2) ** 2 * channels).permute(0, 3, 1, 2)


def _map_to_pixels(points: Tensor, batch_shape: BatchShape, tile_size: int, stage: _Stage) -> Tensor:
    rows = points.permute(0, 2, 3, 1).reshape(-1, points.shape[1] // (tile_size + 2) ** 2)
    pixels = _build_transform(stage, True, batch_shape, tile_size, points.dtype).multiply(rows)
    return pixels.view(*batch_shape, -1).permute(0, 3, 1, 2)


@lru_cache(maxsize=64)
def _build_transform(
    stage: _Stage, to_pixels: bool, batch_shape: BatchShape, tile_size: int, dtype: torch.dtype
) -> _CsrMatrix:
    """The matrix from the pixels of a batch to the points of its tiles, or its transpose if `to_pixels`."""
    batch_size, height, width = batch_shape
    input_matrix, _, output_matrix = _MATRICES[tile_size]
    matrix = torch.tensor(input_matrix) if stage == "input" else torch.tensor(output_matrix).T.contiguous()
    padding = 1 if stage == "input" else 0
    window_size = matrix.shape[1]
    tile_matrix = torch.kron(matrix, matrix)  # (points, pixels of one window)
    tile_points, window_pixels = tile_matrix.nonzero(as_tuple=True)

    # The nonzero entries for one image, as (tile rows, tile columns, entries of one tile).
    row_count = ceil_divide(height, tile_size)
    column_count = ceil_divide(width, tile_size)
    y = (torch.arange(row_count)[:, None, None] * tile_size + window_pixels // window_size - padding).int()
    x = (torch.arange(column_count)[:, None] * tile_size + window_pixels % window_size - padding).int()
    is_inside = ((y >= 0) & (y < height)) & ((x >= 0) & (x < width))  # omitting the others is the zero padding
    tile_indices = torch.arange(row_count * column_count).view(row_count, column_count, 1)
    point_indices = (tile_indices * len(tile_matrix) + tile_points).int()[is_inside]
    pixel_indices = (y * width + x)[is_inside]
    values = tile_matrix[tile_points, window_pixels].expand_as(is_inside)[is_inside].to(dtype)

    point_count = row_count * column_count * len(tile_matrix)
    pixel_count = height * width
    if not to_pixels:
        return _build_block_diagonal(point_indices, pixel_indices, values, (point_count, pixel_count), batch_size)
    pixel_indices, order = pixel_indices.sort(stable=True)
    shape = (pixel_count, point_count)
    return _build_block_diagonal(pixel_indices, point_indices[order], values[order], shape, batch_size)


def _build_block_diagonal(
    row_indices: Tensor, column_indices: Tensor, values: Tensor, block_shape: tuple[int, int], block_count: int
) -> _CsrMatrix:
    """Repeats one block, whose entries are sorted by row, along the diagonal."""
    row_lengths = torch.bincount(row_indices, minlength=block_shape[0]).repeat(block_count)
    row_offsets = pad(row_lengths.cumsum(0), (1, 0)).int()
    block_offsets = block_shape[1] * torch.arange(block_count, dtype=torch.int32)[:, None]
    return _CsrMatrix((column_indices + block_offsets).flatten(), row_offsets, values.repeat(block_count))
