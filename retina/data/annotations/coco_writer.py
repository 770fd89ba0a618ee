"""Writing a dataset as COCO JSON that refers to the images where they are."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from retina.data.annotations.dataset import DetectionDataset, concatenate_datasets
from retina.runtime.output_writer import OutputWriter


def write_coco(dataset: DetectionDataset | Mapping[str, DetectionDataset], writer: OutputWriter, name: str) -> None:
    """Writes one COCO file, in which each `file_name` is relative to the file.

    Args:
        dataset: One dataset, or several by split name as `read_splits` returns them. Each image of a named split
            gets a "split" key, which the reader honors. The `split` attribute of a single dataset is not written.
        writer: The open output.
        name: The file's path relative to `writer.directory`.
    """
    splits = dataset if isinstance(dataset, Mapping) else {"": dataset}
    writer.write_json(name, _build_document(splits, (writer.directory / name).parent), role="dataset")


def _build_document(splits: Mapping[str, DetectionDataset], directory: Path) -> dict[str, Any]:
    """Returns the content of a COCO file in `directory` for the datasets of `splits`."""
    dataset = concatenate_datasets(list(splits.values()))
    split_names = [name for name, split_dataset in splits.items() for _ in range(len(split_dataset))]
    image_ids = dataset.image_ids.tolist()
    class_ids = dataset.ids_by_name
    real_directory = os.path.realpath(directory)
    images = []
    for index, (image_id, split_name) in enumerate(zip(image_ids, split_names, strict=True)):
        path = dataset.paths[index]
        file_name = _make_relative(path, real_directory) if path else dataset.file_names[index]
        image = {"id": image_id, "file_name": file_name}
        height, width = dataset.get_image_size(index)
        if width:
            image |= {"width": width, "height": height}
        if split_name:
            image["split"] = split_name
        if federated := dataset.federated_classes[index]:
            image["neg_category_ids"] = [class_ids[name] for name in sorted(federated.negative)]
            image["not_exhaustive_category_ids"] = [class_ids[name] for name in sorted(federated.not_exhaustive)]
        images.append(image)

    columns = dataset.image_indices, dataset.labels, dataset.boxes, dataset.areas, dataset.is_crowd
    rows = zip(*(column.tolist() for column in columns), strict=True)
    annotations = [
        {
            "id": annotation_id,
            "image_id": image_ids[image_index],
            "category_id": dataset.class_ids[label],
            "bbox": box,
            "area": area,
            "iscrowd": int(is_crowd),
        }
        for annotation_id, (image_index, label, box, area, is_crowd) in enumerate(rows, 1)
    ]
    categories = [{"id": class_id, "name": name} for name, class_id in class_ids.items()]
    return {"info": {}, "images": images, "categories": categories, "annotations": annotations}


def _make_relative(path: str, directory: str) -> str:
    is_same_drive = os.path.splitdrive(path)[0] == os.path.splitdrive(directory)[0]
    return Path(os.path.relpath(path, directory) if is_same_drive else path).as_posix()
