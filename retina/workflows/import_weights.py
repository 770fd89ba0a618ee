"""`retina import`."""

import os
from collections.abc import Sequence
from pathlib import Path

from retina.data.annotations.dataset import normalize_class_name
from retina.model.pretrained.checkpoints import read_checkpoint
from retina.model.pretrained.torchvision_import import (
    RELEASE_PREFIX,
    ImportSettings,
    convert_torchvision_checkpoint,
    download_torchvision_checkpoint,
    list_assumptions,
)
from retina.model.serialization import encode_model
from retina.runtime.console import log_info
from retina.runtime.errors import InputError, format_list
from retina.runtime.files import PathLike, read_lines
from retina.runtime.output_writer import open_output_file
from retina.structures.model_spec import ModelSpec


def import_weights(
    weights: PathLike,
    out: PathLike,
    classes: PathLike | None = None,
    norm_eps: float | None = None,
    *,
    coco: bool | None = None,
    anchor_sizes: Sequence[float] | None = None,
    anchor_ratios: Sequence[float] | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
    image_mean: Sequence[float] | None = None,
    image_std: Sequence[float] | None = None,
    nms_iou: float | None = None,
    overwrite: bool = False,
) -> ModelSpec:
    """Converts a checkpoint of torchvision's RetinaNet into a model file, and logs each value that it assumes.

    Args:
        weights: A `.pth` or `.safetensors` file, `torchvision:v1` or `torchvision:v2`.
        out: The model file to write.
        classes: A text file with one name for each class output.
        norm_eps: The epsilon of the backbone's BatchNorm: by default 0 for a v1 COCO model, and otherwise 1e-5.
        coco: Whether the outputs are COCO's category ids. By default they are if there are 91.
        anchor_sizes: The anchor sizes in pixels: those of P3, which double at each level, or those of P3 to P7.
        anchor_ratios: The anchors' heights over their widths.
        min_size: torchvision's `min_size`, to which the short side is resized.
        max_size: torchvision's `max_size`, which limits the long side.
        image_mean: torchvision's `image_mean`, for RGB from 0 to 1.
        image_std: torchvision's `image_std`.
        nms_iou: torchvision's `nms_thresh`.
        overwrite: Whether the user's file at `out` may be replaced.
    """
    source = os.fspath(weights)
    output_path = Path(out)
    if os.path.realpath(source) == os.path.realpath(output_path):
        raise InputError(f"{out}: --out is the checkpoint itself. Choose another file.")
    class_names = None if classes is None else [normalize_class_name(line) for line in read_lines(Path(classes))]
    settings = ImportSettings(
        class_names, coco, norm_eps, anchor_sizes, anchor_ratios, min_size, max_size, image_mean, image_std, nms_iou
    )
    with open_output_file(output_path, "import", overwrite=overwrite) as writer:
        if source.startswith(RELEASE_PREFIX):
            checkpoint = download_torchvision_checkpoint(source)
        else:
            checkpoint = read_checkpoint(Path(source))
        model = convert_torchvision_checkpoint(checkpoint, source, settings)
        writer.write_bytes(output_path.name, encode_model(model))
    assumptions = list_assumptions(model.spec, settings)
    if assumptions:
        log_info(f"A checkpoint does not record these values, so they are assumed:{format_list(assumptions)}")
    return model.spec
