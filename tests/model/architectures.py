"""Arguments of `build_tiny_model`."""

# The layers of the preset `nano`, on any backbone.
NANO_ARCHITECTURE = {
    "pyramid": "two_way_bn",
    "head_norm": "batch",
    "depth": 1,
    "box_encoding": "distribution",
}
