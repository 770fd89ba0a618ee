"""LabelMe JSON: one file per image. Shapes become their enclosing boxes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated

import msgspec

from retina.data.annotations.context import ReadContext
from retina.data.annotations.formats.builder import (
    MAX_COORDINATE,
    AnnotationSet,
    DatasetBuilder,
    compute_enclosing_box,
    convert_center_box,
)
from retina.data.annotations.formats.sidecar import build_sidecar_set

_Coordinate = Annotated[float, msgspec.Meta(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _Shape(msgspec.Struct):
    label: Annotated[str, msgspec.Meta(pattern=r"\S")]
    points: Annotated[list[tuple[_Coordinate, _Coordinate]], msgspec.Meta(min_length=1)]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None  # written by X-AnyLabeling


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_height: _Coordinate | None = None
    image_width: _Coordinate | None = None


def read_labelme_files(paths: Sequence[str], context: ReadContext) -> Iterator[AnnotationSet]:
    builder = DatasetBuilder(context.source, "LabelMe")
    for path in paths:
        document = context.read_json_document(path, _Document, "LabelMe")
        if document is None:
            continue
        size = document.image_height or 0, document.image_width or 0
        image_index = builder.add_image(document.image_path or "", path, "", *size)
        instances: dict[tuple[str, object], list[_Shape]] = defaultdict(list)
        for shape in document.shapes:
            if shape.shape_type in _SHAPES_WITHOUT_AREA:
                builder.report_shape_without_area(image_index, shape.shape_type)
            else:
                # The polygons of an occluded object have the same label and group_id.
                is_part = shape.group_id is not None and shape.shape_type != "rectangle"
                instances[shape.label, shape.group_id if is_part else object()].append(shape)
        for (label, _), shapes in instances.items():
            corners = compute_enclosing_box(list(chain.from_iterable(map(_list_coordinates, shapes))))
            builder.add_box(image_index, label, corners, bool(shapes[0].difficult))
    if builder.file_names:
        yield build_sidecar_set(builder, context)


def _list_coordinates(shape: _Shape) -> Sequence[float]:
    if shape.shape_type == "circle":  # the center, and a point on the circle
        radius = math.dist(shape.points[0], shape.points[-1])
        return convert_center_box(*shape.points[0], radius, radius)
    return list(chain.from_iterable(shape.points))
