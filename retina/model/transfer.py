"""Initialization of a model from one with other classes, for fine-tuning."""

import torch

from retina.model.retinanet import RetinaNet


@torch.no_grad()
def transfer_weights(source: RetinaNet, target: RetinaNet) -> list[str]:
    """Copies all weights from `source` to `target`, matching the class outputs by name.

    Returns:
        The names of the matched classes. The other classes of `target` start at its prior.
    """
    source_index_by_target_index = _match_classes(source.spec.class_names, target.spec.class_names)
    target_indices = list(source_index_by_target_index)
    source_indices = list(source_index_by_target_index.values())
    by_anchor_and_class = (target.spec.anchors.num_anchors_per_location, -1)
    state_dict = source.state_dict()
    for key, initial in target.classification_head.output.state_dict(prefix="classification_head.output.").items():
        # New classes get zero weights: with random ones, a trained head's large activations would move the
        # outputs far from the prior.
        merged = initial.clone() if key.endswith("bias") else torch.zeros_like(initial)
        merged = merged.unflatten(0, by_anchor_and_class)
        merged[:, target_indices] = state_dict[key].unflatten(0, by_anchor_and_class)[:, source_indices]
        state_dict[key] = merged.flatten(0, 1)
    target.load_state_dict(state_dict)
    return [target.spec.class_names[index] for index in target_indices]


def _match_classes(source_names: list[str], target_names: list[str]) -> dict[int, int]:
    """Maps target indices to source indices. An exact match of names precedes a case-insensitive one."""
    index_by_name = {name: index for index, name in enumerate(source_names)}
    index_by_folded_name = {name.casefold(): index for index, name in enumerate(source_names)}
    return {
        index: index_by_name.get(name, index_by_folded_name[name.casefold()])
        for index, name in enumerate(target_names)
        if name.casefold() in index_by_folded_name
    }
