"""CVAT's XML for images and for video, from a job, a task or a project. Shapes become their enclosing boxes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from retina.data.annotations.context import ReadContext
from retina.data.annotations.dataset import normalize_class_name
from retina.data.annotations.formats.builder import (
    AnnotationSet,
    Corners,
    DatasetBuilder,
    compute_enclosing_box,
    convert_center_box,
    parse_flag,
    parse_number,
    read_xml,
    rotate_box,
)
from retina.data.annotations.image_index import infer_split_name
from retina.runtime.errors import InputError

MAX_VIDEO_FRAMES = 2_000_000


def read_cvat_files(paths: Sequence[str], context: ReadContext) -> Iterator[AnnotationSet]:
    for path in map(Path, paths):
        root = read_xml(path)
        if images := root.findall("image") or _convert_tracks_to_images(root, path):
            context.mark_used(path, "CVAT annotations")
            yield _build_annotation_set(root, images, path, context)


def _build_annotation_set(root: Element, images: list[Element], path: Path, context: ReadContext) -> AnnotationSet:
    # A project's images are in one directory per subset.
    names = ["/".join(filter(None, (image.get("subset"), image.get("name")))) for image in images]
    paths = context.resolve_image_names(names, path)
    is_partly_extracted = root.find("image") is None and any(paths)
    file_split = context.infer_split(path)
    builder = DatasetBuilder(path, "CVAT")
    kept_paths = []
    for image, name, image_path in zip(images, names, paths, strict=True):
        if is_partly_extracted and not image_path and not len(image):
            continue  # CVAT's metadata still counts the frames that were deleted
        location = f"{path}, image {name!r}"
        size = [parse_number(image.get(side) or "0", location, side) for side in ("height", "width")]
        split = infer_split_name(image.get("subset", "")) or file_split
        image_index = builder.add_image(image.get("name", "") if image_path else name, path, split, *size)
        kept_paths.append(image_path)
        for shape in image:
            if corners := _compute_corners(shape, location):
                if not shape.get("label", "").strip():
                    raise InputError(f"{location}: a <{shape.tag}> has no label. Add one.")
                flags = [flag.text for flag in shape if flag.get("name") in ("difficult", "iscrowd", "is_crowd")]
                builder.add_box(image_index, shape.attrib["label"], corners, any(map(parse_flag, flags)))
            elif shape.tag != "tag":
                builder.report_shape_without_area(image_index, shape.tag)
    class_names = dict.fromkeys(
        normalize_class_name(name.text or "") for name in root.iterfind("meta//labels/label/name")
    )
    return builder.build(kept_paths, {name: class_id for class_id, name in enumerate(class_names, 1)})


def _convert_tracks_to_images(root: Element, path: Path) -> list[Element]:
    """Returns an <image> for every frame of each video. A project numbers frames consecutively within a subset."""
    images: dict[tuple[str, int], Element] = {}
    sizes: dict[str | None, dict[str, str]] = {}

    def get_image(subset: str, frame: int, task_id: str | None) -> Element:
        attributes = sizes.get(task_id) or _read_frame_size(root, "meta")
        image = Element("image", attributes, name=f"frame_{frame:06}.PNG", subset=subset)
        return images.setdefault((subset, frame), image)

    is_project = root.find("meta/project") is not None
    frame_offsets: dict[str, int] = defaultdict(int)
    task_subsets = {}
    for task in [*root.iterfind("meta//task"), *root.iterfind("meta/job")]:
        task_id = task.findtext("id") if is_project else None
        subset = task_subsets[task_id] = (task.findtext("subset") or "default") if is_project else ""
        sizes[task_id] = _read_frame_size(task if is_project else root, ".")
        step_match = re.search(r"step\s*=\s*([1-9]\d{0,8})", task.findtext("frame_filter") or "")
        step = int(step_match[1]) if step_match else 1
        start, stop, frame_count = (
            int(parse_number(task.findtext(tag) or default, str(path), tag))
            for tag, default in (("start_frame", "0"), ("stop_frame", "-1"), ("size", "0"))
        )
        frame_count = frame_count or len(range(start, stop + 1, step))
        if len(images) + frame_count > MAX_VIDEO_FRAMES:
            raise InputError(f"{path}: has more than the limit of {MAX_VIDEO_FRAMES:,} video frames.")
        for index in range(frame_count):
            get_image(subset, frame_offsets[subset] + start + index * step, task_id)
        frame_offsets[subset] += start + frame_count * step

    for track in root.iterfind("track"):
        task_id = track.get("task_id") if is_project else None
        subset = task_subsets.get(task_id, track.get("subset", ""))
        for shape in track:
            if shape.get("outside") != "1" and "frame" in shape.attrib:
                image = get_image(subset, int(parse_number(shape.get("frame"), str(path), "frame")), task_id)
                if image.attrib.setdefault("task_id", task_id or "") != (task_id or ""):
                    raise InputError(f"{path}: two tasks have {image.get('name')}. Export each task separately.")
                shape.set("label", track.get("label", ""))
                image.append(shape)
    return [images[key] for key in sorted(images)]


def _read_frame_size(element: Element, scope: str) -> dict[str, str]:
    return {side: element.findtext(f"{scope}//original_size/{side}") or "0" for side in ("width", "height")}


def _compute_corners(shape: Element, location: str) -> Corners | None:
    """Returns None for a shape without an area."""

    def read_numbers(*names: str) -> list[float]:
        return [parse_number(shape.get(name), location, name) for name in names]

    degrees = parse_number(shape.get("rotation", "0"), location, "rotation")
    match shape.tag:
        case "box":
            return rotate_box(read_numbers("xtl", "ytl", "xbr", "ybr"), degrees)
        case "ellipse":
            x, y, rx, ry = read_numbers("cx", "cy", "rx", "ry")
            cos = math.cos(math.radians(degrees))
            sin = math.sin(math.radians(degrees))
            return convert_center_box(x, y, math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos))
        case "mask":
            left, top, width, height = read_numbers("left", "top", "width", "height")
            return left, top, left + width, top + height
        case "polygon":
            points = [point.partition(",")[::2] for point in shape.get("points", "").split(";")]
            return compute_enclosing_box(
                [parse_number(text, location, "a point") for point in points for text in point]
            )
    return None
