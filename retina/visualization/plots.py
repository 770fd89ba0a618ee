"""Plots of dataset statistics."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from retina.visualization.boxes import get_class_color
from retina.visualization.fonts import find_font_file, get_legible_text

_MAX_BARS = 60
_MAX_COLORS = 10
_MAX_POINTS = 20_000


def plot_class_counts(class_names: Sequence[str], box_counts: np.ndarray) -> bytes:
    """Returns a bar chart as PNG data.

    Args:
        class_names: The name of each label.
        box_counts: (classes,) the number of boxes with each label.
    """
    labels = np.argsort(-box_counts, kind="stable")
    title = "Boxes per class"
    if len(labels) > _MAX_BARS:
        title += f" (the {_MAX_BARS // 2} most and least frequent of {len(labels)})"
        labels = np.concatenate([labels[: _MAX_BARS // 2], labels[-_MAX_BARS // 2 :]])
    figure = Figure((8, 1.2 + 0.28 * len(labels)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(labels)), box_counts[labels], color=[_get_plot_color(label) for label in labels])
    axes.bar_label(bars, padding=3)
    axes.set_yticks(range(len(labels)))
    _style_class_names(axes.set_yticklabels([get_legible_text(class_names[label], label)[:40] for label in labels]))
    axes.set(title=title, ylim=(len(labels) - 0.4, -0.6), xlim=(0, 1.12 * max(box_counts.max(), 1)))
    return _encode_png(figure)


def plot_box_sizes(box_sizes: np.ndarray, labels: np.ndarray, class_names: Sequence[str], input_size: int) -> bytes:
    """Returns a scatter plot as PNG data.

    Args:
        box_sizes: (boxes, 2) widths and heights in pixels of the model's input.
        labels: (boxes,) indices into `class_names`.
        class_names: The name of each label.
        input_size: The value of `input.size`, for the title.
    """
    box_counts = np.bincount(labels)
    colored_labels = [label for label in np.argsort(-box_counts, kind="stable")[:_MAX_COLORS] if box_counts[label]]
    stride = math.ceil(len(box_sizes) / _MAX_POINTS)
    widths, heights = box_sizes[::stride].T
    point_labels = labels[::stride]

    figure = Figure((8, 6), layout="constrained")
    axes = figure.subplots()
    is_gray = ~np.isin(point_labels, colored_labels)
    axes.scatter(widths[is_gray], heights[is_gray], s=6, color="0.75")
    handles = []
    for label in colored_labels:
        mask = point_labels == label
        handles.append(axes.scatter(widths[mask], heights[mask], s=8, color=_get_plot_color(label), alpha=0.6))
    legend_names = [get_legible_text(class_names[label], label)[:24] for label in colored_labels]
    legend = figure.legend(handles, legend_names, loc="outside right center", markerscale=2.5)
    _style_class_names(legend.get_texts())
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    limits = 0.8 * box_sizes.min(), 1.25 * box_sizes.max()
    title = f"Box sizes at input size {input_size}"
    axes.set(title=title, xlabel="width (px)", ylabel="height (px)", xlim=limits, ylim=limits)
    axes.grid(alpha=0.3)
    return _encode_png(figure)


def _get_plot_color(label: int) -> tuple[float, ...]:
    return tuple(0.85 * channel / 255 for channel in get_class_color(label))


def _style_class_names(texts: Sequence[Text]) -> None:
    """Disables mathtext, and selects a font that has the glyphs of each name."""
    for text in texts:
        text.set_parse_math(False)
        if not text.get_text().isascii():
            text.set_fontproperties(FontProperties(fname=find_font_file(text.get_text())))


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
