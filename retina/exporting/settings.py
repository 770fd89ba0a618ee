"""From the options of `retina export` to the settings and the `ModelSpec` of the file."""

import re
from dataclasses import replace

from retina.config.schema import MAX_INPUT_SIZE, MIN_INPUT_SIZE
from retina.model.metadata import ExportSettings
from retina.runtime.console import log_warning
from retina.runtime.errors import InputError
from retina.structures.image_sizes import ImageSize
from retina.structures.model_spec import ModelSpec, TtaView

MAX_TOP_K = 3800  # TensorRT refuses a TopK above 3,840

Shape = str | tuple[int, int]  # "WxH", or the width and the height


def resolve_export_settings(shape: Shape | None, nms: bool, fp16: bool, int8: bool) -> ExportSettings:
    """Validates the arguments of `export` with these names."""
    if fp16 and int8:
        raise InputError("--fp16 and --int8 exclude each other. Choose one.")
    input_size = None if shape is None else _parse_shape(shape)
    return ExportSettings(input_size, nms, "int8" if int8 else "fp16" if fp16 else "fp32")


def adapt_spec(spec: ModelSpec, settings: ExportSettings) -> ModelSpec:
    """Returns `spec` with the input size and the limits that a file with `settings` can have."""
    decoding = spec.decoding
    resize = spec.preprocessing.resize
    if settings.has_nms and max(decoding.candidates_per_level, decoding.max_detections) > MAX_TOP_K:
        log_warning(
            f"the graph keeps at most {MAX_TOP_K} candidates of each level and as many detections, since TensorRT "
            "accepts little more. A file exported with --no-nms has no such limit."
        )
        decoding = replace(
            decoding,
            candidates_per_level=min(decoding.candidates_per_level, MAX_TOP_K),
            max_detections=min(decoding.max_detections, MAX_TOP_K),
        )
    if settings.input_size is not None:
        if resize.tile:  # the objects keep their scale
            size = min(settings.input_size)
            resize = replace(resize, size=size, tile=round(resize.tile * size / resize.size))
        else:
            resize = replace(resize, size=max(settings.input_size), short_side=None)
        views = tuple(view for view in decoding.views if view.scale <= 1) or (TtaView(),)
        if views != decoding.views:
            log_warning("--shape leaves out the test-time augmentations that enlarge the image.")
            decoding = replace(decoding, views=views)
    return replace(spec, decoding=decoding, preprocessing=replace(spec.preprocessing, resize=resize))


def _parse_shape(shape: Shape) -> ImageSize:
    text = "x".join(map(str, shape)) if isinstance(shape, tuple | list) else str(shape)
    match = re.fullmatch(r"([0-9]{1,5})[xX×]([0-9]{1,5})", text)
    if match is None or not all(MIN_INPUT_SIZE <= int(side) <= MAX_INPUT_SIZE for side in match.groups()):
        raise InputError(
            f"--shape must be WIDTHxHEIGHT, such as 640x480, with sides from {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE}, "
            f"not {shape!r}."
        )
    return int(match[2]), int(match[1])
