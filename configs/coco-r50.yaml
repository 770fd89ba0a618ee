# ATSS, quality focal loss, GIoU loss and an EMA at the paper's model size, on an ImageNet ResNet-50.
# It follows GFL (Li et al., 2020), for which MMDetection publishes 40.2 AP on COCO, but has no distribution focal loss.
# We have not reproduced that figure.
extends: paper-r50
model: {p6_from: p5, head_norm: group}
anchors: {sizes: [8], ratios: [1]}
matching: {kind: atss}
loss: {kind: quality, box: giou, box_weight: 2}
train: {ema_decay: 0.9998}
detect: {nms_iou: 0.6, vote: true}
