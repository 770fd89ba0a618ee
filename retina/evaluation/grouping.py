"""Vectorized operations on groups of array elements."""

import numpy as np


def rank_within_groups(group_ids: np.ndarray) -> np.ndarray:
    """For each element, the count of earlier elements with the same group id."""
    order = np.argsort(group_ids, kind="stable")
    sorted_ids = group_ids[order]
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_ids, sorted_ids)
    return ranks


def select_best_by_group(
    group_ids: np.ndarray, candidates: np.ndarray, priorities: np.ndarray, group_count: int
) -> np.ndarray:
    """For each group id below `group_count`, its first candidate with the highest priority, or -1 if it has none."""
    order = np.lexsort((-priorities, group_ids))
    present_ids, first_indices = np.unique(group_ids[order], return_index=True)
    best_candidates = np.full(group_count, -1)
    best_candidates[present_ids] = candidates[order[first_indices]]
    return best_candidates
