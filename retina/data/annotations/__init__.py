"""Ground truth: discovery, the dataset, checks and splits. Nothing here imports torch."""
