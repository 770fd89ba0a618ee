# The default recipe with DINOv2 features concatenated to the ResNet's, and a PAFPN. Inference is slower.
model:
  dinov2: small
  pyramid: two_way
train:
  validations: 2 # validation is slower, and counts toward train.minutes
