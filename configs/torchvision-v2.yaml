# The recipe of torchvision's retinanet_resnet50_fpn_v2.
# It follows torchvision's 41.5 AP on COCO val2017. We have not reproduced that figure.
extends: paper-r50
model:
  backbone: resnet50.tv2_in1k
  backbone_norm: live
  frozen_stride: 0
  head_norm: group
loss: {box: giou}
augment:
  scale: [0.6, 1] # short sides from 480 to 800 px
train:
  epochs: 26
  optimizer: adamw
  base_lr: 1e-4
  weight_decay: 0.05
  warmup_steps: 1000
  milestones: [0.615384, 0.846153] # epochs 16 and 22
  validations: 26
detect: {max_detections: 300}
