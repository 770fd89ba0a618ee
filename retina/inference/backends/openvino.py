"""Runs an OpenVINO model."""

from collections.abc import Sequence

import numpy as np

from retina.inference.backends.optional import import_optional
from retina.model.metadata import CANDIDATE_SCORES_NAME, EXPORT_KEY, SPEC_KEY, VERSION_KEY
from retina.runtime.errors import InputError

# By default OpenVINO may choose bf16, which moves box corners by several pixels.
COMPILE_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}


class OpenVinoSession:
    """A `Session` on the CPU, from the contents of an `.xml` file and its `.bin` file."""

    device = "cpu"

    def __init__(self, graph: bytes, weights: bytes, device: str) -> None:
        if device not in ("auto", "cpu"):
            raise InputError(f"an OpenVINO file runs on the CPU, not on {device!r}. Leave out device.")
        core = import_optional("openvino", "openvino").Core()
        model = core.read_model(graph, weights)
        if CANDIDATE_SCORES_NAME.encode() in graph:
            model.add_outputs(CANDIDATE_SCORES_NAME)
        self._compiled_model = core.compile_model(model, "CPU", COMPILE_CONFIG)
        self.metadata: dict[str, str] = {
            key: model.get_rt_info(["framework", key]).astype(str)
            for key in (VERSION_KEY, SPEC_KEY, EXPORT_KEY)
            if model.has_rt_info(["framework", key])
        }

    def run(self, images: np.ndarray) -> Sequence[np.ndarray]:
        return self._compiled_model([images]).to_tuple()
