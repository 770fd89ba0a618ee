"""Converts an ONNX file to an OpenVINO model, in fp32, fp16 or int8."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from retina.exporting.calibration import QuantizationScope
from retina.inference.backends.optional import import_optional
from retina.runtime.console import suppress_library_logs

_NORMALIZATION_OPERATORS = ("Multiply", "Subtract", "Divide", "MVN", "GroupNormalization")
_KEEP_PRECISION_ATTRIBUTE = {"name": "DisablePrecisionConversion", "version": "0", "value": "dynamic:f16"}


def write_openvino(onnx_path: Path, output_path: Path, fp16: bool = False) -> None:
    """Writes the `.xml` file `output_path` and its `.bin` file. `fp16` says that the ONNX file's network is in fp16."""
    model = import_optional("openvino", "openvino").Core().read_model(onnx_path)
    _save_model(model, output_path, _list_network_nodes(model) if fp16 else set())


def write_int8_openvino(
    onnx_path: Path, output_path: Path, images: Sequence[np.ndarray], scope: QuantizationScope
) -> None:
    """Like `write_openvino`, but quantized. The stem, a transformer and postprocessing stay in fp32.

    Args:
        onnx_path: The file that `write_onnx` wrote.
        output_path: The `.xml` file to write.
        images: Resized (1, H, W, 3) calibration images.
        scope: The convolutions to quantize.
    """
    openvino = import_optional("openvino", "openvino")
    nncf = import_optional("nncf", "openvino")
    model = openvino.Core().read_model(onnx_path)
    ignored_names = _list_unquantized_nodes(model, scope) + _list_transformer_nodes(model)
    # NNCF prints progress bars, and makes torch log its search for CUDA.
    with redirect_stdout(StringIO()), suppress_library_logs("nncf"), suppress_library_logs("torch.utils.cpp_extension"):
        quantized_model = nncf.quantize(
            model,
            nncf.Dataset(images, lambda image: image.astype(np.float32)),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(images),
            ignored_scope=nncf.Scope(names=ignored_names, validate=False),
        )
    _save_model(quantized_model, output_path, set())


def _save_model(model: Any, path: Path, half_precision_names: set[str]) -> None:
    """Exempts all but the named nodes from the bf16 or fp16 that OpenVINO uses by default on GPUs and newer CPUs."""
    import_optional("openvino", "openvino").save_model(model, path, compress_to_fp16=False)
    # OpenVINO's Python API has only a deprecated way to set this attribute.
    tree = ElementTree.parse(path)
    for layer in tree.iterfind("layers/layer"):
        if layer.get("name") not in half_precision_names:
            runtime_info = layer.find("rt_info")
            if runtime_info is None:
                runtime_info = ElementTree.SubElement(layer, "rt_info")
            ElementTree.SubElement(runtime_info, "attribute", _KEEP_PRECISION_ATTRIBUTE)
    tree.write(path, "utf-8", xml_declaration=True)


def _list_network_nodes(model: Any) -> set[str]:
    """The names of the convolutions and of the nodes upstream of one."""
    names: set[str] = set()
    for node in reversed(model.get_ordered_ops()):
        if _is_convolution(node) or names.intersection(_list_consumers(node)):
            names.add(node.get_friendly_name())
    return names


def _list_unquantized_nodes(model: Any, scope: QuantizationScope) -> list[str]:
    """The names of all nodes but the convolutions and the residual additions between them."""
    network_names = _list_network_nodes(model)
    convolutions = list(filter(_is_convolution, model.get_ordered_ops()))
    stem_names = {node.get_friendly_name() for node in convolutions[: scope.float_stem_depth]}
    names = []
    for node in model.get_ordered_ops():
        name = node.get_friendly_name()
        if _is_convolution(node):
            is_in_head = len(node.input_value(1).get_target_inputs()) > 1  # the levels share a head's weights
            is_quantized = name not in stem_names and (scope.includes_heads or not is_in_head)
        else:
            is_quantized = name in network_names and node.get_type_name() not in _NORMALIZATION_OPERATORS
        if not is_quantized:
            names.append(name)
    return names


def _list_transformer_nodes(model: Any) -> list[str]:
    """The nodes upstream of a MatMul, or downstream of one up to the next convolution. In int8 they lose most AP."""
    nodes = model.get_ordered_ops()
    upstream_names: set[str] = set()
    for node in reversed(nodes):
        if node.get_type_name() == "MatMul" or upstream_names.intersection(_list_consumers(node)):
            upstream_names.add(node.get_friendly_name())
    downstream_names: set[str] = set()
    for node in nodes:
        if _is_convolution(node):
            downstream_names.discard(node.get_friendly_name())
        elif node.get_type_name() == "MatMul" or node.get_friendly_name() in downstream_names:
            downstream_names.update(_list_consumers(node))
    return sorted(upstream_names | downstream_names)


def _is_convolution(node: Any) -> bool:
    return "Convolution" in node.get_type_name()


def _list_consumers(node: Any) -> list[str]:
    return [port.get_node().get_friendly_name() for output in node.outputs() for port in output.get_target_inputs()]
