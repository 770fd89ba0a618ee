"""From a dataset to training batches: sampler, image cache, augmentation and loader."""
