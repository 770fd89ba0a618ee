"""Decoding images and video. Nothing here imports torch."""
