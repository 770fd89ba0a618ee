"""Finding duplicate and near-duplicate images: copies, video frames, and flipped or recolored versions."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from retina.data.annotations.checks import measure_images
from retina.data.annotations.dataset import DetectionDataset, Problem, concatenate_datasets
from retina.data.annotations.image_hashes import UNKNOWN_HASH, compute_image_hashes
from retina.data.media.images import read_image
from retina.structures.image_sizes import ImageSize

NEAR_DUPLICATE_CORRELATION = 0.95
# One near-duplicate group with a larger fraction of the images indicates a fixed camera or a single video.
MAX_GROUP_FRACTION = 0.9
_MIN_FIXED_CAMERA_IMAGES = 10
_MAX_PROBLEMS_PER_GROUP = 5
_THUMBNAIL_SIZE = 16
_NEIGHBOR_COUNT = 6
_PAIRS_PER_BLOCK = 4096
_ROBOFLOW_NAME = re.compile(r"(.*)\.rf\.[0-9a-f]{32}\.\w+")


class DuplicateReport(NamedTuple):
    dataset: DetectionDataset  # all splits, concatenated, with measured image sizes
    image_problems: dict[int, Problem]  # the undecodable images, by index
    problems: list[Problem]
    notes: list[str]


class NearDuplicateIndex:
    """Pairs of similar images. Building the index decodes each image once, at reduced size where possible.

    Attributes:
        dataset: The dataset, with measured image sizes.
        problems: The problem of each undecodable image, by index.
        hashes: (images,) content hashes.
        copy_groups: (images,) group indices, equal for images with the same content hash.
    """

    def __init__(self, dataset: DetectionDataset) -> None:
        self.dataset, self.problems, thumbnails = _read_thumbnails(dataset)
        self.hashes = compute_image_hashes(dataset.paths.tolist())
        self.copy_groups = factorize([None if value == UNKNOWN_HASH else value for value in self.hashes.tolist()])
        self._roboflow_groups = factorize([parse_roboflow_source(name) for name in dataset.file_names.tolist()])
        self._pairs = _find_candidate_pairs(thumbnails, dataset.file_names)
        blocks = np.array_split(self._pairs, len(self._pairs) // _PAIRS_PER_BLOCK + 1)
        self._correlations = np.concatenate(
            [_compute_correlations(thumbnails[block[:, 0]], thumbnails[block[:, 1]]) for block in blocks]
        )

    def compute_groups(
        self, min_correlation: float = NEAR_DUPLICATE_CORRELATION, name_groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns (images,) group indices: the connected components of copies and similar images.

        Args:
            min_correlation: The thumbnail correlation from which two images are connected.
            name_groups: (images,) group indices of further images to connect.
        """
        image_count = len(self.dataset)
        edges = [self._pairs[self._correlations >= min_correlation]]
        for groups in (self.copy_groups, self._roboflow_groups, name_groups):
            if groups is not None:
                first_indices = np.unique(groups, return_index=True)[1]
                edges.append(np.column_stack([np.arange(image_count), first_indices[groups]]))
        sources, targets = np.concatenate(edges).T
        graph = coo_array((np.ones(len(sources)), (sources, targets)), (image_count, image_count))
        return connected_components(graph, directed=False)[1]


def factorize(keys: Sequence[Hashable]) -> np.ndarray:
    """Returns a group index for each key, in order of first occurrence. Each None is a group by itself."""
    group_indices: dict[Hashable, int] = {}
    unique_keys = (object() if key is None else key for key in keys)
    return np.array([group_indices.setdefault(key, len(group_indices)) for key in unique_keys], np.int64)


def parse_roboflow_source(file_name: str) -> str | None:
    """Returns the source photo of a Roboflow image, whose augmented copies are all named `<source>.rf.<hash>.jpg`."""
    match = _ROBOFLOW_NAME.fullmatch(os.path.basename(file_name))
    return match[1] if match else None


def describe_fixed_camera(groups: np.ndarray) -> str | None:
    """Returns a note if nearly all images are in one near-duplicate group, given their (images,) group indices."""
    group_size = np.bincount(groups).max()
    if group_size < _MIN_FIXED_CAMERA_IMAGES or group_size <= MAX_GROUP_FRACTION * len(groups):
        return None
    return (
        f"{group_size} of {len(groups)} images show nearly the same scene, as from a fixed camera or a single video. "
        "The AP then holds for that scene only. Split consecutive frames by recording, with group_by."
    )


def check_duplicates(splits: Mapping[str, DetectionDataset]) -> DuplicateReport:
    """Decodes every image of `splits`, and finds the copies and the near-duplicates that are in different splits."""
    index = NearDuplicateIndex(concatenate_datasets(list(splits.values())))
    split_names = [name for name, dataset in splits.items() for _ in range(len(dataset))]
    file_names = index.dataset.file_names.tolist()
    problems = list(_list_copies(index.copy_groups, file_names, split_names))
    groups = index.compute_groups()
    note = describe_fixed_camera(groups)
    if not note:
        problems += _list_near_duplicates(groups, index.copy_groups, file_names, split_names)
    return DuplicateReport(index.dataset, index.problems, problems, [note] if note else [])


