# @package _global_
# Table 1: channel attention only.
defaults:
  - lpga_paper
  - _self_

model:
  spatial_attention: false
