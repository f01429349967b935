# @package _global_
# Table II: +VL.
defaults:
  - rvl_bert_vl_s
  - _self_

model:
  spatial: false
