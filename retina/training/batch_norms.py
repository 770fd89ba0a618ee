"""The batch norm layers that use batch statistics, anywhere in a model."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def list_training_batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm) and module.training]


def list_running_statistics(model: nn.Module) -> list[Tensor]:
    """The running means, variances and batch counts that a forward pass updates."""
    return [buffer for norm in list_training_batch_norms(model) for buffer in norm.buffers()]
