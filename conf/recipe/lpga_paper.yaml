# @package _global_
# LPGA's sizes and training, as in its paper.
defaults:
  - override /words: word2vec

label: ${hydra:runtime.choices.experiment}
data:
  batch_size: 8  # the paper states none; a fixed size keeps its learning rate
model:
  epochs: 45
  max_steps: null
  optimizer: adam
  weight_decay: 0.0
  schedule: step
  warmup_steps: 0
  clip: null
  predicate_loss: softmax
  negatives: 0.0
  flip: false
  backbone_pass: crop
  bottleneck: null
  branch_channels: 128
  channels: 128
  visual_scale: null
  visual_gate: false
  logit_scale: 1.0
  visual_lr: 1.0
  dropout: 0.0
  feature_dropout: 0.0
  label_noise: 0.0
  jitter: 0.0
