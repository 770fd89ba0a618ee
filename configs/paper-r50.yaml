# RetinaNet with ResNet-50 as in "Focal Loss for Dense Object Detection" (Lin et al., 2017).
# It follows the paper's 35.7 AP on COCO at 800 px. We have not reproduced that figure.
input: {size: 1333, short_side: 800}
model:
  backbone: resnet50.tv_in1k
  frozen_stride: 4
  standardise: false
  min_level: 3
  max_level: 7
  p6_from: c5
  width: 256
  depth: 4
  head_norm: none
anchors:
  sizes: [4, 5.0396842, 6.3496042] # 32 px on P3, with three scales per octave
  ratios: [0.5, 1, 2]
matching: {kind: iou, positive_iou: 0.5, negative_iou: 0.4}
loss: {kind: focal, alpha: 0.25, gamma: 2, box: smooth_l1, box_weight: 1}
balance: {sampling: none}
augment:
  crop: 0
  scale: [1, 1]
  mosaic: 0
  transforms: [{name: HorizontalFlip, p: 0.5}]
train:
  steps: 90000
  batch_size: 16
  optimizer: sgd
  base_lr: 0.01
  backbone_lr_factor: 1
  weight_decay: 1e-4
  clip_norm: 0
  warmup_steps: 500
  schedule: steps
  milestones: [0.666666, 0.888888] # steps 60,000 and 80,000
  ema_decay: 0
  validations: 12
  save_minutes: 10
detect: {min_score: 0.05, nms_iou: 0.5, vote: false}
