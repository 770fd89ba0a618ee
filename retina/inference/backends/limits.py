"""Lifting the limits on candidates and detections, so that none cuts a count short."""

from collections.abc import Callable
from dataclasses import replace

from retina.structures.detections import Detections
from retina.structures.model_spec import ModelSpec, PostprocessConfig

# Bounds the time and memory at a threshold near 0, which millions of class outputs may pass.
MAX_CANDIDATES_PER_LEVEL = 30_000


def postprocess_completely(
    postprocess: Callable[[PostprocessConfig], list[Detections]],
    spec: ModelSpec,
    config: PostprocessConfig,
    min_score: float,
    required_score: float | None,
) -> list[Detections]:
    """Calls `postprocess` under the limits in `config`, and again without them if a result is truncated.

    Args:
        postprocess: Returns each image's detections under the given settings.
        spec: The model's.
        config: As for `Backend.detect`.
        min_score: As for `Backend.detect`.
        required_score: As for `Backend.detect`.
    """
    is_every_score_required = required_score is not None and required_score <= min_score
    detections_by_image = postprocess(_lift_detection_limit(config, spec) if is_every_score_required else config)
    if required_score is None:
        return detections_by_image

    def needs_second_pass(detections: Detections) -> bool:
        if spec.origin == "torchvision" and required_score <= config.min_score:
            # At torchvision's own threshold and below its cap, the result is torchvision's, with its candidate limit.
            return detections.truncated and len(detections) >= config.max_detections
        return detections.truncated

    # Few images reach the limits, so only their batches pay for a second pass.
    if not any(map(needs_second_pass, detections_by_image)):
        return detections_by_image
    lifted_config = replace(config, candidates_per_level=max(config.candidates_per_level, MAX_CANDIDATES_PER_LEVEL))
    pairs = zip(detections_by_image, postprocess(_lift_detection_limit(lifted_config, spec)), strict=True)
    return [second if needs_second_pass(first) else first for first, second in pairs]


def _lift_detection_limit(config: PostprocessConfig, spec: ModelSpec) -> PostprocessConfig:
    candidate_count = config.candidates_per_level * len(spec.architecture.levels)
    return replace(config, max_detections=max(config.max_detections, candidate_count))
