"""Selecting the groups of images that a split holds out.

A group is held out if its pseudorandom priority is below the requested fraction. That depends on no other group, so
added images move none. The selection is then corrected with few changes, and only if a class is missing from either
side or the fraction is out of tolerance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

# Tolerances are multiples of fraction * (1 - fraction): 0.08 and 0.01 for a fraction of 0.2.
_TOLERANCE = 0.5
# The sampling error of a few large groups would exceed any tolerance, so there the nearest fraction is searched for.
_GROUPED_TOLERANCE = 0.06
_MAX_EFFECTIVE_GROUPS = 200
_BOX_ERROR_WEIGHT = 0.5  # the fraction is one of images, and box counts vary more
_SINGLE_GROUP_PENALTY = 0.1  # a multiple of the fraction; it decides near ties in favor of several scenes
_MAX_SEARCHED_GROUPS = 13


@dataclass(frozen=True)
class CandidateGroups:
    """The groups that may be held out.

    Attributes:
        priorities: (groups,) uniform values from 0 to 1. The lowest are held out first.
        image_counts: (groups,) numbers of images.
        box_counts: (groups, classes) numbers of boxes.
        fixed_train_boxes: (classes,) boxes that are in the training split regardless.
        fixed_held_out_boxes: (classes,) boxes that are held out regardless.
    """

    priorities: np.ndarray
    image_counts: np.ndarray
    box_counts: csr_array
    fixed_train_boxes: np.ndarray
    fixed_held_out_boxes: np.ndarray


def select_held_out_groups(candidates: CandidateGroups, fraction: float, pool_ratio: float = 1.0) -> np.ndarray:
    """Returns a (groups,) mask that holds out about `fraction` of the candidates, and every class if possible.

    Every class keeps boxes in the training split.

    Args:
        candidates: The groups to select from.
        fraction: The fraction of images to hold out.
        pool_ratio: The ratio of all images to the candidates' images, if the fraction of either is acceptable.
    """
    selection = _Selection(candidates, fraction, pool_ratio)
    selection.cover_classes()
    selection.balance_greedily()
    if selection.compute_error(selection.totals) > selection.tolerance:
        selection.balance_exhaustively()
    return selection.mask


class _Selection:
    """A mask of held-out groups, with its running totals."""

    def __init__(self, candidates: CandidateGroups, fraction: float, pool_ratio: float) -> None:
        self.candidates = candidates
        self.fraction = fraction
        image_counts = candidates.image_counts
        box_counts = candidates.box_counts.sum(1) if candidates.box_counts.nnz else image_counts
        # Each row is a group's fraction of the images, its fraction of the boxes, and a count of 1.
        self.weights = np.column_stack(
            [image_counts / image_counts.sum(), box_counts / box_counts.sum(), np.ones(len(image_counts))]
        )
        effective_group_count = 1 / np.square(self.weights[:, 0]).sum()
        is_grouped = effective_group_count < min(_MAX_EFFECTIVE_GROUPS, 0.6 * image_counts.sum())
        variance = fraction * (1 - fraction)
        self.tolerance = (_GROUPED_TOLERANCE if is_grouped else _TOLERANCE) * variance
        # The upper limit of the whole pool admits an earlier selection from it, which is then among the candidates.
        self.max_fraction = fraction if pool_ratio == 1 else (fraction + _TOLERANCE * variance) * pool_ratio
        self.change_order = np.argsort(np.abs(candidates.priorities - fraction), kind="stable")

        self.mask = candidates.priorities < fraction
        self.totals = self.weights[self.mask].sum(0)
        self.held_out_boxes = candidates.fixed_held_out_boxes + candidates.box_counts[self.mask].sum(0)
        self.train_boxes = candidates.fixed_train_boxes + candidates.box_counts[~self.mask].sum(0)

    def compute_error(self, totals: np.ndarray) -> np.ndarray:
        """Returns the distance from the requested fraction of (..., 3) sums of `weights`."""
        distances = np.abs(totals[..., :2] - totals[..., :2].clip(self.fraction, self.max_fraction))
        error = np.maximum(distances[..., 0], _BOX_ERROR_WEIGHT * distances[..., 1])
        return error + np.where(totals[..., 2] == 1, _SINGLE_GROUP_PENALTY * self.fraction, 0)

    def cover_classes(self) -> None:
        """Gives every class boxes in the training split, and then in the held-out split. Rare classes go first."""
        by_class = self.candidates.box_counts.tocsc()
        groups_by_class = np.split(by_class.indices, by_class.indptr[1:-1])
        labels = [label for label in np.argsort(np.diff(by_class.indptr), kind="stable") if len(groups_by_class[label])]
        priorities = self.candidates.priorities
        for label in labels:
            if not self.train_boxes[label]:
                self._move_group(max(groups_by_class[label], key=priorities.__getitem__))
        for label in labels:
            if not self.held_out_boxes[label]:
                groups = [group for group in groups_by_class[label] if self._can_move(group)]
                if groups:
                    self._move_group(min(groups, key=lambda group: (self.weights[group, 0], priorities[group])))

    def balance_greedily(self) -> None:
        for group in self.change_order.tolist():
            error = self.compute_error(self.totals)
            if error <= self.tolerance:
                return
            moved_totals = self.totals + self._get_direction(group) * self.weights[group]
            if self.compute_error(moved_totals) < error and self._can_move(group):
                self._move_group(group)

    def balance_exhaustively(self) -> None:
        """Tries every combination of moves of the groups nearest to the threshold, and of some held-out groups."""
        held_out_groups = self.change_order[self.mask[self.change_order]][: _MAX_SEARCHED_GROUPS // 2]
        groups = list(dict.fromkeys([*held_out_groups, *self.change_order[:_MAX_SEARCHED_GROUPS]]))
        groups = groups[:_MAX_SEARCHED_GROUPS]
        is_moved = (np.arange(2 ** len(groups))[:, None] >> np.arange(len(groups))) & 1
        moves = is_moved * np.where(self.mask[groups], -1.0, 1.0)

        box_counts = self.candidates.box_counts[groups]
        labels = np.unique(box_counts.indices)
        box_changes = moves @ box_counts[:, labels].toarray()
        classes_missing_in_train = (self.train_boxes[labels] - box_changes == 0).sum(1)
        classes_missing_in_held_out = (self.held_out_boxes[labels] + box_changes == 0).sum(1)
        errors = self.compute_error(self.totals + moves @ self.weights[groups]).clip(min=self.tolerance).round(9)
        best = np.lexsort([is_moved.sum(1), errors, classes_missing_in_held_out, classes_missing_in_train])[0]
        for group in np.compress(is_moved[best], groups):
            self._move_group(group)

    def _get_direction(self, group: int) -> int:
        return -1 if self.mask[group] else 1

    def _get_boxes(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels in `group`, and their box counts."""
        box_counts = self.candidates.box_counts
        entries = slice(box_counts.indptr[group], box_counts.indptr[group + 1])
        return box_counts.indices[entries], box_counts.data[entries]

    def _can_move(self, group: int) -> bool:
        """Whether the side that `group` is on would keep boxes of each of its classes."""
        labels, counts = self._get_boxes(group)
        side_boxes = self.held_out_boxes if self.mask[group] else self.train_boxes
        return bool((side_boxes[labels] > counts).all())

    def _move_group(self, group: int) -> None:
        direction = self._get_direction(group)
        labels, counts = self._get_boxes(group)
        self.held_out_boxes[labels] += direction * counts
        self.train_boxes[labels] -= direction * counts
        self.totals += direction * self.weights[group]
        self.mask[group] = not self.mask[group]
