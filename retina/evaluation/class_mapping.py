"""Joining a model's classes to a dataset's: by name, never by id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from retina.data.annotations.dataset import DetectionDataset, compute_spelling_key, merge_class_ids
from retina.runtime.errors import InputError
from retina.structures.model_spec import ModelSpec

_DROPPED_CLASS = "\0"  # no class has this name, so `remap_classes` drops the boxes that are renamed to it


@dataclass(frozen=True)
class ClassMapping:
    """A dataset under a model's class names."""

    dataset: DetectionDataset  # the annotated classes first, then those that only the model has
    model_class_names: tuple[str, ...]
    dataset_labels: np.ndarray  # for each class of the model, its index in `dataset.class_names`
    annotated_class_count: int
    training_boxes: dict[str, int] = field(default_factory=dict)  # box counts by dataset class name, if known

    @property
    def dataset_names(self) -> dict[str, str]:
        """The dataset's name for each class of the model. They differ only for a model whose names are ids."""
        names = [self.dataset.class_names[label] for label in self.dataset_labels]
        return dict(zip(self.model_class_names, names, strict=True))

    def list_missing_classes(self) -> list[str]:
        """The classes with ground-truth boxes that the model has no output for."""
        labels = np.setdiff1d(np.flatnonzero(self.dataset.count_boxes_by_class()), self.dataset_labels)
        return [self.dataset.class_names[label] for label in labels]


def map_model_classes(dataset: DetectionDataset, spec: ModelSpec) -> ClassMapping:
    """Like `map_classes`, with the renames, dropped classes and training box counts that `spec` records."""
    aliases = {alias: class_info.name for class_info in spec.classes for alias in class_info.aliases}
    mapping = map_classes(dataset, spec.class_names, aliases, spec.excluded_classes)
    dataset_names = mapping.dataset_names
    training_boxes = {dataset_names[info.name]: info.box_count for info in spec.classes if info.box_count is not None}
    return replace(mapping, training_boxes=training_boxes)


def map_classes(
    dataset: DetectionDataset,
    model_class_names: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    dropped_names: Sequence[str] = (),
) -> ClassMapping:
    """Joins classes by their exact names, and the remaining ones regardless of case and separators.

    Args:
        dataset: The ground truth.
        model_class_names: The classes of a model or a results file.
        aliases: The model's name for each class that training renamed or merged.
        dropped_names: Classes that training dropped. Their boxes are removed from `dataset`.

    Raises:
        InputError: No class is common to both.
    """
    exact_renames = {name: name for name in model_class_names} | dict(aliases or {})
    renames_by_spelling = {
        compute_spelling_key(old_name): new_name
        for old_name, new_name in exact_renames.items()
        if old_name not in dataset.class_names
    }
    renames = {
        name: exact_renames.get(name, renames_by_spelling.get(compute_spelling_key(name), name))
        for name in dataset.class_names
        if name not in dropped_names
    }
    joined_names = list(model_class_names)
    if set(renames.values()).isdisjoint(model_class_names):
        joined_names = _convert_ids_to_names(model_class_names, dataset)

    ids_by_name = dataset.ids_by_name
    annotated_ids: dict[str, int | str] = {}
    for old_name, new_name in renames.items():
        annotated_ids.setdefault(new_name, ids_by_name[old_name])
    # An id that is already taken makes `merge_class_ids` assign an unused one to each class that only the model has.
    taken_id = next(iter(annotated_ids.values()))
    class_ids = merge_class_ids([annotated_ids, dict.fromkeys(joined_names, taken_id)])
    remapped = dataset.remap_classes(class_ids, dict.fromkeys(dropped_names, _DROPPED_CLASS) | renames)
    labels_by_name = {name: label for label, name in enumerate(class_ids)}
    dataset_labels = np.array([labels_by_name[name] for name in joined_names], int)
    return ClassMapping(remapped, tuple(model_class_names), dataset_labels, len(annotated_ids))


def _convert_ids_to_names(model_class_names: Sequence[str], dataset: DetectionDataset) -> list[str]:
    """A model that was imported without class names calls each class by the category id that it was trained with."""
    names_by_id = {str(class_id): name for name, class_id in dataset.ids_by_name.items()}
    if not all(name.isdecimal() for name in model_class_names) or names_by_id.keys().isdisjoint(model_class_names):
        raise InputError(
            f"{dataset.source}: its classes ({', '.join(dataset.class_names[:10])}) share no name with those of the "
            f"detections ({', '.join(model_class_names[:10])}). Classes are joined by name; rename one set."
        )
    return [names_by_id.get(name, name) for name in model_class_names]
