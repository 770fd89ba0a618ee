"""CSV: keras-retinanet's six columns, or any columns under a header."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from retina.data.annotations.context import ReadContext
from retina.data.annotations.dataset import normalize_class_name
from retina.data.annotations.formats.builder import (
    MAX_TEXT_BYTES,
    AnnotationSet,
    DatasetBuilder,
    parse_flag,
    parse_number,
)
from retina.data.media.images import is_image_name
from retina.runtime.errors import InputError
from retina.runtime.files import read_text

# The headings of each column in order of preference, in lower case and without separators.
_HEADINGS = {
    "file": "imagepath filename filepath imagename imagefile imgpath imgname path file image img imageid",
    "class": "classname labelname categoryname label class category name classid categoryid",
    "x1": "xmin x1 left xtl bboxx x",
    "y1": "ymin y1 top ytl bboxy y",
    "x2": "xmax x2 right xbr",
    "y2": "ymax y2 bottom ybr",
    "box width": "bboxwidth boxwidth bboxw w width",
    "box height": "bboxheight boxheight bboxh h height",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "crowd": "iscrowd difficult ignore",
    "score": "score confidence conf",
}
_KERAS_COLUMNS = ("file", "x1", "y1", "x2", "y2", "class")
_MAX_TITLE_ROWS = 30
_TOTALS_LABEL = re.compile(r"(grand |sub-?)?(totals?|sum|summe|gesamt|average|mean)\b[^/\\_\d]*", re.IGNORECASE)
_FORMULA_GUARD = re.compile(r"^'(?='*[=+\-@\t\r])")  # `predict` writes it, so that spreadsheets show such cells as text


class Layout(NamedTuple):
    delimiter: str
    skipped_row_count: int  # the titles and the header
    columns: dict[str, int]
    width: int  # the number of cells in a row, without empty ones after the last column


def read_table_files(paths: Sequence[str], context: ReadContext) -> Iterator[AnnotationSet]:
    for path in map(Path, paths):
        text = read_text(path, MAX_TEXT_BYTES)
        if layout := find_layout(text):
            context.mark_used(path, "CSV annotations")
            builder = _read_table(text, layout, path, context.infer_split(path))
            image_paths = context.resolve_image_names(builder.file_names, path)
            yield builder.build(image_paths, _read_class_ids(path.parent / "classes.csv", builder, context))
        elif not context.is_used(str(path)):
            first_line = text[:200].partition("\n")[0].strip()
            expected = "the header image_path,xmin,ymin,xmax,ymax,label, or those six columns without a header"
            context.mark_skipped(path, f"cannot identify the columns of {first_line!r}; expected {expected}")


def find_layout(text: str) -> Layout | None:
    """Returns the layout of a table of boxes, or None if `text` is not one."""
    first_rows: dict[str, list[list[str]]] = {delimiter: [] for delimiter in ",;\t|" if delimiter in text[:50_000]}
    for delimiter, rows in first_rows.items():
        with suppress(InputError):
            rows.extend(row for _, row in islice(_parse_rows(text[:50_000], delimiter, ""), _MAX_TITLE_ROWS))
        for index, row in enumerate(rows):
            if columns := _match_header(row):
                return Layout(delimiter, index + 1, columns, _list_filled_indices(row)[-1] + 1)
            if len(row) >= 6 and any(map(is_image_name, row[:2])):  # a later header belongs to an appended table
                break
    for delimiter, rows in first_rows.items():
        for index, row in enumerate(rows):
            filled = _list_filled_indices(row)
            starts_with_image = is_image_name(row[filled[0]])
            if starts_with_image and len(filled) < 6 <= len(row):
                filled = list(range(filled[0], filled[0] + 6))
            if len(filled) == 6 and (starts_with_image or _has_only_numeric_coordinates([row[i] for i in filled])):
                columns = dict(zip(_KERAS_COLUMNS, filled, strict=True))
                return Layout(delimiter, _count_title_rows(rows[:index], columns["file"]), columns, filled[-1] + 1)
            if len(filled) > 3:  # too many cells for a title: an unknown header, whose order may be another
                break
    return None


def _count_title_rows(leading_rows: list[list[str]], file_column: int) -> int:
    """A row that names an image is an incomplete annotation, which must be refused rather than skipped as a title."""
    titles = takewhile(lambda row: not any(map(is_image_name, row[: file_column + 1])), leading_rows)
    return len(list(titles))


def _read_table(text: str, layout: Layout, path: Path, split: str) -> DatasetBuilder:
    builder = DatasetBuilder(path, "CSV")
    image_indices: dict[str, int] = {}
    columns = layout.columns
    box_columns = ("x1", "y1", "x2", "y2") if "x2" in columns else ("x1", "y1", "box width", "box height")
    # Where commas are available as decimal marks, 1.256 may be a spreadsheet's way to write 1256.
    unambiguous_point = r"[;\t|][\s\"]*(\d{3,}\.\d|\d+\.(\d\d?|\d{4,})\b(?![.,]))"
    has_ambiguous_points = layout.delimiter != "," and not re.search(unambiguous_point, text)
    first_rows = islice(_parse_rows(text, layout.delimiter, str(path)), 2 * _MAX_TITLE_ROWS)
    has_suffixes = any(is_image_name(cell) for _, row in first_rows for cell in row)
    for location, row in islice(_parse_rows(text, layout.delimiter, str(path)), layout.skipped_row_count, None):
        cells = {name: row[index] if index < len(row) else "" for name, index in columns.items()}
        box_cells = [cells[name] for name in box_columns]
        is_image_row = is_image_name(cells["file"]) or (not has_suffixes and cells["file"] and not any(box_cells))
        if not is_image_row and _is_comment_row(row, cells["file"], box_cells):
            continue
        if len(row) < layout.width or any(row[layout.width :]):
            raise InputError(f"{location}: the row has {len(row)} cells, but the table has {layout.width} columns.")
        file_name = _FORMULA_GUARD.sub("", cells["file"])
        if not file_name:
            raise InputError(f"{location}: the row names no image. Fill in that cell, or remove the row.")
        if file_name not in image_indices:
            size = [parse_number(cells.get(side) or "0", location, side) for side in ("height", "width")]
            image_indices[file_name] = builder.add_image(file_name, path, split, *size)
        if not any(box_cells):
            continue
        for cell in box_cells:
            if has_ambiguous_points and re.fullmatch(r"[1-9]\d?\.\d{3}", cell):
                raise InputError(f"{location}: the point in {cell!r} may mark decimals or thousands. Remove it.")
        x1, y1, x2, y2 = (parse_number(cells[name], location, name) for name in box_columns)
        if not any((x1, y1, x2, y2)):  # DeepForest's marker for a background image
            continue
        if not cells["class"]:
            raise InputError(f"{location}: the box has no class. Fill in that cell.")
        corners = (x1, y1, x2, y2) if "x2" in columns else (x1, y1, x1 + x2, y1 + y2)
        class_name = _FORMULA_GUARD.sub("", cells["class"])
        builder.add_box(image_indices[file_name], class_name, corners, parse_flag(cells.get("crowd")))
        builder.has_scores |= bool(cells.get("score"))
    return builder


def _is_comment_row(row: list[str], file_cell: str, box_cells: list[str]) -> bool:
    """Whether a row that names no image file is a note, a row of units or totals, or a repeated header."""
    if _TOTALS_LABEL.fullmatch(file_cell or row[_list_filled_indices(row)[0]]):
        return True
    return not any(re.match(r"[-+.]?\d", cell) for cell in box_cells)


def _parse_rows(text: str, delimiter: str, source: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the location and the stripped cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for row in reader:
            has_line_breaks = reader.line_num > line_number
            if has_line_breaks and any(cell.partition("\n")[2].count(delimiter) >= 5 for cell in row):
                raise csv.Error("an unclosed quote takes in the following rows")
            if any(cells := [cell.strip() for cell in row]):
                yield f"{source}, line {line_number}", cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line_number}: not valid CSV ({error}). Check its quotes.") from None


def _list_filled_indices(row: list[str]) -> list[int]:
    return [index for index, cell in enumerate(row) if cell]


def _has_only_numeric_coordinates(cells: list[str]) -> bool:
    """Rows of numbers alone, such as a training log's, are not boxes."""
    is_number = [bool(re.fullmatch(r"-?[\d.,]+(e-?\d+)?", cell)) for cell in cells]
    return all(is_number[1:5]) and not all(is_number)


