# @package _global_
# RVL-BERT on VRD as in its authors' code, without that code's bugs. It needs init=.
defaults:
  - rvl_bert_vrd
  - _self_

model:
  optimizer: adamw
  schedule: linear
  clip: 1.0
  negatives: 31.0  # enough to reach max_pairs=32
  max_positives: 24
  flip: true
  frozen_dropout: true
  backbone: caffe-resnet101
  regions: released
  ordered_regions: false
  mask_form: released
  classifier: released
