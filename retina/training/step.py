"""One optimizer step: the gradients of its micro-batches, and the update of the weights and their EMA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from retina.config import ResolvedConfig
from retina.data.pipeline.batch import Batch
from retina.model.retinanet import RetinaNet
from retina.runtime.cuda_graphs import GraphRunner
from retina.runtime.distributed import DistributedContext
from retina.runtime.heap import HeapReserve
from retina.training.accumulation import GradientAccumulator
from retina.training.criterion import MIN_POSITIVES_PER_IMAGE
from retina.training.distillation import Distiller
from retina.training.ema import ModelEma
from retina.training.optimizers import build_optimizer

_HEAP_BYTES_PER_INPUT_VALUE = 800  # about twice what ResNet-50 needs


class TrainStep:
    """Owns everything that a step changes: the model, its EMA, the optimizer and the gradient scaler.

    Under `train.cuda_graph`, a step replays one graph for each micro-batch and one for the update.
    """

    def __init__(
        self,
        model: RetinaNet,
        config: ResolvedConfig,
        device: torch.device,
        context: DistributedContext,
        distiller: Distiller | None = None,
    ) -> None:
        self.config = config.train
        self.device = device
        self.context = context
        self.is_updating = False  # true while the weights and the optimizer state belong to different steps

        model.freeze_backbone(config.model.frozen_stride, config.model.backbone_norm == "live")
        self.model = model.to(device).train()
        self.ema = ModelEma(model, config.train.ema_decay)
        self.optimizer = build_optimizer(model, config.train, config.model.has_weights)
        self.scaler = torch.amp.GradScaler(device.type, enabled=config.train.precision == "fp16")
        self.accumulator = GradientAccumulator(model, config, self.scaler, context, distiller)
        self.update_runner = GraphRunner(
            self._update_weights,
            device,
            "the weight update",
            enabled=self.accumulator.runner.enabled,
            get_state=self._list_state,
            on_failure=self._reset_scaler,
        )
        self._heap_reserve = HeapReserve()

    def __call__(
        self, micro_batches: Sequence[Batch], step: int, lr_multiplier: float, progress: float = 0.0
    ) -> dict[str, Tensor]:
        """Trains on this process's shard of a step, with no read-back from the device.

        Args:
            micro_batches: The shard; their gradients are accumulated.
            step: The number of earlier steps.
            lr_multiplier: The learning rate, relative to its peak.
            progress: The fraction of the run that has passed.

        Returns:
            This process's part of each normalized loss, as a scalar on the device.
        """
        if self.device.type == "cpu":
            self._heap_reserve.grow_to(_HEAP_BYTES_PER_INPUT_VALUE * micro_batches[0].images.numel())
        self.accumulator.criterion.update_gamma(progress)
        loss_sums, num_positives = self.accumulator(micro_batches)
        hyperparameters = torch.tensor([lr_multiplier, 1 - self.ema.compute_decay(step)], dtype=torch.float32)
        self.is_updating = True
        [losses] = self.update_runner(loss_sums, num_positives, hyperparameters)
        self.is_updating = False
        return dict(zip(self.accumulator.loss_names, losses.unbind(), strict=True))

    def get_ema_model(self) -> RetinaNet:
        """The same on every process, each of which must call this."""
        if self.context.world_size > 1:
            self.ema.broadcast_statistics()
        return self.ema.model

    def state_dict(self) -> dict[str, Any]:
        return {name: component.state_dict() for name, component in self._get_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, component in self._get_components().items():
            if state[name]:  # a disabled scaler has no state
                component.load_state_dict(state[name])
        self.update_runner.clear()  # the optimizer has new tensors

    def _get_components(self) -> dict[str, Any]:
        return {"model": self.model, "ema_model": self.ema.model, "optimizer": self.optimizer, "scaler": self.scaler}

    def _update_weights(self, loss_sums: Tensor, num_positives: Tensor, hyperparameters: Tensor) -> list[Tensor]:
        """Returns the vector of normalized losses."""
        lr_multiplier, ema_weight = hyperparameters.unbind()
        # One normalizer for the whole step makes the gradient the same however the step is divided.
        normalizer = num_positives.clamp(min=MIN_POSITIVES_PER_IMAGE * self.config.batch_size)
        optimizer: Any = self.optimizer
        self.scaler.unscale_(optimizer)
        self._scale_gradients(1 / (self.accumulator.gradient_factor * normalizer))
        self.optimizer.set_lr_multiplier(lr_multiplier)
        self.scaler.step(optimizer)
        self.scaler.update()
        self.ema.update(ema_weight)
        self.accumulator.reset_gradients()
        return [loss_sums / normalizer]

    def _scale_gradients(self, factor: Tensor) -> None:
        """Multiplies them by `factor`, or by less if their norm would exceed `train.clip_norm`."""
        gradients = self.accumulator.list_gradients()
        if self.config.clip_norm:
            norm = nn.utils.get_total_norm(gradients, foreach=self.device.type != "mps")
            factor = torch.minimum(factor, self.config.clip_norm / norm)
        torch._foreach_mul_(gradients, factor)

    def _list_state(self) -> list[Tensor]:
        tensors: list[Any] = [*self.accumulator.parameters, *self.accumulator.list_gradients()]
        tensors += [*self.ema.tensors, *self.optimizer.list_state_tensors()]
        if self.scaler.is_enabled():
            tensors += [self.scaler._scale, self.scaler._growth_tracker]
        return tensors

    def _reset_scaler(self) -> None:
        """After an aborted capture, the scaler would refuse to unscale a second time."""
        if self.scaler.is_enabled():
            self.scaler._per_optimizer_states.clear()
