"""A model with its normalization and postprocessing as one ONNX graph."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from retina.inference.backends.optional import import_optional
from retina.model.head import HeadOutputs
from retina.model.metadata import (
    CANDIDATE_SCORES_NAME,
    EXPORT_KEY,
    ExportSettings,
    dump_export_settings,
    serialize_spec,
)
from retina.model.optimization.apply import optimize_for_export
from retina.model.postprocess import Postprocessor, clip_boxes, convert_softmax_logits
from retina.model.retinanet import RetinaNet
from retina.ops.anchors import build_anchor_grid
from retina.runtime.console import suppress_library_logs

_OPSET_VERSION = 18
_EXAMPLE_INPUT_SHAPE = (2, 500, 700, 3)  # no dimension, even of P7, is 1, on which the exporter would specialize


class EndToEndModel(nn.Module):
    """Maps resized (N, H, W, 3) RGB images from 0 to 255 to the outputs of an exported file.

    Args:
        model: On the CPU.
        has_nms: Whether the outputs are padded boxes, scores and labels, and then the candidates' scores. Otherwise
            they are every anchor's box and scores.
        dtype: Of the network. Normalization and postprocessing are in float32.
    """

    def __init__(self, model: RetinaNet, has_nms: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = optimize_for_export(model)
        for module in self.model.children():
            module.to(dtype)
        self.postprocessor = Postprocessor(model.spec.decoding, model.box_coder)
        self.has_nms = has_nms
        self.dtype = dtype

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        spec = self.model.spec
        inputs = self.model.normalize_and_pad(images)
        anchors = build_anchor_grid(spec.anchors, spec.architecture.levels, (inputs.shape[2], inputs.shape[3]))
        image_sizes = torch.stack([torch.scalar_tensor(side) for side in images.shape[1:3]])[None]
        outputs = HeadOutputs(*(output.float() for output in self.model(inputs.to(self.dtype))))
        if not self.has_nms:
            logits = convert_softmax_logits(outputs.class_logits) if spec.decoding.softmax else outputs.class_logits
            boxes = self.model.box_coder.decode(outputs.box_regression, anchors.boxes[None])
            return clip_boxes(boxes, image_sizes), logits.sigmoid()
        candidates = self.postprocessor.select_candidates(outputs.class_logits, anchors, None)
        detections = self.postprocessor.merge_candidates(candidates, outputs, anchors, image_sizes, None)
        return detections.boxes, detections.scores, detections.labels, candidates.scores


def write_onnx(model: RetinaNet, path: Path, settings: ExportSettings) -> None:
    """Exports `model`, which is on the CPU, to the ONNX file `path`, with its `ModelSpec` in the metadata.

    Args:
        model: With the limits that the graph is to have.
        path: The file to write.
        settings: The variant of the graph. For int8 it is in fp32, and a later step quantizes it.
    """
    onnxscript = import_optional("onnxscript", "onnx")
    dtype = torch.float16 if settings.precision == "fp16" else torch.float32
    is_dynamic = settings.input_size is None
    input_shape = _EXAMPLE_INPUT_SHAPE if settings.input_size is None else (1, *settings.input_size, 3)
    with suppress_library_logs("torch.onnx"), warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            EndToEndModel(model, settings.has_nms, dtype).eval(),
            (torch.zeros(input_shape),),
            input_names=["images"],
            output_names=["boxes", "scores", "labels", CANDIDATE_SCORES_NAME]
            if settings.has_nms
            else ["boxes", "scores"],
            dynamic_shapes=(dict.fromkeys(range(3), torch.export.Dim.DYNAMIC),) if is_dynamic else None,
            custom_translation_table={torch.ops.retina.batched_nms.default: _translate_batched_nms},
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    graph: Any = program.model.graph
    if settings.has_nms:
        graph.outputs.pop()
    if is_dynamic:
        _name_dimensions(graph, settings.has_nms, onnxscript.ir.Shape)
    for element in (graph, *graph.all_nodes(), *graph.inputs, *graph.outputs, *graph.initializers.values()):
        element.metadata_props.clear()  # the exporter's stack traces contain local paths
    program.model.metadata_props.update(serialize_spec(model.spec) | {EXPORT_KEY: dump_export_settings(settings)})
    program.save(path, external_data=False)


def _name_dimensions(graph: Any, has_nms: bool, shape_class: type) -> None:
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # a formula in the exporter's symbols; runtimes infer shapes themselves
    graph.inputs[0].shape = shape_class(["batch", "height", "width", 3])
    for output in graph.outputs:
        leading_names = ["batch"] if has_nms else ["batch", "anchors"]
        output.shape = shape_class([*leading_names, *output.shape[len(leading_names) :]])


def _translate_batched_nms(
    boxes: Any, scores: Any, labels: Any, num_classes: int, iou_threshold: float, max_detections: int
) -> Any:
    """`retina.ops.nms.batched_nms` in ONNX operators, whose NMS takes (N, classes, K) scores."""
    op = import_optional("onnxscript", "onnx").opset18
    class_axis = op.Constant(value_ints=[1])
    class_indices = op.Unsqueeze(op.Constant(value_ints=list(range(num_classes))), class_axis)
    is_in_class = op.Equal(op.Unsqueeze(labels, class_axis), class_indices)
    class_scores = op.Mul(op.Unsqueeze(scores, class_axis), op.CastLike(is_in_class, scores))
    kept_indices = op.NonMaxSuppression(
        boxes,
        class_scores,
        op.Constant(value_ints=[max_detections]),
        op.Constant(value_floats=[iou_threshold]),
        op.Constant(value_floats=[0.0]),
    )
    zeros = op.ConstantOfShape(op.Shape(class_scores))
    kept_scores = op.ScatterND(zeros, kept_indices, op.GatherND(class_scores, kept_indices))
    return op.ReduceMax(kept_scores, class_axis, keepdims=0)
