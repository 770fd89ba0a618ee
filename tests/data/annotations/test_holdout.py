from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from retina.data.annotations.holdout import CandidateGroups, select_held_out_groups


def build_candidates(priorities, image_counts, box_counts=None):
    box_counts = np.array(image_counts)[:, None] if box_counts is None else np.array(box_counts)
    no_boxes = np.zeros(box_counts.shape[1], int)
    return CandidateGroups(priorities, np.array(image_counts), csr_array(box_counts.astype(float)), no_boxes, no_boxes)


@given(seed=st.integers(0, 10**6), old_count=st.integers(400, 600), new_count=st.integers(1, 600))
def test_added_images_move_no_old_image(seed, old_count, new_count):
    rng = np.random.default_rng(seed)
    image_count = old_count + new_count
    priorities = rng.random(image_count)
    box_counts = rng.poisson([3, 1, 0.3], (image_count, 3))
    is_old = rng.permutation(image_count) < old_count
    before = select_held_out_groups(build_candidates(priorities[is_old], [1] * old_count, box_counts[is_old]), 0.2)
    after = select_held_out_groups(build_candidates(priorities, [1] * image_count, box_counts), 0.2)
    assert 0.12 <= before.mean() <= 0.28
    assert np.array_equal(after[is_old], before)


@given(
    seed=st.integers(0, 10**6),
    image_counts=st.lists(st.integers(2, 60), min_size=2, max_size=9),
    fraction=st.sampled_from([0.1, 0.2, 0.5]),
)
def test_fraction_is_as_near_as_groups_allow(seed, image_counts, fraction):
    priorities = np.random.default_rng(seed).random(len(image_counts))
    mask = select_held_out_groups(build_candidates(priorities, image_counts), fraction)
    group_fractions = np.array(image_counts) / sum(image_counts)
    proper_subsets = np.array(list(product([0, 1], repeat=len(image_counts))))[1:-1]
    min_error = np.abs(proper_subsets @ group_fractions - fraction).min()
    assert 0 < mask.sum() < len(mask)
    assert abs(group_fractions[mask].sum() - fraction) <= min_error + 0.1 * fraction + 1e-9


@given(seed=st.integers(0, 10**6), group_count=st.integers(20, 150))
def test_fraction_of_many_groups_is_within_one_point(seed, group_count):
    rng = np.random.default_rng(seed)
    image_counts = rng.integers(3, 30, group_count)
    mask = select_held_out_groups(build_candidates(rng.random(group_count), image_counts), 0.2)
    assert image_counts[mask].sum() / image_counts.sum() == pytest.approx(0.2, abs=0.01)


@given(seed=st.integers(0, 10**6))
def test_rare_classes_are_in_both_splits(seed):
    box_counts = np.zeros((40, 4))
    box_counts[:, 0] = 1
    box_counts[[0, 1], 1] = box_counts[[2, 3, 4], 2] = box_counts[5, 3] = 1
    mask = select_held_out_groups(build_candidates(np.random.default_rng(seed).random(40), [1] * 40, box_counts), 0.2)
    assert box_counts[~mask].any(0).tolist() == [True] * 4
    assert box_counts[mask].any(0).tolist() == [True, True, True, False]
    assert 0.12 <= mask.mean() <= 0.28


@given(seed=st.integers(0, 10**6))
def test_group_with_most_boxes_stays_in_training(seed):
    box_counts = [[580]] + [[46]] * 9
    mask = select_held_out_groups(build_candidates(np.random.default_rng(seed).random(10), [10] * 10, box_counts), 0.2)
    assert (mask[0], mask.sum()) == (False, 2)
