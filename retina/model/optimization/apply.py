"""Builds optimized views of a plain `RetinaNet`.

A view is a second module tree over the same tensors, in which some modules are replaced by faster subclasses.
It runs the same `RetinaNet.forward` and has the same `state_dict` keys. The plain model is left unchanged.
"""

import copy
from itertools import chain

import torch
from torch import nn

from retina.model.optimization.batch_norm import fuse_head, fuse_pyramid
from retina.model.optimization.convolution import FusedConv2d, convert_convs
from retina.model.optimization.mobilenet import fuse_mobilenet, is_plain_mobilenet
from retina.model.optimization.onednn import OneDnnConv2d, is_onednn_available
from retina.model.optimization.resnet import fuse_resnet, is_plain_resnet
from retina.model.optimization.sparse_head import SparseRegressionHead
from retina.model.optimization.transformer import FusedTransformerBlock
from retina.model.retinanet import RetinaNet


def optimize_for_training(model: RetinaNet, sparse_head: bool = True) -> RetinaNet:
    """Returns a view whose gradients accumulate in the parameters of `model`.

    Args:
        model: On its device, frozen, and in training mode. Its frozen weights must not change after the view's
            first forward pass.
        sparse_head: Whether, in eager mode on a CPU, box deltas are computed only at the anchors that are read.
    """
    view = _build_view(model, _choose_conv_class(model), sparse_head, for_inference=False)
    view.register_forward_pre_hook(_clear_trainable_weight_caches)
    return view


def optimize_for_inference(model: RetinaNet) -> RetinaNet:
    """Returns a view in evaluation mode, with a sparse head on a CPU. It is stale once `model` changes."""
    return _build_view(model, _choose_conv_class(model), sparse_head=True, for_inference=True).eval()


def optimize_for_export(model: RetinaNet) -> RetinaNet:
    """Returns a view in evaluation mode, of standard operators, with BatchNorm folded into its own weights."""
    view = _build_view(model, FusedConv2d, sparse_head=False, for_inference=True).eval()
    for module in view.modules():
        if isinstance(module, FusedConv2d):
            module.absorb_norm()
    return view


def _choose_conv_class(model: RetinaNet) -> type[FusedConv2d]:
    return OneDnnConv2d if model.device.type == "cpu" and is_onednn_available() else FusedConv2d


def _build_view(model: RetinaNet, conv_class: type[FusedConv2d], sparse_head: bool, for_inference: bool) -> RetinaNet:
    # deepcopy takes the objects in its memo as already copied.
    memo = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    if for_inference:
        memo |= {id(tensor): nn.Parameter(tensor.detach(), requires_grad=False) for tensor in model.parameters()}
    view = copy.deepcopy(model, memo)

    for module in (view.fpn, view.classification_head, view.regression_head):
        convert_convs(module, conv_class)
    fuse_pyramid(view.fpn)
    if for_inference:
        fuse_head(view.classification_head)
        fuse_head(view.regression_head)
    if is_plain_resnet(view.backbone.body):
        view.backbone.body = fuse_resnet(view.backbone.body, conv_class)
    elif is_plain_mobilenet(view.backbone.body):
        fuse_mobilenet(view.backbone.body, conv_class)
    if view.backbone.dinov2 is not None:
        for block in view.backbone.dinov2.body.blocks:
            block.__class__ = FusedTransformerBlock
    if sparse_head and model.device.type == "cpu":
        view.regression_head.__class__ = SparseRegressionHead
    return view


def _clear_trainable_weight_caches(view: nn.Module, inputs: object) -> None:
    """The optimizer may have changed the weights since the last forward pass."""
    if torch.compiler.is_compiling():  # compiled code caches nothing
        return
    for module in view.modules():
        if isinstance(module, FusedConv2d) and module.is_trainable():
            module.weight_cache.clear()
