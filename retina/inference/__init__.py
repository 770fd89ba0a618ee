"""From images to detections. Only the PyTorch backend imports torch."""
