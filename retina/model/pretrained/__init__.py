"""Initial weights from timm, DETR and torchvision."""
