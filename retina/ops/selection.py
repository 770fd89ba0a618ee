"""Top-k selection over the class logits of one pyramid level, without sorting all of them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from retina.ops.boxes import gather_rows

_PADDING_LOGIT = -1e4  # its sigmoid is 0
_MIN_BLOCK_SIZE = 8
_MAX_BLOCK_SIZE = 256
_BLOCK_SIZE_FACTORS = 256 * 45  # block sizes divide this: powers of 2, times the usual anchor and class factors
_MIN_LOGITS_PER_SELECTION = 16  # with fewer, screening by blocks is no faster than topk


def select_top_logits(logits: Tensor, k: int, min_logit: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """Selects the `k` highest logits of each image, in no particular order.

    Args:
        logits: (N, anchors, classes).
        k: The number to select.
        min_logit: Logits that are not above it may be omitted. With None, the result is padded to exactly `k`
            columns with logits whose sigmoid is 0, so that its shape is static.

    Returns:
        The (N, K) anchor indices, labels and logits.
    """
    if min_logit is None:
        return _select_padded(logits, k)
    num_classes = logits.shape[2]
    values, indices = _select_above(logits.flatten(1), k, min_logit)
    return indices // num_classes, indices % num_classes, values


def select_top_logits_by_level(logits_by_level: Sequence[Tensor], k: int) -> tuple[list[Tensor], Tensor, Tensor]:
    """`select_top_logits` for all levels with two calls of topk, which on a GPU is slow to launch.

    Args:
        logits_by_level: (N, anchors, classes) for each of L levels.
        k: The number to select. A level with fewer is padded with logits of minus infinity.

    Returns:
        Each level's (N, k) anchor indices, and the (N, L, k) labels and logits.
    """
    batch_size, _, num_classes = logits_by_level[0].shape
    anchor_counts = [logits.shape[1] for logits in logits_by_level]
    maxima = logits_by_level[0].new_full((batch_size, len(anchor_counts), max(*anchor_counts, k)), -math.inf)
    for level_maxima, logits in zip(maxima.unbind(1), logits_by_level, strict=True):
        level_maxima[:, : logits.shape[1]] = logits.amax(2)
    # The k highest logits lie in the k anchors with the highest maxima.
    top_maxima, top_indices = maxima.topk(k, sorted=False)
    is_padding = top_maxima == -math.inf
    top_indices.masked_fill_(is_padding, 0)
    rows = torch.stack(list(map(gather_rows, logits_by_level, top_indices.unbind(1))), 1)
    values, indices = rows.masked_fill_(is_padding[..., None], -math.inf).flatten(2).topk(k, sorted=False)
    return list(top_indices.gather(2, indices // num_classes).unbind(1)), indices % num_classes, values


def _select_padded(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    # The k highest logits lie in the k anchors with the highest maxima.
    maxima, anchor_indices = pad(logits.amax(2), (0, k), value=_PADDING_LOGIT).topk(k)
    anchor_indices = anchor_indices * (maxima > _PADDING_LOGIT)
    values, indices = gather_rows(logits, anchor_indices).minimum(maxima[..., None]).flatten(1).topk(k)
    # Lookups in place of a division, which some runtimes compute in floating point, or even in fp16.
    num_classes = logits.shape[2]
    anchor_table = anchor_indices[..., None].expand(-1, -1, num_classes).flatten(1)
    label_table = torch.arange(num_classes, device=logits.device).repeat(k)
    return anchor_table.gather(1, indices), label_table[indices], values


def _select_above(logits: Tensor, k: int, min_logit: float) -> tuple[Tensor, Tensor]:
    """Like `topk` along the rows of (N, length) `logits`."""
    length = logits.shape[1]
    common_factor = math.gcd(length, _BLOCK_SIZE_FACTORS)
    if not logits.is_cpu or length < _MIN_LOGITS_PER_SELECTION * k or common_factor < _MIN_BLOCK_SIZE:
        return logits.topk(min(k, length), sorted=False)
    # The k highest logits lie in the k blocks with the highest maxima, and a maximum is far cheaper than topk.
    block_size = max(size for size in range(1, _MAX_BLOCK_SIZE + 1) if common_factor % size == 0)
    blocks = logits.unflatten(1, (-1, block_size))
    maxima = blocks.amax(2)
    is_required = ~(maxima.float() <= min_logit)  # true for NaN
    block_indices = maxima.topk(min(int(is_required.sum(1).max()), k), sorted=False).indices
    screened_logits = blocks[torch.arange(len(logits))[:, None], block_indices].flatten(1)
    values, indices = screened_logits.topk(min(k, screened_logits.shape[1]), sorted=False)
    return values, block_indices.gather(1, indices // block_size) * block_size + indices % block_size
