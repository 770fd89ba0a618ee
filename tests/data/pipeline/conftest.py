import numpy as np
import pytest
from PIL import Image

from retina.data.annotations.discovery import read_dataset
from retina.data.pipeline.image_cache import ImageCache
from retina.structures.image_sizes import ResizeSpec
from tests.helpers import build_coco, write_file


@pytest.fixture(scope="package")
def image_cache(tmp_path_factory):
    """One black image with a red object and a green crowd."""
    directory = tmp_path_factory.mktemp("image_cache")
    image = np.zeros((150, 200, 3), np.uint8)
    image[20:70, 30:110, 0] = 255
    image[90:140, 130:190, 1] = 255
    Image.fromarray(image).save(directory / "a.png")
    content = build_coco([(1, 2, (30, 20, 80, 50)), (1, 1, (130, 90, 60, 50))], ["a.png"], shape=(150, 200))
    content["annotations"][1]["iscrowd"] = 1
    return ImageCache(read_dataset(write_file(directory / "a.json", content)), ResizeSpec(128))
