# @package _global_
# Table I: addition, alpha 0.7.
defaults:
  - rvl_bert_paper
  - _self_

model:
  fusion: add
  alpha: 0.7
