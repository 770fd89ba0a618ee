"""The detections of one image."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from retina.runtime.errors import InputError, format_list, suggest_closest_match
from retina.structures.image_sizes import ImageSize

if TYPE_CHECKING:
    import supervision
    from PIL import Image

ImageLoader = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Detections:
    """One image's detections, in descending order of score.

    `len` counts them. An index, a slice, a boolean mask or a list of indices selects some, as a new `Detections`.
    """

    boxes: np.ndarray  # (N, 4) float32: x1, y1, x2, y2 in pixels of the original image
    scores: np.ndarray  # (N,) float32
    labels: np.ndarray  # (N,) int64: indices into `classes`
    truncated: bool = False  # whether a limit was reached, so that detections above the threshold may be missing
    classes: tuple[str, ...] = field(default=(), repr=False)  # all classes of the model
    source: str | int | None = None  # the file's path or the camera's index; None for an image in memory
    frame_index: int | None = None  # in a video, an animation, a camera's stream or an iterable of images in memory
    seconds: float | None = None  # from the start of a video, an animation or a camera's stream
    image_size: ImageSize | None = None  # the height and width of the original image
    image_loader: ImageLoader | None = field(default=None, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Detections":
        if isinstance(index, bool):  # the result of comparing the list `class_names` with a name
            raise InputError("a mask must have one value for each box. To select by name, use `select_classes`.")
        rows: Any = [index] if isinstance(index, int | np.integer) else index
        return replace(self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows])

    @property
    def class_names(self) -> list[str]:
        """The class name of each box."""
        return [self.classes[label] for label in self.labels.tolist()]

    @property
    def image(self) -> np.ndarray:
        """The original image, as (height, width, 3) uint8 RGB. A file is decoded again if necessary."""
        if self.image_loader is None:
            raise InputError("these detections have no image.")
        return self.image_loader()

    def count_by_class(self) -> dict[str, int]:
        """Returns the number of boxes of every class of the model, by name."""
        return dict(zip(self.classes, np.bincount(self.labels, minlength=len(self.classes)).tolist(), strict=True))

    def select_classes(self, *names: str) -> "Detections":
        """Returns the detections of the classes with these names."""
        return self[np.isin(self.labels, [get_label(name, self.classes) for name in names])]

    def sort_by_score(self) -> "Detections":
        """Returns the detections in descending order of score."""
        return self[np.argsort(-self.scores, kind="stable")]

    def without_image(self) -> "Detections":
        """Returns the detections without their reference to the image, for keeping those of many frames."""
        return replace(self, image_loader=None)

    def draw_boxes(self, captions: bool = True, side: int | None = None) -> "Image.Image":
        """Returns a copy of the image with the boxes drawn on it.

        Args:
            captions: Whether to write the class name and the score beside each box where that hides no small object.
            side: The long side of the result in pixels; by default that of the image.
        """
        from retina.visualization.boxes import draw_boxes  # the backends need no Pillow

        image = self.image
        side = side or max(image.shape[:2])
        return draw_boxes(image, self.boxes, self.labels, self.classes, self.scores, side=side, captions=captions)

    def crop_boxes(self) -> "list[Image.Image]":
        """Returns the content of each box at the original resolution, rounded outward to whole pixels."""
        from PIL import Image

        image = self.image
        height, width = image.shape[:2]
        starts = np.floor(self.boxes[:, :2]).clip(0, (width - 1, height - 1)).astype(int)
        ends = np.maximum(np.ceil(self.boxes[:, 2:]).astype(int), starts + 1)
        corners = np.hstack([starts, ends]).tolist()
        return [Image.fromarray(image[top:bottom, left:right]) for left, top, right, bottom in corners]

    def to_records(self) -> list[dict[str, Any]]:
        """Returns a dict of plain values for each box, for JSON or `pandas.DataFrame`.

        Its keys are `source`, `frame_index`, `class_name`, `label`, `score`, `xmin`, `ymin`, `xmax` and `ymax`.
        """
        columns = self.class_names, self.labels.tolist(), self.scores.tolist(), self.boxes.tolist()
        return [
            {
                "source": self.source,
                "frame_index": self.frame_index,
                "class_name": class_name,
                "label": label,
                "score": score,
                **dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)),
            }
            for class_name, label, score, box in zip(*columns, strict=True)
        ]

    def to_supervision(self) -> "supervision.Detections":
        """Returns the detections for the trackers, zones and annotators of the `supervision` package."""
        try:
            import supervision
        except ImportError as error:
            raise InputError(f"{error.name} is not installed. Run: pip install supervision") from None
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={"class_name": np.array(self.class_names, str)},
        )

    def _repr_jpeg_(self) -> bytes | None:
        """A notebook displays this, or the text if it is None."""
        from retina.visualization.boxes import JPEG_QUALITY, choose_screen_side

        if self.image_loader is None or self.image_size is None:
            return None
        buffer = io.BytesIO()
        self.draw_boxes(side=choose_screen_side(self.image_size)).save(buffer, "JPEG", quality=JPEG_QUALITY)
        return buffer.getvalue()

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        """Joins one or more `parts` of one image in their order, without sorting by score."""
        return replace(
            parts[0],
            boxes=np.concatenate([part.boxes for part in parts]),
            scores=np.concatenate([part.scores for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            truncated=any(part.truncated for part in parts),
        )


def get_label(name: str, class_names: Sequence[str]) -> int:
    """Returns the index of `name`, or raises an `InputError` that lists `class_names`."""
    if name not in class_names:
        suggestion = suggest_closest_match(str(name), class_names)
        raise InputError(f"the model has no class named {name!r}.{suggestion} It has:{format_list(class_names)}")
    return class_names.index(name)


def to_coco_columns(detections: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Returns (N, 4) xywh boxes and (N,) scores, rounded as in output files, so that both give the same metrics."""
    boxes = detections.boxes.astype(np.float64).round(3)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes.round(3), detections.scores.astype(np.float64).round(7)
