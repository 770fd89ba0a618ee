"""Resolving the user's request into the recipe of a run."""

import math
from typing import Any

from retina.config import Config, ResolvedConfig
from retina.config.resolved import ResolvedData, ResolvedModel, ResolvedTrain
from retina.config.schema import Model
from retina.data.annotations.dataset import DetectionDataset
from retina.recipe.augmentation import derive_augment_config
from retina.recipe.balancing import check_class_alphas, compute_image_repeat_factors, derive_balance_config
from retina.recipe.geometry import compute_box_sizes, derive_anchors_config, derive_input_config, derive_levels
from retina.recipe.hardware import Hardware
from retina.recipe.model_spec import build_resize_spec
from retina.recipe.objective import derive_box_encoding, derive_loss_config, derive_matching_config, derive_prior
from retina.runtime.errors import InputError

_BASE_BATCH_SIZE = 16
_BASE_LR_BY_OPTIMIZER = {"muon": 0.0056, "adamw": 0.004, "sgd": 0.01}
_FINE_TUNING_LR_MULTIPLIER = 0.25  # the full rate would erase what a trained head has learned
_DEFAULT_EPOCHS = 60
_MIN_SAMPLES = 8000
_MAX_SAMPLES_ON_CPU = 100_000
_MAX_SAMPLES_ON_GPU = 1_500_000
# Compiling takes minutes, which only a long run recovers.
_MIN_STEPS_TO_COMPILE = 5000
_MIN_MINUTES_TO_COMPILE = 20
_MAX_WORKERS = 16
_CORES_PER_WORKER_ON_CPU = 6


def resolve_config(request: Config, dataset: DetectionDataset, hardware: Hardware) -> ResolvedConfig:
    """Derives every setting that `request` leaves unset.

    Args:
        request: The user's settings. For fine-tuning, pass the result of `inherit_architecture`.
        dataset: The training split, with sanitized boxes and known image sizes.
        hardware: The devices and cores of the run.
    """
    check_class_alphas(request.loss, dataset.class_names)
    matching = derive_matching_config(request)
    box_encoding = derive_box_encoding(request, matching)
    loss = derive_loss_config(request.loss, matching)
    input_config = derive_input_config(request, dataset)
    resize = build_resize_spec(input_config)
    box_sizes = compute_box_sizes(dataset, resize)
    min_level, max_level = derive_levels(box_sizes, box_encoding)
    prior = derive_prior(loss, matching, dataset, resize, request.model.min_level or min_level)
    model = _derive_model_config(
        request.model, hardware, min_level=min_level, max_level=max_level, box_encoding=box_encoding, prior=prior
    )
    balance = derive_balance_config(request.balance, dataset)
    repeat_factors = compute_image_repeat_factors(balance, input_config.tile, dataset)
    samples_per_epoch = len(dataset) if repeat_factors is None else round(repeat_factors.sum())
    augment = derive_augment_config(request.augment, balance, dataset, box_sizes, input_config.size, hardware.has_gpu)
    return ResolvedConfig(
        out=request.out,
        device=request.device,
        data=ResolvedData(**request.data.with_defaults(workers=_derive_worker_count(hardware))),
        input=input_config,
        model=model,
        anchors=derive_anchors_config(request, box_sizes, model.min_level),
        matching=matching,
        loss=loss,
        balance=balance,
        augment=augment,
        train=_derive_train_config(request, samples_per_epoch, hardware),
        detect=request.detect,
    )


def _derive_model_config(request: Model, hardware: Hardware, **derived_values: Any) -> ResolvedModel:
    values = request.with_defaults(
        **derived_values,
        backbone_norm="frozen" if request.has_weights else "live",
        standardise=bool(request.pretrained),
        frozen_stride=4 if hardware.has_gpu else 8,  # on a CPU, the early stages cost more than they gain
    )
    if not request.has_weights:
        values["frozen_stride"] = 0  # random weights are never frozen
    return ResolvedModel(**values)


def _derive_worker_count(hardware: Hardware) -> int:
    cores_per_process = hardware.core_count // hardware.local_world_size
    if hardware.has_gpu:
        return min(max(cores_per_process - 1, 0), _MAX_WORKERS)
    return cores_per_process // _CORES_PER_WORKER_ON_CPU


def _derive_train_config(request: Config, samples_per_epoch: int, hardware: Hardware) -> ResolvedTrain:
    train = request.train
    batch_size = train.batch_size or (16 if hardware.has_gpu else 8) * hardware.world_size
    if batch_size < hardware.world_size:
        raise InputError(
            f"train.batch_size is {batch_size}, but each of {hardware.world_size} processes needs an image."
        )

    base_lr = _BASE_LR_BY_OPTIMIZER[train.optimizer]
    if request.model.init:
        base_lr *= _FINE_TUNING_LR_MULTIPLIER
    base_lr = train.base_lr or base_lr
    # SGD's learning rate scales with the batch size (Goyal et al., 2017), and Adam's with its square root.
    lr = base_lr * (batch_size / _BASE_BATCH_SIZE) ** (1 if train.optimizer == "sgd" else 0.5)

    epochs = train.epochs
    if not (train.epochs or train.steps or train.minutes):
        max_samples = _MAX_SAMPLES_ON_GPU if hardware.has_gpu else _MAX_SAMPLES_ON_CPU
        sample_count = min(max(_DEFAULT_EPOCHS * samples_per_epoch, _MIN_SAMPLES), max_samples)
        epochs = max(round(sample_count / max(samples_per_epoch, batch_size)), 1)
    step_count = min(train.steps or math.inf, (epochs or math.inf) * samples_per_epoch / batch_size)
    is_long = step_count >= _MIN_STEPS_TO_COMPILE and (train.minutes or math.inf) >= _MIN_MINUTES_TO_COMPILE

    values = train.with_defaults(
        batch_size=batch_size,
        base_lr=base_lr,
        lr=lr,
        epochs=epochs,
        compile=is_long and hardware.supports_compile,
        cuda_graph=hardware.has_cuda,
    )
    values["processes"] = hardware.local_world_size
    if train.precision == "auto":
        values["precision"] = hardware.precision
    return ResolvedTrain(**values)
