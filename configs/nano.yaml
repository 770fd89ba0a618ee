# The preset for small devices: MobileNetV4-small, and a PAFPN and heads whose batch norm folds into the convolutions.
input:
  max_size: 512
model:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  frozen_stride: 4
  min_level: 3
  pyramid: two_way_bn
  width: 48
  depth: 1
  head_norm: batch
train:
  backbone_muon: true
  backbone_lr_factor: 0.06
