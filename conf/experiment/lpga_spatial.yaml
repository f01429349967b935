# @package _global_
# Table 1: spatial attention only.
defaults:
  - lpga_paper
  - _self_

model:
  channel_attention: false
