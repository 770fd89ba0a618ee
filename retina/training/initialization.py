"""The start of a run, new or resumed: its data, its recipe, its data pipeline and its model."""

from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch

from retina.config import Config, ResolvedConfig
from retina.data.annotations.image_hashes import decode_image_hashes, encode_image_hashes
from retina.data.pipeline.device_loader import DeviceLoader, can_load_on_device
from retina.data.pipeline.image_cache import ImageCache
from retina.data.pipeline.loader import DataPipeline
from retina.data.pipeline.sampler import StepSampler
from retina.data.pipeline.training_dataset import TrainingDataset
from retina.inference.loading import load_trainable_model
from retina.model.metadata import parse_spec
from retina.model.retinanet import RetinaNet
from retina.model.transfer import transfer_weights
from retina.recipe.balancing import compute_image_repeat_factors
from retina.recipe.fine_tuning import inherit_architecture
from retina.recipe.hardware import detect_hardware
from retina.recipe.model_spec import build_model_spec
from retina.recipe.resolution import resolve_config
from retina.recipe.training_data import DataRecord, TrainingData, load_training_data
from retina.runtime.console import log_info
from retina.runtime.distributed import DistributedContext
from retina.structures.model_spec import ModelSpec
from retina.training.distillation import build_distiller
from retina.training.resuming import restore_request
from retina.training.step import TrainStep

_FEATURE_NORMALIZER_SAMPLES = 24


@dataclass(frozen=True)
class RunPlan:
    """What the main process derives, and sends to the others."""

    config: ResolvedConfig
    data: TrainingData
    spec: ModelSpec
    initial_model: RetinaNet | None = None  # `model.init`, unless the run is resumed


def plan_run(request: Config, checkpoint: dict[str, Any] | None, device: torch.device, world_size: int) -> RunPlan:
    hardware = detect_hardware(device, world_size)
    if checkpoint:
        request = restore_request(checkpoint, request, request.out)
        spec = parse_spec(checkpoint["spec"])
        record = DataRecord(checkpoint["data_fingerprint"], tuple(checkpoint["skipped_images"]))
        data = load_training_data(request, spec.training_image_hashes, record)
        return RunPlan(resolve_config(request, data.train, hardware), data, spec)

    initial_model = load_trainable_model(request.model.init) if request.model.init else None
    initial_spec = initial_model.spec if initial_model else None
    if initial_spec:
        request = inherit_architecture(request, initial_spec)
    inherited_hashes = initial_spec.training_image_hashes if initial_spec else None
    if request.model.teacher:  # the student learns from the teacher's training images too
        teacher_hashes = load_trainable_model(request.model.teacher).spec.training_image_hashes
        inherited_hashes = encode_image_hashes(decode_image_hashes(teacher_hashes), inherited_hashes)
    data = load_training_data(request, inherited_hashes)
    config = resolve_config(request, data.train, hardware)
    return RunPlan(config, data, build_model_spec(config, data, initial_spec), initial_model)


def build_data_pipeline(plan: RunPlan, device: torch.device, spill_path: Path | None = None) -> DataPipeline:
    """`spill_path` may hold the decoded images, if they are tiled and fit neither on the device nor in memory."""
    config = plan.config
    preprocessing = plan.spec.preprocessing
    repeat_factors = compute_image_repeat_factors(config.balance, config.input.tile, plan.data.train)
    image_cache = ImageCache(plan.data.train, preprocessing.resize, preprocessing.intensity_mapping)
    dataset = TrainingDataset(image_cache, config.augment, preprocessing.mean, config.train.seed, repeat_factors)
    sampler = StepSampler(dataset.compute_padded_sizes(), config.train.batch_size, config.train.seed, repeat_factors)
    if can_load_on_device(dataset, device):
        return DataPipeline(dataset, sampler, DeviceLoader(dataset, device, config.train.cuda_graph))
    image_cache.preload(spill_path)
    return DataPipeline(dataset, sampler)


def build_train_step(
    plan: RunPlan,
    saved_state: dict[str, Any] | None,
    pipeline: DataPipeline,
    device: torch.device,
    context: DistributedContext,
) -> TrainStep:
    """Takes the weights from `saved_state`, else from `model.init`, else from the pretrained backbone."""
    config = plan.config
    torch.manual_seed(config.train.seed)
    needs_backbone_weights = not (saved_state or plan.initial_model)
    model = RetinaNet(plan.spec, config.model.pretrained if needs_backbone_weights else False, config.model.prior)
    if plan.initial_model:
        class_names = ", ".join(transfer_weights(plan.initial_model, model)) or "none"
        log_info(f"Fine-tuning {config.model.init}; classes that keep their outputs: {class_names}.")
    if needs_backbone_weights and config.model.standardise:
        normalizers = context.run_on_main_process(lambda: _fit_feature_normalizers(model.to(device), pipeline))
        model.backbone.normalizers.load_state_dict(normalizers)
    distiller = build_distiller(config, plan.spec, plan.data.train.image_sizes, device)
    train_step = TrainStep(model, config, device, context, distiller)
    if saved_state:
        train_step.load_state_dict(saved_state)
        saved_state.clear()  # frees its copy of the weights
    return train_step


def _fit_feature_normalizers(model: RetinaNet, pipeline: DataPipeline) -> dict[str, torch.Tensor]:
    """Fits them to the first training samples, and returns their state."""
    indices = islice(chain.from_iterable(map(pipeline.sampler.get_step_indices, count())), _FEATURE_NORMALIZER_SAMPLES)
    model.fit_feature_normalizers(pipeline.load_batch([index]).images[0] for index in indices)
    return {key: tensor.cpu() for key, tensor in model.backbone.normalizers.state_dict().items()}
