"""Pascal VOC and LabelMe XML: one file per image. Corners are taken as written, with no shift by one pixel."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from retina.data.annotations.context import ReadContext
from retina.data.annotations.formats.builder import (
    AnnotationSet,
    Corners,
    DatasetBuilder,
    compute_enclosing_box,
    parse_flag,
    parse_number,
    read_xml,
    rotate_box,
)
from retina.data.annotations.formats.sidecar import build_sidecar_set
from retina.runtime.errors import InputError


def read_voc_files(paths: Sequence[str], context: ReadContext) -> Iterator[AnnotationSet]:
    builder = DatasetBuilder(context.source, "VOC")
    for path in paths:
        root = read_xml(Path(path))
        if root.tag != "annotation":
            continue
        context.mark_used(path, "VOC annotations")
        size = [parse_number(root.findtext(f"size/{side}") or "0", path, side) for side in ("height", "width")]
        image_index = builder.add_image((root.findtext("filename") or "").strip(), path, "", *size)
        for number, element in enumerate(root.findall("object"), 1):
            if not parse_flag(element.findtext("deleted")):
                corners = _compute_corners(element, f"{path}, object {number}")
                builder.add_box(
                    image_index, element.findtext("name", ""), corners, parse_flag(element.findtext("difficult"))
                )
    if builder.file_names:
        yield build_sidecar_set(builder, context)


def _compute_corners(element: Element, location: str) -> Corners:
    box = element.find("bndbox")
    coordinates = [child for child in element.iterfind("polygon//*") if child.tag[:1] in ("x", "y")]
    if not element.findtext("name", "").strip() or (box is None and len(coordinates) < 2):
        raise InputError(f"{location}: needs a <name> and a <bndbox>. Add them, or remove the object.")
    if box is None:
        return compute_enclosing_box([parse_number(child.text, location, child.tag) for child in coordinates])
    corners = [parse_number(box.findtext(tag), location, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
    degrees = element.findtext("attributes/attribute[name='rotation']/value")  # written by CVAT
    return rotate_box(corners, parse_number(degrees or "0", location, "rotation"))
