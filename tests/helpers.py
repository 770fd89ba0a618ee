"""What several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from retina.model.retinanet import RetinaNet
from retina.structures.image_sizes import ResizeSpec
from retina.structures.model_spec import (
    AnchorSpec,
    Architecture,
    ClassInfo,
    ModelSpec,
    PostprocessConfig,
    PreprocessConfig,
)

ROOT = Path(__file__).parent.parent
TINY_SETTINGS = [
    "model.backbone=test_resnet",
    "model.pretrained=false",
    "model.width=16",
    "model.depth=1",
    "model.min_level=3",
    "input.size=128",
    "augment.crop=96",
    "train.steps=4",
    "train.batch_size=4",
    "train.validations=1",
    "train.precision=fp32",
    "device=cpu",
]


def get_real_data(name):
    """Public datasets that are not part of the project; see docs/development.md."""
    directory = os.environ.get("RETINA_TEST_DATA")
    if not directory:
        pytest.skip("needs public data in RETINA_TEST_DATA")
    return Path(directory, name)


def build_tiny_model(
    names=("a", "b"), head_norm="group", anchors=((4.0,), (1.0,)), backbone="test_resnet", **architecture
):
    torch.manual_seed(0)
    architecture = {"min_level": 3, "max_level": 7, "p6_from": "p5", "width": 16, "depth": 2} | architecture
    spec = ModelSpec(
        Architecture(backbone, head_norm=head_norm, **architecture),
        AnchorSpec(*anchors),
        PreprocessConfig(ResizeSpec(128), (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
        PostprocessConfig(0.02, 0.6, 100),
        tuple(ClassInfo(name, class_id, 0.3) for class_id, name in enumerate(names, 1)),
    )
    return RetinaNet(spec).eval()


def write_noise_image(path, shape=(48, 64), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse_noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(coarse_noise).resize(shape[::-1], Image.Resampling.BICUBIC).save(path)
    return path


def build_coco(boxes, files=("a.jpg",), categories=((1, "cat"), (2, "dog")), shape=(48, 64)):
    """`boxes` are (image id, category id, bbox); image ids count from 1."""
    height, width = shape
    return {
        "images": [
            {"id": image_id, "file_name": file_name, "height": height, "width": width}
            for image_id, file_name in enumerate(files, 1)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories],
        "annotations": [
            {"id": annotation_id, "image_id": image_id, "category_id": category_id, "bbox": list(box)}
            for annotation_id, (image_id, category_id, box) in enumerate(boxes, 1)
        ],
    }


def write_file(path, content):
    """Writes bytes, a string, or anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def write_edited_copy(coco_path, target_path, edit=lambda content: None):
    """A changed copy of a COCO file, which still refers to the same images."""
    content = json.loads(coco_path.read_text())
    for image in content["images"]:
        image["file_name"] = str(coco_path.parent / image["file_name"])
    edit(content)
    return write_file(target_path, content)


def build_command(*arguments):
    return [sys.executable, "-m", "retina", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=300, **options)


def have_same_weights(first_path, second_path):
    first = load_file(first_path)
    second = load_file(second_path)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def generate_ground_truth(image_count, seed):
    """A COCO dataset with four well-separated cats or dogs in each image."""
    rng = np.random.default_rng(seed)
    boxes = [
        (image_id, int(rng.integers(1, 3)), (100 * column + 20, int(rng.integers(40)), 50, int(rng.integers(30, 60))))
        for image_id in range(1, image_count + 1)
        for column in range(4)
    ]
    return build_coco(boxes, [f"{index}.jpg" for index in range(image_count)], shape=(200, 400))


def generate_noisy_detections(content, seed, jitter=0.1):
    """COCO results: 95% of the ground-truth boxes with jitter, and a lower-scoring false positive for each box."""
    rng = np.random.default_rng(seed)
    detections = []
    for annotation in content["annotations"]:
        ids = {key: annotation[key] for key in ("image_id", "category_id")}
        box = np.array(annotation["bbox"], float)
        if rng.random() < 0.95:
            jittered_box = box + jitter * rng.normal(size=4) * np.tile(box[2:], 2)
            detections.append({**ids, "bbox": jittered_box.tolist(), "score": rng.uniform(0.4, 1)})
        detections.append({**ids, "bbox": (box + (0, 100, 0, 0)).tolist(), "score": rng.uniform(0.02, 0.55)})
    return detections
