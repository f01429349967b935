defaults:
  - parts/common
  - parts/run
  - parts/trainer
  - trainer: null
  - model: rvl_bert
  - data: shapes
  - logger: csv
  - _self_

seed: 0  # seeds weight initialisation, shuffling and all sampling
init: null  # a checkpoint to start from
model:
  epochs: 3
  visual_gain: 0.01
  inputs_lr: 1.0
  visual_lr: 1.0
  max_positives: 4  # relation phrases sampled per epoch from an image without a caption
