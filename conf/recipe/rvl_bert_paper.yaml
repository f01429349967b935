# @package _global_
# RVL-BERT's sizes and training, as in its paper.
label: ${hydra:runtime.choices.experiment}
data:
  batch_size: 1
model:
  epochs: 60
  max_steps: null
  optimizer: adam
  lr: 0.0001
  inputs_lr: 1.0
  visual_lr: 1.0
  weight_decay: 0.0001
  schedule: constant
  clip: null
  predicate_loss: softmax
  negatives: 3.0
  max_positives: 8
  max_pairs: 32
  flip: false
  visual_layers: null
  image_size: 1000
  short_side: 600
  region_grid: 14
  mask_width: null
  mask_gain: 1.0
  mask_weight: 1.0
  relative_boxes: false
  standardise: false
  visual_gate: false
  visual_gain: 0.01
  dropout: 0.5
