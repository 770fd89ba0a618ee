# RetinaNet with ResNet-101 as in "Focal Loss for Dense Object Detection" (Lin et al., 2017).
# It follows the paper's 37.8 AP on COCO at 800 px. We have not reproduced that figure.
extends: paper-r50
model:
  backbone: resnet101.tv_in1k
