"""Measures how bf16 and reduced JPEG decoding change the AP of a trained model."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from retina.data.annotations.dataset import TEXT, DetectionDataset
from retina.data.media.images import ImageSource, read_image
from retina.evaluation.evaluator import evaluate_detector
from retina.evaluation.inputs import select_evaluation_images
from retina.inference.detector import Detector
from retina.inference.preprocessing import PreprocessedImage
from retina.model.serialization import load_model
from retina.structures.image_sizes import ImageSize

_UPSCALE_FACTOR = 4.3  # makes ordinary images large enough for reduced decoding


class ReducedDecodingDetector(Detector):
    """Decodes large JPEG files at a reduced size, as training does. `Detector` always decodes the full size."""

    def preprocess(self, image: ImageSource, annotated_size: ImageSize | None = None) -> PreprocessedImage:
        intensity_mapping = self.spec.preprocessing.intensity_mapping
        decoded = read_image(image, intensity_mapping, annotated_size, self.resize.compute_min_decode_size)
        return PreprocessedImage(self.resize_image(decoded), decoded)


def evaluate_ap(detector: Detector, dataset: DetectionDataset) -> float:
    return evaluate_detector(detector, dataset).metrics["AP"]


def write_upscaled_images(dataset: DetectionDataset, directory: Path) -> DetectionDataset:
    """Writes the images to `directory` as large JPEG files, and returns the dataset of those."""
    image_sizes = (dataset.image_sizes * _UPSCALE_FACTOR).round().astype(np.int32)
    paths = [str(directory / f"{image_index}.jpg") for image_index in range(len(dataset))]
    for source_path, path, (height, width) in zip(dataset.paths, paths, image_sizes.tolist(), strict=True):
        Image.fromarray(read_image(source_path).image).resize((width, height)).save(path, quality=92)
    return replace(dataset, paths=np.array(paths, TEXT), image_sizes=image_sizes, boxes=dataset.boxes * _UPSCALE_FACTOR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("annotations", type=Path)
    arguments = parser.parse_args()

    model = load_model(arguments.model)
    if model.spec.preprocessing.resize.tile:
        parser.error("the model is tiled, so reduced decoding does not apply to it")
    dataset = select_evaluation_images(arguments.annotations, None, None, [(arguments.model, model.spec)]).dataset
    fp32_detector = Detector(model, precision="fp32")
    fp32_ap = evaluate_ap(fp32_detector, dataset)
    bf16_ap = evaluate_ap(Detector(model, precision="bf16"), dataset)
    with tempfile.TemporaryDirectory() as directory:
        upscaled_dataset = write_upscaled_images(dataset, Path(directory))
        full_size_ap = evaluate_ap(fp32_detector, upscaled_dataset)
        reduced_size_ap = evaluate_ap(ReducedDecodingDetector(model, precision="fp32"), upscaled_dataset)
    print(f"AP {fp32_ap:.4f}; bf16 {bf16_ap - fp32_ap:+.4f}; reduced decoding {reduced_size_ap - full_size_ap:+.4f}")


if __name__ == "__main__":
    main()
