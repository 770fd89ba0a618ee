"""The second iteration of a project: pre-label, correct, merge, fine-tune and compare."""

import json
import shutil
from pathlib import Path

import pytest

import retina
from retina.data.annotations.discovery import read_dataset, read_splits
from retina.data.annotations.image_hashes import compute_image_hashes, decode_image_hashes
from retina.data.synthetic import write_shapes
from retina.model.serialization import read_spec
from tests.helpers import TINY_SETTINGS

CORRECTED_BOX = [3.0, 4.0, 31.0, 27.0]


def hash_files(paths):
    return set(compute_image_hashes([str(path) for path in paths]).tolist())


def read_training_hashes(model_path):
    return set(decode_image_hashes(read_spec(model_path).training_image_hashes).tolist())


def test_second_iteration_keeps_corrections_and_evaluates_no_training_image(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export = Path("export")
    for seed, (name, image_count) in enumerate({"train": 6, "val": 4, "test": 3}.items(), 10):
        write_shapes(export, name, image_count, seed, (96, 128))
    shutil.copy(export / "train/0001.jpg", export / "val/0001.jpg")  # a leak that the export has
    write_shapes(tmp_path / "new", "photos", 3, 20, (96, 128))
    photos = Path(shutil.copytree("new/photos", "photos"))
    # The initial model stands for a pretrained one, so that a few steps give a model that detects something.
    first = retina.train(*TINY_SETTINGS, "data.train=export", f"model.init={trained.model}", "out=first")

    retina.predict(first.model, photos, out="prelabels", device="cpu")
    prelabels = Path("prelabels/predictions.json")
    content = json.loads(prelabels.read_text())
    assert content["annotations"] and list(Path("prelabels/pictures").glob("*.jpg"))
    content["annotations"][0]["bbox"] = CORRECTED_BOX
    prelabels.write_text(json.dumps(content))
    with pytest.raises(retina.InputError, match=r"predictions\.json \(modified"):
        retina.predict(first.model, photos, out="prelabels", device="cpu")
    assert json.loads(prelabels.read_text()) == content

    retina.merge(export, prelabels, out="merged.json")
    splits = read_splits("merged.json")
    assert {name: len(dataset) for name, dataset in splits.items()} == {"train": 9, "val": 4, "test": 3}
    assert CORRECTED_BOX in splits["train"].boxes.tolist()
    assert len(splits["train"].boxes) == len(read_dataset(export / "train.json").boxes) + len(content["annotations"])

    second = retina.train(*TINY_SETTINGS, "data.train=merged.json", f"model.init={first.model}", "out=second")
    original_hashes = hash_files([*export.glob("train/*.jpg"), *photos.glob("*.jpg")])
    assert read_training_hashes(second.model) == read_training_hashes(trained.model) | original_hashes
    assert (second.metrics["images"], second.provenance.excluded_images) == (3, 1)

    # Even data that pools all images is evaluated on held-out images only.
    pooled = json.loads(Path("merged.json").read_text())
    for image in pooled["images"]:
        del image["split"]
    Path("pooled.json").write_text(json.dumps(pooled))
    for data, image_count, excluded_count in (("merged.json", 3, 1), ("pooled.json", 6, 10)):
        retina.compare(first.model, second.model, data=data, out="comparison", device="cpu")
        comparison = json.loads(Path("comparison/compare.json").read_text())
        provenance = comparison["provenance"]
        assert comparison["images"] == image_count
        assert (provenance["excluded_images"], provenance["training_images"]) == (excluded_count, 0)
