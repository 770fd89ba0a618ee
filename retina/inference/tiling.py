"""Sliced inference: overlapping tiles of an image, and the merging of their detections across tile boundaries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from retina.structures.boxes import box_area, box_iou, compute_intersection_and_union
from retina.structures.detections import Detections
from retina.structures.image_sizes import ImageSize

_MIN_OVERLAP = 0.2  # as a fraction of the tile size
_MIN_LINK_IOU = 0.5  # of two boxes of one object, within the overlap of their tiles
_BOUNDARY_MARGIN = 0.015  # a box that ends within this fraction of the tile size from a boundary may be truncated
# A truncated box is a fragment of a larger detection that covers this fraction of it, with this fraction of its score.
_MIN_FRAGMENT_COVERAGE = 0.7
_MIN_FRAGMENT_SCORE_RATIO = 0.5
_NEIGHBOR_OFFSETS = ((0, 1), (1, -1), (1, 0), (1, 1))  # in rows and columns; each pair of tiles occurs once


class TileGrid(NamedTuple):
    """Tiles in row-major order."""

    windows: np.ndarray  # (tiles, 4) xyxy
    # (tiles, 4) xyxy. They partition the image, and extend to infinity beyond its border.
    valid_regions: np.ndarray
    column_count: int


def compute_tile_grid(image_size: ImageSize, tile: int) -> TileGrid:
    """Spreads tiles with a side of `tile` pixels evenly over an image of (height, width) `image_size`."""
    window_rows, valid_rows = _compute_intervals(image_size[0], tile)
    window_columns, valid_columns = _compute_intervals(image_size[1], tile)
    windows = _combine_intervals(window_rows, window_columns).astype(int)
    return TileGrid(windows, _combine_intervals(valid_rows, valid_columns), len(window_columns))


def merge_tiles(
    detections_by_tile: Sequence[Detections], grid: TileGrid, context_detections: Detections | None = None
) -> Detections:
    """Merges detections in each tile's pixels into detections in the image's pixels.

    The detections of one object are linked across tiles. The best complete box represents the object; if all are
    truncated, their hull does. An object is kept only if the tile whose valid region contains its center detected
    it, since that tile has the most context.

    Args:
        detections_by_tile: One entry for each tile of `grid`.
        grid: The tiles.
        context_detections: In the image's pixels, from a pass with a wider field of view than a tile. They supply
            the objects that are too large to lie wholly in any tile.
    """
    if len(detections_by_tile) == 1:
        return detections_by_tile[0]
    detections_by_tile = [
        replace(detections, boxes=detections.boxes + np.tile(window[:2], 2).astype(np.float32))
        for detections, window in zip(detections_by_tile, grid.windows, strict=True)
    ]
    detections = Detections.concatenate(detections_by_tile)
    large_objects = detections[:0] if context_detections is None else _select_large_objects(context_detections, grid)
    if not len(detections):
        return Detections.concatenate([detections, large_objects])
    tile_indices = np.repeat(np.arange(len(grid.windows)), list(map(len, detections_by_tile)))
    windows = grid.windows[tile_indices]
    valid_regions = grid.valid_regions[tile_indices]
    boundary_distances = np.where(np.isinf(valid_regions), np.inf, np.abs(detections.boxes - windows)).min(1)
    is_complete = boundary_distances > _BOUNDARY_MARGIN * (windows[:, 2:] - windows[:, :2]).max(1)

    object_indices = _group_detections(detections_by_tile, grid)
    objects, is_object_complete = _merge_groups(detections, object_indices, is_complete)
    centers = (objects.boxes[object_indices, :2] + objects.boxes[object_indices, 2:]) / 2
    is_in_valid_region = ((centers >= valid_regions[:, :2]) & (centers < valid_regions[:, 2:])).all(1)
    kept_indices = np.unique(object_indices[is_in_valid_region])
    return _add_large_objects(objects[kept_indices], is_object_complete[kept_indices], large_objects).sort_by_score()


def _compute_intervals(length: int, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """The (count, 2) intervals of the windows and of the valid regions along one axis."""
    size = min(tile, length)
    count = math.ceil((length - size) / (tile * (1 - _MIN_OVERLAP))) + 1
    starts = np.linspace(0, length - size, count).round()
    boundaries = np.array([-np.inf, *((starts[1:] + starts[:-1] + size) / 2), np.inf])
    return np.column_stack([starts, starts + size]), np.column_stack([boundaries[:-1], boundaries[1:]])


def _combine_intervals(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.array([(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)])


def _group_detections(detections_by_tile: Sequence[Detections], grid: TileGrid) -> np.ndarray:
    """The object index of each of the concatenated detections: the connected components of their links."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    starts = np.cumsum([0, *map(len, detections_by_tile)])
    links_by_pair = []
    for tile1, tile2 in _iterate_neighbors(grid):
        windows = grid.windows[[tile1, tile2]]
        indices1, indices2 = _match_detections(detections_by_tile[tile1], detections_by_tile[tile2], windows)
        links_by_pair.append(np.stack([starts[tile1] + indices1, starts[tile2] + indices2]))
    links = np.concatenate(links_by_pair, 1)
    graph = coo_array((np.ones(links.shape[1]), links), shape=(starts[-1], starts[-1]))
    return connected_components(graph, directed=False)[1]


