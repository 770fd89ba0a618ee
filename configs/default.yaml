# The recommended recipe for your own data. It is the schema's defaults, so this file sets nothing:
# task-aligned assignment, side distributions, and a narrow GroupNorm head on ResNet-50.
