"""Post-training quantization of an ONNX file to int8, as QuantizeLinear and DequantizeLinear pairs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from retina.exporting.calibration import QuantizationScope
from retina.inference.backends.onnxruntime import OnnxRuntimeSession
from retina.inference.backends.optional import import_optional
from retina.runtime.console import suppress_library_logs

_QUANTIZER_OPTIONS = {
    "CalibMovingAverage": True,  # a range is the mean of the images' extremes, so that one outlier doesn't set it
    # TensorRT accepts only symmetric int8, and no quantized bias.
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "QuantizeBias": False,
}


class _CalibrationReader:
    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._feeds = ({"images": image.astype(np.float32)} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def write_int8_onnx(onnx_path: Path, output_path: Path, images: Sequence[np.ndarray], scope: QuantizationScope) -> None:
    """Quantizes the convolutions. The stem, output layers, norms, transformer and postprocessing stay in fp32.

    Args:
        onnx_path: The file that `write_onnx` wrote.
        output_path: The `.onnx` file to write.
        images: Resized (1, H, W, 3) calibration images.
        scope: The convolutions to quantize.
    """
    onnx = import_optional("onnx", "onnx")
    model = onnx.load(onnx_path)
    quantization = import_optional("onnxruntime.quantization", "onnx")
    with suppress_library_logs(""):  # the quantizer logs advice to the root logger
        quantization.quantize_static(
            onnx_path,
            output_path,
            _CalibrationReader(images),
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
            nodes_to_quantize=_list_quantized_nodes(model.graph, scope),
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, the sums saturate on x86 CPUs without VNNI
            extra_options=_QUANTIZER_OPTIONS,
        )
    quantized_model = onnx.load(output_path)
    _correct_biases(quantized_model.graph, model, images)
    onnx.save(quantized_model, output_path)


def _correct_biases(quantized_graph: Any, model: Any, images: Sequence[np.ndarray]) -> None:
    """Cancels the shift that rounding its weights causes in each convolution's mean output (Nagel et al., 2019)."""
    numpy_helper = import_optional("onnx", "onnx").numpy_helper
    input_means = _measure_input_means(model, images)
    float_tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    float_nodes = {node.name: node for node in model.graph.node}
    tensors = {tensor.name: tensor for tensor in quantized_graph.initializer}
    dequantizers = {node.output[0]: node for node in quantized_graph.node if node.op_type == "DequantizeLinear"}
    for node in quantized_graph.node:
        if node.op_type != "Conv" or node.input[1] not in dequantizers or node.input[-1] not in tensors:
            continue
        weight_name, bias_name = float_nodes[node.name].input[1:]
        weight, bias = (numpy_helper.to_array(float_tensors[name]) for name in (weight_name, bias_name))
        integers, scales = (numpy_helper.to_array(tensors[name]) for name in dequantizers[node.input[1]].input[:2])
        errors = (integers * scales.reshape(-1, 1, 1, 1) - weight).sum((2, 3))
        means_by_group = input_means[weight_name].reshape(-1, 1, weight.shape[1])
        shifts = (errors.reshape(len(means_by_group), -1, weight.shape[1]) * means_by_group).sum(2).flatten()
        # Layers with equal biases may share one tensor, so each gets its own.
        node.input[2] = f"{node.name}_corrected_bias"
        quantized_graph.initializer.append(numpy_helper.from_array((bias - shifts).astype(np.float32), node.input[2]))
    used_names = {name for node in quantized_graph.node for name in node.input}
    for name in tensors.keys() - used_names:
        quantized_graph.initializer.remove(tensors[name])


def _measure_input_means(model: Any, images: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """The mean of each input channel of each convolution, by the name of its weight. It changes `model`'s outputs."""
    onnx = import_optional("onnx", "onnx")
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    del model.graph.output[:]
    for node in convolutions:
        model.graph.node.append(onnx.helper.make_node("GlobalAveragePool", node.input[:1], [f"{node.name}_mean"]))
        model.graph.output.add().name = f"{node.name}_mean"
    session = OnnxRuntimeSession(model.SerializeToString(), "cpu")
    means_by_weight = defaultdict(list)
    for image in images:
        for node, means in zip(convolutions, session.run(image.astype(np.float32)), strict=False):
            means_by_weight[node.input[1]].append(means.flatten())
    return {name: np.mean(means, 0) for name, means in means_by_weight.items()}


def _list_quantized_nodes(graph: Any, scope: QuantizationScope) -> list[str]:
    """The names of the hidden convolutions, and of the additions, ReLUs and pooling that follow them directly."""
    convolution_sources = _find_sources(graph, "Conv")
    transformer_sources = _find_sources(graph, "MatMul")
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    stem_names = {node.name for node in convolutions[: scope.float_stem_depth]}
    use_counts = Counter(node.input[1] for node in convolutions)
    quantized_values: set[str] = set()
    names = []
    for node in graph.node:
        if node.op_type == "Conv":
            is_in_head = use_counts[node.input[1]] > 1  # the levels share a head's weights
            is_hidden = node.output[0] in convolution_sources and node.output[0] not in transformer_sources
            is_quantized = is_hidden and node.name not in stem_names and (scope.includes_heads or not is_in_head)
        else:
            is_quantized = node.op_type in ("Add", "Relu", "MaxPool") and not quantized_values.isdisjoint(node.input)
        if is_quantized:
            names.append(node.name)
            quantized_values.update(node.output)
    return names


def _find_sources(graph: Any, operator: str) -> set[str]:
    """The names of the values whose content reaches a node of type `operator`."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == operator or (node.op_type != "Shape" and not names.isdisjoint(node.output)):
            names.update(node.input)
    return names
