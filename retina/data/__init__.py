"""Annotations, media and the training pipeline."""
