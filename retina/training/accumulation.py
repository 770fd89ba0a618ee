"""The forward and backward passes of a step, whose gradients accumulate in the model's parameters."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, reduce
from typing import Any

import torch
import torch.distributed as dist
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.nn.parallel import DistributedDataParallel

from retina.config import ResolvedConfig
from retina.data.pipeline.batch import Batch, pad_to_bucket
from retina.model.head import HeadOutputs
from retina.model.optimization.apply import optimize_for_training
from retina.model.retinanet import RetinaNet
from retina.runtime.compilation import check_compiler, warn_of_compiler_failure
from retina.runtime.console import log_warning
from retina.runtime.cuda_graphs import GraphRunner
from retina.runtime.devices import autocast, enable_cudnn_benchmark
from retina.runtime.distributed import DistributedContext
from retina.training.assigners import GroundTruth, build_assigner
from retina.training.batch_norms import list_running_statistics
from retina.training.class_weights import compute_class_weights
from retina.training.criterion import DetectionCriterion
from retina.training.distillation import Distiller
from retina.training.gradient_buffer import allocate_gradient_buffer

_TYPICAL_POSITIVES_PER_IMAGE = 64


class GradientAccumulator:
    """Leaves in each parameter the gradient of the step's loss sum over all processes, times `gradient_factor`.

    Under `train.cuda_graph`, each micro-batch is one CUDA graph. DDP's hooks cannot run in a replay, so the gradients
    then lie in one buffer, which is all-reduced once.

    Args:
        model: On its device, frozen, and in training mode.
        config: The recipe.
        scaler: Its scale multiplies the gradients too.
        context: The processes.
        distiller: Adds the loss against `model.teacher`.
    """

    def __init__(
        self,
        model: RetinaNet,
        config: ResolvedConfig,
        scaler: torch.amp.GradScaler,
        context: DistributedContext,
        distiller: Distiller | None = None,
    ) -> None:
        self.model = model
        self.distiller = distiller
        self.config = config.train
        self.scaler = scaler
        self.context = context
        self.device = model.device
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.loss_names: list[str] = []  # known after the first call
        self.max_micro_batch_size = config.train.batch_size  # halved whenever memory runs out
        self.is_compiled = config.train.compile and all(context.all_gather(check_compiler(self.device)))
        # The normalizer is known only after the last forward pass. Until then, an estimate keeps fp16 in range.
        self._loss_factor = 1 / (_TYPICAL_POSITIVES_PER_IMAGE * config.train.batch_size)
        self._assignment_device = choose_assignment_device(self.device)
        self._get_anchors = lru_cache(maxsize=None)(model.get_anchors)  # keeps them alive for the graphs

        static_shapes = config.train.cuda_graph or self.is_compiled or self.device.type != "cpu"
        class_weights = compute_class_weights(config.balance, model.spec)
        self.assigner = build_assigner(config.matching, model.box_coder)
        self.criterion = DetectionCriterion(
            config.loss, model.box_coder, model.spec.class_names, class_weights, static_shapes=static_shapes
        ).to(self.device)

        is_distributed = context.world_size > 1
        uses_sync_norm = is_distributed and model.backbone.train_norm and self.device.type == "cuda"
        if uses_sync_norm:
            model.backbone.body = convert_sync_batchnorm(model.backbone.body)
            model.train()
        # SyncBatchNorm communicates, and the processes capture and verify their graphs in different steps.
        self._is_static = config.train.cuda_graph and not uses_sync_norm
        self._uses_ddp = is_distributed and not self._is_static
        self._gradient_buffer = allocate_gradient_buffer(self.parameters) if self._is_static else None
        uses_sparse_head = not (static_shapes or self.assigner.reads_predictions or distiller)
        self._training_model = self._distribute(optimize_for_training(model, uses_sparse_head))
        self._run_model: Callable[..., HeadOutputs] = self._training_model
        self._run_criterion: Callable[..., dict[str, Tensor]] = self.criterion
        if self.is_compiled:
            self._run_model = torch.compile(self._training_model, dynamic=False)
            self._run_criterion = torch.compile(self.criterion)  # the number of boxes becomes dynamic
        self.runner = GraphRunner(
            self._run_micro_batch, self.device, "the forward and backward pass", self._is_static, self._list_state
        )

    @property
    def gradient_factor(self) -> float:
        """DDP averages over the processes."""
        return self._loss_factor / self.context.world_size if self._uses_ddp else self._loss_factor

    def __call__(self, micro_batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
        """Returns this process's sum of each loss in `loss_names`, and the number of positives in all processes."""
        totals = self._accumulate_with_recovery(micro_batches)
        loss_sums = totals[:-1]
        num_positives = totals[-1]
        if self.context.world_size > 1:
            dist.all_reduce(num_positives)
            if self._gradient_buffer is not None:
                dist.all_reduce(self._gradient_buffer)
        return loss_sums, num_positives

    def list_gradients(self) -> list[Tensor]:
        if self._gradient_buffer is not None:
            return [self._gradient_buffer]
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def reset_gradients(self) -> None:
        if self._gradient_buffer is None:
            self.model.zero_grad()
        else:
            self._gradient_buffer.zero_()

    def _compute_losses(self, images: Tensor, ground_truth: GroundTruth) -> tuple[dict[str, Tensor], Tensor]:
        """The sum of each loss over (N, H, W, 3) uint8 `images`, and the number of positive anchors."""
        image_size = (images.shape[1], images.shape[2])
        anchors = self._get_anchors(image_size, self._assignment_device)
        with autocast(self.device, self.config.precision):
            outputs = self._run_model(self.model.normalize(images))
        assignment = self.assigner(outputs, anchors, ground_truth.to(self._assignment_device)).to(self.device)
        losses = self._run_criterion(outputs, assignment)
        if self.distiller:
            losses |= self.distiller(images, outputs, self._get_anchors(image_size, self.device))
        return losses, assignment.num_positives

    def _run_micro_batch(self, images: Tensor, *ground_truth: Tensor) -> list[Tensor]:
        """Returns one vector: the loss sums, followed by the number of positives."""
        with enable_cudnn_benchmark():
            losses, num_positives = self._compute_losses(images, GroundTruth(*ground_truth))
            loss_sums = torch.stack(list(losses.values()))
            self.scaler.scale(loss_sums.sum() * self._loss_factor).backward()
        self.loss_names = list(losses)
        return [torch.cat([loss_sums.detach(), num_positives[None]])]

    def _accumulate(self, micro_batches: Sequence[Batch]) -> Tensor:
        inputs = [chunk for batch in micro_batches for chunk in self._prepare_inputs(batch)]
        totals: list[Tensor] = []
        for tensors in inputs:
            with self._sync_gradients(tensors is inputs[-1]):
                totals += self.runner(*tensors)
        return reduce(torch.add, totals)

    def _prepare_inputs(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        """The arguments of `_run_micro_batch`, for chunks of `batch` that fit in memory."""
        ground_truth = [batch.boxes, batch.labels, batch.ignore_boxes]
        if self._is_static:
            ground_truth = [pad_to_bucket(tensor) for tensor in ground_truth]
        chunks = [tensor.split(self.max_micro_batch_size) for tensor in (batch.images, *ground_truth)]
        return list(zip(*chunks, strict=True))

    def _accumulate_with_recovery(self, micro_batches: Sequence[Batch]) -> Tensor:
        """Starts again with smaller micro-batches if memory runs out, and in eager mode if the compiler fails."""
        while True:
            try:
                return self._accumulate(micro_batches)
            except torch.OutOfMemoryError:
                size = min(max(len(batch.images) for batch in micro_batches), self.max_micro_batch_size)
                if size == 1 or self._uses_ddp:  # DDP's processes cannot leave a backward pass alone
                    raise
                self.max_micro_batch_size = (size + 1) // 2
                log_warning(f"out of memory, so the micro-batch is halved to {self.max_micro_batch_size} images.")
            except TorchDynamoException as error:
                if not self.is_compiled or self._uses_ddp:
                    raise
                warn_of_compiler_failure(error)
                self.is_compiled = False
                self._run_model = self._training_model
                self._run_criterion = self.criterion
            self.runner.clear()
            gc.collect()  # frees the activations of the failed pass
            self.reset_gradients()

    def _list_state(self) -> list[Tensor]:
        return self.list_gradients() + list_running_statistics(self._training_model)

    def _distribute(self, training_model: nn.Module) -> nn.Module:
        """Gives every process the weights of rank 0, and applies DDP unless there is a gradient buffer."""
        if self._uses_ddp:
            return DistributedDataParallel(training_model, broadcast_buffers=False, gradient_as_bucket_view=True)
        if self.context.world_size > 1:
            for parameter in self.parameters:
                dist.broadcast(parameter.detach(), 0)
        return training_model

    def _sync_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        if enabled or not isinstance(self._training_model, DistributedDataParallel):
            return nullcontext()
        return self._training_model.no_sync()


def choose_assignment_device(device: torch.device) -> torch.device:
    """Before macOS 15, MPS has no scatter_reduce for int64, which ATSS uses."""
    is_old_mps = device.type == "mps" and not torch.backends.mps.is_macos_or_newer(15, 0)
    return torch.device("cpu") if is_old_mps else device
