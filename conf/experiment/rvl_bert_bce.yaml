# @package _global_
# Table I: the BCE mask loss.
defaults:
  - rvl_bert_paper
  - _self_

model:
  mask_loss: bce
