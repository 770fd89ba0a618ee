"""Boxes drawn on images, and plots."""
