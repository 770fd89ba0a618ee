# The layers of nano, twice as wide and at a larger input size.
extends: nano
input:
  max_size: 768
model:
  width: 96