def _iterate_neighbors(grid: TileGrid) -> Iterator[tuple[int, int]]:
    for tile_index, (row_offset, column_offset) in product(range(len(grid.windows)), _NEIGHBOR_OFFSETS):
        neighbor_index = tile_index + row_offset * grid.column_count + column_offset
        neighbor_column = tile_index % grid.column_count + column_offset
        if neighbor_index < len(grid.windows) and 0 <= neighbor_column < grid.column_count:
            yield tile_index, neighbor_index


def _match_detections(
    detections1: Detections, detections2: Detections, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of one-to-one matches between two tiles' detections, compared in the overlap of their `windows`."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    overlap = np.concatenate([windows[:, :2].max(0), windows[:, 2:].min(0)])
    indices1, clipped1 = _clip_to_region(detections1, overlap)
    indices2, clipped2 = _clip_to_region(detections2, overlap)
    iou = box_iou(clipped1.boxes[:, None], clipped2.boxes) * (clipped1.labels[:, None] == clipped2.labels)
    affinity = (iou >= _MIN_LINK_IOU) * iou * clipped1.scores[:, None] * clipped2.scores
    rows, columns = linear_sum_assignment(affinity, maximize=True)
    is_match = affinity[rows, columns] > 0
    return indices1[rows[is_match]], indices2[columns[is_match]]


def _clip_to_region(detections: Detections, region: np.ndarray) -> tuple[np.ndarray, Detections]:
    """The indices of the detections that intersect the xyxy `region`, and those detections clipped to it."""
    boxes = detections.boxes.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))
    indices = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    return indices, replace(detections, boxes=boxes)[indices]


def _merge_groups(
    detections: Detections, object_indices: np.ndarray, is_complete: np.ndarray
) -> tuple[Detections, np.ndarray]:
    """One detection for each object index, and whether its box is complete rather than a hull."""
    order = np.lexsort((-detections.scores, ~is_complete, object_indices))
    group_starts = np.searchsorted(object_indices[order], np.arange(object_indices.max() + 1))
    best_indices = order[group_starts]
    hull_minima = np.minimum.reduceat(detections.boxes[order, :2], group_starts)
    hull_maxima = np.maximum.reduceat(detections.boxes[order, 2:], group_starts)
    hulls = np.hstack([hull_minima, hull_maxima])
    boxes = np.where(is_complete[best_indices, None], detections.boxes[best_indices], hulls)
    return replace(detections[best_indices], boxes=boxes), is_complete[best_indices]


def _select_large_objects(detections: Detections, grid: TileGrid) -> Detections:
    """The detections that are larger than the tiles' overlap, so that every tile may truncate them."""
    tile_size = (grid.windows[0, 2:] - grid.windows[0, :2]).max()
    return detections[(detections.boxes[:, 2:] - detections.boxes[:, :2]).max(1) > _MIN_OVERLAP * tile_size]


def _add_large_objects(objects: Detections, is_complete: np.ndarray, large_objects: Detections) -> Detections:
    """Joins both sets, without the fragments of large objects and without the weaker of two duplicates."""
    large_indices, indices = _find_nearby_pairs(large_objects, objects)
    large_pairs = large_objects[large_indices]
    pairs = objects[indices]
    intersection, union = compute_intersection_and_union(large_pairs.boxes, pairs.boxes)
    is_covered = intersection >= _MIN_FRAGMENT_COVERAGE * box_area(pairs.boxes)
    is_fragment = ~is_complete[indices] & is_covered & (large_pairs.scores >= _MIN_FRAGMENT_SCORE_RATIO * pairs.scores)
    is_duplicate = intersection > _MIN_LINK_IOU * union

    is_kept = np.ones(len(objects), bool)
    is_kept[indices[is_fragment | (is_duplicate & (large_pairs.scores > pairs.scores))]] = False
    is_large_kept = np.ones(len(large_objects), bool)
    is_large_kept[large_indices[is_duplicate & is_kept[indices]]] = False
    return Detections.concatenate([objects[is_kept], large_objects[is_large_kept]])


def _find_nearby_pairs(large_objects: Detections, objects: Detections) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the pairs of one class in which the large object may contain the other's center."""
    from scipy.spatial import KDTree  # slow to import

    large_centers = (large_objects.boxes[:, :2] + large_objects.boxes[:, 2:]) / 2
    radii = (large_objects.boxes[:, 2:] - large_objects.boxes[:, :2]).max(1) / 2
    tree = KDTree((objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2)
    neighbor_lists = tree.query_ball_point(large_centers, radii, p=np.inf)
    large_indices = np.repeat(np.arange(len(large_objects)), list(map(len, neighbor_lists)))
    indices = np.fromiter(chain.from_iterable(neighbor_lists), int)
    is_same_class = large_objects.labels[large_indices] == objects.labels[indices]
    return large_indices[is_same_class], indices[is_same_class]
