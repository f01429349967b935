# @package _global_
# What RVL-BERT's paper changes for SpatialSense.
data:
  batch_size: 8
  train_on_valid: true
model:
  epochs: 45
