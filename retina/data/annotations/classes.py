"""Selecting, renaming and merging classes according to `data.classes`."""

from collections.abc import Mapping, Sequence

from retina.data.annotations.dataset import normalize_class_name
from retina.runtime.errors import InputError, suggest_closest_match

ClassSelection = Sequence[str] | Mapping[str, str | Sequence[str]]


def resolve_class_renames(selection: ClassSelection | None, class_names: Sequence[str]) -> dict[str, str]:
    """Returns the new name of each class that is kept.

    Args:
        selection: The names to keep; or a mapping of `old name: new name` and `new name: [old names]` entries;
            or None to keep every class.
        class_names: The dataset's classes.
    """
    if selection is None:
        return {name: name for name in class_names}
    renames: dict[str, str] = {}
    entries = selection if isinstance(selection, Mapping) else {name: name for name in selection}
    for key, value in entries.items():
        old_names = [key] if isinstance(value, str) else value
        new_name = normalize_class_name(value if value and isinstance(value, str) else key)
        for old_name in map(normalize_class_name, old_names):
            if old_name not in class_names:
                hint = suggest_closest_match(old_name, class_names) or f" They have: {', '.join(class_names[:30])}."
                raise InputError(f"data.classes: the annotations have no class {old_name!r}.{hint}")
            if renames.setdefault(old_name, new_name) != new_name:
                raise InputError(f"data.classes: {old_name!r} has two new names. Keep one.")
    if not renames:
        raise InputError("data.classes: keeps no class. Name at least one.")
    return renames