def _match_header(row: list[str]) -> dict[str, int] | None:
    headings = [re.sub(r"[(\[].*|[\W_]", "", cell.lower()) for cell in row]
    has_corners = any(heading in headings for heading in _HEADINGS["x2"].split())
    columns: dict[str, int] = {}
    for name, known_headings in _HEADINGS.items():
        indices = [headings.index(heading) for heading in known_headings.split() if heading in headings]
        indices = [index for index in indices if index not in columns.values()]
        if indices and not (has_corners and name.startswith("box")):
            columns[name] = indices[0]
    required = {"file", "class", "x1", "y1"} | ({"x2", "y2"} if has_corners else {"box width", "box height"})
    return columns if required <= columns.keys() else None


def _read_class_ids(path: Path, builder: DatasetBuilder, context: ReadContext) -> dict[str, int] | None:
    """Returns keras-retinanet's `name,id` rows, if the file exists and has all of the builder's classes."""
    rows = [row for _, row in _parse_rows(read_text(path, MAX_TEXT_BYTES), ",", str(path))] if path.is_file() else []
    rows = [row for row in rows if len(row) == 2 and re.fullmatch("[0-9]{1,9}", row[1])]
    class_ids = {normalize_class_name(name): int(class_id) for name, class_id in rows}
    names = builder.labels_by_name.keys()
    if not names or not names <= class_ids.keys() or len(set(class_ids.values())) < len(class_ids):
        return None
    context.mark_used(path, "class names")
    return class_ids
