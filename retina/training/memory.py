"""How many images fit in one forward pass."""

import math

import torch
from torch import Tensor

from retina.model.optimization.apply import optimize_for_training
from retina.model.retinanet import RetinaNet
from retina.structures.image_sizes import ImageSize
from retina.training.batch_norms import list_training_batch_norms

_PROBE_SIDE = 128
# A larger micro-batch makes a CPU no faster. This is a constant so that a run is the same on any machine.
_CPU_BUDGET_BYTES = 1 << 30
_GPU_BUDGET_FRACTION = 0.4  # the rest is for weights, optimizer state, gradients and workspace
_MIXED_PRECISION_MEMORY_RATIO = 0.7


def estimate_micro_batch_size(model: RetinaNet, padded_size: ImageSize, device: torch.device, precision: str) -> int:
    """Measures the activations that two small images save for the backward pass, and scales to `padded_size`."""
    was_training = model.training
    model.eval()
    # The difference cancels what does not grow with the image.
    byte_difference = _measure_activations(model, 2 * _PROBE_SIDE) - _measure_activations(model, _PROBE_SIDE)
    model.train(was_training)
    bytes_per_image = byte_difference / (3 * _PROBE_SIDE**2) * math.prod(padded_size)
    if precision != "fp32":
        bytes_per_image *= _MIXED_PRECISION_MEMORY_RATIO
    return max(int(_get_memory_budget(model, device) / bytes_per_image), 1)


def _measure_activations(model: RetinaNet, side: int) -> int:
    """The bytes that the backward pass of one square image needs."""
    weight_addresses = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    saved_by_address: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        saved_by_address[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    images = model.normalize(torch.zeros(1, side, side, 3, device=model.device))
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        class_logits = optimize_for_training(model, sparse_head=False)(images).class_logits
    activations = [tensor for address, tensor in saved_by_address.items() if address not in weight_addresses]
    return sum(tensor.untyped_storage().nbytes() for tensor in activations) + 2 * class_logits.nbytes


def _get_memory_budget(model: RetinaNet, device: torch.device) -> float:
    if device.type == "cpu":
        # Trainable batch norm takes its statistics from each micro-batch, so it is worth more memory.
        return _CPU_BUDGET_BYTES * (4 if list_training_batch_norms(model) else 1)
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else torch.mps.recommended_max_memory()
    return _GPU_BUDGET_FRACTION * free_bytes
