"""The sources of a backbone's initial weights: timm, a detector that was trained on COCO, or a file."""

from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub import hf_hub_download
from torch import Tensor

from retina.model.pretrained.checkpoints import read_checkpoint
from retina.runtime.console import suppress_library_logs
from retina.runtime.errors import InputError, suggest_closest_match, summarize_error
from retina.structures.model_spec import Color

# httpcore2 2.19 passes this timeout to epoll, which raises an OverflowError if a user sets over 24 days.
_MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)


class PretrainedSource(NamedTuple):
    """A detector on huggingface.co whose backbone is a timm model."""

    repository: str
    key_prefix: str  # of the backbone's weights
    timm_name: str


_PRETRAINED_SOURCES = {
    "resnet50.detr_coco": PretrainedSource(
        "facebook/detr-resnet-50", "model.backbone.conv_encoder.model.", "resnet50.tv_in1k"
    )
}


def get_pixel_statistics(name: str) -> tuple[Color, Color]:
    """Returns the mean and standard deviation of RGB from 0 to 1 that the weights of backbone `name` expect."""
    pretrained_config = timm.get_pretrained_cfg(_resolve_timm_name(name)) or timm.models.PretrainedCfg()
    return tuple(pretrained_config.mean), tuple(pretrained_config.std)  # type: ignore[return-value]


def create_body(name: str, pretrained: bool | Path, max_stride: int | None = None) -> Any:
    """Creates timm's feature extractor.

    Args:
        name: The value of `model.backbone`.
        pretrained: Whether to download the published weights, or a file of weights. No layer is left random.
        max_stride: If set, the stages with a larger stride are removed.
    """
    timm_name = _resolve_timm_name(name)
    source = _PRETRAINED_SOURCES.get(name)
    timm_arguments: dict[str, Any] = {"features_only": True}
    try:
        if max_stride:
            timm_arguments["out_indices"] = _list_stage_indices(timm_name, max_stride)
        if source and pretrained is True:
            pretrained = Path(hf_hub_download(source.repository, "model.safetensors"))
        if not isinstance(pretrained, Path):
            with suppress_library_logs("timm"):  # it warns that the classifier's weights are unused
                return timm.create_model(timm_name, pretrained, **timm_arguments)
    except Exception as error:  # the download client raises many exception types
        if not pretrained:
            raise InputError(f"model.backbone: cannot load {name} ({summarize_error(error)}).") from None
        raise InputError(
            f"model.backbone: cannot load the pretrained weights of {name} ({summarize_error(error)}). "
            "With no network, set model.pretrained to a file of them, or to false."
        ) from None

    state_dict = read_checkpoint(pretrained)
    if source:
        state_dict = _select_prefixed(state_dict, source.key_prefix) or state_dict
    try:
        overlay = {"state_dict": dict(state_dict)}
        body = timm.create_model(timm_name, True, pretrained_cfg_overlay=overlay, **timm_arguments)
    except (RuntimeError, KeyError) as error:
        raise InputError(f"{pretrained}: these are not weights of {name} ({summarize_error(error)}).") from None
    # timm loads feature extractors non-strictly and renames keys, so the loaded weights are identified by value.
    fingerprints = {_compute_fingerprint(tensor) for tensor in state_dict.values()}
    for key, parameter in body.named_parameters():
        if parameter.ndim > 1 and _compute_fingerprint(parameter) not in fingerprints:
            raise InputError(f"{pretrained}: these are not weights of {name}; they lack {key}.")
    return body


def get_dinov2_name(size: str) -> str:
    return f"vit_{size}_patch14_reg4_dinov2.lvd142m"


def create_dinov2(size: str, pretrained: bool, patch_size: int, grid_size: int) -> Any:
    """Creates timm's DINOv2 of `size`, with a position embedding of `grid_size` patches on a side."""
    name = get_dinov2_name(size)
    try:
        return timm.create_model(name, pretrained, patch_size=patch_size, img_size=patch_size * grid_size)
    except Exception as error:  # the download client raises many exception types
        raise InputError(
            f"model.dinov2: cannot load the pretrained weights of timm/{name} ({summarize_error(error)}). "
            "With no network, copy them from another machine's Hugging Face cache, or set model.dinov2=none."
        ) from None


def _resolve_timm_name(name: str) -> str:
    if name in _PRETRAINED_SOURCES:
        return _PRETRAINED_SOURCES[name].timm_name
    # A name with a source prefix, such as "hf-hub:", would let a model file start a download.
    if ":" in name or not timm.is_model(name):
        suggestion = suggest_closest_match(name, timm.list_models())
        raise InputError(f"model.backbone: timm has no model {name!r}.{suggestion}")
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError:
        available_names = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise InputError(f"model.backbone: timm has no weights {name!r}. It has: {available_names}.") from None
    return name


def _list_stage_indices(timm_name: str, max_stride: int) -> list[int]:
    with torch.device("meta"):
        feature_info: Any = timm.create_model(timm_name, features_only=True).feature_info
    return [index for index in feature_info.out_indices if feature_info.reduction(index) <= max_stride]


def _select_prefixed(state_dict: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}


def _compute_fingerprint(tensor: Tensor) -> tuple[float, ...]:
    return (tensor.numel(), *tensor.flatten()[:4].float().tolist())
