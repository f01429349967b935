# @package _global_
# Table II: +VL+S.
defaults:
  - rvl_bert_paper
  - _self_

model:
  mask_attention: false
