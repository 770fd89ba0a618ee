"""The recipe of a run: the user's request with every derived setting filled in.

Each class narrows the types of the section that it extends.
"""

from typing import Literal

from retina.config import schema


class ResolvedData(schema.Data):
    workers: int


class ResolvedInput(schema.Input):
    size: int
    tile: int


class ResolvedModel(schema.Model):
    backbone_norm: Literal["frozen", "live"]
    frozen_stride: int
    standardise: bool
    min_level: int
    max_level: int
    box_encoding: Literal["deltas", "distribution"]
    prior: float


class ResolvedAnchors(schema.Anchors):
    sizes: list[float]
    ratios: list[float]


class ResolvedMatching(schema.Matching):
    kind: Literal["atss", "iou", "task_aligned"]


class ResolvedLoss(schema.Loss):
    gamma: float
    box_weight: float


class ResolvedBalance(schema.Balance):
    sampling: Literal["none", "over", "under"]


class ResolvedAugment(schema.Augment):
    crop: int
    copy_paste: float = 0.0
    transforms: list[schema.Transform]


class ResolvedTrain(schema.Train):
    """`micro_batch` may remain unset, since its estimate needs the model."""

    batch_size: int
    base_lr: float
    lr: float
    precision: Literal["fp32", "bf16", "fp16"]
    compile: bool
    cuda_graph: bool
    processes: int


class ResolvedConfig(schema.Config):
    data: ResolvedData
    input: ResolvedInput
    model: ResolvedModel
    anchors: ResolvedAnchors
    matching: ResolvedMatching
    loss: ResolvedLoss
    balance: ResolvedBalance
    augment: ResolvedAugment
    train: ResolvedTrain