def _list_copies(copy_groups: np.ndarray, file_names: list[str], split_names: list[str]) -> Iterator[Problem]:
    original_indices = np.unique(copy_groups, return_index=True)[1][copy_groups]
    for index, original in enumerate(original_indices.tolist()):
        if index == original:
            continue
        if split_names[index] in ("", split_names[original]):
            message = f"is the same image as {file_names[original]}. Keep one of them."
            yield Problem(file_names[index], "duplicate_image", message)
        else:
            message = (
                f"is in {split_names[index]}, and is the same image as {file_names[original]} in "
                f"{split_names[original]}. Keep one of them."
            )
            yield Problem(file_names[index], "train_val_overlap", message)


def _list_near_duplicates(
    groups: np.ndarray, copy_groups: np.ndarray, file_names: list[str], split_names: list[str]
) -> Iterator[Problem]:
    """Lists each image that is in another split than the first of its group. A large group is one problem."""
    members_by_group = defaultdict(list)
    for index in np.unique(copy_groups, return_index=True)[1].tolist():
        members_by_group[groups[index]].append(index)
    for first, *members in members_by_group.values():
        leaked = [index for index in members if split_names[index] not in ("", split_names[first])]
        message = (
            f"is nearly the same scene as {file_names[first]} in {split_names[first]}, which inflates the AP. "
            "Keep them in one split, as `retina split --resplit` does."
        )
        if len(leaked) > _MAX_PROBLEMS_PER_GROUP:
            message += f" The same holds for {len(leaked) - 1} more images of this scene."
            leaked = leaked[:1]
        for index in leaked:
            yield Problem(
                file_names[index], "near_duplicate_across_splits", f"is in {split_names[index]}, and {message}"
            )


def _read_thumbnails(dataset: DetectionDataset) -> tuple[DetectionDataset, dict[int, Problem], np.ndarray]:
    """Returns the result of `measure_images`, and (images, 16, 16) gray thumbnails with zero mean and unit norm."""
    thumbnail_shape = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    min_decode_size = (4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE)
    thumbnails_by_path: dict[str, np.ndarray] = {}

    def read_thumbnail(path: str, annotated_size: ImageSize) -> ImageSize:
        decoded = read_image(path, annotated_size=annotated_size, min_decode_size=lambda _: min_decode_size)
        gray_image = cv2.cvtColor(decoded.image, cv2.COLOR_RGB2GRAY)
        thumbnails_by_path[path] = cv2.resize(gray_image, thumbnail_shape, interpolation=cv2.INTER_AREA)
        return decoded.original_size

    dataset, problems = measure_images(dataset, read_thumbnail)
    blank = np.zeros(thumbnail_shape, np.uint8)
    thumbnails = np.array([thumbnails_by_path.get(path, blank) for path in dataset.paths.tolist()], np.float32)
    thumbnails -= thumbnails.mean((1, 2), keepdims=True)
    thumbnails /= np.linalg.norm(thumbnails, axis=(1, 2), keepdims=True).clip(min=1)
    return dataset, problems, thumbnails


def _find_candidate_pairs(thumbnails: np.ndarray, file_names: np.ndarray) -> np.ndarray:
    """Returns (pairs, 2) neighbors by name, as video frames are, and by a flip- and rotation-invariant descriptor."""
    spectra = np.abs(dctn(thumbnails, axes=(1, 2), norm="ortho")[:, :5, :5])
    rows, columns = np.triu_indices(5)
    descriptors = (spectra + spectra.swapaxes(1, 2))[:, rows[1:], columns[1:]]
    nonblank_indices = np.flatnonzero(descriptors.any(1))
    name_order = np.argsort(file_names)
    pairs = [np.column_stack([name_order[:-1], name_order[1:]])]
    if len(nonblank_indices) > 1:
        tree = KDTree(descriptors[nonblank_indices])
        neighbor_count = min(_NEIGHBOR_COUNT, len(nonblank_indices))
        neighbors = tree.query(tree.data, neighbor_count, eps=2, workers=-1)[1]
        pairs.append(np.column_stack([nonblank_indices.repeat(neighbor_count), nonblank_indices[neighbors.ravel()]]))
    return np.concatenate(pairs)


def _compute_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the maximum correlation of each pair of thumbnails over flips and 90-degree rotations."""
    views = [
        view[:, ::row_step, ::column_step]
        for view in (second, second.swapaxes(1, 2))
        for row_step in (1, -1)
        for column_step in (1, -1)
    ]
    return np.max([np.einsum("nij,nij->n", first, view) for view in views], 0)
